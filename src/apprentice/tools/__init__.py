"""Ready tools."""

from apprentice.tools.documents import Passage, read_passages
from apprentice.tools.indexes import BM25Index, DenseIndex, Index
from apprentice.tools.mcp import MCPClient
from apprentice.tools.sandbox import Sandbox
from apprentice.tools.search import Searcher
from apprentice.tools.sql import Database

__all__ = [
    "BM25Index",
    "Database",
    "DenseIndex",
    "Index",
    "MCPClient",
    "Passage",
    "Sandbox",
    "Searcher",
    "read_passages",
]

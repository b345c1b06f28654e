"""Indexes that rank passages for a query. Each is built once, and found again by its contents."""

import hashlib
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path
from rich.console import Console
from rich.progress import track

from apprentice.core.files import atomically
from apprentice.errors import UserError
from apprentice.models.encoder import load_encoder
from apprentice.settings import DEFAULT_ENCODER
from apprentice.tools.documents import Passage
from apprentice.tools.words import SEARCH_TERMS_VERSION, search_terms

_BATCH = 256
_CANDIDATES = 30
_TITLE_BONUS = 1.5


class Index(ABC):
    def __init__(self, passages: Iterable[Passage], method: str, cache: str | Path | None):
        self.passages = list(passages)
        if not self.passages:
            raise UserError("There are no passages to search.")
        digest = hashlib.sha256(method.encode())
        for passage in self.passages:
            digest.update(repr(tuple(passage)).encode())
        self.folder = Path(cache or user_cache_path("apprentice")) / digest.hexdigest()[:24]
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder.with_suffix(".lock")):
            if not self.folder.exists():
                with atomically(self.folder) as partial:
                    partial.mkdir()
                    self._build(partial)

    @abstractmethod
    def rank(self, query: str, count: int) -> list[Passage]:
        """Up to `count` passages, the best match first."""

    @abstractmethod
    def _build(self, folder: Path) -> None: ...

    def _batches(self) -> Iterator[list[str]]:
        starts = range(0, len(self.passages), _BATCH)
        for start in track(starts, "Indexing", console=Console(stderr=True), transient=True):
            yield [f"{p.title} {p.text}".strip() for p in self.passages[start : start + _BATCH]]


class BM25Index(Index):
    """Ranks by shared words. A passage that shares none with the query is left out."""

    def __init__(self, passages: Iterable[Passage], cache: str | Path | None = None):
        import bm25s

        logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets itself to DEBUG
        self._bm25s = bm25s
        self._stop_words = frozenset(bm25s.stopwords.STOPWORDS_EN)
        super().__init__(passages, f"bm25s {bm25s.__version__} {SEARCH_TERMS_VERSION}", cache)
        self._bm25 = bm25s.BM25.load(self.folder, mmap=True, show_progress=False)

    def rank(self, query: str, count: int) -> list[Passage]:
        if not (words := search_terms(query, self._stop_words)):
            return []
        scores = self._bm25.get_scores(words)

        def score(index: int) -> float:
            # BM25 alone often puts a page that mentions a name above the page about it.
            named = self.passages[index].is_named_in(query)
            return float(scores[index]) * (_TITLE_BONUS if named else 1.0)

        matches = (index for index in _best(scores, count + _CANDIDATES) if scores[index] > 0)
        return [self.passages[index] for index in sorted(matches, key=score, reverse=True)[:count]]

    def _build(self, folder: Path) -> None:
        vocabulary: dict[str, int] = {}
        ids = [
            [vocabulary.setdefault(word, len(vocabulary)) for word in words]
            for batch in self._batches()
            for words in (search_terms(text, self._stop_words) for text in batch)
        ]
        if not vocabulary:
            raise UserError("The passages have no words to search for.")
        index = self._bm25s.BM25(csc_backend="scipy")
        index.index((ids, vocabulary), show_progress=False)
        index.save(folder, show_progress=False)


class DenseIndex(Index):
    """Ranks by the cosine of sentence-transformers vectors."""

    def __init__(
        self,
        passages: Iterable[Passage],
        encoder: str = DEFAULT_ENCODER,
        cache: str | Path | None = None,
    ):
        self._encoder = load_encoder(encoder)
        self._lock = threading.Lock()  # a fast tokenizer serves one thread at a time
        # A folder can get new weights under its old name.
        sums = (p.detach().cpu().double().sum().item() for p in self._encoder.parameters())
        weights = [round(total, 3) for total in sums]
        super().__init__(passages, f"dense {encoder} {weights}", cache)
        self._vectors = np.load(self.folder / "vectors.npy", mmap_mode="r")

    def rank(self, query: str, count: int) -> list[Passage]:
        with self._lock:
            vector = self._encoder.encode_query(query, normalize_embeddings=True)
        return [self.passages[index] for index in _best(self._vectors @ vector, count)]

    def _build(self, folder: Path) -> None:
        shape = (len(self.passages), len(self._encoder.encode_query("")))
        vectors = np.lib.format.open_memmap(folder / "vectors.npy", "w+", np.float32, shape)
        for number, batch in enumerate(self._batches()):
            encoded = self._encoder.encode_document(batch, normalize_embeddings=True)
            vectors[number * _BATCH : (number + 1) * _BATCH] = encoded
        vectors.flush()


def _best(scores: np.ndarray, count: int) -> list[int]:
    count = min(count, len(scores))
    best = np.argpartition(-scores, count - 1)[:count].tolist()
    return sorted(best, key=lambda index: (-scores[index], index))

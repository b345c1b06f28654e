"""Tasks: where they come from, and how they are split."""

from apprentice.tasks.sources import read_records
from apprentice.tasks.splits import Splits
from apprentice.tasks.task import Task

__all__ = ["Splits", "Task", "read_records"]

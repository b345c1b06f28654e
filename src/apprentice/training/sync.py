"""Keeping a sampler that has weights of its own up to date with the student."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class WeightSync:
    publish: Callable[[int], None] = lambda version: None
    is_behind: bool = True

    def catch_up(self, version: int) -> None:
        """Only just before sampling, since a stage that samples nothing changes weights often."""
        if self.is_behind:
            self.publish(version)
            self.is_behind = False

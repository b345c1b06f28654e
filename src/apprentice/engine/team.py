"""The processes that learn together. This one is alone; `cluster/sharding.py` has several."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor


class Team:
    """Every member must make the same calls in the same order."""

    rank, size = 0, 1

    def gather[T](self, value: T) -> list[T]:
        return [value]

    def add_up(self, tensor: Tensor) -> Tensor:
        return tensor

    def whole(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Weights, or an optimiser's state, from each member's parts. Only rank 0 gets them."""
        return dict(parts)

    def write(self, file: Path, parts: Mapping[str, Tensor]) -> None:
        save_file({name: part.contiguous() for name, part in parts.items()}, file)

    def read(self, file: Path) -> dict[str, Tensor]:
        """This member's parts of a file, whichever team wrote it."""
        return load_file(file)

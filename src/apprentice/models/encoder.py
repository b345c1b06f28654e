"""Sentence vectors, for dense search and for memory."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from apprentice.core.hub import NO_REMOTE_CODE, source_of
from apprentice.errors import UserError, first_line

Vectors = NDArray[np.float32]


def load_encoder(name: str) -> Any:
    from sentence_transformers import SentenceTransformer
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    try:
        return SentenceTransformer(source_of(name), model_kwargs=dict(NO_REMOTE_CODE))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the encoder {name!r}: {first_line(error)}") from None


_loaded = lru_cache(maxsize=1)(load_encoder)


def encode(encoder: str, texts: Sequence[str]) -> Vectors:
    """A row of length one for each text."""
    if not texts:
        return np.zeros((0, 0), np.float32)
    rows = _loaded(encoder).encode(list(texts), normalize_embeddings=True, show_progress_bar=False)
    return np.asarray(rows, np.float32)

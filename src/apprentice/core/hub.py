"""Whether the Hugging Face Hub can be reached. Its clients would retry for minutes to find out."""

from functools import cache
from pathlib import Path

from apprentice.errors import UserError

_SECONDS = 5

NO_REMOTE_CODE = {"trust_remote_code": False, "use_kernels": False}
"""For `from_pretrained`, which by default fetches kernels from the Hub for a model on a GPU."""


def source_of(model: str) -> str:
    """The model's id or folder, or if the Hub is out of reach, its folder in the cache."""
    if Path(model).exists() or _answers():
        return model
    from huggingface_hub import constants, try_to_load_from_cache

    # sentence-transformers takes its own models by their short names too.
    for name in (model,) if "/" in model else (model, f"sentence-transformers/{model}"):
        for file in ("config.json", "modules.json"):
            if isinstance(found := try_to_load_from_cache(name, file), str):
                return str(Path(found).parent)
    raise UserError(f"{model!r} is not in the cache, and {constants.ENDPOINT} cannot be reached.")


@cache
def _answers() -> bool:
    import httpx2
    from huggingface_hub import constants, get_session, is_offline_mode

    try:
        return not is_offline_mode() and bool(
            get_session().head(constants.ENDPOINT, timeout=_SECONDS)
        )
    except httpx2.TransportError:
        return False

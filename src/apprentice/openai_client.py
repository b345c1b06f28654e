"""The client for models behind an OpenAI-compatible API."""

from __future__ import annotations

import os
from typing import Any

from apprentice.errors import UserError, first_line, needs_extra

PREFIX = "openai:"
_NO_KEY = "no-key-needed"


def client_options(model: str, base_url: str | None, api_key: str | None) -> dict[str, Any]:
    needs_extra("openai", "openai", "An OpenAI-compatible model")
    base_url = base_url or os.environ.get("OPENAI_BASE_URL")
    key = api_key or os.environ.get("OPENAI_API_KEY")
    if not (key or base_url):
        raise UserError(f"Set OPENAI_API_KEY or OPENAI_BASE_URL for the model {model}.")
    # Local servers need no key, but the client insists on one.
    return {"base_url": base_url, "api_key": key or _NO_KEY}


def without_key(error: Exception, key: str) -> str:
    """Servers quote a key that they refuse, and errors are kept in the run."""
    return first_line(error).replace(key, "[key]")

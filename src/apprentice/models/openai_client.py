"""The client for models behind an OpenAI-compatible API."""

import os
from typing import Any

from apprentice.errors import UserError, first_line, needs_extra
from apprentice.models.services import Service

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


def failure(service: Service, error: Exception) -> Exception:
    """What to raise for one of the client's errors."""
    cause, response = first_line(error), getattr(error, "response", None)
    if response is None:
        if error.__cause__:  # the client says only "Connection error."
            cause += f" {first_line(error.__cause__)}."
        return service.failure(f"{cause} Check the server at OPENAI_BASE_URL.")
    if (code := str(getattr(error, "code", None) or "")) not in cause:
        cause += f" ({code})"
    return service.failure(cause, response.status_code, response.headers)

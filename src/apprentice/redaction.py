"""Keeping keys and passwords out of prompts and out of the run folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Any

from pydantic import SecretStr

MARK = "[redacted]"

_SECRET_NAME = re.compile(
    r"(api_?key|(access|secret|private)_key|(^|_)token|secret|password)$",
    re.IGNORECASE,
)
_CREDENTIALS = re.compile(
    r"(?<=://)[^\s/:@]{0,256}:[^\s/@]{1,256}(?=@)"  # in a URL
    r"|(?:(?<=key=)|(?<=token=)|(?<=Bearer ))[\w.~+/%-]{16,}"
    r"|\b(?:sk-[\w-]{16,}|hf_[A-Za-z0-9]{30,})"
)


def has_credentials(text: str) -> bool:
    return bool(_CREDENTIALS.search(text))


def is_secret(name: str, value: object) -> bool:
    """Whether a setting must stay out of the run folder."""
    if isinstance(value, str):
        return bool(_SECRET_NAME.search(name) and _is_opaque(value)) or has_credentials(value)
    if isinstance(value, dict):
        return any(is_secret(str(key), item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(is_secret(name, item) for item in value)
    return isinstance(value, SecretStr)


def known_secrets(settings: Iterable[tuple[str, Any]] = ()) -> list[str]:
    """The values of the settings and environment variables that are named like secrets."""
    values = (
        value.get_secret_value() if isinstance(value, SecretStr) else value
        for name, value in (*settings, *os.environ.items())
        if isinstance(value, SecretStr) or _SECRET_NAME.search(name)
    )
    return [value for value in values if isinstance(value, str) and _is_opaque(value)]


def _is_opaque(value: str) -> bool:
    """A local server's key "none", or the stop_token "</answer>", is ordinary text."""
    return len(value) >= (20 if value.isalpha() else 8) and not value.startswith(("<", "["))


def redacted(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MARK)
    return text


def redacted_error(text: str, secrets: Iterable[str] = ()) -> str:
    """Failing clients quote their URLs and headers, so here what looks like a key goes too."""
    return _CREDENTIALS.sub(MARK, redacted(text, secrets))

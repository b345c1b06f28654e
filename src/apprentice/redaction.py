"""Keeping keys and passwords out of prompts and out of the run folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass

from pydantic import BaseModel, SecretStr

MARK = "[redacted]"
_SHORTEST = 8

_SECRET_NAME = re.compile(
    r"(api[_-]?key|(access|secret|private)[_-]key|(^|[_-])token|secret|password)$", re.IGNORECASE
)
_CREDENTIALS = re.compile(
    r"(?<=://)[^\s/:@]{0,256}:[^\s/@]{1,256}(?=@)"  # in a URL
    r"|(?:(?<=[?&]key=)|(?<=api_key=)|(?<=apikey=)|(?<=token=)|(?<=Bearer ))[\w.~+/%-]{16,}"
    r"|\b(?:sk-[\w-]{16,}|hf_[A-Za-z0-9]{30,})"
)


def has_credentials(text: str) -> bool:
    return bool(_CREDENTIALS.search(text))


def secrets_in(name: str, value: object) -> Iterator[str]:
    """The secrets in a setting, at any depth."""
    if isinstance(value, SecretStr):
        yield value.get_secret_value()
    elif isinstance(value, str):
        yield from [value] if _SECRET_NAME.search(name) and _is_opaque(value) else ()
        yield from (found.rpartition(":")[2] for found in _CREDENTIALS.findall(value))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from secrets_in(name, item)
    elif isinstance(value, Mapping | BaseModel) or is_dataclass(value):
        parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for key, item in parts.items():
            yield from secrets_in(str(key), item)


def known_secrets(settings: Mapping[str, object]) -> list[str]:
    """Those in the settings and in the environment."""
    variables = {name: os.environ[name] for name in os.environ if _SECRET_NAME.search(name)}
    found = (*secrets_in("", settings), *secrets_in("", variables))
    return [secret for secret in found if len(secret) >= _SHORTEST]


def _is_opaque(value: str) -> bool:
    """A local server's key "none", or the stop_token "</answer>", is ordinary text."""
    is_long = len(value) >= (20 if value.isalpha() else _SHORTEST)
    return is_long and not value.startswith(("<", "[")) and len(value.split()) == 1


def redacted(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MARK)
    return text


def redacted_error(text: str, secrets: Iterable[str] = ()) -> str:
    """Failing clients quote their URLs and headers, so here what looks like a key goes too."""
    return _CREDENTIALS.sub(MARK, redacted(text, secrets))

"""Which values are keys and passwords, and how to keep them out of text."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Self
from urllib.parse import quote

import regex
from pydantic import AnyUrl, BaseModel, SecretBytes, SecretStr
from pydantic.alias_generators import to_snake

MARK = "[redacted]"
_SHORTEST = 8
_NEVER_BY_CHANCE = 16
"""In characters."""

# Names, in snake case.
_PASSWORD = re.compile(r"(password|passwd|passphrase|(^|_)pwd?)s?(_\d+)?$")
_PASS = regex.compile(
    r"(?<!(first|second|third|last|final|next|forward|backward|single|multi|on|to)_)(?<=^|_)pass$"
)
"""A password if it holds text, unless it is a pass over something."""
_KEY = re.compile(
    r"(api_?key|(access|secret|private|license)_key|(api|access|auth|bearer|refresh|hf)_token"
    r"|secret|authorization)s?(_\d+)?$"
)
_MAYBE_A_KEY = re.compile(
    r"(^|_)(key|token|pass|auth|pat)s?(_\d+)?$"
    r"|(^|_)(password|secret|credential|api_key|bearer_token|keys|tokens)s?(_|$)"
)
_NO_KEY = re.compile(
    r"(^|_)(sort|order|group|primary|foreign|partition|join|index|cache|lookup|public|id|answer"
    r"|question|prompt|label|text|input|output|stop|start|end|eos|bos|pad|unk|sep|mask|special)"
    r"_(key|token)s?$|_(file|path|dir|url|sock|name|field|column|id|model)$"
)

# Values.
_KEY_CHARACTERS = re.compile(r"[\w.~+/=:!@#$%*-]+")
_WORDS = re.compile(r"(?:(?:[A-Za-z]{1,15}|[A-Za-z]?\d{1,4})?(?:[_./]|$))+")
"""Such as created_at, END_OF_TURN or data/v2.json."""
_CONNECTION_SECRET = r"(?i:password|passwd|pwd|(?:account|access)_?key)"
_CREDENTIALS = regex.compile(
    r"(?<=://)[^\s/:@]{0,256}:[^\s/@]{1,256}(?=@)"  # in a URL
    rf"|(?<=; ?{_CONNECTION_SECRET}=)[^\s;'\"]{{1,256}}"
    rf"|(?<={_CONNECTION_SECRET}=)[^\s;&'\",)]{{8,256}}"
    r"|(?<=(?i:(?:[?&](?:[a-z]{1,20}-)?|api[_-]?)key|token|secret|[?&]sig)=|Bearer )[\w.~+/%-]{16,}"
    r"|\b(?:sk-[\w-]{16,}|hf_[A-Za-z0-9]{30,})"
)


class Secret(str):
    """A value that knows which setting or variable holds it."""

    name: str
    is_declared: bool

    def __new__(cls, value: str, name: str = "", is_declared: bool = False) -> Self:
        secret = super().__new__(cls, value)
        secret.name, secret.is_declared = name, is_declared
        return secret


def name_of(secret: str) -> str:
    return secret.name if isinstance(secret, Secret) else "a secret"


def has_credentials(text: str) -> bool:
    return bool(_CREDENTIALS.search(text))


def secrets_in(name: str, value: object) -> Iterator[Secret]:
    """The secrets in a setting, at any depth."""
    if isinstance(value, SecretStr | SecretBytes):
        yield Secret(os.fsdecode(value.get_secret_value()), name, is_declared=True)
    elif isinstance(value, str | AnyUrl):
        text = str(value)
        yield from [Secret(text, name)] if _is_secret(name, text) else ()
        yield from (Secret(found.rpartition(":")[2], name) for found in _CREDENTIALS.findall(text))
    elif type(value) is int and _PASSWORD.search(_snake_case(name)):
        yield Secret(str(value), name)
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from secrets_in(name, item)
    elif isinstance(value, Mapping | BaseModel) or is_dataclass(value):
        parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for key, item in parts.items():
            yield from secrets_in(f"{name}.{key}" if name else str(key), item)


def known_secrets(settings: Mapping[str, object]) -> list[str]:
    """Those in the settings and in the environment that text can be searched for.

    A plain word, such as the password "postgres", cannot be told from the same word in a text.
    """
    variables = {name: os.environ[name] for name in os.environ if _sounds_secret(name)}
    variables.pop("PWD", None)  # the working folder
    return [
        Secret(spelling, secret.name)
        for secret in (*secrets_in("", settings), *secrets_in("", variables))
        if len(secret) >= _SHORTEST
        and (secret.is_declared or not (secret.isalpha() and is_guessable(secret)))
        for spelling in dict.fromkeys(
            [secret, json.dumps(secret)[1:-1], quote(secret, safe="", errors="replace")]
        )
    ]


def is_guessable(secret: str) -> bool:
    """Whether an innocent text may hold it, as it may 12345678, 2024-01-01 or "not-needed"."""
    is_mixed = any(map(str.isalpha, secret)) and any(map(str.isdigit, secret))
    return len(secret) < _NEVER_BY_CHANCE and not is_mixed


def without(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):  # one may be a part of another
        text = text.replace(secret, MARK)
    return text


def redacted(text: str, secrets: Iterable[str]) -> str:
    """For what people wrote, in which a guessable secret is taken for chance."""
    return without(text, (secret for secret in secrets if not is_guessable(secret)))


def redacted_error(text: str, secrets: Iterable[str] = ()) -> str:
    """Failing clients quote their URLs and headers, so here what looks like a key goes too."""
    return str(_CREDENTIALS.sub(MARK, without(text, secrets)))


@lru_cache(maxsize=4096)
def _snake_case(name: str) -> str:
    return to_snake(name.replace(".", "_"))


@lru_cache(maxsize=4096)
def _sounds_secret(name: str) -> bool:
    name = _snake_case(name)
    is_sure = _PASSWORD.search(name) or _KEY.search(name)
    return bool(is_sure or (_MAYBE_A_KEY.search(name) and not _NO_KEY.search(name)))


def _is_secret(name: str, value: str) -> bool:
    """The less a name says, the more its value must look like a key."""
    if not value or not _sounds_secret(name):
        return False
    if _PASSWORD.search(_snake_case(name)) or _PASS.search(_snake_case(name)):
        return True
    if len(value) < _SHORTEST:  # such as a local server's key, "none"
        return False
    if _KEY.search(_snake_case(name)):
        return True
    words = value.replace("-", "_") if len(value) < _NEVER_BY_CHANCE else value
    return bool(_KEY_CHARACTERS.fullmatch(value)) and not _WORDS.fullmatch(words)

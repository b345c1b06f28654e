"""Randomness that depends on what it is for, never on the order in which things happen."""

import hashlib
import random
from collections.abc import Sequence


def digest(*key: object) -> str:
    return hashlib.blake2b(repr(key).encode(), digest_size=12).hexdigest()


def seed_for(*key: object) -> int:
    return int(digest(*key), 16) % 2**63


def shuffled[T](items: Sequence[T], *key: object) -> list[T]:
    return random.Random(seed_for(*key)).sample(items, len(items))

"""Tasks that are both trained on and held out."""

from collections.abc import Collection
from typing import Any

from apprentice.tasks import Splits
from apprentice.tasks.identity import KEYS, telling_apart

_KINDS_ENOUGH = 16


def overlap(splits: Splits, trained_keys: Collection[str] = ()) -> dict[str, Any] | None:
    """`trained_keys` also has the tasks of the runs that this one starts from."""
    held_out = [*splits.evaluation, *splits.validation]
    # Where most tasks are alike, their ids must be what sets them apart, as seeds do.
    enough = min(len(splits.train) / 2, _KINDS_ENOUGH)
    key, keys = telling_apart([*splits.train, *held_out], enough)
    trained, earlier = dict(zip(keys, splits.train, strict=False)), set(trained_keys)
    finer = KEYS[KEYS.index(key) :] if earlier else ()
    shared = [t for t in held_out if key(t) in trained or any(k(t) in earlier for k in finer)]
    if not shared:
        return None
    twin = trained.get(key(shared[0]))
    which = f"is training task {twin.id!r}" if twin else "was trained on by start_from"
    message = (
        f"{len(shared)} of {len(held_out)} held-out tasks are shared with training, so scores will "
        f"be too high. Held-out task {shared[0].id!r} {which}."
    )
    return {"shared": len(shared), "of": len(held_out), "message": message}

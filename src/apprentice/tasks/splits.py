"""Which tasks are trained on and which are held out. Neither their order nor the seed decides."""

from __future__ import annotations

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from apprentice.core.seeds import digest, seed_for, shuffled
from apprentice.episode import TaskId
from apprentice.errors import UserError
from apprentice.settings import Settings
from apprentice.tasks import streams
from apprentice.tasks.identity import KEYS, alike
from apprentice.tasks.task import Task

log = logging.getLogger(__name__)

_MANY_UNITS = 100
"""From here on a unit's side depends on its own hash alone, so new tasks move no old one."""

_COPIES_TO_MENTION = 5
_ENOUGH_TO_CALIBRATE, _LARGEST_SHARE, _FEWEST_STREAMS = 100, 0.25, 4

_NONE_HELD_OUT = "No tasks are held out for evaluation. Set eval_tasks."
_ALL_LENT = "All of these tasks served for validation, so none can be scored. Set other eval_tasks."

Units = dict[str, list[Task]]
"""Tasks that must stay on one side: a stream, or the copies of one question."""


@dataclass(frozen=True)
class Sides:
    """A split, as a run records it. Ids serve the run itself, and keys those that start from it."""

    held_out: list[TaskId] = field(default_factory=list)
    validation: list[TaskId] = field(default_factory=list)
    borrowed: list[str] = field(default_factory=list)
    """The keys of held-out tasks that validate, and so are not scored."""
    samples: dict[str, list[TaskId]] = field(default_factory=dict)
    """What `eval_limit` took, under a digest of the limit and of what it took them from."""
    trained_keys: list[str] = field(default_factory=list)
    """Those of the runs that it started from are among them."""
    held_out_keys: list[str] = field(default_factory=list)
    ids_in_any_case: bool = True

    def borrowed_from(self, tasks: Iterable[Task]) -> bool:
        """Whether every borrowed task is among these."""
        return not self.borrowed or set(self.borrowed) <= set(map(KEYS[-1], tasks))


@dataclass(frozen=True)
class Splits:
    train: list[Task]
    validation: list[Task]
    evaluation: list[Task]
    unused: list[Task]
    """The evaluation tasks that `eval_limit` left out."""
    skipped: list[Task] = field(default_factory=list)
    """The training tasks that `train_on` left out."""

    @classmethod
    def by(
        cls, sides: Sides, tasks: list[Task], eval_tasks: list[Task] | None, settings: Settings
    ) -> Splits:
        own, tasks = part(tasks, sides.held_out)
        validation, tasks = part(tasks, sides.validation)
        pool, lent = own if eval_tasks is None else eval_tasks, set(sides.borrowed)
        borrowed, pool = part(pool, (task.id for task in pool if lent and KEYS[-1](task) in lent))
        if not pool:
            raise UserError(_ALL_LENT if borrowed else _NONE_HELD_OUT)
        sample = sides.samples.get(sample_name(pool, settings))
        sample = sample or _ids(_sample(pool, settings, is_own=eval_tasks is None))
        return cls(tasks, validation + borrowed, *part(pool, sample))

    def validating_on(self, tasks: list[Task], settings: Settings) -> Splits:
        """Their copies are not scored, though they have other ids or more fields."""
        keys = alike([*tasks, *self.evaluation], settings.question_field)
        taken, own = set(keys[: len(tasks)]), keys[len(tasks) :]
        scored = [t for t, key in zip(self.evaluation, own, strict=True) if key not in taken]
        if not scored:
            raise UserError(_ALL_LENT)
        return replace(self, validation=tasks, evaluation=scored)

    def everything(self) -> list[Task]:
        return [*self.train, *self.validation, *self.evaluation, *self.unused, *self.skipped]

    def fingerprints(self) -> dict[str, str]:
        return {
            "tasks": _fingerprint(sorted(self.train + self.validation, key=lambda t: str(t.id))),
            "eval_tasks": _fingerprint(self.evaluation),
            "order": digest(_ids(self.train)),
        }


def choose_sides(
    tasks: list[Task], eval_tasks: list[Task] | None, settings: Settings, earlier: Sides
) -> Sides:
    """`earlier` are the sides of the run that this one starts from."""
    sides = Sides()
    validates = settings.eval_every or settings.calibrates
    if eval_tasks is not None and not validates:
        return sides
    units = _units(tasks, settings)
    fresh = _without(units, _among(units, earlier.trained_keys))
    if eval_tasks is None:
        kept = _among(fresh, earlier.held_out_keys)
        held = _hold_out(fresh, len(units), settings.eval_share, "evaluation", kept)
        units, fresh = _without(units, held), _without(fresh, held)
        sides.held_out.extend(task.id for unit in held.values() for task in unit)
    if eval_tasks is not None and settings.validate_on == "eval_tasks":
        spare = _units(eval_tasks, settings)
        spare = _without(spare, _among(spare, earlier.trained_keys))
        sides.borrowed.extend(_to_borrow(spare, settings))
    elif settings.calibrates and fresh:
        sides.validation.extend(_ids(_to_calibrate(fresh, units, settings)))
    elif settings.eval_every and fresh:
        chosen = _hold_out(fresh, len(units), settings.validation_share, "validation")
        sides.validation.extend(_ids(_up_to(chosen, settings.eval_limit)))
    elif validates:
        log.warning(
            "start_from trained on all these tasks, so validation takes half of those held out."
        )
        spare = held if eval_tasks is None else _units(eval_tasks, settings)
        sides.borrowed.extend(_to_borrow(spare, settings))
    return sides


def sample_name(pool: Sequence[Task], settings: Settings) -> str:
    return digest(settings.eval_limit, sorted(repr(task.id) for task in pool))


def part(tasks: list[Task], ids: Iterable[TaskId]) -> tuple[list[Task], list[Task]]:
    """The tasks with these ids and the rest, both in their given order."""
    chosen = set(ids)
    return [t for t in tasks if t.id in chosen], [t for t in tasks if t.id not in chosen]


def _to_calibrate(fresh: Units, units: Units, settings: Settings) -> list[Task]:
    """Validation tasks, of which a calibration needs a fair number, but not half of two streams."""
    tasks = [task for unit in fresh.values() for task in unit]
    count, total = sum(map(len, units.values())), len(units)
    if total < _FEWEST_STREAMS:
        total = len(fresh := _units(tasks, settings.model_copy(update={"stream_field": None})))
    if total < 2 and not settings.eval_every:
        return []
    share = max(settings.validation_share, min(_LARGEST_SHARE, _ENOUGH_TO_CALIBRATE / count))
    return _needed(_hold_out(fresh, total, share, "validation"), settings)


def _to_borrow(held_out: Units, settings: Settings) -> list[str]:
    if len(held_out) == 1:
        raise UserError("There are too few different evaluation tasks to validate on half of them.")
    half = _hold_out(held_out, len(held_out), 0.5, "validation")
    return list(map(KEYS[-1], _needed(half, settings)))


def _needed(chosen: Units, settings: Settings) -> list[Task]:
    """The units that calibration and validation reach within their limits."""
    needed = set(_ids(_up_to(chosen, settings.eval_limit) if settings.eval_every else []))
    if settings.calibrates:
        tasks, limit = _up_to(chosen, None), settings.calibration_limit
        needed.update(_ids(streams.long_starts(tasks, settings.stream_field, limit)))
    return [task for unit in chosen.values() if needed.intersection(_ids(unit)) for task in unit]


def _units(tasks: list[Task], settings: Settings) -> Units:
    """Whole streams where there are several, since a thinned stream repeats itself less."""
    if len(by_stream := streams.by_stream(tasks, settings.stream_field)) > 1:
        return by_stream
    units: Units = defaultdict(list)
    for task, key in zip(tasks, alike(tasks, settings.question_field), strict=True):
        units[key].append(task)
    if len(units) == 1:
        return {repr(task.id): [task] for task in tasks}
    if len(units) < _MANY_UNITS and len(units) * _COPIES_TO_MENTION <= len(tasks):
        log.warning(
            f"Apart from ids and answers, the {len(tasks)} tasks are copies of {len(units)}, and "
            "copies stay on one side. If they differ, give each a field such as `seed`."
        )
    return units


def _among(units: Units, keys: Collection[str]) -> Units:
    known = set(keys)
    names = (n for n in units if known and any(key(t) in known for t in units[n] for key in KEYS))
    return {name: units[name] for name in names}


def _without(units: Units, others: Units) -> Units:
    return {name: tasks for name, tasks in units.items() if name not in others}


def _hold_out(fresh: Units, total: int, share: float, use: str, kept: Units | None = None) -> Units:
    """Those `kept`, and more of the `fresh` ones by their hashes. There are `total` in all."""
    if not fresh:
        raise UserError(
            f"start_from trained on all these tasks, so none can serve for {use}. Set eval_tasks."
        )
    if total < 2:
        raise UserError(f"There are too few different tasks to hold any out for {use}.")
    kept = kept or {}
    hashes = {name: seed_for(use, name) / 2**63 for name in fresh if name not in kept}
    wanted = round(share * total)
    if total >= _MANY_UNITS:
        wanted = len(kept) + sum(value < share for value in hashes.values())
    count = min(total - 1, max(1, wanted, len(kept)))
    return {name: fresh[name] for name in [*kept, *sorted(hashes, key=hashes.__getitem__)][:count]}


def _up_to(units: Units, limit: int | None) -> list[Task]:
    """Whole units, until there are `limit` tasks."""
    taken: list[Task] = []
    for tasks in units.values():
        if limit is None or len(taken) < limit:
            taken += tasks
    return taken


def _sample(pool: list[Task], settings: Settings, is_own: bool) -> list[Task]:
    if settings.has_streams:
        return streams.starts(pool, settings.stream_field, settings.eval_limit)
    ordered = sorted(pool, key=KEYS[-1]) if is_own and settings.eval_limit else pool
    return shuffled(ordered, 0, "limit")[: settings.eval_limit]


def _ids(tasks: Iterable[Task]) -> list[TaskId]:
    return [task.id for task in tasks]


def _fingerprint(tasks: Iterable[Task]) -> str:
    contents = hashlib.sha256()
    for task in tasks:
        try:
            contents.update(json.dumps(task.data, default=str).encode())
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"Task {task.id!r} is not a JSON object: {error}") from None
    return contents.hexdigest()[:16]

"""A Jinja template whose loops go on from where an earlier rendering had got to.

The text is always that of rendering afresh. A turn of a loop is skipped only if all that it and the
turns before it have read is the same as it was. So a template that rewrites earlier messages, or
that does something unforeseen, is merely rendered from further back.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from types import NoneType, SimpleNamespace
from typing import Any

from jinja2 import Environment, Undefined, nodes
from jinja2.runtime import LoopContext
from jinja2.utils import Namespace

from apprentice.chat.loop_reads import LOOP, REACH, Reads, Unpredictable, Variable
from apprentice.chat.reuse import is_same, same_start

_RUN, _ITEM = "_run", "_item"
_LAST_TURNS = 32
"""A loop can go on from any of these, or else starts again."""
_IMMUTABLE = (str, int, float, list, tuple, dict, NoneType, Undefined)
"""To a template in its sandbox. A generator is not."""


@dataclass(frozen=True)
class _Mark:
    """What the turns so far have written to namespaces, and how far they have read."""

    state: Mapping[Variable, Any]
    reach: Mapping[Variable, float]


@dataclass(frozen=True)
class _Pass:
    """One run of a loop."""

    items: Sequence[Any]
    values: Mapping[Variable, Any]
    texts: Sequence[str]
    marks: dict[int, _Mark]
    """By the turn that comes next."""

    def latest_mark(self, items: list[Any], values: Mapping[Variable, Any]) -> int | None:
        same = {name: _agreement(old, values[name]) for name, old in self.values.items()}
        changed = [(name, agreement) for name, agreement in same.items() if agreement < inf]
        # A turn also sees whether there is a next item, and what it is.
        turns = _agreement(self.items, items)
        for turn, mark in reversed(self.marks.items()):
            if turn < turns and all(mark.reach[n] < a for n, a in changed if n in mark.reach):
                return turn
        return None


Passes = Mapping[int, _Pass]


class ResumingTemplate:
    def __init__(self, environment: Environment, source: str):
        environment = _with_quick_attributes(environment)
        tree = environment.parse(source)
        tree.set_environment(None)  # type: ignore[arg-type]  # so that its parts can be copied
        defined = [macro.name for macro in tree.find_all(nodes.Macro)]
        defined += [name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"]
        macros = [node for node in tree.body if isinstance(node, nodes.Macro)]
        self._loops: list[Reads] = []
        self._rewrite(tree.body, {m.name: m for m in macros if defined.count(m.name) == 1})
        tree.set_environment(environment).set_lineno(1)
        self._template = environment.from_string(tree)

    def render(self, earlier: Passes, variables: Mapping[str, Any]) -> tuple[str, Passes]:
        """The variables are plain data, which must not be changed afterwards."""
        passes = dict(earlier)

        def run(number: int, items: Iterable[Any], names: dict[str, Any], caller: Any) -> str:
            passes[number] = _run(self._loops[number], [*items], names, caller, passes.get(number))
            return "".join(passes[number].texts)

        return self._template.render({**variables, _RUN: run}), passes

    def _rewrite(self, body: list[nodes.Node], macros: Mapping[str, nodes.Macro]) -> None:
        """Make the body of each outermost loop a function, which `_run` calls for each turn."""
        for place, node in enumerate(body):
            if isinstance(node, nodes.If):
                for branch in (node.body, node.elif_, node.else_):
                    self._rewrite(branch, macros)  # type: ignore[arg-type]
            elif isinstance(node, nodes.AssignBlock):  # its names may hide those of a macro
                self._rewrite(node.body, {})
            elif isinstance(node, nodes.For) and _may_grow_at_its_end(node):
                try:
                    self._loops.append(reads := Reads(node, macros))
                except Unpredictable:
                    continue
                names = {name for name, _ in reads.whole | reads.partly}
                pairs = [nodes.Pair(nodes.Const(name), nodes.Name(name, "load")) for name in names]
                arguments = [nodes.Const(len(self._loops) - 1), node.iter, nodes.Dict(pairs)]
                call = nodes.Call(nodes.Name(_RUN, "load"), arguments, [], None, None)
                # A loop of one turn keeps the scope of its names, and the meaning of `continue`.
                node.iter, node.body = nodes.List([nodes.Name(_ITEM, "load")]), reads.body
                parameters = [nodes.Name(name, "param") for name in (_ITEM, LOOP, REACH)]
                body[place] = nodes.CallBlock(call, parameters, [], [node])


def _with_quick_attributes(environment: Environment) -> Environment:
    """For loops that are run whole. The sandbox's checks take most of their time.

    It would hand over an item of a dict, and a public number or text, whatever they are.
    """
    holders = (environment.globals["namespace"], LoopContext)
    methods, checked = set(dir(dict)), environment.getattr

    def attribute(owner: Any, name: str) -> Any:
        if type(owner) is dict and name in owner and name not in methods:
            return owner[name]
        value = getattr(owner, name, None) if type(owner) in holders and name[0] != "_" else None
        return value if type(value) in (bool, int, str) else checked(owner, name)

    (quick := environment.overlay()).getattr = attribute  # type: ignore[method-assign, assignment]
    return quick


def _may_grow_at_its_end(loop: nodes.For) -> bool:
    """Not one that picks among its items, or goes through them backwards."""
    whole = [loop.iter, *loop.iter.find_all((nodes.Slice, nodes.Filter))]
    is_reversed = any(getattr(n, "step", None) or getattr(n, "name", 0) == "reverse" for n in whole)
    return not (is_reversed or loop.test or loop.else_ or loop.recursive)


def _run(
    reads: Reads,
    items: list[Any],
    names: dict[str, Any],
    body: Callable[..., str],
    earlier: _Pass | None,
) -> _Pass:
    def report(number: Any, variable: Variable, less: int) -> Any:
        own = number + less if type(number) is int and number >= 0 else inf
        reach[variable] = max(own, reach.get(variable, own))
        return number

    values = {variable: _value(names, variable) for variable in reads.whole | reads.partly}
    written = [variable for variable in reads.written if isinstance(names[variable[0]], Namespace)]
    start, texts, marks, reach = 0, [], {}, dict.fromkeys(reads.whole, inf)
    if earlier and (turn := earlier.latest_mark(items, values)):
        start, texts, reach = turn, [*earlier.texts[:turn]], dict(earlier.marks[turn].reach)
        marks = {n: m for n, m in earlier.marks.items() if len(items) - _LAST_TURNS <= n < turn}
        for (name, attribute), value in earlier.marks[turn].state.items():
            if value is not ...:
                names[name][attribute] = value
    for turn in range(start, len(items) + 1):
        if turn >= len(items) - _LAST_TURNS:
            state = {(name, key): getattr(names[name], str(key), ...) for name, key in written}
            if all(value is ... or isinstance(value, _IMMUTABLE) for value in state.values()):
                marks[turn] = _Mark(state, dict(reach))
        if turn < len(items):
            texts.append(body(items[turn], _place(items, turn), report))
    return _Pass(items, values, texts, marks)


def _place(items: list[Any], turn: int) -> SimpleNamespace:
    is_last = turn == len(items) - 1
    neighbours = {"previtem": items[turn - 1]} if turn else {}
    neighbours |= {} if is_last else {"nextitem": items[turn + 1]}
    return SimpleNamespace(index0=turn, index=turn + 1, first=not turn, last=is_last, **neighbours)


def _value(names: dict[str, Any], variable: Variable) -> Any:
    """An ellipsis if it is undefined."""
    value, attribute = names[variable[0]], variable[1]
    if attribute and isinstance(value, Namespace):
        value, attribute = getattr(value, attribute, ...), None
    if isinstance(value, Undefined):
        return ...
    return (value,) if attribute else value


def _agreement(old: Any, new: Any) -> float:
    """A read that reaches less far than this gives the same for both."""
    if type(old) is type(new) is list:
        kept = same_start(old, new)
        return inf if kept == len(old) == len(new) else kept
    if is_same(old, new):
        return inf
    return min(old, new) if type(old) is type(new) is int else -inf

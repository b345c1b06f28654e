"""What the body of a template's loop depends on.

A variable is a name, or one attribute of a namespace. Most are read whole. But `messages[3]` stays
the same while messages are appended, and so does `3 < messages|length`, and `3 > ns.last_query`
for as long as that number stays above 3. Such a read is rewritten to report its *reach*, here 3.
"""

from collections.abc import Mapping
from copy import deepcopy

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

Variable = tuple[str, str | None]

LOOP, REACH = "_loop", "_reach"
"""The names under which a rewritten body finds its place in the loop, and reports a reach."""
_OF_THE_PLACE = {"index0", "index", "first", "last", "previtem", "nextitem"}
_IMPURE = {"strftime_now", "lipsum", "random"}
_ORDERINGS = {"eq", "ne", "lt", "lteq", "gt", "gteq"}


class Unpredictable(Exception):
    """The loop must be run whole every time."""


class Reads(NodeTransformer):
    def __init__(self, loop: nodes.For, macros: Mapping[str, nodes.Macro]):
        self.whole: set[Variable] = set()
        self.partly: set[Variable] = set()
        self.written: set[Variable] = set()
        self._macros, self._followed, self._depth = macros, set[str](), 0
        self._own = {name.name for name in loop.find_all(nodes.Name) if name.ctx == "store"}
        self.body = [self.visit(node) for node in deepcopy(loop.body)]
        self.whole |= self.written

    def visit_Name(self, node: nodes.Name) -> nodes.Node:
        if node.name in _IMPURE or (node.name == "loop" and not self._depth):
            raise Unpredictable
        if node.name not in self._macros:
            self.whole.add((node.name, None))
        elif node.name not in self._followed:  # it is not rewritten, so it reports no reach
            self._followed.add(node.name)
            partly, self.partly, self._depth = self.partly, self.whole, self._depth + 1
            self.generic_visit(deepcopy(self._macros[node.name]))
            self.partly, self._depth = partly, self._depth - 1
        return node

    def visit_NSRef(self, node: nodes.NSRef) -> nodes.Node:
        self.written.add((node.name, node.attr))
        return node

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        if node.name in _IMPURE:
            raise Unpredictable
        return self.generic_visit(node)

    def visit_Break(self, node: nodes.Break) -> nodes.Node:
        if not self._depth:
            raise Unpredictable
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        """Only in its body does `loop` mean the inner loop."""
        body, node.body = node.body, []
        self.generic_visit(node)
        self._depth += 1
        node.body = [*map(self.visit, body)]
        self._depth -= 1
        return node

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        if _is_loop(node.node) and not self._depth and node.attr in _OF_THE_PLACE:
            return nodes.Getattr(nodes.Name(LOOP, "load"), node.attr, "load")
        if variable := self._variable(node):
            self.whole.add(variable)
            return node
        return self.generic_visit(node)

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        if isinstance(node.arg, nodes.Slice) or not (variable := self._variable(node.node)):
            return self.generic_visit(node)
        node.arg = self._reporting(variable, node.arg, 0)
        return node

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        if len(node.ops) == 1 and (right := node.ops[0]).op in _ORDERINGS:
            if bound := self._bound(right.expr):
                node.expr = self._reporting(bound[0], node.expr, bound[1])
                return node
            if bound := self._bound(node.expr):
                right.expr = self._reporting(bound[0], right.expr, bound[1])
                return node
        return self.generic_visit(node)

    def _bound(self, node: nodes.Node) -> tuple[Variable, int] | None:
        """For `variable` or `variable|length`, with what is subtracted from it."""
        less = 0
        if isinstance(node, nodes.Sub) and isinstance(node.right, nodes.Const):
            less, node = node.right.value, node.left
        if isinstance(node, nodes.Filter) and node.name == "length" and node.node:
            node = node.node
        variable = self._variable(node)
        return (variable, less) if variable and type(less) is int else None

    def _variable(self, node: nodes.Node) -> Variable | None:
        """If it is one from outside the loop."""
        owner, attribute = (node.node, node.attr) if type(node) is nodes.Getattr else (node, None)
        if not isinstance(owner, nodes.Name) or _is_loop(owner):
            return None
        is_other = owner.name in self._own or owner.name in self._macros or owner.name in _IMPURE
        return None if is_other else (owner.name, attribute)

    def _reporting(self, variable: Variable, number: nodes.Expr, less: int) -> nodes.Call:
        self.partly.add(variable)
        arguments = [self.visit(number), nodes.Const(variable), nodes.Const(less)]
        return nodes.Call(nodes.Name(REACH, "load"), arguments, [], None, None)


def _is_loop(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Name) and node.name == "loop"

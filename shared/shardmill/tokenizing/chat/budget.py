"""Bounds the work of one rendering, which Jinja's sandbox does not.

It counts steps, not seconds, so that the same conversations pass on every machine.
"""

from collections.abc import Iterable
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.sandbox import SandboxedEnvironment

# A step is a turn of a loop, a tenth of a macro's call, or this many characters that are kept or written.
STEPS, CHARACTERS, MACRO_STEPS = 1_000_000, 64, 10
_SIZED = (str, list, tuple)


class OverBudget(Exception):
    pass


class Budget:
    def __init__(self, sandbox: SandboxedEnvironment, tree: nodes.Template) -> None:
        """Makes `tree` report its loops, its macros' calls, and the values that it can use again."""
        self._left = STEPS
        self._inputs: dict[str, Any] | None = None
        sandbox.filters.update(_looped=self._looped, _kept=self._kept, _called=self._called)
        sandbox.intercepted_binops = frozenset(("*", "**"))
        sandbox.binop_table.update({"*": self._times, "**": self._power})
        sandbox.concat = self._joined  # type: ignore[method-assign]
        for node in list(tree.find_all(nodes.Node)):
            if isinstance(node, nodes.For):
                node.iter = _through("_looped", node.iter)
            elif isinstance(node, nodes.Macro):
                arguments = nodes.List([nodes.Name(name.name, "load") for name in node.args])
                node.body.insert(0, nodes.ExprStmt(_through("_called", arguments)))
            elif isinstance(node, nodes.Assign) and _may_grow(node.node):
                node.node = _through("_kept", node.node)
        tree.set_environment(sandbox)
        tree.set_lineno(1)

    def start(self, variables: dict[str, Any]) -> None:
        self._left, self._inputs = STEPS, variables

    def _joined(self, parts: Iterable[str]) -> str:
        parts = list(parts)
        self._spend(sum(map(len, parts)) // CHARACTERS)
        return "".join(parts)

    def _spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0 and self._inputs:
            # Real templates go over all turns for each turn, so a long conversation is allowed more.
            turns, size = len(self._inputs["messages"]), len(repr(self._inputs))
            self._left, self._inputs = self._left + 50 * turns**2 + size * (4 + turns // 4), None
        if self._left < 0:
            raise OverBudget("it loops too long, or builds too much text")

    # A filter that takes the context is never run at compile time.
    @pass_context
    def _looped(self, _: Any, items: Any) -> Any:
        if type(items) is not list:
            items = list(items)
        self._spend(len(items))
        return items

    @pass_context
    def _kept(self, _: Any, value: Any) -> Any:
        if isinstance(value, _SIZED) and len(value) >= CHARACTERS:
            self._spend(len(value) // (CHARACTERS if isinstance(value, str) else 8))
        return value

    @pass_context
    def _called(self, _: Any, arguments: list[Any]) -> None:
        self._spend(MACRO_STEPS + sum(len(a) for a in arguments if isinstance(a, _SIZED)) // CHARACTERS)

    def _times(self, left: Any, right: Any) -> Any:
        for value, count in ((left, right), (right, left)):
            if isinstance(count, int):
                size = value.bit_length() if isinstance(value, int) else 0
                self._spend(max(0, len(value) * count // 8) if isinstance(value, _SIZED) else size)
        return left * right

    def _power(self, base: Any, exponent: Any) -> Any:
        if isinstance(base, int) and isinstance(exponent, int):
            self._spend(base.bit_length() * abs(exponent))
        return base**exponent


def _through(name: str, value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None)


def _may_grow(value: nodes.Node) -> bool:
    makers: Any = (nodes.Add, nodes.Concat, nodes.Mod, nodes.Call, nodes.Filter)
    return isinstance(value, makers) or value.find(makers) is not None

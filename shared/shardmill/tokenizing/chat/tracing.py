"""Proves that a template only copies the turns' texts, so that one rendering stands for many conversations.

The template is run on placeholders, and every operation that gets one is judged. Copying it and asking for its
type or its truth give the same result for any text that is not empty. Trimming it and searching it give the same
result for any text that meets a condition, which is noted. Every other operation ends the proof.
"""

import functools
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import jinja2
from jinja2 import Undefined, nodes
from jinja2.runtime import Context, Macro
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from shardmill.tokenizing.chat.conversation import Message
from shardmill.tokenizing.chat.template import Sandbox, Template

_PREFIX = f"zq{secrets.randbits(64)}x"
PLACEHOLDER = re.compile(rf"{_PREFIX}(\d+)z")

# Filters and tests go by their names, and methods by a dot and their name.
_OF_ANY_VALUE = {
    *("defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "number", "boolean"),
    *("true", "false", "default", "add"),
}
_OF_COLLECTIONS = {
    *("items", "length", "count", "list", "first", "last", "reverse", "map"),
    *("select", "reject", "selectattr", "rejectattr", ".get", ".items", ".keys", ".values"),
}
_TRIMS = {"trim", ".strip", ".lstrip", ".rstrip"}
_EQUALITIES = {"eq", "ne", "==", "!=", "equalto", "sameas"}
_SEARCHES = {"in", "replace", ".replace", ".split", ".startswith", ".endswith", *_EQUALITIES}
_TESTS = {"lteq": "le", "gteq": "ge", "notin": "in"}  # the other comparisons have their test's name
_WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))  # U+3000 is the last
_SCALARS = (type(None), int, float, Undefined, datetime)


def placeholder(turn: int) -> str:
    return f"{_PREFIX}{turn}z"


class Unproven(Exception):
    """What the template writes may depend on what the turns say."""


@dataclass
class Conditions:
    """What a text must meet for the template to treat it as it treated its placeholder."""

    absent: set[str] = field(default_factory=set)  # strings that it does not hold
    trimmed: set[str] = field(default_factory=set)  # characters that it neither starts nor ends with


class Tracer(Sandbox):
    def __init__(self, template: Template) -> None:
        super().__init__()
        self._conditions, self._variables = Conditions(), template.variables
        for name, function in self.filters.items():
            # The filter writes a value out, and the test of that name only asks for its type.
            self.filters[name] = self._judging("write" if name == "string" else name, function)
        for name, function in self.tests.items():
            self.tests[name] = self._judging(name, function)
        self.filters |= {"_judged": self._judged, "_unjudged_length": len}
        self._template = self._compiled(template.source)

    def _compiled(self, source: str) -> jinja2.Template | None:
        tree = self.parse(source)
        if tree.find(nodes.EvalContextModifier):  # `autoescape`
            return None
        try:
            return self.from_string(_JudgeOperands().visit(tree).set_environment(self).set_lineno(1))
        except (SyntaxError, RecursionError):  # a judged expression is nested twice as deep
            return None

    def trace(self, messages: list[Message]) -> tuple[str, Conditions]:
        """It has no budget of work, so the template itself must have rendered these messages first."""
        self._conditions = Conditions()
        if self._template is None:
            raise Unproven
        given = {"messages": messages, "tools": None, "add_generation_prompt": False}
        try:
            return self._template.render(self._variables | given), self._conditions
        except Exception as error:
            raise Unproven from error

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if obj is Namespace:
            self._judge("namespace", None, *args)
        elif not isinstance(obj, Macro):
            method = getattr(obj, "__wrapped__", obj)  # the sandbox wraps `format`
            named = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
            name, owner = getattr(method, "__name__", ""), getattr(method, "__self__", None)
            self._judge(f".{name}", owner, *args, *filter(None, [named]))
        return super().call(context, obj, *args, **kwargs)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._judge("defined" if isinstance(argument, str) else "items", obj, argument)
        return super().getitem(obj, argument)

    def _judging(self, name: str, function: Any) -> Callable[..., Any]:
        skipped = int(hasattr(function, "jinja_pass_arg"))  # the context or the environment comes first

        @functools.wraps(function)
        def judging(*args: Any, **kwargs: Any) -> Any:
            values = args[::-1] if name == "in" else args[skipped:]
            self._judge(name, *values, *filter(None, [kwargs]))
            return function(*args, **kwargs)

        return judging

    def _judged(self, value: Any, operation: str) -> Any:
        if hasattr(value, "__html__") and not isinstance(value, Undefined):  # it escapes what is added to it
            raise Unproven
        self._judge(operation, value)
        return value

    def _judge(self, operation: str, value: Any, *arguments: Any) -> None:
        if any(map(_may_hold_text, arguments)):
            raise Unproven
        if operation in _OF_ANY_VALUE or not _may_hold_text(value):
            return
        argument = arguments[0] if arguments else None
        if operation in _EQUALITIES and (isinstance(argument, _SCALARS) or argument == ""):
            return
        if not isinstance(value, str):
            is_key = operation == "in" and isinstance(value, dict) and isinstance(argument, str)
            if operation not in _OF_COLLECTIONS and not is_key:
                raise Unproven
        elif operation in _TRIMS and isinstance(argument, str | None):
            self._conditions.trimmed.update(_WHITE_SPACE if argument is None else argument)
        # In a text that has been joined to others, what is searched for might lie across the seam.
        elif operation in _SEARCHES and argument and type(argument) is str and PLACEHOLDER.fullmatch(value):
            self._conditions.absent.add(argument)
        elif operation != "write":
            raise Unproven


def _may_hold_text(value: Any) -> bool:
    if isinstance(value, str):
        return _PREFIX in value
    if isinstance(value, dict | list | tuple):
        return any(map(_may_hold_text, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, _SCALARS)


class _JudgeOperands(NodeTransformer):
    """Covers what Jinja compiles to Python's own operations, which pass through no hook of the sandbox."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        node = super().generic_visit(node)
        if isinstance(node, nodes.Compare) and len(node.ops) == 1:
            left = node.expr
            if (
                isinstance(left, nodes.Filter)
                and left.name == "length"
                and node.ops[0].expr == nodes.Const(0)
            ):
                left.name = "_unjudged_length"  # against zero, all texts compare alike
            name = node.ops[0].op
            test = nodes.Test(node.expr, _TESTS.get(name, name), [node.ops[0].expr], [], None, None)
            return nodes.Not(test) if name == "notin" else test
        if isinstance(node, nodes.Compare):
            node.expr = _judged(node.expr, "read")
            for operand in node.ops:
                operand.expr = _judged(operand.expr, "read")
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_judged(each, "write") for each in node.nodes]
        elif isinstance(node, nodes.BinExpr) and not isinstance(node, nodes.And | nodes.Or):
            operation = "add" if isinstance(node, nodes.Add) else "read"
            node.left, node.right = _judged(node.left, operation), _judged(node.right, operation)
        elif isinstance(node, nodes.For):
            node.iter = _judged(node.iter, "items")
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            node.node = _judged(node.node, "items")
        elif isinstance(node, nodes.Pair):
            node.key = _judged(node.key, "read")
        elif isinstance(node, nodes.Call | nodes.Filter | nodes.Test) and node.dyn_args:
            node.dyn_args = _judged(node.dyn_args, "items")
        return node


def _judged(value: Any, operation: str) -> Any:
    return nodes.Filter(value, "_judged", [nodes.Const(operation)], [], None, None)

"""A record's values, handed out so that whatever no shape takes is known afterwards.

A shape gets at a mapping's values only by taking them. So a key that nobody has heard of needs no code: it is
left over, and is reported.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from shardmill.base.patterns import lazy_pattern

# Each mapping that was opened: what goes before its keys' names, the keys not taken, and whether it is in a turn.
Leftovers = list[tuple[str, dict[Any, Any], bool]]


class Node:
    """A value, and its place in the record as dotted keys. Whoever takes one must use it whole, or open it."""

    __slots__ = ("_inner", "_left", "in_turn", "keys", "leftovers", "path", "value")

    def __init__(self, value: Any, leftovers: Leftovers, path: str = "", in_turn: bool = False) -> None:
        self.value, self.leftovers, self.path, self.in_turn = value, leftovers, path, in_turn
        self._left: dict[Any, Any] | None = None

    def open(self) -> dict[Any, Any]:
        """The keys that are not yet taken. From now on they count as unread."""
        if self._left is None:
            self._left = dict(self.value) if isinstance(self.value, dict) else {}
            self.keys = folded_keys(tuple(self._left))
            self._inner: dict[Any, Node] = {}
            if self._left:
                self.leftovers.append((self.path and self.path + ".", self._left, self.in_turn))
        return self._left

    def key(self, *names: str, filled: bool = False) -> Any:
        """The first of these lower-case names whose value is not null, or with `filled` not empty either."""
        left = self._left or self.open()
        for name in names:
            if name in self.keys:
                value = left.get(key := self.keys[name])
                if value or not (filled or value is None):
                    return key
        return None

    def has(self, *names: str) -> bool:
        self.open()
        return not self.keys.keys().isdisjoint(names)

    def peek(self, *names: str) -> Any:
        return self.open().get(self.key(*names))

    def pop(self, *names: str, filled: bool = False) -> Any:
        return self.open().pop(self.key(*names, filled=filled), None)

    def take(self, *names: str, filled: bool = False) -> "Node":
        key = self.key(*names, filled=filled)
        return NOTHING if key is None else self.at(key)

    def at(self, key: Any) -> "Node":
        """Takes exactly this key. To take it again gives the same node, so that two parts may share a parent."""
        left = self.open()
        if key not in self._inner:
            path = f"{self.path}.{key}" if self.path else str(key)
            self._inner[key] = Node(left.pop(key, None), self.leftovers, path, self.in_turn)
        return self._inner[key]

    def item(self, value: Any) -> "Node":
        """One of a list's values: a turn, a part or a call."""
        return Node(value, self.leftovers, self.path, True)

    def items(self) -> Iterator["Node"]:
        """A value that is no list stands for a list of one."""
        return map(self.item, self.value if isinstance(self.value, list) else [self.value])

    def parsed(self) -> "Node":
        value = parsed(self.value)
        return self if value is self.value else Node(value, self.leftovers, self.path, self.in_turn)

    def leave(self) -> None:
        """Gives back what was taken and then not used."""
        if self.value is not None:
            self.leftovers.append(("", {self.path: self.value}, self.in_turn))


NOTHING = Node(None, [])


def folded(name: object) -> str:
    """Names are equal whatever their letter case and padding."""
    return str(name).strip().casefold()


@lru_cache(1024)
def folded_keys(keys: tuple[Any, ...]) -> dict[str, Any]:
    """Of keys that differ only in case, the one in lower case wins, and else the first."""
    return {folded(key): key for key in reversed(keys)} | {key: key for key in keys if key == folded(key)}


def truth(value: Any) -> bool | None:
    """What a flag says, also as a table spells it. None for any other value, such as a weight of 0.5."""
    if isinstance(value, str):
        return _SPELLED.get(value.strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


_SPELLED = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
# A string, to pass over it, or the gap where numpy prints no comma between two objects.
_STRING_OR_GAP = lazy_pattern(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|["'].*)|\}\s+(?=\{)""", re.DOTALL)


def parsed(value: Any) -> Any:
    """A list or object that a cell holds as JSON, or as pandas and numpy print it. Else `value`."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or "}, ", value.strip()))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value

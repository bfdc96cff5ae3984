"""Turns without an object for each: `[[speaker, text]]`, a list for each key, or texts that alternate."""

from itertools import cycle

from shardmill.base.patterns import lazy_pattern
from shardmill.tokenizing.chat.conversation import Message
from shardmill.tokenizing.chat.shapes.nodes import Node, folded
from shardmill.tokenizing.chat.shapes.turns import TurnReader

_NAME = lazy_pattern(r"(?!Hi$|Hello|Hey|Thanks|Yes|No$|Ok|Bye)[A-Z][a-z]*\d?")


def from_cell(cell: Node, reader: TurnReader) -> list[Message] | None:
    value = cell.value
    if are_columns(value, reader):
        turns = [dict(zip(value, each, strict=True)) for each in zip(*value.values(), strict=True)]
    elif value and isinstance(value, list) and all(map(is_pair, value)) and _are_speakers(value, reader):
        turns = [{reader.role_keys[0]: speaker, reader.content_keys[0]: text} for speaker, text in value]
    else:
        return None
    return reader.messages(cell.item(turns))


def _are_speakers(pairs: list[list[str]], reader: TurnReader) -> bool:
    """Known ones, or two short names that take turns, which no list of prompts does."""
    names = [name for name, _ in pairs]
    is_exchange = len(names) == 2 and all(_NAME.fullmatch(name) and " " in text for name, text in pairs)
    take_turns = (len(names) > 2 or is_exchange) and names[0] != names[1] and names[2:] == names[:-2]
    return folded(names[0]) in reader.roles or (take_turns and all(len(name.split()) < 3 for name in names))


def alternating(cell: Node, reader: TurnReader) -> list[Message] | None:
    """The texts may as well all be one speaker's, so this is only for a column that `columns` names."""
    if not isinstance(cell.value, list) or not all(isinstance(text, str) for text in cell.value):
        return None
    return [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), cell.value)]


def are_columns(value: object, reader: TurnReader) -> bool:
    """As `datasets` stores a sequence of structs."""
    if not isinstance(value, dict) or not reader.is_turn(value):
        return False
    sizes = {len(column) if isinstance(column, list) else 0 for column in value.values()}
    return len(sizes) == 1 and 0 not in sizes


def is_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(side, str) for side in value)

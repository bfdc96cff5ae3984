"""A list of exchanges: `[{"human": ..., "assistant": ...}]`, `input` and `output`, or `[[asked, answered]]`."""

from shardmill.base.errors import Rejected
from shardmill.tokenizing.chat.conversation import Message
from shardmill.tokenizing.chat.shapes.content import text_of
from shardmill.tokenizing.chat.shapes.lists import is_pair
from shardmill.tokenizing.chat.shapes.nodes import Node, folded_keys
from shardmill.tokenizing.chat.shapes.turns import SPEAKERS, TurnReader

_SIDES = {
    "system": ("system",),
    "user": (*SPEAKERS["user"], "input", "prompt", "question", "query", "instruction"),
    # `model` is more often the name of one than its words.
    "assistant": (
        "assistant",
        "gpt",
        "chatgpt",
        "bot",
        "ai",
        "output",
        "response",
        "answer",
        "completion",
        "reply",
    ),
}


def from_cell(cell: Node, reader: TurnReader) -> list[Message] | None:
    if not isinstance(cell.value, list) or not cell.value:
        return None
    if all(map(is_pair, cell.value)):
        return from_pairs(cell)
    opening = {name for each in cell.value[:3] if isinstance(each, dict) for name in folded_keys(tuple(each))}
    if opening.isdisjoint(_SIDES["user"]) or opening.isdisjoint(_SIDES["assistant"]):
        return None
    messages = []
    for number, exchange in enumerate(cell.items(), 1):
        sides = {role: exchange.take(*names) for role, names in _SIDES.items()}
        if all(side.value is None for side in sides.values()):
            raise Rejected("bad_turn", f"exchange {number} of `{cell.path}` has neither a prompt nor a reply")
        messages += [
            {"role": role, "content": text_of(side)}
            for role, side in sides.items()
            if side.value or (side.value is not None and role != "system")
        ]
    return messages or None


def from_pairs(cell: Node) -> list[Message]:
    return [
        {"role": role, "content": text_of(side)}
        for pair in cell.items()
        for role, side in zip(("user", "assistant"), pair.items(), strict=True)
    ]

"""One string in which `Human:` and `Assistant:` open the turns, as in Anthropic's HH-RLHF, Guanaco and Glaive."""

import re
from typing import Any

from shardmill.base.patterns import lazy_pattern
from shardmill.tokenizing.chat.conversation import Message
from shardmill.tokenizing.chat.shapes.nodes import Node
from shardmill.tokenizing.chat.shapes.turns import TurnReader

_OPENING = lazy_pattern(r"\s*(### )?(System|Human|User|USER):")
_ROLES = {
    "system": "system",
    "human": "user",
    "user": "user",
    "assistant": "assistant",
    "function response": "tool",
}


def from_cell(cell: Node, reader: TurnReader) -> list[Message] | None:
    return from_text(cell.value)


def from_text(text: Any) -> list[Message] | None:
    if not isinstance(text, str) or not (opening := _OPENING.match(text)):
        return None
    # Only the transcript's own separator and names open a turn, so a turn may quote others.
    separator = opening[1] or ("\n\n" if "\n\nAssistant:" in text else "\n")
    user = opening[2] if opening[2] != "System" else "Human" if f"{separator}Human:" in text else "User"
    others = "ASSISTANT|FUNCTION RESPONSE" if user == "USER" else "Assistant"
    cut = [opening[2], *re.split(f"{separator}({user}|{others}):", text[opening.end() :])]
    # Glaive's end marker does what the template's will.
    messages = [
        {"role": _ROLES[name.lower()], "content": said.strip().removesuffix("<|endoftext|>").rstrip()}
        for name, said in zip(cut[::2], cut[1::2], strict=True)
    ]
    return messages if any(message["role"] == "assistant" for message in messages) else None

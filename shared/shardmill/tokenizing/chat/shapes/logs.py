"""A logged call to a model's API: the bodies of a request and of its response, as each vendor writes them."""

from shardmill.base.errors import Rejected
from shardmill.tokenizing.chat.conversation import Message
from shardmill.tokenizing.chat.shapes.content import text_of
from shardmill.tokenizing.chat.shapes.nodes import Node
from shardmill.tokenizing.chat.shapes.turns import TurnReader

SYSTEM_KEYS = ("system", "system_prompt", "system_message", "systeminstruction", "system_instruction")
_REQUEST_KEYS = ("messages", "contents", "input")
_OPTIONS_KEYS = ("choices", "candidates")


def from_body(cell: Node, reader: TurnReader) -> list[Message] | None:
    if not isinstance(cell.value, dict):
        return None
    if isinstance(cell.value.get("body"), dict):  # a line of a batch
        return from_body(cell.take("body"), reader)
    seen = Node(cell.value, [])
    if reader.are_turns(seen.peek(*_REQUEST_KEYS)):
        if (tools := cell.take("tools")).value:
            reader.tools.append(tools)
        system = text_of(cell.take(*SYSTEM_KEYS, "instructions"))
        opening = [{"role": "system", "content": system}] if system else []
        return opening + reader.messages(cell.take(*_REQUEST_KEYS))
    if reader.are_turns(seen.peek("output")):
        return reader.messages(cell.take("output"))
    return from_options(cell.take(*_OPTIONS_KEYS), reader) if are_options(seen.peek(*_OPTIONS_KEYS)) else None


def is_response(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    is_message = value.get("role") == "assistant" and not value.keys().isdisjoint(("content", "tool_calls"))
    return is_message or any(are_options(value.get(key)) for key in _OPTIONS_KEYS)


def are_options(value: object) -> bool:
    """Whether it is a response's `choices`, and not those of a quiz."""
    first = value[0] if value and isinstance(value, list) else None
    return isinstance(first, dict) and (
        isinstance(first.get("message") or first.get("content"), dict) or "finish_reason" in first
    )


def from_options(options: Node, reader: TurnReader) -> list[Message]:
    if len(options.value) > 1:
        raise Rejected("bad_turn", f"`{options.path}` holds several replies; choose one in a `transform`")
    said = options.item(options.value[0]).take("message", "content", "text")
    if reader.is_turn(said.value):
        return reader.messages(said.item([said.value]))
    return [{"role": "assistant", "content": text_of(said)}]

"""A column that holds the conversation. If that stops short of a reply, the response column is the reply."""

from shardmill.tokenizing.chat.conversation import Message
from shardmill.tokenizing.chat.shapes import lists, logs
from shardmill.tokenizing.chat.shapes.context import with_context
from shardmill.tokenizing.chat.shapes.nodes import folded, parsed
from shardmill.tokenizing.chat.shapes.row import Row

_NAMES = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns", "contents")
COLUMNS = {"messages": _NAMES, "options": ("choices", "candidates")}
NEEDS = ("messages",)


def from_row(row: Row) -> list[Message] | None:
    messages = conversation_of(row)
    if row.context and (asked := next((turn for turn in messages or () if turn["role"] == "user"), None)):
        asked["content"] = with_context(row, "", asked["content"])
    if messages and row.peek("response") not in (None, "") and _lacks_response(row, messages):
        messages += row.reply()
    elif messages and messages[-1]["role"] != "assistant" and logs.are_options(parsed(row.peek("options"))):
        messages += logs.from_options(row.take("options").parsed(), row.reader)
    return messages


def _lacks_response(row: Row, messages: list[Message]) -> bool:
    last = messages[-1]
    if "response" in row.named:
        return last != {"role": "assistant", "content": row.peek("response")}
    # Beside an agent's trace, an `answer` is what it was graded against.
    is_reference = folded(row.places["response"][0]) in ("answer", "solution")
    return last["role"] in ("user", "tool") and not (
        is_reference and any(turn["role"] == "assistant" for turn in messages)
    )


def conversation_of(row: Row) -> list[Message] | None:
    """The cell may hold it as JSON, and inside a record of its own."""
    cell = row.take("messages").parsed()
    if isinstance(cell.value, dict) and not lists.are_columns(cell.value, row.reader):
        if (tools := cell.take("tools")).value:
            row.reader.tools.append(tools)
        cell = cell.take(*_NAMES, filled=True)
    return row.turns(cell)

"""ChatGPT's export: a tree of turns, of which the branch that was last on the screen is the conversation."""

from typing import Any

from shardmill.base.errors import Rejected
from shardmill.tokenizing.chat.conversation import Message
from shardmill.tokenizing.chat.shapes.row import Row

COLUMNS = {"tree": ("mapping",), "leaf": ("current_node",)}
NEEDS = ("tree", "leaf")
_NOT_SHOWN = ("thoughts", "reasoning_recap", "user_editable_context", "model_editable_context")


def from_row(row: Row) -> list[Message] | None:
    """The tree stays listed as unused, since its other branches are."""
    if not isinstance(tree := row.peek("tree"), dict):
        return None
    row.root.open()
    nodes, name, messages = dict(tree), row.peek("leaf"), []
    try:
        while name is not None:
            node = nodes.pop(name)
            if message := _message(node.get("message"), row):
                messages.append(message)
            name = node.get("parent")
    except (LookupError, TypeError, AttributeError):
        raise Rejected("bad_turn", "`mapping` has no whole branch that ends at `current_node`") from None
    if not messages:
        raise Rejected("empty", broken=False)
    return messages[::-1]


def _message(given: Any, row: Row) -> Message | None:
    if not given or given["content"]["content_type"] in _NOT_SHOWN:
        return None
    role, content = row.reader.plain_roles[given["author"]["role"]], given["content"]
    if content["content_type"] != "text" or role == "tool" or given.get("recipient", "all") != "all":
        raise Rejected("has_media", broken=False)  # the reply rests on an image, a file or a page
    text = "".join(content["parts"])
    return {"role": role, "content": text} if text else None

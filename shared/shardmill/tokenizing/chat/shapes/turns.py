"""A list of turns, each with a speaker: OpenAI's, Anthropic's, Gemini's, ShareGPT's, and Responses' items."""

from typing import Any

from shardmill.base.errors import Rejected
from shardmill.recipe.source import Columns
from shardmill.tokenizing.chat.conversation import Message
from shardmill.tokenizing.chat.shapes.calls import NAME_KEYS, call_of, calls_of
from shardmill.tokenizing.chat.shapes.content import (
    ITEMS,
    REASONING_KEYS,
    Content,
    content_of,
    read_part,
    reasoning_of,
    result_text,
)
from shardmill.tokenizing.chat.shapes.nodes import Node, folded, folded_keys, truth

_CALL = "call"  # ShareGPT gives a tool call a speaker of its own
SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter", "end-user"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai"),
    "tool": (
        "tool",
        "observation",
        "function",
        "function_response",
        "tool_response",
        "ipython",
        "environment",
    ),
    _CALL: ("function_call", "tool_call"),
}
_ROLES = {name: role for role, names in SPEAKERS.items() for name in names}
_ROLE_KEYS = ("role", "from", "speaker")
# These have other uses too, so they name a speaker only if it is a known one. LangChain's is `type`.
_WEAK_ROLE_KEYS = ("author", "sender", "type")
_CONTENT_KEYS = ("content", "value", "text", "message", "parts", "refusal", "utterance")
_CALL_KEYS = ("tool_calls", "function_call", "function_calls")
# Each flag, and the value with which it says that the turn is trained.
LOSS_FLAGS = {"masked": False} | dict.fromkeys(
    ("weight", "loss", "train", "training", "trainable", "loss_weight", "loss_mask", "step_loss_mask"), True
)
_USUAL_EXTRAS = {"assistant": ("reasoning_content", "tool_calls"), "tool": ("name", "tool_call_id")}
_RARE_KEYS = (*LOSS_FLAGS, "name", "tool_call_id", "tools", "functions", "type")


class TurnReader:
    """`tools` and `names` collect what the record's reader may or may not have a use for. `has_loss_flags` is
    whether a reply of the record is marked as untrained.
    """

    def __init__(self, columns: Columns, reads_markers: bool = False) -> None:
        self.reads_markers, self.has_loss_flags = reads_markers, False
        self.role_keys = (folded(columns.role),) if columns.role else _ROLE_KEYS
        self.content_keys = (folded(columns.content),) if columns.content else _CONTENT_KEYS
        self.roles = _ROLES | {
            folded(name): _ROLES.get(folded(role), "") for name, role in columns.roles.items()
        }
        self.plain_roles = {name: role for name, role in self.roles.items() if role and role != _CALL}
        self._has_usual_keys = not (columns.role or columns.content)
        self.tools: list[Node] = []
        self.names: list[Node] = []
        self.null_filled = False

    def is_turn(self, turn: Any) -> bool:
        if not isinstance(turn, dict):
            return False
        if self.role_keys[0] in turn or not folded_keys(tuple(turn)).keys().isdisjoint(self.role_keys):
            return True
        return str(turn.get("type")) in ITEMS or self._weak_role_key(turn) is not None

    def has_text(self, turn: dict[Any, Any]) -> bool:
        """An object may have a `role` or a `from` and be no turn, such as a person or a journey."""
        keys = folded_keys(tuple(turn)).keys()
        return not keys.isdisjoint((*self.content_keys, *_CALL_KEYS)) or str(turn.get("type")) in ITEMS

    def _weak_role_key(self, turn: dict[Any, Any]) -> str | None:
        if turn.keys().isdisjoint(self.content_keys) and turn.keys() != {"type", "data"}:
            return None
        return next((key for key in _WEAK_ROLE_KEYS if folded(turn.get(key)) in self.plain_roles), None)

    def are_turns(self, turns: Any) -> bool:
        if not isinstance(turns, list) or not turns or not self.is_turn(turns[0]):
            return False
        return "type" not in turns[0] or "role" in turns[0] or all(map(self.is_turn, turns))  # or else parts

    def plain(self, turns: Any) -> list[Message] | None:
        """The usual case, at a fraction of the cost: each turn is a speaker and a string, with nothing left over."""
        try:
            at = len(self.role_keys) > 1 and len(self.content_keys) > 1 and "from" in turns[0]
            role, content, roles, messages = self.role_keys[at], self.content_keys[at], self.plain_roles, []
            for turn in turns:
                text = turn[content]
                if type(text) is not str or (
                    len(turn) != 2 and sum(v is not None for v in turn.values()) != 2
                ):
                    return None
                messages.append({"role": roles[turn[role]], "content": text})
        except (LookupError, TypeError, AttributeError):
            return None
        return messages

    def messages(self, node: Node) -> list[Message]:
        turns = node.value
        # Parquet gives every struct of a column all the keys of the others, as nulls.
        self.null_filled = isinstance(turns[0], dict) and turns[0].get("tool_calls", ()) is None
        if plain := self.plain(turns):
            return plain
        messages: list[Message] = []
        for number, turn in enumerate(turns, 1):
            try:
                if message := self._usual(turn, node):
                    _add(messages, message, False)
                else:
                    self._read(node.item(turn), messages)
            except Rejected as error:
                where = f"turn {number}" + (f" of `{node.path}`" if node.path else "")
                raise Rejected(
                    error.reason, error.detail and f"{where}: {error.detail}", error.broken
                ) from None
        for message in messages:
            message.pop(_OPEN, None)
        return messages

    def _usual(self, turn: Any, turns: Node) -> Message | None:
        """What `_read` would give for a turn with only OpenAI's usual keys, or only ShareGPT's."""
        if not self._has_usual_keys or type(turn) is not dict:
            return None
        if len(turn) > 2:
            turn = {key: value for key, value in turn.items() if value is not None}
        speaker, text = (
            (turn.get("from"), turn.get("value"))
            if "from" in turn
            else (turn.get("role"), turn.get("content"))
        )
        if type(speaker) is not str or type(text) is not str or not (role := self.plain_roles.get(speaker)):
            return None
        message: Message = {"role": role, "content": text}
        if len(turn) == 2:
            return message
        extras = [key for key in _USUAL_EXTRAS.get(role, ()) if key in turn]
        if len(turn) != 2 + len(extras) or any(
            type(turn[key]) is not str for key in extras if key != "tool_calls"
        ):
            return None
        for key in extras:
            if (value := turn[key]) and key == "tool_calls":
                value = calls_of(
                    Node(value, turns.leftovers, f"{turns.path}.{key}".lstrip("."), True), self.null_filled
                )
            if value:
                message[key] = value
        return message

    def _read(self, turn: Node, messages: list[Message]) -> None:
        if not isinstance(turn.value, dict):
            raise Rejected("bad_turn", f"it is {type(turn.value).__name__}, not an object")
        if turn.value.keys() == {"type", "data"} and self.is_turn(turn.value["data"]):
            turn.pop("type")  # LangChain's stored messages have it inside too
            turn = turn.take("data")
        role, content = self._content(turn)
        has_channel = (
            role == "assistant" and not content.calls and turn.peek("channel") in ("analysis", "final")
        )
        if has_channel and turn.pop("channel") == "analysis":  # gpt-oss reasons in a message of its own
            role, content = _CALL, Content(reasoning=content.reasoning + content.text)
        joins, role = role == _CALL, "assistant" if role == _CALL else role
        if role == "assistant" and (key := turn.key(*REASONING_KEYS, "tool_plan", filled=True)):
            thought = reasoning_of(turn.at(key))
            if thought not in content.reasoning:
                content.reasoning = "\n\n".join(filter(None, [thought, content.reasoning]))
        *results, message = spoken(role, content)
        messages += results
        if turn.has(*_RARE_KEYS):
            self._read_rare_keys(turn, message, joins)
        if joins and not content.calls:
            message[_OPEN] = True
        _add(messages, message, joins and bool(content.calls))

    def _content(self, turn: Node) -> tuple[str, Content]:
        speaker = turn.pop(*self.role_keys)
        if speaker is None and (key := self._weak_role_key(turn.value)):
            speaker = turn.pop(key)
        if speaker is None:
            if str(turn.peek("type")) not in ITEMS:
                raise Rejected("bad_turn", "it names no speaker; set `columns.role`")
            read_part(turn, content := Content(null_filled=self.null_filled))
            return "tool" if content.results else _CALL, content
        if not (role := self.roles.get(folded(speaker))):
            raise Rejected(
                "unknown_role", f"{speaker!r}; map it to system, user, assistant or tool in `columns.roles`"
            )
        calls = turn.take(*_CALL_KEYS, filled=True)
        if role == _CALL:
            given = calls if calls.value else turn.take(*self.content_keys, filled=True)
            if given.value is None and turn.key(*NAME_KEYS) is not None:
                return role, Content(calls=[call_of(turn, self.null_filled)])
            if not (made := calls_of(given, self.null_filled)):
                raise Rejected("bad_tool_call", "a call is empty")
            return role, Content(calls=made)
        if not calls.value and not turn.has(*self.content_keys):
            raise Rejected("bad_turn", "it has no text; set `columns.content`")
        said = turn.take(*self.content_keys)
        if role == "tool" and not _holds_results(said.value):
            content = Content(result_text(said))
        else:
            content = content_of(said, self.null_filled)
        if calls.value:
            content.calls += calls_of(calls, self.null_filled)
        return role, content

    def _read_rare_keys(self, turn: Node, message: Message, joins: bool) -> None:
        is_reply = message["role"] == "assistant"
        for flag, trained in LOSS_FLAGS.items():
            # A weight of 0.5, or a wish to train the user's words, cannot be met, and stays unread.
            if (
                flag in turn.keys
                and (said := truth(turn.peek(flag))) is not None
                and (is_reply or said != trained)
            ):
                turn.pop(flag)
                if is_reply and said != trained:
                    message["weight"], self.has_loss_flags = 0, True
        if not joins:
            if (name := turn.take("name", filled=True)).value:
                message["name"] = str(name.value)
                if message["role"] != "tool":
                    self.names.append(name)
            if number := turn.pop("tool_call_id"):
                message["tool_call_id"] = str(number)
        if turn.peek("type") == "message":
            turn.pop("type")
        if (tools := turn.take("tools", "functions", filled=True)).value:
            self.tools.append(tools)


def spoken(role: str, content: Content) -> list[Message]:
    """One message, after any results of tools that Anthropic and Gemini put in the user's turn."""
    message: Message = {"role": role, "content": content.text}
    if role != "assistant":
        if content.calls or content.reasoning:
            raise Rejected("bad_turn", f"a {role} turn has tool calls or reasoning")
        return content.results if content.results and not content.text else [*content.results, message]
    if content.results:
        raise Rejected("bad_turn", "a reply holds a tool's result")
    if content.reasoning:
        message["reasoning_content"] = content.reasoning
    if content.calls:
        message["tool_calls"] = content.calls
    return [message]


_OPEN = "open"  # marks a reply that so far is only reasoning


def _add(messages: list[Message], message: Message, is_call: bool) -> None:
    """A call joins the reply before it, and a reply joins its reasoning. If either is untrained, both are."""
    last = messages[-1] if messages else None
    if not last or last["role"] != "assistant" or message["role"] != "assistant":
        messages.append(message)
    elif last.pop(_OPEN, False) or is_call:
        for key, value in message.items():
            last[key] = last[key] + value if key in last and key in _JOINED else value
    else:
        messages.append(message)


_JOINED = ("content", "reasoning_content", "tool_calls")


def _holds_results(content: Any) -> bool:
    """Whether a tool's turn has typed results, and not one result that happens to be a list."""
    keys = ("functionResponse", "function_response", "toolResult", "tool_use_id", "toolCallId")
    return isinstance(content, list) and any(
        isinstance(part, dict) and any(map(part.get, keys)) for part in content
    )


def untrained(messages: list[Message]) -> list[Message]:
    """Replies that only lead up to the one that is trained."""
    for message in messages:
        if message["role"] == "assistant":
            message["weight"] = 0
    return messages


def from_cell(cell: Node, reader: TurnReader) -> list[Message] | None:
    return reader.messages(cell) if reader.are_turns(cell.value) else None

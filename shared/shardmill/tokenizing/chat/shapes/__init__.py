"""Recognizes the shapes that conversations have in files, and says what a record holds besides."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from shardmill.base.errors import Rejected
from shardmill.base.patterns import lazy_pattern
from shardmill.recipe.source import Columns
from shardmill.tokenizing.chat.conversation import Conversation, Message
from shardmill.tokenizing.chat.shapes import (
    call_lists,
    exchanges,
    lists,
    logs,
    markers,
    messages,
    pairs,
    preferences,
    spans,
    transcripts,
    trees,
    turns,
)
from shardmill.tokenizing.chat.shapes.calls import tools_of
from shardmill.tokenizing.chat.shapes.content import REASONING_KEYS, passages_of, reasoning_of
from shardmill.tokenizing.chat.shapes.context import context_columns
from shardmill.tokenizing.chat.shapes.nodes import Leftovers, Node, folded, folded_keys, parsed
from shardmill.tokenizing.chat.shapes.row import CellShape, Path, Row
from shardmill.tokenizing.chat.variables import variables_of


class RowShape(Protocol):
    COLUMNS: Any  # each part that it adds, and the lower-case names that its column may have
    NEEDS: Any  # the parts without which it is not tried

    def from_row(self, row: Row) -> list[Message] | None: ...


# A shape is a module, listed here. It says which columns make a conversation, or how one cell holds it.
# The first that returns messages wins.
ROW_SHAPES: tuple[RowShape, ...] = (preferences, messages, pairs, call_lists, spans, trees)
CELL_SHAPES: tuple[CellShape, ...] = (
    turns.from_cell,
    lists.from_cell,
    exchanges.from_cell,
    transcripts.from_cell,
    markers.from_cell,
)

COLUMNS: dict[str, tuple[str, ...]] = {
    part: names for shape in ROW_SHAPES for part, names in shape.COLUMNS.items()
} | {
    # These mean the same in every shape.
    "reasoning": (*REASONING_KEYS, "cot", "complex_cot", "chain_of_thought", "reasoning_trace", "think"),
    "system": logs.SYSTEM_KEYS,
    "tools": ("tools", "functions"),
    "variables": ("chat_template_kwargs", "template_kwargs"),
    "media": ("images", "image", "videos", "video", "audios", "audio"),
}
TEXT_FIELDS = ("text", "content", "document", "body")
_NO_RIVAL = ("id", "type", "time", "tokens", "length", "score", "_ms")
_PARTS_AS_JSON = lazy_pattern(r"""\[\{"(text":|type": ?"text")|\{("role": ?"\w+", ?)?"parts":""")


@dataclass(frozen=True, slots=True)
class _ColumnUse:
    """What one set of column names allows."""

    places: dict[str, Path]
    shapes: tuple[RowShape, ...]
    # The columns of a record that has only a conversation, or only a prompt and a response: most records.
    plain: tuple[Any, ...]
    # A prompt's column that may as well say who asked: `user`, where another column could be the prompt.
    doubtful: Any
    context: tuple[Path, ...]  # the columns that join the prompt
    passed: tuple[Any, ...]  # the columns that the template reads, such as `documents`


_BARE = _ColumnUse({}, (), (), None, (), ())  # of a record that is only its turns


class ConversationReader:
    """After `read`, `leftovers` holds the parts of the record that went unread, and `names` its speakers' names.
    `doubtful_prompt` is what was read as the prompt, if that may be the name of who asked.

    `directed` says that the records are conversations, whatever `text` they have too. `template` is the text of
    the template: "" if there is none, so that tools and variables go unread, and None if it is not known.
    """

    def __init__(
        self,
        field: str | None,
        columns: Columns,
        directed: bool = False,
        template: str | None = None,
    ) -> None:
        self.turns = turns.TurnReader(columns, reads_markers=template != "")
        self._columns = columns
        named = {part: getattr(columns, part, None) for part in COLUMNS if part != "context"} | {
            "messages": columns.messages or field
        }
        self._names = {part: name for part, name in named.items() if name}
        self._named = frozenset(self._names)
        self._directed = directed or bool(field) or any(columns.model_dump().values())
        # A `field` that holds a transcript is a text, unless the recipe asks for a conversation.
        keeps_text = field and not directed and not any(columns.model_dump().values())
        self._cell_shapes = tuple(s for s in CELL_SHAPES if not (keeps_text and s is transcripts.from_cell))
        if columns.messages:
            self._cell_shapes += (lists.alternating,)
        self._template = template or ""
        self._variables = None if template is None else set(re.findall(r"\w+", template))
        self._uses: dict[tuple[Any, ...], _ColumnUse] = {}
        self.leftovers: Leftovers = []
        self.names: list[Node] = []
        self.doubtful_prompt: Any = None

    def recognizes(self, record: Any) -> bool:
        """Whether the record is a conversation, be it a broken one."""
        text = record.get(folded_keys(tuple(record)).get("text")) if isinstance(record, dict) else None
        has_text = isinstance(text, str) and bool(text.strip())
        try:
            return (self._directed or not has_text) and self.read_if_known(record) is not None
        except Rejected:
            return True

    def parts_of(self, record: dict[Any, Any]) -> Mapping[str, Path]:
        """The column that it has for each key of `COLUMNS`, if any."""
        return (self._uses.get(tuple(record)) or self._column_use(record)).places

    def read(self, record: Any) -> Conversation:
        if (conversation := self.read_if_known(record)) is not None:
            return conversation
        row = self._row(record, self._column_use(record)) if isinstance(record, dict) else None
        cell = row.take("messages").parsed() if row else Node(record, [])
        if isinstance(cell.value, list) and cell.value:
            self.turns.messages(cell)  # it says what is wrong with the first turn
        elif not cell.value and (record == [] or cell.path):
            raise Rejected("empty", broken=False)
        raise Rejected("not_a_conversation", cell.path and f"`{cell.path}` holds no list of turns")

    def read_if_known(self, record: Any) -> Conversation | None:
        self.doubtful_prompt, self.turns.has_loss_flags = None, False
        try:
            if not isinstance(record, dict):
                if not isinstance(record, list) and not markers.family_of(record):
                    return None
                row = self._row(record, _BARE)
                return self._finished(row, found, _BARE) if (found := row.turns(row.root)) else None
            use = self._uses.get(tuple(record)) or self._column_use(record)
            if use.doubtful:
                self.doubtful_prompt = record[use.doubtful]
            if plain := use.plain:
                found = (
                    self.turns.plain(record[plain[0]])
                    if len(plain) == 1
                    else pairs.plain(*map(record.get, plain))
                )
                if found:
                    self.leftovers, self.names = [], []
                    if len(record) > len(plain):
                        self.leftovers.append(
                            ("", {k: v for k, v in record.items() if k not in plain}, False)
                        )
                    return Conversation(found)
            for shape in use.shapes:
                # Each shape starts afresh, since one that gives up may have taken something.
                if found := shape.from_row(row := self._row(record, use)):
                    return self._finished(row, found, use)
            return None
        except RecursionError:
            raise Rejected("too_deep") from None

    def _row(self, record: Any, use: _ColumnUse) -> Row:
        self.turns.tools, self.turns.names, self.turns.null_filled = [], [], False
        self.leftovers = []
        root, is_rendered = Node(record, self.leftovers), self._variables != set()
        return Row(
            root,
            use.places,
            self._named,
            self.turns,
            self._cell_shapes,
            is_rendered,
            use.context,
            self._columns.first_choice,
        )

    def _finished(self, row: Row, found: list[Message], use: _ColumnUse) -> Conversation:
        places = row.places
        if "media" in places and row.peek("media"):
            raise Rejected("has_media", broken=False)
        if "reasoning" in places:
            _add_reasoning(row, found)
        if "system" in places and (system := _system_prompt(row)):
            opening = {"role": "system", "content": system}
            if found[0] != opening:
                found.insert(0, opening)
        self.names = self.turns.names and [
            name for name in self.turns.names if name.leftovers is self.leftovers
        ]
        tools = self._tools(row) if "tools" in places or self.turns.tools else None
        given = {key: row.root.at(key).parsed().value for key in use.passed}
        variables = {key: value for key, value in given.items() if value not in (None, "", [], {})}
        variables |= (self._template_variables(row) if "variables" in places else None) or {}
        return Conversation(found, tools, variables or None)

    def _tools(self, row: Row) -> list[dict[str, Any]] | None:
        """From their column, or else from the turn that lists them."""
        tools, used = None, None
        for node in (row.take("tools"), *self.turns.tools):
            if tools is None and row.is_rendered:
                tools, used = tools_of(node, self.turns.null_filled), node.value
            elif node.value != used and parsed(node.value):
                node.leave()
        return tools

    def _template_variables(self, row: Row) -> dict[str, Any] | None:
        given = row.take("variables").parsed()
        if not isinstance(given.value, dict):
            given.leave()
            return None
        given.in_turn = True  # it was meant to have an effect, as a turn's key is
        known = [key for key in given.open() if self._variables is None or key in self._variables]
        return {key: value for key in known if (value := given.at(key).value) is not None} or None

    def _column_use(self, record: dict[Any, Any]) -> _ColumnUse:
        found = {part: find_column(record, name) for part, name in self._names.items()}
        if "prompt" in found or "response" in found:
            found.setdefault("messages", ())
            found |= dict.fromkeys(pairs.BESIDE_PROMPT if "prompt" in found else (), ())
        elif "messages" in found:
            found |= {"prompt": (), "chosen": ()}
        if "response" in self._named:
            found |= {"chosen": (), "calls": ()}
        named_context = [path for name in self._columns.context if (path := find_column(record, name))]
        for part, names in COLUMNS.items():
            free = (
                path
                for name in names
                if (path := find_column(record, name)) and path not in (*found.values(), *named_context)
            )
            found.setdefault(part, next(free, ()))
        is_whole = found["messages"] or found["chosen"] or (found["prompt"] and found["response"])
        if not is_whole and self._named.isdisjoint(("messages", "prompt", "response")):
            found |= _paired(record)
        if not found["system"] and found["prompt"] == ("input",):  # as in Responses
            found["system"] = find_column(record, "instructions")
        if found["messages"] and "reasoning" not in self._named:
            found["reasoning"] = ()
        places = {part: path for part, path in found.items() if path}
        shapes = tuple(shape for shape in ROW_SHAPES if all(part in places for part in shape.NEEDS))
        # A record that is no conversation is spared loading Jinja.
        spare = (key for key in record if shapes and (key,) not in places.values())
        passed = tuple(key for key in spare if self._template and key in variables_of(self._template))
        context = named_context
        if "prompt" in places and "prompt" not in self._named and "messages" not in places:
            taken = [path for part, path in places.items() if part != "options"]  # only a log's, beside turns
            taken += [*named_context, *((key,) for key in passed)]
            context = context + [(key,) for key in context_columns(record) if (key,) not in taken]
        plain: tuple[str, ...] = ()
        if places.keys() - {"prompt", "question"} == {"messages"}:
            plain = ("messages",)
        elif places.keys() - {"context"} == {"prompt", "response"}:
            plain = ("prompt", "response", "context")[: len(places)]
        flat = all(len(path) == 1 for path in places.values()) and not context and not passed
        if len(self._uses) > 1000:
            self._uses.clear()
        user = find_column(record, "user")
        is_guess = places.get("prompt") == user and "prompt" not in self._named
        has_rival = "context" in places or find_column(record, "request")
        doubtful = user[0] if is_guess and has_rival and "messages" not in places else None
        columns = tuple(places[part][0] for part in plain if flat)
        use = _ColumnUse(places, shapes, columns, doubtful, tuple(context), passed)
        self._uses[tuple(record)] = use
        return use


def _paired(record: dict[Any, Any]) -> dict[str, Path]:
    keys = folded_keys(tuple(record))
    sides = [list(filter(side.fullmatch, keys)) for side in (pairs.ASKS, pairs.ANSWERS)]
    named = [key for side in sides for key in side]
    rivals = [key for key in keys if pairs.LIKE_A_SIDE.search(key) and not key.endswith(_NO_RIVAL)]
    only = [(named[0], named[1])] if list(map(len, sides)) == [1, 1] and set(rivals) <= set(named) else []
    for prompt, response in (*pairs.PAIRED, *only) if keys.keys().isdisjoint(TEXT_FIELDS) else ():
        if prompt in keys and response in keys:
            return {"prompt": (keys[prompt],), "response": (keys[response],), "context": (), "calls": ()}
    return {}


def find_column(record: dict[Any, Any], name: str) -> Path:
    """The column of that name in any letter case. `data.messages` reaches into a nested record."""
    if name in record:
        return (name,)
    if (key := folded_keys(tuple(record)).get(folded(name))) is not None:
        return (key,)
    outer, dot, inner = name.partition(".")
    path = find_column(record, outer) if dot else ()
    return (*path, *inner.split(".")) if path else ()


def _system_prompt(row: Row) -> str:
    """A table holds its parts as JSON. Any other JSON there is the prompt itself."""
    cell = row.take("system")
    is_parts = isinstance(cell.value, str) and _PARTS_AS_JSON.match(cell.value)
    return passages_of(cell.parsed() if is_parts else cell)


def _add_reasoning(row: Row, found: list[Message]) -> None:
    value = row.peek("reasoning")
    is_setting = isinstance(value, bool | dict) or value in ("on", "off", "low", "medium", "high")
    replies = [message for message in found if message["role"] == "assistant"]
    if not replies or "reasoning_content" in replies[-1] or (is_setting and "reasoning" not in row.named):
        return
    if thought := reasoning_of(row.take("reasoning")):
        replies[-1]["reasoning_content"] = thought

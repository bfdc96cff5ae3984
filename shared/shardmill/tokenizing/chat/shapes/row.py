"""A record as a shape sees it: its columns by the part that they play."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shardmill.base.errors import Rejected
from shardmill.tokenizing.chat.conversation import Message
from shardmill.tokenizing.chat.shapes import logs
from shardmill.tokenizing.chat.shapes.content import are_passages, as_json, content_of, is_data
from shardmill.tokenizing.chat.shapes.nodes import NOTHING, Node, folded, parsed
from shardmill.tokenizing.chat.shapes.turns import TurnReader, spoken

Path = tuple[Any, ...]  # a column, then keys within it
CellShape = Callable[[Node, TurnReader], list[Message] | None]


@dataclass(slots=True)
class Row:
    root: Node
    places: dict[str, Path]  # by part, for the parts that the record has
    named: frozenset[str]  # the parts that the recipe names
    reader: TurnReader
    cell_shapes: Sequence[CellShape]
    is_rendered: bool  # whether a chat template will write the turns
    context: Sequence[Path] = ()  # the columns that join the prompt
    first_choice: int | None = None

    def peek(self, part: str) -> Any:
        value = self.root.value if part in self.places else None
        for key in self.places.get(part, ()):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def take(self, part: str) -> Node:
        return self.at(self.places[part]) if part in self.places else NOTHING

    def at(self, path: Path) -> Node:
        node = self.root
        for key in path:
            node = node.at(key)
        return node

    def turns(self, cell: Node) -> list[Message] | None:
        """The conversation that one cell holds, in any shape."""
        cell = cell.parsed()
        for shape in self.cell_shapes:
            if messages := shape(cell, self.reader):
                return messages
        return None

    def reply(self) -> list[Message]:
        """A table holds a logged response as JSON. Any other JSON there is what the model wrote."""
        cell = self.take("response")
        if (
            isinstance(cell.value, str)
            and cell.value.startswith("{")
            and logs.is_response(parsed(cell.value))
        ):
            cell = cell.parsed()
        return self.side("assistant", cell)

    def side(self, role: str, cell: Node) -> list[Message]:
        """A prompt or a response: a text, parts, one turn or several."""
        value = cell.value
        if type(value) is str:
            return [{"role": role, "content": value}]
        if self.reader.are_turns(value) and self.reader.has_text(value[0]):
            return self.reader.messages(cell)
        if self.reader.is_turn(value) and self.reader.has_text(value):
            return self.reader.messages(cell.item([value]))
        if logged := logs.from_body(cell, self.reader):
            return logged
        if isinstance(value, dict) and folded(cell.path) in ("answer", "answers"):
            if {"aliases", "value"} <= value.keys():  # TriviaQA's
                return self.side(role, cell.at("value"))
            if "answer_start" in value and "text" not in value:
                raise Rejected(
                    "bad_turn", f"`{cell.path}` holds spans of a passage; choose one in a `transform`"
                )
        # Under `answer`, a list has the answers that would each be accepted, and `text` has an extracted one.
        if is_data(value) and not (
            folded(cell.path) == "answer" and (are_passages(value) or "text" in value)
        ):
            return [{"role": role, "content": as_json(value)}]
        # Elsewhere, objects with a `text` are the parts of one message, as Gemini writes them.
        if are_passages(value) and (folded(cell.path) == "answer" or all(isinstance(x, str) for x in value)):
            raise Rejected("bad_turn", f"`{cell.path}` holds several texts; choose one in a `transform`")
        return spoken(role, content_of(cell))

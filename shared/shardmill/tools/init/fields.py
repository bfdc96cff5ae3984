"""Which columns hold a source's conversation or text. Where that is not plain, `init` stops and offers the choices."""

import contextlib
import re
from typing import Any, NamedTuple

from shardmill.base.errors import Rejected, ShardmillError
from shardmill.lanes.columns import FirstRecords, mostly, texts_in
from shardmill.lanes.detection import is_loose_turn
from shardmill.lanes.questions import as_columns, as_field
from shardmill.lanes.records import value_at
from shardmill.lanes.text_column import Candidates, ask, is_headerless, quoted, turns_answer
from shardmill.recipe.source import Columns
from shardmill.tokenizing.chat.shapes import COLUMNS, TEXT_FIELDS, ConversationReader
from shardmill.tokenizing.chat.shapes.nodes import folded, parsed
from shardmill.tokenizing.chat.shapes.turns import SPEAKERS, TurnReader

_SERIALIZED = re.compile(r"""\s*(array\()?\[\s*\{\s*['"]""")


class Choice(NamedTuple):
    field: str | None = None
    columns: Columns = Columns()
    beside_text: bool = False  # the lane must ask for the conversation, since there is a `text` too
    guess: str = ""


def choose(first: FirstRecords, given: Choice | None) -> Choice:
    """A conversation comes before a text. An empty choice leaves it to the build's own detection."""
    records, cells = first.records, first.cells
    if given:
        is_chat = given.field and not given.columns.model_fields_set and _is_chat(records, given.field)
        return _conversation_in(records, str(given.field)) if is_chat else given
    if not cells or is_loose_turn(records[0]) or is_headerless(first):
        return Choice()
    has_text = any(isinstance(text, str) and text.strip() for text in first.values("text"))
    if mostly(records, ConversationReader(None, Columns(), directed=True).recognizes):
        if settled := _if_contested(first):
            return settled
        if not has_text:
            return Choice()
        named = [
            column for column in cells if folded(column) in COLUMNS["messages"] and _is_chat(records, column)
        ]
        return _conversation_in(records, named[0]) if named else Choice(beside_text=True)
    usual = [column for column in first.names if folded(column) in TEXT_FIELDS and first.texts(column)]
    chats = [column for column in first.usable if _is_chat(records, column)]
    chats = [column for column in chats if not (usual and _has_no_speakers(column, cells[column]))]
    if len(chats) > 1:
        raise ask(first, f"has conversations in {quoted(chats)}.", *map(as_field, chats))
    if chats and len(records) == 1 and _are_pairs(cells[chats[0]][0]):
        what = f"has one list of pairs, in `{chats[0]}`. If each is a record, set `records_at: {chats[0]}`."
        raise ask(first, what, as_field(chats[0], "if they are one conversation"))
    if chats:
        return _conversation_in(records, chats[0])
    if not has_text and (chat := _unreadable_chat(first, strict=not usual)):
        return chat
    if len(usual) == 1 or "text" in map(folded, usual) or not (only := Candidates(first).only_text()):
        return Choice()
    return Choice(only, guess=f"has no usual text field, so the recipe takes its longest, `{only}`.")


def _has_no_speakers(column: str, values: list[Any]) -> bool:
    """Pairs of strings may be anything, such as RefinedWeb's image links and their captions."""
    first: Any = next(filter(None, map(parsed, values)), None)
    are_lists = isinstance(first, list) and isinstance(first[0], list)
    return (
        are_lists
        and folded(column) not in COLUMNS["messages"]
        and not _is_speaker(first[0][0] if first[0] else "")
    )


def _are_pairs(value: Any) -> bool:
    are_objects = isinstance(value, list) and len(value) > 1 and isinstance(value[0], dict)
    return are_objects and not TurnReader(Columns()).are_turns(value)


def _if_contested(first: FirstRecords) -> Choice | None:
    """A build goes by the order of the usual names. That is a guess where another column has as good a claim."""
    reader, records = ConversationReader(None, Columns(), directed=True), first.records
    example = next(record for record in records if isinstance(record, dict))
    places = {part: str(path[0]) for part, path in reader.parts_of(example).items()}
    prompt, response, chosen = map(places.get, ("prompt", "response", "chosen"))
    turns = places.get("messages") if _is_chat(records, places.get("messages", "messages")) else None

    def is_lost(column: str, but_for_copies_of: str | None = None) -> bool:
        def lost(record: Any) -> bool:
            texts, copied = list(texts_in(column, value_at(record, column))), record.get(but_for_copies_of)
            if isinstance(copied, str) and any(copied.strip() in text for text in texts):
                return False
            with contextlib.suppress(Rejected):
                whole = reader.read(record).as_text()
                return any(text.strip() not in whole for text in texts)
            return False

        return mostly(records, lambda record: isinstance(record, dict) and lost(record))

    pair = [as_columns(prompt=prompt, response=response)] if prompt and response else []
    if (
        chosen
        and (turns or pair)
        and "rejected" in places
        and is_lost(chosen)
        and _is_passed_over(reader, example, chosen)
    ):
        options = [as_columns(prompt=prompt, response=chosen)] if prompt else []
        options = [as_field(chosen)] if _is_chat(records, chosen) else options
        what = f"has a reply in `{chosen}`, and another in `{turns or response}`."
        raise ask(first, what, *options, *([as_field(turns)] if turns else pair))
    if turns or not prompt or not response:
        return None
    is_handle = folded(prompt) == "user" and not first.has_prose(prompt)
    for rival in first.cells:
        if rival != prompt and folded(rival) in COLUMNS["prompt"] and first.has_prose(rival):
            options = [as_columns(prompt=rival, response=response), *pair]
            if is_handle:
                guess = f"has names in `{prompt}`, so the recipe takes `{rival}` as the prompt."
                return Choice(columns=Columns(prompt=rival, response=response), guess=guess)
            if folded(rival) != "user" and is_lost(rival, prompt):
                both = as_columns(system=prompt, prompt=rival, response=response)
                raise ask(first, f"may have its prompt in `{prompt}` or in `{rival}`.", both, *options)
    return None


def _is_passed_over(reader: ConversationReader, record: Any, column: str) -> bool:
    with contextlib.suppress(Rejected):
        reader.read(record)
    return any(column in left for prefix, left, _ in reader.leftovers if not prefix)


def _is_chat(records: list[Any], column: str) -> bool:
    reader = ConversationReader(column, Columns(), directed=True)

    def has_reply(record: Any) -> bool:
        # A nested record's turns are found under their own dotted name.
        with contextlib.suppress(Rejected):
            found = not isinstance(value_at(record, column), dict) and reader.read_if_known(record)
            said = found.messages if found else []
            return {"user", "assistant"} <= {
                turn["role"] for turn in said if turn["content"] or len(turn) > 2
            }
        return False

    return mostly(records, has_reply)


def _conversation_in(records: list[Any], column: str) -> Choice:
    if mostly(records, ConversationReader(column, Columns()).recognizes):
        return Choice(column)
    return Choice(columns=Columns(messages=column))  # `field` would read a transcript as text


def _unreadable_chat(first: FirstRecords, strict: bool) -> Choice | None:
    """What looks like a conversation is never passed over for some text beside it."""
    is_turn = TurnReader(Columns()).is_turn
    for column in first.usable:
        cell = next(filter(None, map(parsed, first.cells[column])), None)
        if isinstance(cell, str) and _SERIALIZED.match(cell):
            raise ShardmillError(
                f"{first.file}: `{column}` holds a printed Python list that cannot be read back. Save the data as "
                "JSON Lines or Parquet, or give --field to take a column as text."
            )
        if strict and isinstance(cell, dict) and _is_tree(cell):
            raise ShardmillError(
                f"{first.file}: `{column}` holds a tree of turns. Write each path through it as a list of "
                "`messages`, beforehand or in a lane's `transform`."
            )
        if not strict or not isinstance(cell, list):
            continue
        if is_turn(cell[0]):
            if _has_no_reply(cell) and (replies := first.sides(column)[1]):
                options = [as_columns(prompt=column, response=reply) for reply in replies[:3]]
                raise ask(first, f"has turns with no reply in `{column}`.", *options)
            return Choice(column)  # reading it gives the line, the turn and the cause
        if option := turns_answer(first, column):
            raise ask(first, f"may have turns in `{column}`, under unknown keys.", option)
    return None


def _has_no_reply(turns: list[Any]) -> bool:
    with contextlib.suppress(Rejected):
        return all(
            turn["role"] != "assistant" for turn in ConversationReader(None, Columns()).read(turns).messages
        )
    return False


def _is_speaker(value: Any) -> bool:
    return isinstance(value, str) and folded(value) in (*SPEAKERS["user"], *SPEAKERS["assistant"])


def _values(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []


def _is_tree(value: dict[Any, Any]) -> bool:
    """Whether it has turns inside turns, as OpenAssistant's, or turns that name their `children`, as ChatGPT's."""
    if _is_speaker(value.get("role")):
        return any(
            _is_speaker(inner) for each in value.values() for turn in _values(each) for inner in _values(turn)
        )
    return any(isinstance(node, dict) and {"message", "children"} <= node.keys() for node in value.values())

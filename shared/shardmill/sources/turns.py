"""A file with one turn in each record, read as one conversation in each record.

A conversation's turns may lie anywhere in the file, so they are gathered in a temporary database on disk.
"""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from shardmill.base.errors import Rejected, ShardmillError
from shardmill.base.patterns import lazy_pattern

_ID = lazy_pattern(r"(conversation|conv|chat|session|dialog|dialogue|thread)[_ ]?id|conversation")
_CASE_ID = lazy_pattern(
    r"(ticket|case|call|interaction|transcript|conversation|dialog|dialogue|chat)[_ ]?(id|no|number)"
)
_SPEAKER = lazy_pattern(r"role|from|(speaker|sender|author)([_ ]?(type|role))?")
_TEXT = lazy_pattern(r"content|value|text|message|utterance|body|comment|message[_ ](text|content)")
_ASKED = lazy_pattern(r"question|prompt|query|input|user|human")
_ANSWERED = lazy_pattern(r"answer|response|completion|output|reply|assistant|bot")
_SIDE = lazy_pattern(
    r"system|developer|user|human|prompter|customer|client|assistant|agent|gpt|bot|ai|model"
    r"|tool|end-user|patient|doctor|therapist|student|tutor|teacher|caller|operator|visitor|support"
)
_POSITION = lazy_pattern(
    r"(turn|message)[_ ]?(index|idx|number|no)|turn([_ ]?id)?|position|seq|sequence|order"
)
_TIME = lazy_pattern(r"timestamp|time|created([_ ]?at)?|sent[_ ]?at|ts")
_OF_A_TURN = ("role", "from", "name", "model", "tool_calls", "tool_call_id", "reasoning_content", "weight")
MOST_TURNS, MOST_WITHOUT_SYSTEM = 1000, 40
_PARENT = lazy_pattern(r"parent(_?message)?_?(uu)?id")


def _column(record: dict[str, Any], name: re.Pattern[str]) -> str | None:
    return next((key for key in record if name.fullmatch(key.strip().lower())), None)


def _unwrapped(record: Any) -> Any:
    """An agent's log has each turn under `message`, beside its session and time."""
    turn = record.get("message") if isinstance(record, dict) else None
    if not isinstance(turn, dict) or "role" not in turn:
        return record
    return {key: value for key, value in record.items() if key not in ("message", "type")} | turn


def conversation_column(record: Any) -> str | None:
    """The column that names the conversation, if the record is plainly one turn or numbered exchange of a chat."""
    if not isinstance(record := _unwrapped(record), dict):
        return None
    if all(_column(record, name) for name in (_ASKED, _ANSWERED, _POSITION)) and "history" not in record:
        return _column(record, _ID) if isinstance(record[str(_column(record, _ASKED))], str) else None
    if not _column(record, _TEXT):
        return None
    speakers = (value for key, value in record.items() if _SPEAKER.fullmatch(key.strip().lower()))
    is_turn = any(_SIDE.fullmatch(str(speaker).strip().lower()) for speaker in speakers)
    return _column(record, _ID) or _column(record, _CASE_ID) if is_turn else None


def is_bare_turn(record: Any) -> bool:
    """Whether it is a turn with no column that could name a conversation."""
    return (
        isinstance(record, dict)
        and bool(_SIDE.fullmatch(str(record.get("role") or record.get("from"))))
        and all(key in _OF_A_TURN or _TEXT.fullmatch(key) or _TIME.fullmatch(key) for key in record)
    )


def as_one_conversation(records: Iterable[Any]) -> bytes | None:
    """None if the turns may be those of several: they are many, or a system prompt comes again."""
    turns = list(itertools.islice(records, MOST_TURNS + 1))
    if not 1 < len(turns) <= MOST_TURNS or not all(map(is_bare_turn, turns)):
        return None
    speakers = [turn.get("role") or turn.get("from") for turn in turns]
    is_long = len(turns) > MOST_WITHOUT_SYSTEM and speakers[0] != "system"
    return None if is_long or "system" in speakers[1:] else orjson.dumps({"messages": turns})


def conversations(records: Iterable[Any], column: str, file: str) -> Iterator[bytes]:
    """Each as JSON, in the order of their first turns."""
    import sqlite3

    with contextlib.closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE turns (id TEXT, turn BLOB)")
        database.executemany("INSERT INTO turns VALUES (?, ?)", _keyed(records, column, file))
        rows = database.execute(
            "SELECT min(rowid) OVER (PARTITION BY id), rowid, turn FROM turns ORDER BY 1, 2"
        )
        for _, group in itertools.groupby(rows, key=lambda row: row[0]):
            yield orjson.dumps(_conversation([orjson.loads(row[2]) for row in group], file))


def _keyed(records: Iterable[Any], column: str, file: str) -> Iterator[tuple[str, bytes]]:
    for number, record in enumerate(map(_unwrapped, records), 1):
        if isinstance(record, dict) and record.get(column) not in (None, ""):
            yield str(record[column]), orjson.dumps(record, default=str)
            continue
        fault = f"is broken ({record.detail})" if isinstance(record, Rejected) else f"has no `{column}`"
        raise ShardmillError(
            f"{file} has one turn in each record, and record {number:,} {fault}, so some conversation would "
            "lack a turn. Mend it, or set `turns_by: false` to take each record alone."
        )


def _conversation(turns: list[dict[str, Any]], file: str) -> dict[str, Any]:
    """What all the turns agree on, such as `split` or `license`, becomes a column of the conversation."""
    first = turns[0]
    if parent := _column(first, _PARENT):
        parents = [str(turn[parent]) for turn in turns if turn.get(parent)]
        if len(set(parents)) < len(parents):
            raise ShardmillError(
                f"{file} holds trees: two turns have one `{parent}`. Write each path as a list of `messages`."
            )
    for column in filter(None, [_column(first, _TIME), _column(first, _POSITION)]):
        places = [_place(turn.get(column)) for turn in turns]
        if {type(place) for place in places} in ({float}, {str}):
            turns = [turns[at] for at in sorted(range(len(turns)), key=places.__getitem__)]
        elif float in map(type, places) and _POSITION.fullmatch(column.strip().lower()):
            odd = next(
                turn.get(column) for turn, at in zip(turns, places, strict=True) if type(at) is not float
            )
            raise ShardmillError(
                f"{file} orders its turns by `{column}`, but one has {str(odd)[:40]!r} there."
            )
    shared = {
        key: value
        for key, value in first.items()
        if not any(name.fullmatch(key.strip().lower()) for name in (_SPEAKER, _TEXT, _ASKED, _ANSWERED))
        and all(turn.get(key) == value for turn in turns)
    }
    speakers = [key for key in first if _SPEAKER.fullmatch(key.strip().lower())]
    speaker = next((key for key in speakers if _SIDE.fullmatch(str(first[key]).strip().lower())), None)
    usual = {speaker: "role", _column(first, _TEXT): "content"} if speaker else {}
    names = {key: name for key, name in usual.items() if name not in first}
    return shared | {
        "messages": [{names.get(k, k): v for k, v in turn.items() if k not in shared} for turn in turns]
    }


def _place(value: Any) -> Any:
    """A number or an ISO date, which can be sorted. Else None."""
    with contextlib.suppress(TypeError, ValueError):
        return float(value)
    return value if isinstance(value, str) and re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:", value) else None

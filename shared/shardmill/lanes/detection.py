"""Finds from a source's first records whether it holds text or conversations, and in which columns.

So a wrong field is refused before any work.
"""

import contextlib
import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from shardmill.base.digests import digest
from shardmill.base.display import nearest
from shardmill.base.errors import DamagedStore, Rejected, ShardmillError
from shardmill.base.store import Store
from shardmill.lanes.conditions import covers_absence
from shardmill.lanes.entries import reader_for, renders_turns
from shardmill.lanes.job import Job
from shardmill.lanes.records import ABSENT, selector, value_at
from shardmill.lanes.unread import is_prose
from shardmill.lanes.verdicts import split_of_record
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats.detection import format_by_name
from shardmill.sources.passages import Passage
from shardmill.sources.pieces import by_bytes, clipped, cut_file, cut_key, forget_cut, read_piece
from shardmill.sources.splits import split_of
from shardmill.sources.turns import conversation_column
from shardmill.tokenizing.chat.shapes import COLUMNS, TEXT_FIELDS
from shardmill.tokenizing.chat.shapes.context import NUMBERED_ANSWER
from shardmill.tokenizing.chat.shapes.markers import conversation_in
from shardmill.tokenizing.chat.shapes.nodes import folded
from shardmill.tokenizing.chat.shapes.turns import SPEAKERS

RECORDS_SEEN, ENOUGH, BROKEN_SEEN = 200, 10, 10_000
HEAD_BYTES = 256 << 10
# Beside a `text`, these make it a prompt.
_REPLIES = (*COLUMNS["response"], "code", "sql", "target")
_PROMPTS = ("instruction", "prompt", "question", "input")  # beside a `content`, these may make it a reply


def detect(job: Job, files: Sequence[InputFile], reading: Reading, store: Store) -> Job:
    """The job with `holds`, `field`, `columns` and `split` settled."""
    if job.split is None and len(named := {split_of(file.name) for file in files}) == 1:
        split = named.pop()  # the recipe names those files
        if split not in (None, "train") and not _has_training_rows(files, reading, store):
            job = replace(job, split=split)
    key = digest(
        "shape-2", job.key, job.options.kind, [cut_key(file, reading) for file in files[:RECORDS_SEEN]]
    )
    shape = store.memo(key)
    if shape is None:
        try:
            shape = _shape(job, files, reading, store)
        except DamagedStore:
            for file in files:
                forget_cut(file, reading, store)
            shape = _shape(job, files, reading, store)
        store.put_memo(key, shape)
    holds, field, first_choice = shape
    columns = job.columns if first_choice is None else job.columns.but(first_choice=first_choice)
    return replace(job, holds=holds, field=field, columns=columns)


def _has_training_rows(files: Sequence[InputFile], reading: Reading, store: Store) -> bool:
    """Then a name such as `driving_test.csv` is no split's."""
    key = digest("training rows", cut_key(files[0], reading))
    if (memo := store.memo(key)) is None:
        records = first_records(files[:1], reading, store)[1]
        splits = {split_of_record(record, ()) for record in records if isinstance(record, dict)}
        store.put_memo(key, memo := ["train" in splits])
    return bool(memo[0])


def _shape(
    job: Job, files: Sequence[InputFile], reading: Reading, store: Store
) -> tuple[str, str | None, int | None]:
    name, sample = first_records(files, reading, store)
    _check_filters(job, name, sample)
    # A filter may pass none of the first records, and they still show the shape.
    unfiltered = replace(job, options=job.options.but(where={}), split="all")
    records = _selected(job, sample) or _selected(unfiltered, sample)
    if not records:
        return job.options.kind or "text", job.field, None
    if isinstance(records[0], Passage):
        return "text", job.field, None
    _refuse_loose_turns(job, name, records, files, reading, store)
    for field in _fields_to_try(job, records):
        found = replace(job, field=field)
        if 2 * sum(map(reader_for(found).recognizes, records)) >= len(records):
            return "chat", field, _first_choice(found, name, records)
    if (job.options.kind == "chat" and not job.options.templated) or job.columns.model_fields_set:
        raise ShardmillError(
            f"{name} holds no conversations in a known shape. Map its columns with `columns`. "
            + _advice(name, records, reading)
        )
    return "text", _text_field(name, records, job.field, reading), None


def _fields_to_try(job: Job, records: list[Any]) -> Iterator[str | None]:
    """Under a chat template, turns come before a `text` beside them, and a text with markers is turns."""
    yield job.field
    if not job.field and not job.columns.model_fields_set and renders_turns(job):
        columns = _columns(records)
        yield from (column for column in columns if folded(column) in COLUMNS["messages"])
        yield from (
            column for column in columns if folded(column) in TEXT_FIELDS and _is_marked(records, column)
        )


def _is_marked(records: list[Any], column: str) -> bool:
    return 2 * sum(bool(conversation_in(value_at(record, column))) for record in records) >= len(records)


def _first_choice(job: Job, name: str, records: list[Any]) -> int | None:
    """Where answers are numbers, the one way of counting under which each is the number of a choice."""

    def misfits(first: int | None) -> int:
        reader, count = reader_for(replace(job, columns=job.columns.but(first_choice=first))), 0
        for record in records:
            try:
                reader.read(record)
            except Rejected as rejected:
                count += rejected.reason == NUMBERED_ANSWER
        return count

    if job.columns.first_choice is not None or 10 * misfits(None) < len(records):
        return None
    if (from_zero := misfits(0)) != (from_one := misfits(1)):
        return int(from_one < from_zero)
    raise ShardmillError(
        f"{name} answers its choices by number, and its first records do not show where the count starts. Set "
        "`columns: {first_choice: 0}` or `columns: {first_choice: 1}`; for `init`, `--field first_choice=0`."
    )


def _refuse_loose_turns(
    job: Job, name: str, records: list[Any], files: Sequence[InputFile], reading: Reading, store: Store
) -> None:
    """Turns are gathered within a file, so a conversation must not go on in another."""
    if not job.field and reading.turns_by is None and 2 * sum(map(is_loose_turn, records)) > len(records):
        column = conversation_column(records[-1])
        raise ShardmillError(
            f"{name} has one turn in each record. Set `turns_by: {column or 'COLUMN'}` to the column that names "
            "the conversation, or set `field` to take each turn as a text."
        )
    seen: dict[str, str] = {}
    for file in files if len(files) > 1 and "messages" in _columns(records[:1]) else ():
        spans = cut_file(file, reading, store)
        if not spans or not (column := spans[0].details.get("turns_by")):
            return
        for _, record in (each for span in spans for each in read_piece(file, span, store).records()):
            if (other := seen.setdefault(str(record[column]), file.name)) != file.name:
                raise ShardmillError(
                    f"{other} and {file.name} both have turns of the `{column}` {str(record[column])[:40]!r}. If that "
                    "is one conversation, join the files into one. If not, make each file a source of its own."
                )


def is_loose_turn(record: Any) -> bool:
    speaker = value_at(record, "role") or value_at(record, "from")
    has_text = any(isinstance(value_at(record, key), str) for key in ("content", "value", "text"))
    return has_text and folded(speaker) in (*SPEAKERS["system"], *SPEAKERS["user"], *SPEAKERS["assistant"])


def first_records(files: Sequence[InputFile], reading: Reading, store: Store) -> tuple[str, list[Any]]:
    """The first whole records of the first file that has any."""
    broken = 0
    for file in files:
        sample = []
        for record in _records(file, reading, store):
            if isinstance(record, Rejected):
                broken += 1
            else:
                sample.append(record)
            if len(sample) == RECORDS_SEEN or broken >= BROKEN_SEEN:
                return file.name, sample
        if sample:
            return file.name, sample
    return "", []


def _records(file: InputFile, reading: Reading, store: Store) -> Iterator[Any]:
    spans = cut_file(file, reading, store)
    if by_bytes(spans):  # a few records are enough, so start with less than a piece
        first = spans[:1]
        spans = [*clipped(first, 0, HEAD_BYTES), *clipped(first, HEAD_BYTES, file.size), *spans[1:]]
    size = count = 0
    for span in spans:
        for _, record in read_piece(file, span, store).records():
            count += not isinstance(record, Rejected)
            yield record
        size += span.size
        if count >= ENOUGH and size >= HEAD_BYTES:
            return


def _selected(job: Job, sample: list[Any]) -> list[Any]:
    select, records = selector(job, Counter()), []
    for record in sample:
        with contextlib.suppress(Rejected):
            records.append(select(record))
    return records


def _check_filters(job: Job, name: str, sample: list[Any]) -> None:
    """A column may be rare, so only one that looks mistyped is refused."""
    for column, condition in job.options.where.items():
        if not covers_absence(condition) and all(
            value_at(record, column, ABSENT) is ABSENT for record in sample
        ):
            outer, dot, inner = column.rpartition(".")
            siblings = _columns([value_at(record, outer) for record in sample] if dot else sample)
            if close := difflib.get_close_matches(folded(inner), map(folded, siblings), 1, 0.75):
                raise ShardmillError(
                    f"{name} has no column `{column}` for `where`. Did you mean {outer + dot + close[0]!r}?"
                )


def _text_field(name: str, records: list[Any], field: str | None, reading: Reading) -> str | None:
    columns = _columns(records)
    if not columns or 2 * sum(isinstance(record, str) for record in records) > len(records):
        return field
    advice = _advice(name, records, reading)
    if field:
        found = [field] if _holds_text(records, field) else []
    elif all(re.fullmatch(r"column_\d+", column) for column in columns):
        return _unnamed_text(name, records, columns)
    else:
        found = [known for known in TEXT_FIELDS if _holds_text(records, known)]
    if not found:
        raise ShardmillError(
            f"{name} has no text in a field `{field}`.{nearest(field, columns)} {advice}"
            if field
            else f"{name} has no `text` field and no conversation. Set `field`. {advice}"
        )
    if len(found) > 1 and found[0] != "text":
        raise ShardmillError(f"{name} has text in both `{found[0]}` and `{found[1]}`. Set `field` to one.")
    for record in records:
        twins = [key for key in _columns([record]) if folded(key) == folded(found[0])]
        if len(twins) > 1 and found[0] not in twins:
            raise ShardmillError(f"{name} has both {twins[0]!r} and {twins[1]!r}. Set `field` to one.")
    for column in () if field else columns:
        if found[0] != "text" and folded(column) in _PROMPTS and _lies_beside(records, column, found[0]):
            raise ShardmillError(
                f"{name} has `{column}` beside `{found[0]}`, which may be its reply. Set `field: {found[0]}` for the "
                f"text alone, or `columns: {{prompt: {column}, response: {found[0]}}}` for a conversation. For "
                f"`init`, those are `--field {found[0]}` and `--field prompt={column} --field response={found[0]}`."
            )
        is_reply = folded(column) in _REPLIES or _outweighs(records, column, found[0])
        if is_reply and _lies_beside(records, column, found[0]):
            raise ShardmillError(
                f"{name} has `{column}` beside `{found[0]}`, and it would not be trained. Set `field: {found[0]}` for "
                f"the text alone, or `columns: {{prompt: {found[0]}, response: {column}}}` for a conversation. For "
                f"`init`, those are `--field {found[0]}` and `--field prompt={found[0]} --field response={column}`."
            )
    return found[0]


def _outweighs(records: list[Any], column: str, field: str) -> bool:
    """Whether it has more prose than a `content` or `body`, which may then be only a prompt or a teaser."""
    texts = [text for record in records if isinstance(text := value_at(record, column), str)]
    prose = sum(
        len(text) for text in texts if is_prose(text) and not text.lstrip().startswith(("<", "{", "["))
    )
    return field != "text" and prose > sum(len(str(value_at(record, field))) for record in records)


def _lies_beside(records: list[Any], column: str, field: str) -> bool:
    """Whether it is mostly a text of its own. One word under `code` or `target` is a class."""
    words = 1 if folded(column) in COLUMNS["response"] else 2
    cells = [(value_at(record, column), str(value_at(record, field))) for record in records]
    own = [
        isinstance(cell, str) and (len(cell.split()) >= words or is_prose(cell)) and cell.strip() not in text
        for cell, text in cells
    ]
    return 2 * sum(own) >= len(records)


def _unnamed_text(name: str, records: list[Any], columns: list[str]) -> str:
    texts = {column: [str(value_at(record, column) or "") for record in records] for column in columns}
    longest = sorted(columns, key=lambda column: -sum(map(len, texts[column])))
    prose = [column for column in longest if 2 * sum(map(is_prose, texts[column])) >= len(records)]
    if len(prose) == 1 or len(columns) == 1:
        return (prose or columns)[0]
    first, second = sorted((prose or longest)[:2], key=columns.index)
    raise ShardmillError(
        f"{name} has no header row. Set `field` to one of {', '.join(prose or longest)}, or, for conversations, "
        f"`columns: {{prompt: {first}, response: {second}}}`. For `init`, those are `--field {longest[0]}` and "
        f"`--field prompt={first} --field response={second}`. If it does have a header, set `header_row`."
    )


def _holds_text(records: list[Any], field: str) -> bool:
    """A column that starts with nulls alone may hold text further on."""
    values = [value for record in records if (value := value_at(record, field, ABSENT)) is not ABSENT]
    return any(isinstance(value, str) for value in values) or (
        bool(values) and all(value is None for value in values) and not _has_rival(records, field)
    )


def _has_rival(records: list[Any], field: str) -> bool:
    others = TEXT_FIELDS if field in TEXT_FIELDS else ()
    return any(isinstance(value_at(record, other), str) for record in records for other in others)


def _columns(records: list[Any]) -> list[str]:
    return list(dict.fromkeys(str(key) for record in records if isinstance(record, dict) for key in record))


def _advice(name: str, records: list[Any], reading: Reading) -> str:
    """The columns that there are, and the key that would likely give the right ones."""
    columns = [column[:60] for column in _columns(records)[:20]]
    has = f"It has: {', '.join(map(repr, columns))}." if columns else ""
    if "messages" in columns and reading.turns_by is not False:
        return f"{has} If the file has one turn in each record, `turns_by: false` takes each alone."
    if (reading.format or format_by_name(name)) in ("csv", "tsv"):
        return f"{has} If those are not its column names, set `header_row` (0 for none) or `delimiter`."
    if len(records) == 1 and isinstance(record := records[0], dict):
        for key, value in record.items():
            if isinstance(value, list) and value and isinstance(value[0], dict | list | str):
                return f"{has} If its records are the list under {key[:60]!r}, set `records_at` to that."
        if all(isinstance(value, dict) for value in record.values()):
            return f'{has} Save it as a list of records: in pandas, `to_json(orient="records")`.'
    return has

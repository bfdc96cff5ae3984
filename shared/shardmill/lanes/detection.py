"""Finds from a source's first records whether it holds text or conversations, and in which columns.

So a wrong field is refused before any work.
"""

import contextlib
import difflib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from shardmill.base.digests import digest
from shardmill.base.errors import DamagedStore, Rejected, ShardmillError
from shardmill.base.store import Store
from shardmill.lanes.account import OpenPieceAccount
from shardmill.lanes.columns import FirstRecords, mostly
from shardmill.lanes.entries import entry_maker, reader_for, renders_turns
from shardmill.lanes.failures import with_place
from shardmill.lanes.job import Job
from shardmill.lanes.judgements import split_of_record
from shardmill.lanes.questions import as_columns, one_cause
from shardmill.lanes.records import ABSENT, covers_absence, selector, value_at
from shardmill.lanes.text_column import ask, quoted, text_column, unreadable
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.passages import Passage
from shardmill.sources.pieces import by_bytes, clipped, cut_file, cut_key, forget_cut, read_piece
from shardmill.sources.splits import split_of
from shardmill.sources.turns import conversation_column
from shardmill.tokenizing.chat.shapes import COLUMNS, TEXT_FIELDS
from shardmill.tokenizing.chat.shapes.context import NUMBERED_ANSWER
from shardmill.tokenizing.chat.shapes.markers import conversation_in
from shardmill.tokenizing.chat.shapes.nodes import folded, parsed
from shardmill.tokenizing.chat.shapes.turns import SPEAKERS

RECORDS_SEEN, ENOUGH, BROKEN_SEEN = 200, 10, 10_000
HEAD_BYTES = 256 << 10


def detect(job: Job, files: Sequence[InputFile], reading: Reading, store: Store) -> Job:
    """The job with `holds`, `field`, `columns` and `split` settled."""
    if job.split is None and len(named := {split_of(file.name) for file in files}) == 1:
        split = named.pop()  # the recipe names those files
        if split not in (None, "train") and not _has_training_rows(files, reading, store):
            job = replace(job, split=split)
    key = digest(
        "shape-3", job.key, job.options.kind, [cut_key(file, reading) for file in files[:RECORDS_SEEN]]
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


def broken_start(job: Job, file: InputFile, reading: Reading, store: Store) -> str | None:
    """What to say if most of the file's first records are broken in one way. Nothing is tokenized to find out."""
    account, records = (
        OpenPieceAccount(),
        list(itertools.islice(_records(file, reading, store), RECORDS_SEEN)),
    )
    select, entry_of = selector(job, Counter()), entry_maker(job, account)
    for record in records:
        try:
            entry_of(0, select(record))
        except Rejected as rejected:
            account.reject(0, rejected)
    cause = one_cause(account.dropped, len(records))
    return (
        cause and f"{account.broken} of the first {len(records)} records of {file.name} are broken. {cause}"
    )


def _has_training_rows(files: Sequence[InputFile], reading: Reading, store: Store) -> bool:
    """Then a name such as `driving_test.csv` is no split's."""
    key = digest("training rows", cut_key(files[0], reading))
    if (memo := store.memo(key)) is None:
        records = first_records(files[:1], reading, store).records
        splits = {split_of_record(record, ()) for record in records if isinstance(record, dict)}
        store.put_memo(key, memo := ["train" in splits])
    return bool(memo[0])


def _shape(
    job: Job, files: Sequence[InputFile], reading: Reading, store: Store
) -> tuple[str, str | None, int | None]:
    given = first_records(files, reading, store)
    _check_filters(job, given)
    # A filter may pass none of the first records, and they still show the shape.
    unfiltered = replace(job, options=job.options.but(where={}), split="all")
    try:
        first = FirstRecords(
            given.file, _selected(job, given.records) or _selected(unfiltered, given.records)
        )
    except ShardmillError as error:  # from the lane's `transform`
        file = next(file for file in files if file.name == given.file)
        spans = cut_file(file, reading, store)[:ENOUGH]
        raise with_place(error, replace(job, clean=None), file, reading, spans, store) from None
    if not first.records:
        return job.options.kind or "text", job.field, None
    if isinstance(first.records[0], Passage):
        return "text", job.field, None
    _refuse_loose_turns(job, first, files, reading, store)
    for field in _fields_to_try(job, first):
        found = replace(job, field=field)
        if mostly(first.records, reader_for(found).recognizes):
            _refuse_token_ids(found, first, reading)
            return "chat", field, _first_choice(found, first)
    if (job.options.kind == "chat" and not job.options.templated) or job.columns.model_fields_set:
        raise unreadable(
            first, "holds no conversations in a known shape. Map its columns with `columns`.", reading
        )
    return "text", text_column(first, job.field, reading), None


def _fields_to_try(job: Job, first: FirstRecords) -> Iterator[str | None]:
    """Under a chat template, turns come before a `text` beside them, and a text with markers is turns."""
    yield job.field
    if not job.field and not job.columns.model_fields_set and renders_turns(job):
        yield from (column for column in first.names if folded(column) in COLUMNS["messages"])
        for column in first.names:
            if folded(column) in TEXT_FIELDS and mostly(first.values(column), conversation_in):
                yield column


def _refuse_token_ids(job: Job, first: FirstRecords, reading: Reading) -> None:
    """A pair of lists is trained as its JSON, which is wrong for a file that has been tokenized already."""
    record = first.records[0]
    places = reader_for(job).parts_of(record) if isinstance(record, dict) and not job.columns.prompt else {}
    sides = [str(places[part][0]) for part in ("prompt", "response") if part in places]

    def are_ids(cell: Any) -> bool:
        return isinstance(cell := parsed(cell), list) and {*map(type, cell)} == {int}

    if len(sides) == 2 and all(mostly(first.values(column), are_ids) for column in sides):
        ids, line = quoted(sides), as_columns(prompt=sides[0], response=sides[1]).line
        raise unreadable(
            first, f"may have token ids in {ids}. To train them as numbers, set `{line}`.", reading
        )


def _first_choice(job: Job, first: FirstRecords) -> int | None:
    """Where answers are numbers, the one way of counting under which each is the number of a choice."""

    def misfits(start: int | None) -> int:
        reader, count = reader_for(replace(job, columns=job.columns.but(first_choice=start))), 0
        for record in first.records:
            try:
                reader.read(record)
            except Rejected as rejected:
                count += rejected.reason == NUMBERED_ANSWER
        return count

    if job.columns.first_choice is not None or 10 * misfits(None) < len(first.records):
        return None
    if (from_zero := misfits(0)) != (from_one := misfits(1)):
        return int(from_one < from_zero)
    what = "answers its choices by number, and its first records do not show where the count starts."
    raise ask(first, what, as_columns(first_choice=0), as_columns(first_choice=1))


def _refuse_loose_turns(
    job: Job, first: FirstRecords, files: Sequence[InputFile], reading: Reading, store: Store
) -> None:
    """Turns are gathered within a file, so a conversation must not go on in another."""
    records = first.records
    if not job.field and reading.turns_by is None and 2 * sum(map(is_loose_turn, records)) > len(records):
        column = conversation_column(records[-1])
        raise ShardmillError(
            f"{first.file} has one turn in each record. Set `turns_by: {column or 'COLUMN'}` to the column that "
            "names the conversation, or set `field` to take each turn as a text."
        )
    seen: dict[str, str] = {}
    for file in files if len(files) > 1 and "messages" in first.names else ():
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


def first_records(files: Sequence[InputFile], reading: Reading, store: Store) -> FirstRecords:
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
                return FirstRecords(file.name, sample)
        if sample:
            return FirstRecords(file.name, sample)
    return FirstRecords("", [])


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


def _check_filters(job: Job, first: FirstRecords) -> None:
    """A column may be rare, so only one that looks mistyped is refused."""
    for column, condition in job.options.where.items():
        if not covers_absence(condition) and all(
            value_at(record, column, ABSENT) is ABSENT for record in first.records
        ):
            outer, dot, inner = column.rpartition(".")
            siblings = FirstRecords(first.file, first.values(outer)).names if dot else first.names
            if close := difflib.get_close_matches(folded(inner), map(folded, siblings), 1, 0.75):
                raise ShardmillError(
                    f"{first.file} has no column `{column}` for `where`. Did you mean {outer + dot + close[0]!r}?"
                )

"""What a piece's records hold for one lane, up to the point where they are tokenized."""

import copy
import itertools
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import orjson
from xxhash import xxh3_64_intdigest

from shardmill.base.errors import Rejected, ShardmillError
from shardmill.filters.redaction import EXAMPLES, redacted
from shardmill.lanes.account import OpenPieceAccount
from shardmill.lanes.entries import entry_maker, reader_for
from shardmill.lanes.job import Job
from shardmill.lanes.records import Entry, selector, value_at
from shardmill.lanes.urls import with_urls_judged
from shardmill.recipe.functions import FAULTS
from shardmill.sources.formats.base import Piece
from shardmill.sources.passages import Passage
from shardmill.tokenizing.chat.conversation import Conversation

# Of the record, of its text or conversation as it was read, and of that as it is tokenized. Any one finds it again.
CONTENT_HASHES = np.dtype([("record", "<u8"), ("read", "<u8"), ("final", "<u8")])


class RecordTaker(Protocol):
    def offer(self, row: int, record: Any, unredacted: Any) -> None:
        """Gets each record that `where` and `transform` keep."""


class PieceContents:
    def __init__(
        self, job: Job, piece: Piece, sample: RecordTaker | None = None, rows: Collection[int] | None = None
    ) -> None:
        """Reads all of the piece, or only `rows`."""
        piece = with_urls_judged(piece, job.urls)
        self._job, self._piece, self.account = job, piece, OpenPieceAccount()
        self.rejected: dict[str, list[int]] = {}
        self._spoken: dict[int, str] = {}
        self.passages: dict[int, Passage] = {}  # by row, as they were read
        select, entry_of = selector(job, self.account.flagged), entry_maker(job, self.account)
        flattened = reader_for(job) if job.sketched and (job.holds, job.kind) == ("chat", "text") else None
        records, unredacted = piece.records(), entry_maker(job, OpenPieceAccount()) if job.redact else None
        self._unredacted: dict[int, Entry] = {}  # of the records that had an address
        self.entries: list[Entry] = []
        for row, record in records if rows is None else (each for each in records if each[0] in rows):
            if type(record) is Passage:
                self.passages[row] = record
            try:
                record = original = select(record)
                if job.redact:
                    record = redacted(original, job.redact, found := Counter[str]())
                if sample:
                    sample.offer(row, record, original)
                entry = entry_of(row, record)
                if unredacted and found:
                    entry = self._note_redaction(entry, unredacted(row, original))
                self.entries.append(entry)
                if flattened and (conversation := flattened.read_if_known(record)):
                    strips = job.options.reasoning == "strip"
                    self._spoken[row] = _spoken(conversation.without_reasoning() if strips else conversation)
            except Rejected as rejected:
                self.reject(row, rejected)
        self.records, self._read = len(self.entries) + self.account.dropped.total(), self.entries
        if job.kind == "text" and job.clean:
            self._clean()
        self.rewritten: dict[
            int, str
        ] = {}  # by row, the texts as the filters leave them, as far as they are known

    def reject(self, row: int, rejected: Rejected) -> None:
        self.account.reject(row, rejected, self._job.redact)
        self.rejected.setdefault(rejected.reason, []).append(row)

    @cached_property
    def rows(self) -> np.ndarray:
        return np.array([entry[0] for entry in self.entries], np.uint32)

    def keep(self, rows: Collection[int]) -> None:
        """Leaves only the entries at `rows`."""
        if not (wanted := np.isin(self.rows, list(rows))).all():
            self.entries, self.rows = list(itertools.compress(self.entries, wanted)), self.rows[wanted]

    def only(self, rows: np.ndarray) -> "PieceContents":
        """Like `keep`, on a copy that shares the account."""
        if len(rows) == len(self.rows) and (rows == self.rows).all():
            return self
        (chosen := copy.copy(self)).keep(rows.tolist())
        return chosen

    def _note_redaction(self, entry: Entry, original: Entry) -> Entry:
        """Counts the addresses in what is trained. The record keeps the origin that it has in any other lane."""
        after, before = _as_text(entry[1]), _as_text(original[1])
        for kind in self._job.redact:
            if count := sum(after.count(example) - before.count(example) for example in EXAMPLES[kind]):
                self.account.flagged[f"redacted_{kind}"] += count
        self._unredacted[entry[0]] = original
        return entry[0], entry[1], original[2], entry[3]

    def texts(self) -> list[str]:
        """What the filters judge."""
        return [_as_text(entry[1]) for entry in self.entries]

    def final(self) -> list[Any]:
        """What is tokenized. A text that is rewritten to nothing is dropped, and is left as it was here."""
        values = [entry[1] for entry in self.entries]
        if self._job.filters.rewrites:
            new = {row: text for row, text, *_ in self.entries if row not in self.rewritten}
            self.rewritten.update(zip(new, self._job.filters.rewrite(list(new.values())), strict=True))
            values = [self.rewritten[row] or text for row, text, *_ in self.entries]
        if self.passages and self._job.kind == "text":
            # A lane's functions return plain strings, which must keep their place in the continuous text.
            passages = (self.passages.get(entry[0]) for entry in self.entries)
            values = [v if p is None else p.with_text(v) for p, v in zip(passages, values, strict=True)]
        return values

    def compared(self, encoder: Any) -> list[str]:
        """What near-duplicates are found by."""
        if self._job.options.templated:
            return [_exchanges(encoder, value) for value in self.final()]
        return [
            self._spoken.get(entry[0], value) if isinstance(value, str) else _spoken(value)
            for entry, value in zip(self.entries, self.final(), strict=True)
        ]

    def hashes(self) -> np.ndarray:
        # Read again, since a `transform` may have changed the records in place.
        records, read = dict(self._piece.records()), {entry[0]: entry for entry in self._read}
        read |= self._unredacted
        found = [
            (record_hash(records[row]), read[row][2] or _hash(read[row][1]), _hash(value))
            for (row, *_), value in zip(self.entries, self.final(), strict=True)
        ]
        return np.array(found, CONTENT_HASHES)

    def groups(self) -> np.ndarray:
        """The hash of each document's `group_by` value, or 0 where it has none."""
        records, column = dict(self._piece.records()), self._job.group_by or ""
        values = (value_at(records[row], column) for row, *_ in self.entries)
        return np.array([0 if value in (None, "") else _hash(str(value)) for value in values], np.uint64)

    def _clean(self) -> None:
        function, entries = self._job.clean, self.entries
        assert function
        clean = function.load()
        try:
            texts = list(clean([entry[1] for entry in entries]))
        except FAULTS as error:
            raise function.failure(error) from None
        if len(texts) != len(entries) or not all(isinstance(text, str | None) for text in texts):
            raise ShardmillError(f"{function.name} must return one string or None for each text.")
        self.entries = []
        for (row, _, origin, _), text in zip(entries, texts, strict=True):
            if text:
                # Cleaning can bring an address to light, as when it decodes `&#64;`.
                text = redacted(text, self._job.redact, found := Counter[str]())
                self.account.flagged.update({f"redacted_{kind}": count for kind, count in found.items()})
                self.entries.append((row, text, origin, 0))
            else:
                self.reject(row, Rejected("clean", broken=False))


def _as_text(value: str | Conversation) -> str:
    return value if isinstance(value, str) else value.as_text()


def _spoken(conversation: Conversation) -> str:
    """Many conversations share a system prompt and tools, which would make them all alike."""
    turns = [message for message in conversation.messages if message["role"] not in ("system", "developer")]
    return Conversation(turns).as_text()


def _exchanges(encoder: Any, value: str | Conversation) -> str:
    """Of templated text, whose roles only its markers tell: each reply, and the turn before it."""
    rendered, turns, done = encoder.render(value), [], 0
    for header, start, stop in rendered.spans:
        before = encoder.tokenizer.marks.pattern.split(rendered.text[done:header])
        turns += [*[turn for turn in before if turn.strip()][-1:], rendered.text[start:stop]]
        done = stop
    return "\n".join(turns)


def _hash(value: str | Conversation) -> int:
    if isinstance(value, Conversation):
        return value.origin()
    return xxh3_64_intdigest(" ".join(value.split()).encode(errors="surrogatepass"))


def record_hash(record: Any) -> int:
    try:
        return xxh3_64_intdigest(orjson.dumps(record, option=orjson.OPT_SORT_KEYS))
    except TypeError:  # a very long integer, or what a loader returned
        return xxh3_64_intdigest(ascii(record).encode())

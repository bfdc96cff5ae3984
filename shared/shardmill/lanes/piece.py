"""The task that reads one piece, judges its records, and stores the tokens of those that the filters keep.

A record that a filter drops is a row of the piece's table with no tokens. The task costs a few times the piece's size
in memory.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from shardmill.base.documents import TABLE, Documents, bounds_of, hashes_of, last_parts, sums_of
from shardmill.base.errors import DamagedStore, ShardmillError
from shardmill.base.store import PieceAccount, Store
from shardmill.filters.chain import VERDICTS, Chain
from shardmill.filters.derived import Derived
from shardmill.filters.near import SHINGLES, SKETCHES, store_sketches
from shardmill.lanes.contents import PieceContents
from shardmill.lanes.detection import detect
from shardmill.lanes.duplicates import is_sketched
from shardmill.lanes.failures import with_place
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.job import HASHES, SHARED_DIGITS, Job
from shardmill.lanes.records import Entry
from shardmill.lanes.sampling import RecordSample
from shardmill.recipe.model import Recipe
from shardmill.recipe.source import Reading
from shardmill.sources.domains import url_filters
from shardmill.sources.files import InputFile
from shardmill.sources.formats.base import Piece, PieceRange
from shardmill.sources.pieces import forget_cut, known_digest, read_piece
from shardmill.tokenizing.encoders import Encoder, make_encoder
from shardmill.tokenizing.tokenizer import Encoded


def tokenize_piece(
    job: Job, file: InputFile, reading: Reading, span: PieceRange, store: Store
) -> tuple[str, bool]:
    """Returns the piece's digest, and whether it had to be tokenized."""
    try:
        with collector_paused():
            # A stricter threshold needs no text, and so no download.
            if job.derived and (known := known_digest(file, span, store)):
                with suppress(_NeedsText):
                    return known, _PieceTask(job, known, None, store).run()
            piece = read_piece(file, span, store)
            return piece.digest, _PieceTask(job, piece.digest, piece, store).run()
    except DamagedStore:
        forget_cut(file, reading, store)
        raise
    except ShardmillError as error:
        raise with_place(error, job, file, reading, [span], store) from None


@contextmanager
def collector_paused() -> Iterator[None]:
    """A piece's records all live until its end, so looking for cycles among them is wasted time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


_encoders: dict[str, Encoder] = {}


def encoder_for(job: Job) -> Encoder:
    if job.key not in _encoders:
        if len(_encoders) >= 32:
            _encoders.clear()
        _encoders[job.key] = make_encoder(job.tokenizer, job.options, job.kind, job.split_at)
    return _encoders[job.key]


class _NeedsText(Exception):
    """The store lacks something that only the piece's records can give."""


class _PieceTask:
    """Makes whatever the store lacks of a piece. What it stores does not depend on what it finds there."""

    def __init__(self, job: Job, piece_digest: str, piece: Piece | None, store: Store) -> None:
        self._job, self._piece, self._store = job, piece, store
        self._key, self._unfiltered = job.piece_key(piece_digest), job.unfiltered_key(piece_digest)
        self._shared = self._key[:SHARED_DIGITS]
        # It names the key under which the piece was last stored with filters.
        self._latest = Derived(store, self._shared, "latest")

    def run(self) -> bool:
        """Returns whether it had to tokenize."""
        head = self._store.head(self._key)
        if head and (not self._job.filters.steps or self._derived(VERDICTS).exists()):
            table, tokenized = head[1], False
        else:
            table, tokenized = self._store_documents()
        self._store_derived(table)
        return tokenized

    def _store_documents(self) -> tuple[np.ndarray, bool]:
        earlier = self._earlier()
        known = next((table["row"] for _, table in earlier.values()), None)
        rows = self._contents.rows if known is None else known[last_parts(known)]
        verdicts, rewritten = self._job.filters.judge(
            self._shared, rows, lambda: self._at(rows).texts(), self._store
        )
        if rewritten:
            self._contents.rewritten.update(rewritten)
        kept = np.delete(rows, verdicts.dropped["document"])
        source = next((key for key, (_, old) in earlier.items() if _has_tokens(old, kept)), None)
        if source:
            account, documents = earlier[source][0], self._copy(source, kept)
        else:
            account, documents = self._tokenize(rows, kept)
        table, lasts = _with_dropped(documents.table, rows, kept)
        if source and len(table) == len(earlier[source][1]):  # else a dropped conversation had several parts
            self._copy_derived(source)
        account = replace(account, extra_parts=len(table) - int((lasts >= 0).sum()))
        self._store.put_piece(self._key, account, replace(documents, table=table))
        if self._job.filters.steps:
            verdicts.renumbered(lasts).write(self._key, self._store)
            self._latest.write(np.zeros(0), self._key)
        return table, not source

    def _earlier(self) -> dict[str, tuple[PieceAccount, np.ndarray]]:
        """The piece as it was stored under other filters."""
        keys = [latest[1]] if (latest := self._latest.find()) else []
        keys += [self._unfiltered] if self._job.filters.steps else []
        return {key: head for key in keys if (head := self._store.head(key)) and head[0].reusable}

    def _copy(self, source: str, kept: np.ndarray) -> Documents:
        documents = self._store.documents(source)
        self._store.put_memo(self._key, self._store.sample(source), "samples")
        return documents.take(np.flatnonzero(np.isin(documents.table["row"], kept)))

    def _copy_derived(self, source: str) -> None:
        lacking = {VERDICTS, SKETCHES, SHINGLES} if self._job.sketches_all else {VERDICTS}
        for name in set(self._job.derived) - lacking:
            if found := Derived(self._store, source, name).find():
                self._derived(name).write(*found)

    def _tokenize(self, rows: np.ndarray, kept: np.ndarray) -> tuple[PieceAccount, Documents]:
        _require_rows(self._contents, rows)
        job, contents, sample = self._job, self._contents.only(kept), self._sample
        entries, final = contents.entries, contents.final()
        if job.clean or job.filters.rewrites:
            for entry, text in zip(entries, final, strict=True):
                sample.rewrite(entry[0], text)
        for row, passage in contents.passages.items():
            sample.mark(row, passage)
        encoded = encoder_for(job).encode(final)
        for position, rejected in sorted(encoded.rejected.items()):
            contents.reject(entries[position][0], rejected)
        contents.account.flagged.update(encoded.flagged)
        account = replace(
            contents.account.close(self._text.rows, contents.records),
            rejected={reason: sorted(own) for reason, own in contents.rejected.items()},
            reusable=not (encoded.rejected or any(encoded.flagged.values())),
        )
        sample.save(self._key, self._store)
        return account, Documents(encoded.ids, encoded.mask, _table(encoded, entries))

    def _store_derived(self, table: np.ndarray) -> None:
        """These arrays have an entry for each row of `table`. A conversation is sketched at its last part."""
        job = self._job
        if not (missing := {name for name in job.derived if not self._derived(name).exists()}):
            return
        lasts = last_parts(table["row"])
        rows, parts = table["row"][lasts], np.diff(lasts, prepend=-1)
        if missing & {SKETCHES, SHINGLES}:
            sketched = lasts if job.sketches_all else lasts[table["length"][lasts] > 0]
            compared = self._at(table["row"][sketched]).compared(encoder_for(job))
            texts = dict(zip(sketched.tolist(), compared, strict=True))
            store_sketches(self._key, [texts.get(at, "") for at in range(len(table))], self._store)
        if HASHES in missing:
            self._derived(HASHES).write(self._at(rows).hashes().repeat(parts))
        for name in missing.intersection(job.groups):
            self._derived(name).write(self._at(rows).groups().repeat(parts))

    def _derived(self, name: str) -> Derived:
        return Derived(self._store, self._key, name)

    @property
    def _text(self) -> Piece:
        if self._piece is None:
            raise _NeedsText
        return self._piece

    @cached_property
    def _sample(self) -> RecordSample:
        return RecordSample(self._text)

    @cached_property
    def _contents(self) -> PieceContents:
        return PieceContents(self._job, self._text, self._sample)

    def _at(self, rows: np.ndarray) -> PieceContents:
        _require_rows(contents := self._contents.only(rows), rows)
        return contents


def _require_rows(contents: PieceContents, rows: np.ndarray) -> None:
    if not np.array_equal(contents.rows, rows):
        raise ShardmillError(
            "`transform` or `clean` now keeps other records than when they were tokenized. It must give the same "
            "answer every time. After changing what it depends on, change its file or `options` too."
        )


def _has_tokens(table: np.ndarray, rows: np.ndarray) -> bool:
    return bool(np.isin(rows, table["row"][table["length"] > 0]).all())


def _with_dropped(table: np.ndarray, rows: np.ndarray, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The table with an empty row for each record that is not `kept`, and each record's last index in it.

    That index is -1 for a record that the encoder refused.
    """
    is_kept = np.isin(rows, kept)
    parts = (~is_kept).astype(np.int64)
    parts[np.isin(rows, table["row"])] = np.diff(last_parts(table["row"]), prepend=-1)
    whole = np.zeros(parts.sum(), TABLE)
    whole["row"] = rows.repeat(parts)
    whole[is_kept.repeat(parts)] = table
    return whole, np.where(parts, np.cumsum(parts) - 1, -1)


def _table(encoded: Encoded, entries: list[Entry]) -> np.ndarray:
    """`entries` are the encoder's inputs, the rejected ones too."""
    if encoded.rejected or encoded.parts:
        accepted = ((at, entry) for at, entry in enumerate(entries) if at not in encoded.rejected)
        entries = [entry for at, entry in accepted for _ in range(encoded.parts.get(at, 1))]
    table, bounds = np.zeros(len(entries), TABLE), bounds_of(encoded.lengths)
    table["length"] = encoded.lengths
    table["trained"] = (
        encoded.lengths if encoded.mask is None else sums_of(encoded.mask, bounds[:-1], bounds[1:])
    )
    table["hash"] = hashes_of(encoded.ids, bounds[:-1], bounds[1:])
    table["row"] = [entry[0] for entry in entries]
    table["reasoning"] = [entry[3] for entry in entries]
    origins = np.array([entry[2] for entry in entries], np.uint64)
    if encoded.parts:  # templated text has no origin of its own, and its parts must share one
        lasts = last_parts(table["row"])
        origins = np.where(origins, origins, table["hash"][lasts].repeat(np.diff(lasts, prepend=-1)))
    table["origin"] = np.where(origins, origins, table["hash"])
    return table


def jobs_of(lane: str, inputs: Inputs, split_at: int | None = None) -> dict[str, Job]:
    """One job for each of the lane's sources that has files."""
    spec, jobs = inputs.recipe.lanes[lane], {}
    transform, clean = (inputs.functions.get((lane, key)) for key in ("transform", "clean"))
    own = {key: function for (owner, key), function in inputs.functions.items() if owner == lane}
    try:
        filters = Chain.of(spec, own, inputs.filter_files)
    except ShardmillError as error:
        raise ShardmillError(f"Lane `{lane}`: {error}") from None
    sketched, hashed = is_sketched(lane, inputs.recipe), bool(inputs.removals)
    for name in inputs.recipe.sources_of(lane):
        source, files = inputs.recipe.sources[name], [extent.file for extent in inputs.extents[name]]
        if files:
            job = Job(inputs.tokenizer, spec.tokenizing, source.field, source.columns, transform, clean)
            try:
                job = detect(replace(job, split=source.split), files, source.reading, inputs.store)
            except ShardmillError as error:
                raise type(error)(f"Source `{name}`: {error}") from None
            job = replace(job, split_at=split_at if job.kind == "chat" else None, group_by=spec.group_by)
            job = replace(job, urls=url_filters(inputs.recipe, lane, inputs.store))
            jobs[name] = replace(job, filters=filters, sketched=sketched, hashed=hashed, redact=spec.redact)
    if len({job.kind for job in jobs.values()}) > 1:
        raise ShardmillError(f"Lane `{lane}` has both text and chat sources. Split it, or set `kind: text`.")
    for job in jobs.values():
        if job.kind == "chat" and clean:
            raise ShardmillError(f"Lane `{lane}`: `clean` is for text. Use `transform` for conversations.")
        if job.kind == "chat" and filters.rewrites:
            raise ShardmillError(
                f"Lane `{lane}`: `c4`, which is part of `fineweb` too, removes lines, so it is for text. "
                "Use the other filters for conversations."
            )
        encoder_for(job)
    return jobs


def redacted_in(source: str, recipe: Recipe) -> list[str]:
    """What any lane redacts in the source. Whatever shows or copies its records redacts that too."""
    lanes = (lane for lane in recipe.used_lanes if source in recipe.sources_of(lane))
    return sorted({kind for lane in lanes for kind in recipe.lanes[lane].redact})

"""The task that reads one piece and stores its tokens. It costs a few times the piece's size in memory."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np

from shardmill.base.documents import TABLE, Documents, bounds_of, hashes_of, last_parts, sums_of
from shardmill.base.errors import DamagedStore, ShardmillError
from shardmill.base.store import Store
from shardmill.filters.chain import Chain
from shardmill.filters.derived import Derived
from shardmill.filters.near import SHINGLES, SKETCHES, store_sketches
from shardmill.lanes.contents import PieceContents, contents_of
from shardmill.lanes.detection import detect
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.job import HASHES, Job
from shardmill.lanes.records import Entry
from shardmill.lanes.sampling import RecordSample
from shardmill.recipe.filters import near_threshold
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
    # A new threshold needs no text, and so no download.
    piece = cache(lambda: read_piece(file, span, store))
    try:
        with collector_paused():
            known = known_digest(file, span, store) if job.derived else None
            key = job.piece_key(piece_digest := known or piece().digest)
            if head := store.head(key):
                rows = head[1]["row"]
                read = cache(lambda: contents_of(job, piece(), rows[last_parts(rows)].tolist()))
                _screen(job, key, rows, read, store)
                return piece_digest, False
            contents, table = _tokenize(job, piece(), key := job.piece_key(piece().digest), store)
            _screen(job, key, table["row"], lambda: contents, store)
            return piece().digest, True
    except DamagedStore:
        forget_cut(file, reading, store)
        raise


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


def _tokenize(job: Job, piece: Piece, key: str, store: Store) -> tuple[PieceContents, np.ndarray]:
    sample = RecordSample(piece)
    contents = PieceContents(job, piece, sample)
    entries, final = contents.entries, contents.final()
    if job.clean or job.filters.rewrites:
        for entry, text in zip(entries, final, strict=True):
            sample.rewrite(entry[0], text)
    for row, passage in contents.passages.items():
        sample.mark(row, passage)
    encoded = encoder_for(job).encode(final)
    for position, rejected in sorted(encoded.rejected.items()):
        contents.reject(entries[position][0], rejected)
    if encoded.rejected:
        contents.keep(
            {entry[0] for position, entry in enumerate(entries) if position not in encoded.rejected}
        )
    contents.account.flagged.update(encoded.flagged)
    table = _table(encoded, entries)
    account = contents.account.close(piece.rows, contents.records)
    rows = {reason: sorted(own) for reason, own in contents.rejected.items()}
    account = replace(account, rejected=rows, extra_parts=len(table) - len(contents.entries))
    sample.save(key, store)
    store.put_piece(key, account, Documents(encoded.ids, encoded.mask, table))
    return contents, table


def _screen(
    job: Job, key: str, rows: np.ndarray, contents: Callable[[], PieceContents], store: Store
) -> None:
    """Makes whichever of `job.derived` the store lacks, in line with the table's `rows`.

    A conversation is judged and sketched as a whole, at its last part.
    """
    missing = {name for name in job.derived if not Derived(store, key, name).exists()}
    lasts = last_parts(rows)
    parts = np.diff(lasts, prepend=-1)
    if job.filters.steps and job.filters.name in missing:
        job.filters.judge(key, len(lasts), lambda: contents().stages, store, lasts)
    if missing & {SKETCHES, SHINGLES}:
        texts = dict(zip(lasts.tolist(), contents().compared(encoder_for(job)), strict=True))
        store_sketches(key, [texts.get(at, "") for at in range(len(rows))], store)
    if HASHES in missing:
        Derived(store, key, HASHES).write(contents().hashes().repeat(parts))
    for name in missing.intersection(job.groups):
        Derived(store, key, name).write(contents().groups().repeat(parts))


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
    sketched, hashed = _is_sketched(lane, inputs.recipe), bool(inputs.removals)
    if sketched:
        import shardmill.filters.minhash  # noqa: F401 - once, and not in every worker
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


def _is_sketched(lane: str, recipe: Recipe) -> bool:
    """Where a set or one of its lanes drops near-duplicates, all its lanes are compared with its validation."""
    sets = {name: set(map(recipe.target, spec.weights)) for name, spec in recipe.sets.items()}
    lanes = {each for name, own in sets.items() if set_threshold(recipe, name) for each in own}
    # A set with a link is served by the set that it leads to, which then meets its validation documents.
    linking = [
        sets[name]
        for name, spec in recipe.sets.items()
        if any(recipe.lanes[each].link for each in spec.weights)
    ]
    return lane in lanes.union(*(own for own in linking if own & lanes))


def set_threshold(recipe: Recipe, name: str) -> float | None:
    """The set's own, or else the lowest of its lanes'."""
    spec = recipe.sets[name]
    lanes = (near_threshold(recipe.lanes[recipe.target(lane)].dedup) for lane in spec.weights)
    return near_threshold(spec.dedup) or min(filter(None, lanes), default=None)

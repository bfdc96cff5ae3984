"""The order in which a lane takes its pieces. Locks rest on it, so they must pin the old order if it changes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from shardmill.base.digests import draw
from shardmill.base.errors import ShardmillError
from shardmill.base.store import Store
from shardmill.base.workers import Workers
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats import is_cheap_to_cut
from shardmill.sources.formats.base import PieceRange
from shardmill.sources.pieces import SMALL_PER_TASK, cut_file, is_small, known_spans
from shardmill.sources.pinning import Extent

# A seeded order shuffles the pieces of this many files at a time. Cutting a compressed file reads all of it.
FILES_MIXED, COSTLY_FILES_MIXED = 1024, 4
# Costly files join a sample until their copies take this much of the store.
COPIED_BYTES_MIXED = 8 << 30
CUTS_PER_WORKER = 8


class PieceRef(NamedTuple):
    extent: Extent
    number: int
    span: PieceRange


def slots(extents: Sequence[Extent], seed: int | None, store: Store, workers: Workers) -> Iterator[PieceRef]:
    """In source order, or in seeded order. Either way, one batch comes after another."""
    for _, members in itertools.groupby(extents, lambda extent: extent.pin.batch):
        batch = list(members)
        if seed is None:
            yield from itertools.chain.from_iterable(
                _cut(batch, CUTS_PER_WORKER * workers.count, store, workers)
            )
            continue
        batch.sort(key=lambda extent: draw(seed, extent.pin.seed_name))
        step = FILES_MIXED if all(is_cheap_to_cut(e.file.name) for e in batch) else COSTLY_FILES_MIXED
        groups = _shuffled(_cut(batch, step, store, workers), step, seed)
        yield from _spread(groups) if is_spread(batch) else itertools.chain.from_iterable(groups)


def is_spread(batch: Sequence[Extent]) -> bool:
    """Whether a seeded order takes one piece of each file first. Else a cap would end in the first few files."""
    many = len(batch) > COSTLY_FILES_MIXED and batch[0].pin.spread
    return many and not all(is_cheap_to_cut(extent.file.name) for extent in batch)


def _shuffled(files: Iterator[list[PieceRef]], step: int, seed: int) -> Iterator[list[PieceRef]]:
    while group := list(itertools.islice(files, step)):
        yield sorted(
            itertools.chain(*group), key=lambda ref: draw(seed, ref.extent.pin.seed_name, ref.span.start)
        )


def _spread(groups: Iterator[list[PieceRef]]) -> Iterator[PieceRef]:
    """One piece of each file, and then the others, each file's at a rate in proportion to its size."""
    files: dict[int, list[PieceRef]] = {}
    copied = 0
    for group in itertools.chain(groups, [None]):
        for ref in group or ():
            copied += ref.span.size if ref.span.blob else 0
            files.setdefault(ref.extent.pin.id, []).append(ref)
            if len(files[ref.extent.pin.id]) == 1:
                yield ref
        if group is None or copied >= COPIED_BYTES_MIXED or len(files) >= FILES_MIXED:
            rest = [(at / len(refs), ref) for refs in files.values() for at, ref in enumerate(refs) if at]
            yield from (ref for _, ref in sorted(rest, key=lambda pair: pair[0]))
            files, copied = {}, 0


def _cut(extents: list[Extent], most_large: int, store: Store, workers: Workers) -> Iterator[list[PieceRef]]:
    """Each extent's pieces. Files are cut a wave at a time, so few are cut that a capped lane never reaches."""
    store.packs.refresh()
    for wave in _waves(extents, most_large):
        files = {(id(e.file), e.source): (e.file, e.reading) for e in wave}  # appends are extents of one file
        cuts = {key: known_spans(*files[key], store) for key in files}
        missing = [key for key, spans in cuts.items() if spans is None]
        small = [key for key in missing if is_small(files[key][0].size, files[key][1])]
        step = min(SMALL_PER_TASK, max(16, math.ceil(len(small) / workers.count)))
        tasks = [small[at : at + step] for at in range(0, len(small), step)]
        tasks += [[key] for key in missing if not is_small(files[key][0].size, files[key][1])]
        answers: dict[Any, tuple[Future[Any], int]] = {}
        for task in tasks:
            future = workers.submit(_cut_files, [files[key] for key in task], store)
            answers |= {key: (future, at) for at, key in enumerate(task)}
        for extent in wave:
            if (spans := cuts[key := (id(extent.file), extent.source)]) is None:
                spans = answers[key][0].result()[answers[key][1]]
            if isinstance(spans, ShardmillError):
                raise spans
            yield [PieceRef(extent, number, span) for number, span in enumerate(extent.own(spans))]


def _waves(extents: list[Extent], most_large: int) -> Iterator[list[Extent]]:
    wave, large = [], 0
    for extent in extents:
        wave.append(extent)
        large += not is_small(extent.file.size, extent.reading)
        if large == most_large or len(wave) == FILES_MIXED or extent is extents[-1]:
            yield wave
            wave, large = [], 0


def _cut_files(
    files: list[tuple[InputFile, Reading]], store: Store
) -> list[list[PieceRange] | ShardmillError]:
    """A file's fault is returned, since it counts only if the lane reaches that file."""
    answers: list[list[PieceRange] | ShardmillError] = []
    with store.packing(len(files)) as packed:
        for file, reading in files:
            try:
                answers.append(cut_file(file, reading, packed))
            except ShardmillError as error:
                answers.append(error)
    return answers

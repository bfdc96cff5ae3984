"""Mixes lanes by weight and shuffles their documents into one stream, in bounded memory.

Each copy of a document gets a seeded position from 0 to 1. A lane's epochs divide that range, so no document
comes again before the others have come. Documents are spilled to files by position, and each file is sorted.
A continuous text is one document. A very long one is spread over the range in runs, which keep their order.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardmill.base.documents import bounds_of, gather
from shardmill.base.shuffling import uniform
from shardmill.reader.contents import groups
from shardmill.shard_formats.spans import CONTINUED
from shardmill.tools.export.passages import FOLLOWS, PASSAGE, RUN_TOKENS, Numbered, Numbering
from shardmill.tools.export.writer import Sequences, Stream

BUCKET_TOKENS = 1 << 24  # that are sorted at once
HELD_TOKENS = 1 << 24  # before they are spilled
GIVEN_TOKENS = 1 << 20
DOCUMENT_COST = 24  # a document's bookkeeping takes the memory of about this many tokens
BINS = 1 << 20
# `text` is equal for the runs of one copy of a continuous text, and NaN for other documents.
ENTRY = np.dtype(
    [("position", "<f8"), ("text", "<f8"), ("length", "<u4"), ("lane", "<u2"), ("continued", "?")]
)


class Passes(NamedTuple):
    """How often a lane is passed over. The last pass takes the documents whose draw is below `part`."""

    seed: int
    runs: dict[int, int]  # of each continuous text
    whole: int
    part: float = 0
    last_run: int = RUN_TOKENS  # the tokens taken of a run that ends the last pass

    @classmethod
    def of(
        cls, seed: int, has: int, wanted: int, spans: Callable[[], Iterable[np.ndarray]], continuous: bool
    ) -> "Passes":
        """Comes as near to `wanted` tokens as whole documents and passages allow."""
        (whole, rest), runs = divmod(wanted, has), dict[int, int]()
        numbering = Numbering(runs)
        for some in spans() if continuous else ():
            numbering.of(some)
        if not rest:
            return cls(seed, runs, whole)
        tokens, has_run, numbering = np.zeros(BINS, np.int64), np.zeros(BINS, bool), Numbering(runs)
        for some in spans():
            bins = (numbering.of(some).draws(seed + whole) * BINS).astype(np.int64)
            np.add.at(tokens, bins, some["length"].astype(np.int64))
            has_run[bins[some["flags"] & PASSAGE != 0]] = True
        totals = bounds_of(tokens)
        if has_run[(enough := int(np.searchsorted(totals, rest))) - 1]:
            return cls(seed, runs, whole, enough / BINS, rest - int(totals[enough - 1]))
        # A lane with a weight gives at least one document.
        least = 0 if whole else int(np.searchsorted(totals, 1))
        nearest = max(least, int(np.argmin(np.abs(totals - rest))))
        return cls(seed, runs, whole, nearest / BINS)

    def positions(self, numbered: Numbered) -> Iterator[np.ndarray]:
        """Of each pass. A document at 1 or above is left out."""
        for epoch in range(self.whole + bool(self.part)):
            draws = numbered.draws(self.seed + epoch)
            if epoch == self.whole:
                draws[(draws >= self.part - 1 / BINS) & (numbered.offsets % RUN_TOKENS >= self.last_run)] = 1
            yield (epoch + draws) / (self.whole + self.part)


class Copies(NamedTuple):
    entries: np.ndarray
    ids: np.ndarray
    mask: np.ndarray  # empty in a stream without masks

    @classmethod
    def joined(cls, parts: Iterable["Copies"]) -> "Copies":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, chosen: np.ndarray, bounds: np.ndarray) -> "Copies":
        starts, stops = bounds[chosen], bounds[chosen + 1]
        mask = gather(self.mask, starts, stops) if len(self.mask) else self.mask
        return Copies(self.entries[chosen], gather(self.ids, starts, stops), mask)


class Shuffler:
    def __init__(
        self, folder: Path, stream: Stream, names: tuple[str, ...], tokens: int, documents: int
    ) -> None:
        """`tokens` and `documents` are about what it will be given."""
        self._folder, self._stream, self._names = folder, stream, names
        self._buckets = 1 + (tokens + DOCUMENT_COST * documents) // BUCKET_TOKENS
        self._held, self._size = list[Copies](), 0

    def add(self, passes: Passes, lane: Iterable[tuple[Sequences, np.ndarray]]) -> None:
        """Takes a lane's marked spans, and a sequence for each."""
        numbering = Numbering(passes.runs)
        for sequences, spans in lane:
            entries, bounds = np.zeros(len(spans), ENTRY), bounds_of(sequences.lengths)
            entries["length"], entries["lane"] = sequences.lengths, sequences.lanes
            entries["continued"], numbered = spans["flags"] & (CONTINUED | FOLLOWS), numbering.of(spans)
            passages = np.flatnonzero(spans["flags"] & PASSAGE)
            entries["text"] = np.nan
            ids = sequences.ids.astype(self._stream.dtype)
            mask = np.ones(len(ids) * self._stream.masked, "u1") if sequences.mask is None else sequences.mask
            for epoch, positions in enumerate(passes.positions(numbered)):
                copies, kept = Copies(entries.copy(), ids, mask), np.flatnonzero(positions < 1)
                copies.entries["position"] = positions
                copies.entries["text"][passages] = uniform(passes.seed + epoch, numbered.numbers[passages])
                self._hold(copies if len(kept) == len(spans) else copies.take(kept, bounds))

    def shuffled(self) -> Iterator[Sequences]:
        self._spill()
        text = np.nan
        for path in sorted(self._folder.iterdir()):
            bucket = Copies.joined(self._read(path))
            path.unlink()
            # The sort is stable, so the parts of a document stay together and in order.
            order, bounds = (
                np.argsort(bucket.entries["position"], kind="stable"),
                bounds_of(bucket.entries["length"]),
            )
            entries = bucket.entries[order]
            opens = ~entries["continued"] | (np.diff(entries["position"], prepend=-1) > 0)
            follows, text = np.diff(entries["text"], prepend=text) == 0, entries["text"][-1]
            opens &= ~follows
            if self._stream.masked:
                bucket.mask[bounds[order[~opens]]] = 1  # `packed` trains no span's first token
            firsts = np.append(0, np.flatnonzero(opens[1:]) + 1)
            lengths = np.add.reduceat(entries["length"], firsts, dtype=np.int64)
            cuts = np.flatnonzero(np.diff(np.cumsum(lengths + DOCUMENT_COST) // GIVEN_TOKENS)) + 1
            for own, parts in zip(
                np.split(np.arange(len(firsts)), cuts), np.split(order, firsts[cuts]), strict=True
            ):
                _, ids, mask = bucket.take(parts, bounds)
                lanes, continues = entries["lane"][firsts[own]], bool(follows[firsts[own[0]]])
                yield Sequences(
                    ids, mask if self._stream.masked else None, lengths[own], lanes, self._names, continues
                )

    def _hold(self, documents: Copies) -> None:
        if len(documents.entries):
            self._held.append(documents)
            self._size += len(documents.ids) + DOCUMENT_COST * len(documents.entries)
        if self._size >= HELD_TOKENS:
            self._spill()

    def _spill(self) -> None:
        if not self._held:
            return
        held, self._held, self._size = Copies.joined(self._held), [], 0
        bounds = bounds_of(held.entries["length"])
        for bucket, own in groups((held.entries["position"] * self._buckets).astype(np.int64)):
            with (self._folder / f"{bucket:09}").open("ab") as file:
                file.write(len(own).to_bytes(8, "little"))
                file.writelines(array.tobytes() for array in held.take(own, bounds))

    def _read(self, path: Path) -> Iterator[Copies]:
        with path.open("rb") as file:
            while count := int.from_bytes(file.read(8), "little"):
                entries = np.frombuffer(file.read(count * ENTRY.itemsize), ENTRY)
                size, dtype = int(entries["length"].sum()), self._stream.dtype
                ids = np.frombuffer(file.read(size * dtype.itemsize), dtype)
                yield Copies(entries, ids, np.frombuffer(file.read(size * self._stream.masked), "u1"))

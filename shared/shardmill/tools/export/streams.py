"""Reads a set's documents for an export: as they are stored, or mixed into one stream for each split."""

import functools
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardmill.base.digests import draw
from shardmill.base.documents import bounds_of, gather
from shardmill.base.errors import ShardmillError
from shardmill.base.terminal import size_text
from shardmill.layouts import layout_of
from shardmill.layouts.shards import Block, Fingerprint, Unreadable, read_array
from shardmill.release.index import Counts, Located, ShardRecord, Split, TokenizerRecord
from shardmill.shard_formats.spans import SPAN
from shardmill.tools.export.mixing import Passes, Shuffler
from shardmill.tools.export.passages import FOLLOWS, Marker
from shardmill.tools.export.writer import Sequences, Stream

MIXED = "all"
SPANS_READ = 1 << 18


class Mixing(NamedTuple):
    seed: int
    tokens: int | None  # of training


class SetStreams:
    """Raises `Unreadable` for a damaged file."""

    def __init__(self, release: Located, name: str, lanes: list[str], tokenizer: TokenizerRecord) -> None:
        self._release, self.record, self._lanes = release, release.index.sets[name], lanes
        self._layout, self._tokenizer = layout_of(self.record), tokenizer
        # By split and name. A `flat` set leaves the mixing to the trainer, so its lanes stay apart.
        self._groups: dict[tuple[Split, str], list[ShardRecord]] = {}
        for shard in self.record.shards:
            if self._counts([shard]).tokens:
                group = shard.lanes[0] if self._layout.mixed_by_trainer else MIXED
                self._groups.setdefault((shard.split, group), []).append(shard)

    @property
    def has_weights(self) -> bool:
        """Whether it leaves a `mix` to the trainer."""
        return self._layout.mixed_by_trainer and bool(self.record.spec.shares) and len(self._lanes) > 1

    @property
    def has_scattered_parts(self) -> bool:
        """Whether the parts of a split document lie apart, among other documents."""
        shards = self.record.shards
        return self.record.spec.packs_rows and any(
            s.spans > sum(n.documents for n in s.counts) for s in shards
        )

    def lanes_with_prompts(self) -> list[str]:
        """A lane that trains every turn may still leave out each conversation's first token."""
        totals = self.record.totals()
        return [
            lane
            for lane in self._chats()
            if totals[lane].tokens - totals[lane].trained_tokens > totals[lane].documents
        ]

    def lane_with_eos_between_turns(self) -> str | None:
        chats = self._chats()
        shards = [shard for shard in self.record.shards if set(shard.lanes).intersection(chats)]
        for each, _ in self._read(shards):
            ends = np.flatnonzero(each.ids == self._tokenizer.special.get("eos", -1))
            # Where the BOS is the EOS, it begins the conversation.
            counts = np.diff(np.searchsorted(ends[~np.isin(ends, b := bounds_of(each.lengths))], b))
            for number in np.unique(each.lanes[counts > 1]).tolist():
                if each.names[number] in chats:
                    return each.names[number]
        return None

    def weight(self, name: str) -> float | None:
        """Of a stream that is one lane, among those exported."""
        total = sum(entry.weight or 0 for lane, entry in self.record.lanes.items() if lane in self._lanes)
        if not (self._layout.mixed_by_trainer and total):
            return None
        return round((self.record.lanes[name].weight or 0) / total, 12)

    def stored(self) -> Iterator[tuple[Stream, Iterable[Sequences]]]:
        for (split, name), shards in self._groups.items():
            yield self._stream(split, name, shards), self._in_order(shards, self._repeat(split, name))

    def mixed(self, mixing: Mixing, scratch: Path) -> Iterator[tuple[Stream, Iterable[Sequences]]]:
        for split in dict.fromkeys(split for split, _ in self._groups):
            groups = {name: shards for (own, name), shards in self._groups.items() if own == split}
            stream = self._stream(split, MIXED, [shard for shards in groups.values() for shard in shards])
            yield stream, self._shuffled(stream, groups, mixing, scratch)

    def _chats(self) -> list[str]:
        return [lane for lane in self._lanes if self.record.lanes[lane].kind == "chat"]

    def _repeat(self, split: Split, name: str) -> int:
        """A `flat` lane is stored once. The other layouts hold their repeats."""
        return self.record.lanes[name].repeat if self._layout.mixed_by_trainer and split == "train" else 1

    def _in_order(self, shards: list[ShardRecord], times: int) -> Iterator[Sequences]:
        for _ in range(times):
            for each, spans in self._read(shards):
                follows = spans["flags"] & FOLLOWS != 0
                firsts = np.append(0, np.flatnonzero(~follows[1:]) + 1)
                lengths = np.add.reduceat(each.lengths, firsts)
                yield each._replace(lengths=lengths, lanes=each.lanes[firsts], continues=bool(follows[0]))

    def _wanted(self, split: Split, counts: dict[str, Counts], tokens: int | None) -> dict[str, int]:
        sizes = {name: each.tokens * self._repeat(split, name) for name, each in counts.items()}
        if split != "train":
            return sizes
        whole = sum(sizes.values())
        total = tokens or getattr(self.record.spec, "train_tokens", None) or whole
        shares = {
            name: self.weight(name) if self.has_weights else size / whole for name, size in sizes.items()
        }
        return {name: max(1, round(total * (share or 0))) for name, share in shares.items()}

    def _shuffled(
        self, stream: Stream, groups: dict[str, list[ShardRecord]], mixing: Mixing, scratch: Path
    ) -> Iterator[Sequences]:
        counts = {name: self._counts(shards) for name, shards in groups.items()}
        wanted = self._wanted(stream.split, counts, mixing.tokens)
        tokens = sum(wanted.values())
        needed, free = tokens * (stream.dtype.itemsize + stream.masked), shutil.disk_usage(scratch).free
        if needed > free:
            raise ShardmillError(
                f"{tokens:,} tokens of `{stream.set}` need {size_text(needed)}, and the disk has "
                f"{size_text(free)} free. Make room, or lower `--tokens`."
            )
        documents = sum(each.documents * wanted[name] // each.tokens for name, each in counts.items())
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            shuffler = Shuffler(Path(folder), stream, tuple(self.record.lanes), tokens, documents)
            for name, shards in groups.items():
                seed = draw(mixing.seed, "export", stream.split, name)
                continuous = any(self.record.lanes[lane].continuous for s in shards for lane in s.lanes)
                spans = functools.partial(self._spans, shards)
                passes = Passes.of(seed, counts[name].tokens, wanted[name], spans, continuous)
                shuffler.add(passes, self._read(shards))
            yield from shuffler.shuffled()

    def _stream(self, split: Split, name: str, shards: list[ShardRecord]) -> Stream:
        masked = any(each.trained_tokens < each.tokens for shard in shards for each in shard.counts)
        masked |= any("mask" in shard.files for shard in shards)
        return Stream(self.record.name, split, name, self._tokenizer, masked)

    def _counts(self, shards: list[ShardRecord]) -> Counts:
        return sum(
            (n for shard in shards for lane, n in shard.by_lane.items() if lane in self._lanes), Counts()
        )

    def _kept(self, shard: ShardRecord, spans: np.ndarray) -> np.ndarray:
        return np.isin(spans["lane"], np.flatnonzero([lane in self._lanes for lane in shard.lanes]))

    def _spans(self, shards: list[ShardRecord]) -> Iterator[np.ndarray]:
        marker = Marker(self.record)
        for shard in shards:
            for first in range(0, shard.spans, SPANS_READ):
                file, count = shard.files["documents"], min(SPANS_READ, shard.spans - first)
                spans = read_array(self._release.root, file, SPAN, shard.first_span + first, count)
                yield marker.mark(shard, spans[self._kept(shard, spans)])

    def _read(self, shards: list[ShardRecord]) -> Iterator[tuple[Sequences, np.ndarray]]:
        """One sequence for each span. The fingerprint also catches a build that swaps the folder meanwhile."""
        marker, names = Marker(self.record), tuple(self.record.lanes)
        for shard in shards:
            fingerprint = Fingerprint()
            for block in self._layout.read(self._release.root, shard):
                fingerprint.add(block)
                if (kept := self._kept(shard, block.spans)).any():
                    spans = marker.mark(shard, block.spans[kept])
                    yield _without_padding(block, kept, spans["lane"], names), spans
            if fingerprint.value() != shard.fingerprint:
                raise Unreadable(shard.files["ids"], "or a file beside it does not match the index")


def _without_padding(block: Block, kept: np.ndarray, lanes: np.ndarray, names: tuple[str, ...]) -> Sequences:
    starts, stops = block.starts[kept], block.stops[kept]
    gaps = starts[1:] != stops[:-1]
    runs = starts[np.append(True, gaps)], stops[np.append(gaps, True)]
    mask = None if block.mask is None else gather(block.mask, *runs)
    return Sequences(gather(block.ids, *runs), mask, stops - starts, lanes, names)

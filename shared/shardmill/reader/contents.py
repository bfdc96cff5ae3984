"""What a set holds, in the same terms for every layout.

The set's token files lie end to end in one line of slots. The line is read in blocks, each of which is checked
when it is loaded: a whole shard, or a part of one that has its own checksums.
"""

import bisect
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from shardmill.base.numbers import MISSHAPEN
from shardmill.reader.files import ByteRange, ReleaseFiles, digest_of
from shardmill.shard_formats import Malformed
from shardmill.shard_formats.checksums import BLOCK_SLOTS, block_ranges
from shardmill.shard_formats.release import LOCK_FILE
from shardmill.shard_formats.spans import SPAN

LOADED = 4096  # blocks
COPIED = 1 << 20  # starts of a block, which are searched sooner in a copy


class Shard(NamedTuple):
    slots: int
    files: dict[str, str]
    train: bool = True
    spans: int = 0
    fingerprint: str = ""  # none without an index
    start: int = 0  # its first slot and span, where shards share files
    first_span: int = 0
    blocks: str = ""  # their checksums. Without them, its files are checked whole
    lanes: tuple[str, ...] = ()  # that its spans name


@dataclass(frozen=True)
class TokenFile:
    """A `flat` lane, or a shard with its rows end to end. Its `repr` is in the digest of a set with no index."""

    name: str
    slots: int
    ids: str
    mask: str | None = None  # where it is a file of its own
    spans: str | None = None
    starts: str | None = None  # a chat lane's boundaries, where there are no spans
    weight: float = 0.0
    train_stop: int = 0  # training reads the slots before this
    validation_start: int = 0
    shards: tuple[Shard, ...] = field(default=(), repr=False)
    repeat: int = field(default=1, repr=False)


class LoadedBlock(NamedTuple):
    first: int  # in the set's line
    stop: int
    shard: Shard
    ids: np.ndarray
    mask: np.ndarray | None
    spans: np.ndarray  # those that touch it
    starts: Any  # of its documents, ascending, as the files count them
    offset: int  # from that count to the set's line


@dataclass
class SetContents:
    """Each layout is a subclass in `layouts.py`."""

    layout: ClassVar[str]
    dtype = "<u4"  # of stored ids
    inflated: ClassVar[bool] = False  # whether a block takes memory of its own
    header: ClassVar[int] = 0  # bytes before the ids, in a file that is read by blocks
    unmasked_padding: ClassVar[bool] = False  # whether padding is known only by lying outside the spans
    separate_documents: ClassVar[bool] = False  # whether no token of a row depends on another document

    files: ReleaseFiles
    token_files: list[TokenFile] = field(default_factory=list)
    summary: Any = None  # of its shards and tokenizer
    width: int | None = None  # of a row; in a `flat` set, the recipe's `seq_len`
    vocab_size: int | None = None  # None without an index
    pad_id: int = 0
    eos_id: int | None = None  # set only where boundaries are not stored
    removed: int = 0  # records that `shardmill remove` took out of it
    loaded: dict[int, LoadedBlock] = field(default_factory=dict)  # by their first slots

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "loaded": {}}

    @classmethod
    def recognizes(cls, names: list[str]) -> bool:
        """Whether a folder with these entries has the layout's data files."""
        raise NotImplementedError

    def read_index(self, record: Mapping[str, Any]) -> None:
        """Finds `token_files` in the set's record."""
        raise NotImplementedError

    def read_folder(self, names: list[str]) -> None:
        """Finds `token_files`, and the `width` of rows, among the entries of a folder with no index."""
        raise NotImplementedError

    def tokens(self, shard: Shard, data: Mapping[str, memoryview]) -> tuple[np.ndarray, np.ndarray | None]:
        """The ids and mask of a whole shard, from its files by role."""
        raise NotImplementedError

    def validation_start(self, number: int) -> int:
        return self.token_files[number].validation_start

    def trained(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """A batch's mask, given what the files say of it."""
        return mask

    @cached_property
    def digest(self) -> str:
        """Changes with anything that changes the batches."""
        files = enumerate(self.token_files)
        return digest_of(
            [self.summary, [[f.weight, f.train_stop, self.validation_start(n)] for n, f in files]]
        )

    @cached_property
    def shards(self) -> list[Shard]:
        return [shard for each in self.token_files for shard in each.shards]

    @cached_property
    def firsts(self) -> list[int]:
        """Where each token file begins in the line."""
        return [0, *itertools.accumulate(each.slots for each in self.token_files)]

    @cached_property
    def _grid(self) -> np.ndarray:
        """Each shard's first slot, and the size of its blocks."""
        slots = np.array([shard.slots for shard in self.shards], np.int64)
        sizes = np.where([bool(shard.blocks) for shard in self.shards], BLOCK_SLOTS, np.maximum(slots, 1))
        return np.stack([np.cumsum(slots) - slots, sizes])

    def block_of(self, slots: np.ndarray) -> np.ndarray:
        """The first slot of the block that holds each slot."""
        firsts, sizes = self._grid[:, np.searchsorted(self._grid[0], slots, "right") - 1]
        return slots - (slots - firsts) % sizes

    def block_sizes(self, firsts: np.ndarray) -> np.ndarray:
        return self._grid[1, np.searchsorted(self._grid[0], firsts, "right") - 1]

    def block(self, first: int) -> LoadedBlock:
        if (block := self.loaded.get(first)) is None:
            if len(self.loaded) >= LOADED:
                self.loaded.clear()
            block = self.loaded[first] = self._load(first)
        return block

    def blocks(self, start: int, stop: int) -> Iterator[LoadedBlock]:
        first = int(self.block_of(np.array(start)))
        while first < stop:
            yield (block := self.block(first))
            first = block.stop

    def column(self, role: str, start: int, stop: int) -> np.ndarray:
        """`ids` or `mask` at these slots."""
        blocks = self.blocks(start, stop)
        return np.concatenate([getattr(b, role)[max(0, start - b.first) : stop - b.first] for b in blocks])

    def parts(self, first: int) -> dict[str, ByteRange]:
        """What a block is read from, by role."""
        shard, at = self._shard_at(first)
        if not shard.blocks:
            roles = ["ids", "mask", "documents" if "documents" in shard.files else "starts"]
            return {role: self.files.whole(shard.files[role]) for role in roles if role in shard.files}
        try:
            ranges = block_ranges(
                shard.blocks, shard, at // BLOCK_SLOTS, np.dtype(self.dtype).itemsize, self.header
            )
            if ranges.keys() != shard.files.keys() - {"starts"}:
                raise ValueError("checksums of other files")
            return {role: ByteRange(shard.files[role], *own) for role, own in ranges.items()}
        except MISSHAPEN:
            raise self.files.damaged(shard.files["ids"], "has damaged checksums in the index") from None

    def fetch_ahead(self, slots: np.ndarray) -> None:
        """Starts on the blocks that hold these slots."""
        if self.files.cache_limit and len(slots):
            firsts = dict.fromkeys(self.block_of(slots).tolist())
            self.files.fetch_ahead(dict.fromkeys(p for first in firsts for p in self.parts(first).values()))

    def _shard_at(self, slot: int) -> tuple[Shard, int]:
        number = bisect.bisect_right(self._grid[0], slot) - 1
        return self.shards[number], slot - int(self._grid[0, number])

    def _load(self, first: int) -> LoadedBlock:
        shard, at = self._shard_at(first)
        data = {role: self.files.read(part) for role, part in self.parts(first).items()}
        spans = np.frombuffer(data.get("documents", b""), SPAN)
        if shard.blocks:
            ids, spans = np.frombuffer(data["ids"], self.dtype), spans.copy()
            mask = np.frombuffer(data["mask"], "u1") if "mask" in data else None
        else:
            try:
                ids, mask = self.tokens(shard, data)
            except Malformed as error:
                raise self.files.damaged(shard.files["ids"], str(error)) from None
            spans = spans[shard.first_span : shard.first_span + shard.spans]
        starts: Any = np.frombuffer(data["starts"], "<i8") if "starts" in data else spans["start"].view("<i8")
        starts = starts.astype(np.int64).data if len(starts) <= COPIED else starts
        return LoadedBlock(first, first + len(ids), shard, ids, mask, spans, starts, first - at - shard.start)

    def entries(self, shards: Sequence[Shard], role: str, dtype: np.dtype | str) -> Iterator[np.ndarray]:
        """Each shard's part of its `documents` or `starts` file, which is read whole."""
        parts = [self.files.whole(shard.files[role]) for shard in shards]
        self.files.fetch_ahead(dict.fromkeys(parts))
        for shard, part in zip(shards, parts, strict=True):
            values = np.frombuffer(self.files.read(part), dtype)
            yield values[shard.first_span : shard.first_span + shard.spans] if shard.fingerprint else values

    def locked_files(self) -> dict[int, tuple[str, dict[str, Any]]]:
        """Each file's source and entry by its id, in the lock as it was when the set was opened."""
        try:
            sources = json.loads(bytes(self.files.read(self.files.whole(LOCK_FILE))))["sources"]
            return {file["id"]: (source, file) for source, files in sources.items() for file in files}
        except MISSHAPEN:
            raise self.files.damaged(LOCK_FILE, "is damaged") from None


def groups(numbers: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each distinct number, and the places that have it."""
    order = np.argsort(numbers, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)
    return [(int(numbers[own[0]]), own) for own in parts if len(own)]

"""How each layout's files become a line of slots, and pools to draw from. A layout is a class in `LAYOUTS`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from shardmill.base.errors import ShardmillError
from shardmill.base.numbers import MISSHAPEN, natural, weight_of, whole_number
from shardmill.reader.contents import SetContents, Shard, TokenFile
from shardmill.reader.pools import (
    ChatLane,
    CompressedRows,
    Pool,
    RowPool,
    TextLane,
    Validation,
    conversations,
    tile,
)
from shardmill.reader.sampling import Ranges
from shardmill.shard_formats import Malformed, flat, npy, packed, rows
from shardmill.shard_formats.spans import SPAN

# A set in a folder, up to this size, has each file checked whole before any of its rows is given.
CHECKED_WHOLE = 1 << 24  # slots


class StoredSet(SetContents):
    """A set's files, and the pools that batches are drawn from."""

    def training(self, seq_len: int | None, shift: bool, weights: Mapping[str, float] | None) -> list[Pool]:
        raise NotImplementedError

    def validation(self, seq_len: int | None, shift: bool, lane: str | None) -> Validation:
        raise NotImplementedError

    def _shards(self, record: Mapping[str, Any]) -> list[Shard]:
        by_blocks = (
            self.files.cache_limit or sum(entry["slots"] for entry in record["shards"]) > CHECKED_WHOLE
        )
        return [
            Shard(
                slots=natural(entry["slots"]),
                files=dict(entry["files"]),
                train=entry["split"] == "train",
                spans=natural(entry["spans"]),
                fingerprint=str(entry["fingerprint"]),
                start=natural(entry.get("start", 0)),
                first_span=natural(entry.get("first_span", 0)),
                blocks=entry.get("blocks", "") if by_blocks else "",
                lanes=tuple(entry["lanes"]),
            )
            for entry in record["shards"]
        ]


class FlatSet(StoredSet):
    """A token file is a lane, in one file or in one for each shard. The reader cuts the windows."""

    layout = "flat"
    mixed = True  # whether it has a `mix`

    @classmethod
    def recognizes(cls, names: list[str]) -> bool:
        return flat.id_bytes_in(names) is not None

    def read_index(self, record: Mapping[str, Any]) -> None:
        id_bytes = 2 if record["spec"].get("dtype") == "uint16" else 4
        self.dtype = f"<u{id_bytes}"
        self.mixed, every = record["spec"]["mix"] is not None, self._shards(record)
        tails = record.get("details", {}).get("val_tokens", {})
        for name, lane in record["lanes"].items():
            if lane["absent"]:
                continue
            shards = tuple(shard for shard in every if shard.lanes == (name,))
            for file, size in sorted(flat.file_sizes(((s, s.files) for s in shards), id_bytes).items()):
                self.files.expect(file, size)
            paths, slots = shards[0].files, sum(shard.slots for shard in shards)
            # The tail begins inside a validation document, and training stops before that document.
            tail = max(0, slots - natural(tails.get(name, record["spec"]["val_tokens"])))
            stop = min(tail, sum(shard.slots for shard in shards if shard.train))
            weight, repeat = weight_of(lane["weight"]), natural(lane.get("repeat", 1))
            files = paths["ids"], paths.get("mask"), paths["documents"], None
            self.token_files.append(TokenFile(name, slots, *files, weight, stop, tail, shards, repeat))

    def read_folder(self, names: list[str]) -> None:
        files, id_bytes = self.files, flat.id_bytes_in(names) or 4
        self.dtype = f"<u{id_bytes}"
        files.expect(flat.MANIFEST)
        try:
            manifest = flat.read_manifest(files.read(files.whole(flat.MANIFEST)))
        except Malformed as error:
            raise files.damaged(flat.MANIFEST, str(error)) from None
        for lane, weight in manifest.weights.items():
            if (slots := manifest.tokens.get(lane)) is None:
                raise files.damaged(flat.MANIFEST, f"lacks the `tokens` of {lane!r}")
            paths, tail = flat.files_among(names, lane, id_bytes), max(0, slots - manifest.tails[lane])
            files.expect(paths["ids"], id_bytes * slots)
            if "mask" in paths:
                files.expect(paths["mask"], slots)
                files.expect(paths["starts"])
                if files.size(paths["starts"]) % 8:
                    raise files.damaged(paths["starts"], "is not a whole number of entries")
            token_file = TokenFile(
                lane, slots, paths["ids"], paths.get("mask"), None, paths.get("starts"), weight
            )
            self.token_files.append(replace(token_file, validation_start=tail, shards=(Shard(slots, paths),)))
            tail = self.validation_start(len(self.token_files) - 1)
            self.token_files[-1] = replace(self.token_files[-1], train_stop=tail, validation_start=tail)

    def validation_start(self, number: int) -> int:
        """In a chat lane, the start of the conversation that the tail begins in."""
        lane = self.token_files[number]
        if not lane.mask or lane.validation_start >= lane.slots:
            return lane.validation_start
        return int(conversations(self, number, lane.validation_start, lane.slots)[0])

    def tokens(self, shard: Shard, data: Mapping[str, memoryview]) -> tuple[np.ndarray, np.ndarray | None]:
        own = slice(shard.start, shard.start + shard.slots)
        mask = np.frombuffer(data["mask"], "u1")[own] if "mask" in data else None
        return np.frombuffer(data["ids"], self.dtype)[own], mask

    def training(self, seq_len: int | None, shift: bool, weights: Mapping[str, float] | None) -> list[Pool]:
        stride, counted = self._stride(seq_len), weights is None and not self.mixed
        if weights is None:
            weights = {lane.name: lane.weight for lane in self.token_files}
        try:
            weights = {self._known(lane): weight_of(weight) for lane, weight in weights.items()}
        except MISSHAPEN:
            raise ShardmillError(f"`weights` must give lanes numbers from 0 up, not {weights!r}.") from None
        pools: list[Pool] = []
        for number, lane in enumerate(self.token_files):
            if weights.get(lane.name):
                pool = (ChatLane if lane.mask else TextLane)(
                    self, number, stride + shift, stride, not self.mixed
                )
                times = range(1, whole_number("repeat", lane.repeat, 1, 1 << 16) + 1)
                pools += (
                    [pool.weighted(0.0, n) for n in times] if counted else [pool.weighted(weights[lane.name])]
                )
        if not pools:
            raise ShardmillError(f"The set in {self.files.root} has no lane to train on: none has a weight.")
        return pools

    def validation(self, seq_len: int | None, shift: bool, lane: str | None) -> Validation:
        """No target occurs twice."""
        stride, parts = self._stride(seq_len), {}
        width, wanted = stride + shift, None if lane is None else self._known(lane)
        for number, each in enumerate(self.token_files):
            if wanted not in (None, each.name):
                continue
            if each.mask:
                bounds = conversations(self, number, each.validation_start, each.slots)
                starts = bounds[tile(bounds, width)]
                parts[number] = starts, np.minimum(starts + width, np.append(starts, each.slots)[1:])
            else:
                starts = np.arange(each.validation_start, each.slots - shift, stride)
                parts[number] = starts, np.minimum(starts + width, each.slots)
        return Validation(self, width, parts)

    def _stride(self, seq_len: int | None) -> int:
        seq_len = self.width if seq_len is None else seq_len
        if seq_len is None:
            raise ShardmillError("A `flat` set has no rows. Pass `seq_len`, the length of a window.")
        return whole_number("seq_len", seq_len, 1)

    def _known(self, lane: str) -> str:
        if lane not in (lanes := [each.name for each in self.token_files]):
            raise ShardmillError(f"There is no `flat` lane {lane!r} in this set. It has {lanes}.")
        return lane


class ShardedSet(StoredSet):
    """A token file is a shard of rows, which are mixed already."""

    names: ClassVar[re.Pattern[str]]  # of its shards: the split, and the number
    pool: ClassVar[type[RowPool]]

    def shape(self, buffer: memoryview) -> tuple[int, int]:
        raise NotImplementedError

    @classmethod
    def recognizes(cls, names: list[str]) -> bool:
        return any(map(cls.names.fullmatch, names))

    def read_index(self, record: Mapping[str, Any]) -> None:
        for shard in self._shards(record):
            if shard.slots % natural(self.width) or shard.start or shard.first_span:
                raise ValueError("not whole rows")
            shard = shard._replace(files={role: shard.files[role] for role in ("ids", "documents")})
            self.files.expect(shard.files["ids"], self.stored_bytes(shard))
            self.files.expect(shard.files["documents"], SPAN.itemsize * shard.spans)
            self._add(shard)

    def stored_bytes(self, shard: Shard) -> int | None:
        return None

    def read_folder(self, names: list[str]) -> None:
        for match in filter(None, map(self.names.fullmatch, names)):
            self.files.expect(name := match[0])
            try:
                count, width = self.shape(self.files.read(self.files.whole(name)))
            except Malformed as error:
                raise self.files.damaged(name, str(error)) from None
            if self.width not in (None, width):
                raise self.files.damaged(name, f"has rows of {width:,}, unlike the shards before it")
            self.width = width
            self._add(Shard(count * width, {"ids": name}, match[1] != "val"))

    def training(self, seq_len: int | None, shift: bool, weights: Mapping[str, float] | None) -> list[Pool]:
        if weights is not None:
            raise ShardmillError(
                f"A `{self.layout}` set is mixed when it is built. Only a `flat` set takes `weights`."
            )
        return [self.pool(self, self._width(seq_len, shift), shift)]

    def validation(self, seq_len: int | None, shift: bool, lane: str | None) -> Validation:
        """For one lane, the rows that hold any of it, with all else hidden."""
        width = self._width(seq_len, shift)
        starts = [np.arange(each.validation_start, each.slots, width) for each in self.token_files]
        hidden = None
        if lane is not None:
            own = self._slots_of(lane)
            hidden = Ranges.whole(self.firsts[-1]) - own
            firsts = (each + first for each, first in zip(starts, self.firsts, strict=False))
            starts = [
                each[own.below(at + width) > own.below(at + shift)]
                for each, at in zip(starts, firsts, strict=True)
            ]
        return Validation(
            self, width, {number: (own, own + width) for number, own in enumerate(starts)}, hidden
        )

    def _slots_of(self, lane: str) -> Ranges:
        """Those of the lane's validation documents."""
        if lane not in (lanes := list(dict.fromkeys(name for shard in self.shards for name in shard.lanes))):
            raise ShardmillError(f"There is no lane {lane!r} in this set. It has {lanes}.")
        found = Ranges.whole(0)
        for shard, first in zip(self.shards, self.firsts, strict=False):
            if not shard.train and lane in shard.lanes:
                spans = next(self.entries([shard], "documents", SPAN))
                spans = spans[spans["lane"] == shard.lanes.index(lane)]
                starts = first + spans["start"].astype(np.int64)
                found |= Ranges(starts, starts + spans["length"])
        if not found.size:
            raise ShardmillError(f"The set in {self.files.root} has no validation split for lane {lane!r}.")
        return found

    def _add(self, shard: Shard) -> None:
        name, edge = shard.files["ids"], shard.slots if shard.train else 0
        spans = shard.files.get("documents")
        self.token_files.append(
            TokenFile(name, shard.slots, name, None, spans, None, 0.0, edge, edge, (shard,))
        )

    def _width(self, seq_len: int | None, shift: bool) -> int:
        width = self.width or 1
        if seq_len not in (None, width, width - shift):
            raise ShardmillError(
                f"This set's rows have {width:,} tokens. Only a `flat` set takes another `seq_len`."
            )
        return width

    def _shape_of(self, shard: Shard) -> tuple[int, int]:
        return shard.slots // natural(self.width), natural(self.width)


class PackedSet(ShardedSet):
    layout = "packed"
    names = packed.NAME
    pool = CompressedRows
    dtype, inflated, separate_documents = "<i4", True, True

    def shape(self, buffer: memoryview) -> tuple[int, int]:
        with packed.opened(buffer) as (ids, _):
            return ids.header.shape

    def tokens(self, shard: Shard, data: Mapping[str, memoryview]) -> tuple[np.ndarray, np.ndarray | None]:
        return packed.decode(data["ids"], self._shape_of(shard))


class RowsSet(ShardedSet):
    """It stores no mask. Padding is what lies outside the spans."""

    layout = "rows"
    names = rows.NAME
    pool = RowPool
    dtype, header, unmasked_padding = rows.DTYPE, npy.HEADER_BYTES, True

    def shape(self, buffer: memoryview) -> tuple[int, int]:
        return rows.decode(buffer).shape

    def stored_bytes(self, shard: Shard) -> int | None:
        return self.header + 2 * shard.slots if shard.blocks else None

    def tokens(self, shard: Shard, data: Mapping[str, memoryview]) -> tuple[np.ndarray, np.ndarray | None]:
        ids = rows.decode(data["ids"])
        if ids.shape != self._shape_of(shard):
            raise Malformed(f"has the shape {ids.shape}, not {self._shape_of(shard)}")
        return ids.reshape(-1), None

    def trained(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        if self.token_files[0].spans:
            return mask
        return np.logical_or.accumulate(ids[:, ::-1] != self.pad_id, axis=1)[:, ::-1]


LAYOUTS: dict[str, type[StoredSet]] = {each.layout: each for each in (FlatSet, PackedSet, RowsSet)}

"""The checksums by which a reader trusts a part of a file without reading the rest.

A `flat` or `rows` shard is cut into blocks of `BLOCK_SLOTS`. Its `blocks` in the index is the base64 of a table of
uint32, with a row for each block: the spans that start before the block's end, then the CRC-32 of its spans, of
its ids and, if there is one, of its mask. A block's spans begin with the last that starts before the block.
"""

import base64
import functools
from types import ModuleType

import numpy as np

from shardmill.shard_formats.flat import ShardRange
from shardmill.shard_formats.spans import SPAN

BLOCK_SLOTS = 1 << 17


class BlockChecksums:
    """Is given a shard's arrays as they are written.

    `library` has zlib's interface. `start` is the shard's first slot, where shards share a file.
    """

    def __init__(self, library: ModuleType, start: int = 0) -> None:
        self._crc32, self._start, self._slots = library.crc32, start, 0
        self._spans: list[np.ndarray] = []
        self._sums: list[list[int]] = []

    def add(self, ids: np.ndarray, mask: np.ndarray | None, spans: np.ndarray) -> "BlockChecksums":
        columns, at = [np.ascontiguousarray(each) for each in (ids, mask) if each is not None], 0
        self._spans.append(spans)
        while at < len(ids):
            if not self._slots % BLOCK_SLOTS:
                self._sums.append([0] * len(columns))
            size = min(len(ids) - at, BLOCK_SLOTS - self._slots % BLOCK_SLOTS)
            self._sums[-1] = [
                self._crc32(column[at : at + size].data, total)
                for column, total in zip(columns, self._sums[-1], strict=True)
            ]
            at, self._slots = at + size, self._slots + size
        return self

    def text(self) -> str:
        spans, rows, before = np.concatenate(self._spans), [], 0
        ends = self._start + BLOCK_SLOTS * np.arange(1, len(self._sums) + 1)
        counts = np.searchsorted(spans["start"].astype(np.int64), ends).tolist()
        for count, sums in zip(counts, self._sums, strict=True):
            rows.append([count, self._crc32(spans[max(0, before - 1) : count].tobytes()), *sums])
            before = count
        return base64.b64encode(np.array(rows, "<u4").tobytes()).decode()


def block_ranges(
    text: str, shard: ShardRange, number: int, id_bytes: int, header: int
) -> dict[str, tuple[int, int, int]]:
    """By role: where a block starts and stops in that file, and its CRC. `header` is the bytes before the ids."""
    table = _table(text, shard.slots)
    count, *sums = table[number].tolist()
    first = max(0, int(table[number - 1, 0]) - 1) if number else 0
    start, stop = (shard.start + min(shard.slots, n * BLOCK_SLOTS) for n in (number, number + 1))
    ranges = {
        "documents": ((shard.first_span + first) * SPAN.itemsize, (shard.first_span + count) * SPAN.itemsize),
        "ids": (header + start * id_bytes, header + stop * id_bytes),
        "mask": (start, stop),
    }
    return {role: (*ranges[role], checksum) for role, checksum in zip(ranges, sums, strict=False)}


@functools.lru_cache(1024)
def _table(text: str, slots: int) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u4").reshape(-(-slots // BLOCK_SLOTS), -1)

"""Finds held-out runs of words in token streams.

Every eighth position of a document is looked up in a bit table of the texts' short windows, and only around a
hit are runs compared. Runs that are too short for those windows have a second, finer table.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from shardmill.base.documents import bounds_of
from shardmill.filters.ngram_kernels import index_runs, search
from shardmill.filters.runs import Runs, Words
from shardmill.filters.scripts import fold_table

FORMAT = 2
STRIDE = 8
# A run is common if this many texts have it, and this share of them. Or if it is in three, and in over half.
COMMON_TEXTS, COMMON_SHARE = 10, 0.05
_LONGEST = 4095  # bytes of a run that are compared
_LOWER = bytes(range(256)).lower()
_NOT_LETTERS = bytes(byte for byte in range(128) if not chr(byte).isalnum())
_DTYPES = ("<u4", "<u2", "u1", "<u8", "<u8", "<u8", "<u8")


@dataclass(frozen=True)
class Alphabet:
    """Each token's letters. Bytes beyond ASCII are left as they are: a token may hold part of a character."""

    sizes: np.ndarray
    data: np.ndarray

    @classmethod
    def of(cls, tokens: Sequence[bytes]) -> Self:
        letters = [token.translate(_LOWER, _NOT_LETTERS) for token in tokens]
        return cls(np.array(list(map(len, letters)), "<u2"), np.frombuffer(b"".join(letters), np.uint8))


def _words_at(data: np.ndarray) -> np.ndarray:
    """A view of the eight bytes that start at each offset."""
    return np.ndarray((len(data) - 7,), "<u8", data, strides=(1,))


def _padded(data: np.ndarray) -> np.ndarray:
    return np.concatenate([data, np.zeros(16, np.uint8)])


def _shift(bits: np.ndarray) -> np.uint64:
    """Turns a hash into a place in the bit table."""
    return np.uint64(65 - len(bits).bit_length())


def _bit_table(letters: int) -> np.ndarray:
    """16 to 32 bits a letter, and half that where the table is large."""
    size = 2 << (letters >> 3).bit_length()
    return np.zeros(size if size <= 1 << 22 else size // 2, np.uint64)


def hash_runs(
    letters: np.ndarray, starts: np.ndarray, lengths: np.ndarray, window: int, bits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each run's head and hash. Marks them, and all windows of `letters`, in `bits`."""
    heads, hashes = np.empty((2, len(starts)), np.uint64)
    index_runs(_words_at(_padded(letters)), starts, lengths, window, _shift(bits), (bits, heads, hashes))
    return heads, hashes


def table_entries(heads: np.ndarray, lengths: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """24 bits of a run's head, 12 of its length and 28 of its hash."""
    return heads >> 40 << 40 | lengths.astype(np.uint64) << 28 | hashes >> 36


def _in_bytes(batch: Words, runs: Runs) -> tuple[np.ndarray, np.ndarray]:
    starts = batch.offsets[runs.starts].astype(np.int64)
    return starts, np.minimum(batch.offsets[runs.stops] - starts, _LONGEST)


def _sorted(arrays: Iterable[np.ndarray], most: int) -> np.ndarray:
    """Joins them without holding them twice."""
    joined, size = np.empty(most, np.uint64), 0
    for array in arrays:
        joined[size : size + len(array)] = array
        size += len(array)
    joined[:size].sort()
    return joined[:size]


def _without_repeats(ordered: np.ndarray) -> np.ndarray:
    """In place."""
    firsts, size = np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)], 0
    for start in range(0, len(ordered), 1 << 16):
        kept = ordered[start : start + (1 << 16)][firsts[start : start + (1 << 16)]]
        ordered[size : size + len(kept)] = kept
        size += len(kept)
    return ordered[:size]


class Table(NamedTuple):
    window: int  # in eights of bytes
    stride: int  # between the positions that are looked up
    bits: np.ndarray
    entries: np.ndarray  # sorted


def short_table(runs: Sequence[bytes]) -> Table:
    lengths = np.array(list(map(len, runs)), np.int64)
    bits, letters = _bit_table(int(lengths.sum())), np.frombuffer(b"".join(runs), np.uint8)
    heads, hashes = hash_runs(letters, bounds_of(lengths)[:-1], lengths, 1, bits)
    stride = int((lengths - 7).min(initial=STRIDE))
    return Table(1, stride, bits, np.unique(table_entries(heads, lengths, hashes)))


class HeldOutTexts:
    """Takes the texts in batches, so that memory is a few bytes for each character."""

    def __init__(self, batches: Iterable[Sequence[str]], words: int) -> None:
        self._batches, self._words = [Words.of(texts) for texts in batches], words
        self._window = 3 if words >= 10 else 2 if words >= 6 else 1
        self._least = 8 * self._window + STRIDE - 1
        self._room = sum(len(batch.weights) for batch in self._batches)

    def index(self, alphabet: Alphabet, first: int = 0, stop: float = np.inf) -> "NgramIndex":
        """Of the texts with these numbers. All the texts decide which runs are common."""
        common, short, texts = self._common, list[bytes](), list[int]()
        bits = _bit_table(sum(len(batch.letters) for batch in self._batches))

        def long_entries() -> Iterator[np.ndarray]:
            before = 0
            for batch in self._batches:
                runs = batch.runs(self._words, self._least)
                shared = np.isin(self._hashed(batch, runs), common) if len(common) else runs.starts < 0
                runs = batch.matched(runs, shared, self._words)
                numbers = before + batch.text_of(runs.starts)
                chosen, before = (first <= numbers) & (numbers < stop), before + len(batch.firsts) - 1
                texts.append(len(np.unique(numbers[chosen])))
                starts, lengths = _in_bytes(batch, runs)
                for at in np.flatnonzero(chosen & (lengths < self._least)).tolist():
                    short.append(batch.letters[starts[at] : starts[at] + lengths[at]].tobytes())
                yield self._hashed(batch, runs.where(chosen & (lengths >= self._least)), bits)

        long = Table(self._window, STRIDE, bits, _without_repeats(_sorted(long_entries(), self._room)))
        return NgramIndex(sum(texts), alphabet, long, short_table(short))

    @cached_property
    def _common(self) -> np.ndarray:
        texts: list[int] = []

        def once_a_text() -> Iterator[np.ndarray]:
            for batch in self._batches:
                runs = batch.runs(self._words, self._least)
                entries, numbers = self._hashed(batch, runs), batch.text_of(runs.starts)
                texts.append(len(np.unique(numbers)))
                yield entries[np.unique(entries ^ numbers.astype(np.uint64), return_index=True)[1]]

        entries, total = _sorted(once_a_text(), self._room), sum(texts)
        others = min(max(COMMON_TEXTS, int(COMMON_SHARE * total)), max(3, total // 2 + 1)) - 1
        return np.unique(entries[others:][entries[others:] == entries[:-others]])

    def _hashed(self, batch: Words, runs: Runs, bits: np.ndarray | None = None) -> np.ndarray:
        starts, lengths = _in_bytes(batch, runs)
        bits = _bit_table(0) if bits is None else bits
        heads, hashes = hash_runs(batch.letters, starts, lengths, self._window, bits)
        return table_entries(heads, lengths, hashes)


def _split(data: bytes | memoryview) -> list[np.ndarray]:
    arrays, at = [], 0
    for dtype in _DTYPES:
        count = min(int.from_bytes(data[at : at + 8], "little"), len(data))
        arrays.append(np.require(np.frombuffer(data, dtype, count, at + 8), requirements="A"))
        at += 8 + arrays[-1].nbytes + -arrays[-1].nbytes % 8
    return arrays


@dataclass(frozen=True)
class NgramIndex:
    texts: int  # how many can be matched
    alphabet: Alphabet
    long: Table
    short: Table

    def chunks(self) -> Iterator[Any]:
        """Of its file."""
        header = [FORMAT, self.long.window, self.texts, self.short.stride]
        arrays = header, self.alphabet.sizes, self.alphabet.data, *self.long[2:], *self.short[2:]
        for array in map(np.asarray, arrays, _DTYPES):
            yield from (len(array).to_bytes(8, "little"), array.data, bytes(-array.nbytes % 8))

    @classmethod
    def from_bytes(cls, data: bytes | memoryview) -> Self:
        """Raises `ValueError` for anything that is not an index. The tables are views of `data`."""
        header, sizes, letters, bits, entries, *rest = _split(data)
        version, window, texts, stride = header.tolist()
        long, short = Table(window, STRIDE, bits, entries), Table(1, stride, *rest)
        fits = len(sizes) and sizes.sum() == len(letters) and len(entries) + len(short.entries)
        for table in long, short:
            fits = fits and (len(table.bits) // 2).bit_count() == len(table.bits).bit_count() == 1
        if version != FORMAT or not fits or not 1 <= window <= 3 or not 1 <= short.stride <= STRIDE:
            raise ValueError("not an n-gram index")
        return cls(texts, Alphabet(sizes, letters), long, short)

    def matches(self, ids: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The indexes of the token spans that hold a run."""
        # Untouched pages cost nothing, so there is room for the longest token at every position.
        letters = np.empty(
            int((stops - starts).max(initial=0)) * int(self.alphabet.sizes.max()) + 16, np.uint8
        )
        found, ids = np.zeros(len(starts), bool), np.require(ids, np.uint32, ["C", "A"])
        room = letters, _words_at(letters), np.empty(len(letters) // self.short.stride, np.uint64), found
        tables = tuple((*table, _shift(table.bits)) for table in (self.long, self.short))
        search(ids, np.column_stack([starts, stops]), self._tokens, room, fold_table(), tables)
        return np.flatnonzero(found)

    @cached_property
    def _tokens(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each token: its offset, its length and whether it goes beyond ASCII, packed; and its first bytes."""
        sizes, bounds = self.alphabet.sizes.astype(np.int64), bounds_of(self.alphabet.sizes)
        beyond = np.diff(bounds_of(self.alphabet.data >= 0x80)[bounds]) > 0
        spelled = _words_at(_padded(self.alphabet.data))
        return (bounds[:-1] << 17 | sizes << 1 | beyond).astype(np.uint64), spelled[bounds[:-1]], spelled

    def warm(self) -> None:
        """Loads the compiled search, so that workers forked afterwards need not each do so."""
        self.matches(*[np.zeros(0, np.int64)] * 3)

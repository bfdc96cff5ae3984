"""Finds near-duplicates, piece after piece. MinHash proposes twins, and their shingles decide.

Only kept documents enter the index, so a drop never follows a chain. The index is a few sorted runs, each over
twice as long as the next. A piece's matches are stored under all that came before it, so a refresh compares only
new documents.
"""

import itertools
import tempfile
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardmill.base.digests import bytes_digest, digest
from shardmill.base.documents import bounds_of
from shardmill.base.store import Store
from shardmill.filters.derived import Derived
from shardmill.filters.duplicates import is_in
from shardmill.filters.minhash import HASHES, ID_BITS, MULTIPLIERS, candidates, jaccard, sketch

# The number changes with the way in which texts are sketched or compared.
SKETCHES, SHINGLES = "sketches-1", "shingles-1"
BANDS = 16
# Texts from one template share some bands. Bounds on a band's candidates, and on those that are compared, keep the
# work linear.
PER_BAND, COMPARED = 8, 8
IN_MEMORY = 2_000_000  # documents of one run. A longer one is a file
# The matches of pieces with few documents are saved many at a time. Those left over are compared again.
FEW, SAVED_TOGETHER = 8, 256
MATCH = np.dtype([("document", "<u4"), ("piece", "<u4"), ("twin", "<u4"), ("similarity", "<f4")])
# `bits` has one bit of each hash of the signature, for a rough similarity.
_DOCUMENT = np.dtype(
    [
        ("bits", "<u8", 2),
        ("piece", "<u4"),
        ("index", "<u4"),
        ("start", "<u4"),
        ("count", "<u4"),
        ("checksum", "<u4"),
    ]
)


def store_sketches(piece: str, texts: Sequence[str], store: Store) -> None:
    sketches, shingles = sketch(texts)
    Derived(store, piece, SHINGLES).write(shingles)
    Derived(store, piece, SKETCHES).write(sketches)


class Signatures:
    """Texts of which only the MinHash is left. Similarity to them is an estimate, which errs towards a match."""

    def __init__(self, signatures: Iterable[bytes], threshold: float) -> None:
        self._signatures = np.array([np.frombuffer(signature, "<u2") for signature in signatures])
        self._pairs, hashes = np.unique(self._signatures.view("<u4")), self._signatures.shape[1]
        # Three standard deviations, so about one pair in a thousand that is just at the threshold is missed.
        self._least = hashes * threshold - 3 * (hashes * threshold * (1 - threshold)) ** 0.5

    def near_copies(self, sketches: np.ndarray) -> np.ndarray:
        """The indexes of the sketches that are like one of the texts."""
        own = np.ascontiguousarray(sketches["signature"])
        likely = np.flatnonzero(is_in(own.view("<u4"), self._pairs).any(1) & (sketches["count"] > 0))
        return likely[[(self._signatures == own[at]).sum(1).max() >= self._least for at in likely]]


class _Run(NamedTuple):
    entries: np.ndarray  # a sorted row for each band
    documents: np.ndarray


class NearIndex:
    """Pieces are numbered in the order in which they are added or remembered."""

    def __init__(self, threshold: float, store: Store) -> None:
        self._threshold, self._store = threshold, store
        # As many hashes to a band as still find nine in ten of the pairs that are just at the threshold.
        self._rows = max(rows for rows in range(1, 9) if (1 - threshold**rows) ** BANDS <= 0.1)
        self._history = digest(SKETCHES, threshold)
        self._pieces: list[Derived] = []  # their shingles
        self._unsaved: list[tuple[str, str, np.ndarray]] = []
        self._waiting: list[tuple[int, np.ndarray]] = []  # pieces that are indexed only once a new one comes
        self._runs: list[_Run] = []

    def add(self, piece: str, indexes: np.ndarray) -> None:
        """Takes the documents as they are."""
        self._history = self._after(piece, indexes, "added")
        self._wait(piece, indexes)

    def match(self, piece: str, indexes: np.ndarray, remember: bool) -> np.ndarray:
        """A MATCH for each of the documents that has a twin.

        With `remember`, they are compared among themselves too, and those without a twin are added.
        """
        history = self._after(piece, indexes, remember)
        if found := Derived(self._store, piece, f"matches-{history}").find():
            matches = found[0]
            if remember:
                self._wait(piece, np.setdiff1d(indexes, matches["document"], assume_unique=True))
        else:
            matches = self._compare(piece, indexes, remember)
            self._unsaved.append((piece, f"matches-{history}", matches))
            if len(indexes) >= FEW or len(self._unsaved) >= SAVED_TOGETHER:
                self._save()
        self._history = history if remember else self._history
        return matches

    def _save(self) -> None:
        with self._store.packing(len(self._unsaved)) as store:
            for piece, name, matches in self._unsaved:
                Derived(store, piece, name).write(matches)
        self._unsaved.clear()

    def _after(self, piece: str, indexes: np.ndarray, how: object) -> str:
        return digest(self._history, piece, bytes_digest(indexes.astype("<u4").tobytes()), how)

    def _wait(self, piece: str, indexes: np.ndarray) -> None:
        self._waiting.append((len(self._pieces), np.packbits(np.bincount(indexes) > 0)))
        self._pieces.append(Derived(self._store, piece, SHINGLES))

    def _compare(self, piece: str, indexes: np.ndarray, remember: bool) -> np.ndarray:
        for number, bits in self._waiting:
            self._insert(self._load(number, np.flatnonzero(np.unpackbits(bits))))
        self._waiting.clear()
        number = len(self._pieces)
        self._pieces.append(Derived(self._store, piece, SHINGLES))
        own = self._load(number, indexes)
        matches = self._verify(own.documents, *self._candidates(own, remember))
        if remember:
            self._insert(_without(own, np.isin(own.documents["index"], matches["document"])))
        else:
            self._pieces.pop()
        return matches

    def _load(self, number: int, indexes: np.ndarray) -> _Run:
        sketches = Derived(self._store, self._pieces[number].piece, SKETCHES).read()[0]
        indexes = indexes[sketches["count"][indexes] > 0]  # a text with no word is like no other
        chosen, documents = sketches[indexes], np.zeros(len(indexes), _DOCUMENT)
        documents["bits"] = np.packbits(chosen["signature"].astype(np.uint8) & 1, axis=1).view("<u8")
        documents["piece"], documents["index"] = number, indexes
        documents["start"] = bounds_of(sketches["count"])[indexes]
        documents["count"], documents["checksum"] = chosen["count"], chosen["checksum"]
        bands = chosen["signature"][:, : BANDS * self._rows].reshape(-1, BANDS, self._rows)
        keys = np.ascontiguousarray((bands @ MULTIPLIERS[: self._rows]).T)
        entries = keys >> ID_BITS << ID_BITS | np.arange(len(indexes), dtype=np.uint64)
        entries.sort()
        return _Run(entries, documents)

    def _candidates(self, own: _Run, among_themselves: bool) -> tuple[np.ndarray, np.ndarray]:
        """Places in `own`, ascending, each with an earlier document that may be its twin: the likeliest first."""
        room, buffer = np.full(own.entries.shape, PER_BAND), np.empty(own.entries.size * PER_BAND, np.uint64)
        # A bit differs in half of the hashes that do. The margin is three standard deviations.
        expected = HASHES * (1 - self._threshold) / 2
        found = [(np.zeros(0, np.int64), own.documents[:0], np.zeros(0, np.int64))]
        for run in [*self._runs, *[own] * among_themselves] if len(own.documents) else ():
            pairs = buffer[: candidates(own.entries, run.entries, room, buffer)].view(np.int64)
            if run is own:
                pairs = pairs[pairs & (1 << ID_BITS) - 1 < pairs >> ID_BITS]
            pairs.sort()
            places, others = np.divmod(pairs[np.diff(pairs, prepend=-1) != 0], 1 << ID_BITS)
            differing = np.bitwise_count(own.documents["bits"][places] ^ run.documents["bits"][others]).sum(
                1, np.int64
            )
            likely = differing <= expected + 3 * expected**0.5
            found.append((places[likely], run.documents[others[likely]], differing[likely]))
        places, twins, differing = map(np.concatenate, zip(*found, strict=True))
        order = np.lexsort((differing, places))
        return places[order], twins[order]

    def _verify(self, documents: np.ndarray, places: np.ndarray, twins: np.ndarray) -> np.ndarray:
        fields = ["piece", "index", "start", "count", "checksum"]
        most = int(documents["count"].max(initial=0)) + int(twins["count"].max(initial=0))
        slots, firsts = np.empty(4 * most, np.int64), np.flatnonzero(np.diff(places, prepend=-1))
        dropped: dict[tuple[int, int], tuple[int, int, int, float]] = {}
        others, edges = twins[fields], [*firsts.tolist(), len(places)]
        for at, (piece, index, start, count, checksum) in enumerate(
            documents[places[firsts]][fields].tolist()
        ):
            kept = [other for other in others[edges[at] : edges[at + 1]].tolist() if other[:2] not in dropped]
            shingles = self._shingles(piece, start, count) if kept else None
            for other in kept[:COMPARED]:
                similarity = jaccard(
                    shingles, self._shingles(other[0], *other[2:4]), checksum, other[4], slots
                )
                if similarity < 0:
                    raise self._pieces[other[0]].damaged()
                if similarity >= self._threshold:
                    dropped[piece, index] = index, other[0], other[1], similarity
                    break
        return np.array(list(dropped.values()), MATCH)

    def _shingles(self, number: int, start: int, count: int) -> np.ndarray:
        data = self._pieces[number].part(4 * start, 4 * count)
        return np.frombuffer(data, np.uint32, len(data) // 4)

    def _insert(self, run: _Run) -> None:
        runs, size = [run], len(run.documents)
        while self._runs and len(self._runs[-1].documents) <= min(2 * size, (1 << ID_BITS) - size):
            runs.insert(0, self._runs.pop())
            size += len(runs[0].documents)
        if len(runs) > 1:
            firsts = bounds_of(np.array([len(each.documents) for each in runs])).tolist()

            def merged(band: int) -> np.ndarray:
                row = np.concatenate([each.entries[band] for each in runs])
                for first, stop in itertools.pairwise(firsts[1:]):
                    row[first:stop] += np.uint64(first)
                row.sort(kind="stable")  # which merges what is sorted already
                return row

            entries = self._joined(map(merged, range(BANDS)), np.dtype(np.uint64), size)
            run = _Run(
                entries.reshape(BANDS, size), self._joined((each.documents for each in runs), _DOCUMENT, size)
            )
        if size:
            self._runs.append(run)

    def _joined(self, arrays: Iterable[np.ndarray], dtype: np.dtype, documents: int) -> np.ndarray:
        if documents <= IN_MEMORY:
            return np.concatenate(list(arrays))
        # The file has no name, so it goes when its run does, or the process.
        with tempfile.TemporaryFile(dir=self._store.root) as file:
            for array in arrays:
                file.write(array.view(np.uint8).data)
            file.flush()
            return np.asarray(np.memmap(file, dtype, "r+"))


def _without(run: _Run, dropped: np.ndarray) -> _Run:
    if not dropped.any():
        return run
    places = (run.entries & np.uint64((1 << ID_BITS) - 1)).astype(np.intp)
    entries = (run.entries - np.cumsum(dropped, dtype=np.uint64)[places])[~dropped[places]]
    return _Run(entries.reshape(BANDS, -1), run.documents[~dropped])

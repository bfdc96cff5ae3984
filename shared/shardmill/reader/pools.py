"""A pool is what training goes through once in an epoch: a lane's windows, or a set's rows.

A pool numbers its slots from 0, across its shards: that range is its line. Appended data only makes the line longer,
so a pool can give the windows that it had at any earlier size (its `extent`), and those that were added since.
`rewrites.py` deals with any other change.
"""

import copy
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from shardmill.base.errors import ShardmillError
from shardmill.base.numbers import natural
from shardmill.reader.contents import SetContents, Shard
from shardmill.reader.files import digest_of
from shardmill.reader.order import MOST_STREAMS, Grid, InOrder, ListedWindows, Shuffle, Streams, Windows
from shardmill.reader.sampling import Ranges, locate

# These three decide the order, so a change to one needs a new format of states.
SMALL = 1 << 22  # slots, up to which a pool is shuffled as a whole
CHUNK_SLOTS = 1 << 20
CHUNKS_A_STREAM = 8  # at least, before the streams are doubled
SAMPLES, SAMPLED_TOKENS = 32, 256


class Pool:
    kind: ClassVar[str]  # saved in states
    streams: ClassVar[tuple[int, int]] = 64, MOST_STREAMS  # the fewest and the most
    name = ""  # of its lane, if it is one
    difference = "its shards hold other documents"  # the message for a state that was saved on other data
    weight = 1.0  # 0 in a set with no `mix`, where it is drawn by its size
    exact = False  # whether its windows hold every token once, with padding where they must
    hidden: Ranges | None = None  # slots that are never trained
    contents: SetContents
    shards: Sequence[Shard]  # in its line, end to end
    width: int
    shift: bool  # whether a window's first token is no target
    extent: Any  # how much data it has, in plain JSON values

    def windows(self, extent: Any, since: Any = None, offset: int | None = None) -> Windows:
        """The windows at `extent` that did not exist at the extent `since`. The epoch has moved them by `offset`."""
        raise NotImplementedError

    def shuffle(self, windows: Windows, seed: int, lane: int) -> Shuffle:
        plain = windows, self.width, seed, lane if self.name else None
        if windows.size * self.width <= SMALL:
            return Shuffle(*plain)
        (fewest, most), chunks = self.streams, self.chunks(windows)
        streams = 1 << max(0, (len(chunks) // CHUNKS_A_STREAM).bit_length() - 1)
        return Streams(*plain, chunks, min(most, max(fewest, streams)))

    def chunks(self, windows: Windows) -> np.ndarray:
        """The sizes of the runs of windows that are read together."""
        size = max(1, min(CHUNK_SLOTS // self.width, windows.size // self.streams[0]))
        return np.diff(np.append(np.arange(0, windows.size, size), windows.size))

    def slots(self, starts: np.ndarray) -> np.ndarray:
        """Converts slots of the pool's line to slots of the set's line."""
        raise NotImplementedError

    def in_line(self, slot: int) -> int | None:
        """Converts a slot of the set's line to the pool's. None if the slot is outside the pool."""
        raise NotImplementedError

    def still_has(self, extent: Any) -> bool:
        """Whether the data that it had at an earlier `extent` is unchanged."""
        return True

    def own(self, bounds: np.ndarray) -> np.ndarray:
        """Windows may overlap. Gives the part of each that only this window trains in an epoch."""
        return bounds

    def mark(self) -> list[Any]:
        """Plain JSON values by which a saved state knows the pool again."""
        raise NotImplementedError

    def continues(self, mark: list[Any], exactly: bool) -> bool:
        """Whether it begins with the data that `mark` was made from. With `exactly`, the shards must be equal too."""
        return mark == self.mark()

    def outline(self) -> dict[str, Any]:
        """What its windows depend on, besides its extent and its documents' starts."""
        return {"exact": self.exact}

    def as_it_was(self, outline: Mapping[str, Any], starts: np.ndarray | None) -> Self:
        """A pool with the windows of an earlier release, and nothing to read. `starts` were its documents'."""
        earlier = copy.copy(self)
        earlier.exact = bool(outline["exact"])
        return earlier


class TextLane(Pool):
    """Windows that share no target. The extent is the slot at which training stops."""

    kind = "lane"

    def __init__(self, contents: SetContents, number: int, width: int, stride: int, exact: bool) -> None:
        lane = contents.token_files[number]
        self.contents, self.shards, self.name, self.extent = contents, lane.shards, lane.name, lane.train_stop
        self.width, self.exact, self._stride, self._first = width, exact, stride, contents.firsts[number]
        self.difference = f"lane {self.name!r} does not hold the documents that it had there"
        self.shift = width > stride
        self._samples: dict[int, str] = {}
        if self.extent < (width - stride + 1 if exact else width):
            raise ShardmillError(
                f"Lane {self.name!r} has {self.extent:,} tokens before its validation "
                f"split, too few for a window of {width:,}. Lower `seq_len`."
            )

    def weighted(self, weight: float, number: int = 1) -> Self:
        """A lane that is repeated is a pool for each time, numbered from 1."""
        pool = copy.copy(self)
        pool.weight, pool.name = weight, self.name if number == 1 else f"{self.name}#{number}"
        return pool

    def windows(self, extent: int, since: int | None = None, offset: int | None = None) -> Windows:
        width, stride, shift = self.width, self._stride, self.shift
        if self.exact:
            first = 0 if since is None else since - shift
            return Grid(-((first + shift - extent) // stride), width, stride, first, stop=extent)
        if offset is None:
            steps, slack = divmod(extent - width, stride)
            return Grid(steps + 1, width, stride, slack=slack)
        had, has = (max(0, (stop - width - offset) // stride + 1) for stop in (since or 0, extent))
        return Grid(has - had, width, stride, offset + had * stride)

    def slots(self, starts: np.ndarray) -> np.ndarray:
        return self._first + starts

    def in_line(self, slot: int) -> int | None:
        return slot - self._first if 0 <= slot - self._first < self.extent else None

    def own(self, bounds: np.ndarray) -> np.ndarray:
        return np.stack([bounds[0] + self.shift, bounds[1]])

    def mark(self) -> list[Any]:
        return [self.extent, self._fingerprint(self.extent), self._sample(self.extent)]

    def continues(self, mark: list[Any], exactly: bool) -> bool:
        extent, shards, sample = mark
        if extent > self.extent:
            return False
        # Another set may cut the same tokens into other shards.
        return shards == self._fingerprint(extent) if exactly else sample == self._sample(extent)

    def _fingerprint(self, stop: int) -> str:
        ends = itertools.accumulate(shard.slots for shard in self.shards)
        found = [shard.fingerprint for shard, end in zip(self.shards, ends, strict=True) if end <= stop]
        return digest_of(list(filter(None, found)) or self.contents.digest)[:16]

    def _sample(self, stop: int) -> str:
        if stop not in self._samples:
            total, size = hashlib.sha256(), min(stop, SAMPLED_TOKENS)
            starts = [self._first + (stop - size) * n // (SAMPLES - 1) for n in range(SAMPLES)]
            self.contents.fetch_ahead(np.array(starts))
            for role, dtype in [("ids", "<u4"), ("mask", "u1")]:
                for start in starts if role in self.shards[0].files else ():
                    total.update(self.contents.column(role, start, start + size).astype(dtype).tobytes())
            self._samples[stop] = total.hexdigest()[:16]
        return self._samples[stop]


class ChatLane(TextLane):
    """Windows that start at conversations, end before validation, and train something."""

    def __init__(self, contents: SetContents, number: int, width: int, stride: int, exact: bool) -> None:
        super().__init__(contents, number, width, stride, exact)
        self._bounds = conversations(contents, number, 0, self.extent)
        self._listed: dict[tuple[int, int | None], ListedWindows] = {}
        self._trains: dict[int, bool] = {}  # whether the window at each long conversation reaches a reply
        self._readable = True
        if not self.windows(self.extent).size:
            raise ShardmillError(
                f"No window of {width:,} tokens in lane {self.name!r} reaches a reply. Raise `seq_len`."
            )

    def windows(self, extent: int, since: int | None = None, offset: int | None = None) -> Windows:
        if (extent, since) not in self._listed:
            bounds = self._bounds[: np.searchsorted(self._bounds, extent) + 1]
            if self.exact:
                bounds = bounds[bounds >= (since or 0)]
                openers = tile(bounds, self.width)
                stops = bounds[np.append(openers, -1)[1:]]
            else:  # every window is full, so the last is pulled back
                openers, last = tile(bounds, self.width), self._last(extent)
                openers = np.append(openers[openers < last], last)
                openers = openers[openers > (self._last(since) if since else -1)]
                stops = bounds[openers] + self.width
            starts, useful = bounds[openers], np.ones(len(openers), bool)
            # Every conversation trains a token, so only a window that cuts its first one can be all prompt.
            cut = np.flatnonzero(bounds[openers + 1] - starts > self.width)
            useful[cut] = self._reach_replies(starts[cut].tolist())
            self._listed[extent, since] = ListedWindows(
                starts[useful], np.minimum(stops, starts + self.width)[useful]
            )
        return self._listed[extent, since]

    def own(self, bounds: np.ndarray) -> np.ndarray:
        """Without the beginning of the conversation that opens the next window."""
        whole = self._bounds[np.searchsorted(self._bounds, bounds[1], "right") - 1]
        return np.stack([bounds[0], np.where(whole > bounds[0], whole, bounds[1])])

    def outline(self) -> dict[str, Any]:
        return super().outline() | {"idle": sorted(at for at, trains in self._trains.items() if not trains)}

    def as_it_was(self, outline: Mapping[str, Any], starts: np.ndarray | None) -> Self:
        earlier = super().as_it_was(outline, starts)
        earlier._listed = {}
        if starts is not None:
            earlier._bounds, earlier._readable = starts, False
            earlier._trains = dict.fromkeys(outline.get("idle", ()), False)
        return earlier

    def _last(self, stop: int) -> int:
        """The last conversation at which a full window can start."""
        return int(np.searchsorted(self._bounds, stop - self.width, "right")) - 1

    def _reach_replies(self, starts: list[int]) -> list[bool]:
        unknown = [start for start in starts if start not in self._trains] if self._readable else []
        for number, start in enumerate(unknown):
            if not number % SAMPLES:
                self.contents.fetch_ahead(self.slots(np.array(unknown[number : number + SAMPLES])))
            at = self._first + start
            self._trains[start] = bool(self.contents.column("mask", at + 1, at + self.width).any())
        return [self._trains.get(start, True) for start in starts]


def conversations(contents: SetContents, number: int, first: int, stop: int) -> np.ndarray:
    """The starts of a lane's conversations from the one that holds the slot `first`, and then `stop`."""
    lane, found = contents.token_files[number], []
    ends = itertools.accumulate(shard.slots for shard in lane.shards)
    wanted = [(shard, end) for shard, end in zip(lane.shards, ends, strict=True) if end > first]
    entries = contents.entries([shard for shard, _ in wanted], "starts", "<i8")
    for (shard, end), starts in zip(wanted, entries, strict=True):
        if not len(starts) or starts[0] != shard.start or (starts[1:] <= starts[:-1]).any():
            raise contents.files.damaged(shard.files["starts"], "has starts that are out of order")
        found.append(starts + (end - shard.slots - shard.start))
    starts = np.concatenate([np.zeros(0, np.int64), *found])
    starts = starts[max(0, int(np.searchsorted(starts, first, "right")) - 1) :]
    return np.append(starts[starts < stop], stop)


def tile(bounds: np.ndarray, width: int) -> np.ndarray:
    """The conversations that open a window. The next window opens with the first that did not fit."""
    count = len(bounds) - 1
    following = np.maximum(np.searchsorted(bounds, bounds[:-1] + width, "right") - 1, np.arange(1, count + 1))
    openers, at, steps = [], 0, following.data
    while at < count:
        openers.append(at)
        at = steps[at]
    return np.array(openers, np.int64)


class RowPool(Pool):
    """The training shards' rows. The extent is the number of shards, and the last one's rows and fingerprint."""

    kind = "rows"

    def __init__(self, contents: SetContents, width: int, shift: bool) -> None:
        files = {number: each for number, each in enumerate(contents.token_files) if each.train_stop}
        if not files:
            raise ShardmillError(f"The set in {contents.files.root} has no training rows.")
        self.contents, self.width, self.shift, self.numbers = contents, width, shift, np.array(list(files))
        self.shards = [each.shards[0] for each in files.values()]
        self.rows = np.array([shard.slots // width for shard in self.shards], np.int64)
        self.prints = [(shard.fingerprint or contents.digest)[:16] for shard in self.shards]
        self.extent = [len(files), int(self.rows[-1]), self.prints[-1]]
        self._firsts = np.array(contents.firsts)[self.numbers]

    def count(self, extent: list[Any]) -> int:
        return int(self.rows[: extent[0] - 1].sum()) + natural(extent[1])

    def windows(
        self, extent: list[Any], since: list[Any] | None = None, offset: int | None = None
    ) -> Windows:
        had = self.count(since) if since else 0
        return Grid(self.count(extent) - had, self.width, self.width, had * self.width)

    def slots(self, starts: np.ndarray) -> np.ndarray:
        shards, starts = locate(self.rows * self.width, starts)
        return self._firsts[shards] + starts

    def in_line(self, slot: int) -> int | None:
        shard = int(np.searchsorted(self._firsts, slot, "right")) - 1
        inside = shard >= 0 and slot - self._firsts[shard] < self.rows[shard] * self.width
        return int(self.rows[:shard].sum() * self.width + slot - self._firsts[shard]) if inside else None

    def still_has(self, extent: list[Any]) -> bool:
        return self.prints[extent[0] - 1] == extent[2]

    def mark(self) -> list[Any]:
        return [len(self.prints), digest_of(self.prints)]

    def continues(self, mark: list[Any], exactly: bool) -> bool:
        return digest_of(self.prints[: mark[0]]) == mark[1]

    def outline(self) -> dict[str, Any]:
        runs = [[rows, len(list(run))] for rows, run in itertools.groupby(self.rows.tolist())]
        return super().outline() | {"rows": runs}

    def as_it_was(self, outline: Mapping[str, Any], starts: np.ndarray | None) -> Self:
        earlier = super().as_it_was(outline, starts)
        earlier.rows = np.repeat(*np.array(outline["rows"], np.int64).T)
        return earlier


class CompressedRows(RowPool):
    """A compressed shard is inflated whole, so it is one chunk, and few are open at a time."""

    kind, streams = "compressed", (4, 8)

    def chunks(self, windows: Windows) -> np.ndarray:
        sizes = np.diff(windows.before(np.cumsum(self.rows) * self.width), prepend=0)
        return sizes[sizes > 0]

    def mark(self) -> list[Any]:
        return [len(self.prints), digest_of(self.prints[:-1]), self.prints[-1]]

    def continues(self, mark: list[Any], exactly: bool) -> bool:
        return self.keeps_finished(mark) and self.prints[mark[0] - 1] == mark[2]

    def keeps_finished(self, mark: list[Any]) -> bool:
        """Whether it has all the shards of `mark` but the last, which a refresh packs anew."""
        return mark[0] <= len(self.prints) and digest_of(self.prints[: mark[0] - 1]) == mark[1]


class Validation(Pool):
    """Listed windows of the set's own line, once and in order."""

    kind, extent, difference = "validation", None, "the validation split is another"

    def __init__(
        self,
        contents: SetContents,
        width: int,
        parts: dict[int, tuple[np.ndarray, np.ndarray]],
        hidden: Ranges | None = None,
    ) -> None:
        """`parts` are starts and stops in each token file."""
        bounds = [np.stack(own) + contents.firsts[number] for number, own in parts.items()]
        self._windows = ListedWindows(*np.concatenate([np.zeros((2, 0), np.int64), *bounds], axis=1))
        self.contents, self.width, self.hidden = contents, width, hidden
        self.shards = [s for number in parts for s in contents.token_files[number].shards if not s.train]
        if not self._windows.size:
            raise ShardmillError(f"The set in {contents.files.root} has no validation split.")
        self._digest = digest_of([s.fingerprint for s in self.shards if s.fingerprint] or contents.digest)

    def windows(self, extent: None, since: None = None, offset: int | None = None) -> Windows:
        return self._windows

    def shuffle(self, windows: Windows, seed: int, lane: int) -> Shuffle:
        return InOrder(windows, self.width, seed, None)

    def slots(self, starts: np.ndarray) -> np.ndarray:
        return starts

    def mark(self) -> list[Any]:
        return [self._windows.size, self._digest]

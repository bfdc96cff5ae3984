"""What a build tells whoever is watching. This base keeps the counts; the terminal and Dagster show them."""

import time
from collections import defaultdict
from dataclasses import dataclass

PACING_SECONDS = 1  # of work, before the time left is estimated


@dataclass
class LaneWork:
    size: int = 0  # of the lane's files
    cap: int | None = None
    read: int = 0
    tokens: int = 0
    tokenized: int = 0  # pieces
    reused: int = 0
    closed: bool = False

    @property
    def expected_bytes(self) -> float:
        if self.closed:
            return self.read
        needed = self.cap * (self.read / self.tokens if self.tokens else 4) if self.cap else self.size
        return max(self.read, min(self.size, needed))


class Progress:
    def __init__(self) -> None:
        self.lanes: dict[str, LaneWork] = defaultdict(LaneWork)
        self.started = time.monotonic()
        self._counted: set[tuple[str, int, int]] = set()
        self._first: tuple[float, int] | None = None  # when the first piece was done, and its size

    def lane_opened(self, lane: str, size: int, cap: int | None) -> None:
        self.lanes[lane].size, self.lanes[lane].cap = size, cap

    def piece_done(self, lane: str, piece: tuple[int, int], size: int, tokens: int, fresh: bool) -> None:
        """`piece` is its file's id and its number. It is `fresh` if it had to be tokenized."""
        work = self.lanes[lane]
        if (place := (lane, *piece)) in self._counted and not fresh:
            return  # a second set is reading the lane
        self._counted.add(place)
        self._first = self._first or (time.monotonic(), size)
        work.read += size
        work.tokens += tokens
        work.tokenized += fresh
        work.reused += not fresh
        self.advanced(lane)

    def lane_closed(self, lane: str) -> None:
        self.lanes[lane].closed = True

    @property
    def tokens(self) -> int:
        return sum(work.tokens for work in self.lanes.values())

    @property
    def fraction(self) -> float:
        expected = sum(work.expected_bytes for work in self.lanes.values())
        return sum(work.read for work in self.lanes.values()) / expected if expected else 0.0

    def status(self) -> str:
        """Tokens, rate and time left. The first piece waited for the workers to start, so it sets no pace."""
        now, read, done = time.monotonic(), sum(work.read for work in self.lanes.values()), self.fraction
        elapsed, (began, first) = now - self.started, self._first or (now, read)
        paced = read > first and now - began >= PACING_SECONDS
        left = round((now - began) / (read - first) * read * (1 - done) / done) if paced and done else None
        clock = "?" if left is None else f"{left // 3600}:{left // 60 % 60:02}:{left % 60:02}"
        return f"{self.tokens:,} tokens, {self.tokens / elapsed / 1e6:.1f} M/s, {clock} left"

    def advanced(self, lane: str) -> None:
        """A piece of `lane` is done."""

    def stage(self, text: str) -> None:
        """The build has moved on to `text`."""

    def say(self, text: str) -> None:
        """Something the user should read."""

    def close(self) -> None:
        """The work has ended."""

"""Where the documents of a stream lie in one shard of rows. It follows from their lengths alone."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardmill.base.digests import draw
from shardmill.base.documents import bounds_of
from shardmill.base.shuffling import uniform
from shardmill.shard_formats.spans import CONTINUED, HEADLESS, SPAN, UNFINISHED


class Taken(NamedTuple):
    """What a shard takes of a stream, and what it leaves for the next."""

    ended: int  # documents that end in it
    skip: int  # tokens of the next document that lie before its end
    begun: bool  # whether a shard holds any of those
    lost_documents: int  # that lie wholly under the padding of short rows
    lost_tokens: int


@dataclass(frozen=True)
class RowGrid:
    rows: int
    width: int
    skip: int  # tokens of the first document that belong to earlier shards
    begun: bool  # whether an earlier shard holds any of them
    short_rows: float = 0
    seed: int = 0
    index: int = 0

    @property
    def slots(self) -> int:
        return self.rows * self.width

    def row_lengths(self) -> np.ndarray:
        """Each row's tokens. The draws depend only on the seed, the shard's index and the row's number."""
        if not self.short_rows:
            return np.full(self.rows, self.width)
        rows = np.arange(self.rows)
        short = uniform(draw(self.seed, "short row", self.index), rows) < self.short_rows
        lengths = 1 + uniform(draw(self.seed, "short length", self.index), rows) * (self.width - 1)
        return np.where(short, np.minimum(lengths.astype(np.int64), self.width - 1), self.width)

    def holes(self) -> tuple[np.ndarray, np.ndarray]:
        """The start and stop of each short row's padding."""
        filled = self.row_lengths()
        short = np.flatnonzero(filled < self.width)
        return short * self.width + filled[short], (short + 1) * self.width

    def spans(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The spans of documents that cover the grid, and each span's position among those documents."""
        bounds, filled = bounds_of(lengths) - self.skip, self.row_lengths()
        edges = np.sort(np.concatenate([bounds.clip(0, self.slots), *self.holes()]), kind="stable")
        edges = edges[np.diff(edges, prepend=-1) > 0]
        kept = edges[:-1] % self.width < filled[edges[:-1] // self.width]
        starts, stops = edges[:-1][kept], edges[1:][kept]
        owners = np.searchsorted(bounds, starts, "right") - 1
        first = np.diff(owners, prepend=0 if self.begun else -1) > 0
        spans = np.zeros(len(starts), SPAN)
        spans["start"], spans["length"] = starts, stops - starts
        spans["flags"] = (
            CONTINUED * ~first
            | HEADLESS * (first & (starts > bounds[owners]))
            | UNFINISHED * (stops < bounds[owners + 1])
        )
        return spans, owners

    def take(self, lengths: np.ndarray) -> Taken:
        """`lengths` are of documents that cover the grid, and may go on past it."""
        bounds = bounds_of(lengths) - self.skip
        ended = int(bounds.searchsorted(self.slots, "right")) - 1
        skip = self.slots - int(bounds[ended])
        if not self.short_rows:
            return Taken(ended, skip, bool(skip), 0, 0)
        starts, stops = self.holes()
        is_padded_over = ((stops == self.slots) & (starts <= bounds[ended])).any()
        inside = np.searchsorted(bounds, stops, "right") - 1 - np.searchsorted(bounds, starts)
        lost = int(inside.clip(0).sum()), int((stops - starts).sum())
        return Taken(ended, skip, bool(skip and not is_padded_over), *lost)

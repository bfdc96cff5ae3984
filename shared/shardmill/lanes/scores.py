"""How a filter's scores are spread over a lane, and the texts that lie nearest to its bounds."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardmill.lanes.funnel import EXAMPLES_PER_REASON, DroppedExample, Histogram
from shardmill.lanes.parts import LanePiece

BINS, SAMPLE = 20, 100_000


class Scored(NamedTuple):
    part: LanePiece
    documents: np.ndarray  # their indexes in the piece
    scores: np.ndarray


def histogram_of(
    name: str, title: str, bounds: tuple[float | None, float | None], read: Callable[[], Iterable[Scored]]
) -> tuple[Histogram, list[DroppedExample]] | None:
    """It calls `read` twice, so that memory does not grow with the lane. The examples' reason is `name`."""
    sample, stride, lowest, highest = list[np.ndarray](), 1, math.inf, -math.inf
    size = 0
    for _, _, scores in read():
        lowest, highest = min(lowest, scores.min(initial=np.inf)), max(highest, scores.max(initial=-np.inf))
        sample.append(scores[::stride].copy())
        if (size := size + len(sample[-1])) > SAMPLE:
            sample, stride, size = [np.concatenate(sample)[::2]], 2 * stride, size // 2
    if not size:
        return None
    limits = [bound for bound in bounds if bound is not None]
    inner = _inner_edges(np.concatenate(sample), limits)
    low = np.float32(-np.inf if bounds[0] is None else bounds[0])
    high = np.float32(np.inf if bounds[1] is None else bounds[1])
    counts, nearest = (
        np.zeros((2, len(inner) - 1), np.int64),
        dict[tuple[float, bool], list[DroppedExample]](),
    )
    for scored in read():
        passes = (low <= scored.scores) & (scored.scores <= high)
        bins = np.searchsorted(np.array(inner[1:-1], np.float32), scored.scores, "right")
        np.add.at(counts, (passes.astype(np.intp), bins), 1)
        # A text that a later rule dropped is no example of what is kept.
        kept = passes & np.isin(scored.documents, scored.part.still_in(scored.documents))
        for limit, beyond in zip(bounds, (scored.scores < low, scored.scores > high), strict=True):
            for side, chosen in ((False, beyond), (True, kept)) if limit is not None else ():
                assert limit is not None
                found = [*nearest.get((limit, side), ()), *_nearest(name, scored, chosen, limit)]
                nearest[limit, side] = sorted(found, key=_distance)[:EXAMPLES_PER_REASON]
    # The end bins reach as far as their scores do, rounded outwards.
    scale = 10.0 ** -math.floor(math.log10(inner[1] - inner[0]) - 0.3)
    first = math.floor(_short(lowest) * scale) / scale if _short(lowest) < inner[1] else inner[0]
    last = math.ceil(_short(highest) * scale) / scale if _short(highest) > inner[-2] else inner[-1]
    edges = (first, *inner[1:-1], last)
    dropped, passed = counts.tolist()
    histogram = Histogram(
        name=name, title=title, min=bounds[0], max=bounds[1], edges=edges, passed=passed, dropped=dropped
    )
    return histogram, [example for own in nearest.values() for example in own]


def _inner_edges(sample: np.ndarray, limits: Sequence[float]) -> list[float]:
    """Round steps from the first bound. Outliers go in the end bins, so that they do not squeeze the rest."""
    ends = [*np.quantile(sample, [0.005, 0.995], method="nearest").tolist(), *limits]
    low, high, anchor = min(ends), max(ends), next(iter(limits), 0)
    least = max(high - low, 1e-4 * max(abs(low), abs(high))) / BINS or 1
    step = next(
        s for m in (1, 2, 2.5, 5, 10) if (s := m * 10 ** math.floor(math.log10(least))) >= least * 0.999
    )
    first, last = math.floor((low - anchor) / step + 1e-4), math.ceil((high - anchor) / step - 1e-4)
    # Scores at the bound pass, so they need a bin on its far side.
    last = max(last, first + 1, 1) if limits else max(last, first + 1)
    digits = 6 - math.floor(math.log10(step))
    return [round(anchor + at * step, digits) + 0.0 for at in range(first, last + 1)]


def _nearest(name: str, scored: Scored, chosen: np.ndarray, limit: float) -> list[DroppedExample]:
    part, documents, scores = scored.part, scored.documents[chosen], scored.scores[chosen]
    best = np.argsort(np.abs(scores.astype(float) - limit), kind="stable")[:EXAMPLES_PER_REASON]
    return [
        DroppedExample(reason=name, place=(part.file, part.piece, row), value=_short(score), limit=limit)
        for row, score in zip(part.table["row"][documents[best]].tolist(), scores[best], strict=True)
    ]


def _distance(example: DroppedExample) -> float:
    return abs((example.value or 0) - (example.limit or 0))


def _short(score: float) -> float:
    """The shortest number that is the same score."""
    return float(str(np.float32(score)))

"""How much of each lane a shard takes.

A level is a total of the set's unit, such as tokens, in this shard and all before it. A lane's quota for this shard
is its share of the level, minus what earlier shards took from it.
"""

import math
from collections.abc import Sequence

import numpy as np

from shardmill.layouts.packed.queue import Queue, Stock

CLOSE = 1e-4  # of the level: a lane that is this near its quota is left as it is
NEARBY = 48  # items after a queue's head, among which a better last one is looked for
NONE_SHORT = -1


def highest_level(queues: Sequence[Queue], capacity: int, epochs: int) -> tuple[float, int]:
    """The level at which the quotas come to `capacity` tokens, or a lower one and the lane that runs out there."""

    def tokens_at(level: float) -> int:
        return sum(int(queue.stock.token_totals[_prefix(queue.stock, level, epochs)]) for queue in queues)

    start, step = math.fsum(queue.stock.used for queue in queues), 1.0
    while True:
        level, short = start + step, NONE_SHORT
        for queue in queues:
            count = queue.supply(queue.weight * level - queue.stock.used, epochs)
            if (end := (queue.stock.used + queue.stock.totals[count]) / queue.weight) < level:
                level, short = end, queue.number
        tokens = tokens_at(level)
        if tokens > capacity:
            break
        if short != NONE_SHORT:
            return float(level), short
        # Steps that only just pass the capacity read no more of a source than the shard needs.
        step *= min(8, 1.01 * capacity / max(tokens, 1))
    low = min(start, level)
    while level - low > 1e-5 * step:
        middle = (low + level) / 2
        if middle in (low, level):
            break
        low, level = (low, middle) if tokens_at(middle) > capacity else (middle, level)
    return float(low), NONE_SHORT


def _prefix(stock: Stock, level: float, epochs: int) -> int:
    quota, totals = stock.weight * level - stock.used, stock.totals
    count = min(stock.within(epochs), int(totals.searchsorted(quota)))
    return count - bool(count and quota - totals[count - 1] < totals[count] - quota)


def closest_to_quota(stock: Stock, level: float, epochs: int) -> np.ndarray:
    """Ascending positions: the queue's head, whose last few give way to one or two that fit better."""
    quota, count = stock.weight * level - stock.used, _prefix(stock, level, epochs)
    best, error = np.arange(count), abs(quota - stock.totals[count])
    for kept in range(count, max(count - 4, -1), -1):
        if error <= max(CLOSE * level, 0.5):
            break
        spares = stock.spares(kept, min(stock.within(epochs), kept + NEARBY))
        if len(spares):
            units = stock.units[spares]
            sums = units[:, None] + units
            np.fill_diagonal(sums, units)
            errors = np.abs(quota - stock.totals[kept] - sums)
            if errors.min() < error:
                pair = np.unique(divmod(int(errors.argmin()), len(spares)))
                best, error = np.r_[np.arange(kept), spares[pair]], errors.min()
    return best

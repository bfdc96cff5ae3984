"""How long a set's documents and tokens are. Lengths read about 56 MB at most."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardmill.base.documents import gather
from shardmill.layouts.shards import read_array
from shardmill.release.index import SetRecord
from shardmill.shard_formats.spans import CONTINUED, SPAN
from shardmill.tools.inspect import OpenRelease, refusing_damage, shards_of

SPANS_READ = 2_000_000
BINS_PER_DOUBLING = 3
TOKENS_WEIGHED = 1_000_000  # of each lane


@dataclass(frozen=True)
class Lengths:
    measured: int  # documents
    sampled: bool  # whether only the first documents of each shard were measured
    min: int
    median: int
    p95: int
    max: int
    histogram: list[tuple[int, int, int]]  # the shortest and longest length of a bin, and its documents


def lengths_of(folder: Path, record: SetRecord) -> dict[str, Lengths]:
    """In tokens as the shards hold them: a split document counts whole, and a cut one as what is left."""
    found: dict[str, list[np.ndarray]] = defaultdict(list)
    sampled: set[str] = set()
    quotas = _quotas([shard.spans for shard in record.shards])
    for shard, count in zip(record.shards, quotas, strict=True):
        with refusing_damage():
            spans = read_array(
                folder, shard.files["documents"], SPAN, shard.first_span, count, "token_counts"
            )
        sampled.update(shard.lanes if count < shard.spans else ())
        for number, lane in enumerate(shard.lanes):
            found[lane].append(spans[spans["lane"] == number])
    lengths = {lane: _joined(np.concatenate(found[lane])) for lane in record.lanes if lane in found}
    return {lane: _summary(values, lane in sampled) for lane, values in lengths.items() if len(values)}


def _quotas(sizes: list[int]) -> list[int]:
    """Shares SPANS_READ in proportion, but never starves a small shard, which may be a whole lane."""
    share = min(1, SPANS_READ / max(1, sum(sizes)))
    return [min(size, max(100, math.ceil(size * share))) for size in sizes]


def _joined(spans: np.ndarray) -> np.ndarray:
    whole, parts = spans[spans["flags"] == 0], spans[spans["flags"] != 0]
    records = np.column_stack([parts[key] for key in ("file", "piece", "row")])
    which = np.unique(records, axis=0, return_inverse=True)[1].ravel()
    # A document that is used in several epochs starts once in each.
    starts = np.bincount(which, parts["flags"] & CONTINUED == 0).astype(np.int64)
    totals = np.bincount(which, parts["length"]).astype(np.int64)
    lengths = np.concatenate([whole["length"], np.repeat(totals // np.maximum(starts, 1), starts)])
    return lengths[lengths > 0]


def _summary(lengths: np.ndarray, sampled: bool) -> Lengths:
    low, median, p95, high = np.quantile(lengths, [0, 0.5, 0.95, 1], method="inverted_cdf").tolist()
    steps = np.arange(BINS_PER_DOUBLING * int(high).bit_length() + 2)
    edges = np.unique(np.round(2 ** (steps / BINS_PER_DOUBLING)).astype(np.int64))
    counts = np.bincount(np.searchsorted(edges, lengths, "right") - 1).tolist()
    histogram = [(int(edges[at]), int(edges[at + 1]) - 1, count) for at, count in enumerate(counts) if count]
    return Lengths(len(lengths), sampled, int(low), int(median), int(p95), int(high), histogram)


def bytes_per_token(release: OpenRelease, record: SetRecord, lane: str) -> float | None:
    """UTF-8 bytes of text for each of the lane's first tokens. Control tokens, such as EOS, are not counted."""
    taken, count = [np.zeros(0, np.uint32)], 0
    blocks = ((shard, block) for shard in shards_of(record, lane) for block in release.blocks(record, shard))
    for shard, block in blocks:
        own = block.spans["lane"] == shard.lanes.index(lane)
        taken.append(gather(block.ids, block.starts[own], block.stops[own])[: TOKENS_WEIGHED - count])
        if (count := count + len(taken[-1])) == TOKENS_WEIGHED:
            break
    ids, tokenizer = np.concatenate(taken), release.tokenizer
    is_text = (ids < tokenizer.vocab_size) & ~np.isin(ids, [*tokenizer.controls.values()])
    tokens, counts = np.unique(ids[is_text], return_counts=True)
    sizes = [len(tokenizer.bytes_of(token)) for token in tokens.tolist()]
    return round(float(np.average(sizes, weights=counts)), 2) if sizes else None

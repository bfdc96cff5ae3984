"""The seeded sample of text that a tokenizer is trained on.

The lanes are read as a build reads them, but with a token for each byte. So every rule of a lane applies, and the
tokens that it keeps are its text.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO, NamedTuple

import numpy as np

from shardmill.base.digests import draw
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import PinnedFile
from shardmill.base.progress import Progress
from shardmill.base.shuffling import permutation
from shardmill.base.workers import Workers
from shardmill.lanes.held_out import make_matcher
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.lane import Lane
from shardmill.lanes.parts import LanePiece
from shardmill.lanes.piece import jobs_of
from shardmill.recipe.tokenizer import Training
from shardmill.tokenizing.training import SEPARATOR

# A lane's documents are drawn from this many times its share, and from at least this many bytes.
READ_FACTOR, LEAST_READ = 2, 32_000_000
BYTES_PER_TOKEN = 4  # to compare a lane's `max_tokens` with the size of another's files
NO_CAP = 1 << 62


class Sample(NamedTuple):
    lanes: dict[str, int]  # the bytes of text that each gave
    files: list[PinnedFile]  # those that were drawn from


def lane_weights(inputs: Inputs) -> dict[str, float]:
    """Each set counts the same. One with no `mix` weights its lanes by their size."""
    recipe = inputs.recipe
    weights = {lane: 0.0 for lane in recipe.tokenizer_lanes if inputs.present(lane)}
    for spec in recipe.sets.values():
        own = [
            (lane, weight or _size(lane, inputs) * recipe.lanes[lane].repeat)
            for name, weight in spec.weights.items()
            if (lane := recipe.target(name)) in weights
        ]
        for lane, weight in own:
            weights[lane] += weight / sum(each for _, each in own)
    return weights


def _size(lane: str, inputs: Inputs) -> int:
    spec = inputs.recipe.lanes[lane]
    size = sum(file.size for source in spec.source for file in inputs.files[source])
    return max(1, min(size, (spec.max_tokens or NO_CAP) * BYTES_PER_TOKEN))


def write_sample(inputs: Inputs, options: Training, workers: Workers, file: BinaryIO) -> Sample:
    """`inputs` has the `untrained` tokenizer."""
    weights, recipe = lane_weights(inputs), inputs.recipe
    # A lane with a cap is read in seeded order.
    capped = {name: lane.but(max_tokens=NO_CAP) for name, lane in recipe.lanes.items()}
    seeded = replace(inputs, recipe=recipe.but(lanes=capped, seed=options.seed))
    # A text that is only reported stays in the shards, but the tokenizer should not know it.
    matchers = [replace(m, drops=True) for name in recipe.held_out if (m := make_matcher(name, seeded))]
    sample, left = Sample({}, []), options.sample_bytes
    # Small lanes come first, and leave what they cannot fill to the others.
    for name in sorted(weights, key=lambda lane: (_size(lane, inputs) / weights[lane], lane)):
        share = int(left * weights[name] / sum(w for n, w in weights.items() if n not in sample.lanes))
        own = [matcher for matcher in matchers if matcher.name in recipe.held_out_of(name)]
        lane = Lane(name, jobs_of(name, seeded), own, seeded, workers, Progress(), None)
        sample.lanes[name], used = 0, set()
        for part, ids in _drawn(lane, share, options.seed):
            sample.lanes[name] += file.write(_text(ids, len(recipe.tokenizer.special_tokens)))
            file.write(SEPARATOR)
            used.add(part.file)
        sample.files.extend(extent.pin for extent in lane.extents if extent.pin.id in used)
        left -= sample.lanes[name]
        if not used:
            lane.close()  # which names a fault of its records or filters
    if left == options.sample_bytes:
        raise ShardmillError("There is no text to train the tokenizer on: the lanes keep no document.")
    return sample


def _drawn(lane: Lane, size: int, seed: int) -> Iterator[tuple[LanePiece, np.ndarray]]:
    """Documents of `size` bytes in all, if the lane has them. The last one that is drawn is cut to fit."""
    lane.wanted = wanted = max(READ_FACTOR * size, LEAST_READ)
    parts, lengths = [], [np.zeros(0, np.int64)]
    for part in lane:
        parts.append(part)
        lengths.append(part.kept()[1]["length"].astype(np.int64))
        if (wanted := wanted - int(lengths[-1].sum())) <= 0:
            break
    taken = np.concatenate(lengths)
    order = permutation(draw(seed, "tokenizer"), len(taken))
    taken[order] = np.diff(np.minimum(np.cumsum(taken[order]), size), prepend=0)
    for part, own in zip(parts, np.split(taken, np.cumsum(list(map(len, lengths))))[1:], strict=False):
        if own.any():
            documents = part.store.documents(part.key)
            starts = documents.bounds[part.kept()[0]]
            for start, length in zip(starts[own > 0].tolist(), own[own > 0].tolist(), strict=True):
                yield part, documents.ids[start : start + length]


def _text(ids: np.ndarray, specials: int) -> bytes:
    """A special token ends a text."""
    return np.where(ids < specials, SEPARATOR[0], ids - specials).astype(np.uint8).tobytes().strip(SEPARATOR)

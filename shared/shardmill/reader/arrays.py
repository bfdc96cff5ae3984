"""Turns windows into a batch's arrays."""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardmill.reader.contents import SetContents

Batch = dict[str, Any]


def arrange(
    contents: SetContents, windows: np.ndarray, width: int, shift: bool, hidden: Mapping[int, np.ndarray]
) -> Batch:
    """A window is its first block, start and stop. `hidden` marks, in some rows, tokens that are not trained."""
    count, staged = len(windows), np.promote_types(contents.dtype, np.min_scalar_type(contents.pad_id))
    ids: np.ndarray = np.empty(count * width, staged)
    mask: np.ndarray = np.ones(count * width, bool)
    documents: list[
        int
    ] = []  # their starts, and for each run of them, its length and its offset in the batch
    runs, offsets = [], []
    block_at, by_spans = contents.block, contents.unmasked_padding and contents.token_files[0].spans
    for row, (first, start, stop) in enumerate(windows.tolist()):
        shifted, at, filled = row * width - start, start, stop
        while at < stop:
            first, end, _, own_ids, own_mask, spans, starts, offset = block_at(first)
            upto = stop if stop < end else end
            ids[shifted + at : shifted + upto] = own_ids[at - first : upto - first]
            if own_mask is not None:
                mask[shifted + at : shifted + upto] = own_mask[at - first : upto - first]
            least = bisect_left(starts, at - offset)
            most = bisect_left(starts, upto - offset, least)
            if most > least:
                documents.extend(starts[least:most])
                runs.append(most - least)
                offsets.append(shifted + offset)
            if by_spans and most and upto == stop and ids[shifted + stop - 1] == contents.pad_id:
                filled = min(stop, max(start, offset + starts[most - 1] + int(spans["length"][most - 1])))
            at, first = upto, end
        if filled - start < width:
            ids[shifted + stop : (row + 1) * width] = contents.pad_id
            mask[shifted + filled : (row + 1) * width] = False
    restarts = np.array(documents, np.int64) + np.repeat(np.array(offsets, np.int64), runs)
    ids, mask = ids.reshape(count, width), mask.reshape(count, width)
    mask = contents.trained(ids, mask)
    if contents.eos_id is not None:
        files = [contents.token_files[bisect_right(contents.firsts, at) - 1] for at in windows[:, 1].tolist()]
        unmarked = np.array([not each.starts for each in files])
        restarts = np.append(restarts, np.flatnonzero((ids == contents.eos_id) & unmarked[:, None]) + 1)
    for row, unwanted in hidden.items():
        mask[row] &= ~unwanted
        if contents.separate_documents:
            restarts = _close_up(ids, mask, restarts, row, unwanted, contents.pad_id)
    return {
        "input_ids": ids[:, : width - shift].astype(np.int64),
        "target_ids": ids[:, int(shift) :].astype(np.int64),
        "loss_mask": mask[:, int(shift) :].copy(),
        "position_ids": _positions(restarts, count, width, width - shift),
    }


def _close_up(
    ids: np.ndarray, mask: np.ndarray, restarts: np.ndarray, row: int, unwanted: np.ndarray, pad: int
) -> np.ndarray:
    """Takes a row's unwanted tokens out, and pads it. Returns the restarts as they then are."""
    width, kept = ids.shape[1], np.flatnonzero(~unwanted)
    own = restarts // width == row
    opens = np.isin(kept, restarts[own] % width) | (np.diff(kept, prepend=-2) > 1)
    ids[row, : len(kept)], mask[row, : len(kept)] = ids[row, kept], mask[row, kept] & ~opens
    ids[row, len(kept) :], mask[row, len(kept) :] = pad, False
    return np.append(restarts[~own], row * width + np.flatnonzero(opens))


def _positions(restarts: np.ndarray, count: int, width: int, columns: int) -> np.ndarray:
    """`restarts` count in rows of `width`, of which the first `columns` are inputs."""
    slots, (rows, places) = _range(count * columns), np.divmod(restarts, width)
    inside = (rows * columns + places)[(places < columns) & (rows >= 0) & (rows < count)]
    edges = np.sort(np.concatenate([slots[::columns], inside, [slots.size]]))
    positions = np.repeat(-edges[:-1], edges[1:] - edges[:-1])
    positions += slots
    return positions.reshape(count, columns)


@functools.lru_cache(2)
def _range(size: int) -> np.ndarray:
    return np.arange(size)


def sequence_lengths(positions: np.ndarray) -> Batch:
    """What variable-length attention takes, for the rows end to end."""
    bounds = np.append(np.flatnonzero(positions.ravel() == 0), positions.size).astype(np.int32)
    return {"cu_seqlens": bounds, "max_seqlen": int(np.diff(bounds).max())}

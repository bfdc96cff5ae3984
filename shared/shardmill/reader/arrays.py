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
    count = len(windows)
    ids, mask, restarts = _gather(contents, windows, width)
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
        "input_ids": np.ascontiguousarray(ids[:, : width - shift]),
        "target_ids": ids[:, int(shift) :].copy(),
        "loss_mask": mask[:, int(shift) :].copy(),
        "position_ids": _positions(restarts, count, width, width - shift),
    }


def _gather(
    contents: SetContents, windows: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ids and mask, and where documents start in the rows end to end. Its loop is most of a batch's time."""
    pieces, mask, loaded, pad = [], np.ones(len(windows) * width, bool), contents.loaded, contents.pad_id
    restarts: list[int] = []
    by_spans, end_of_row = contents.unmasked_padding and contents.token_files[0].spans, 0
    for first, at, stop in windows.tolist():
        shifted, end_of_row, filled = end_of_row - at, end_of_row + width, stop
        while at < stop:
            first, end, _, own_ids, own_mask, spans, starts, offset = loaded.get(first) or contents.block(
                first
            )
            upto = stop if stop < end else end
            pieces.append(piece := own_ids[at - first : upto - first])
            if own_mask is not None:
                mask[shifted + at : shifted + upto] = own_mask[at - first : upto - first]
            begun, documents = bisect_left(starts, at - offset), len(starts)
            while begun < documents and (start := starts[begun] + offset) < upto:
                restarts.append(start + shifted)
                begun += 1
            if by_spans and begun and upto == stop and piece.item(-1) == pad:
                filled = min(stop, offset + starts[begun - 1] + int(spans["length"][begun - 1]))
            at, first = upto, end
        if filled + shifted < end_of_row:
            pieces.append(np.full(end_of_row - stop - shifted, pad))
            mask[max(filled + shifted, end_of_row - width) : end_of_row] = False
    ids = np.concatenate(pieces, dtype=np.int64).reshape(-1, width)
    return ids, mask.reshape(-1, width), np.array(restarts, np.int64)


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
    # Once a large array was freed, glibc keeps the memory of smaller ones, and need not fault it in for each batch.
    np.empty(1 << 24, np.uint8)
    return np.arange(size)


def sequence_lengths(positions: np.ndarray) -> Batch:
    """What variable-length attention takes, for the rows end to end."""
    bounds = np.append(np.flatnonzero(positions.ravel() == 0), positions.size).astype(np.int32)
    return {"cu_seqlens": bounds, "max_seqlen": int(np.diff(bounds).max())}

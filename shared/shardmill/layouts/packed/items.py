"""What `packed` places. An item is a document, or a stretch of a long text, and is no longer than a row."""

from collections.abc import Sequence

import numpy as np

from shardmill.base.documents import bounds_of
from shardmill.base.shuffling import scramble
from shardmill.lanes.parts import LanePiece
from shardmill.recipe.sets import ShareUnit
from shardmill.shard_formats.spans import CONTINUED, UNFINISHED

# `part` numbers the item's part within its lane, and `whole` is the length of its document.
# A `chained` item is one of several from one text, and shards must take those in order.
ITEM = np.dtype(
    [
        *((name, "<u4") for name in ("part", "document", "offset", "length", "trained", "whole")),
        *((name, "<u4") for name in ("reasoning", "epoch")),
        ("lane", "<u2"),
        ("flags", "<u2"),
        ("chained", "?"),
        ("repeat", "?"),
    ]
)
NO_ITEMS = np.zeros(0, ITEM)


def joined(groups: Sequence[np.ndarray]) -> np.ndarray:
    """numpy copies records field by field, which is ten times as slow as copying their bytes."""
    return np.concatenate([np.zeros(0, np.uint8), *(group.view(np.uint8) for group in groups)]).view(ITEM)


def documents_of(part: LanePiece, indexes: np.ndarray, number: int) -> np.ndarray:
    """One item for each document at `indexes`. `number` is the part's within its lane. Long texts are still whole."""
    table, items = part.table[indexes], np.zeros(len(indexes), ITEM)
    items["part"], items["document"] = number, indexes
    items["whole"], items["reasoning"] = table["length"], table["reasoning"]
    is_cut = part.fit and table["length"].max(initial=0) > part.fit.width
    sizes = part.written()[indexes] if is_cut else table
    items["length"], items["trained"] = sizes["length"], sizes["trained"]
    return items


def units_of(items: np.ndarray, unit: ShareUnit) -> np.ndarray:
    """What each item adds to its lane's share."""
    if unit == "documents":
        return np.where(items["chained"], items["length"] / items["whole"], 1.0)
    return items["length" if unit == "tokens" else "trained"].astype(np.float64)


def document_numbers(items: np.ndarray) -> np.ndarray:
    """Ascending numbers, equal for neighbours that are of one document."""
    return np.cumsum(
        (items["flags"] & CONTINUED == 0) | (np.diff(items["lane"], prepend=items["lane"][:1]) != 0)
    )


def split_texts(texts: np.ndarray, width: int) -> np.ndarray:
    """Cuts each text that is longer than a row into items."""
    if texts["whole"].max(initial=0) <= width:
        texts["trained"] = texts["length"] - 1
        return texts
    counts = -(-texts["whole"].astype(np.int64) // width)
    owners, bounds = np.arange(len(texts)).repeat(counts), bounds_of(counts)
    items, offsets = texts.take(owners), (np.arange(len(owners)) - bounds[owners]) * width
    whole = items["whole"].astype(np.int64)
    offsets -= whole - offsets == 1  # a last token is never left alone
    stops = np.append(offsets[1:], 0)
    stops[bounds[1:] - 1] = texts["whole"]
    items["offset"], items["length"], items["trained"] = offsets, stops - offsets, stops - offsets - 1
    items["flags"] = CONTINUED * (offsets > 0) + UNFINISHED * (stops < whole)
    items["chained"] = items["flags"] != 0
    return items


def shuffled(items: np.ndarray, seed: int) -> np.ndarray:
    """The items of one text stay together and in order."""
    # The keys of different documents differ, so only a text's items need the slower, stable sort.
    order = np.argsort(
        scramble(seed, document_numbers(items)), kind="stable" if items["chained"].any() else None
    )
    return items.take(order)

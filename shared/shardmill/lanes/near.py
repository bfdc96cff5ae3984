"""Goes once selection.py calls `Duplicates.in_set`."""

from collections.abc import Callable, Sequence

from shardmill.lanes.duplicates import _NearCopies, set_threshold
from shardmill.lanes.parts import LanePiece
from shardmill.lanes.validation import ValidationDocument
from shardmill.recipe.filters import near_threshold
from shardmill.recipe.model import Recipe


def near_filter(
    recipe: Recipe, name: str, validation: Sequence[ValidationDocument]
) -> Callable[[LanePiece], None] | None:
    threshold, across = set_threshold(recipe, name), near_threshold(recipe.sets[name].dedup) is not None
    if threshold is None or not (across or validation):
        return None
    near: _NearCopies | None = None

    def apply(part: LanePiece) -> None:
        nonlocal near
        near = near or _NearCopies(threshold, part.store, across, [pick[:2] for pick in validation])
        if not part.continuous:
            near.apply(part)

    return apply

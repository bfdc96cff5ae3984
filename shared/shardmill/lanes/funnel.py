"""What a release says about the documents that a lane dropped. It holds places and hashes, and never text."""

from typing import Annotated, Self

from pydantic import Field, FiniteFloat, NonNegativeInt, model_validator

from shardmill.base.models import Model

EXAMPLES_PER_REASON = 3
_Number = Annotated[int, Field(ge=0, lt=1 << 32)]
Place = tuple[_Number, _Number, _Number]  # the lock's file id, the piece, and the row


class DroppedExample(Model):
    reason: str
    place: Place
    value: float | None = None  # what the rule measured, or the similarity to the twin
    limit: float | None = None
    label: str | None = None
    twin: Place | None = None


class Histogram(Model):
    """Of the scores of the texts that reached a filter."""

    name: str  # the `reason` of the examples that lie nearest to its bounds, on either side
    title: str  # the function or model
    min: FiniteFloat | None
    max: FiniteFloat | None
    edges: tuple[FiniteFloat, ...]  # the first and last bins may be wider than the others
    passed: tuple[NonNegativeInt, ...]
    dropped: tuple[NonNegativeInt, ...]

    @model_validator(mode="after")
    def _has_edges(self) -> Self:
        if not 0 < len(self.passed) == len(self.dropped) == len(self.edges) - 1:
            raise ValueError("its counts do not fit its edges")
        return self


class Funnel(Model):
    filters: dict[str, str] = {}  # each reason that a filter gave, and that filter, in the order of the rules
    examples: tuple[DroppedExample, ...] = ()
    histograms: tuple[Histogram, ...] = Field((), exclude_if=lambda value: not value)
    # What `shardmill remove` listed, for the `exclusions` check: tokens as "count:hash", and records.
    removals: str = ""  # the digest of the list, if it has entries
    removed_tokens: tuple[Annotated[str, Field(pattern=r"^\d{1,10}:[0-9a-f]{16}$")], ...] = ()
    removed_places: tuple[Place, ...] = ()

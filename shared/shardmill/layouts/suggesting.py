"""What layouts share in suggesting a set's keys to `init`."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from shardmill.recipe.lane import Kind

Keys = dict[str, tuple[object, str]]  # each key's value and comment
VALIDATION_SHARE = 0.01


class Surveyed(Protocol):
    """A source, as far as its first pieces show."""

    lengths: np.ndarray  # of the documents that were read
    scale: float  # the source's size over what was read
    widest_exchange: int  # the most tokens that one reply needs, with its prompt
    has_validation: bool  # whether its lane has a validation source

    @property
    def vocab_size(self) -> int: ...

    @property
    def kind(self) -> Kind: ...

    @property
    def documents(self) -> int: ...

    @property
    def tokens(self) -> int: ...


def narrow_ids(surveys: Mapping[str, Surveyed]) -> Keys:
    fits = all(survey.vocab_size <= 1 << 16 for survey in surveys.values())
    return {"dtype": ("uint16", "the vocabulary fits two bytes")} if fits else {}


def power_below(size: float) -> int:
    return 1 << int(size).bit_length() >> 1

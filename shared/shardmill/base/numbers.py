"""Checks numbers that come from a JSON file or a caller, for code that may not import pydantic."""

import math
import operator

from shardmill.base.errors import ShardmillError

# What a value of the wrong kind in a JSON file leads to.
MISSHAPEN = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def natural(value: object) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise ValueError("not a count")
    return value


def weight_of(value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError("not a weight")
    return float(value)


def whole_number(name: str, value: int, least: int, most: int = 1 << 40) -> int:
    if not hasattr(value, "__index__") or not least <= value <= most:
        raise ShardmillError(f"`{name}` must be a whole number from {least:,} to {most:,}, not {value!r}.")
    return operator.index(value)

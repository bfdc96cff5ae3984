"""Whether a value meets a condition of a lane's `where`."""

import contextlib
from typing import Any

from shardmill.base.errors import Rejected
from shardmill.recipe.lane import Condition, Scalar


def meets(column: str, value: Any, condition: Condition) -> bool:
    if _is_among(value, condition.none_of):
        return False
    if condition.one_of is not None and not _is_among(value, condition.one_of):
        return False
    if condition.min is None and condition.max is None:
        return True
    if _is_among(value, (None,)):
        return False
    if (number := _number(value)) is None:
        # Such as "3,5": to drop it as unwanted would hide that the filter could not be applied.
        raise Rejected("not_a_number", f"`{column}` holds {str(value)[:40]!r}, and `where` compares numbers")
    return (condition.min is None or number >= condition.min) and (
        condition.max is None or number <= condition.max
    )


def _is_among(value: Any, choices: tuple[Scalar, ...]) -> bool:
    if value in choices:
        return True
    if isinstance(value, list):
        return any(_is_among(item, choices) for item in value)
    if isinstance(value, str):
        return any(_spells(value, choice) for choice in choices)
    return value is not None and any(isinstance(choice, str) and _spells(choice, value) for choice in choices)


def _spells(cell: str, choice: Scalar) -> bool:
    """A table holds only strings, so `3`, `true` and `null` in a recipe match their spellings."""
    text = cell.strip()
    if choice is None:
        return not text
    if isinstance(choice, bool):
        return text.lower() in (("true", "1") if choice else ("false", "0"))
    return text == choice if isinstance(choice, str) else _number(text) == choice


def _number(value: Any) -> float | None:
    for kind in (int, float) if isinstance(value, str) else (float,):  # a float would round a long id
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return kind(value)
    return None


def covers_absence(condition: Condition) -> bool:
    """Whether it says what becomes of a record without the column, or keeps every record."""
    names_null = None in (*condition.none_of, *(condition.one_of or ()))
    return names_null or condition.missing is not None or condition == Condition()

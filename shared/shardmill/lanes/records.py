"""A record's columns, and whether a lane takes the record: its split, `where` and `transform`."""

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any

from shardmill.base.errors import Rejected
from shardmill.lanes.job import Job
from shardmill.lanes.judgements import split_of_record
from shardmill.recipe.functions import FAULTS
from shardmill.recipe.lane import Condition, Scalar
from shardmill.sources.splits import split_named
from shardmill.tokenizing.chat.shapes.nodes import folded

# A record that is still in: its row, its text or conversation, its origin (0 for text), its reasoning.
Entry = tuple[int, Any, int, int]


ABSENT = object()


def selector(job: Job, flagged: Counter[str]) -> Callable[[Any], Any]:
    """Returns a function that applies the lane's filters and transform, and raises `Rejected`.

    A record that lacks a column of `where` is counted in `flagged`, unless the condition provides for that.
    """
    conditions, transform = sorted(job.options.where.items()), job.transform and job.transform.load()
    counted = [column for column, condition in conditions if not covers_absence(condition)]
    filtered, wanted = set(map(folded, job.options.where)), split_named(job.split or "") or "train"

    def select(record: Any) -> Any:
        for column in counted:
            if value_at(record, column, ABSENT) is ABSENT:
                flagged[f"without_{column}"] += 1
        if isinstance(record, Rejected):
            raise record
        if (
            type(record) is dict
            and job.split != "all"
            and (split_of_record(record, filtered) or wanted) != wanted
        ):
            raise Rejected("other_split", broken=False)
        for column, condition in conditions:
            if condition.missing and value_at(record, column, ABSENT) is ABSENT:
                is_met = condition.missing == "keep"
            else:
                is_met = _meets(column, value_at(record, column), condition)
            if not is_met:
                raise Rejected(f"where_{column}", broken=False)
        if job.transform and transform:
            try:
                record = transform(record)
            except FAULTS as error:
                raise job.transform.failure(error) from None
            if record is None:
                raise Rejected("transform", broken=False)
        return record

    return select


def value_at(record: Any, column: str, default: Any = None) -> Any:
    """A column's value. `meta.lang` reaches into a nested record."""
    if not isinstance(record, dict):
        return default
    if column in record:
        return record[column]
    wanted = folded(column)
    for name, value in record.items():
        if folded(name) == wanted:
            return value
    outer, dot, inner = column.partition(".")
    if not dot or (nested := value_at(record, outer, ABSENT)) is ABSENT:
        return default
    return None if nested is None else value_at(nested, inner, default)


def text_of(record: Any, field: str | None) -> str:
    text = record if isinstance(record, str) else value_at(record, field or "text", ABSENT)
    if isinstance(text, str):
        return text
    if text is None:
        raise Rejected("empty", broken=False)
    if text is ABSENT:
        raise Rejected("missing_field", f"no `{field or 'text'}`")
    raise Rejected("not_text", f"`{field or 'text'}` holds {type(text).__name__}")


def _meets(column: str, value: Any, condition: Condition) -> bool:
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

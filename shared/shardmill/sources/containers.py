"""A JSON file whose one object is a whole table: as pandas saves it, keyed by id, or a list under a usual name."""

from itertools import chain
from typing import Any

from shardmill.base.patterns import lazy_pattern
from shardmill.sources.splits import split_named

# No name that one document may give to its parts, such as `paragraphs`.
_LIST = lazy_pattern(
    r"(\w+_)?(data|dataset|train|row|record|example|instance|item|entrie|result|sample|faq|qa|qna|pair|question"
    r"|article|post|document|review|storie|poem|quote|recipe|conversation|chat|dialog|dialogue|session|thread|ticket)s?(_list)?"
)
_TALK = lazy_pattern("conversation|chat|dialog|session|thread|ticket")
_OF_A_RECORD = {"text", "content", "body", "context", "messages", "prompt", "question", "instruction"}
_OF_A_TURN = {"role", "from", "speaker"}


def records_in(table: Any) -> list[Any] | None:
    """None if the object may be one record."""
    if not isinstance(table, dict) or not table:
        return None
    names, values = list(table), list(table.values())
    if table.keys() - {"index"} == {"columns", "data"} and _all(list, values) and _all(list, table["data"]):
        return _rows(table["columns"], table["data"])
    if (
        "train" in names
        and all(map(split_named, names))
        and _all(list, values)
        and _all(dict, list(chain(*values)))
    ):
        return [{"split": name} | record for name in names for record in table[name]]
    lists = [name for name in names if isinstance(table[name], list)]
    if len(lists) == 1 and _LIST.fullmatch(lists[0].lower()) and _all(dict, listed := table[lists[0]]):
        is_table = _OF_A_RECORD.isdisjoint(names) and _OF_A_TURN.isdisjoint(listed[0])
        if _TALK.search(lists[0].lower()):  # or else it is one conversation's turns
            is_table &= any(
                isinstance(listed[0].get(key), list) for key in ("messages", "turns", "conversation")
            )
        return _questions_in(listed) or listed if is_table else None
    if _all(list, values) and len(values[0]) > 1 and all(_all(str | int | float | None, v) for v in values):
        return _rows(names, list(zip(*values, strict=True))) if len(set(map(len, values))) == 1 else None
    if not _all(dict, values):
        return None
    index = values[0].keys()
    if len(index) > 1 and all(map(str.isdigit, index)) and all(column.keys() == index for column in values):
        return _rows(names, [[column[row] for column in values] for row in index])
    return values if len(values) > 1 and all(any(map(str.isdigit, name)) for name in names) else None


def _questions_in(articles: list[Any]) -> list[Any] | None:
    """SQuAD's own files nest them in paragraphs."""
    try:
        return [
            {key: value for key, value in (article | paragraph).items() if key not in ("paragraphs", "qas")}
            | asked
            for article in articles
            for paragraph in article["paragraphs"]
            for asked in paragraph["qas"]
        ]
    except (KeyError, TypeError):
        return None


def _all(kind: Any, values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, kind) for value in values)


def _rows(names: list[Any], rows: list[Any]) -> list[Any] | None:
    if any(len(row) != len(names) for row in rows):
        return None
    return [dict(zip(map(str, names), row, strict=True)) for row in rows]

"""Data in memory, as the records that the same data would be in a JSON Lines file."""

import datetime
import decimal
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from shardmill.base.errors import ShardmillError

ROWS_AT_ONCE = 1024


def is_data(value: object) -> bool:
    tabular = hasattr(value, "__arrow_c_stream__") or isinstance(value, Iterable)
    return tabular and not isinstance(value, str | bytes | Mapping | set | frozenset)


def records_of(data: Any) -> Iterator[Any]:
    """A string stands for a record with that `text`."""
    for row in _rows(data):
        yield {"text": row} if isinstance(row, str) else _plain(row)


def _rows(data: Any) -> Iterator[Any]:
    # An object of a library's type means that the library is imported.
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame):  # Arrow would refuse a column of mixed types
        if not data.columns.is_unique:
            raise ShardmillError(f"the column `{data.columns[data.columns.duplicated()][0]}` is there twice.")
        for row in data.itertuples(index=False, name=None):
            yield dict(zip(data.columns.tolist(), row, strict=True))
    elif hasattr(data, "with_format"):  # `datasets`: a transform is the user's, and a format the trainer's
        yield from data if getattr(data, "format", {}).get("type") == "custom" else data.with_format(None)
    elif hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema"):
        import pyarrow

        for batch in pyarrow.RecordBatchReader.from_stream(data):
            for start in range(0, len(batch), ROWS_AT_ONCE):
                yield from batch.slice(start, ROWS_AT_ONCE).to_pylist()
    elif hasattr(data, "to_pylist"):
        yield from data.to_pylist()
    else:
        yield from data


def _plain(value: Any) -> Any:
    """What is left with no JSON form is refused later, with its record's number."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, bytes):
        try:
            return value.decode()
        except (
            UnicodeDecodeError
        ):  # an image, say. If it was to be the text, the record counts as lacking one
            return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, np.timedelta64):
        return None if np.isnat(value) else float(value / np.timedelta64(1, "s"))
    if isinstance(value, decimal.Decimal | uuid.UUID | os.PathLike | np.datetime64):
        return str(value)
    return _plain(value.tolist()) if isinstance(value, np.ndarray | np.generic) else value

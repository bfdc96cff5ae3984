"""The `url` filter judges a piece's records before anything else does, so a refused page is never extracted."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from shardmill.base.errors import Rejected, ShardmillError
from shardmill.lanes.records import ABSENT, value_at
from shardmill.sources.domains import UrlFilter
from shardmill.sources.formats.base import Piece

COLUMNS = ("url", "metadata.url", "meta.url", "metadata.WARC-Target-URI")


def with_urls_judged(piece: Piece, filters: Sequence[UrlFilter]) -> Piece:
    """The piece with a `Rejected` in place of each record that a filter refuses."""
    if not filters:
        return piece

    def refusal(url: str | None) -> Rejected | None:
        return next(filter(None, (each.refusal(url) for each in filters)), None)

    if (unless := piece.records_unless) and all(each.column in (None, "url") for each in filters):
        return replace(piece, records=lambda: unless(refusal))

    def records() -> Iterator[tuple[int, Any]]:
        found = piece.records()
        for each in filters:
            found = _judged(found, each)
        return found

    return replace(piece, records=records)


def _judged(records: Iterator[tuple[int, Any]], by: UrlFilter) -> Iterator[tuple[int, Any]]:
    columns, lacking, seen = [by.column] if by.column else COLUMNS, False, False
    for row, record in records:
        if not isinstance(record, Rejected):
            urls = (value_at(record, column, ABSENT) for column in columns)
            url = next((url for url in urls if url is not ABSENT), ABSENT)
            lacking, seen = lacking or url is ABSENT, seen or url is not ABSENT
            record = by.refusal(url) or record
        yield row, record
    if lacking and not seen:
        raise ShardmillError(
            f"The `url` filter got records with no `{columns[0]}`, so it cannot judge them. Name their column, as in "
            "`{url: {block: FILE, column: link}}`, or give their files a lane without the filter."
        )

"""Keeps a few of each piece's records, so that `source_fidelity` need not read or download a source again."""

import json
from typing import Any

import numpy as np
import orjson

from shardmill.base.digests import digest
from shardmill.base.patterns import lazy_pattern
from shardmill.base.shuffling import scramble
from shardmill.base.store import Store
from shardmill.sources.formats.base import Piece
from shardmill.sources.passages import Passage

RECORDS = 48  # of one piece
BUDGET = 96 << 10  # bytes of one piece, after which no further record is kept
LARGEST = 4 << 20
_WORD, _ADDRESS_LIKE = lazy_pattern(r"[0-9A-Za-zÀ-ӿ_.%+:'@\\-]+"), lazy_pattern(r"@|%40|[0-9]\.[0-9]|:.*:")


def digest_without_addresses(text: str) -> str:
    """Redaction must leave it as it was. It shares no pattern with the redaction that it proves."""
    return digest(_WORD.sub(lambda word: "" if _ADDRESS_LIKE.search(word[0]) else word[0], text))


def _as_json(record: Any) -> str:
    try:
        return orjson.dumps(record, option=orjson.OPT_SERIALIZE_NUMPY).decode()
    except TypeError:  # a very long integer, or whatever a user's function returned
        return json.dumps(record, default=lambda _: None, skipkeys=True)


class RecordSample:
    """Records are kept as `transform` and `redact` left them. The rows are drawn from the piece's digest."""

    def __init__(self, piece: Piece) -> None:
        rows = set(range(1, RECORDS + 1))
        if piece.rows > RECORDS:
            draws = scramble(int(piece.digest[:16], 16), np.arange(RECORDS)) % np.uint64(piece.rows)
            rows = {1, *(row + 1 for row in draws.tolist())}
        self._drawn = sorted(rows, reverse=True)
        self._kept: dict[int, dict[str, Any]] = {}
        self._size = 0

    def offer(self, row: int, record: Any, unredacted: Any) -> None:
        """Keeps the first record at or after each drawn row, since a record may span many lines."""
        if not self._drawn or row < self._drawn[-1]:
            return
        self._drawn = [drawn for drawn in self._drawn if drawn > row]
        if self._size < BUDGET:
            text = _as_json(record)
            if len(text) <= LARGEST:
                self._kept[row], self._size = {"record": text}, self._size + len(text)
                if unredacted is not record and (original := _as_json(unredacted)) != text:
                    self._kept[row]["rest"] = digest_without_addresses(original)

    def rewrite(self, row: int, text: str) -> None:
        """Notes the text that a `clean` function or a filter put in place of the record's own."""
        if row in self._kept:
            self._kept[row]["text"] = json.dumps(text)

    def mark(self, row: int, passage: Passage) -> None:
        """Notes where a passage stands in its continuous text."""
        if row in self._kept:
            self._kept[row]["passage"] = passage.lead, passage.last

    def save(self, key: str, store: Store) -> None:
        store.put_memo(key, list(self._kept.items()), "samples")

"""The index and the card of a release of format 1 or 2."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson

from shardmill.base.digests import digest
from shardmill.migrate import Json, upgraded


def upgrade(index: Any) -> Any:
    return upgraded(index, {1: _from_format_1, 2: _from_format_2})


def _from_format_1(index: Json) -> Json:
    """There was no `source_fidelity` check, so none of a lane's documents was compared with its record."""

    def lanes(record: Json) -> Json:
        def compared(lane: str) -> Json:
            shards = [shard["fingerprint"] for shard in record["shards"] if lane in shard["lanes"]]
            return {"documents": 0, "shards": digest(shards)}

        return {name: lane | {"compared": compared(name)} for name, lane in record["lanes"].items()}

    return index | {"sets": {name: each | {"lanes": lanes(each)} for name, each in index["sets"].items()}}


def _from_format_2(index: Json) -> Json:
    """A note said whether it was a warning, and could quote records' keys."""
    notes = [{key: note[key] for key in ("subject", "kind", "text")} for note in index.get("doubts", ())]
    return index | {"doubts": notes, "private_notes": bool(notes)}


def published_removals(digests: Iterable[str]) -> list[str]:
    """Format 2 published the digest of its list of removals, and no ids. Its lines are numbered, so one is known."""
    return ["old-1"] if any(digests) else []


def has_unhashed_card(index_file: Path) -> bool:
    """Format 1 put no hash in its card, so an edit to it cannot be told."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return bool(orjson.loads(index_file.read_bytes())["format"] == 1)
    return False

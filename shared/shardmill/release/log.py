"""An entry of a log: when a release came, why, and how much changed. It is kept outside the release's bytes."""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, Self

from shardmill.base.models import Model
from shardmill.release.index import INDEX_FILE, Index
from shardmill.release.manifest import read_manifest, release_digest

Action = Literal["build", "rollback", "publish", "found"]  # found: something else put it in its folder


class Size(Model):
    documents: int = 0
    tokens: int = 0


class Entry(Model):
    digest: str
    time: str  # ISO 8601, in UTC
    action: Action
    why: tuple[str, ...] = ()
    documents: int
    tokens: int
    lanes: dict[str, Size] = {}  # by "set/lane"
    change: Size = Size.model_construct()  # against the entry before
    new_files: int = 0  # that no kept release had
    new_bytes: int = 0
    kept: bool = True  # whether it is still whole

    @classmethod
    def of(
        cls,
        folder: Path,
        action: Action,
        why: Iterable[str] = (),
        before: "Entry | Size | None" = None,
        known: Collection[str] = (),
    ) -> Self:
        """`known` are the hashes of the files that were there before."""
        lanes = {
            f"{name}/{lane}": Size(documents=counts.documents, tokens=counts.tokens)
            for name, record in Index.read(folder / INDEX_FILE).sets.items()
            for lane, counts in record.totals().items()
            if not record.lanes[lane].absent
        }
        documents = sum(size.documents for size in lanes.values())
        tokens = sum(size.tokens for size in lanes.values())
        new = {sha256: name for name, sha256 in read_manifest(folder).items() if sha256 not in known}
        earlier = before or Size()
        return cls(
            digest=release_digest(folder),
            time=time_text(datetime.now(UTC).timestamp()),
            action=action,
            why=tuple(why),
            documents=documents,
            tokens=tokens,
            lanes=lanes,
            change=Size(documents=documents - earlier.documents, tokens=tokens - earlier.tokens),
            new_files=len(new),
            new_bytes=sum((folder / name).stat().st_size for name in new.values()),
        )


def time_text(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

"""The records that formats 1 and 2 kept of a release in the store. Its pieces need no migration."""

from pathlib import Path
from typing import Any

from shardmill.base.digests import digest
from shardmill.migrate import upgraded
from shardmill.recipe.publish import is_url


def upgrade_build_record(record: Any) -> Any:
    return upgraded(record, {1: lambda old: {key: value for key, value in old.items() if key != "changes"}})


def receipt_in_store(work: Path, destination: str) -> tuple[Path, str]:
    """The file, and the `repo` that it has if it is this destination's. All URLs shared one file."""
    if is_url(destination):
        return work / "published-url.json", digest(destination)
    return work / "published.json", destination

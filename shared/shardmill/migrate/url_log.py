"""What format 2's release published to a URL. It had no log, and called its pointer and its listing format 1."""

from typing import Any

from shardmill.migrate import Json, upgraded


def upgrade_entry(entry: Any) -> Any:
    return upgraded(entry, {1: _from_pointer, 2: dict})


def upgrade_listing(listing: Any) -> Any:
    return upgraded(listing, {1: _with_objects, 2: dict})


def _from_pointer(pointer: Json) -> Json:
    return {"number": 0, "releases": [{key: pointer[key] for key in ("release", "name", "listing")}]}


def _with_objects(listing: Json) -> Json:
    """An object was named by its hash alone."""
    return {"files": {path: file | {"object": file["sha256"]} for path, file in listing["files"].items()}}

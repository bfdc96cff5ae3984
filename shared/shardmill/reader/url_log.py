"""The releases at a URL. Object stores have no commits, so a publish commits by creating the next log entry.

shardmill-log/00000007.json        an entry: the releases that are kept, newest first. It is never changed
shardmill-release.json             a copy of a recent entry, from which readers look for later ones
shardmill-objects/<sha256>.7-<id>  a release's listing, or a file that it names, sent for entry 7 by one publish

The reader uses this too, so entries are plain JSON here. `tools/publish/bucket.py` has their models.
"""

from collections.abc import Callable, Sequence
from typing import Any

from shardmill.base.errors import ShardmillError
from shardmill.base.numbers import natural
from shardmill.migrate.url_log import upgrade_entry

POINTER_FILE, LOG, OBJECTS = "shardmill-release.json", "shardmill-log", "shardmill-objects"
LOG_FORMAT = 3
MOST_DAMAGED = 3  # entries in a row. Some web servers have a page for every address


class DamagedEntry(ShardmillError):
    """As a kill leaves one on a disk without links."""


def entry_file(number: int) -> str:
    return f"{LOG}/{number:08d}.json"


def newest_entry(url: str, read: Callable[[str], Any]) -> tuple[dict[str, Any], str]:
    """The newest entry, found without a listing, and what is wrong with it.

    `read` gives a file's JSON, or None. If it raises `DamagedEntry`, that entry has the releases of the one before.
    """
    entry: dict[str, Any] = {"format": LOG_FORMAT, "number": 0, "releases": []}
    name, damage, skipped = POINTER_FILE, "", 0
    while skipped < MOST_DAMAGED:
        number = entry["number"] + (name != POINTER_FILE)
        try:
            if (found := read(name)) is not None:
                if natural(found["format"]) > LOG_FORMAT:
                    raise ShardmillError(f"{url} was published by a newer Shardmill. Upgrade to open it.")
                entry, damage, skipped = upgrade_entry(found), "", 0
            elif name != POINTER_FILE:
                break
        except DamagedEntry as error:
            damage, skipped = str(error), skipped + 1
        entry["number"] = number or natural(entry["number"])
        name = entry_file(entry["number"] + 1)
    return entry, damage


def choose_release(url: str, digests: Sequence[str], revision: str | None) -> int:
    """The place of the one that `revision` is the start of. By default, of the newest."""
    found = [at for at, digest in enumerate(digests) if digest.startswith(revision or "")]
    if revision and len(found) != 1:
        raise ShardmillError(
            f"{url} has {'several releases' if found else 'no release'} whose digest starts with "
            f"`{revision[:64]}`. It keeps {', '.join(digest[:12] for digest in digests)}, newest first."
        )
    return found[0]

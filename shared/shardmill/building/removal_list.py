"""A copy of `shardmill.removed` in a release's history, so that losing the list brings no record back."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from shardmill.base.digests import digest
from shardmill.base.disk import write_whole
from shardmill.base.errors import ShardmillError
from shardmill.base.models import Stored
from shardmill.building.kept import history_folder
from shardmill.filters.removals import REMOVED_FILE, Removals, add_removals
from shardmill.release.index import INDEX_FILE, Index

COPY_FILE = "removed.json"


class ListCopy(Stored):
    lists: int = 0  # how many of the recipe's folders had one
    text: str = ""


def removal_digests(removals: Removals) -> tuple[str, ...]:
    return tuple(sorted({digest(record.line.split()[1:])[:12] for record in removals.records}))


def copy_list(folders: Sequence[Path], release: Path) -> None:
    path, removals = history_folder(release) / COPY_FILE, Removals.read(folders)
    copy = ListCopy(lists=_count(folders), text=removals.text if removals else "")
    if copy != _read(path):
        write_whole(path, [copy.to_json()])


def restore_list(folders: Sequence[Path], release: Path) -> int:
    """Returns how many removals it wrote back. Lines that were deleted from a list stay deleted."""
    copy = _read(history_folder(release) / COPY_FILE)
    if _count(folders) < copy.lists and copy.text:
        present = Removals.read(folders)
        known = set(removal_digests(present))
        lost = [
            r for r in Removals.parse(copy.text).records if removal_digests(Removals((r,)))[0] not in known
        ]
        return add_removals(folders[0], lost) if lost else 0
    if not _count(folders) and not copy.lists and _left_out_records(release):
        raise ShardmillError(
            f"The release was built without some removed records, and {REMOVED_FILE}, which lists them, is not "
            f"beside the recipe. Restore it. To let the records back in, write one that has only a `#` line."
        )
    return 0


def _count(folders: Sequence[Path]) -> int:
    """A file with no bytes was cut short, since every list has a header."""
    return sum(
        (path := folder / REMOVED_FILE).is_file() and path.stat().st_size > 0 for folder in set(folders)
    )


def _read(path: Path) -> ListCopy:
    with contextlib.suppress(ShardmillError):
        return ListCopy.read(path)
    return ListCopy()


def _left_out_records(release: Path) -> bool:
    # Most releases have no removals, and parsing the index would double the time of a build with nothing to do.
    with contextlib.suppress(ShardmillError, OSError):
        data = (release / INDEX_FILE).read_bytes()
        if b'"removed":' in data:
            sets = Index.parse(data, INDEX_FILE).sets.values()
            return any("removed" in lane.account.dropped for each in sets for lane in each.lanes.values())
    return False

"""Which files a path, folder or glob names, on this machine or on any other file system."""

import fnmatch
import functools
import glob
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from shardmill.base.digests import stamp
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE
from shardmill.base.store import FORMAT
from shardmill.sources.files import Listing, LocalFile
from shardmill.sources.formats.detection import is_hidden, is_prose, is_side_file, is_temporary
from shardmill.sources.splits import split_named

# From a folder's path below the root, which is empty or ends in a slash, to its entries: name -> is a folder.
Children = Callable[[str], dict[str, bool]]

EVERYTHING = ["*"]
# A folder that holds one of these is a release, the store or a virtual environment.
_NOT_DATA = (LOCK_FILE, FORMAT, "pyvenv.cfg")


def split_pattern(parts: Sequence[str]) -> tuple[list[str], list[str]]:
    """The leading folders without a wildcard, and the rest."""
    fixed = next((at for at, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
    return list(parts[:fixed]), list(parts[fixed:])


def find(children: Children, parts: Sequence[str], format: str | None) -> tuple[list[str], list[str]]:
    """Sorted paths below the root: those to read, and those that a wildcard passed over as not being data."""
    parts = [*parts[:-1], "*"] if parts[-1] == "**" else list(parts)
    return sort_out(dict(_matches(functools.cache(children), "", parts)), format)


def sort_out(found: dict[str, bool], format: str | None) -> tuple[list[str], list[str]]:
    """As `find`. `found` says of each path whether its name was given exactly."""
    paths = sorted(found, key=lambda path: path.split("/"))
    taken = {path for path in paths if found[path] or not is_side_file(path, format)}
    # Among pages of prose, a README is one more page.
    readmes = [
        path for path in paths if is_prose(path) and path.lower().rpartition("/")[2].startswith("readme.")
    ]
    if 2 * sum(map(is_prose, taken)) > len(taken) or (not taken and len(readmes) > 1):
        taken.update(readmes)
    skipped = [path for path in paths if path not in taken and not is_temporary(path)]
    return [path for path in paths if path in taken], skipped


def _matches(children: Children, folder: str, parts: list[str]) -> Iterator[tuple[str, bool]]:
    """Each file, and whether its name was given exactly. Wildcards ignore letter case."""
    entries, (part, *rest) = children(folder), parts
    if folder and any(name in entries for name in _NOT_DATA):
        return
    if part == "**":
        yield from _matches(children, folder, rest)
        for name, is_folder in entries.items():
            if is_folder and not is_hidden(name):
                yield from _matches(children, f"{folder}{name}/", parts)
        return
    if parts == EVERYTHING:
        _refuse_unknown_splits(folder, entries)
    exact = part in entries or not glob.has_magic(part)
    for name, is_folder in entries.items():
        if name != part if exact else not _fits(name, part):
            continue
        if is_folder:  # one that matches the last part is taken whole: Spark's `x.parquet` is a folder
            yield from _matches(children, f"{folder}{name}/", rest or EVERYTHING)
        elif not rest:
            yield folder + name, exact


def _fits(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name.lower(), pattern.lower()) and (pattern[0] == "." or not is_hidden(name))


def _refuse_unknown_splits(folder: str, entries: dict[str, bool]) -> None:
    splits = sorted(name for name, is_folder in entries.items() if is_folder and not is_hidden(name))
    if "dataset_dict.json" in entries and len(splits) > 1 and not all(map(split_named, splits)):
        raise ShardmillError(
            f"{folder.rstrip('/') or 'the folder'} holds the splits {', '.join(splits)}. "
            "Point `path` at the folder of the one to read."
        )


# File times tick every few milliseconds, and a second write within one tick would not change the stamp.
SETTLE_SECONDS = 0.02


def list_local(pattern: str, base: Path, format: str | None = None) -> Listing:
    """Names are relative to the pattern's last folder without a wildcard."""
    given = Path(os.path.expanduser(pattern))
    path = base / given
    if os.path.isdir(path):
        root, rest = path, EVERYTHING
    elif os.path.lexists(path):
        return Listing([local_file(_shown(path.name), path)], [])
    elif "\\" in pattern:  # typed on Windows
        return list_local(pattern.replace("\\", "/"), base, format)
    else:
        fixed, rest = split_pattern(given.parts or ["."])
        root = base.joinpath(*fixed)
    names, skipped = find(functools.partial(_children, root), rest, format)
    return Listing([local_file(_shown(name), root / name) for name in names], list(map(_shown, skipped)))


def local_file(name: str, path: Path) -> LocalFile:
    try:
        status = path.stat()
    except OSError as error:
        cause = "it is a link to nothing" if path.is_symlink() else error.strerror
        raise ShardmillError(f"{name} cannot be read: {cause}.") from None
    if not stat.S_ISREG(status.st_mode):
        raise ShardmillError(f"{name} is a pipe or a device, which cannot be read twice. Save it to a file.")
    if abs(time.time() - status.st_ctime) < SETTLE_SECONDS:
        time.sleep(SETTLE_SECONDS)
    return LocalFile(name, status.st_size, stamp(status), path)


def _children(root: Path, folder: str) -> dict[str, bool]:
    path = root / folder
    # A link to a folder above it would list the same files without end.
    if folder and path.is_symlink() and any(path.samefile(root / up) for up in Path(folder).parents):
        return {}
    try:
        with os.scandir(path) as entries:
            return {
                entry.name: os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                for entry in entries
            }
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    except OSError as error:
        raise ShardmillError(
            f"the folder {_shown(folder or root.name)} cannot be read: {error.strerror}."
        ) from None


def _shown(name: str) -> str:
    """A name that is not UTF-8 still has to go into the lock."""
    return os.fsencode(name).decode(errors="backslashreplace")

"""MANIFEST.sha256, in sha256sum's format, and the files in a release's folder that it does not list."""

import contextlib
import itertools
import os
import re
from pathlib import Path

from shardmill.base.digests import bytes_digest
from shardmill.base.errors import ShardmillError
from shardmill.base.models import inside
from shardmill.shard_formats.release import MANIFEST_FILE

CARD_FILE = "README.md"
UNLISTED = (MANIFEST_FILE, CARD_FILE, ".gitattributes")
KEPT_BY_TOOLS = (".git", ".cache")
LARGEST = 1 << 28  # bytes, which is millions of files
_LINE = re.compile(r"([0-9a-fA-F]{64}) [ *](?:\./)?(.+)")


def manifest_bytes(hashes: dict[str, str]) -> bytes:
    return "".join(f"{hashes[path]}  {path}\n" for path in sorted(hashes) if path not in UNLISTED).encode()


def parse_manifest(data: bytes) -> dict[str, str]:
    hashes = {}
    for number, line in enumerate(data.decode(errors="replace").split("\n"), 1):
        if line := line.removesuffix("\r"):
            try:
                if not (match := _LINE.fullmatch(line)):
                    raise ValueError("it is not a SHA-256 and a path")
                if inside(match[2]) in hashes:
                    raise ValueError("the path is listed twice")
                hashes[match[2]] = match[1].lower()
            except ValueError as error:
                raise ShardmillError(f"{MANIFEST_FILE}, line {number}: {error}.") from None
    return hashes


def read_manifest(folder: Path) -> dict[str, str]:
    try:
        if (folder / MANIFEST_FILE).stat().st_size > LARGEST:
            raise ShardmillError(f"{MANIFEST_FILE} is damaged: it has more than {LARGEST:,} bytes.")
        return parse_manifest((folder / MANIFEST_FILE).read_bytes())
    except OSError as error:
        raise ShardmillError(f"{MANIFEST_FILE} cannot be read: {error.strerror}.") from None


def files_in(folder: Path) -> list[str]:
    """Every file, apart from what git and the Hub client keep for themselves."""
    found = []
    for root, folders, names in os.walk(folder):
        if root == str(folder):
            folders[:] = [name for name in folders if name not in KEPT_BY_TOOLS]
        # Path objects would take most of the time, and a release may have many thousand files.
        prefix = "" if root == str(folder) else f"{os.path.relpath(root, folder)}/"
        links = [name for name in folders if os.path.islink(f"{root}/{name}")]
        found += [prefix + name for name in names + links]
    return sorted(found)


def rescue_strays(release: Path, new: Path) -> Path | None:
    """Moves what belongs to neither release into a new folder beside them, and returns that folder."""
    ours = set(files_in(new))
    with contextlib.suppress(ShardmillError):  # without a manifest, old shards are rescued too
        ours |= read_manifest(release).keys()
    strays = [name for name in files_in(release) if name not in ours]
    strays += [name for name in KEPT_BY_TOOLS if (release / name).is_dir()]
    if not strays:
        return None
    folders = (release.with_name(f"{release.name}.kept-{number}") for number in itertools.count(1))
    kept = next(folder for folder in folders if not os.path.lexists(folder))
    for name in strays:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        (release / name).rename(kept / name)
    return kept


def release_digest(folder: Path) -> str:
    """Names a release's bytes: the manifest lists every file but the card."""
    files = [folder / MANIFEST_FILE, folder / CARD_FILE]
    return bytes_digest(b"".join(file.read_bytes() for file in files if file.is_file()))

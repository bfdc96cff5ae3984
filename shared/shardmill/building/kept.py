"""A release's history on disk: its log, and the earlier releases that are kept whole.

It lies beside the release, since it must outlive the store:

    out/.<name>.history/history.json
    out/.<name>.history/<digest>/       a kept release, as hard links
"""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Any, Self

from shardmill.base.disk import PARTIAL, flush, link_or_copy, replace_folder, scratch_name, write_whole
from shardmill.base.errors import ShardmillError
from shardmill.base.models import Model, NewerFormat, Stored
from shardmill.release.log import Entry
from shardmill.release.manifest import CARD_FILE, MANIFEST_FILE, read_manifest, release_digest

HISTORY_FILE = "history.json"
NEXT_FILE = "next.json"  # the history that holds once its first release is in place
MOST_ENTRIES = 200
_DIGEST = re.compile(r"[0-9a-f]{32}")


def history_folder(release: Path) -> Path:
    return release.with_name(f".{release.name}.history")


def releases_with_history(workspace: Path) -> list[Path]:
    folders = (
        path for pattern in ("out/.*.history", "out/[!.]*/.*.history") for path in workspace.glob(pattern)
    )
    return sorted(path.with_name(path.name[1:].removesuffix(".history")) for path in folders)


class Baseline(Model):
    """How much a lane or a held-out text had, for the shrink gate."""

    counts: dict[str, dict[str, int]] = {}  # by source and measure
    left: dict[str, float] = {}  # by measure: the share of its largest amount that it still has
    whole: bool = False  # whether all of it was read, and so counted
    removed: int = 0  # records that are on the list of removed ones
    rules: str = ""  # `Inputs.rules_digest`
    files: dict[str, int] = {}  # a held-out text's, with their sizes


class BuiltFrom(Model):
    """What a kept release was last built from. Empty for one that was found in its folder."""

    recipe: dict[str, Any] | None = None  # the local form of `ResolvedRecipe.keys`
    engine: str = ""
    files: str = ""  # `Inputs.files_digest`
    rules: str = ""  # `Inputs.rules_digest`
    lanes: dict[str, Baseline] = {}
    held_out: dict[str, Baseline] = {}


class History(Stored):
    entries: tuple[Entry, ...] = ()  # newest first
    kept: dict[str, BuiltFrom] = {}  # by digest
    rejected: str | None = None  # the last release that was built, while a rollback stands in its place
    removed: tuple[str, ...] = ()  # digests of the removals that no kept release holds

    @classmethod
    def of(cls, release: Path) -> Self:
        """It needs no lock."""
        folder = history_folder(release)
        with contextlib.suppress(ShardmillError):
            if (coming := cls.read(folder / NEXT_FILE)).entries[0].digest == release_digest(release):
                return coming
        try:
            return cls.read(folder / HISTORY_FILE) if (folder / HISTORY_FILE).exists() else cls()
        except NewerFormat:
            raise
        except ShardmillError as error:
            raise ShardmillError(
                f"{error} Restore it, or delete it from {folder.name}, beside the release, to begin a new "
                "history. That deletes the kept releases."
            ) from None

    @property
    def digests(self) -> list[str]:
        """Of the kept releases, the most recently used first."""
        return list(dict.fromkeys(entry.digest for entry in self.entries if entry.digest in self.kept))

    def with_entry(self, entry: Entry, built_from: BuiltFrom) -> Self:
        entries = (entry, *self.entries)[:MOST_ENTRIES]
        return self.but(entries=entries, kept=self.kept | {entry.digest: built_from})

    def only(self, digests: list[str]) -> Self:
        return self.but(
            kept={digest: built_from for digest, built_from in self.kept.items() if digest in digests}
        )

    def trimmed(self, count: int) -> Self:
        """A rollback can always be undone, so the release that it replaced stays."""
        return self.only([d for at, d in enumerate(self.digests) if at < count or d == self.rejected])


def link_release(source: Path, target: Path) -> None:
    """The card and the manifest name the release, and may be edited in place, so they are copied."""
    target.mkdir(parents=True)
    for name in read_manifest(source):
        link_or_copy(source / name, target / name)
    for name in (CARD_FILE, MANIFEST_FILE):
        shutil.copyfile(source / name, target / name)
    flush([target / CARD_FILE, target / MANIFEST_FILE, target])


def keep(folder: Path, release: Path) -> None:
    """Puts the release that is in `folder` among the kept ones, in place of any earlier copy."""
    target = history_folder(release) / release_digest(folder)
    scratch = scratch_name(target)
    try:
        link_release(folder, scratch)
        replace_folder(scratch, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def switch(staged: Path, release: Path, history: History) -> None:
    """Makes `staged` the release and `history` its history. A kill leaves both old or both new."""
    folder = history_folder(release)
    _write(folder / NEXT_FILE, history)
    replace_folder(staged, release)
    (folder / NEXT_FILE).replace(folder / HISTORY_FILE)
    _delete_others(release, history)
    _share_files(release, history)


def save(release: Path, history: History) -> None:
    _write(history_folder(release) / HISTORY_FILE, history)
    _delete_others(release, history)


def recover_history(release: Path) -> None:
    """Finishes or undoes what a process that died left. The caller holds the lock."""
    folder, history = history_folder(release), History.of(release)
    if (folder / NEXT_FILE).exists():
        if history.to_json() == (folder / NEXT_FILE).read_bytes():
            (folder / NEXT_FILE).replace(folder / HISTORY_FILE)
        (folder / NEXT_FILE).unlink(missing_ok=True)
    _delete_others(release, history)


def unlisted(release: Path, history: History) -> list[Path]:
    """The folders of releases that are no longer kept, and of unfinished copies."""
    return [
        path
        for path in sorted(history_folder(release).glob("*"))
        if path.name.endswith(PARTIAL) or (_DIGEST.fullmatch(path.name) and path.name not in history.kept)
        if path.is_dir()
    ]


def _write(path: Path, history: History) -> None:
    write_whole(path, [history.to_json()])
    flush([path, path.parent])


def _delete_others(release: Path, history: History) -> None:
    for path in unlisted(release, history):
        shutil.rmtree(path)


def _share_files(release: Path, history: History) -> None:
    """A file that was written again with the same bytes, as the tokenizer always is, takes its room once."""
    names = {sha256: name for name, sha256 in read_manifest(release).items()}
    for digest in history.digests[1:]:
        folder = history_folder(release) / digest
        with contextlib.suppress(ShardmillError, OSError):  # a damaged copy, or a disk without hard links
            for name, sha256 in read_manifest(folder).items():
                if sha256 in names and not (folder / name).samefile(release / names[sha256]):
                    os.link(release / names[sha256], scratch := scratch_name(folder / name))
                    scratch.replace(folder / name)

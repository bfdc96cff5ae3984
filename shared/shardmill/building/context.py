"""Where a recipe's release and work live, and one process's exclusive hold on them."""

import contextlib
import errno
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

from shardmill.base.digests import digest
from shardmill.base.disk import locked, recover_folder, write_whole
from shardmill.base.errors import DamagedStore, ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.base.models import NewerFormat
from shardmill.base.progress import Progress
from shardmill.base.store import Store
from shardmill.base.workers import NoWorkers, Workers, open_workers
from shardmill.building.earlier_recipes import lock_before_edit, refuse_edits
from shardmill.building.kept import History, recover_history
from shardmill.building.removal_list import copy_list, restore_list
from shardmill.building.trained_tokenizer import with_trained_tokenizer
from shardmill.filters.removals import REMOVED_FILE
from shardmill.lanes.inputs import Inputs
from shardmill.recipe.model import Recipe
from shardmill.recipe.publish import is_url
from shardmill.release.index import INDEX_FILE
from shardmill.release.manifest import MANIFEST_FILE


@dataclass(frozen=True)
class Workspace:
    folder: Path
    home: Path

    @classmethod
    def at(cls, folder: str | os.PathLike[str] = ".") -> Self:
        home = os.environ.get("SHARDMILL_HOME") or ".shardmill"
        for name, given in (("The workspace", os.fspath(folder)), ("SHARDMILL_HOME", home)):
            if is_url(given):
                raise ShardmillError(
                    f"{name} must be a local folder. `publish.url` sends a release to a URL."
                )
        folder = Path(folder).expanduser().resolve()
        return cls(folder, folder / Path(home).expanduser())

    @property
    def store(self) -> Store:
        return Store(self.home)

    @property
    def store_lock(self) -> Path:
        """Builds share it; `gc` holds it alone."""
        return self.home / "in-use"

    def release(self, recipe: Recipe) -> Path:
        """A sample or a rehearsal lands beside the full release, and never replaces it."""
        rehearsal = f"scale-{recipe.scale:g}" if recipe.scale != 1 else ""
        return self.folder / "out" / ("sample" if recipe.sample else rehearsal) / recipe.name

    def release_lock(self, recipe: Recipe) -> Path:
        return self.release(recipe).with_name(f".{recipe.name}.busy")

    def work(self, recipe: Recipe) -> Path:
        """One release's own state. Named by a relative path, so that it survives a move of the workspace."""
        place = os.path.relpath(self.release(recipe), self.home)
        return self.store.root / "releases" / f"{recipe.name}-{digest(place)[:8]}"


T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    workspace: Workspace = field(default_factory=Workspace.at)
    workers: int | None = None
    scheduler: str | None = None
    locked: bool = False
    recheck: bool = False  # read the release again even if no file's stamp changed
    allow_shrink: bool = False  # go on though a lane or a held-out text has lost over a tenth

    def open_workers(self) -> Workers:
        return open_workers(self.workers, self.scheduler, str(self.workspace.home))


@dataclass(frozen=True)
class BuildContext:
    recipe: Recipe
    settings: Settings
    progress: Progress
    release: Path
    work: Path

    def inputs(self, lanes: list[str] | None = None, may_train: bool = True) -> Inputs:
        recipe, workspace, locked = self.recipe, self.settings.workspace, self.settings.locked
        lock, history = self.lock, History.of(self.release)
        if locked:
            refuse_edits(self.release, history, recipe, workspace.folder)
        else:
            lock = lock_before_edit(self.release, history, recipe, workspace.folder, lock)
        inputs = Inputs.find(recipe, workspace.store, lock, locked, lanes or recipe.used_lanes)
        return with_trained_tokenizer(self, inputs, may_train) if recipe.tokenizer.train else inputs

    def with_workers(self, attempt: Callable[[Workers], T], is_small: bool = False) -> T:
        """Runs `attempt` again if it met damage in the store, which is swept in between."""
        settings = self.settings
        # A process's encoders are shared, so builds in several threads must not all tokenize here.
        is_main = threading.current_thread() is threading.main_thread()
        in_process = is_small and is_main and not (settings.workers or settings.scheduler)
        for remaining in (2, 1, 0):
            with contextlib.closing(NoWorkers() if in_process else settings.open_workers()) as workers:
                try:
                    return attempt(workers)
                except DamagedStore:
                    if not remaining:
                        raise
            self.progress.say("Part of the store was missing or altered. Making it again.")
            settings.workspace.store.sweep()
        raise AssertionError

    def keep_lock(self, lock: Lock) -> None:
        write_whole(self.work / LOCK_FILE, [lock.to_json()])

    @cached_property
    def lock(self) -> Lock:
        """The release's lock. Where that is lost or damaged, the store's copy keeps order and validation."""
        if not self.release.exists() and not self.settings.locked:
            return Lock()
        try:
            return Lock.read(self.release / LOCK_FILE)
        except NewerFormat:
            raise
        except ShardmillError as error:
            was_a_release = any((self.release / name).exists() for name in (MANIFEST_FILE, INDEX_FILE))
            if (self.work / LOCK_FILE).exists() and (was_a_release or not any(self.release.glob("*"))):
                self.progress.say(f"{error} Using the store's copy.")
                return Lock.read(self.work / LOCK_FILE)
            if self.settings.locked:
                raise ShardmillError(f"{error} --locked needs it in the release's folder.") from None
            if not any(self.release.iterdir()):
                return Lock()
            raise ShardmillError(
                f"{error} Restore it, or move {self.release.relative_to(self.settings.workspace.folder)} away to "
                "start afresh. A build replaces that folder, so it must be a release."
            ) from None


@contextlib.contextmanager
def open_context(recipe: Recipe, settings: Settings, progress: Progress) -> Iterator[BuildContext]:
    workspace = settings.workspace

    def waiting() -> None:
        progress.say(f"Waiting for another process that is using `{recipe.name}`.")

    if workspace.release(recipe).is_symlink():
        raise ShardmillError(
            f"A build replaces the folder `{recipe.name}`, so it cannot be a link. Link `out` instead."
        )
    try:
        with (
            locked(workspace.store_lock, shared=True, waiting=waiting),
            locked(workspace.release_lock(recipe), waiting=waiting),
        ):
            recover_folder(release := workspace.release(recipe))
            recover_history(release)
            if count := restore_list(recipe.folders, release):
                progress.say(
                    f"{REMOVED_FILE} was lost. Wrote it again, with {count:,} removed record{'s' * (count > 1)}."
                )
            copy_list(recipe.folders, release)
            yield BuildContext(recipe, settings, progress, release, workspace.work(recipe))
            copy_list(recipe.folders, release)  # `remove` may have added to it
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            cause = "The disk is full. Free some space and build again"
        elif error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            cause = f"{Path(error.filename or '').name} cannot be written: {error.strerror}"
        else:
            raise
        raise ShardmillError(f"{cause}. The previous release and the finished work are kept.") from None

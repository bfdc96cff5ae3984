"""The Python API. The command line and the Dagster assets are fronts over it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from shardmill.api.history import build_recorded
from shardmill.api.recipes import RecipeLike, open_recipe
from shardmill.api.results import ChecksFailed, Release, Verification
from shardmill.base.errors import ShardmillError
from shardmill.base.progress import Progress
from shardmill.base.terminal import TerminalProgress
from shardmill.base.workers import open_workers
from shardmill.building import history as build_history
from shardmill.building import rollback as rolling_back
from shardmill.building.context import Settings, Workspace
from shardmill.recipe.publish import HubHistory, is_url
from shardmill.release.history import Entry

if TYPE_CHECKING:
    from shardmill.tools.publish import Published

__all__ = ["ChecksFailed", "Release", "Verification", "build", "log", "publish", "rollback", "verify"]

Folder = str | os.PathLike[str]


def build(
    recipe: RecipeLike,
    *,
    workspace: Folder = ".",
    workers: int | None = None,
    scheduler: str | None = None,
    locked: bool = False,
    recheck: bool = False,
    allow_shrink: bool = False,
    quiet: bool = False,
) -> Release:
    """Brings a recipe's release up to date in `out/`, and checks it. Only what changed is tokenized.

    Args:
        recipe: A YAML file, a recipe's name, or a dict of the same keys. In a dict, a source may be a
            DataFrame, a `datasets.Dataset`, an Arrow table or a list of dicts, and a function may be itself.
        workspace: The folder that holds `out/` and the store. Relative paths start here.
        workers: Worker processes. Default: one a core.
        scheduler: The address of a Dask scheduler to run on.
        locked: Use exactly the inputs in the release's lock.
        recheck: Read the release again even if it is untouched.
        allow_shrink: Go on though a lane or a held-out text has lost over a tenth.
        quiet: Print no progress and no notes on standard error.

    Raises:
        ShardmillError: With the cause and the fix. The previous release is kept. If a check failed, it is a
            `ChecksFailed`, whose `release` has the findings.
    """
    settings = Settings(Workspace.at(workspace), _count(workers), scheduler, locked, recheck, allow_shrink)
    with _progress(quiet) as progress, open_recipe(recipe, settings.workspace.folder) as opened:
        release = Release(build_recorded(opened, settings, progress))
        if not release.passed:
            raise ChecksFailed.of(release)
        for note in [*release.warnings, *release.notes]:
            progress.say(f"Note: {note}")
    return release


def verify(folder: Folder, *, workers: int | None = None) -> Verification:
    """Runs every check on a release's bytes. It needs no recipe and no store.

    Damage does not raise: the result is false, and its `failures` name the files.
    """
    from shardmill.checks.folder import check_folder

    if is_url(os.fspath(folder)):
        raise ShardmillError("`verify` reads a local folder. `shardmill fetch URL` downloads and verifies.")
    if not (path := Path(folder).expanduser()).is_dir():
        raise ShardmillError(f"{os.fspath(folder)} is not a folder. Give a release's, such as out/<name>.")
    with contextlib.closing(open_workers(_count(workers))) as pool:
        return Verification(check_folder(path, pool))


def publish(
    recipe: RecipeLike,
    *,
    workspace: Folder = ".",
    dry_run: bool = False,
    replace: bool = False,
    allow_disclosure: bool = False,
    hub_history: HubHistory | None = None,
    quiet: bool = False,
) -> "Published":
    """Checks a recipe's release again, and sends it to the recipe's `publish.repo` and `publish.url`.

    Args:
        recipe: As for `build`, which must have run. Its sources are not read.
        workspace: The folder that holds `out/` and the store.
        dry_run: Check and compare, but change nothing.
        replace: Take the destination over from another recipe's release, or from one that this workspace has not seen.
        allow_disclosure: Publish records or lanes that the destination was told to leave out.
        hub_history: What to do with removed or withheld data in a Hub repo's history: "squash" or "keep".
        quiet: Print no progress on standard error.

    Raises:
        ShardmillError: If a check fails or the destination refuses.
    """
    from shardmill.tools import publish as publishing

    settings = Settings(Workspace.at(workspace))
    with _progress(quiet) as progress, open_recipe(recipe, settings.workspace.folder) as opened:
        return publishing.publish(
            opened.recipe,
            settings,
            dry_run,
            progress,
            replace,
            allow_disclosure=allow_disclosure,
            hub_history=hub_history,
        )


def log(recipe: RecipeLike, *, workspace: Folder = ".") -> list[Entry]:
    """A recipe's releases, newest first, with when and why each came and how much changed."""
    place = Workspace.at(workspace)
    with open_recipe(recipe, place.folder) as opened:
        return build_history.log(opened.recipe, place)


def rollback(
    recipe: RecipeLike, digest: str | None = None, *, workspace: Folder = ".", quiet: bool = False
) -> rolling_back.RolledBack:
    """Brings back a kept release. It needs no source, store or network, and builds keep it until an input changes.

    Args:
        recipe: As for `build`.
        digest: A release's digest from `log`, or its first digits. Default: the release before.
        workspace: The folder that holds `out/`.
        quiet: Print no progress on standard error.

    Raises:
        ShardmillError: If the release is not kept, is damaged, or may hold removed or withheld data.
    """
    settings = Settings(Workspace.at(workspace))
    with _progress(quiet) as progress, open_recipe(recipe, settings.workspace.folder) as opened:
        return rolling_back.rollback(opened.recipe, settings, progress, digest)


def _count(workers: int | None) -> int | None:
    if workers is not None and workers < 1:
        raise ShardmillError(f"`workers` must be 1 or more, not {workers}.")
    return workers


@contextlib.contextmanager
def _progress(quiet: bool) -> Iterator[Progress]:
    progress = TerminalProgress()
    try:
        yield Progress() if quiet else progress
    finally:
        progress.clear()

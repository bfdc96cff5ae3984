"""The Python API. The command line and the Dagster assets are fronts over it."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from shardmill.api.recipes import RecipeLike
from shardmill.api.results import FAILURES_SHOWN, ChecksFailed, Release, Verification
from shardmill.api.session import Folder, check_workers, open_session
from shardmill.base.display import listed
from shardmill.base.errors import ShardmillError
from shardmill.base.notes import PREFIX
from shardmill.base.progress import Progress
from shardmill.base.workers import open_workers
from shardmill.building import rollback as rolling_back
from shardmill.recipe.publish import HubHistory, is_repo_name, is_url
from shardmill.release.log import Entry

if TYPE_CHECKING:
    from shardmill.tools.publish import Published as Published

__all__ = ["ChecksFailed", "Release", "Verification", "build", "log", "publish", "rollback", "verify"]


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
    with open_session(
        recipe,
        workspace,
        Progress() if quiet else None,
        workers=workers,
        scheduler=scheduler,
        locked=locked,
        recheck=recheck,
        allow_shrink=allow_shrink,
    ) as session:
        if not (release := session.build()):
            folder, shown = os.path.relpath(release.folder), listed(release.failures, FAILURES_SHOWN)
            raise ChecksFailed(f"A check failed, so {folder} was left as it was. {shown}.", release)
        for note in [*release.warnings, *release.notes]:
            session.progress.say(PREFIX + note)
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
    check_workers(workers)
    with contextlib.closing(open_workers(workers)) as pool:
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
    with open_session(recipe, workspace, Progress() if quiet else None) as session:
        return session.publish(
            dry_run=dry_run, replace=replace, allow_disclosure=allow_disclosure, hub_history=hub_history
        )


def log(recipe: RecipeLike, *, workspace: Folder = ".") -> Sequence[Entry]:
    """A recipe's or a destination's releases, newest first, with when and why each came and how much changed.

    Args:
        recipe: As for `build`. Or the URL, or the Hub repo as owner/name, that a recipe publishes to.
        workspace: The folder that holds `out/`.
    """
    if isinstance(recipe, str):
        is_file = Path(workspace, recipe).expanduser().exists() or recipe.lower().endswith((".yaml", ".yml"))
        if is_url(recipe) or (is_repo_name(recipe) and not is_file):
            from shardmill.tools.publish.log import destination_log

            return destination_log(recipe)
    with open_session(recipe, workspace, Progress()) as session:
        return session.log()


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
    with open_session(recipe, workspace, Progress() if quiet else None) as session:
        return rolling_back.rollback(session.recipe, session.settings, session.progress, digest)

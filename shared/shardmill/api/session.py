"""A recipe that is open in a workspace. Python, the command line and Dagster all act through one."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from shardmill.api.last_build import build_recorded
from shardmill.api.recipes import RecipeLike, open_recipe
from shardmill.api.results import Release
from shardmill.base.errors import ShardmillError
from shardmill.base.progress import Progress
from shardmill.base.terminal import TerminalProgress
from shardmill.building import history
from shardmill.building.context import Settings, Workspace
from shardmill.recipe.model import Recipe
from shardmill.release.log import Entry

if TYPE_CHECKING:
    from shardmill.tools.publish import Published

__all__ = ["Folder", "Session", "Workspace", "check_workers", "open_session"]

Folder = str | os.PathLike[str]


class Session(NamedTuple):
    recipe: Recipe
    file: Path | None  # None for a dict
    settings: Settings
    progress: Progress

    @property
    def workspace(self) -> Workspace:
        return self.settings.workspace

    def build(self) -> Release:
        """A failed check raises nothing here. The result is then false."""
        outcome = build_recorded(self.recipe, self.file, self.settings, self.progress)
        return Release(outcome, time.monotonic() - self.progress.started)

    def publish(self, **options: Any) -> "Published":
        from shardmill.tools.publish import publish

        return publish(self.recipe, self.settings, progress=self.progress, **options)

    def log(self) -> list[Entry]:
        return history.log(self.recipe, self.workspace)


@contextlib.contextmanager
def open_session(
    recipe: RecipeLike, workspace: Folder = ".", progress: Progress | None = None, **settings: Any
) -> Iterator[Session]:
    """`settings` are those of `shardmill.build`. Progress goes to the terminal, unless another is given."""
    check_workers(settings.get("workers"))
    place = Workspace.at(workspace)
    with (
        contextlib.closing(progress or TerminalProgress()) as shown,
        open_recipe(recipe, place.folder) as (loaded, file),
    ):
        yield Session(loaded, file, Settings(place, **settings), shown)


def check_workers(workers: int | None) -> None:
    if workers is not None and workers < 1:
        raise ShardmillError(f"`workers` must be 1 or more, not {workers}.")

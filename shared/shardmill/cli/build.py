"""`shardmill build`."""

import time
from typing import Annotated

import typer

from shardmill.api.history import build_recorded
from shardmill.api.recipes import open_recipe
from shardmill.api.results import Release
from shardmill.base.terminal import TerminalProgress, show_json
from shardmill.building.context import Settings
from shardmill.cli import JsonOption, RecipeArgument, WorkersOption
from shardmill.tools.report import show_outcome


def build(
    recipe: RecipeArgument,
    workers: WorkersOption = None,
    locked: Annotated[
        bool, typer.Option("--locked", help="Use exactly the release's recipe and the inputs in its lock.")
    ] = False,
    recheck: Annotated[
        bool, typer.Option("--recheck", help="Read the release again even if untouched.")
    ] = False,
    allow_shrink: Annotated[
        bool, typer.Option("--allow-shrink", help="Go on though a lane or held-out text lost over a tenth.")
    ] = False,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Build a recipe's release into out/, and check it."""
    progress = TerminalProgress()
    settings = Settings(
        workers=workers, scheduler=scheduler, locked=locked, recheck=recheck, allow_shrink=allow_shrink
    )
    try:
        with open_recipe(recipe, settings.workspace.folder) as opened:
            built = build_recorded(opened, settings, progress)
    finally:
        progress.clear()
    if as_json:
        show_json(Release(built).to_dict())
    else:
        show_outcome(built.outcome, time.monotonic() - progress.started)
    raise typer.Exit(0 if built.outcome.verdict.passed else 1)

"""`shardmill build`."""

from typing import Annotated

import typer

from shardmill.api.command import build_and_show
from shardmill.cli import JsonOption, RecipeArgument, WorkersOption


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
    options = {"locked": locked, "recheck": recheck, "allow_shrink": allow_shrink}
    raise typer.Exit(build_and_show(recipe, as_json, workers=workers, scheduler=scheduler, **options))

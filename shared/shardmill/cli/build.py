"""`shardmill build`."""

from typing import Annotated

import typer

from shardmill.api.session import open_session
from shardmill.base.terminal import show_json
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
    with open_session(
        recipe,
        workers=workers,
        scheduler=scheduler,
        locked=locked,
        recheck=recheck,
        allow_shrink=allow_shrink,
    ) as session:
        release = session.build()
    if as_json:
        show_json(release.to_dict())
    else:
        release.show()
    raise typer.Exit(0 if release.passed else 1)

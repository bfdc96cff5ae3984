"""`shardmill rollback`."""

import os
from typing import Annotated

import typer

from shardmill import api
from shardmill.base.terminal import show, show_json
from shardmill.cli import JsonOption, RecipeArgument


def rollback(
    recipe: RecipeArgument,
    digest: Annotated[
        str | None, typer.Argument(help="A digest from `shardmill log`.", show_default="the release before")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Bring back an earlier release. Needs no source, store or network."""
    done = api.rollback(recipe, digest)
    folder = os.path.relpath(done.folder)
    if as_json:
        show_json({**vars(done), "folder": folder})
        return
    show(f"{folder} is now release {done.digest[:12]}.", "bold")
    show("Builds keep it until the recipe or its inputs change.")
    if done.stale:
        show(f"It will not be published yet. {done.stale}", "yellow")

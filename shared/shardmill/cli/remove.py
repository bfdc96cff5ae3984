"""`shardmill remove`."""

import os
from typing import Annotated

import typer

from shardmill.api import commands
from shardmill.base.display import counted
from shardmill.base.terminal import show
from shardmill.cli import RecipeArgument


def remove(
    recipe: RecipeArgument,
    records: Annotated[
        list[str], typer.Argument(metavar="FILE:LINE", help="A source's file, and a line or row from 1.")
    ],
    current: Annotated[
        bool,
        typer.Option(
            "--current", help="Take the lines as they are now, in files that changed since the build."
        ),
    ] = False,
) -> None:
    """Keep records, their copies and their near-copies out of every later release."""
    done = commands.remove(recipe, records, current)
    for where, text in done.texts.items():
        show(f"{where}: {text}")
    known = f", which had {len(done.texts) - done.new:,} of them already" * (done.new < len(done.texts))
    show(f"Added {counted(done.new, 'record')} to {os.path.relpath(done.file)}{known}.")
    show("The list holds for every recipe in its folder. Keep it with them, then build and publish.")
    if done.note:
        show(done.note)

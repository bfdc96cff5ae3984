"""`shardmill remove`."""

import os
from typing import Annotated

import typer

from shardmill.base.terminal import TerminalProgress, show
from shardmill.building.context import Settings
from shardmill.building.trained_tokenizer import TRAIN_AGAIN
from shardmill.cli import RecipeArgument
from shardmill.recipe.load import load_recipe
from shardmill.tools.why.removing import remove_records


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
    records = list(dict.fromkeys(records))
    loaded = load_recipe(recipe)
    file, new = remove_records(loaded, records, Settings(), TerminalProgress(), current, show)
    known = f", which had {len(records) - new:,} of them already" if new < len(records) else ""
    show(f"Added {new:,} record{'s' * (new != 1)} to {os.path.relpath(file)}{known}.")
    show(
        "The list holds for every recipe in its folder. Keep it with them, then build and publish to apply it."
    )
    if loaded.tokenizer.train:
        show(f"A tokenizer that is trained already stays. If it may have learned their words, {TRAIN_AGAIN}.")

"""`shardmill fetch`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from shardmill.api import commands
from shardmill.base.display import counted
from shardmill.base.terminal import show, size_text
from shardmill.recipe.publish import is_url


def fetch(
    repo: Annotated[str, typer.Argument(help="A dataset repo on the Hub as owner/name, or a URL.")],
    folder: Annotated[
        Path | None, typer.Argument(help="Where it goes.", show_default="the last part of its name")
    ] = None,
    revision: Annotated[
        str | None,
        typer.Option(
            help="A digest from `shardmill log`, or on the Hub a branch, tag or commit.",
            show_default="the newest release",
        ),
    ] = None,
) -> None:
    """Download a published release, and run every check on it."""
    done = commands.fetch(repo, folder, revision)
    reused = f" and reused {done.reused:,}" if done.reused else ""
    show(
        f"Downloaded {counted(done.downloaded, 'file')} ({size_text(done.bytes)}){reused}. Every check passed."
    )
    word = "revision" if is_url(repo) else "commit"
    show(f"{os.path.relpath(done.folder)} holds the release at {word} {done.commit[:12]}.", "bold")

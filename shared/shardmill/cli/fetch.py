"""`shardmill fetch`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from shardmill.base.terminal import TerminalProgress, show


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
    from shardmill.recipe.publish import is_url
    from shardmill.tools import fetch as fetching

    progress = TerminalProgress()
    try:
        done = fetching.fetch(repo, folder, revision, progress)
    finally:
        progress.clear()
    reused = f" and reused {done.reused:,}" if done.reused else ""
    show(f"Downloaded {done.downloaded:,} files ({done.bytes / 1e6:,.1f} MB){reused}. Every check passed.")
    word = "revision" if is_url(repo) else "commit"
    show(f"{os.path.relpath(done.folder)} holds the release at {word} {done.commit[:12]}.", "bold")

"""`shardmill verify`."""

import os

import typer

from shardmill import api
from shardmill.base.terminal import show, show_json
from shardmill.cli import FolderArgument, JsonOption, WorkersOption
from shardmill.release.index import INDEX_FILE


def verify(folder: FolderArgument, workers: WorkersOption = None, as_json: JsonOption = False) -> None:
    """Run every check on a release's bytes. Needs no recipe and no store."""
    found = api.verify(folder, workers=workers)
    if as_json:
        show_json(found.to_dict())
    else:
        if not found.folder.samefile(folder):
            show(f"{folder} is part of the release {os.path.relpath(found)}, which was checked whole.")
        if not (found.folder / INDEX_FILE).exists():
            show(f"This folder has no {INDEX_FILE}, so only some checks can run.")
        found.show()
    raise typer.Exit(0 if found.passed else 1)

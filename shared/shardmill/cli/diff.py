"""`shardmill diff`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from shardmill.api import commands
from shardmill.base.display import counted, listed
from shardmill.base.terminal import show, show_json, show_table, size_text
from shardmill.cli import FolderArgument, JsonOption, local_folder
from shardmill.release.findings import shard_name
from shardmill.tools.diff import Members, SetDiff

NAMES_SHOWN = 8


def diff(
    old: FolderArgument,
    new: Annotated[
        Path, typer.Argument(help="The release to compare it with.", callback=local_folder, file_okay=False)
    ],
    as_json: JsonOption = False,
) -> None:
    """Say what differs between two releases: recipe, inputs, lanes, shards and files."""
    difference = commands.diff(old, new)
    if as_json:
        show_json(difference)
        return
    if difference.same:
        show(f"The releases are the same: {difference.files.same:,} files.", "bold")
        return
    for title, lines in (("Recipe", difference.settings), ("Inputs", difference.inputs)):
        if lines:
            show(title, "bold")
            show("".join(f"  {line}\n" for line in lines))
    for name, each in difference.sets.items():
        _show_set(name, each)
    show(
        f"Files: {difference.files.same:,} the same, and {size_text(difference.new_bytes)} in others", "bold"
    )
    _show_members(difference.files, str)


def _show_set(name: str, each: SetDiff) -> None:
    show(f"Set {name}: {counted(each.shards.same, 'shard')} the same", "bold")
    _show_members(each.shards, lambda index: f"shard {shard_name(index)}")
    if each.same_validation is not None:
        words = "is the same" if each.same_validation else "differs in its tokens or in where they came from"
        show(f"  The validation split {words}.", None if each.same_validation else "yellow")
    rows = [
        [
            lane,
            *(f"{old:,} -> {new:,} ({new - old:+,})" if old != new else "" for old, new in counts.values()),
        ]
        for lane, counts in each.lanes.items()
    ]
    show_table(("lane", "documents", "tokens", "trained or scored", "dropped"), rows)
    show()


def _show_members(members: Members[Any], named: Callable[[Any], str]) -> None:
    for verb, style in (("added", "green"), ("changed", "yellow"), ("removed", "red")):
        if names := getattr(members, verb):
            show(f"  {verb}: {listed(list(map(named, names)), NAMES_SHOWN)}", style)

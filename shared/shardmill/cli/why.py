"""`shardmill why`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from shardmill.base.errors import ShardmillError
from shardmill.base.terminal import TerminalProgress, show, show_json, show_parts
from shardmill.building.context import Settings
from shardmill.cli import JsonOption, WorkersOption
from shardmill.recipe.load import load_recipe
from shardmill.release.findings import shard_name
from shardmill.release.index import INDEX_FILE
from shardmill.tools.inspect.funnel import measured, shortened
from shardmill.tools.why import Fate, explain, explain_release

MEANINGS = {
    "not_read": "The lane reached its cap, or the set had enough, before this part of the file.",
    "not_needed": "The set had enough of this lane.",
    "over_cap": "The lane had reached its `max_tokens`.",
    "removed": "It, or a copy or near-copy of it, is listed in shardmill.removed.",
    "duplicate": "As far as a row holds it, it equals an earlier conversation.",
    "validation_copy": "As far as the shards hold it, it equals a validation document.",
    "longer_than_row": "Its first reply does not end within `seq_len` tokens.",
    "single_token": "It has one token, and so nothing to predict.",
    "partial_row": "It lies past the lane's last whole row. A refresh may take it.",
    "short_row": "It lies in the part of a row that `short_rows` cut off.",
}


def why(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe, or a release's folder.")],
    record: Annotated[
        str, typer.Argument(metavar="FILE:LINE", help="A source's file, and a line or row from 1.")
    ],
    workers: WorkersOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say where a record went: its shard and offset, or what dropped it."""
    progress = TerminalProgress()
    try:
        if (Path(recipe) / INDEX_FILE).is_file():
            answer = explain_release(Path(recipe), record)
        else:
            answer = explain(load_recipe(recipe), record, Settings(workers=workers), progress)
    finally:
        progress.clear()
    if answer is None:
        raise ShardmillError(
            f"The release alone does not tell what became of {record}. Check the file's name and the line, or "
            "give the recipe, whose sources can be read."
        )
    if as_json:
        fates = [_as_json(fate) for fate in answer.fates]
        show_json({**fates[0], "current": answer.current, "lanes": fates})
        return
    for fate in answer.fates:
        _show(fate)
    if not answer.current:
        show(
            "The release is missing or out of date, so this follows the recipe and sources as they are.",
            "yellow",
        )


def _as_json(fate: Fate) -> dict[str, object]:
    first = (
        asdict(fate.spans[0]) if fate.spans else dict.fromkeys(("shard", "split", "file", "offset", "tokens"))
    )
    return asdict(fate) | first


def _show(fate: Fate) -> None:
    verdict = ("kept", "green") if fate.kept else (f"dropped as {fate.reason}", "red")
    show_parts((f"{fate.set}/{fate.lane}: ", "bold"), verdict)
    for span in fate.spans:
        shard = f"shard {shard_name(span.shard)}, {span.split}"
        show(f"  {span.tokens:,} tokens at offset {span.offset:,} of {span.file} ({shard})")
    if fate.kept and not fate.spans:
        show("  It passes every rule. The next build decides its place.")
    cause = measured(fate.value, fate.limit, fate.detail, fate.twin) or MEANINGS.get(str(fate.reason))
    if cause:
        show(f"  {cause}")
    if fate.held_out_text:
        show(f"  │ {shortened(fate.held_out_text)}")

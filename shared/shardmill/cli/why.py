"""`shardmill why`."""

from dataclasses import asdict
from typing import Annotated

import typer

from shardmill.api import commands
from shardmill.base.reasons import meaning
from shardmill.base.terminal import show, show_json, show_parts
from shardmill.cli import JsonOption, WorkersOption
from shardmill.release.findings import shard_name
from shardmill.tools.inspect.funnel import measured, shortened
from shardmill.tools.why import Fate


def why(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe, or a release's folder.")],
    record: Annotated[
        str,
        typer.Argument(
            metavar="FILE:LINE",
            help="A source's file, and a line from 1, or a record's number where it has no lines.",
        ),
    ],
    workers: WorkersOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say where a record went: its shard and offset, or why it was dropped."""
    answer = commands.why(recipe, record, workers)
    if as_json:
        fates = [_as_json(fate) for fate in answer.fates]
        show_json({**fates[0], "current": answer.current, "lanes": fates})
        return
    for fate in answer.fates:
        _show(fate)


def _as_json(fate: Fate) -> dict[str, object]:
    first = (
        asdict(fate.spans[0]) if fate.spans else dict.fromkeys(("shard", "split", "file", "offset", "tokens"))
    )
    return asdict(fate) | first


def _show(fate: Fate) -> None:
    verdict = ("kept", "green") if fate.kept else (f"dropped as {fate.reason}", "red")
    show_parts((f"Set {fate.set}, lane {fate.lane}: ", "bold"), verdict)
    for span in fate.spans:
        shard = f"shard {shard_name(span.shard)}, {span.split}"
        show(f"  {span.tokens:,} tokens at offset {span.offset:,} of {span.file} ({shard})")
    if fate.kept and not fate.spans:
        show("  It passes every rule. The next build decides its place.")
    cause = measured(fate.value, fate.limit, fate.detail, fate.twin) or meaning(str(fate.reason))
    if cause:
        show(f"  {cause}")
    if fate.held_out_text:
        show(f"  │ {shortened(fate.held_out_text)}")

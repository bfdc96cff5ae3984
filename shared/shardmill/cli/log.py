"""`shardmill log`."""

from typing import Annotated

import typer

from shardmill import api
from shardmill.base.terminal import show, show_json, show_parts, size_text
from shardmill.cli import JsonOption

REASONS_SHOWN = 8


def log(
    recipe: Annotated[
        str,
        typer.Argument(metavar="RECIPE|URL", help="A recipe, or the URL or Hub repo that it publishes to."),
    ],
    as_json: JsonOption = False,
) -> None:
    """List a recipe's or a destination's releases, newest first: when, why and how much changed."""
    entries = api.log(recipe)
    if as_json:
        show_json({"releases": [entry.model_dump(mode="json") for entry in entries]})
        return
    if not entries:
        show("There is no release yet.")
    for at, entry in enumerate(entries):
        state = "no longer kept" if not entry.kept else "kept" if at else "latest"
        when = entry.time.replace("T", " ").replace("Z", " UTC") or "time not recorded"
        show_parts((entry.digest[:12], "bold"), (f"  {when}  {entry.action}", None), (f"  {state}", "dim"))
        show(
            f"  {entry.documents:,} documents ({entry.change.documents:+,}), {entry.tokens:,} tokens "
            f"({entry.change.tokens:+,}), {size_text(entry.new_bytes)} in new files"
        )
        for reason in entry.why[:REASONS_SHOWN]:
            show(f"  {reason}", "dim")
        if entry.why[REASONS_SHOWN:]:
            show(f"  and {len(entry.why) - REASONS_SHOWN:,} more", "dim")
        show()

"""`shardmill gc`."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

from shardmill.api import commands
from shardmill.base.terminal import show, show_json, show_table, size_text
from shardmill.cli import JsonOption

LABELS = {
    "pieces": "tokenized input",
    "blobs": "copies of input",
    "notes": "cached results",
    "work folders": "shards of builds",
    "kept releases": "earlier releases",
    "leftovers": "half-written files",
}


def gc(
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would go, and remove nothing.")
    ] = False,
    keep: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Keep only each recipe's last N releases whole.",
            show_default="its `keep_releases`",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Free what no existing release needs, the work of unfinished builds included."""
    found = commands.gc(dry_run, lambda: print("Waiting for builds to end.", file=sys.stderr), keep)
    total = sum(amount.bytes for amount in found.freed.values())
    if as_json:
        show_json({"dry_run": dry_run, "bytes": total, **asdict(found)})
        return
    rows = [
        (LABELS.get(kind, kind), size_text(freed.bytes), size_text(found.kept[kind].bytes))
        for kind, freed in found.freed.items()
        if freed.count or found.kept[kind].count
    ]
    show_table(("", "to free" if dry_run else "freed", "kept"), rows)
    needed = (
        f"The rest is for {', '.join(found.releases)}." if found.releases else "No release needs the store."
    )
    show(f"{'Would free' if dry_run else 'Freed'} {size_text(total)}. {needed}", "bold")

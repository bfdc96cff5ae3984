"""`shardmill publish`."""

from dataclasses import asdict
from typing import Annotated

import typer

from shardmill import api
from shardmill.base.display import counted
from shardmill.base.terminal import show, show_json, size_text
from shardmill.cli import JsonOption, RecipeArgument
from shardmill.recipe.publish import HubHistory, is_url
from shardmill.tools.publish import Delivery

PATHS_SHOWN = 40


def publish(
    recipe: RecipeArgument,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and compare, but change nothing.")
    ] = False,
    replace: Annotated[
        bool,
        typer.Option(
            "--replace", help="Take over: replace what another workspace, recipe or person put there."
        ),
    ] = False,
    allow_disclosure: Annotated[
        bool, typer.Option("--allow-disclosure", help="Publish again what was removed or withheld there.")
    ] = False,
    hub_history: Annotated[
        HubHistory | None,
        typer.Option(
            metavar="squash|keep",
            help="What to do with a repo's earlier commits that hold removed or withheld data.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check a recipe's release again, and publish it to its Hub repo, its URL or both."""
    done = api.publish(
        recipe, dry_run=dry_run, replace=replace, allow_disclosure=allow_disclosure, hub_history=hub_history
    )
    if as_json:
        show_json({**asdict(done), "dry_run": dry_run})
    else:
        for delivery in done.destinations:
            _show(delivery, dry_run)


def _show(done: Delivery, dry_run: bool) -> None:
    for verb, paths in (("upload", done.uploaded), ("delete", done.deleted)):
        for path in paths[:PATHS_SHOWN]:
            show(f"  {verb} {path}")
        if more := len(paths[PATHS_SHOWN:]):
            show(f"  {verb} {more:,} more", "dim")
    counts = (
        f"{counted(len(done.uploaded), 'new or changed file')} ({size_text(done.bytes)}), "
        f"{len(done.deleted):,} deleted, {len(done.unchanged):,} unchanged"
    )
    if not done.uploaded and not done.deleted:
        show(f"{done.url} already holds this release.", "bold")
    elif dry_run:
        show(f"Every check passed. A publish would give {done.url} {counts}. Nothing was sent.", "bold")
    else:
        word = "revision" if is_url(done.name) else "commit"
        show(f"Published {done.url} at {word} {str(done.commit)[:12]}: {counts}.", "bold")

"""`shardmill publish`."""

from dataclasses import asdict
from typing import Annotated

import typer

from shardmill.base.terminal import TerminalProgress, show, show_json
from shardmill.building.context import Settings
from shardmill.cli import JsonOption, RecipeArgument
from shardmill.recipe.load import load_recipe
from shardmill.recipe.publish import HubHistory, is_url
from shardmill.tools import publish as publishing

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
        typer.Option(help="What to do with a repo's earlier commits that hold removed or withheld data."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check a recipe's release again, and publish it to its Hub repo, its URL or both."""
    progress = TerminalProgress()
    try:
        done = publishing.publish(
            load_recipe(recipe),
            Settings(),
            dry_run,
            progress,
            replace,
            allow_disclosure=allow_disclosure,
            hub_history=hub_history,
        )
    finally:
        progress.clear()
    if as_json:
        show_json({**asdict(done), "dry_run": dry_run})
    else:
        for delivery in done.destinations:
            _show(delivery, dry_run)


def _show(done: publishing.Delivery, dry_run: bool) -> None:
    for verb, paths in (("upload", done.uploaded), ("delete", done.deleted)):
        for path in paths[:PATHS_SHOWN]:
            show(f"  {verb} {path}")
        if more := len(paths[PATHS_SHOWN:]):
            show(f"  {verb} {more:,} more", "dim")
    counts = (
        f"{len(done.uploaded):,} new or changed files ({done.bytes / 1e6:,.1f} MB), "
        f"{len(done.deleted):,} deleted, {len(done.unchanged):,} unchanged"
    )
    if not done.uploaded and not done.deleted:
        show(f"{done.url} already holds this release.", "bold")
    elif dry_run:
        show(f"Every check passed. A publish would give {done.url} {counts}. Nothing was sent.", "bold")
    else:
        word = "revision" if is_url(done.name) else "commit"
        show(f"Published {done.url} at {word} {str(done.commit)[:12]}: {counts}.", "bold")

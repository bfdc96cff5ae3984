"""`shardmill plan`."""

from shardmill.api import commands
from shardmill.base.terminal import show, show_json, show_table, size_text
from shardmill.cli import JsonOption, RecipeArgument
from shardmill.tools.plan import BuildPlan, Forecast
from shardmill.tools.summary import show_notes

HEADER = ("lane", "kind", "files", "size", "to read", "new tokens", "reused tokens")


def plan(recipe: RecipeArgument, as_json: JsonOption = False) -> None:
    """Show what a build would read, tokenize and reuse, and the disk it needs. Builds nothing."""
    found = commands.plan(recipe)
    if as_json:
        show_json(found)
    else:
        _show(found)


def _show(found: BuildPlan) -> None:
    state = "is up to date" if found.up_to_date else "would be rebuilt" if found.exists else "would be built"
    show(f"{found.folder} {state}.", "bold")
    for change in found.changes:
        show(f"  {change}")
    show()
    show_table(
        HEADER, [(name, found.kinds[name] or "?", *_cells(lane)) for name, lane in found.lanes.items()]
    )
    show_notes(found.warnings)
    if found.up_to_date:
        return
    show()
    for disk in found.disks:
        short = disk.needed > disk.free
        line = (
            f"Disk for the {disk.holds}: up to ~{size_text(disk.needed)}, and {size_text(disk.free)} is free."
        )
        show(line + " That may not be enough." * short, "red" if short else None)
    show("Figures with ~ are estimates.", "dim")


def _cells(lane: Forecast) -> list[object]:
    about = "~" * lane.estimated
    return [
        lane.files,
        size_text(lane.size) if lane.size else "",
        about + size_text(lane.read_bytes),
        f"~{int(float(f'{lane.new_tokens:.2g}')):,}" if lane.new_tokens else 0,
        f"{about}{lane.reused_tokens:,}",
    ]

"""The commands that have no public function yet, for the command line. Each imports its own tool, to start quickly."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardmill.api.session import open_session
from shardmill.base.terminal import TerminalProgress
from shardmill.building.context import Workspace
from shardmill.recipe.publish import is_url
from shardmill.release.index import INDEX_FILE, locate_release

if TYPE_CHECKING:
    from shardmill.tools.diff import ReleaseDiff
    from shardmill.tools.export.summary import Export
    from shardmill.tools.fetch import Fetched
    from shardmill.tools.gc import Collection
    from shardmill.tools.inspect.inspection import Inspection
    from shardmill.tools.plan import BuildPlan
    from shardmill.tools.why import Answer
    from shardmill.tools.why.removing import Removed


def plan(recipe: str) -> "BuildPlan":
    from shardmill.tools.plan import make_plan

    with open_session(recipe) as session:
        return make_plan(session.recipe, session.settings, session.progress)


def inspect(folder: Path, **choices: Any) -> "Inspection":
    from shardmill.tools.inspect.inspection import inspect_release

    return inspect_release(folder, **choices)


def diff(old: Path, new: Path) -> "ReleaseDiff":
    from shardmill.tools.diff import compare

    return compare(old, new)


def why(recipe_or_release: str, record: str, workers: int | None = None) -> "Answer":
    from shardmill.tools.why import explain, explain_release

    if (Path(recipe_or_release) / INDEX_FILE).is_file():
        return explain_release(Path(recipe_or_release), record)
    with open_session(recipe_or_release, workers=workers) as session:
        return explain(session.recipe, record, session.settings, session.progress)


def remove(recipe: str, records: Sequence[str], current: bool = False) -> "Removed":
    from shardmill.tools.why.removing import remove_records

    with open_session(recipe) as session:
        return remove_records(session.recipe, records, session.settings, session.progress, current)


def names_release(name: str) -> bool:
    """Whether it is a URL or a folder of a release, and so no recipe."""
    return is_url(name) or (os.path.isdir(name) and locate_release(Path(name)) is not None)


def export_release(release: str, target: str, to: str, **options: Any) -> "Export":
    from shardmill.tools import export

    with contextlib.closing(TerminalProgress()) as progress:
        return export.export_release(release, target, to, progress=progress, **options)


def export_records(recipe: str, target: str, include_withheld: bool = False) -> "Export":
    from shardmill.tools.export import jsonl

    with open_session(recipe) as session:
        return jsonl.export_records(
            session.recipe, target, session.settings, include_withheld, session.progress
        )


def fetch(name: str, folder: Path | None = None, revision: str | None = None) -> "Fetched":
    from shardmill.tools import fetch

    with contextlib.closing(TerminalProgress()) as progress:
        return fetch.fetch(name, folder, revision, progress)


def gc(dry_run: bool, waiting: Callable[[], None], keep: int | None = None) -> "Collection":
    from shardmill.tools.gc import collect

    return collect(Workspace.at(), dry_run, waiting, keep)

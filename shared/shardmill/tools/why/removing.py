"""Puts records on the list of removed ones."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shardmill.base.errors import Rejected, ShardmillError
from shardmill.base.progress import Progress
from shardmill.building.context import Settings, open_context
from shardmill.building.trained_tokenizer import TRAIN_AGAIN
from shardmill.filters.redaction import redacted
from shardmill.filters.removals import REMOVED_FILE, Removal, add_removals, merged
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.job import Job
from shardmill.lanes.piece import jobs_of, redacted_in
from shardmill.lanes.removing import removal_of
from shardmill.recipe.model import Recipe
from shardmill.tools.inspect.funnel import shortened
from shardmill.tools.why.records import Record, find_records, is_as_released


@dataclass(frozen=True)
class Removed:
    file: Path  # the list
    texts: dict[str, str]  # the start of each record, by its place
    new: int  # how many of them the list lacked
    note: str | None


def remove_records(
    recipe: Recipe, places: Sequence[str], settings: Settings, progress: Progress, current: bool = False
) -> Removed:
    """If one record is not found, none is added.

    Lines are those of the release, as `trace` gives them. With `current`, they are those of the files now.
    """
    with open_context(recipe, settings, progress) as context:
        inputs = context.inputs(may_train=False)
        found = {where: find_records(inputs, where) for where in places}
        for where, records in found.items():
            for record in records:
                _refuse_doubtful(inputs, where, record, current)
        jobs = _jobs(inputs)
        entries = [_entry(records, jobs) for records in found.values()]
        texts = {where: _shown(records[0], recipe) for where, records in found.items()}
        new = add_removals(recipe.folders[0], entries)
    note = f"A tokenizer that is trained already stays. If it may have learned their words, {TRAIN_AGAIN}."
    return Removed(recipe.folders[0] / REMOVED_FILE, texts, new, note if recipe.tokenizer.train else None)


def _refuse_doubtful(inputs: Inputs, where: str, record: Record, current: bool) -> None:
    if isinstance(record.value, Rejected):
        raise ShardmillError(
            f"{where} cannot be read ({record.value.reason.replace('_', ' ')}), so no build has it."
        )
    if not current and not is_as_released(inputs, record):
        raise ShardmillError(
            f"{record.extent.file.name} has changed since the release was built, so {where} may now be another "
            f"record. Nothing was removed. It is now:\n  {_shown(record, inputs.recipe)}\n"
            "If that is the one, add --current. If "
            "not, find the record's present line and give that with --current, or restore the file."
        )


def _shown(record: Record, recipe: Recipe) -> str:
    value = redacted(record.value, redacted_in(record.extent.source, recipe))
    return shortened(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def _jobs(inputs: Inputs) -> list[dict[str, Job]]:
    """Each lane's, by source, for each length at which a set splits its conversations."""
    recipe = inputs.recipe
    uses = {(recipe.target(lane), spec.split_at) for spec in recipe.sets.values() for lane in spec.weights}
    uses |= {(lane, None) for lane in recipe.used_lanes}
    return [jobs_of(lane, inputs, split_at) for lane, split_at in uses if inputs.present(lane)]


def _entry(records: list[Record], jobs: list[dict[str, Job]]) -> Removal:
    """The record's hashes in every lane that reads it."""
    return merged(
        removal_of(each.value, each.piece, each.row, [own[source] for own in jobs if source in own])
        for each in records
        for source in [each.extent.source]
    )

"""Builds one lane or some shards alone, for the assets that stand before a release."""

import shutil
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from shardmill.base.digests import file_sha256
from shardmill.base.disk import link_or_copy, scratch_name
from shardmill.base.display import listed
from shardmill.base.errors import ShardmillError
from shardmill.base.progress import Progress
from shardmill.base.store import Store
from shardmill.base.workers import Workers, in_order
from shardmill.building.context import BuildContext, Settings, open_context
from shardmill.building.planner import ReleasePlanner
from shardmill.checks.exclusions import Exclusions
from shardmill.checks.hashes import WRONG_HASH
from shardmill.checks.shard import check_shard
from shardmill.lanes.account import LaneAccount
from shardmill.lanes.inputs import Inputs
from shardmill.layouts.shards import Placement, Unit, write_unit
from shardmill.recipe.model import Recipe
from shardmill.release.findings import Finding, shard_name
from shardmill.release.index import INDEX_FILE, Index, SetRecord, ShardRecord, TokenizerRecord
from shardmill.release.manifest import read_manifest


def build_tokenizer(recipe: Recipe, settings: Settings, progress: Progress) -> Inputs:
    """Trains it, unless that is done. The release is not touched."""
    with open_context(recipe, settings, progress) as context:
        return context.inputs()


def build_lane(
    recipe: Recipe, name: str, settings: Settings, progress: Progress
) -> tuple[Inputs, LaneAccount | None]:
    """The account is None for an optional lane with no data. The release is not touched."""
    target = recipe.target(name)
    with open_context(recipe, settings, progress) as context:
        inputs = context.inputs([target])

        def attempt(workers: Workers) -> LaneAccount:
            lane = ReleasePlanner(inputs, workers, progress).lane_alone(target)
            for _ in lane:
                if lane.wanted is not None and lane.account.tokens >= lane.wanted:
                    break
            return lane.close()

        return inputs, context.with_workers(attempt) if inputs.present(target) else None


@dataclass(frozen=True)
class BuiltShards:
    inputs: Inputs
    sets: dict[str, SetRecord]  # without their shards
    shards: list[ShardRecord]
    findings: list[Finding]
    restored: list[str]  # the release's files that were missing or damaged, and are whole again


def build_shards(
    recipe: Recipe, name: str, keys: Collection[str], settings: Settings, progress: Progress
) -> BuiltShards:
    """The shards go to the store, where the next release finds them. A key is an index, or `val_<n>`."""
    with open_context(recipe, settings, progress) as context:
        inputs = context.inputs()
        return context.with_workers(lambda workers: _build_shards(context, inputs, workers, name, set(keys)))


def check_released_shards(release: Path, name: str, keys: Collection[str]) -> dict[str, list[Finding]]:
    """Leaves out the keys that the release has no shard for. A file that shards share is not hashed whole."""
    index = Index.read(release / INDEX_FILE)
    shards = index.sets[name].shards if name in index.sets else ()
    holders = Counter(file for each in shards for file in each.files.values())
    manifest = read_manifest(release)

    def check(shard: ShardRecord) -> list[Finding]:
        found = check_shard(release, index.tokenizer, index.sets[name], shard, Exclusions()).findings
        if any(not finding.is_note for finding in found):
            return found
        return found + [
            Finding("hash_integrity", file, WRONG_HASH, shard=shard.index)
            for file in shard.files.values()
            if holders[file] == 1 and file_sha256(release / file) != manifest.get(file)
        ]

    return {key: check(shard) for shard in shards if (key := shard_name(shard.index)) in keys}


def _build_shards(
    context: BuildContext, inputs: Inputs, workers: Workers, name: str, keys: set[str]
) -> BuiltShards:
    found: dict[str, tuple[Unit, Placement, int]] = {}

    def find(each: str, unit: Unit, placement: Placement) -> None:
        for position, (index, _) in enumerate(placement.shards):
            if each == name and shard_name(index) in keys:
                found[shard_name(index)] = unit, placement, position

    planner, rebuild = ReleasePlanner(inputs, workers, context.progress), f"`{inputs.recipe.name}_{name}`"
    sets = planner.plan(find)
    if gone := sorted(keys - found.keys()):
        raise ShardmillError(
            f"Set `{name}` has no shard {listed(gone, 5)} with its present inputs. Materialize {rebuild}, "
            "which brings its partitions up to date."
        )
    context.progress.stage("Writing and checking shards")
    units = context.work / "units"
    calls = (
        (unit.only(at), placement.only(at), inputs.store, units, planner.tokenizer, sets[name])
        for unit, placement, at in found.values()
    )
    written, restored = list(in_order(workers, _write_and_check, calls)), []
    for key in _damaged(context.release, name, keys):
        if _damaged(context.release, name, [key]):  # shards may share a file
            restored += _restore(context, inputs, *found[key][:2])
        if _damaged(context.release, name, [key]):
            raise ShardmillError(
                f"Shard {key} is missing or damaged in the release, and cannot be put back alone, since the "
                f"recipe or its inputs have changed. Materialize {rebuild}, which repairs it."
            )
    findings = [finding for _, each in written for finding in each]
    return BuiltShards(inputs, sets, [shard for shard, _ in written], findings, restored)


def _write_and_check(
    unit: Unit, placement: Placement, store: Store, units: Path, tokenizer: TokenizerRecord, record: SetRecord
) -> tuple[ShardRecord, list[Finding]]:
    folder, view = units / unit.key, scratch_name(units / "view")
    (shard,) = placement.records(write_unit(unit, store, folder))
    try:
        for role, path in placement.files.items():
            link_or_copy(folder / role, view / path)
        return shard, check_shard(view, tokenizer, record, shard, Exclusions()).findings
    finally:
        shutil.rmtree(view, ignore_errors=True)


def _damaged(release: Path, name: str, keys: Collection[str]) -> list[str]:
    if not (release / INDEX_FILE).exists():
        return []
    checked = check_released_shards(release, name, keys)
    return [key for key, findings in checked.items() if any(not finding.is_note for finding in findings)]


def _restore(context: BuildContext, inputs: Inputs, unit: Unit, placement: Placement) -> list[str]:
    """Puts back the files whose hashes the release lists. Other bytes would need a new release."""
    folder, manifest = context.work / "units" / unit.key, read_manifest(context.release)
    hashes = write_unit(unit, inputs.store, folder).hashes
    same = {role: path for role, path in placement.files.items() if manifest.get(path) == hashes[role]}
    for role, path in same.items():
        link_or_copy(folder / role, context.release / path)
    return list(same.values())

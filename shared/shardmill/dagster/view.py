"""What the disk holds of a recipe, and the pages and check results that the UI should show for it."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from shardmill.api.history import BuildRecord, LastBuild, RecipeVersions, last_build
from shardmill.base.digests import digest
from shardmill.base.errors import ShardmillError
from shardmill.base.models import Stored
from shardmill.building.context import Workspace
from shardmill.building.history import log, why_stale
from shardmill.building.state import current_check, last_check
from shardmill.dagster import metadata
from shardmill.dagster.outline import Node, Outline
from shardmill.lanes.account import LaneAccount
from shardmill.recipe.model import Recipe
from shardmill.release.findings import CHECKS, Finding, Verdict, shard_name
from shardmill.release.history import Entry
from shardmill.release.index import INDEX_FILE, Index, ShardRecord
from shardmill.release.manifest import MANIFEST_FILE, read_manifest

PREVIEWED_SHARDS = 256  # of one set: a preview reads the shard
ATTEMPT_FILE = "attempt.json"
UNKNOWN = "unknown"
Results = dict[str | None, list[Finding]]  # by partition, and under None for the whole asset


class Attempt(Stored):
    """The last build that Dagster ran."""

    finished: float = 0
    refusal: str = ""  # why it left the release as it was


@dataclass(frozen=True)
class Disk:
    released: LastBuild | None = None
    verdict: Verdict | None = None  # None if a file was touched after the last check
    log: Sequence[Entry] = ()
    built: float = 0  # when the release was last brought up to date
    lost: Finding | None = None  # why there is no release, where there was one
    refusal: str = ""  # of a build since then
    stale: str | None = None  # why the present recipe would not build it

    @classmethod
    def read(cls, recipe: Recipe, workspace: Workspace) -> Self:
        folder, work, attempt, entries = workspace.release(recipe), workspace.work(recipe), Attempt(), []
        with contextlib.suppress(ShardmillError):
            attempt = Attempt.read(work / ATTEMPT_FILE)
        with contextlib.suppress(ShardmillError):  # `stale` says what is wrong with it
            entries = log(recipe, workspace)
        place, released = os.path.relpath(folder, workspace.folder), last_build(recipe, workspace)
        try:
            read_manifest(folder)
            if not released:
                Index.read(folder / INDEX_FILE)
                raise FileNotFoundError(folder)  # it was replaced just now
        except ShardmillError as error:
            cause = f"is not whole. {str(error).rstrip('.')}" if any(folder.glob("*")) else "is missing"
            lost = Finding("hash_integrity", place, cause) if entries or last_check(work) else None
            return cls(log=entries, lost=lost)
        stale: str | None
        try:
            stale = why_stale(recipe, workspace)
        except ShardmillError as error:
            stale = str(error)
        if not (released.record.recipe.releases or stale):  # it was rolled back, or copied into place
            released = replace(released, record=released.record.but(recipe=RecipeVersions.of(recipe)))
        checked, written = current_check(work, folder), (folder / MANIFEST_FILE).stat().st_mtime
        built = max(released.record.finished, written, 0 if attempt.refusal else attempt.finished)
        refusal = attempt.refusal if attempt.finished > built else ""
        return cls(released, checked.verdict if checked else None, entries, built, None, refusal, stale)

    @property
    def faults(self) -> list[Finding]:
        return [self.lost] if self.lost else self.verdict.failures() if self.verdict else []

    @property
    def rolled_back(self) -> bool:
        return bool(self.released and self.log and self.log[0].action == "rollback")

    def repair(self, outline: Outline) -> str:
        """A build leaves a release that was rolled back as it is, damage and all."""
        if self.rolled_back:
            return f"Run `shardmill rollback RECIPE {self.log[0].digest[:12]}` to repair the release."
        return (
            f"Materialize `{outline.built_by}` to {'build it again' if self.lost else 'repair the release'}."
        )

    def held_back(self, outline: Outline) -> str:
        """Why this release must not be published, and what to click."""
        if self.faults:
            return f"{metadata.faults_text(self.faults)}. {self.repair(outline)}"
        return f"{self.stale} To build, materialize `{outline.built_by}`." if self.stale else ""

    def status(self, outline: Outline) -> str:
        """Empty if all is well."""
        rolled_back = "Rolled back. A refresh keeps this release until an input changes."
        refused = self.refusal and f"The last build was held back. {self.refusal}"
        return " ".join(filter(None, [refused, self.held_back(outline), rolled_back * self.rolled_back]))


@dataclass(frozen=True)
class Page:
    """What an asset, or one partition of it, should show."""

    node: Node
    made: BuildRecord  # what it was made from
    code: str | None
    version: str  # of its data
    shown: str  # a digest of what the metadata says, which may change while the data does not
    metadata: Callable[[], dict[str, Any]]  # slow, since a preview reads shards
    partition: str | None = None


@dataclass
class View:
    """A step adds the work that lies in the store, `ahead` of the release."""

    outline: Outline
    disk: Disk
    ahead: list[Page] = field(default_factory=list)
    found: dict[str, Results] = field(default_factory=dict)  # by asset: what checking that work showed

    def pages(self) -> Iterator[Page]:
        """The release's own."""
        if not (released := self.disk.released):
            return
        made, sets = released.record, released.index.sets
        yield from self.inputs(made)
        used = {lane for record in sets.values() for lane in (*record.lanes, *record.spec.weights)}
        yield from self.lanes(made, dict.fromkeys(used))
        for name, record in sets.items():
            yield from self.shards(made, name, record.shards)
        shown = digest([entry.time for entry in self.disk.log[:1]])
        for node in self.outline.every("release"):
            if node.name in sets and not self.disk.faults:  # an event would start the assets downstream
                show = functools.partial(metadata.release, released, node.name, self.disk.log)
                yield Page(node, made, made.recipe.releases.get(node.name), made.digest, shown, show)

    def inputs(self, made: BuildRecord) -> Iterator[Page]:
        """What the lanes are made from."""
        if made.tokenizer and (trained := self.outline.find("tokenizer")):
            show = functools.partial(metadata.tokenizer, made.tokenizer)
            yield Page(trained, made, made.recipe.tokenizer, made.tokenizer.sha256, "", show)
        for node in self.outline.nodes:
            if (
                source := {"source": made.sources, "held_out": made.held_out}.get(node.role, {}).get(
                    node.name
                )
            ):
                yield Page(node, made, None, source.version, "", functools.partial(metadata.source, source))

    def lanes(self, made: BuildRecord, accounts: Mapping[str, LaneAccount | None]) -> Iterator[Page]:
        """A lane shows the release's counts, unless it has been made from something else since."""
        released = self.disk.released
        for node in (node for node in self.outline.every("lane") if node.name in accounts):
            version, account = made.lanes.get(node.name), accounts[node.name]
            homes = [s for s in released.index.sets.values() if node.name in s.lanes] if released else []
            if released and homes and released.record.lanes.get(node.name) == version:
                first = [shard.fingerprint for shard in homes[0].shards if node.name in shard.lanes][:2]
                shown = digest(str(metadata.lane_figures(released, homes, node.name)), first)
                show = functools.partial(metadata.released_lane, released, homes, node.name)
            else:
                shown = digest(account and account.model_dump(mode="json"))
                show = functools.partial(metadata.lane, account)
            yield Page(node, made, made.recipe.lanes.get(node.name), version or UNKNOWN, shown, show)

    def shards(self, made: BuildRecord, name: str, shards: Sequence[ShardRecord]) -> Iterator[Page]:
        if not (node := self.outline.find("shards", name)):
            return
        record = self.disk.released and self.disk.released.index.sets.get(name)
        on_disk = {shard.index: shard for shard in record.shards} if record else {}
        for number, shard in enumerate(shards):
            there = self.disk.released if on_disk.get(shard.index) == shard else None
            show = functools.partial(metadata.shard, there, name, shard, number < PREVIEWED_SHARDS)
            shown, key = digest(bool(there), shard.files["ids"], shard.split), shard_name(shard.index)
            yield Page(node, made, made.recipe.shards.get(name), shard.fingerprint, shown, show, key)

    def results(self, node: Node, partitions: Iterable[str]) -> Results:
        """`partitions` are those that the instance knows."""
        disk, results = self.disk, Results()
        if disk.lost:
            results = {key: [replace(disk.lost, check=c) for c in CHECKS] for key in [*partitions, None]}
        elif disk.released and disk.verdict and (record := disk.released.index.sets.get(node.name)):
            results[None] = disk.verdict.findings.get(node.name, [])
            if node.role == "shards":
                placed = by_shard(record.shards, results[None])
                results = {**by_partition(record.shards, placed), None: placed}
        for partition, found in self.found.get(node.asset, {}).items():
            results[partition] = list(dict.fromkeys([*results.get(partition, []), *found]))
        return results


def hub_page(outline: Outline, release: str, when: float, entries: dict[str, Any]) -> Page:
    return Page(outline.hub, BuildRecord.bare(release, when), outline.hub.version, release, "", entries.copy)


def by_partition(shards: Iterable[ShardRecord], findings: Iterable[Finding]) -> Results:
    grouped = defaultdict(list)
    for finding in findings:
        grouped[finding.shard].append(finding)
    return {shard_name(shard.index): grouped[shard.index] for shard in shards}


def by_shard(shards: Sequence[ShardRecord], findings: Sequence[Finding]) -> list[Finding]:
    """The shards' findings. A fault in a whole file counts against its shards, unless it was traced to one."""
    placed = [finding for finding in findings if finding.shard is not None]
    failed, holders = {f.shard for f in placed if not f.is_note}, defaultdict(list)
    for shard in shards:
        for file in shard.files.values():
            holders[file].append(shard.index)
    for finding in findings:
        if finding.shard is None and not finding.is_note and failed.isdisjoint(holders[finding.file]):
            placed += map(finding.at, holders[finding.file])
    return placed

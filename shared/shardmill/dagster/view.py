"""The pages and check results that the UI should show for what the disk holds of a recipe."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from shardmill.api.last_build import BuildRecord
from shardmill.api.status import Status
from shardmill.api.steps import Work
from shardmill.base.digests import digest
from shardmill.dagster import metadata
from shardmill.dagster.outline import Node, Outline
from shardmill.layouts.report import LaneFigures
from shardmill.release.findings import CHECKS, Finding, failures, faults_text, shard_name
from shardmill.release.index import ShardRecord

PREVIEWED_SHARDS = 256  # of one set: a preview reads the shard
UNKNOWN = "unknown"
Results = dict[str | None, list[Finding]]  # by partition, and under None for the whole asset


@dataclass(frozen=True)
class Page:
    """What an asset, or one partition of it, should show."""

    node: Node
    made: BuildRecord  # what it was made from
    code: str | None
    version: str  # of its data
    shown: str  # a digest of what the metadata says, which may change while the data does not
    figures: Callable[[], dict[str, Any]]
    partition: str | None = None
    preview: Callable[[], str] | None = None  # slow, since it reads shards

    def metadata(self) -> dict[str, Any]:
        return self.figures() | ({"preview": metadata.Md(self.preview())} if self.preview else {})


@dataclass
class View:
    """A step adds the work that lies in the store, `ahead` of the release."""

    outline: Outline
    disk: Status
    ahead: list[Page] = field(default_factory=list)
    found: dict[str, Results] = field(default_factory=dict)  # by asset: what checking that work showed

    @property
    def repair(self) -> str:
        """A build leaves a release that was rolled back as it is, damage and all."""
        if self.disk.rolled_back:
            return f"Run `shardmill rollback RECIPE {self.disk.log[0].digest[:12]}` to repair the release."
        aim = "build it again" if self.disk.lost else "repair the release"
        return f"Materialize `{self.outline.built_by}` to {aim}."

    @property
    def held_back(self) -> str:
        """Why this release must not be published, and what to click."""
        if self.disk.faults:
            return f"{faults_text(self.disk.faults)}. {self.repair}"
        return (
            f"{self.disk.stale} To build, materialize `{self.outline.built_by}`." if self.disk.stale else ""
        )

    @property
    def status(self) -> str:
        """Empty if all is well."""
        rolled_back = "Rolled back. A refresh keeps this release until an input changes."
        refused = self.disk.refusal and f"The last build was held back. {self.disk.refusal}"
        return " ".join(filter(None, [refused, self.held_back, rolled_back * self.disk.rolled_back]))

    def pages(self) -> Iterator[Page]:
        """The release's own."""
        disk = self.disk
        if not disk.released:
            return
        made, sets = disk.released.record, disk.released.index.sets
        used = dict.fromkeys(
            lane for record in sets.values() for lane in (*record.lanes, *record.spec.weights)
        )
        yield from self.pages_of(Work(made, used, {name: record.shards for name, record in sets.items()}))
        shown = digest([entry.time for entry in disk.log[:1]])
        for node in self.outline.every("release"):
            if node.name in sets and not disk.faults:  # an event would start the assets downstream
                code, show = made.recipe.releases.get(node.name), partial(metadata.release, disk, node.name)
                yield Page(
                    node, made, code, made.digest, shown, show, preview=partial(disk.preview, node.name)
                )

    def pages_of(self, work: Work) -> Iterator[Page]:
        """Those of the assets that stand before a release."""
        made = work.made
        if made.tokenizer and (trained := self.outline.find("tokenizer")):
            show = partial(metadata.tokenizer, made.tokenizer)
            yield Page(trained, made, made.recipe.tokenizer, made.tokenizer.sha256, "", show)
        for node in self.outline.nodes:
            summaries = {"source": made.sources, "held_out": made.held_out}.get(node.role, {})
            if source := summaries.get(node.name):
                yield Page(node, made, None, source.version, "", partial(metadata.source, source))
        yield from self._lanes(made, work.lanes)
        for name, shards in work.shards.items():
            yield from self.shards(made, name, shards)

    def _lanes(self, made: BuildRecord, lanes: Mapping[str, LaneFigures | None]) -> Iterator[Page]:
        """A lane shows the release's counts, unless it has been made from something else since."""
        released = self.disk.released
        for node in (node for node in self.outline.every("lane") if node.name in lanes):
            name, version, preview, first = node.name, made.lanes.get(node.name), None, []
            home = released and next((s for s in released.index.sets.values() if name in s.lanes), None)
            if released and home and released.record.lanes.get(name) == version:
                entries = metadata.released_lane(self.disk, name)
                preview = partial(self.disk.preview, home.name, name)
                first = [shard.fingerprint for shard in home.shards if name in shard.lanes][:2]
            else:
                entries = metadata.lane(name, lanes[name])
            code, shown = made.recipe.lanes.get(name), digest(str(entries), first)
            yield Page(node, made, code, version or UNKNOWN, shown, entries.copy, preview=preview)

    def shards(self, made: BuildRecord, name: str, shards: Sequence[ShardRecord]) -> Iterator[Page]:
        if not (node := self.outline.find("shards", name)):
            return
        record, code = (
            self.disk.released and self.disk.released.index.sets.get(name),
            made.recipe.shards.get(name),
        )
        on_disk = {shard.index: shard for shard in record.shards} if record else {}
        for number, shard in enumerate(shards):
            there = on_disk.get(shard.index) == shard
            shown, show = (
                digest(there, shard.files["ids"], shard.split),
                partial(metadata.shard, shard, there),
            )
            has_preview = there and number < PREVIEWED_SHARDS
            preview = partial(self.disk.preview, name, shard=shard.index) if has_preview else None
            yield Page(node, made, code, shard.fingerprint, shown, show, shard_name(shard.index), preview)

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
    failed, holders = {f.shard for f in failures(placed)}, defaultdict(list)
    for shard in shards:
        for file in shard.files.values():
            holders[file].append(shard.index)
    for finding in failures(findings):
        if finding.shard is None and failed.isdisjoint(holders[finding.file]):
            placed += map(finding.at, holders[finding.file])
    return placed

"""Runs every check on a release's folder. It needs no recipe and no store."""

import functools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from shardmill.base.workers import Workers
from shardmill.checks.exclusions import Duplicates, Exclusions, exclusions_from
from shardmill.checks.fidelity import Sources, check_comparisons
from shardmill.checks.hashes import Hashing, refuse_escapes
from shardmill.checks.reports import ReportCache
from shardmill.checks.shard import ShardReport, check_shard, compare_shard
from shardmill.layouts import layout_of
from shardmill.release.findings import Finding, Verdict
from shardmill.release.index import INDEX_FILE, Counts, Index, SetRecord, ShardRecord, lane_totals
from shardmill.release.manifest import release_digest


@dataclass
class SetReport:
    """What reading a set's shards showed."""

    findings: list[Finding] = field(default_factory=list)
    counted: dict[int, dict[str, Counts]] = field(default_factory=dict)  # by shard and lane
    compared: Counter[str] = field(default_factory=Counter)

    def add(self, shard: ShardRecord, report: ShardReport) -> None:
        self.findings += report.findings
        self.counted.setdefault(shard.index, {}).update(report.counted)
        self.compared.update(report.compared)


def check_release(
    folder: Path, workers: Workers, reports: dict[str, SetReport] | None = None, hashed: Collection[str] = ()
) -> Verdict:
    """Raises `ShardmillError` if the index or MANIFEST.sha256 cannot be used at all.

    Everything is read, unless a build passes the `reports` of the shards and the files that it has `hashed`.
    """
    refuse_escapes(folder)
    hashing, index = Hashing(folder, workers, hashed), Index.read(folder / INDEX_FILE)
    digest, reports = release_digest(folder), reports or check_shards(folder, index, workers)
    findings = {
        name: [
            *reports[name].findings,
            *_check_accounts(record, lane_totals(reports[name].counted.values())),
            *layout_of(record).check_set(folder, index, record, reports[name].counted),
            *check_comparisons(index, record),
        ]
        for name, record in index.sets.items()
    }
    owners = {
        file: name for name, r in index.sets.items() for shard in r.shards for file in shard.files.values()
    }
    for finding in hashing.findings():
        for name in [owners[finding.file]] if finding.file in owners else findings:
            findings[name].append(finding)
    return Verdict(digest, findings)


def check_shards(
    folder: Path,
    index: Index,
    workers: Workers,
    sources: Sources | None = None,
    cache: ReportCache | None = None,
) -> dict[str, SetReport]:
    """Validation shards come first, since training shards are searched for their documents."""

    def read(
        record: SetRecord, split: str, exclusions: Exclusions
    ) -> Iterator[tuple[ShardRecord, ShardReport]]:
        shards = [shard for shard in record.shards if shard.split == split]
        # A shard's check reads the layout's switches, and none of its figures, which grow with the set.
        bare = record.but(shards=(), details={k: v for k, v in record.details.items() if isinstance(v, bool)})
        given = folder, index.tokenizer, bare
        checks = [functools.partial(check_shard, *given, exclusions=exclusions, sources=sources)]
        if sources and 2 * len(shards) <= workers.count:  # or half of the workers would wait
            checks = [
                functools.partial(checks[0], sources=None),
                functools.partial(compare_shard, *given, sources=sources),
            ]
        reports = (cache or ReportCache()).reports(workers, [*checks], bare, shards, exclusions)
        return zip((shard for shard in shards for _ in checks), reports, strict=True)

    validation = {
        name: list(read(record, "validation", exclusions_from([], [], index)))
        for name, record in index.sets.items()
    }
    found = {name: SetReport() for name in index.sets}
    for name, record in index.sets.items():
        own, others = (
            [report.hashed_documents for each in names for _, report in validation.get(each, [])]
            for names in ([name], record.spec.exclude_validation_of)
        )
        for shard, report in validation[name]:
            found[name].add(shard, report)
        duplicates = Duplicates(record)
        for shard, report in read(record, "train", exclusions_from(own, others, index)):
            found[name].add(shard, report)
            found[name].findings += duplicates.check(shard, report.hashed_documents)
    return found


def _check_accounts(record: SetRecord, counted: dict[str, Counts]) -> Iterator[Finding]:
    for name, lane in record.lanes.items():
        account, found = lane.account, counted.get(name, Counts())
        if account.records + account.extra_parts + account.repeated != account.documents + sum(
            account.dropped.values()
        ):
            yield Finding(
                "token_counts", INDEX_FILE, f"loses documents of `{name}`: read is not kept plus dropped"
            )
        if not lane.absent and (found.documents, found.tokens) != (account.documents, account.written):
            yield Finding(
                "token_counts",
                INDEX_FILE,
                f"accounts for {account.documents:,} documents and {account.written:,} tokens of `{name}`, "
                f"but the shards hold {found.documents:,} and {found.tokens:,}",
            )

"""Keeps the reports of shards that passed, so that a refresh reads only the shards that are new or were touched."""

import contextlib
import io
import pickle
import zipfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from shardmill.base.digests import bytes_digest, digest, engine_sha256
from shardmill.base.disk import write_whole
from shardmill.base.workers import Pickled, Workers, in_order
from shardmill.checks.exclusions import DocumentHashes, Exclusions
from shardmill.checks.shard import ShardReport
from shardmill.release.findings import Finding
from shardmill.release.index import Counts, SetRecord, ShardRecord

# These grow with a refresh, and no shard's check reads them.
_UNREAD = {"lanes": {"__all__": {"account", "funnel", "fates", "weight", "compared"}}}


class ReportCache:
    def __init__(self, folder: Path | None = None, untouched: Collection[str] = (), inputs: str = "") -> None:
        """Without a `folder` nothing is kept. `untouched` are the files that are as the last check saw them.

        `inputs` is a digest of whatever else the checks read: the tokenizer, held-out texts and lanes' options.
        """
        self._folder, self._untouched, self._inputs = folder, untouched, inputs
        self._used: set[Path | None] = set()

    def reports(
        self,
        workers: Workers,
        checks: list[Callable[[ShardRecord], ShardReport]],
        record: SetRecord,
        shards: list[ShardRecord],
        exclusions: Exclusions,
    ) -> Iterator[ShardReport]:
        """For each shard, the report of each of `checks`. Those know the `record` and the `exclusions`."""
        rules = record.model_dump(mode="json", exclude=_UNREAD), bytes_digest(pickle.dumps(exclusions))
        common, shared = digest(engine_sha256(), self._inputs, rules, len(checks)), list(map(Pickled, checks))
        calls = [
            (
                check,
                shard,
                self._folder and self._folder / digest(common, number, shard.model_dump()),
                all(file in self._untouched for file in shard.files.values()),
            )
            for shard in shards
            for number, check in enumerate(shared)
        ]
        self._used.update(path for _, _, path, _ in calls)
        return in_order(workers, _report, calls)

    def discard_others(self) -> None:
        for path in self._folder.glob("*") if self._folder else ():
            if path not in self._used:
                path.unlink()


def _report(
    check: Callable[[ShardRecord], ShardReport], shard: ShardRecord, path: Path | None, trusted: bool
) -> ShardReport:
    if path and trusted:
        with contextlib.suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
            return _load(path)
    report = check(shard)
    if path and all(finding.is_note for finding in report.findings):
        _save(path, report)
    return report


def _save(path: Path, report: ShardReport) -> None:
    counted, file = {lane: counts.model_dump() for lane, counts in report.counted.items()}, io.BytesIO()
    arrays: dict[str, Any] = {
        name: np.concatenate(parts) for name, parts in vars(report.hashed_documents).items() if parts
    }
    arrays["summary"] = np.frombuffer(orjson.dumps([report.findings, report.compared, counted]), np.uint8)
    np.savez(file, **arrays)
    write_whole(path, [file.getbuffer()])


def _load(path: Path) -> ShardReport:
    with np.load(path, allow_pickle=False) as arrays:
        findings, compared, counted = orjson.loads(arrays["summary"].tobytes())
        hashes = {each.name: [arrays[each.name]] for each in fields(DocumentHashes) if each.name in arrays}
    return ShardReport(
        findings=[Finding(**finding) for finding in findings],
        compared=compared,
        counted={lane: Counts(**counts) for lane, counts in counted.items()},
        hashed_documents=DocumentHashes(**hashes),
    )

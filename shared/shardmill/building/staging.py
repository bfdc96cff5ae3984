"""Lays out a new release in a folder beside the old one, checks it, and sends it to the disk."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from shardmill.base.digests import bytes_digest, digest
from shardmill.base.disk import flush
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.base.workers import Workers
from shardmill.building.context import BuildContext
from shardmill.building.state import passed_check
from shardmill.building.units import ShardCache
from shardmill.checks.fidelity import Sources
from shardmill.checks.release import SetReport, check_release, check_shards
from shardmill.checks.reports import ReportCache
from shardmill.lanes.inputs import Inputs
from shardmill.layouts.assembly import DataFile, add_files, finish
from shardmill.release.findings import Verdict
from shardmill.release.index import Comparison, Index, SetRecord
from shardmill.release.manifest import files_in
from shardmill.release.recipe import RECIPE_FILE, ResolvedRecipe

FLUSHED_PER_TASK = 64


@dataclass(frozen=True)
class Draft:
    """A release whose files are written, and not yet in one folder."""

    index: Index
    lock: Lock
    units: ShardCache
    copies: dict[str, bytes]  # the tokenizer's files, and the like
    fates: dict[str, DataFile]


def stage(
    draft: Draft, folder: Path, context: BuildContext, inputs: Inputs, workers: Workers
) -> tuple[Index, Verdict]:
    """The index that it returns says how much of each lane was compared with its source."""
    index, lock, units, copies = draft.index, draft.lock, draft.units, draft.copies
    data = units.files()
    # Asked before any new link is made, since a link changes a file's ctime.
    untouched = _same_files(data, context.release) if passed_check(context) else set()
    files: list[tuple[str, DataFile | bytes]] = [
        *copies.items(),
        *draft.fates.items(),
        (LOCK_FILE, lock.to_json()),
        (RECIPE_FILE, ResolvedRecipe.of(context.recipe).to_json()),
        *((name, DataFile(path, "")) for name, path in data.items()),  # hashed while the checks run
    ]
    hashes = add_files(folder, files)
    linked = _same_files(data, folder)  # all, unless the store is on another disk
    sources = Sources.of(inputs, folder / LOCK_FILE)
    contents = digest(sources.digest, {name: bytes_digest(content) for name, content in copies.items()})
    cache = ReportCache(context.work / "reports", untouched & linked, contents)
    reports = check_shards(folder, index, workers, sources, cache)
    # So that a power cut cannot tear a release. The disk has been taking the workers' files since they wrote them.
    paths, step = [f"{folder}/{name}" for name in sorted(linked)], FLUSHED_PER_TASK
    flushing = [workers.submit(flush, paths[at : at + step]) for at in range(0, len(paths), step)]
    index = index.but(sets={name: _compared(record, reports[name]) for name, record in index.sets.items()})
    finish(folder, index, lock, hashes | units.hashes())
    verdict = check_release(folder, workers, reports, linked & (untouched | units.fresh_files()))
    flush(folder / name for name in files_in(folder) if name not in linked)
    for task in flushing:
        task.result()
    flush(parent for parent, _, _ in os.walk(folder))
    if verdict.passed:
        cache.discard_others()
    return index, verdict


def _same_files(files: dict[str, Path], folder: Path) -> set[str]:
    same = set()
    for name, path in files.items():
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samefile(path, f"{folder}/{name}"):
                same.add(name)
    return same


def _compared(record: SetRecord, report: SetReport) -> SetRecord:
    lanes = {
        name: lane.but(compared=Comparison(documents=report.compared[name], shards=record.lane_digest(name)))
        for name, lane in record.lanes.items()
    }
    return record.but(lanes=lanes)

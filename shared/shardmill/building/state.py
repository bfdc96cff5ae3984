"""What the store remembers of a release: the last check of it, and the pieces that `gc` must keep."""

import os
from pathlib import Path

from shardmill.base.digests import digest, stamp
from shardmill.base.disk import write_whole
from shardmill.base.errors import ShardmillError
from shardmill.base.models import Stored
from shardmill.building.context import BuildContext
from shardmill.lanes.inputs import Inputs
from shardmill.release.findings import Finding, Verdict
from shardmill.release.manifest import files_in
from shardmill.sources.pieces import cut_key

CHECK_RECORD_FILE = "seal.json"


class CheckRecord(Stored):
    inputs: str
    stamps: str
    digest: str
    findings: dict[str, list[Finding]]

    @property
    def verdict(self) -> Verdict:
        return Verdict(self.digest, self.findings)


def stamps_of(release: Path) -> str:
    return digest([[ascii(name), stamp((release / name).lstat())] for name in files_in(release)])


def record_check(work: Path, release: Path, inputs: str, verdict: Verdict) -> None:
    checked = CheckRecord(
        inputs=inputs, stamps=stamps_of(release), digest=verdict.digest, findings=verdict.findings
    )
    write_whole(work / CHECK_RECORD_FILE, [checked.to_json()])


def last_check(work: Path) -> CheckRecord | None:
    try:
        return CheckRecord.read(work / CHECK_RECORD_FILE)
    except ShardmillError:
        return None


def current_check(work: Path, release: Path) -> CheckRecord | None:
    """None unless every file of the release is untouched since the checks read it."""
    checked = last_check(work)
    try:
        return checked if checked and checked.stamps == stamps_of(release) else None
    except OSError:
        return None


def passed_check(context: BuildContext) -> CheckRecord | None:
    """The last check, if it passed and no file of the release has been touched since."""
    checked = None if context.settings.recheck else current_check(context.work, context.release)
    return checked if checked and checked.verdict.passed else None


GC_ROOTS_FILE = "needs.json"


class GcRoots(Stored):
    release: str  # its folder, relative to the store's home
    pieces: list[str]
    cuts: list[str] | None = None  # the keys of the memos that list each file's pieces


def record_gc_roots(context: BuildContext, inputs: Inputs, pieces: list[str]) -> None:
    place = os.path.relpath(context.release, context.settings.workspace.home)
    cuts = [cut_key(each.file, each.reading) for own in inputs.extents.values() for each in own]
    write_whole(context.work / GC_ROOTS_FILE, [GcRoots(release=place, pieces=pieces, cuts=cuts).to_json()])

"""The steps of a build, one at a time, for a front that shows each of them."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardmill.api.last_build import BuildRecord, RecipeVersions, SourceSummary
from shardmill.api.results import Release
from shardmill.api.session import Session
from shardmill.api.status import ATTEMPT_FILE, Attempt
from shardmill.base.disk import write_whole
from shardmill.base.errors import ShardmillError
from shardmill.building import partial
from shardmill.building.release import recheck
from shardmill.building.shrinking import Shrank
from shardmill.building.state import current_check, record_check
from shardmill.layouts import LAYOUTS
from shardmill.layouts.report import LaneFigures
from shardmill.recipe.publish import shown_url
from shardmill.recipe.source import SourceSpec
from shardmill.release.findings import Finding, faults_text
from shardmill.release.index import INDEX_FILE, ShardRecord
from shardmill.sources.listing import describe_source, list_source


@dataclass(frozen=True)
class Work:
    """What a step left in the store, where the next release finds it."""

    made: BuildRecord
    lanes: Mapping[str, LaneFigures | None] = field(default_factory=dict)  # None for one with no data
    shards: Mapping[str, Sequence[ShardRecord]] = field(default_factory=dict)  # by set
    findings: Sequence[Finding] = ()
    restored: Sequence[str] = ()  # the release's files that were damaged, and are whole again


def origin_of(source: SourceSpec) -> str:
    paths = [shown_url(path) if "://" in path and not source.on_hub else path for path in source.path]
    return ", ".join(filter(None, [*(paths or [describe_source(source)]), source.config, source.split]))


def shard_checks(layout: str) -> tuple[str, ...]:
    """The checks that have a meaning for one shard."""
    return LAYOUTS[layout].shard_checks


def list_files(session: Session, name: str, source: SourceSpec) -> SourceSummary:
    return SourceSummary.of(list_source(name, source, session.recipe, session.workspace.store))


def train_tokenizer(session: Session) -> Work:
    versions, started = RecipeVersions.of(session.recipe), time.time()
    inputs = partial.build_tokenizer(session.recipe, session.settings, session.progress)
    return Work(BuildRecord.of(inputs, versions, started))


def tokenize_lane(session: Session, name: str) -> Work:
    versions, started, target = RecipeVersions.of(session.recipe), time.time(), session.recipe.target(name)
    session.progress.stage(f"Tokenizing {target}")
    inputs, account = partial.build_lane(session.recipe, name, session.settings, session.progress)
    lanes = dict.fromkeys([target, name], LaneFigures.of(account) if account else None)
    return Work(BuildRecord.of(inputs, versions, started), lanes)


def write_shards(session: Session, name: str, keys: Sequence[str]) -> Work:
    """Writes and checks some shards of a set, and restores those that are damaged in the release."""
    recipe, versions, started = session.recipe, RecipeVersions.of(session.recipe), time.time()
    work, folder = session.workspace.work(recipe), session.workspace.release(recipe)
    checked = current_check(work, folder)
    built = partial.build_shards(recipe, name, keys, session.settings, session.progress)
    if checked and not built.restored:  # a new hard link changes a file's ctime, and none of its bytes
        record_check(work, folder, checked.inputs, checked.verdict)
    elif (folder / INDEX_FILE).exists():
        check_release(session)
    lanes: dict[str, LaneFigures | None] = {}
    for record in reversed(built.sets.values()):  # a lane shows the counts of its first set
        lanes = dict.fromkeys(record.spec.weights) | lanes
        lanes |= {lane: LaneFigures.of(each.account) for lane, each in record.lanes.items()}
    made = BuildRecord.of(built.inputs, versions, started)
    return Work(made, lanes, {name: built.shards}, built.findings, built.restored)


class Tried(NamedTuple):
    release: Release | None  # None if the build stopped before its checks
    refusal: str  # why the release was left as it was


def try_build(session: Session, how_to_allow_shrink: str) -> Tried:
    """Raises nothing. A refusal is kept for `Status`, since nobody may be reading the log."""
    release, refusal = None, ""
    try:
        release = session.build()
        if not (release.passed or release.held):
            refusal = f"{faults_text(release.verdict.failures())}. The previous release was kept."
    except ShardmillError as error:
        refusal = f"{error} {how_to_allow_shrink}" if isinstance(error, Shrank) else str(error)
    with contextlib.suppress(OSError):  # a full disk may be the very cause
        attempt = Attempt(finished=time.time(), refusal=refusal)
        write_whole(session.workspace.work(session.recipe) / ATTEMPT_FILE, [attempt.to_json()])
    return Tried(release, refusal)


def check_release(session: Session) -> None:
    """Reads the release as it is, and keeps the result for `Status`."""
    session.progress.stage("Checking the release")
    recheck(session.recipe, session.settings, session.progress)


def check_shards(session: Session, name: str, keys: Sequence[str]) -> dict[str, list[Finding]]:
    """Reads only these shards of the release, and keeps no result. A key with no shard is left out."""
    return partial.check_released_shards(session.workspace.release(session.recipe), name, keys)

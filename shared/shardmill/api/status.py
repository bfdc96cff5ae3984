"""What the disk holds of a recipe's release, for a front that runs unattended. Nothing here changes it."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from shardmill.api.last_build import LastBuild, RecipeVersions, last_build
from shardmill.api.session import Session
from shardmill.base.errors import ShardmillError
from shardmill.base.models import Stored
from shardmill.building.history import why_stale
from shardmill.building.state import current_check, last_check, stamps_of
from shardmill.layouts.report import Report
from shardmill.release.findings import Finding, Verdict
from shardmill.release.index import INDEX_FILE, Index
from shardmill.release.log import Entry
from shardmill.release.manifest import MANIFEST_FILE, read_manifest
from shardmill.tools import publish
from shardmill.tools.inspect.samples import preview_markdown

ATTEMPT_FILE = "attempt.json"


class Attempt(Stored):
    """The last build that ran unattended."""

    finished: float = 0
    refusal: str = ""  # why it left the release as it was


@dataclass(frozen=True)
class Status:
    released: LastBuild | None = None
    verdict: Verdict | None = None  # None if a file was touched after the last check
    log: Sequence[Entry] = ()
    built: float = 0  # when the release was last brought up to date
    lost: Finding | None = None  # why there is no release, where there was one
    refusal: str = ""  # of a build since then
    stale: str | None = None  # why the present recipe would not build it

    @classmethod
    def of(cls, session: Session) -> Self:
        recipe, workspace = session.recipe, session.workspace
        folder, work, attempt, log = workspace.release(recipe), workspace.work(recipe), Attempt(), []
        with contextlib.suppress(ShardmillError):
            attempt = Attempt.read(work / ATTEMPT_FILE)
        with contextlib.suppress(ShardmillError):  # `stale` says what is wrong with it
            log = session.log()
        try:
            read_manifest(folder)
            if not (released := last_build(recipe, workspace)):
                Index.read(folder / INDEX_FILE)
                raise FileNotFoundError(folder)  # it was replaced just now
        except ShardmillError as error:
            cause = f"is not whole. {str(error).rstrip('.')}" if any(folder.glob("*")) else "is missing"
            lost = Finding("hash_integrity", os.path.relpath(folder, workspace.folder), cause)
            return cls(log=log, lost=lost if log or last_check(work) else None)
        try:
            stale = why_stale(recipe, workspace)
        except ShardmillError as error:
            stale = str(error)
        if not (released.record.recipe.releases or stale):  # it was rolled back, or copied into place
            released = replace(released, record=released.record.but(recipe=RecipeVersions.of(recipe)))
        checked, written = current_check(work, folder), (folder / MANIFEST_FILE).stat().st_mtime
        built = max(released.record.finished, written, 0 if attempt.refusal else attempt.finished)
        refusal = attempt.refusal if attempt.finished > built else ""
        verdict = checked.verdict if checked else None
        return cls(released, verdict, log, built, None, refusal, stale)

    @property
    def faults(self) -> list[Finding]:
        return [self.lost] if self.lost else self.verdict.failures() if self.verdict else []

    @property
    def rolled_back(self) -> bool:
        return bool(self.released and self.log and self.log[0].action == "rollback")

    # What follows needs a release.

    @cached_property
    def report(self) -> Report:
        assert self.released
        return Report(self.released.index)

    def stamps(self) -> str:
        """Changes when any file of the release is touched."""
        assert self.released
        return stamps_of(self.released.folder)

    def preview(self, set_name: str, lane: str | None = None, shard: int | None = None) -> str:
        """Samples, in Markdown. It reads shards."""
        assert self.released
        count = 2 if shard is None else 1
        return preview_markdown(self.released.folder, set_name, lane=lane, shard=shard, count=count)


def published_digest(session: Session) -> str | None:
    """That of the local release which every destination holds. It asks them."""
    return publish.published_digest(session.recipe, session.workspace)


def no_destination(session: Session) -> str | None:
    """What to tell the user if the recipe has nowhere to publish."""
    return None if session.recipe.publish.destinations else publish.no_destination(session.recipe)

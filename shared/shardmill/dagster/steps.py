"""What every step needs: the recipe as it is now, where to work, and a way for progress and errors to the log."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import dagster as dg
from pydantic import Field

from shardmill.api.recipes import RecipeLike
from shardmill.api.session import Session, Workspace, open_session
from shardmill.base.disk import locked
from shardmill.base.display import printable
from shardmill.base.errors import ShardmillError
from shardmill.base.progress import Progress
from shardmill.dagster.outline import Deps, Node, Outline

LOG_SECONDS = 4
Activity = Literal["building", "publishing"]


class Compute(dg.ConfigurableResource):
    """The resource `shardmill`."""

    workers: int | None = Field(
        None, description="Worker processes. Default: SHARDMILL_WORKERS, or one a core."
    )
    scheduler: str | None = Field(
        None, description="A Dask scheduler's address. Default: SHARDMILL_SCHEDULER."
    )
    locked: bool = Field(False, description="Use exactly the inputs in the release's lock.")
    allow_shrink: bool = Field(False, description="Go on though a lane or a held-out text lost over a tenth.")

    def settings(self) -> dict[str, Any]:
        workers = os.environ.get("SHARDMILL_WORKERS") or "0"
        if not workers.isdecimal():
            raise ShardmillError(f"SHARDMILL_WORKERS must be a whole number, not {workers!r}.")
        return {
            "workers": self.workers or int(workers) or None,
            "scheduler": self.scheduler or os.environ.get("SHARDMILL_SCHEDULER"),
            "locked": self.locked,
            "allow_shrink": self.allow_shrink,
        }


class Busy(Exception):
    """A step is at work."""


@dataclass(frozen=True)
class Pipeline:
    """One recipe in a code location."""

    source: RecipeLike
    workspace: Workspace
    deps: Deps
    outline: Outline  # as the UI has it, which an edit does not change until a reload

    def open(self, progress: Progress | None = None, **settings: Any) -> AbstractContextManager[Session]:
        return open_session(self.source, self.workspace.folder, progress or Progress(), **settings)


def lock_file(session: Session, activity: Activity) -> Path:
    """A step holds it until it has reported. Unlike a run's status, it does not outlive a crash."""
    return session.workspace.home / f"{session.workspace.work(session.recipe).name}.{activity}"


def unless_busy(lock: Path) -> AbstractContextManager[None]:
    def refuse() -> None:
        raise Busy

    return locked(lock, waiting=refuse)


def is_held(lock: Path) -> bool:
    try:
        with unless_busy(lock) if lock.exists() else contextlib.nullcontext():
            return False
    except Busy:
        return True


@dataclass(frozen=True)
class Step:
    context: dg.AssetExecutionContext
    session: Session
    outline: Outline  # of the recipe as it is now
    node: Node

    def say(self, text: str) -> None:
        self.session.progress.say(text)


@contextlib.contextmanager
def open_step(pipeline: Pipeline, node: Node, context: dg.AssetExecutionContext) -> Iterator[Step]:
    progress = LoggedProgress(context.log)
    with as_failure(), pipeline.open(progress, **context.resources.shardmill.settings()) as session:
        outline = Outline.of(session.recipe, session.workspace, pipeline.deps)
        now = outline.find(node.role, node.name)
        if not now or now.asset != node.asset:
            raise ShardmillError(f"The recipe no longer has `{node.asset}`. Reload the definitions.")
        if outline != pipeline.outline:
            progress.say(
                "Note: the recipe was edited, and this run follows the edit. Reload the definitions."
            )
        lock = lock_file(session, "publishing" if node.role == "hub" else "building")
        with locked(lock, waiting=lambda: progress.stage(f"Waiting for another step of `{outline.name}`")):
            yield Step(context, session, outline, now)


@contextlib.contextmanager
def as_failure() -> Iterator[None]:
    """Shows a user's mistake as the run's failure, without the engine's traceback."""
    try:
        yield
    except ShardmillError as error:
        raise dg.Failure(printable(str(error)), allow_retries=False) from None


class LoggedProgress(Progress):
    """Logs each stage, and repeats it with the figures every few seconds, less often as the hours pass."""

    def __init__(self, log: dg.DagsterLogManager) -> None:
        super().__init__()
        self._log, self._stage, self._figures = log, "Starting", ""
        self._stage_started, self._closed = self.started, threading.Event()
        self._thread = threading.Thread(target=self._repeat, daemon=True)

    def advanced(self, lane: str) -> None:
        self._figures = f"{self.fraction:.0%}, {self.status()} ({lane})"
        self._start()

    def stage(self, text: str) -> None:
        self._stage, self._figures, self._stage_started = text, "", time.monotonic()
        self.say(f"{text}.")
        if self._stage_started - self.started > 1:
            self._start()

    def say(self, text: str) -> None:
        self._log.info(printable(text))

    def close(self) -> None:
        self._closed.set()
        if self._thread.ident:
            self._thread.join()

    def _start(self) -> None:
        """Not at once, since workers start faster before there is a thread."""
        if not self._thread.ident:
            self._thread.start()

    def _repeat(self) -> None:
        while not self._closed.wait(max(LOG_SECONDS, min(60, (time.monotonic() - self.started) / 60))):
            self.say(
                f"{self._stage}: {self._figures or f'{time.monotonic() - self._stage_started:.0f} s so far'}"
            )

"""Keeps the workers just ahead of a lane."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from shardmill.base.errors import ShardmillError
from shardmill.base.store import PieceAccount, Store
from shardmill.base.workers import Workers
from shardmill.lanes.fitting import Fit
from shardmill.lanes.held_out import HeldOutMatcher
from shardmill.lanes.job import Job
from shardmill.lanes.order import PieceRef
from shardmill.lanes.piece import tokenize_piece
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats.base import PieceRange
from shardmill.sources.pieces import SMALL_PER_TASK, is_small, known_digest, note_digest

AHEAD_PER_WORKER = 8  # tasks

Work = tuple[Job, InputFile, Reading, PieceRange]
Answer = tuple[str, bool] | ShardmillError  # the piece's digest, and whether it had to be tokenized


@dataclass(frozen=True)
class TokenizedPiece:
    slot: PieceRef
    digest: str
    key: str
    fresh: bool
    summary: PieceAccount
    table: np.ndarray


def tokenize_and_match(
    matchers: Sequence[HeldOutMatcher], fit: Fit | None, pieces: list[Work], store: Store
) -> list[Answer]:
    """A piece's fault is returned, since it counts only if the lane reaches that piece."""
    answers: list[Answer] = []
    with store.packing(sum(not span.start for *_, span in pieces)) as packed:
        for job, file, reading, span in pieces:
            into = store if span.start else packed  # a later piece's note is replaced, and no pack ever is
            try:
                piece_digest, fresh = tokenize_piece(job, file, reading, span, into)
                note_digest(file, span, piece_digest, into)
                for matcher in matchers:
                    matcher.matches(job.piece_key(piece_digest), into)
                if fit:
                    fit.measure(job.piece_key(piece_digest), into)
                answers.append((piece_digest, fresh))
            except ShardmillError as error:
                answers.append(error)
    return answers


@dataclass
class _Task:
    """One piece, or many small ones."""

    pieces: list[Work] = field(default_factory=list)
    load: int = 0
    future: "Future[list[Answer]] | None" = None


def _load(slot: PieceRef) -> int:
    """A piece's share of a task, out of `SMALL_PER_TASK`. Small ones fill a task at a quarter of `piece_bytes`."""
    size, reading = slot.span.size, slot.extent.reading
    return 1 + 4 * SMALL_PER_TASK * size // reading.piece_bytes if is_small(size, reading) else SMALL_PER_TASK


class Prefetcher:
    def __init__(
        self,
        slots: Iterator[PieceRef],
        jobs: dict[str, Job],
        matchers: list[HeldOutMatcher],
        fit: Fit | None,
        store: Store,
        workers: Workers,
        takes_all: bool,
    ) -> None:
        self._slots, self._jobs, self._store, self._workers = slots, jobs, store, workers
        self._matchers, self._fit, self._takes_all = matchers, fit, takes_all
        # Each piece with its digest and key if it is stored, else with its task and its place in that.
        self._ahead: deque[tuple[PieceRef, tuple[str, str] | tuple[_Task, int]]] = deque()
        self._open = _Task()
        self._ahead_load = self._ahead_bytes = self._bytes = self._tokens = 0
        self._working = False

    def fill(self, wanted: float | None) -> None:
        """Starts pieces. `wanted` is how many more tokens the lane expects to take, or None for all."""
        most = AHEAD_PER_WORKER * SMALL_PER_TASK * self._workers.count
        while self._ahead_load < most and self._needs_more(wanted):
            if (slot := next(self._slots, None)) is None:
                self._submit()
                return
            self._ahead.append((slot, self._stored(slot) or self._queue(slot)))
            self._ahead_load, self._ahead_bytes = (
                self._ahead_load + _load(slot),
                self._ahead_bytes + slot.span.size,
            )

    def take(self, wanted: float | None) -> TokenizedPiece | None:
        self.fill(wanted)
        if not self._ahead:
            return None
        slot, found = self._ahead.popleft()
        self._ahead_load, self._ahead_bytes = (
            self._ahead_load - _load(slot),
            self._ahead_bytes - slot.span.size,
        )
        while True:
            if isinstance(found[0], str):
                digest, key, fresh = found[0], str(found[1]), False
            else:
                digest, fresh = self._answer(found[0], int(found[1]))
                key = self._jobs[slot.extent.source].piece_key(digest)
            if head := self._store.head(key):
                break
            found = self._queue(slot)
        self._working = fresh
        self._bytes += slot.span.size
        self._tokens += int(head[1]["length"].sum())
        return TokenizedPiece(slot, digest, key, fresh, *head)

    def stop(self) -> None:
        while self._ahead:
            if isinstance(task := self._ahead.pop()[1][0], _Task) and task.future:
                task.future.cancel()
        self._open, self._ahead_load, self._ahead_bytes = _Task(), 0, 0

    def _needs_more(self, wanted: float | None) -> bool:
        if wanted is None or not self._ahead:
            return True
        # Guessing ahead only while pieces need work keeps a build of known pieces from tokenizing any.
        return self._working and self._ahead_bytes * self._tokens < wanted * self._bytes

    def _stored(self, slot: PieceRef) -> tuple[str, str] | None:
        job, store = self._jobs[slot.extent.source], self._store
        if (digest := known_digest(slot.extent.file, slot.span, store)) is None:
            return None
        key = job.piece_key(digest)
        matched = all(matcher.known(key, store) is not None for matcher in self._matchers)
        matched = matched and (self._fit is None or self._fit.is_measured(key, store))
        return (digest, key) if matched and store.has("pieces", key) and job.is_screened(key, store) else None

    def _queue(self, slot: PieceRef) -> tuple[_Task, int]:
        if self._open.load + _load(slot) > SMALL_PER_TASK:
            self._submit()
        extent, task = slot.extent, self._open
        file = extent.file.in_full() if self._takes_all else extent.file
        task.pieces.append((self._jobs[extent.source], file, extent.reading, slot.span))
        task.load += _load(slot)
        if task.load == SMALL_PER_TASK:
            self._submit()
        return task, len(task.pieces) - 1

    def _submit(self) -> None:
        if (task := self._open).pieces:
            task.future = self._workers.submit(
                tokenize_and_match, self._matchers, self._fit, task.pieces, self._store
            )
            self._open = _Task()

    def _answer(self, task: _Task, at: int) -> tuple[str, bool]:
        if task is self._open:
            self._submit()
        assert task.future
        if isinstance(answer := task.future.result()[at], ShardmillError):
            raise answer
        return answer

"""Keeps the workers just ahead of a lane."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from shardmill.base.errors import ShardmillError
from shardmill.base.store import PieceAccount, Store
from shardmill.base.workers import Pickled, Workers
from shardmill.lanes.fitting import Fit
from shardmill.lanes.held_out import HeldOutMatcher
from shardmill.lanes.job import Job
from shardmill.lanes.order import PieceRef
from shardmill.lanes.piece import tokenize_piece
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats.base import PieceRange
from shardmill.sources.pieces import SMALL_PER_TASK, is_small, known_digest, remember_digest

AHEAD_PER_WORKER = 8  # tasks
# Handing a task over costs the main process as much as the rest of its work on a piece, so with many workers a
# task holds several pieces: one more for each so many workers.
WORKERS_PER_PIECE, MOST_PIECES = 100, 4

Work = tuple[Job, InputFile, Reading, PieceRange]
Answer = tuple[str, bool] | ShardmillError  # the piece's digest, and whether it had to be tokenized


class TokenizedPiece(NamedTuple):
    slot: PieceRef
    digest: str
    key: str
    fresh: bool
    summary: PieceAccount
    table: np.ndarray
    tokens: int


def tokenize_and_match(
    matchers: Sequence[HeldOutMatcher], fit: Fit | None, pieces: list[Work], store: Store
) -> list[Answer]:
    """A piece's fault is returned, since it counts only if the lane reaches that piece."""
    answers: list[Answer] = []
    with store.packing(sum(not span.start for *_, span in pieces)) as packed:
        for job, file, reading, span in pieces:
            into = store if span.start else packed  # a later piece's memo is replaced, and no pack ever is
            try:
                piece_digest, fresh = tokenize_piece(job, file, reading, span, into)
                remember_digest(file, span, piece_digest, into)
                for matcher in matchers:
                    matcher.matches(job.piece_key(piece_digest), into)
                if fit:
                    fit.measure(job.piece_key(piece_digest), into)
                answers.append((piece_digest, fresh))
            except ShardmillError as error:
                answers.append(error)
    return answers


class _Task:
    """One piece, or several."""

    def __init__(self) -> None:
        self.pieces: list[tuple[object, ...]] = []  # the task gets each as `Work`
        self.load = 0
        self.future: Future[list[Answer]] | None = None


class _Queued(NamedTuple):
    task: _Task
    position: int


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
        self._large_load = SMALL_PER_TASK // min(MOST_PIECES, 1 + workers.count // WORKERS_PER_PIECE)
        # Each piece with its load, and with its digest if it is stored.
        self._ahead: deque[tuple[PieceRef, int, str | _Queued]] = deque()
        self._open = _Task()
        self._ahead_load = self._ahead_bytes = self._bytes = self._tokens = 0
        self._working = False
        self._new_files: set[int] = set()  # by the lock's id
        self._pickles: dict[int, Pickled] = {}  # by `id` of a job, a reading or the like

    def fill(self, wanted: float | None) -> None:
        """Starts pieces. `wanted` is how many more tokens the lane expects to take, or None for all."""
        most = AHEAD_PER_WORKER * SMALL_PER_TASK * self._workers.count
        while self._ahead_load < most and self._needs_more(wanted):
            if (slot := next(self._slots, None)) is None:
                self._submit()
                return
            load = self._load(slot)
            self._ahead.append((slot, load, self._stored(slot) or self._queue(slot, load)))
            self._ahead_load += load
            self._ahead_bytes += slot.span.size

    def take(self, wanted: float | None) -> TokenizedPiece | None:
        self.fill(wanted)
        if not self._ahead:
            return None
        slot, load, found = self._ahead.popleft()
        self._ahead_load -= load
        self._ahead_bytes -= slot.span.size
        while True:
            digest, fresh = (found, False) if isinstance(found, str) else self._answer(found)
            key = self._jobs[slot.extent.source].piece_key(digest)
            if head := self._store.head(key):
                break
            found = self._queue(slot, load)
        tokens = int(head[1]["length"].sum())
        self._working = fresh
        self._bytes += slot.span.size
        self._tokens += tokens
        return TokenizedPiece(slot, digest, key, fresh, *head, tokens)

    def stop(self) -> None:
        for *_, found in self._ahead:
            if isinstance(found, _Queued) and found.task.future:
                found.task.future.cancel()
        self._ahead.clear()
        self._open, self._ahead_load, self._ahead_bytes = _Task(), 0, 0

    def _load(self, slot: PieceRef) -> int:
        """A piece's share of a task, out of `SMALL_PER_TASK`. Small ones fill it at a quarter of `piece_bytes`."""
        size, reading = slot.span.size, slot.extent.reading
        if is_small(size, reading):
            return 1 + 4 * SMALL_PER_TASK * size // reading.piece_bytes
        return self._large_load

    def _needs_more(self, wanted: float | None) -> bool:
        if wanted is None or not self._ahead:
            return True
        # Guessing ahead only while pieces need work keeps a build of known pieces from tokenizing any.
        return self._working and self._ahead_bytes * self._tokens < wanted * self._bytes

    def _stored(self, slot: PieceRef) -> str | None:
        """The piece's digest, if no work is left. A worker looks again, so a wrong None costs only a read."""
        extent, store = slot.extent, self._store
        if extent.pin.id in self._new_files:
            return None
        if (digest := known_digest(extent.file, slot.span, store)) is None:
            # The lock has no piece of a new file, and a lane that takes all has left none in the store either.
            if self._takes_all and not extent.pin.pieces:
                self._new_files.add(extent.pin.id)
            return None
        job = self._jobs[extent.source]
        key = job.piece_key(digest)
        matched = all(matcher.known(key, store) is not None for matcher in self._matchers)
        matched = matched and (self._fit is None or self._fit.is_measured(key, store))
        return digest if matched and store.has("pieces", key) and job.is_screened(key, store) else None

    def _queue(self, slot: PieceRef, load: int) -> _Queued:
        if self._open.load + load > SMALL_PER_TASK:
            self._submit()
        extent, task = slot.extent, self._open
        file = extent.file.in_full() if self._takes_all else extent.file
        job, reading = self._pickled(self._jobs[extent.source]), self._pickled(extent.reading)
        task.pieces.append((job, file, reading, slot.span))
        task.load += load
        if task.load + load > SMALL_PER_TASK:
            self._submit()
        return _Queued(task, len(task.pieces) - 1)

    def _pickled(self, value: object) -> Pickled:
        """Only for what lives as long as the lane, so that no other value gets its `id`."""
        if id(value) not in self._pickles:
            self._pickles[id(value)] = Pickled(value)
        return self._pickles[id(value)]

    def _submit(self) -> None:
        if (task := self._open).pieces:
            matchers, store = self._pickled(self._matchers), self._pickled(self._store)
            task.future = self._workers.submit(tokenize_and_match, matchers, self._fit, task.pieces, store)
            self._open = _Task()

    def _answer(self, queued: _Queued) -> tuple[str, bool]:
        if queued.task is self._open:
            self._submit()
        assert queued.task.future
        if isinstance(answer := queued.task.future.result()[queued.position], ShardmillError):
            raise answer
        return answer

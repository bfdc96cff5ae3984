"""Packing runs on workers, and the store keeps each result, so a finished shard is never packed again."""

import io
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from shardmill.base.digests import digest
from shardmill.base.store import Store
from shardmill.base.workers import Workers

Task = Callable[..., list[np.ndarray]]


def array_digest(array: np.ndarray) -> str:
    return xxh3_128_hexdigest(np.ascontiguousarray(array).view(np.uint8).data)


class StoredTasks:
    def __init__(self, store: Store, workers: Workers, version: int) -> None:
        self._store, self._workers, self._version = store, workers, version
        self.keys = set[str]()  # of the results that were used

    def submit(self, inputs: object, task: Task, *arguments: Any) -> Callable[[], list[np.ndarray]]:
        """`inputs` names everything that decides the task's arrays. Returns a function that waits for them."""
        key = digest(self._version, task.__name__, inputs)
        future: Future[list[np.ndarray]] = Future()
        if (found := _load(self._store, key)) is None:
            future = self._workers.submit_first(_run_and_keep, self._store, key, task, arguments)
        else:
            future.set_result(found)

        def result() -> list[np.ndarray]:
            self.keys.add(key)
            return future.result()

        return result


def _run_and_keep(store: Store, key: str, task: Task, arguments: tuple[Any, ...]) -> list[np.ndarray]:
    arrays, file = task(*arguments), io.BytesIO()
    for array in arrays:
        np.save(file, array)
    store.put_checked("plans", key, [file.getbuffer()])
    return arrays


def _load(store: Store, key: str) -> list[np.ndarray] | None:
    """None unless they are there and whole."""
    if (data := store.checked("plans", key)) is None:
        return None
    file, arrays = io.BytesIO(data), []
    while file.tell() < len(data):
        arrays.append(np.load(file))
    return arrays

"""The costly steps of planning run on workers, and the store keeps their results for the next refresh."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from shardmill.base.digests import digest, engine_sha256
from shardmill.base.disk import write_whole
from shardmill.base.store import Store
from shardmill.base.workers import Workers

Task = Callable[..., list[np.ndarray]]
_CHECKSUM = 32


def array_digest(array: np.ndarray) -> str:
    return xxh3_128_hexdigest(np.ascontiguousarray(array).view(np.uint8).data)


class Tasks:
    def __init__(self, store: Store, workers: Workers) -> None:
        self._store, self._workers, self.keys = store, workers, set[str]()

    def run(self, inputs: object, task: Task, *arguments: Any) -> list[np.ndarray]:
        """`inputs` names everything that decides the task's arrays."""
        self.keys.add(key := digest(engine_sha256(), task.__name__, inputs))
        if (found := _load(self._store, key)) is not None:
            return found
        return self._workers.submit_first(_run_and_keep, self._store, key, task, arguments).result()


def _run_and_keep(store: Store, key: str, task: Task, arguments: tuple[Any, ...]) -> list[np.ndarray]:
    arrays, file = task(*arguments), io.BytesIO()
    for array in arrays:
        np.save(file, array)
    write_whole(store.path("plans", key), [xxh3_128_hexdigest(file.getbuffer()).encode(), file.getbuffer()])
    return arrays


def _load(store: Store, key: str) -> list[np.ndarray] | None:
    """None unless they are there and whole."""
    try:
        data = store.path("plans", key).read_bytes()
    except FileNotFoundError:
        return None
    if xxh3_128_hexdigest(memoryview(data)[_CHECKSUM:]).encode() != data[:_CHECKSUM]:
        return None
    file, arrays = io.BytesIO(data), []
    file.seek(_CHECKSUM)
    while file.tell() < len(data):
        arrays.append(np.load(file))
    return arrays

"""What is worked out for a piece and stored beside its tokens: a checksum, an array, then a JSON summary."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import orjson

from shardmill.base.errors import DamagedStore
from shardmill.base.store import CHECKSUM_BYTES, Store

KIND = "derived"
_SIZE = 4


@dataclass(frozen=True)
class Derived:
    store: Store
    piece: str
    name: str

    @property
    def key(self) -> str:
        return f"{self.piece}.{self.name}"

    def exists(self) -> bool:
        return self.store.has(KIND, self.key)

    def write(self, array: np.ndarray, summary: Any = None) -> None:
        tail = orjson.dumps([np.lib.format.dtype_to_descr(array.dtype), summary])
        self.store.put_checked(
            KIND, self.key, [array.view(np.uint8).data, tail, len(tail).to_bytes(_SIZE, "little")]
        )

    def find(self) -> tuple[np.ndarray, Any] | None:
        """None unless it is there and whole."""
        if (data := self.store.checked(KIND, self.key)) is None:
            return None
        end = len(data) - _SIZE - int.from_bytes(data[-_SIZE:], "little")
        fields, summary = orjson.loads(data[end:-_SIZE])
        return np.frombuffer(data[:end], np.lib.format.descr_to_dtype(fields)), summary

    def read(self) -> tuple[np.ndarray, Any]:
        if (found := self.find()) is None:
            raise self.damaged()
        return found

    def part(self, start: int, size: int) -> bytes:
        """Some bytes of the array, which the caller checks. A missing entry gives none."""
        start += CHECKSUM_BYTES
        try:
            descriptor = os.open(self._own_file, os.O_RDONLY)
        except FileNotFoundError:  # a small entry may be in a pack
            return (self.store.get(KIND, self.key) or b"")[start : start + size]
        try:
            return os.pread(descriptor, size, start)
        finally:
            os.close(descriptor)

    def damaged(self) -> DamagedStore:
        """Removes every damaged entry of this kind, so that one more attempt is enough."""
        for key in self.store.all_keys(KIND):
            self.store.checked(KIND, key)
        return DamagedStore(
            f"The store's {KIND}/{self.key} was missing or altered. Build again to remake it."
        )

    @cached_property
    def _own_file(self) -> str:
        return str(self.store.path(KIND, self.key))

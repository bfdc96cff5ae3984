"""The layouts. Everything that is particular to one is reached through its line in `LAYOUTS`."""

import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

from shardmill.layouts.base import Layout
from shardmill.release.index import SetRecord


class _Layouts(Mapping[str, type[Layout[Any]]]):
    """Imports a layout on first use, so that a build starts without the others."""

    def __init__(self, **classes: str) -> None:
        self._classes = classes

    def __getitem__(self, name: str) -> type[Layout[Any]]:
        return pkgutil.resolve_name(f"{__name__}.{name}:{self._classes[name]}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._classes)

    def __len__(self) -> int:
        return len(self._classes)


LAYOUTS = _Layouts(flat="Flat", packed="Packed", rows="Rows")  # each one's folder, and its class
# What `init` tries when no layout is named, by whether any source holds conversations.
SUGGESTED = {True: ("packed", "flat"), False: ("flat",)}


def layout_of(record: SetRecord) -> Layout[Any]:
    return LAYOUTS[record.spec.layout](record.name, record.spec)

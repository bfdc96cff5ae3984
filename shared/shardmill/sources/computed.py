"""Sources whose records come from a function: generators and loaders."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from shardmill.base.digests import digest
from shardmill.base.errors import ShardmillError
from shardmill.base.store import Store
from shardmill.recipe.functions import FAULTS, Function
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats.base import Format, Piece, PieceRange

BYTES_PER_RECORD = 2048  # turns `piece_bytes` into a count of generated records
MOST_PIECES = 1 << 20  # each is listed in memory before any is made


@dataclass(frozen=True)
class GeneratedFile(InputFile):
    """Stands for records 0 to `size` - 1 of a generator."""

    function: Function
    seed: int


def generated_file(function: Function, count: int, seed: int) -> GeneratedFile:
    return GeneratedFile("generated", count, digest(function.key, count, seed), function, seed)


class Generated(Format):
    unit = "row"

    def cut(self, file: InputFile, reading: Reading, store: Store) -> list[PieceRange]:
        step = max(1, reading.piece_bytes // BYTES_PER_RECORD)
        if file.size > step * MOST_PIECES:
            raise ShardmillError(
                f"A generator's `count` of {file.size:,} is over the limit of {step * MOST_PIECES:,}. "
                "Lower it, or raise `piece_bytes`."
            )
        stops = [min(start + step, file.size) for start in range(0, file.size, step)]
        starts = range(0, file.size, step)
        return [
            PieceRange("generated", a, b, (b - a) * BYTES_PER_RECORD)
            for a, b in zip(starts, stops, strict=True)
        ]

    def read(self, file: InputFile, span: PieceRange, store: Store) -> Piece:
        assert isinstance(file, GeneratedFile)

        def records() -> Iterator[tuple[int, Any]]:
            make = file.function.load()
            for row, index in enumerate(range(span.start, span.stop), 1):
                try:
                    record = make(index, file.seed)
                except FAULTS as error:
                    raise ShardmillError(f"{file.function.failure(error)} (at index {index})") from None
                yield row, record

        return Piece(
            digest(file.function.key, file.seed, span.start, span.stop), span.stop - span.start, records
        )


@dataclass(frozen=True)
class LoadedFile(InputFile):
    """What a loader yielded, as JSON Lines in the store, named by its hash."""

    path: Path

    def open(self) -> contextlib.AbstractContextManager[BinaryIO]:
        return self.path.open("rb")


def loaded_files(function: Function, folder: Path, store: Store) -> list[InputFile]:
    """Runs the loader. It runs on every build, so it keeps its downloads in the `cache` folder."""
    cache = store.root / "downloads" / function.name.replace(":", ".")
    cache.mkdir(parents=True, exist_ok=True)
    path = store.stream_blob(_lines(function, function.load(), folder, cache))
    size = path.stat().st_size
    return [LoadedFile("records.jsonl", size, path.name, path)] if size else []


def _lines(function: Function, load: Any, folder: Path, cache: Path) -> Iterator[bytes]:
    try:
        for number, record in enumerate(load(folder, cache), 1):
            yield _line(function, number, record)
    except FAULTS as error:
        raise function.failure(error) from None


def _line(function: Function, number: int, record: Any) -> bytes:
    try:
        return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:
        pass
    try:
        # Escapes a lone surrogate, so that the record is counted as broken, as it would be in a file.
        return json.dumps(record).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise ShardmillError(
            f"record {number} of {function.name} cannot be stored as JSON: {error}."
        ) from None

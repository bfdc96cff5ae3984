"""Digests that name work and bytes, and the seeded draws made from them."""

import functools
import hashlib
import os
from pathlib import Path

import orjson


def digest(*parts: object) -> str:
    """A 128-bit name for JSON-like values. Mapping order does not matter."""
    data = orjson.dumps(parts, option=orjson.OPT_SORT_KEYS | orjson.OPT_SERIALIZE_NUMPY)
    return bytes_digest(data)


def bytes_digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def draw(*parts: object) -> int:
    """A 64-bit number that depends only on `parts`, on every machine and library version."""
    return int(digest(*parts)[:16], 16)


def file_sha256(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(status: os.stat_result) -> str:
    """Changes whenever the file does: a program can set a file's mtime back, but not its ctime."""
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def code_sha256(folder: Path) -> str:
    total = hashlib.sha256()
    # With strings, since every build hashes the engine, and `rglob` takes three times as long.
    paths = (f"{home}/{name}" for home, _, names in os.walk(folder) for name in names if name.endswith(".py"))
    for path in sorted(paths, key=lambda path: path.split("/")):
        with open(path, "rb", buffering=0) as file:
            total.update(path.removeprefix(f"{folder}/").encode() + b"\0" + file.read() + b"\0")
    return total.hexdigest()


@functools.cache
def engine_sha256() -> str:
    return code_sha256(Path(__file__).parents[1])

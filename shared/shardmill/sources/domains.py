"""Lists of domains for the `url` filter. A list is read once, and stored as the sorted hashes of its domains."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import numpy as np
from xxhash import xxh3_64_intdigest

from shardmill.base.digests import digest, stamp
from shardmill.base.errors import Rejected, ShardmillError
from shardmill.base.patterns import lazy_pattern
from shardmill.base.store import Store
from shardmill.recipe.model import Recipe
from shardmill.recipe.source import Reading
from shardmill.recipe.urls import Url
from shardmill.sources.files import LocalFile
from shardmill.sources.formats.decoding import text_blocks

DOMAINS_VERSION = 1  # raise this when a line or a URL is read differently
MOST_LINES, LONGEST_LINE = 5_000_000, 4096
_NAME = lazy_pattern(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_BARE = b"abcdefghijklmnopqrstuvwxyz0123456789_.-\r\n"
# Also as hosts files, ad blockers and address bars write one.
_ENTRY = lazy_pattern(
    r"""(?: (?:0\.0\.0\.0|127\.0\.0\.1|::1?)\s+ | \|\| | (?:https?:)?// )? (?:\*?\.)?
        ([^\s/:^,;"']+ | \[[0-9a-f:.]+\]) (?::\d+)? [/^]?""",
    re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True)
class UrlFilter:
    column: str | None
    block: tuple[str, ...]  # blobs, so the order, spelling and comments of a list decide nothing
    allow: tuple[str, ...]
    store: Store

    @classmethod
    def of(cls, options: Url, folders: Sequence[Path], store: Store) -> Self:
        block, allow = (
            tuple(sorted({_stored(find_list(name, folders), store) for name in names}))
            for names in (options.block, options.allow)
        )
        return cls(options.column, block, allow, store)

    @property
    def key(self) -> str:
        return digest(DOMAINS_VERSION, self.column, self.block, self.allow)

    def refusal(self, url: object) -> Rejected | None:
        """A record without a URL is on no list."""
        labels = _host(url).split(".")[-127:]  # no name has more
        domains = [".".join(labels[at:]).encode() for at in range(len(labels))]
        hashes = np.array(list(map(xxh3_64_intdigest, domains)), np.uint64)
        if self._lists(self.block, hashes):
            return Rejected("url_blocked", broken=False)
        if self.allow and not self._lists(self.allow, hashes):
            return Rejected("url_not_allowed", broken=False)
        return None

    def _lists(self, blobs: tuple[str, ...], hashes: np.ndarray) -> bool:
        lists = (_loaded(blob, self.store) for blob in blobs)
        return any(
            len(own) and (own.take(own.searchsorted(hashes), mode="clip") == hashes).any() for own in lists
        )


def url_filters(recipe: Recipe, lane: str, store: Store) -> tuple[UrlFilter, ...]:
    named = (value for entry in recipe.lanes[lane].filters for _, value in entry)
    return tuple(UrlFilter.of(each, recipe.folders, store) for each in named if isinstance(each, Url))


@functools.lru_cache(maxsize=64)
def _loaded(blob: str, store: Store) -> np.ndarray:
    return np.frombuffer(store.blob(blob), "<u8")


def _host(url: object) -> str:
    text = url.strip().replace("\\", "/") if isinstance(url, str) else ""
    try:
        return _canonical(urlsplit(text if re.match(r"([\w+.-]+:)?//", text) else f"//{text}").hostname or "")
    except ValueError:
        return ""


def _canonical(host: str) -> str:
    host = host.strip("[]").lower().rstrip(".")
    return host if host.isascii() else host.encode("idna").decode().rstrip(".")


def find_list(name: str, folders: Sequence[Path]) -> LocalFile:
    """Beside the recipe, or else beside one that it extends."""
    shown = Path(name.partition("?")[0]).name
    for path in (folder / Path(name).expanduser() for folder in folders or [Path()]):
        if path.is_file():
            return LocalFile(shown, path.stat().st_size, stamp(path.stat()), path)
    raise ShardmillError(
        f"The `url` filter finds no file `{shown}`. Name a local file with a domain on each line, by a path that is "
        "relative to the recipe."
    )


def _stored(file: LocalFile, store: Store) -> str:
    key = digest("domains", DOMAINS_VERSION, file.version)
    if not ((blob := store.memo(key)) and store.has("blobs", blob)):
        count = 0
        for block in _whole_lines(file):  # before any is parsed
            if (count := count + block.count(b"\n")) > MOST_LINES:
                raise ShardmillError(
                    f"{file.name} has over {MOST_LINES:,} lines, the limit of a list of domains."
                )
        hashes = np.sort(np.fromiter(map(xxh3_64_intdigest, _domains(file)), "<u8"))
        distinct = np.delete(hashes, np.flatnonzero(hashes[1:] == hashes[:-1]))
        store.put_memo(key, blob := store.put_blob(distinct.tobytes()))
    return blob


def _whole_lines(file: LocalFile) -> Iterator[bytes]:
    rest = b""
    for block in text_blocks(file, Reading(), 1 << 16):
        lines, end, rest = (rest + block).rpartition(b"\n")
        if len(rest) > LONGEST_LINE:
            raise ShardmillError(
                f"{file.name} has a line of over {LONGEST_LINE:,} bytes. Put a domain on each line."
            )
        yield lines + end
    yield rest and rest + b"\n"


def _domains(file: LocalFile) -> Iterator[bytes]:
    before = 0
    for block in _whole_lines(file):
        has_loose_dot = any(pair in b"\n" + block for pair in (b"\n.", b".\n", b".\r", b".."))
        if block.translate(None, _BARE) or has_loose_dot:
            for number, line in enumerate(block.decode(errors="replace").split("\n"), before + 1):
                if (entry := line.partition("#")[0].strip(" \t\r\ufeff\xa0\x1a")) and entry[0] != "!":
                    yield _domain(entry, f"{file.name}, line {number:,}")
        else:
            yield from block.split()
        before += block.count(b"\n")


def _domain(entry: str, where: str) -> bytes:
    found = _ENTRY.fullmatch(entry)
    try:
        name = _canonical(found[1]) if found else ""
    except ValueError:
        name = ""
    if not (_NAME.fullmatch(name) or (found and found[1].startswith("["))):
        raise ShardmillError(
            f"{where}: {entry[:60]!r} is not a domain. The `url` filter takes one on each line, such as "
            "`example.com`, with no path."
        )
    return name.encode()

"""Lists and opens the files at a URL. A URL may hold credentials, so no name or message quotes one."""

import contextlib
import functools
import logging
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, TypeVar
from urllib.parse import unquote, urlsplit

import fsspec
import httpx2
import tenacity

from shardmill.base.digests import digest
from shardmill.base.errors import ShardmillError, fsspec_errors
from shardmill.base.store import Store
from shardmill.sources.computed import LoadedFile
from shardmill.sources.files import InputFile, Listing
from shardmill.sources.formats.decoding import BLOCK_BYTES
from shardmill.sources.paths import EVERYTHING, find, split_pattern
from shardmill.sources.ranges import range_file, ranges_of

TIMEOUT_SECONDS = 60
PAUSES = (0.5, 2.0, 8.0)  # between attempts
_PASSING = (408, 429, 500, 502, 503, 504)
_T = TypeVar("_T")


@dataclass(frozen=True)
class WebFile(InputFile):
    """fsspec's HTTP would not notice a file that changes between two ranges, and its thread rules out forking."""

    url: str = field(repr=False)
    etag: str

    @property
    def place(self) -> str:
        return self.url

    def open(self) -> contextlib.AbstractContextManager[BinaryIO]:
        return range_file(self._fetch, self.size)

    def _fetch(self, start: int, stop: int) -> bytes:
        def body(response: httpx2.Response) -> bytes:
            found = response.headers.get("Content-Range"), response.headers.get("ETag")
            return (
                b"".join(response.iter_raw())
                if found == (f"bytes {start}-{stop - 1}/{self.size}", self.etag)
                else b""
            )

        data = _get(self.url, f"{start}-{stop - 1}", body)
        if not data or len(data) != stop - start:
            raise self.changed()
        return data


def _list_web(url: str, store: Store) -> list[InputFile]:
    name = shown(url)

    def copy(response: httpx2.Response) -> InputFile:
        return _downloaded(name, response.iter_raw(), store)

    def probe(response: httpx2.Response) -> InputFile | None:
        if response.status_code != httpx2.codes.PARTIAL_CONTENT:
            return copy(response)
        size = re.fullmatch(r"bytes 0-0/(\d+)", response.headers.get("Content-Range", ""))
        # A date, or a weak tag, can stay the same when the bytes change.
        etag = response.headers.get("ETag", "W/")
        if size and not etag.startswith("W/"):
            return WebFile(name, int(size[1]), digest("web", url, size[1], etag), url, etag)
        return None

    file = _get(url, "0-0", probe) or _get(url, None, copy)
    return [file] if file else []


def _get(url: str, byte_range: str | None, take: Callable[[httpx2.Response], _T]) -> _T | None:
    """None if there is no such file or range."""
    logging.getLogger(httpx2.__name__).setLevel(logging.WARNING)  # it logs each URL
    headers = {"User-Agent": "shardmill", "Accept-Encoding": "identity"}
    headers |= {"Range": f"bytes={byte_range}"} if byte_range else {}

    @tenacity.retry(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, PAUSES)),
        stop=tenacity.stop_after_attempt(len(PAUSES) + 1),
        reraise=True,
    )
    def attempt() -> _T | None:
        with httpx2.stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS
        ) as got:
            return None if got.status_code in (404, 410, 416) else take(got.raise_for_status())

    try:
        return attempt()
    except httpx2.HTTPStatusError as error:
        cause = f"HTTP {error.response.status_code}"
    except (httpx2.InvalidURL, httpx2.UnsupportedProtocol, ValueError):
        cause = "the URL is not valid"
    except httpx2.HTTPError as error:
        cause = type(error).__name__
    raise ShardmillError(
        f"{shown(url)} cannot be read ({cause}). Check the URL, the connection and the credentials."
    )


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, httpx2.HTTPStatusError):
        return error.response.status_code in _PASSING
    return isinstance(error, httpx2.TransportError) and not isinstance(error, httpx2.UnsupportedProtocol)


# What file systems call the values that change with a file's bytes.
_VALIDATORS = (
    *("etag", "md5hash", "crc32c", "crc", "sha", "generation", "versionid"),
    *("mtime", "lastmodified", "last_modified", "updated", "modified", "created"),
)


@dataclass(frozen=True)
class RemoteFile(InputFile):
    url: str = field(repr=False)  # opens the file system
    path: str = field(repr=False)

    @property
    def place(self) -> str:
        return ascii([self.url, self.path])

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with fsspec_errors(self.name, "read"):
            system = _system(self.url)[0]
            # Formats ask for exactly what they need, so reading ahead would only waste the link.
            stream = system.open(self.path, "rb", cache_type="none")
        with stream:
            yield range_file(fsspec_errors(self.name, "read")(ranges_of(stream)), self.size)
        with fsspec_errors(self.name, "read"):
            system.invalidate_cache()
            version = _version(self.url, self.path, system.info(self.path))
        if version not in (None, self.version):
            raise self.changed()


def list_remote(url: str, store: Store, format: str | None = None) -> Listing:
    if url.lower().startswith(("http://", "https://")):
        return Listing(_list_web(url, store), [])
    return _list(url, store, format)


def shown(url: str) -> str:
    """The last part of the URL's path."""
    try:
        path = urlsplit(url.partition("::")[0]).path
    except ValueError:
        path = ""
    # An unescaped slash in a password puts the rest of it in the path.
    return unquote(posixpath.basename(path.rpartition("@")[2].rstrip("/"))) or "the URL"


def _downloaded(name: str, chunks: Iterable[bytes], store: Store) -> InputFile:
    """A copy named by its hash, for a file that cannot be read by range or does not show when it changes."""
    path = store.stream_blob(chunks)
    return LoadedFile(name, path.stat().st_size, digest(name, path.name), path)


def _list(url: str, store: Store, format: str | None) -> Listing:
    with fsspec_errors(shown(url), "read"):
        system, path = _system(url)
        # A console makes a folder by storing an empty object of its name.
        if system.isfile(path) and (system.size(path) != 0 or not _children(system, path, "")):
            return Listing([_file(url, system, path, posixpath.basename(path.partition("?")[0]), store)], [])
        fixed, rest = ([path], EVERYTHING) if system.exists(path) else split_pattern(path.split("/"))
        root = "/".join(fixed) or "/" * path.startswith("/")
        names, skipped = find(functools.partial(_children, system, root), rest, format)
        return Listing([_file(url, system, posixpath.join(root, n), n, store) for n in names], skipped)


def _file(url: str, system: Any, path: str, name: str, store: Store) -> InputFile:
    info = system.info(path)
    if version := _version(url, path, info):
        return RemoteFile(name, info["size"], version, url, path)
    with system.open(path, "rb") as stream:
        return _downloaded(name, iter(functools.partial(stream.read, BLOCK_BYTES), b""), store)


def _children(system: Any, root: str, folder: str) -> dict[str, bool]:
    path = posixpath.join(root, folder).rstrip("/")
    try:
        entries = system.ls(path or root, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    children: dict[str, bool] = {}
    for entry in entries:
        name, is_folder = (
            entry["name"].rstrip("/"),
            entry["type"] == "directory" or entry["name"].endswith("/"),
        )
        if name != path and not name.endswith("_$folder$"):  # Hadoop's marker
            children[posixpath.basename(name)] = is_folder or children.get(posixpath.basename(name), False)
    return children


def _system(url: str) -> tuple[Any, str]:
    return fsspec.core.url_to_fs(url, skip_instance_cache=True)


def _version(url: str, path: str, info: dict[str, Any]) -> str | None:
    values = {key.lower(): value for key, value in info.items()}
    # The first is the strongest, and listings and single look-ups agree on it.
    validator = next((str(values[key]) for key in _VALIDATORS if values.get(key)), None)
    if validator is None or info.get("size") is None:
        return None
    outer, _, inner = url.partition("::")
    home = inner or outer.split("/")[:3]  # not the pattern, so a file that two paths match is known as one
    return digest("remote", home, path, info["size"], validator, values.get("ino"))

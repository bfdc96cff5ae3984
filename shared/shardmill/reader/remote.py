"""One release at a URL: finds and pins it, and reads its files in parts through the cache."""

import collections
import contextlib
import functools
import itertools
import json
import os
import re
import threading
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

from shardmill.base.errors import ShardmillError
from shardmill.base.mapping import mapped
from shardmill.base.numbers import MISSHAPEN, natural
from shardmill.migrate.url_log import upgrade_listing
from shardmill.reader.cache import Cache
from shardmill.reader.files import ByteRange, ReleaseFiles, refuse_outside
from shardmill.reader.transports import (
    ATTEMPTS,
    Absent,
    Denied,
    Fsspec,
    Http,
    Hub,
    Transient,
    Transport,
    shown_url,
    with_retries,
)
from shardmill.reader.url_log import OBJECTS, POINTER_FILE, choose_release, newest_entry
from shardmill.shard_formats.release import INDEX_FILE, MANIFEST_FILE

THREADS = 32  # that fetch ahead. They mostly wait for the server
RUN = 10  # parts in a request. Each holds a file open
FEW_ATTEMPTS = 3  # for the first request, and for bytes that are wrong
_HUB = re.compile(r"(?:hf://|https://huggingface\.co/)datasets/([\w.-]+/[\w.-]+)(?:@(.+?))?/?")


class RemoteFiles(ReleaseFiles):
    def __init__(self, url: str, revision: str | None, cache: Cache) -> None:
        super().__init__()
        self.root, self.cache_limit, self._cache = shown_url(url), cache.limit, cache
        self._objects: dict[str, str] = {}  # what files are stored as, where that is not their own name
        self._sizes: dict[str, int] = {}
        self._checked: set[ByteRange] = set()
        self._ahead: _Threads | None = None
        self._transport: Transport
        try:
            if found := _HUB.fullmatch(url):
                self._pin_commit(found[1], revision or (found[2] and unquote(found[2])))
            elif url.startswith("hf://"):
                raise ShardmillError("Name a release on the Hub as hf://datasets/owner/name.")
            else:
                self._transport = (Http if re.match("https?://", url, re.IGNORECASE) else Fsspec)(url)
                self._pin_release(revision)
        except MISSHAPEN:
            raise ShardmillError(f"{self.root} has a damaged list of releases. Publish again.") from None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_ahead": None}

    def index(self) -> bytes:
        return self._get(self.whole(INDEX_FILE))

    def expect(self, name: str, size: int | None = None) -> None:
        refuse_outside(name)
        self.whole(name)
        if size is not None and (found := self._sizes.setdefault(name, size)) != size:
            raise self.damaged(name, f"has {found:,} bytes, not {size:,}")

    def size(self, name: str) -> int:
        if name not in self._sizes:
            self._sizes[name] = self._retried(name, lambda: self._transport.size(self._object(name)))
        return self._sizes[name]

    def noted(self, name: str) -> bool:
        return name in (self.hashes or ())

    def read(self, part: ByteRange) -> memoryview:
        key, size = self._entry(part)
        while True:
            data = self._cache.read(key, size, functools.partial(self._download, part, size, ATTEMPTS))
            if part in self._checked or part.holds(data):
                self._checked.add(part)
                return data
            self._cache.discard(key, size)

    def fetch_ahead(self, parts: Iterable[ByteRange]) -> None:
        """Parts that follow one another in a file come in one request."""
        runs: list[list[ByteRange]] = []
        last: dict[str, list[ByteRange]] = {}
        for part in parts:
            if part.stop is not None and self._cache.has(*self._entry(part)):
                continue
            run = last.get(part.name, [])
            if (
                run
                and len(run) < RUN
                and run[-1].start <= part.start <= (run[-1].stop or -1) <= (part.stop or 0)
            ):
                run.append(part)
            else:
                last[part.name] = [part]
                runs.append(last[part.name])
        if not self._ahead or self._ahead.process != os.getpid():
            self._ahead = _Threads(self._fetch)
        self._ahead.add(runs)

    def _fetch(self, run: list[ByteRange]) -> None:
        """Makes few attempts and raises nothing, since `read` tries again and reports the error."""
        with contextlib.suppress(ShardmillError, OSError):
            entries = [self._entry(part) for part in run]
            if all(self._cache.has(*entry) for entry in entries):
                return
            with self._cache.claimed(entries) as claims:
                claimed = zip(run, entries, claims, strict=True)
                for mine, group in itertools.groupby(claimed, lambda each: each[2] is not None):
                    if mine:
                        self._fetch_claimed([(part, size, file) for part, (_, size), file in group if file])

    def _fetch_claimed(self, run: list[tuple[ByteRange, int, BinaryIO]]) -> None:
        (first, size, file), stop = run[0], run[-1][0].start + run[-1][1]
        if len(run) == 1:
            self._download(first, size, 2, file)
            return self._cache.keep([file])
        pieces = functools.partial(self._transport.pieces, self._object(first.name), first.start, stop)
        data, right = memoryview(self._retried(first.name, lambda: b"".join(pieces()), 2)), []
        for part, size, file in run:
            if part.holds(own := data[part.start - first.start :][:size]):
                file.truncate(0)
                _write(file, own)
                right.append(file)
                self._checked.add(part)
        return self._cache.keep(right)

    def _entry(self, part: ByteRange) -> tuple[str, int]:
        """Its key and size. The key is from the content, so releases and URLs share what they have alike."""
        stop = self.size(part.name) if part.stop is None else part.stop
        return f"{str(self.whole(part.name).checksum)[:24]}{part.start:012x}", stop - part.start

    def _download(self, part: ByteRange, size: int, attempts: int, file: BinaryIO) -> None:
        def done() -> int:
            return file.seek(0, os.SEEK_END)

        def attempt() -> None:
            if (at := done()) < size:
                for piece in self._transport.pieces(
                    self._object(part.name), part.start + at, part.start + size
                ):
                    _write(file, memoryview(piece))

        for _ in range(FEW_ATTEMPTS):
            self._retried(part.name, attempt, attempts, done)
            if done() == size and part.holds(mapped(file.fileno(), size)):
                self._checked.add(part)
                return
            file.truncate(0)
        raise self._wrong(part.name)

    def _get(self, part: ByteRange) -> bytes:
        for _ in range(FEW_ATTEMPTS):
            data = self._retried(part.name, lambda: self._transport.get(self._object(part.name)))
            if part.holds(data):
                return data
        raise self._wrong(part.name)

    def _object(self, name: str) -> str:
        return self._objects.get(name, name)

    def _retried(self, name: str, attempt: Callable[[], Any], *more: Any) -> Any:
        try:
            return with_retries(f"{self.root}/{name}", attempt, *more)
        except Absent:
            raise ShardmillError(
                f"{self.root}/{name} is missing. Later publishes, or one that took data out, may have deleted "
                "this release. Open the URL again, and load the run's state."
            ) from None

    def _wrong(self, name: str) -> ShardmillError:
        return self.damaged(name, f"arrived {FEW_ATTEMPTS} times with bytes that do not have their checksum")

    def _pin_commit(self, repo: str, revision: str | None) -> None:
        endpoint = Hub.client().constants.ENDPOINT
        hub, api = Hub(endpoint), f"{endpoint}/api/datasets/{repo}"

        def ask(url: str) -> tuple[Any, str | None]:
            data, following = with_retries(str(self.root), lambda: hub.page(url), FEW_ATTEMPTS)
            return json.loads(data), following

        commit, page = None, f"{api}/commits/main" if re.fullmatch("[0-9a-f]{6,32}", revision or "") else None
        with contextlib.suppress(Absent):
            while page and not commit:  # a publish has its release's digest in its title
                commits, page = ask(page)
                title = rf"Publish \S+ {(revision or '')[:12]}"
                commit = next((each["id"] for each in commits if re.match(title, each["title"])), None)
        try:
            self.revision = commit or ask(f"{api}/revision/{quote(revision or 'main', safe='')}")[0]["sha"]
        except Absent:
            raise ShardmillError(
                f"{self.root} is not on the Hub, or has no revision {revision or 'main'!r}. {Hub.advice}"
            ) from None
        self._transport = Hub(f"{endpoint}/datasets/{repo}/resolve/{self.revision}")
        self._read_own_manifest()

    def _pin_release(self, revision: str | None) -> None:
        releases = newest_entry(str(self.root), self._entry_of_log)[0]["releases"]
        if not releases:  # the release's folder, served as it is
            if revision:
                raise ShardmillError(f"{self.root} has no {POINTER_FILE}, and so no `revision` to choose.")
            return self._read_own_manifest()
        chosen = releases[choose_release(str(self.root), [each["release"] for each in releases], revision)]
        self.revision, listing = chosen["release"], chosen["listing"]
        refuse_outside(listing)
        data = self._get(ByteRange(f"{OBJECTS}/{listing}", 0, None, listing[:64]))
        files = upgrade_listing(json.loads(data))["files"]
        self.hashes = {name: bytes.fromhex(file["sha256"]).hex() for name, file in files.items()}
        self._sizes = {name: natural(file["size"]) for name, file in files.items()}
        self._objects = {name: f"{OBJECTS}/{file['object']}" for name, file in files.items()}
        for name in self._objects.values():
            refuse_outside(name)
        return None

    def _entry_of_log(self, name: str) -> Any:
        """None if there is none. A pointer that a killed publish left torn counts as none."""
        garbled = 0

        def attempt() -> Any:
            nonlocal garbled
            try:
                return json.loads(self._transport.get(name))
            except Absent:
                return None
            except Denied:  # over HTTP, S3 says so of a missing file
                if isinstance(self._transport, Http):
                    return None
                raise
            except ValueError:
                if (garbled := garbled + 1) > 1 and name == POINTER_FILE:
                    return None
                raise Transient("it is not JSON") from None

        return with_retries(
            f"{self.root}/{name}", attempt, FEW_ATTEMPTS if name == POINTER_FILE else ATTEMPTS
        )

    def _read_own_manifest(self) -> None:
        """Nothing lists the manifest's own hash, so it must arrive twice alike."""
        seen: list[bytes] = []
        while len(seen) == len(set(seen)):
            if len(seen) > FEW_ATTEMPTS:
                raise self._wrong(MANIFEST_FILE)
            try:
                name = f"{self.root}/{MANIFEST_FILE}"
                seen.append(with_retries(name, lambda: self._transport.get(MANIFEST_FILE)))
            except Absent:
                raise ShardmillError(
                    f"{self.root} holds no Shardmill release. Give the URL that it was published to, and the set "
                    "as `name`."
                ) from None
        self.read_manifest(seen[-1])


def _write(file: BinaryIO, data: memoryview) -> None:
    while data:
        data = data[file.write(data) :]


class _Threads:
    """Works through runs of parts in order. Its threads end when there are none, and never keep the process alive."""

    def __init__(self, work: Callable[[list[ByteRange]], None]) -> None:
        self.process, self._work = os.getpid(), work
        self._queue: collections.deque[list[ByteRange]] = collections.deque()
        self._lock, self._running = threading.Lock(), 0

    def add(self, runs: Iterable[list[ByteRange]]) -> None:
        with self._lock:
            self._queue.extend(runs)
            more = min(THREADS - self._running, len(self._queue))
            self._running += more
        for _ in range(more):
            threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._running -= 1
                    return
                run = self._queue.popleft()
            self._work(run)

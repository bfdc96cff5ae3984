"""Files under an fsspec URL. A URL may hold credentials, so no message quotes one, or a library's words."""

import contextlib
import functools
import hashlib
import posixpath
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, TypeVar

from shardmill.base.digests import file_sha256
from shardmill.base.disk import flush
from shardmill.base.errors import ShardmillError, fsspec_errors
from shardmill.base.progress import Progress
from shardmill.recipe.publish import shown_url

Item = TypeVar("Item")
Result = TypeVar("Result")

STREAMS = 4
BLOCK_BYTES = 16 << 20
MOST_PARTS = 9_000  # S3 takes 10,000 for one file
_thread = threading.local()


def in_threads(
    task: Callable[[Item], Result], items: Sequence[Item], progress: Progress, verb: str
) -> list[Result]:
    """A failure or an interrupt also ends the transfers under way, which may have hours to go."""
    ended, results = threading.Event(), []
    pool = ThreadPoolExecutor(STREAMS, initializer=setattr, initargs=(_thread, "ended", ended))
    try:
        for result in pool.map(task, items):
            results.append(result)
            progress.stage(f"{verb} files ({len(results):,} of {len(items):,} done)")
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)
    return results


def _cancellation() -> Callable[..., None]:
    """A function that raises once this thread's `in_threads` has ended."""
    ended = getattr(_thread, "ended", threading.Event())

    def check(*_: object, **__: object) -> None:
        if ended.is_set():
            raise CancelledError

    return check


def changed_since_check(name: str) -> ShardmillError:
    return ShardmillError(f"{name} changed after it was checked. Nothing was published. Build again.")


def _link_new(source: Path, target: Path) -> None:
    """fsspec's own exclusive write looks and then writes, which two processes can both do."""
    target.parent.mkdir(exist_ok=True)
    flush([source])
    try:
        target.hardlink_to(source)
    except OSError:  # a file system without links. Where the target exists, this fails too
        data = source.read_bytes()
        with target.open("xb") as file:
            file.write(data)


class Storage:
    """Names are relative to the URL. Retries are the file system's own."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.name = shown_url(url)
        with fsspec_errors(self.name, "opened"):
            self._system, root = fsspec.core.url_to_fs(
                url, skip_instance_cache=True, use_listings_cache=False
            )
        self._root = root.rstrip("/")

    def names(self, folder: str = "") -> dict[str, int]:
        """The size of each file in `folder` or below it, by its name within `folder`."""
        with fsspec_errors(self.name, "listed"), contextlib.suppress(FileNotFoundError):
            found = self._system.find(top := self._path(folder), detail=True)
            return {posixpath.relpath(path, top): info["size"] for path, info in found.items()}
        return {}

    def read(self, name: str, most: int, refused_as_missing: bool = False) -> bytes | None:
        """The first `most` bytes, or None if there is no such file."""
        with fsspec_errors(self.name, "read"), contextlib.suppress(FileNotFoundError):
            try:
                return self._system.cat_file(self._path(name), start=0, end=most)
            except Exception as error:
                refused = isinstance(error, PermissionError) or getattr(error, "status", None) == 403
                if not (refused and refused_as_missing):
                    raise
        return None

    def download(self, name: str, target: Path) -> str | None:
        """Returns the SHA-256 of what arrived, or None if there is no such file."""
        from fsspec.callbacks import Callback

        target.parent.mkdir(parents=True, exist_ok=True)
        watching = Callback(hooks={"cancel": _cancellation()})
        with fsspec_errors(self.name, "downloaded"), contextlib.suppress(FileNotFoundError):
            self._system.get_file(self._path(name), str(target), callback=watching)
            return file_sha256(target)
        return None

    def write(self, name: str, data: bytes) -> None:
        with fsspec_errors(self.name, "written"), self._writing(name, len(data)) as file:
            file.write(data)

    def create(self, name: str, data: bytes, aside: str) -> bool:
        """Writes a file unless there is one, and says whether `data` is now there. It appears whole.

        `aside` is a name that no one else uses. S3 and Google Cloud Storage need none: they take the condition.
        """
        from fsspec.implementations.local import LocalFileSystem

        try:
            with fsspec_errors(self.name, "written"):
                if isinstance(self._system, LocalFileSystem):
                    self.write(aside, data)
                    _link_new(Path(self._path(aside)), Path(self._path(name)))
                else:
                    self._in_folder(name, self._system.pipe_file, data, mode="create")
        except ShardmillError:
            # Stores report a file that exists in many ways, also after a retry of a write that arrived.
            if self.read(name, 1) is None:
                raise
        return self.read(name, len(data) + 1) == data

    def upload(self, source: Path, name: str, sha256: str | None = None) -> None:
        """The last block waits for the hash, so a file that has its full size there has the right bytes."""
        total, held, check = hashlib.sha256(), b"", _cancellation()
        with (
            source.open("rb") as file,
            fsspec_errors(self.name, "written"),
            self._writing(name, source.stat().st_size) as copy,
        ):
            for block in iter(functools.partial(file.read, BLOCK_BYTES), b""):
                check()
                copy.write(held)
                total.update(held := block)
            if sha256 not in (None, total.hexdigest()):
                raise changed_since_check(source.name)
            copy.write(held)

    def send_folder(self, folder: Path, progress: Progress | None = None) -> None:
        names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        in_threads(lambda name: self.upload(folder / name, name), names, progress or Progress(), "Uploading")

    def delete(self, name: str) -> None:
        with fsspec_errors(self.name, "cleared of old files"), contextlib.suppress(FileNotFoundError):
            self._system.rm_file(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".removesuffix("/")

    def _writing(self, name: str, size: int) -> IO[bytes]:
        return self._in_folder(name, self._system.open, "wb", block_size=max(BLOCK_BYTES, size // MOST_PARTS))

    def _in_folder(self, name: str, write: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
        path = self._path(name)
        try:
            return write(path, *arguments, **options)
        except FileNotFoundError:  # only where folders are real; s3fs would make a bucket of a mistyped name
            self._system.makedirs(posixpath.dirname(path), exist_ok=True)
            return write(path, *arguments, **options)

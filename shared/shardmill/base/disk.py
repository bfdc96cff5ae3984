"""File operations that leave either the old state or the new one, whenever the process dies."""

import contextlib
import ctypes
import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

PARTIAL = ".partial"
SENT_AT_ONCE = 1 << 20
_held: set[int] = set()
_libc = ctypes.CDLL(None)


def scratch_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(6).hex()}{PARTIAL}")


def write_whole(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_name(path)
    try:
        with scratch.open("wb") as file:
            file.writelines(chunks)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path) -> None:
    with contextlib.suppress(OSError):
        return os.link(source, target)  # the usual case: a new name, in a folder that is there
    if source == target:
        return None
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_name(target)
    try:
        try:
            os.link(source, scratch)
        except FileNotFoundError:
            raise
        except OSError:
            shutil.copyfile(source, scratch)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def writing_at(path: Path, offset: int = 0) -> Iterator[Callable[[Any], None]]:
    """Gives a function that writes bytes or an array. Other processes may be writing other ranges of the file.

    Linux is told to start sending what is written to the disk, so that a later `flush` has little to wait for.
    """
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        sent = file.seek(offset)

        def write(data: Any) -> None:
            nonlocal sent
            file.write(data)
            if (size := file.tell() - sent) >= SENT_AT_ONCE and hasattr(_libc, "sync_file_range"):
                where = ctypes.c_int64(sent), ctypes.c_int64(size)
                _libc.sync_file_range(file.fileno(), *where, 2)  # SYNC_FILE_RANGE_WRITE
                sent += size

        yield write


def flush(paths: Iterable[Path | str]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_folder(new: Path, target: Path) -> None:
    """Puts `new` at `target` and deletes what was there. Files that are open or mapped stay readable."""
    old = new
    if not target.exists():
        new.rename(target)
    elif not _exchange(new, target):
        old = _aside(target)
        shutil.rmtree(old, ignore_errors=True)
        target.rename(old)
        new.rename(target)
    flush([target.parent])
    shutil.rmtree(old, ignore_errors=True)


def recover_folder(target: Path) -> None:
    """Undoes what a process that died in or before `replace_folder` left. The caller holds the lock."""
    if _aside(target).exists() and not target.exists():
        _aside(target).rename(target)
    for leftover in [_aside(target), *target.parent.glob(f".{target.name}.*{PARTIAL}")]:
        shutil.rmtree(leftover, ignore_errors=True)


def _aside(target: Path) -> Path:
    return target.with_name(f".{target.name}.previous")


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two paths in one step, where the system and the file system can."""
    swap, here = 2, -100  # RENAME_EXCHANGE and RENAME_SWAP; AT_FDCWD
    if hasattr(_libc, "renameat2"):
        return _libc.renameat2(here, bytes(a), here, bytes(b), swap) == 0
    return hasattr(_libc, "renamex_np") and _libc.renamex_np(bytes(a), bytes(b), swap) == 0


@contextlib.contextmanager
def locked(
    path: Path, *, shared: bool = False, keep_file: bool = False, waiting: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Holds a kernel lock, which ends with the process. An exclusive holder removes the file after it.

    With `keep_file` it does not, so the next holder needs no room on the disk.

    filelock has no shared `flock`, and importing it would add a tenth of a second to every command.
    """
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _held.add(descriptor)
        try:
            try:
                fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                waiting()
                fcntl.flock(descriptor, mode)
            if not _still_at(descriptor, path):
                continue
            try:
                yield
            finally:
                if not (shared or keep_file):
                    path.unlink(missing_ok=True)
            return
        finally:
            _held.discard(descriptor)
            os.close(descriptor)


def _still_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _drop_inherited_locks() -> None:
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)

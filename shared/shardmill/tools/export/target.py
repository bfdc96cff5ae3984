"""Where an export goes. A folder appears whole or not at all, and the next run clears what a killed one left."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from shardmill.base.digests import digest
from shardmill.base.disk import PARTIAL, scratch_name
from shardmill.base.errors import ShardmillError
from shardmill.base.progress import Progress
from shardmill.reader import looks_like_url
from shardmill.recipe.publish import is_url
from shardmill.release.manifest import LARGEST, files_in
from shardmill.tools.export.summary import EXPORT_FILE
from shardmill.tools.storage import Storage

RUNNING = "export.lock"  # in a scratch folder, and locked for as long as its export lives
UPLOADING = "export.partial"  # at a URL, while files are sent. It lists them


@contextlib.contextmanager
def staging(target: Path | str, root: Path | None, progress: Progress) -> Iterator[Path]:
    """A folder whose files reach the target once they are all written. `root` is the local release."""
    storage = Storage(str(target)) if is_url(str(target)) else None
    try:
        if storage:
            _unfinished_upload(storage)
            name = f"shardmill-export-{digest(storage.name)[:12]}"
            with _scratch(Path(tempfile.gettempdir(), name)) as staged:
                yield staged
                _upload(staged, storage, progress)
        else:
            with _scratch(destination := _destination(Path(target), root)) as staged:
                yield staged
                staged.rename(destination)
    except OSError as error:
        place = "The temporary folder (TMPDIR)" if storage else target
        raise ShardmillError(f"{place} cannot be written: {error.strerror or error}.") from None


def _destination(target: Path, root: Path | None) -> Path:
    if looks_like_url(target):
        raise ShardmillError(
            "The target looks like a URL that lost a slash. Give it as text, such as s3://bucket/x."
        )
    path = Path(os.path.realpath(target))
    if root and path.is_relative_to(root):
        raise ShardmillError(
            f"{target} is inside the release, which a build replaces. Choose another target."
        )
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ShardmillError(f"{target} exists already. Remove it, or choose a new or empty folder.")
    if path == Path.cwd():
        raise ShardmillError(
            "The target replaces an empty folder, so it cannot be the working one. Name another."
        )
    return path


@contextlib.contextmanager
def _scratch(destination: Path) -> Iterator[Path]:
    for other in destination.parent.glob(f".*{PARTIAL}"):
        if _is_abandoned(other, destination):
            shutil.rmtree(other, ignore_errors=True)
    scratch = scratch_name(destination)
    try:
        (staged := scratch / "files").mkdir(parents=True)
        with (scratch / "new").open("wb") as lock:
            with contextlib.suppress(OSError):  # a file system without locks
                fcntl.flock(lock, fcntl.LOCK_EX)
                (scratch / "new").rename(scratch / RUNNING)
            yield staged
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _is_abandoned(folder: Path, destination: Path) -> bool:
    """A folder with no lock may be another program's, unless it is named after this export's target."""
    try:
        with (folder / RUNNING).open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return folder.name.removesuffix(PARTIAL).rpartition(".")[0] == f".{destination.name}"
    except OSError:
        return False
    return True


def _unfinished_upload(storage: Storage) -> set[str]:
    """The files that a killed export sent. Refuses a URL that holds any other."""
    names = set(storage.names()) - {UPLOADING}
    listed = (storage.read(UPLOADING, LARGEST) or b"").decode(errors="replace").splitlines() if names else []
    if not names <= set(listed):
        raise ShardmillError(f"{storage.name} holds files already. Remove them, or choose another URL.")
    return names


def _upload(folder: Path, storage: Storage, progress: Progress) -> None:
    for name in _unfinished_upload(storage):
        storage.delete(name)
    # The first line tells this run's list from that of a later one, which has then deleted its files.
    listing = "\n".join([f"# {os.urandom(8).hex()}", *files_in(folder)]).encode()
    storage.write(UPLOADING, listing)
    summary = (folder / EXPORT_FILE).rename(folder.parent / EXPORT_FILE)
    storage.send_folder(folder, progress)
    if storage.read(UPLOADING, len(listing)) != listing:
        raise ShardmillError(f"Another export to {storage.name} began meanwhile, and replaces this one.")
    storage.upload(summary, EXPORT_FILE)
    storage.delete(UPLOADING)

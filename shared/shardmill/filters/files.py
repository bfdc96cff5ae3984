"""The files that filters read, such as a model: found beside the recipe or on the Hub, and pinned by their bytes."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shardmill.base.digests import digest, file_sha256, stamp
from shardmill.base.display import listed
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import PinnedTokenizer
from shardmill.base.store import Store
from shardmill.hub.tokenizers import download_tokenizer
from shardmill.recipe.filters import FileName
from shardmill.recipe.model import Recipe

_ON_THE_HUB = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:/(.+))?")


@dataclass(frozen=True)
class FilterFile:
    path: Path
    pin: PinnedTokenizer  # a local file's name is without its folders

    @property
    def name(self) -> str:
        return self.pin.name

    @property
    def key(self) -> str:
        return self.pin.digest


def find_filter_files(
    recipe: Recipe, store: Store, pins: Sequence[PinnedTokenizer], locked: bool
) -> dict[FileName, FilterFile]:
    """A file on the Hub stays at the lock's commit, unless the recipe names a `revision`."""
    found = {}
    for name in dict.fromkeys(name for lane in recipe.used_lanes for name in recipe.lanes[lane].filter_files):
        local = (folder / os.path.expanduser(name.path) for folder in recipe.folders)
        if path := next(filter(Path.is_file, local), None):
            pinned_name, commit = path.name, None
        else:
            path, pinned_name, commit = _from_hub(name, recipe.folders, pins, locked)
        key = digest("sha256", ascii(str(path)), stamp(path.stat()))
        if (sha256 := store.memo(key)) is None:
            store.put_memo(key, sha256 := file_sha256(path))
        if locked and all(pin.digest != sha256 for pin in pins):
            raise ShardmillError(
                f"{pinned_name}, which a filter reads, differs from the lock's. Restore it, or build without --locked."
            )
        found[name] = FilterFile(path, PinnedTokenizer(name=pinned_name, revision=commit, digest=sha256))
    return found


def _from_hub(
    name: FileName, folders: Sequence[Path], pins: Sequence[PinnedTokenizer], locked: bool
) -> tuple[Path, str, str]:
    parts, first = _ON_THE_HUB.fullmatch(name.path), name.path.partition("/")[0]
    is_local = any((folder / first).is_dir() for folder in folders)
    if not (name.suffixes and parts) or parts[1].endswith(name.suffixes) or is_local:
        raise ShardmillError(f"A filter reads {name.path}, and there is no such file beside the recipe.")
    repo, file = parts.groups()
    own = [pin for pin in pins if pin.revision and pin.name.startswith(f"{repo}/")]
    pin = next((pin for pin in own if pin.name == f"{repo}/{file}" or (not file and len(own) == 1)), None)
    revision = pin.revision if pin and (locked or not name.revision) else name.revision
    try:
        if not file:
            is_pinned = pin and revision == pin.revision
            file = (
                pin.name[len(repo) + 1 :] if pin and is_pinned else _only_file(repo, revision, name.suffixes)
            )
        root, commit = download_tokenizer(repo, revision, [file], [])
    except ShardmillError as error:
        raise ShardmillError(f"{name.path}: {str(error).replace('The tokenizer', 'the model')}") from None
    if not (root / file).is_file():
        raise ShardmillError(f"The Hub repo {repo} has no file {file}.")
    return root / file, f"{repo}/{file}", commit


def _only_file(repo: str, revision: str | None, suffixes: tuple[str, ...]) -> str:
    from shardmill.hub.client import Repo

    home = Repo(repo, "model")
    files = sorted(
        name for name in home.with_retries(lambda: home.tree(revision or "main")) if name.endswith(suffixes)
    )
    if len(files) != 1:
        raise ShardmillError(
            f"the repo has several models: {listed(files, 5)}. Name one, as in `{repo}/{files[0]}`."
            if files
            else f"the repo has no {' or '.join(suffixes)} file."
        )
    return files[0]

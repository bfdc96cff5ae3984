"""The files that an `hf://` path names, at the newest commit or at those in the lock.

A file is a verified copy in the store if it is small or wanted whole, else it is read by range. To find a
config's and split's files, `datasets` is shown a local folder with the repo's card and empty files. So its
rules apply, while every request stays with our time-outs and retries, at one commit.
"""

import contextlib
import csv
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self
from urllib.parse import unquote

from shardmill.base.digests import digest, stamp
from shardmill.base.disk import PARTIAL, locked
from shardmill.base.display import listed, nearest
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import PinnedFile
from shardmill.base.models import inside
from shardmill.base.store import Store
from shardmill.hub.client import Entry, MissingRevision, Repo
from shardmill.recipe.publish import is_repo_name
from shardmill.recipe.source import Reading, SourceSpec
from shardmill.sources.archives import outer_file
from shardmill.sources.files import InputFile, Listing
from shardmill.sources.formats.detection import format_by_name, is_archive
from shardmill.sources.paths import find
from shardmill.sources.splits import EVERY_SPLIT, split_named

# Raise this when the same address may select other files, so that stored listings are not reused.
LISTING_VERSION = 3
_PATH = re.compile(
    r"hf://((?P<kind>dataset|model)s/)?(?P<name>[^/@]+/[^/@]+)"
    r"(@(?P<revision>refs/convert/[^/]+|refs/pr/\d+|[^/]+))?(/(?P<rest>.*))?"
)
CONVERTED = "refs/convert/parquet"  # the Hub's own copy of a dataset, as `config/split/*.parquet`


def names_no_files(path: str) -> bool:
    """Whether the path leaves it to `config` and `split` to choose them."""
    match = _PATH.fullmatch(path)
    return bool(match and not (match["rest"] or "").strip("/"))


@dataclass(frozen=True)
class Address:
    repo: Repo
    revision: str | None
    pattern: str  # empty for a config and split
    config: str | None
    split: str
    format: str | None

    @classmethod
    def parse(cls, path: str, spec: SourceSpec) -> Self:
        match = _PATH.fullmatch(path)
        if not match or not is_repo_name(match["name"]) or path.startswith(("hf://spaces/", "hf://buckets/")):
            raise ShardmillError(
                "write a Hub path as `hf://datasets/owner/name`, `hf://datasets/owner/name/<path or glob>` or, "
                "for a model repo, `hf://owner/name/<path or glob>`."
            )
        repo = Repo(match["name"], "dataset" if match["kind"] == "dataset" else "model")
        pattern, revision = (match["rest"] or "").strip("/"), match["revision"] and unquote(match["revision"])
        if not pattern and repo.kind == "model":
            raise ShardmillError(
                f"`{path}` is a model repo, so name a file in it. For a dataset, write `hf://datasets/{repo.name}`."
            )
        if pattern and spec.config:
            raise ShardmillError(f"`{path}` names files, so it takes no `config`.")
        if revision and spec.revision:
            raise ShardmillError(f"`{path}` has a revision in it, so it takes no `revision`.")
        return cls(repo, revision or spec.revision, pattern, spec.config, spec.split or "train", spec.format)

    def listed(self, revision: str | None, store: Store) -> "_Listed":
        """A commit never changes, so this is done once for each."""
        repo = self.repo
        commit = repo.with_retries(lambda: repo.commit(revision))
        key = digest("hub", LISTING_VERSION, commit, replace(self, revision=None), self.revision == CONVERTED)
        if (memo := store.memo(key)) is None:
            tree, skipped, options = self.tree(commit), list[str](), dict[str, Any]()
            if self.pattern:
                paths, skipped = _matching(self.pattern, tree, self.format)
            elif self.revision == CONVERTED:
                paths = _converted(repo.name, tree, self.config, self.split)
            else:
                paths, options = split_files(repo, commit, tree, self.config, self.split)
            store.put_memo(key, memo := [[list(tree[path]) for path in paths], skipped, options])
        given = tuple((key, tuple(v) if isinstance(v, list) else v) for key, v in memo[2].items())
        return _Listed(commit, [Entry(*entry) for entry in memo[0]], memo[1], given)

    def tree(self, commit: str) -> dict[str, Entry]:
        return self.repo.with_retries(lambda: self.repo.tree(commit))


class _Listed(NamedTuple):
    commit: str
    entries: list[Entry]
    skipped: list[str]
    options: tuple[tuple[str, Any], ...]  # the card's, as keys of `Reading`


def list_hub(path: str, spec: SourceSpec, store: Store, pinned: Sequence[PinnedFile] | None) -> Listing:
    address = Address.parse(path, spec)
    if pinned is None:
        at = address.listed(address.revision, store)
        if not (at.entries or at.skipped or spec.optional):
            raise _nothing_matches(address, at.commit)
        found, skipped = [(at, entry) for entry in at.entries], at.skipped
    else:
        found, skipped = _as_pinned(address, store, pinned)
    files: list[InputFile] = [
        HubFile(e.path, e.size, e.hash, address.repo, at.commit, e, store, options=at.options)
        for at, e in found
    ]
    return Listing(files, skipped)


def _as_pinned(
    address: Address, store: Store, pinned: Sequence[PinnedFile]
) -> tuple[list[tuple[_Listed, Entry]], list[str]]:
    """Each file at its own commit. The caller refuses a lock whose files are not all found."""
    newest = [pin for pin in {pin.name: pin for pin in pinned}.values() if pin.revision]
    found: dict[str, tuple[_Listed, Entry]] = {}
    skipped: list[str] = []
    for revision in dict.fromkeys(pin.revision for pin in newest):
        try:
            at = address.listed(revision, store)
        except MissingRevision:
            # The commit is another path's, or history was squashed. A file with the same hash will do.
            at = address.listed(address.revision, store)
        # A second file of one name is pinned as `2/<name>`.
        wanted = {
            (outer_file(name), pin.version)
            for pin in newest
            if pin.revision == revision
            for name in (pin.name, re.sub(r"^\d+/", "", pin.name))
        }
        entries, skipped = at.entries, at.skipped
        if once_taken := {name for name, _ in wanted}.intersection(
            skipped
        ):  # the lock has what a listing now skips
            entries += [entry for path, entry in address.tree(at.commit).items() if path in once_taken]
        found |= {entry.path: (at, entry) for entry in entries if (entry.path, entry.hash) in wanted}
    return list(found.values()), [name for name in skipped if name not in found]


def _matching(pattern: str, tree: dict[str, Entry], format: str | None) -> tuple[list[str], list[str]]:
    """As for local paths, except that a folder with files whose names show a format gives only those."""
    folders: defaultdict[str, dict[str, bool]] = defaultdict(dict)
    for path in tree:
        parts = path.split("/")
        for at, part in enumerate(parts):
            # A saved `DatasetDict` on the Hub is not refused: its splits are told by their names.
            if part != "dataset_dict.json":
                folders["/".join([*parts[:at], ""])][part] = at + 1 < len(parts)
    paths, skipped = find(folders.__getitem__, pattern.split("/"), format)
    if folders.get(f"{pattern}/") and (known := {p for p in paths if format_by_name(p) or is_archive(p)}):
        skipped += [path for path in paths if path not in known]
        paths = list(known)
    return sorted(paths), skipped


def _converted(name: str, tree: dict[str, Entry], config: str | None, split: str) -> list[str]:
    places = {
        path: path.split("/") for path in sorted(tree) if path.endswith(".parquet") and path.count("/") > 1
    }
    configs = list(dict.fromkeys(parts[0] for parts in places.values()))
    chosen = config or (configs[0] if len(configs) == 1 else "default")
    if chosen not in configs:
        raise _no_config(name, config, configs)
    # A large split is in folders such as `train-part0`. One named `partial-train` holds only the start.
    splits = {
        path: re.sub(r"-part\d+$", "", parts[1]) for path, parts in places.items() if parts[0] == chosen
    }
    if split not in (EVERY_SPLIT, *splits.values()):
        raise _no_split(name, split, list(dict.fromkeys(splits.values())))
    return [path for path, own in splits.items() if split in (own, EVERY_SPLIT)]


def _nothing_matches(address: Address, commit: str) -> ShardmillError:
    repo = address.repo
    hint = nearest(address.pattern, list(address.tree(commit)))
    what = f"matches `{address.pattern}`" if address.pattern else f"is in the split `{address.split}`"
    return ShardmillError(f"no file of `{repo.name}` {what}. Its files are listed at {repo.page}.{hint}")


METADATA = ("README.md", ".huggingface.yaml", "dataset_infos.json")
NAMES_SHOWN = 12


def split_files(
    repo: Repo, commit: str, tree: dict[str, Entry], config: str | None, split: str
) -> tuple[list[str], dict[str, Any]]:
    """The files, and how the card says to read them."""
    by_path = f"Name its files instead: `hf://datasets/{repo.name}/<path or glob>`."
    if f"{repo.name.partition('/')[2]}.py" in tree:
        raise ShardmillError(f"`{repo.name}` is loaded by a script, which is never run. {by_path}")
    contents = {name: repo.read(commit, tree[name]) for name in METADATA if name in tree}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "repo").resolve()
        try:
            root.mkdir()
            for path in tree:
                (root / inside(path)).parent.mkdir(parents=True, exist_ok=True)
                (root / path).write_bytes(contents.get(path, b""))
            paths, options = _resolve(repo.name, root, config, split)
            return [path for path in paths if path in tree], options
        except ShardmillError:
            raise
        except Exception as error:  # `datasets` raises many kinds for a card or a layout that it rejects
            said = " ".join(str(error).replace(str(root), repo.name).split())[:300].rstrip(".")
            raise ShardmillError(f"`datasets` finds no files in `{repo.name}`: {said}. {by_path}") from None


def _resolve(name: str, root: Path, config: str | None, split: str) -> tuple[list[str], dict[str, Any]]:
    import datasets

    datasets.disable_progress_bars()
    cache = str(root.with_name("cache"))
    try:
        builder = datasets.load_dataset_builder(str(root), config, cache_dir=cache)
    except ValueError:
        configs = datasets.get_dataset_config_names(str(root))
        if config in configs or (config is None and len(configs) < 2):
            raise
        raise _no_config(name, config, configs) from None
    splits = {str(key): files for key, files in (builder.config.data_files or {}).items()}
    chosen = [own for own in splits if split in (own, EVERY_SPLIT)]
    chosen = chosen or [own for own in splits if split_named(own) == split][:1]  # `dev` for `validation`
    if not chosen:
        raise _no_split(name, split, list(splits))
    files = [Path(file) for own in chosen for file in splits[own]]
    if not all(file.is_relative_to(root) for file in files):
        raise ValueError("its card names files outside the repo")
    paths = list(dict.fromkeys(file.relative_to(root).as_posix() for file in files))
    given = {
        field.name: (getattr(builder.config, field.name), field.default) for field in fields(builder.config)
    }
    return paths, _reading_keys({key: value for key, (value, default) in given.items() if value != default})


# Options that decide the records, and that no key of a source stands for.
_UNSUPPORTED = ("comment", "escapechar", "lineterminator", "skipfooter", "nrows", "filters")


def _reading_keys(card: dict[str, Any]) -> dict[str, Any]:
    """The reader options of a card's config, as keys of `Reading`."""
    odd = [key for key in _UNSUPPORTED if card.get(key)] + ["quotechar"] * (card.get("quotechar", '"') != '"')
    if odd:
        raise ValueError(f"its card sets the reader option `{odd[0]}`, which cannot be applied")
    names, header = card.get("column_names") or card.get("names"), card.get("header", "infer")
    keys = {
        "delimiter": card.get("delimiter") or card.get("sep"),
        "column_names": names,
        "encoding": card.get("encoding"),
        "quoted": False if card.get("quoting") == csv.QUOTE_NONE else None,
        "records_at": card.get("field"),
        "separator": {"line": "line", "paragraph": "blank_line", "document": "file"}.get(
            card.get("sample_by", "")
        ),
    }
    skipped = card.get("skiprows") or 0
    if header is None or (names and header == "infer"):
        keys["header_row"] = skipped  # given names replace a skipped header
    elif skipped or header != "infer":
        keys["header_row"] = skipped + (0 if header == "infer" else header) + 1
    given = Reading.model_validate({key: value for key, value in keys.items() if value is not None})
    return given.model_dump(mode="json", exclude_unset=True)


def _no_config(name: str, config: str | None, configs: list[str]) -> ShardmillError:
    fault = f"has no config `{config}`" if config else "has several configs"
    return ShardmillError(f"`{name}` {fault}. Set `config` to {_choices(config, configs)}")


def _no_split(name: str, split: str, splits: list[str]) -> ShardmillError:
    return ShardmillError(f"`{name}` has no split `{split}`. Set `split` to {_choices(split, splits)}")


def _choices(given: str | None, names: list[str]) -> str:
    return f"one of: {listed(names, NAMES_SHOWN)}." + (nearest(given, names) if given else "")


SMALL_BYTES = 8 << 20


@dataclass(frozen=True)
class HubFile(InputFile):
    repo: Repo
    commit: str
    entry: Entry
    store: Store
    whole: bool = False  # download and verify all of it before reading any

    @property
    def upstream(self) -> tuple[str | None, str | None]:
        return self.commit, self.entry.hash

    def in_full(self) -> Self:
        return replace(self, whole=True)

    @property
    def to_download(self) -> int:
        return self.size if self._copied and not self._path.exists() else 0

    def open(self) -> contextlib.AbstractContextManager[BinaryIO]:
        if self._copied:
            return self._copy().open("rb")
        from shardmill.sources.ranges import range_file

        total, hashed = self.entry.hasher(), 0

        def fetch(start: int, stop: int) -> bytes:
            """A file that is read from start to end is verified on the way."""
            nonlocal hashed
            data = self.repo.read_range(self.commit, self.entry, start, stop)
            if start <= hashed < stop:
                total.update(memoryview(data)[hashed - start :])
                hashed = stop
            if hashed == self.size and total.hexdigest() != self.entry.hash:
                raise self.repo.wrong_bytes(self.entry)
            return data

        return range_file(fetch, self.size)

    @property
    def _copied(self) -> bool:
        return self.whole or self.size <= SMALL_BYTES

    @property
    def _path(self) -> Path:
        return self.store.root / "downloads" / "hub" / self.entry.hash

    def _copy(self) -> Path:
        path = self._path
        if not self._verified(path):
            with locked(path.with_name(f".{path.name}.busy")):
                if not self._verified(path):
                    for leftover in path.parent.glob(f".{path.name}.*{PARTIAL}"):
                        leftover.unlink()
                    self.repo.download(self.commit, self.entry, path)
                    self.store.put_memo(self._memo, stamp(path.stat()))
        return path

    def _verified(self, path: Path) -> bool:
        """A copy is hashed again only if it was touched."""
        try:
            with path.open("rb") as file:
                now = stamp(os.fstat(file.fileno()))
                if self.store.memo(self._memo) == now:
                    return True
                if not self.entry.is_in(file):
                    return False
        except FileNotFoundError:
            return False
        self.store.put_memo(self._memo, now)
        return True

    @property
    def _memo(self) -> str:
        return digest("hub download", self.entry.hash)

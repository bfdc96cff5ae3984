"""Lists a source's files, whatever kind of source it is."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shardmill.base.errors import ShardmillError
from shardmill.base.lock import PinnedFile
from shardmill.base.notes import Notes
from shardmill.base.store import Store
from shardmill.recipe.functions import find_function
from shardmill.recipe.model import Recipe
from shardmill.recipe.source import HeldOutSpec, SourceSpec
from shardmill.sources.archives import unpacked
from shardmill.sources.computed import generated_file, loaded_files
from shardmill.sources.files import InputFile, Listing
from shardmill.sources.formats.detection import format_by_name
from shardmill.sources.paths import list_local
from shardmill.sources.selection import Listed, count_by_suffix, select, splits_of_files


def list_source(
    name: str,
    spec: SourceSpec,
    recipe: Recipe,
    store: Store,
    pinned: Sequence[PinnedFile] | None = None,
    notes: Notes | None = None,
) -> list[InputFile]:
    """The source's files as they are now, or, given `pinned`, at the upstream commits in the lock."""
    try:
        if spec.generator:
            function = find_function(spec.generator, recipe.folders)
            return [generated_file(function, spec.count or 0, recipe.seed)]
        if spec.loader:
            files = loaded_files(find_function(spec.loader, recipe.folders), spec.base, store)
            if not files and not spec.optional:
                raise ShardmillError(f"{spec.loader.function} returned no records.")
            return files
        return _list_paths(name, spec, recipe, store, pinned, notes or Notes())
    except ShardmillError as error:
        raise ShardmillError(f"Source `{name}`: {error}") from None


def describe_source(spec: SourceSpec) -> str:
    """Where the source is, in words that are safe to publish."""
    if call := spec.generator or spec.loader:
        return call.function
    return ", ".join(dict.fromkeys(path if path.startswith("hf://") else "own files" for path in spec.path))


def list_path(
    path: str, spec: SourceSpec, store: Store, pinned: Sequence[PinnedFile] | None = None
) -> Listing:
    if path.startswith("hf://"):
        from shardmill.sources.hub import list_hub

        listing = list_hub(path, spec, store, pinned)
    elif "://" in path:
        from shardmill.sources.remote import list_remote

        listing = list_remote(path, store, spec.format)
    else:
        listing = list_local(path, spec.base, spec.format)
    return unpacked(listing, spec.format, store)


def splits_of(spec: SourceSpec, store: Store) -> set[str]:
    """The splits that the source's files are named for, whether it reads them or not."""
    paths = [path for path in spec.path if not _is_hub_split(path)]
    files = [file for path in paths for file in list_path(path, spec, store).files]
    return set(splits_of_files(files, spec).values())


def _is_hub_split(path: str) -> bool:
    if not path.startswith("hf://"):
        return False
    from shardmill.sources.hub import names_no_files

    return names_no_files(path)


def _list_paths(
    name: str,
    spec: SourceSpec,
    recipe: Recipe,
    store: Store,
    pinned: Sequence[PinnedFile] | None,
    notes: Notes,
) -> list[InputFile]:
    listings = []
    for path in spec.path:
        listing = list_path(path, spec, store, pinned)
        if not (listing.files or spec.optional or (pinned is not None and path.startswith("hf://"))):
            raise _nothing_to_read(path, listing.skipped)
        folders = [part for part in re.split(r"[/\\]", path.partition("::")[0]) if part][-3:-1]
        listings.append(Listed([*folders, _last_part(path)], listing, _is_hub_split(path)))
    locked = None if pinned is None else {pin.name for pin in pinned}
    selection = select(listings, spec, store, locked, _withheld(name, spec, recipe, store))
    if not (selection.files or spec.optional or pinned):
        raise ShardmillError(
            "a withheld lane reads the same files, which this source would publish. Give each lane its own "
            "files, or a `where` that tells their records apart."
            if selection.unread["withheld_files"]
            else "`ignore` leaves out every file."
        )
    selection.report(name, notes)
    used, columnar = _used(name, spec, recipe), (None, "parquet", "arrow")
    return [
        replace(file, used=used) if (spec.format or format_by_name(file.name)) in columnar else file
        for file in selection.files
    ]


def _withheld(name: str, spec: SourceSpec, recipe: Recipe, store: Store) -> set[str]:
    """The versions of the files that only withheld lanes may read, if this source's lanes are published."""
    public = [lane for lane in recipe.lanes.values() if not lane.withhold]
    own = [lane for lane in public if name in (*lane.source, lane.validation)]
    sources = {
        source: recipe.sources[source]
        for lane in (recipe.lanes.values() if own and not isinstance(spec, HeldOutSpec) else ())
        if lane.withhold and not (lane.where and all(other.where for other in own))
        for source in lane.source
        if not any(source in other.source for other in public) and source != name
    }
    return {
        file.version
        for source, secret in sources.items()
        if secret.on_hub == spec.on_hub
        for file in _list_paths(source, secret.but(optional=True), recipe, store, None, Notes())
    }


def _used(name: str, spec: SourceSpec, recipe: Recipe) -> tuple[str, ...] | None:
    """The columns that the recipe names for a source. A `transform` or a held-out text may read any."""
    lanes = [lane for lane in recipe.lanes.values() if name in lane.source]
    if isinstance(spec, HeldOutSpec) or any(lane.transform for lane in lanes):
        return None
    keys = [spec.field, *dict(spec.columns).values(), *spec.columns.context]
    keys += [key for lane in lanes for key in lane.where]
    folded = [key.strip().casefold() for key in keys if isinstance(key, str)]
    return tuple(sorted({*folded, *(key.partition(".")[0] for key in folded)}))


def _last_part(path: str) -> str:
    if "://" in path:
        from shardmill.sources.remote import shown

        return shown(path)
    return Path(path).name


def _nothing_to_read(path: str, skipped: list[str]) -> ShardmillError:
    local = "://" not in path
    shown = path if local and not Path(path).is_absolute() else _last_part(path)
    if skipped:
        return ShardmillError(
            f"`{shown}` has only files that are not taken as data ({count_by_suffix(skipped)}). Set `format: "
            "document` to read each script as a document, or give a file's exact name in `path`."
        )
    return ShardmillError(
        f"no file matches `{shown}`." + " Paths are relative to the recipe's folder." * local
    )

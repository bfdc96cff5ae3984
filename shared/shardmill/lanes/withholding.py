"""Keeps a withheld lane's files out of the lanes that are published, whose folders may hold them too."""

import hashlib
from collections import defaultdict

from shardmill.base.digests import digest
from shardmill.base.errors import ShardmillError
from shardmill.base.notes import Notes
from shardmill.base.store import Store
from shardmill.recipe.lane import LaneSpec
from shardmill.recipe.model import Recipe
from shardmill.sources.files import InputFile, LocalFile
from shardmill.sources.listing import list_source


def without_withheld(
    files: dict[str, list[InputFile]], recipe: Recipe, store: Store, notes: Notes
) -> dict[str, list[InputFile]]:
    """`files` are by source. A withheld lane counts even if no set uses it."""
    kept = dict(files)
    public = {name: recipe.lanes[name] for name in recipe.used_lanes if not recipe.withheld(name)}
    for name, lane in recipe.lanes.items():
        if not lane.withhold:
            continue
        by_size: dict[int, list[InputFile]] = defaultdict(list)
        for source in recipe.sources_of(name):
            spec = recipe.sources[source]
            if source in files or spec.path:
                for file in files.get(source) or list_source(source, spec.but(optional=True), recipe, store):
                    by_size[file.size].append(file)
        for other, other_lane in public.items():
            # Two lanes that each choose among the records are meant to share files.
            for source in (
                () if _chooses(lane) and _chooses(other_lane) else kept.keys() & set(recipe.sources_of(other))
            ):
                shared = _shared(kept[source], by_size, store)
                if shared and len(shared) == len(kept[source]):
                    raise ShardmillError(
                        f"The lane `{other}` would publish what the lane `{name}` withholds: they read the same "
                        f"files, through the source `{source}`. Give them files of their own, give each a `where` "
                        "that chooses its records, or withhold both."
                    )
                kept[source] = [file for file in kept[source] if file.name not in shared]
    for source, own in kept.items():
        if count := len(files[source]) - len(own):
            text = (
                f"Source `{source}` leaves out {count:,} file{'s' * (count > 1)} that a withheld lane holds."
            )
            notes.add(source, "withheld_files", text)
    return kept


def _chooses(lane: LaneSpec) -> bool:
    return bool(lane.where or lane.transform)


def _shared(files: list[InputFile], withheld: dict[int, list[InputFile]], store: Store) -> set[str]:
    """The names of those that are a withheld file, or a copy of one."""
    sizes = {file.size for file in files if file.size} & withheld.keys()
    versions = {file.version for size in sizes for file in withheld[size]}
    shared = {file.name for file in files if file.size in sizes and file.version in versions}
    others = [file for file in files if file.size in sizes and file.name not in shared]
    contents = {_content(file, store) for size in {file.size for file in others} for file in withheld[size]}
    return shared | {file.name for file in others if _content(file, store) in contents}


def _content(file: InputFile, store: Store) -> str:
    """A remote file goes by its home's hash of it, and is not downloaded."""
    if not isinstance(file, LocalFile):
        return file.upstream[1] or file.version
    if (memo := store.memo(key := digest("sha256", file.version))) is None:
        with file.open() as stream:
            memo = hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
        store.put_memo(key, memo)
    return str(memo)

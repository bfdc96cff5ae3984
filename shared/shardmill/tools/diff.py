"""What differs between two releases, by their indexes, locks and manifests. No shard is read."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from shardmill.base.digests import file_sha256
from shardmill.base.lock import Lock
from shardmill.base.lock_changes import describe_changes
from shardmill.layouts.report import Report, SetFigures
from shardmill.release.manifest import CARD_FILE, read_manifest
from shardmill.release.recipe import Edit, ResolvedRecipe, changed_settings
from shardmill.tools.inspect import OpenRelease

K = TypeVar("K")
_COUNTS = ("documents", "tokens", "trained_tokens")
_LANE_SETTINGS = {"kind", "sources", "link", "withheld", "absent", "dedup"}


@dataclass(frozen=True)
class Members(Generic[K]):
    added: list[K]
    removed: list[K]
    changed: list[K]
    same: int

    @property
    def differ(self) -> bool:
        return bool(self.added or self.removed or self.changed)


@dataclass(frozen=True)
class SetDiff:
    lanes: dict[str, dict[str, tuple[int, int]]]  # for each lane whose counts differ: count -> old and new
    shards: Members[int]
    same_validation: bool | None  # None where neither release has a validation split


@dataclass(frozen=True)
class ReleaseDiff:
    same: bool
    settings: list[Edit]
    inputs: list[str]
    sets: dict[str, SetDiff]
    files: Members[str]
    new_bytes: int  # of the files that were added or changed


def compare(old_folder: Path, new_folder: Path) -> ReleaseDiff:
    old, new = OpenRelease(old_folder), OpenRelease(new_folder)
    files = _members(_hashes(old), _hashes(new))
    reports = Report(old.index), Report(new.index)
    written = [new.folder / name for name in files.added + files.changed]
    return ReleaseDiff(
        same=not files.differ,
        settings=_changed_settings(old, new),
        inputs=_input_changes(old.lock, new.lock),
        sets={name: _set(name, *reports) for name in {**old.index.sets, **new.index.sets}},
        files=files,
        new_bytes=sum(path.stat().st_size for path in written if path.is_file()),
    )


def _changed_settings(old: OpenRelease, new: OpenRelease) -> list[Edit]:
    """The recipes' keys. Where a release holds none, what the indexes show."""
    before, after = ResolvedRecipe.in_release(old.folder), ResolvedRecipe.in_release(new.folder)
    if not (before and after):
        return list(changed_settings(_settings(old), _settings(new)))
    tokenizers = (release.index.tokenizer.model_dump(include={"name", "sha256"}) for release in (old, new))
    return [*before.changes_to(after), *changed_settings(next(tokenizers), next(tokenizers), "tokenizer")]


def _settings(release: OpenRelease) -> dict[str, Any]:
    sets = {name: record.spec.model_dump(mode="json") for name, record in release.index.sets.items()}
    lanes = {
        name: lane.model_dump(mode="json", include=_LANE_SETTINGS)
        for record in release.index.sets.values()
        for name, lane in record.lanes.items()
    }
    return release.index.model_dump(mode="json", exclude={"sets"}) | {"lanes": lanes, "sets": sets}


def _hashes(release: OpenRelease) -> dict[str, str]:
    card = release.folder / CARD_FILE
    return read_manifest(release.folder) | ({CARD_FILE: file_sha256(card)} if card.is_file() else {})


def _members(old: Mapping[K, object], new: Mapping[K, object]) -> Members[K]:
    changed = [key for key in new if key in old and old[key] != new[key]]
    added, removed = [key for key in new if key not in old], [key for key in old if key not in new]
    return Members(added, removed, changed, len(new) - len(added) - len(changed))


def _input_changes(old: Lock, new: Lock) -> list[str]:
    """Locks that were begun apart number their files apart, so files are matched by name."""
    ids = {(source, file.name, file.start): file.id for source, file in old.files.values()}
    unused = itertools.count(max(old.files, default=0) + 1)
    sources = {
        source: tuple(file.but(id=ids.get((source, file.name, file.start), next(unused))) for file in files)
        for source, files in new.sources.items()
    }
    changes = describe_changes(
        old, Lock(**{**{key: getattr(new, key) for key in Lock.model_fields}, "sources": sources})
    )
    for source, files in old.sources.items():
        sizes = {file.name: file.size for file in new.sources.get(source, ())}
        lost = {file.name for file in files if file.start and sizes.get(file.name) == file.start}
        changes += [f"Source `{source}`, shrank: {name}." for name in sorted(lost)]
    return changes


def _set(name: str, old: Report, new: Report) -> SetDiff:
    before, after = _counts(old.sets.get(name)), _counts(new.sets.get(name))
    lanes = {
        lane: {
            key: (before.get(lane, {}).get(key, 0), after.get(lane, {}).get(key, 0))
            for key in before.get(lane) or after[lane]
        }
        for lane in {**before, **after}
        if before.get(lane) != after.get(lane)
    }
    shards = [each.index.sets[name].shards if name in each.sets else () for each in (old, new)]
    validation = [sorted(s.fingerprint for s in each if s.split == "validation") for each in shards]
    return SetDiff(
        lanes,
        _members(*({shard.index: shard.fingerprint for shard in each} for each in shards)),
        validation[0] == validation[1] if any(validation) else None,
    )


def _counts(figures: SetFigures | None) -> dict[str, dict[str, int]]:
    return {
        name: {key: row[key] or 0 for key in _COUNTS} | {"dropped": sum(lane.dropped.values())}
        for name, lane in (figures.lanes.items() if figures else ())
        for row in [lane.to_dict()]
    }

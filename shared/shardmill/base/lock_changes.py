"""Compares two locks: which of their sets and lanes are the same under other names, and what has changed."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardmill.base.display import listed
from shardmill.base.lock import Lock, PinnedFile, PinnedSet, hash_of
from shardmill.base.notes import PREFIX

NAMES_SHOWN = 3


def carried_over(old: Lock, new: Lock) -> dict[str, PinnedSet]:
    """What `old` chose for each set of `new`, under the new names of sets and lanes.

    Files keep their ids through a rename, so a set or lane is known by the files that it reads.
    """
    had = {name: _lane_files(old, pinned) for name, pinned in old.sets.items()}
    has = {name: _lane_files(new, pinned) for name, pinned in new.sets.items()}

    def likeness(name: str, former: str) -> tuple[Any, ...] | None:
        ours, theirs = (set[int]().union(*lanes.values()) for lanes in (has[name], had[former]))
        alike = bool(ours & theirs) and old.sets[former].layout in ("", new.sets[name].layout)
        if ours & theirs or name == former:
            return alike, name == former, overlap(ours, theirs)
        return None

    return {
        name: _renamed(old.sets[former], had[former], new.sets[name], has[name])
        for name, former in paired(has, had, likeness).items()
    }


def _lane_files(lock: Lock, pinned: PinnedSet) -> dict[str, set[int]]:
    return {
        name: {file.id for source in lane.sources for file in lock.pins_of(source)}
        for name, lane in pinned.lanes.items()
    }


def overlap(ours: set[Any], theirs: set[Any]) -> float:
    return len(ours & theirs) / (len(ours | theirs) or 1)


def paired(
    names: Iterable[str], formers: Iterable[str], likeness: Callable[[str, str], tuple[Any, ...] | None]
) -> dict[str, str]:
    """The most alike are paired first, and equals in their order."""
    scored = [
        (score, name, former) for name in names for former in formers if (score := likeness(name, former))
    ]
    pairs: dict[str, str] = {}
    for _, name, former in sorted(scored, key=lambda each: each[0], reverse=True):
        if name not in pairs and former not in pairs.values():
            pairs[name] = former
    return pairs


def _renamed(old: PinnedSet, had: dict[str, set[int]], new: PinnedSet, has: dict[str, set[int]]) -> PinnedSet:
    def likeness(name: str, former: str) -> tuple[Any, ...] | None:
        shared, alike = overlap(has[name], had[former]), new.lanes[name].options == old.lanes[former].options
        return (shared > 0, alike, name == former, shared) if shared or name == former else None

    names = {former: name for name, former in paired(has, had, likeness).items()}
    # A lane that has left the set keeps its name, unless another has taken it.
    taken = set(names.values())

    def rename(values: dict[str, Any]) -> dict[str, Any]:
        keys = {key: key.partition("/") for key in values}
        return {
            names.get(lane, lane) + slash + rest: values[key]
            for key, (lane, slash, rest) in keys.items()
            if lane in names or lane not in taken
        }

    return old.but(
        lanes=rename(old.lanes),
        shards=rename(old.shards),
        corpora=tuple(rename(dict.fromkeys(old.corpora))),
        standalone=tuple(rename(dict.fromkeys(old.standalone))),
        validation=rename(old.validation),
        validation_rules=rename(old.validation_rules),
        suspended=rename(old.suspended),
    )


def describe_changes(old: Lock, new: Lock) -> list[str]:
    changes = []
    if old.tokenizer and new.tokenizer and old.tokenizer.digest != new.tokenizer.digest:
        changes.append("The tokenizer or its template changed.")
    for source in {**old.sources, **new.sources}:
        changes += _source_changes(source, old, new)
    for name, previous in carried_over(old, new).items():
        changes += _validation_changes(name, previous, new.sets[name])
    return changes


def _source_changes(source: str, old: Lock, new: Lock) -> Iterator[str]:
    files = new.sources.get(source, ())
    known = [(*old.files[file.id], file) for file in files if file.id in old.files]
    names = {file.name for file in files}
    if formers := [f"`{home}`" for home in dict.fromkeys(home for home, _, _ in known) if home != source]:
        yield f"Source `{source}` has the files that were in {listed(formers, NAMES_SHOWN)}."
    found = {
        "new": [file.name for file in files if file.id not in old.files and not file.start],
        "grew": [file.name for file in files if file.id not in old.files and file.start],
        "changed": [file.name for _, before, file in known if differs(before, file)],
        "renamed": [f"{was.name} to {file.name}" for _, was, file in known if was.name != file.name],
        "removed": [
            file.name
            for file in old.sources.get(source, ())
            if file.id not in new.files and file.name not in names and not file.start
        ],
    }
    for what, entries in found.items():
        if entries:
            yield f"Source `{source}`, {what}: {listed(list(dict.fromkeys(entries)), NAMES_SHOWN)}."


def differs(old: PinnedFile, new: PinnedFile) -> bool:
    digests = {piece.number: piece.digest for piece in old.pieces}
    edited = any((digests.get(piece.number) or piece.digest) != piece.digest for piece in new.pieces)
    return edited or (old.size, old.version) != (new.size, new.version)


def _validation_changes(name: str, old: PinnedSet, new: PinnedSet) -> Iterator[str]:
    for lane in {**old.validation, **new.validation}:
        before, now, waiting = (
            list(map(hash_of, pins.get(lane, ()))) for pins in (old.validation, new.validation, old.suspended)
        )
        split = f"the validation split of `{lane}`"
        if now == before or lane not in old.lanes:  # a lane that joins has never been trained on
            continue
        if lane not in new.lanes:
            yield (
                f"{PREFIX}Set `{name}`: the lane `{lane}` has left, and its validation split with it. "
                "Earlier validation scores are not comparable."
            )
            continue
        if now and now == waiting:
            yield f"Set `{name}`: {split} is whole again."
            continue
        lost, added = len(set(before) - set(now)), len(set(now) - set(before))
        places = [[pin.split(":")[:3] for pin in each.validation.get(lane, ())] for each in (old, new)]
        if old.validation_size != new.validation_size:
            cause = "its size did"
        elif old.validation_rules.get(lane) != new.validation_rules.get(lane):
            cause = "the recipe chooses it in another way"
        elif places[0] == places[1]:
            cause = "its records have other tokens"
        elif lane in new.suspended and lost:
            cause = f"{lost:,} of its {len(before):,} documents are no longer in the lane. They may return"
            cause += f", and {added:,} that were never trained on stand in" * bool(added)
        else:
            cause = "its documents did"
        yield (
            f"{PREFIX}Set `{name}`: {split} changed, because {cause}. "
            "Earlier validation scores are not comparable."
        )

"""A release's index and lock as they are published.

They name no file of a withheld lane, and hold no hash that could confirm a guess at a withheld, removed or
held-out text.
"""

from collections.abc import Iterator

from shardmill.base.lock import Lock, PinnedFile
from shardmill.release.index import Index, LaneRecord, SourceRecord
from shardmill.release.recipe import ResolvedRecipe

WITHHELD = "withheld"


def lanes_of(index: Index) -> Iterator[tuple[str, LaneRecord]]:
    """A lane comes once for each set that has it."""
    return ((name, lane) for record in index.sets.values() for name, lane in record.lanes.items())


def sources_of(index: Index, withheld: bool) -> set[str]:
    """Those that a withheld lane reads, or that a published one does."""
    return {name for _, lane in lanes_of(index) if bool(lane.withheld) == withheld for name in lane.sources}


def withheld_sources(index: Index) -> set[str]:
    """Those that only withheld lanes read."""
    return sources_of(index, withheld=True) - sources_of(index, withheld=False)


def has_private_parts(index: Index) -> bool:
    return bool(index.held_out) or any(lane.withheld or lane.funnel.removals for _, lane in lanes_of(index))


def is_public_recipe(recipe: ResolvedRecipe | None, index: Index) -> bool:
    """`where` and `ignore` name what was left out, such as the addresses of people who asked for that."""
    keys = recipe.keys if recipe else {}
    specs = [*keys.get("lanes", {}).values(), *keys.get("sources", {}).values()]
    return not has_private_parts(index) and not any(spec.get("where") or spec.get("ignore") for spec in specs)


def public_index(index: Index, lock: Lock) -> Index:
    hidden = withheld_sources(index)
    hidden_files = {file.id for source in hidden for file in lock.pins_of(source)}
    sets = {}
    for name, record in index.sets.items():
        lanes = {each: _public_lane(lane, hidden_files) for each, lane in record.lanes.items()}
        if has_private_parts(index):  # fates say which records were removed or matched a held-out text
            lanes = {each: lane.but(fates=None) for each, lane in lanes.items()}
        shards = tuple(
            shard for shard in record.shards if not any(lanes[each].absent for each in shard.lanes)
        )
        sets[name] = record.but(lanes=lanes, shards=shards)
    # A note on a source, lane or held-out text may name its files.
    subjects = {*index.sources, *index.held_out, *dict(lanes_of(index))}
    notes_stay = not (index.private_notes or has_private_parts(index))
    return index.but(
        sets=sets,
        sources={name: _unnamed(each) if name in hidden else each for name, each in index.sources.items()},
        # The hashes of the held-out texts stay behind, so the copy's check searches no lane for them.
        held_out={name: held.but(lanes=()) for name, held in index.held_out.items()},
        notes=tuple(note for note in index.notes if notes_stay or note.subject not in subjects),
    )


def _public_lane(lane: LaneRecord, hidden_files: set[int]) -> LaneRecord:
    examples = tuple(
        example
        for example in lane.funnel.examples
        if not (
            lane.withheld or example.reason == "removed" or (example.twin and example.twin[0] in hidden_files)
        )
    )
    funnel = lane.funnel.but(examples=examples, removals="", removed_tokens=(), removed_places=())
    if not lane.withheld:
        return lane.but(funnel=funnel)
    return lane.but(funnel=funnel, absent=True, compared=None, account=lane.account.but(examples=()))


def _unnamed(source: SourceRecord) -> SourceRecord:
    """Its terms and notice stay, since the recipe states them for the card."""
    return source.but(origin=WITHHELD, config=None, split=None, revisions=(), formats=(), copy_to=None)


def public_lock(index: Index, lock: Lock) -> Lock:
    """A refresh from it takes the withheld lanes' files as new."""
    lanes, hidden = list(lanes_of(index)), withheld_sources(index)
    withheld = {name for name, lane in lanes if lane.withheld}
    removed = {place[:2] for _, lane in lanes for place in lane.funnel.removed_places}
    # The release does not say which pieces of these hold the records that stay behind.
    partly_private = sources_of(index, withheld=True) | {
        source
        for _, lane in lanes
        if any(reason.startswith("held_out_") for reason in lane.account.dropped)
        or any(flag.startswith("redacted_") for flag in lane.account.flagged)
        for source in lane.sources
    }

    def public_file(source: str, file: PinnedFile) -> PinnedFile:
        """The shards give a piece's other records, so its digest would confirm a guess at the last one."""
        pieces = tuple(
            piece._replace(digest="")
            if source in partly_private or (file.id, piece.number) in removed
            else piece
            for piece in file.pieces
        )
        # A file on the Hub is found by its hash, and can be read there anyway.
        return (
            file if pieces == file.pieces else file.but(pieces=pieces, version=file.revision and file.version)
        )

    def without_withheld(pins: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        return {lane: own for lane, own in pins.items() if lane not in withheld}

    return lock.but(
        sources={
            source: tuple(public_file(source, file) for file in files)
            for source, files in lock.sources.items()
            if source not in hidden
        },
        # The index lacks a missing source, so it cannot say whether that one is withheld.
        missing={} if has_private_parts(index) else lock.missing,
        held_out=dict.fromkeys(lock.held_out, ""),
        held_out_files={},
        sets={
            name: pinned.but(
                validation=without_withheld(pinned.validation),
                suspended={},  # hashes of documents that are no longer in the release
            )
            for name, pinned in lock.sets.items()
        },
    )

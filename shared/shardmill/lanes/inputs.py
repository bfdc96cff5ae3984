"""A recipe's inputs, found and pinned. Whatever is missing is refused here, before any work."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from shardmill.base.digests import digest, engine_sha256
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import Lock, PinnedFile, PinnedSet, PinnedTokenizer, PinnedTraining, locate
from shardmill.base.models import Model
from shardmill.base.notes import Notes
from shardmill.base.store import Store
from shardmill.filters.files import FilterFile, find_filter_files
from shardmill.filters.removals import Removals
from shardmill.lanes.withholding import without_withheld
from shardmill.recipe.filters import FileName
from shardmill.recipe.functions import Function, find_function
from shardmill.recipe.model import Recipe
from shardmill.recipe.tokenizer import TokenizerSpec
from shardmill.sources.domains import url_filters
from shardmill.sources.files import InputFile
from shardmill.sources.listing import list_source
from shardmill.sources.pinning import Extent, Pinner, locked_mismatch
from shardmill.tokenizing.files import TokenizerFiles, find_tokenizer
from shardmill.tokenizing.training import untrained

SMALL_BYTES = 256 << 10
OTHER_TOKENIZER = "The tokenizer or its template differs from the lock's. Build without --locked."


def files_digest(files: list[InputFile]) -> str:
    return digest([[file.name, file.version] for file in files])


def _tokenizer(spec: TokenizerSpec, store: Store, lock: Lock, locked: bool) -> TokenizerFiles:
    if spec.train:
        return untrained(spec, store.root / "untrained")
    pinned = lock.tokenizer if lock.tokenizer and lock.tokenizer.name == spec.path else None
    tokenizer = find_tokenizer(
        spec.but(revision=None) if locked and pinned else spec, pinned.revision if pinned else None
    )
    if locked and lock.tokenizer and lock.tokenizer.digest != tokenizer.digest:
        raise ShardmillError(OTHER_TOKENIZER)
    return tokenizer


@dataclass
class Inputs:
    recipe: Recipe
    store: Store
    lock: Lock  # of the release that is there now
    locked: bool
    tokenizer: TokenizerFiles
    files: dict[str, list[InputFile]]  # by source
    held_out: dict[str, list[InputFile]]
    functions: dict[tuple[str, str], Function]  # by lane and key
    notes: Notes = field(default_factory=Notes)
    trained: PinnedTraining | None = None

    def __post_init__(self) -> None:
        self._listed = [note.text for note in self.notes.all()]  # skipped files show only here

    @classmethod
    def find(cls, recipe: Recipe, store: Store, lock: Lock, locked: bool, lanes: list[str]) -> Self:
        """A tokenizer that is to be trained is still `untrained` here. `BuildContext.inputs` has the real one."""
        tokenizer = _tokenizer(recipe.tokenizer, store, lock, locked)
        needed = {source for lane in lanes for source in recipe.sources_of(lane)}
        for name in sorted(needed) if locked else ():
            if not lock.sources.get(name) and not recipe.sources[name].optional:
                raise locked_mismatch(name, "it was added")
        notes = Notes()
        files = {
            name: list_source(
                name, source, recipe, store, lock.sources.get(name, ()) if locked else None, notes
            )
            for name, source in recipe.sources.items()
            if name in needed
        }
        files = without_withheld(files, recipe, store, notes)
        held_out = {
            name: list_source(name, held, recipe, store, lock.held_out_files.get(name) if locked else None)
            for name, held in recipe.held_out.items()
        }
        for name in lock.held_out if locked else ():
            if not held_out.get(name):
                raise locked_mismatch(name, "this held-out text was removed")
        functions = {
            (lane, key): find_function(call, recipe.folders)
            for lane in lanes
            for key in ("transform", "clean")
            if (call := getattr(recipe.lanes[lane], key))
        }
        functions |= {
            (lane, key): find_function(call, recipe.folders)
            for lane in lanes
            for key, call in recipe.lanes[lane].filter_calls.items()
        }
        return cls(recipe, store, lock, locked, tokenizer, files, held_out, functions, notes)

    @cached_property
    def extents(self) -> dict[str, list[Extent]]:
        return Pinner(self.lock, self.store, self.locked, self.recipe.sources).pin(self.files)

    @property
    def is_small(self) -> bool:
        """Whether the work takes less time than starting workers. A user's function may be slow, or crash."""
        files = [file for group in [*self.files.values(), *self.held_out.values()] for file in group]
        has_code = self.functions or any(source.generator for source in self.recipe.sources.values())
        return not has_code and sum(file.size for file in files) <= SMALL_BYTES

    @cached_property
    def missing(self) -> dict[str, tuple[PinnedFile, ...]]:
        """The files that each optional source had before it went missing."""
        lock, empty = self.lock, [name for name, extents in self.extents.items() if not extents]
        taken = {extent.pin.id for extents in self.extents.values() for extent in extents}
        vanished = [name for name in lock.sources if name not in self.recipe.sources]
        # A source that is renamed while it is missing has no files to be known by.
        formers = (name for name in vanished if not any(pin.id in taken for pin in lock.pins_of(name)))
        found = {name: lock.pins_of(name if name in lock.sources else next(formers, name)) for name in empty}
        return {name: pins for name, pins in found.items() if pins}

    @cached_property
    def filter_files(self) -> dict[FileName, FilterFile]:
        return find_filter_files(self.recipe, self.store, self.lock.filter_files, self.locked)

    @cached_property
    def removals(self) -> Removals:
        return Removals.read(self.recipe.folders)

    @cached_property
    def digest(self) -> str:
        """Equal only if a build from the same lock would give the same release."""
        recipe = self.recipe.model_dump(mode="json")
        order = [
            list(self.recipe.sources),
            [[name, *spec.weights] for name, spec in self.recipe.sets.items()],
        ]
        rest = [self.tokenizer.revision, self._listed, self.locked]
        return digest(engine_sha256(), recipe, order, self.files_digest, self.rules_digest(), rest)

    @cached_property
    def files_digest(self) -> str:
        return digest([files_digest(group) for group in [*self.files.values(), *self.held_out.values()]])

    def rules_digest(self, lane: str | None = None) -> str:
        """What the recipe's keys stand for, in one lane or all: the tokenizer, functions and removed records."""
        functions = [function.key for (owner, _), function in self.functions.items() if lane in (None, owner)]
        for name in [lane] if lane else self.recipe.used_lanes:
            functions += [each.key for each in url_filters(self.recipe, name, self.store)]
            functions += [self.filter_files[each].key for each in self.recipe.lanes[name].filter_files]
        return digest(self.tokenizer.digest, functions, self.removals.digest)

    def lane_digest(self, lane: str) -> str:
        """Changes when the lane's documents may."""
        recipe, lane = self.recipe, self.recipe.target(lane)
        specs: list[Model] = [recipe.lanes[lane], *(recipe.sources[name] for name in recipe.sources_of(lane))]
        specs += [recipe.held_out[name] for name in recipe.held_out_of(lane)]
        files = [self.files[name] for name in recipe.sources_of(lane)]
        files += [self.held_out[name] for name in recipe.held_out_of(lane)]
        settings = [spec.model_dump(mode="json") for spec in specs]
        return digest(recipe.seed, settings, list(map(files_digest, files)), self.rules_digest(lane))

    def present(self, lane: str) -> bool:
        """False for a lane whose optional sources have nothing."""
        return any(self.extents[source] for source in self.recipe.sources_of(lane))

    def locate(self, extent: Extent, piece: int, row: int) -> str:
        same_file = [other.pinned() for other in self.extents[extent.source] if other.file is extent.file]
        return locate(extent.pinned(), same_file, piece, row)

    def new_lock(self, sets: dict[str, PinnedSet], held_out: dict[str, str]) -> Lock:
        tokenizer = self.tokenizer
        return Lock(
            tokenizer=PinnedTokenizer(
                name=tokenizer.name,
                revision=tokenizer.revision,
                digest=tokenizer.digest,
                trained=self.trained,
            ),
            sources={
                name: tuple(extent.pinned() for extent in extents) for name, extents in self.extents.items()
            },
            held_out=held_out,
            sets=sets,
            missing=self.missing,
            filter_files=tuple(dict.fromkeys(file.pin for file in self.filter_files.values())),
            held_out_files={name: pins for name in self.held_out if (pins := tuple(self._upstreams(name)))},
        )

    def _upstreams(self, held_out: str) -> Iterator[PinnedFile]:
        """A file stays at the commit that it was first taken from, for as long as its hash stands."""
        earlier = {
            (pin.name, pin.version): pin.revision for pin in self.lock.held_out_files.get(held_out, ())
        }
        for number, file in enumerate(self.held_out[held_out]):
            revision, version = file.upstream
            if revision := earlier.get((file.name, version), revision):
                yield PinnedFile(
                    id=number, name=file.name, batch=0, size=file.size, revision=revision, version=version
                )

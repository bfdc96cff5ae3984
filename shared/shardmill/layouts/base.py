"""What a layout must provide, and what it works with while it plans one set."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from shardmill.base.lock import Lock, PinnedSet
from shardmill.base.notes import Note
from shardmill.base.store import Store
from shardmill.base.workers import Workers
from shardmill.lanes.account import OpenAccount
from shardmill.lanes.lane import Lane
from shardmill.lanes.selection import Selection
from shardmill.layouts.shards import Block, Placement, Unit
from shardmill.layouts.suggesting import Keys, Surveyed
from shardmill.recipe.model import Recipe
from shardmill.recipe.sets import SetSpec
from shardmill.release.findings import Check, Finding
from shardmill.release.index import Counts, Index, SetRecord, ShardRecord, TokenizerRecord


@dataclass(frozen=True)
class Planning:
    """What a layout is given, beside the selection."""

    recipe: Recipe
    store: Store
    tokenizer: TokenizerRecord
    lanes: dict[str, Lane]  # the lanes that have data, in the set's order; links are not among them
    weights: dict[str, float | None]  # of those lanes and the links; in a `mix` they add up to 1
    previous: PinnedSet  # under the present names of its lanes
    workers: Workers
    emit: Callable[[Unit, Placement], None]


@dataclass(frozen=True)
class Placed:
    """What a layout decided, beside the units that it emitted."""

    shards: dict[str, int] = field(default_factory=dict)  # for the lock, as is `horizons`
    horizons: dict[str, tuple[int, ...]] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)  # that follow from the sizes, with no `mix`
    # By lane: what to add to its account, for documents that were cut, repeated or left out.
    accounts: dict[str, OpenAccount] = field(default_factory=dict)
    # By lane, then by file and piece: why it left out a document, where that is not `Layout.unplaced`.
    unplaced: dict[str, dict[tuple[int, int], dict[int, str]]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)  # for the index
    notes: tuple[Note, ...] = ()
    linkable: dict[str, Any] = field(
        default_factory=dict
    )  # what each lane wrote, for later sets' links to it
    stored: frozenset[str] = frozenset()  # keys of its own in the store, which `gc` must keep


class ShardNumbers:
    """Gives a shard the index that its name has always had, or the next free one."""

    def __init__(self, previous: PinnedSet) -> None:
        self.known = dict(previous.shards)
        self._next = max(self.known.values(), default=-1) + 1

    def __getitem__(self, name: str) -> int:
        if name not in self.known:
            self.known[name], self._next = self._next, self._next + 1
        return self.known[name]


Spec = TypeVar("Spec", bound=SetSpec)


class Layout(Generic[Spec]):
    summary: ClassVar[str]  # a few words, for the recipe that `init` writes
    has_masks: ClassVar[bool] = True
    # Whether lanes stay apart, in their files and in exports, for the trainer to draw by weight.
    mixed_by_trainer: ClassVar[bool] = False
    pieces_at_a_time: ClassVar[int] = 1  # that it takes of a lane
    unplaced: ClassVar[str] = "not_needed"  # why a selected document may be in no shard
    # The checks that have a meaning for one shard.
    shard_checks: ClassVar[tuple[Check, ...]] = ("token_counts", "mask_validity", "hash_integrity")

    def __init__(self, name: str, spec: Spec) -> None:
        self.name, self.spec = name, spec

    @staticmethod
    def suggest(surveys: Mapping[str, Surveyed]) -> Iterator[Keys]:
        """Keys for `init` to try, best first. The last must suit a single short document."""
        raise NotImplementedError

    def expected_tokens(self, planning: Planning, available: Callable[[str], int]) -> dict[str, float]:
        """For `shardmill plan`: the tokens that it would take of each lane that it does not take whole."""
        return {}

    def prepare(self, planning: Planning) -> None:
        """Refuses a tokenizer or a kind of lane that does not fit, and sets each lane's `wanted`."""

    def plan(self, planning: Planning, selection: Selection, linkable: Mapping[str, Any]) -> Placed:
        """Emits the set's units. It sees the documents' lengths, and changes nothing that it is given."""
        raise NotImplementedError

    def details(self, record: SetRecord) -> dict[str, Any]:
        """The details for the index that are known only once the shards are written."""
        return {}

    def read(self, folder: Path, shard: ShardRecord) -> Iterator[Block]:
        """The shard as it is on disk, in bounded memory. Raises `Unreadable` for a malformed file."""
        raise NotImplementedError

    def check_block(self, tokenizer: TokenizerRecord, shard: ShardRecord, block: Block) -> Iterable[Finding]:
        """Applies the layout's own rules to a block whose spans are in order and inside it."""
        return ()

    def check_set(
        self, folder: Path, index: Index, record: SetRecord, counted: dict[int, dict[str, Counts]]
    ) -> Iterable[Finding]:
        """Compares the layout's manifests and shares with what was `counted` in each shard's bytes."""
        raise NotImplementedError

    def manifests(self, index: Index, record: SetRecord, lock: Lock) -> dict[str, bytes]:
        """The layout's own JSON files, by path in the release."""
        return {}

    def describe(self, index: Index, record: SetRecord) -> list[str]:
        """Paragraphs for the card: the mixture, the format, and Python that reads it from the root."""
        raise NotImplementedError

    def shares(self, record: SetRecord) -> dict[str, dict[str, float]]:
        """For each lane, any of `requested`, `achieved` and `epochs`. The terminal and the UI show them."""
        raise NotImplementedError

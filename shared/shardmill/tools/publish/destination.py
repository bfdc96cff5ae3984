"""What every kind of destination shares: the checked files, a difference, and whose release may be replaced."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from shardmill.base.digests import file_sha256
from shardmill.base.display import listed
from shardmill.base.errors import ShardmillError
from shardmill.base.progress import Progress
from shardmill.filters.removals import REMOVED_FILE
from shardmill.recipe.publish import HubHistory
from shardmill.release.index import INDEX_FILE, Index
from shardmill.release.log import Entry, Size
from shardmill.release.manifest import CARD_FILE, MANIFEST_FILE, read_manifest, release_digest
from shardmill.release.recipe import ResolvedRecipe
from shardmill.tools.publish.gate import PublicCopy
from shardmill.tools.publish.omitted import Omitted, PublishedRelease
from shardmill.tools.publish.receipts import Receipt, ReceiptFile


@dataclass(frozen=True)
class PublishOptions:
    """What the user asked of one publish."""

    progress: Progress
    keep: int = 1  # releases at a URL
    replace: bool = False
    allow_disclosure: bool = False
    hub_history: HubHistory | None = None


@dataclass(frozen=True)
class Difference:
    head: str | None  # the revision that was compared; None where there is none yet
    changed: tuple[str, ...]
    deleted: tuple[str, ...]
    unchanged: tuple[str, ...]
    bytes: int  # the size of `changed`, with equal files counted once

    def __bool__(self) -> bool:
        return bool(self.changed or self.deleted)


class Overtaken(ShardmillError):
    """The destination's newest release is not the one that this workspace last saw."""


def is_full(index: Index) -> bool:
    return not index.sample and index.scale == 1


def shard_owners(index: Index) -> dict[str, str]:
    """The set of each shard's file."""
    return {
        path: name
        for name, each in index.sets.items()
        for shard in each.shards
        for path in shard.files.values()
    }


def size_of(index: Index) -> Size:
    counts = [each for record in index.sets.values() for each in record.totals().values()]
    return Size(documents=sum(each.documents for each in counts), tokens=sum(each.tokens for each in counts))


class LocalFiles:
    """A checked public copy's files, with the hashes that they had when they were checked."""

    def __init__(self, copy: PublicCopy, omitted: Omitted) -> None:
        self.copy, folder = copy, copy.folder
        self.folder, self.index, self.digest = folder, Index.read(folder / INDEX_FILE), release_digest(folder)
        self.hashes = read_manifest(folder) | {n: file_sha256(folder / n) for n in (CARD_FILE, MANIFEST_FILE)}
        self.owners, self.private, self.omitted = shard_owners(self.index), copy.private, omitted

    def size(self, path: str) -> int:
        return (self.folder / path).stat().st_size

    def difference(self, head: str | None, changed: Iterable[str], deleted: Iterable[str]) -> Difference:
        changed = tuple(sorted(changed))
        size = sum({self.hashes[path]: self.size(path) for path in changed}.values())
        unchanged = tuple(sorted(self.hashes.keys() - {*changed}))
        return Difference(head, changed, tuple(sorted(deleted)), unchanged, size)


class Destination:
    """Call `look`, `compare` and `send`, in that order."""

    local: LocalFiles

    def __init__(self, name: str, url: str, options: PublishOptions, receipt: ReceiptFile) -> None:
        self.name, self.url = name, url  # both are safe to show
        self.options, self.progress, self.receipt = options, options.progress, receipt
        self.notes: list[str] = []
        self.digest: str | None = None  # of its newest release
        self.held: PublishedRelease | None = None  # that release, unless it is damaged

    def look(self) -> None:
        """Reads what is there now."""
        raise NotImplementedError

    def compare(self, local: LocalFiles) -> Difference:
        """Changes nothing, and refuses whatever can be known to fail."""
        raise NotImplementedError

    def send(self, difference: Difference) -> str:
        """Switches readers from the release that was compared to the new one in one step, or refuses.

        Returns the new one's revision.
        """
        raise NotImplementedError

    def is_at(self, receipt: Receipt) -> bool:
        """Whether it still has what that publish left there. It asks, in a request or two."""
        raise NotImplementedError

    def last_seen(self) -> set[str]:
        """A destination with no receipt may have moved, so there any release that this workspace had will do."""
        own = self.receipt.read()
        receipts = [own] if own else self.receipt.others()
        seen = {digest for each in receipts for digest in each.seen or (each.commit, each.release)}
        return seen if own else seen | self.local.copy.logged

    def log_entry(self, known: Collection[str]) -> Entry:
        """`known` are the hashes of the files that were there before."""
        before = size_of(self.held.index) if self.held else None
        return Entry.of(self.local.folder, "publish", self._why(), before, known)

    def _why(self) -> list[str]:
        """From the two public copies alone: the local log names files and values that may be private."""
        held, omitted, why = self.held, self.local.omitted, ["Rolled back."] * self.local.copy.rolled_back
        if not held:
            return ["The first release."]
        if {*omitted.removed} - {*held.omitted.removed}:
            why.append("Records were removed.")
        why += [
            f"The lane `{name}` was withheld." for name in omitted.lanes if name not in held.omitted.lanes
        ]
        old, new = held.recipe(), ResolvedRecipe.in_release(self.local.folder)
        if old and new and (keys := [change.key for change in old.changes_to(new)]):
            why.append(f"The recipe changed: {listed(keys, 5)}.")
        return why or ["The inputs changed." if old and new else "The inputs or the recipe changed."]

    def note(self, text: str) -> None:
        self.notes.append(text)
        self.progress.say(text)

    def refuse_replacing(self) -> None:
        index, held = self.local.index, self.held
        if held and is_full(held.index) and not is_full(index):
            raise ShardmillError(
                f"`{self.name}` holds a full release, which a {'sample' if index.sample else 'rehearsal'} "
                "must not replace. Name another destination for it."
            )
        if held and held.index.name != index.name and not self.options.replace:
            raise ShardmillError(
                f"`{self.name}` holds a release of the recipe `{held.index.name}`, which publishing `{index.name}` "
                "would replace. Name another destination, or run `shardmill publish --replace` once."
            )
        if held and not self.options.allow_disclosure:
            self._refuse_disclosing(held.omitted.disclosed_by(index, self.local.private.removed))
        if self.digest in {None, self.local.digest, *self.last_seen()}:
            return
        if not self.options.replace:
            raise self._overtaken(
                "was published or edited from elsewhere, and this workspace has not seen it"
            )
        if not held and not self.options.allow_disclosure:
            raise ShardmillError(
                f"The release at `{self.name}` is damaged, so what was removed or withheld there is unknown. Publish "
                "from the workspace that made it, or add --allow-disclosure."
            )

    def refuse_overtaken(self, compared: str | None) -> None:
        """For a publish that has looked again. Even `--replace` replaces only the release that it compared."""
        if self.digest not in (compared, self.local.digest):
            raise self._overtaken("another publish put there during this one")

    def _overtaken(self, how: str) -> Overtaken:
        return Overtaken(
            f"`{self.name}` holds the release {str(self.digest)[:12]}, which {how}. Nothing was published there. "
            f"To go on from it, run `shardmill fetch {self.name} {self.local.copy.origin}`, build "
            "and publish. To put this release in its place, run `shardmill publish --replace`."
        )

    def _refuse_disclosing(self, disclosed: Omitted) -> None:
        if count := len(disclosed.removed):
            cause = (
                f"{count:,} removed record{'s' * (count > 1)} that this workspace's {REMOVED_FILE} lacks. Restore "
                "that file, or copy it from the workspace where `shardmill remove` was run"
            )
        elif disclosed.lanes or disclosed.sources:
            kind, names = ("lane", disclosed.lanes) if disclosed.lanes else ("source", disclosed.sources)
            cause = (
                f"the withheld {kind} {listed([f'`{name}`' for name in names], 3)}, which this release has. Set "
                "`withhold` in this recipe too"
            )
        else:
            return
        raise ShardmillError(
            f"Nothing was published: `{self.name}` has so far been published without {cause}, and build again. If "
            "that data may be published now, run `shardmill publish --allow-disclosure` once."
        )

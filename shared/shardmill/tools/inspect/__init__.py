"""A release that is open for looking at. It needs no recipe and no store."""

import contextlib
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from shardmill.base.display import nearest
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.layouts import layout_of
from shardmill.layouts.shards import Block, Unreadable
from shardmill.recipe.tokenizer import TokenizerSpec
from shardmill.release.findings import shard_name
from shardmill.release.index import INDEX_FILE, TOKENIZER_FOLDER, Index, SetRecord, ShardRecord
from shardmill.tokenizing import load_tokenizer
from shardmill.tokenizing.files import find_tokenizer
from shardmill.tokenizing.tokenizer import Tokenizer


class OpenRelease:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        if not (folder / INDEX_FILE).exists():
            inner = sorted(path.parent.name for path in folder.glob(f"*/{INDEX_FILE}"))
            hint = f"It holds the releases: {', '.join(inner)}." if inner else "Give a folder in out/."
            raise ShardmillError(f"`{self.folder.name}` is not a release: it has no {INDEX_FILE}. {hint}")
        self.index = Index.read(folder / INDEX_FILE)

    @cached_property
    def lock(self) -> Lock:
        return Lock.read(self.folder / LOCK_FILE)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        # An absolute path is never taken for the name of a Hub repo.
        return load_tokenizer(find_tokenizer(TokenizerSpec(path=str(self.folder / TOKENIZER_FOLDER))))

    def sets(self, name: str | None, lane: str | None, shard: int | None) -> list[SetRecord]:
        """The sets that have all that is asked for. Refuses a choice that none has."""
        records = list(self.index.sets.values())
        if name is not None:
            _known("set", name, self.index.sets)
            records = [self.index.sets[name]]
        if lane is not None:
            _known("lane", lane, {each: None for record in records for each in record.lanes})
            records = [record for record in records if lane in record.lanes]
        if shard is not None:
            indexes = sorted({each.index for record in records for each in shards_of(record, lane)})
            if shard not in indexes:
                names = list(map(shard_name, indexes))
                listed = ", ".join(names) if len(names) < 9 else f"{names[0]} to {names[-1]}"
                owner = f"Lane `{lane}` is in" if lane else "There is"
                raise ShardmillError(
                    f"{owner} no shard {shard_name(shard)}. The shards are: {listed or 'none'}."
                )
            records = [record for record in records if shards_of(record, lane, shard)]
        return records

    def blocks(self, record: SetRecord, shard: ShardRecord) -> Iterator[Block]:
        with refusing_damage():
            yield from layout_of(record).read(self.folder, shard)


def shards_of(record: SetRecord, lane: str | None, index: int | None = None) -> list[ShardRecord]:
    """Those that hold tokens of `lane`, with the training split first."""
    shards = [
        shard
        for shard in record.shards
        if index in (None, shard.index)
        and (lane is None or (lane in shard.lanes and shard.by_lane[lane].tokens))
    ]
    return sorted(shards, key=lambda shard: shard.split != "train")


@contextlib.contextmanager
def refusing_damage() -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise ShardmillError(
            f"{error.file} {error.cause}. `shardmill verify` lists all the damage."
        ) from None


def _known(what: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        hint = nearest(name, known) or f" There are: {', '.join(known)}."
        raise ShardmillError(f"There is no {what} `{name}`.{hint}")

"""What a workspace last saw at a destination. A publish lands only on that, as a git push does."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from shardmill.base.digests import digest
from shardmill.base.disk import write_whole
from shardmill.base.errors import ShardmillError
from shardmill.base.models import Stored
from shardmill.building.context import Workspace
from shardmill.building.kept import history_folder
from shardmill.migrate.store import receipt_in_store
from shardmill.recipe.model import Recipe
from shardmill.recipe.publish import is_url, shown_url

REMEMBERED = 100  # releases


class Receipt(Stored):
    format: int = 3
    repo: str  # for a URL, which may hold credentials, a digest
    # These two are empty until a publish has finished, clean-up included.
    commit: str = ""
    release: str = ""  # the digest of the local release
    # Published digests: the destination's newest, and one that is being sent, since a kill may hide the switch.
    seen: tuple[str, ...] = ()
    made_from: dict[str, str] = {}  # the local digest of each recently published one


class ReceiptFile(NamedTuple):
    path: Path
    key: str
    former: tuple[Path, str] | None = None  # a file and key to fall back on

    @classmethod
    def of(cls, recipe: Recipe, workspace: Workspace, destination: str) -> Self:
        former = receipt_in_store(workspace.work(recipe), destination)
        return cls.beside(workspace.release(recipe), destination)._replace(former=former)

    @classmethod
    def beside(cls, release: Path, destination: str) -> Self:
        """Not in the store, which may be deleted at any time."""
        key = digest(shown_url(destination)) if is_url(destination) else destination
        return cls(history_folder(release) / f"published-{digest(key)[:16]}.json", key)

    def read(self) -> Receipt | None:
        for path, key in filter(None, [(self.path, self.key), self.former]):
            with contextlib.suppress(ShardmillError):
                if (receipt := Receipt.read(path)).repo == key:
                    return receipt
        return None

    def others(self) -> Iterator[Receipt]:
        """Those of the release's other destinations."""
        former = [self.former[0]] if self.former else []
        for path in [*sorted(self.path.parent.glob("published-*.json")), *former]:
            with contextlib.suppress(ShardmillError):
                yield Receipt.read(path)

    def write(self, seen: Iterable[str | None], commit: str = "", release: str = "") -> None:
        before, digests = self.read(), tuple(filter(None, seen))
        made_from = [
            *(before.made_from.items() if before else ()),
            *([(digests[0], release)] if release else ()),
        ]
        receipt = Receipt(
            repo=self.key,
            commit=commit,
            release=release,
            seen=digests,
            made_from=dict(made_from[-REMEMBERED:]),
        )
        write_whole(self.path, [receipt.to_json()])

"""The list of removed records. It lies beside the recipe and holds only hashes, a record to a line.

The hashes can confirm a guess at a record, so the lines are private. Only their ids may be published.
"""

import base64
import itertools
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from shardmill.base.digests import digest
from shardmill.base.disk import write_whole
from shardmill.base.errors import ShardmillError
from shardmill.base.patterns import lazy_pattern

REMOVED_FILE = "shardmill.removed"
HEADER = """\
# Records that `shardmill remove` took out of the recipes in this folder. Keep this file private.
# A line holds a random id, hashes of a record and of its text, its tokens' count and hash, and its MinHash.
"""
_WORD = lazy_pattern(
    r"id:(?P<id>[0-9a-f]{12}|old-\d+)|near:(?P<near>[a-z0-9+/]{342}==)|(?:(?P<count>\d{1,9}):)?(?P<hash>[0-9a-f]{16})",
    re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True)
class Removal:
    """One record, as each lane that reads it sees it."""

    contents: frozenset[int] = frozenset()  # these outlast a change of tokenizer
    tokens: frozenset[tuple[int, int]] = frozenset()  # count and hash, which a check can find in shards
    signatures: frozenset[bytes] = frozenset()  # MinHash, which finds near-copies without the record
    id: str = ""  # `add_removals` draws it

    @property
    def line(self) -> str:
        words = [f"id:{self.id}"] if self.id else []
        words += [f"{value:016x}" for value in sorted(self.contents)]
        words += [f"{count}:{value:016x}" for count, value in sorted(self.tokens)]
        words += [f"near:{base64.b64encode(signature).decode()}" for signature in sorted(self.signatures)]
        return " ".join(words)


def merged(records: Iterable[Removal]) -> Removal:
    """All their hashes, with no id."""
    records = list(records)
    return Removal(
        frozenset(value for record in records for value in record.contents),
        frozenset(value for record in records for value in record.tokens),
        frozenset(value for record in records for value in record.signatures),
    )


@dataclass(frozen=True)
class Removals:
    records: tuple[Removal, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.records)

    def __or__(self, other: Self) -> Self:
        return type(self)(self.records + other.without(self).records)

    def without(self, other: Self) -> Self:
        """The records that `other` lacks."""
        ids = set(other.ids)
        return type(self)(tuple(record for record in self.records if record.id not in ids))

    @cached_property
    def hashes(self) -> Removal:
        return merged(self.records)

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(sorted({record.id for record in self.records}))

    @property
    def digest(self) -> str:
        signatures = sorted(signature.hex() for signature in self.hashes.signatures)
        return digest(sorted(self.hashes.contents), sorted(self.hashes.tokens), *signatures) if self else ""

    @property
    def text(self) -> str:
        return HEADER + "".join(f"{record.line}\n" for record in self.records)

    @classmethod
    def parse(cls, *texts: str) -> Self:
        """Lines that have no id are numbered."""
        lines = (line for text in texts for line in enumerate(text.splitlines(), 1))
        records = [_parse_line(at, words) for at, line in lines if (words := line.partition("#")[0].split())]
        numbers = itertools.count(1)
        return cls(tuple(replace(record, id=record.id or f"old-{next(numbers)}") for record in records))

    @classmethod
    def read(cls, folders: Sequence[Path]) -> Self:
        """A recipe has the lists of its own folder and of the recipes that it extends."""
        return cls.parse(*map(_text, folders))


def _parse_line(number: int, words: list[str]) -> Removal:
    contents, tokens, signatures, name = set(), set(), set(), ""
    for word in words:
        if not (found := _WORD.fullmatch(word)):
            raise ShardmillError(
                f"{REMOVED_FILE}, line {number}: {word[:40]!r} is not a hash. Mend the line, or "
                "delete it and run `shardmill remove` again."
            )
        if found["id"]:
            name = found["id"].lower()
        elif found["near"]:
            signatures.add(base64.b64decode(found["near"]))
        elif found["count"]:
            tokens.add((int(found["count"]), int(found["hash"], 16)))
        else:
            contents.add(int(found["hash"], 16))
    return Removal(frozenset(contents), frozenset(tokens), frozenset(signatures), name)


def add_removals(folder: Path, records: Sequence[Removal]) -> int:
    """Returns how many were not listed yet. A record that has an id keeps it."""
    text = _text(folder) or HEADER
    listed = Removals.parse(text)
    lines, known = [], {*listed.ids, *(replace(record, id="") for record in listed.records)}
    for record in records:
        if (key := record.id or record) not in known:
            known.add(key)
            lines.append(replace(record, id=record.id or secrets.token_hex(6)).line)
    try:
        write_whole(folder / REMOVED_FILE, ["\n".join([*text.splitlines(), *lines, ""]).encode()])
    except OSError as error:
        raise ShardmillError(
            f"{REMOVED_FILE} cannot be written beside the recipe: {error.strerror}."
        ) from None
    return len(lines)


def _text(folder: Path) -> str:
    try:
        return (folder / REMOVED_FILE).read_text("utf-8-sig")
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise ShardmillError(f"{REMOVED_FILE} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ShardmillError(f"{REMOVED_FILE} is not UTF-8. Save it as UTF-8.") from None

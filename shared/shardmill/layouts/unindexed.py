"""What numbered shards must satisfy among themselves, in a folder that has no index."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from shardmill.base.workers import Workers, in_order
from shardmill.layouts.shards import Unreadable, read_file
from shardmill.release.findings import Finding

Fault = tuple[str, str]  # a check, and what the file does wrong
ReadShard = Callable[
    [memoryview], tuple[int, int, list[Fault]]
]  # from a file's bytes to its rows, their width and faults


def check_shards(
    folder: Path, names: list[str], pattern: re.Pattern[str], read: ReadShard, workers: Workers
) -> Iterator[Finding]:
    shards = [match for match in map(pattern.fullmatch, names) if match]
    if all(match[1] == "val" for match in shards):
        yield Finding("token_counts", shards[0][0], "has no training shard beside it")
    numbers = {(match[1], int(match[2])) for match in shards}
    for match in shards:
        if int(match[2]) and (match[1], int(match[2]) - 1) not in numbers:
            yield Finding("token_counts", match[0], "follows a shard that is missing")
    widths: dict[str, int] = {}
    calls = ((folder, match[0], read) for match in shards)
    for match, (width, findings) in zip(shards, in_order(workers, _check_file, calls), strict=True):
        yield from findings
        widths |= {match[0]: width} if width else {}
    for usual, _ in Counter(widths.values()).most_common(1):
        for name, width in widths.items():
            if width != usual:
                yield Finding("token_counts", name, f"has rows of {width:,}, where others have {usual:,}")


def _check_file(folder: Path, name: str, read: ReadShard) -> tuple[int | None, list[Finding]]:
    """The width of the shard's rows, and the first row that breaks each rule."""
    try:
        rows, width, faults = read_file(folder, name, read)
    except Unreadable as error:
        return None, [Finding(check, name, error.cause) for check in ("token_counts", "mask_validity")]
    return width, [
        Finding(check, name, fault)
        for check, fault in (faults if rows else [("token_counts", "has no rows")])
    ]

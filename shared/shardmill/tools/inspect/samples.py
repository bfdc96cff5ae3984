"""Decoded documents from a release's shards, in passages that are either all trained or all untrained."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardmill.base import terminal
from shardmill.base.display import plain, printable
from shardmill.base.errors import ShardmillError
from shardmill.layouts.shards import Block, Unreadable
from shardmill.release.findings import shard_name
from shardmill.release.index import SetRecord, ShardRecord
from shardmill.shard_formats.spans import CONTINUED, UNFINISHED
from shardmill.tokenizing.tokenizer import Tokenizer
from shardmill.tools.inspect import OpenRelease, refusing_damage, shards_of

CONTEXT = 4
PASSAGES_SHOWN = 13
LEGEND = "Lines marked + are trained, and ↵ is a line feed."


@dataclass(frozen=True)
class Passage:
    text: str | None  # None where tokens are left out
    tokens: int
    trained: bool | None  # None where what is left out is some of each


def passages_of(tokenizer: Tokenizer, ids: np.ndarray, mask: np.ndarray | None, limit: int) -> list[Passage]:
    """Shortens a passage to `limit` tokens in its middle, since the edges are where masks go wrong."""
    cuts = [] if mask is None else (np.flatnonzero(np.diff(mask != 0)) + 1).tolist()
    runs = list(zip([0, *cuts], [*cuts, len(ids)], strict=True))
    half, passages = PASSAGES_SHOWN // 2, []
    for number, (start, stop) in enumerate(runs):
        trained = mask is None or bool(mask[start])
        if len(runs) > PASSAGES_SHOWN and half <= number < len(runs) - half:
            if number == half:
                passages.append(Passage(None, runs[-half][0] - start, None))
        elif stop - start <= limit + limit // 4:
            passages.append(Passage(_decoded(tokenizer, ids, start, stop), stop - start, trained))
        else:
            a, b = start + limit - limit // 3, stop - limit // 3
            passages += [  # a cut may fall inside a character
                Passage(_decoded(tokenizer, ids, start, a).rstrip("\ufffd"), a - start, trained),
                Passage(None, b - a, trained),
                Passage(_decoded(tokenizer, ids, b, stop).lstrip("\ufffd"), stop - b, trained),
            ]
    return passages


def _decoded(tokenizer: Tokenizer, ids: np.ndarray, start: int, stop: int) -> str:
    """Decodes after a few earlier tokens, because some tokenizers drop the space that a text starts with."""
    first = max(0, start - CONTEXT)
    before, both = tokenizer.decode(ids[first:start]), tokenizer.decode(ids[first:stop])
    return both[len(before) :] if both.startswith(before) else tokenizer.decode(ids[start:stop])


def gap(passage: Passage) -> str:
    return f"[{passage.tokens:,} tokens not shown]"


def marked_lines(passages: Iterable[Passage], width: int) -> Iterator[tuple[str, str, Passage]]:
    """Each line's margin and text. The mark is in the margin, where no document can imitate it."""
    for passage in passages:
        mark = "+" if passage.trained else " "
        if passage.text is None:
            yield f"{mark} ┊ ", gap(passage), passage
            continue
        for line in printable(passage.text).replace("\n", "↵\n").removesuffix("\n").split("\n"):
            for part in _wrapped(line, width - 4):
                yield f"{mark} │ ", part, passage


def show_passages(passages: Iterable[Passage]) -> None:
    for margin, text, passage in marked_lines(passages, terminal.width()):
        style = "dim" if passage.text is None else "green" if passage.trained else None
        terminal.show_parts((margin, "green" if passage.trained else "dim"), (text, style))


def _wrapped(line: str, width: int) -> Iterator[str]:
    """Breaks after spaces where it can, and counts the terminal's cells, not characters."""
    part, used = "", 0
    for word in re.findall(r"[^ ]* |[^ ]+", line):
        size = sum(map(_cells, word))
        for unit, cells in [(word, size)] if size <= width else zip(word, map(_cells, word), strict=True):
            if used + cells > width:
                yield part
                part, used = "", 0
            part, used = part + unit, used + cells
    yield part


def _cells(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


PASSAGE_TOKENS = 150
MARKDOWN_WIDTH = 60


@dataclass(frozen=True)
class Sample:
    lane: str
    shard: int
    split: str
    source: str
    where: str  # the file, and the line or row
    tokens: int
    trained_tokens: int
    whole: bool  # False for part of a document that was split or cut
    passages: list[Passage]

    @property
    def origin(self) -> str:
        where = self.where.replace("\n", "\\n")
        return where if self.source == self.lane else f"{self.source}: {where}"

    @property
    def facts(self) -> str:
        split = " (validation)" if self.split == "validation" else ""
        part = "" if self.whole else ", part of a longer document"
        tokens = f"{self.trained_tokens:,} of {self.tokens:,} tokens {'scored' if split else 'trained'}"
        return f"shard {shard_name(self.shard)}{split}, {tokens}{part}"


def samples_of(
    release: OpenRelease,
    record: SetRecord,
    lane: str | None = None,
    shard: int | None = None,
    count: int = 2,
    withheld: bool = False,
) -> list[Sample]:
    """The first `count` documents of each lane. A withheld lane gives none unless `withheld` is set."""
    found: dict[str, list[Sample]] = {
        name: []
        for name, each in record.lanes.items()
        if lane in (None, name) and (withheld or not each.withheld)
    }
    for holder in shards_of(record, lane, shard):
        # A shard's counts say when it has no more to give, so a rare lane does not cost a whole shard.
        wanted = {
            name: min(count - len(found[name]), counts.documents or 1)
            for name, counts in holder.by_lane.items()
            if name in found and counts.tokens
        }
        for block in release.blocks(record, holder) if any(wanted.values()) else ():
            for name in wanted:
                spans = np.flatnonzero(block.spans["lane"] == holder.lanes.index(name))[: wanted[name]]
                with refusing_damage():
                    found[name] += [_sample(release, holder, block, int(at)) for at in spans]
                wanted[name] -= len(spans)
            if not any(wanted.values()):
                break
    return [sample for samples in found.values() for sample in samples]


def _sample(release: OpenRelease, shard: ShardRecord, block: Block, at: int) -> Sample:
    span, part = block.spans[at], slice(block.starts[at], block.stops[at])
    ids, mask = block.ids[part], None if block.mask is None else block.mask[part]
    if not len(ids) or ids.min() < 0 or ids.max() >= release.tokenizer.vocab_size:
        raise Unreadable(shard.files["ids"], "has an empty document, or an id that the tokenizer lacks")
    try:
        source = release.lock.files[int(span["file"])][0]
        where = release.lock.locate(int(span["file"]), int(span["piece"]), int(span["row"]))
    except (KeyError, StopIteration):
        raise Unreadable(shard.files["documents"], "names a record that is not in the lock") from None
    return Sample(
        lane=shard.lanes[span["lane"]],
        shard=shard.index,
        split=shard.split,
        source=source,
        where=where,
        tokens=len(ids),
        trained_tokens=len(ids) if mask is None else int(np.count_nonzero(mask)),
        whole=not span["flags"] & (CONTINUED | UNFINISHED),
        passages=passages_of(release.tokenizer, ids, mask, PASSAGE_TOKENS),
    )


def preview_markdown(
    folder: Path, set_name: str, *, lane: str | None = None, shard: int | None = None, count: int = 2
) -> str:
    """`count` samples of each lane that is not withheld. Where there can be none, it says why."""
    try:
        release = OpenRelease(folder)
        (record,) = release.sets(set_name, lane, shard)
        samples = samples_of(release, record, lane, shard, count)
    except ShardmillError as error:
        return f"No preview. {plain(error)}"
    present = {name for holder in shards_of(record, lane, shard) for name in holder.lanes}
    withheld = [
        f"{plain(name)} is withheld, so none of it is shown."
        for name, each in record.lanes.items()
        if each.withheld and (name == lane or (lane is None and name in present))
    ]
    return "\n\n".join([*[LEGEND] * bool(samples), *map(_markdown, samples), *withheld]) or "No samples."


def _markdown(sample: Sample) -> str:
    lines = "\n".join(margin + text for margin, text, _ in marked_lines(sample.passages, MARKDOWN_WIDTH))
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", lines)), default=0))
    return (
        f"**{plain(sample.lane)}** · {plain(sample.origin)} · {sample.facts}\n\n{fence}diff\n{lines}\n{fence}"
    )

"""The rules of a `rows` set, applied to its bytes."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from shardmill.lanes.selection import ALREADY_IN_SET
from shardmill.layouts.rows.files import (
    SHORT,
    UNKNOWN,
    figures_of,
    file_names,
    pad_id,
    read_shard,
    unk_id,
)
from shardmill.layouts.shards import Block, Unreadable
from shardmill.recipe.sets import RowsSpec
from shardmill.release.findings import Finding
from shardmill.release.index import INDEX_FILE, Counts, SetRecord, ShardRecord, TokenizerRecord

FALSE_ALARM = 1e-9  # at most this share of fair releases falls outside the short-row bounds


def check_block(
    spec: RowsSpec, tokenizer: TokenizerRecord, shard: ShardRecord, block: Block
) -> Iterator[Finding]:
    for slots, fault in _faults(spec.seq_len, tokenizer, shard, block):
        if len(slots):
            row, column = divmod(int(slots[0]), spec.seq_len)
            yield Finding(
                "mask_validity", shard.files["ids"], f"has {fault} in row {row:,}, column {column:,}"
            )
    found = figures_of(block, unk_id(tokenizer))
    for key, check, what in [(UNKNOWN, "token_counts", "UNK ids"), (SHORT, "mask_validity", "short rows")]:
        if shard.figures and shard.figures.get(key) != found.get(key):
            message = f"is not listed with the {found.get(key, 0):,} {what} that `{shard.lanes[0]}` has in it"
            yield Finding(check, shard.files["ids"], message)


def _faults(
    width: int, tokenizer: TokenizerRecord, shard: ShardRecord, block: Block
) -> Iterator[tuple[np.ndarray, str]]:
    special, pad, (starts, stops) = tokenizer.special, pad_id(tokenizer), block.gaps
    if "mask" in special:
        yield np.flatnonzero(block.ids == special["mask"]), "a MASK"
    if shard.split != "train":
        yield starts, "padding in the validation split"
    yield starts[(stops % width != 0) | (stops - starts >= width)], "padding that is not the suffix of a row"
    outside = block.padding
    yield outside[block.ids[outside] != pad], "an id other than PAD outside every document"
    if pad is not None and pad not in [special.get(name) for name in ("bos", "eos", "unk")]:
        inside = block.ids == pad
        inside[outside] = False
        yield np.flatnonzero(inside), "a PAD inside a document"


def plausible(short: int, rows: int, chance: float) -> bool:
    """Chernoff's bound on both tails of the binomial, which holds however few the rows are."""
    sides = [(short, rows * chance), (rows - short, rows * (1 - chance))]
    surprise = sum(seen * math.log(seen / mean) if mean else math.inf for seen, mean in sides if seen)
    return surprise <= math.log(2 / FALSE_ALARM)


def check_shares(spec: RowsSpec, record: SetRecord, counted: dict[str, Counts]) -> Iterator[Finding]:
    found = shares_of({lane: counted.get(lane, Counts()).tokens for lane in record.lanes})
    listed = shares_of({name: lane.account.written for name, lane in record.lanes.items()})
    for name, lane in record.lanes.items():
        if not math.isclose(found[name], listed[name]):
            message = f"gives `{name}` {listed[name]:.4%} of the tokens, but it has {found[name]:.4%}"
            yield Finding("mixture_shares", INDEX_FILE, message)
        elif not found[name]:
            cause = (
                "its files are in the set already"
                if ALREADY_IN_SET in lane.account.dropped
                else "it fills no row"
            )
            yield Finding("mixture_shares", INDEX_FILE, f"has no shard of `{name}`: {cause}", is_note=True)
    for shard in record.shards:
        named = shard.files == file_names(spec, shard.index) and (shard.index >= 0) == (
            shard.split == "train"
        )
        if not named or len(shard.lanes) != 1:
            message = "is not one lane's shard under the name of its index and split"
            yield Finding("mixture_shares", shard.files["ids"], message, shard=shard.index)


def shares_of(tokens: dict[str, int]) -> dict[str, float]:
    return {lane: count / (sum(tokens.values()) or 1) for lane, count in tokens.items()}


def check_rates(
    spec: RowsSpec, folder: Path, tokenizer: TokenizerRecord, record: SetRecord
) -> Iterator[Finding]:
    """Sums the figures that each shard's own check has confirmed. A shard that lists none is recounted."""
    unk, unknown, rows, short = unk_id(tokenizer), Counter[str](), 0, 0
    for shard in record.shards:
        try:
            figures = shard.figures or figures_of(read_shard(spec, folder, shard), unk)
        except Unreadable:  # which its own check has reported
            continue
        if shard.split == "train":
            rows, short = rows + shard.slots // spec.seq_len, short + figures.get(SHORT, 0)
        for lane in shard.lanes[:1] if unk is not None else ():
            unknown[lane] += figures.get(UNKNOWN, 0)
    if not plausible(min(short, rows), rows, spec.short_rows):
        message = (
            f"asks for {spec.short_rows:.2%} short rows, but {short:,} of {rows:,} training rows are short"
        )
        yield Finding("mask_validity", INDEX_FILE, message)
    for lane, count in unknown.items():
        if count != listed_unknown(record).get(lane):
            yield Finding(
                "token_counts", INDEX_FILE, f"does not list the {count:,} UNK ids that `{lane}` has"
            )


def listed_unknown(record: SetRecord) -> dict[str, int]:
    listed = record.details.get(UNKNOWN)
    return {lane: n for lane, n in listed.items() if isinstance(n, int)} if isinstance(listed, dict) else {}

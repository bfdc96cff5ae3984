"""The task that reads one shard, once, and applies every check to it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from shardmill.base.documents import bounds_of, gather
from shardmill.checks.exclusions import DocumentHashes, Exclusions
from shardmill.checks.fidelity import ShardComparison, Sources
from shardmill.layouts import layout_of
from shardmill.layouts.shards import Block, Fingerprint, Unreadable
from shardmill.release.findings import Finding
from shardmill.release.index import Counts, LaneRecord, SetRecord, ShardRecord, TokenizerRecord
from shardmill.tokenizing.chat.masks import mask_faults


@dataclass
class ShardReport:
    findings: list[Finding] = field(default_factory=list)
    compared: dict[str, int] = field(default_factory=dict)  # documents held against their records
    counted: dict[str, Counts] = field(default_factory=dict)
    hashed_documents: DocumentHashes = field(default_factory=DocumentHashes)


def check_shard(
    folder: Path,
    tokenizer: TokenizerRecord,
    record: SetRecord,
    shard: ShardRecord,
    exclusions: Exclusions,
    sources: Sources | None = None,
) -> ShardReport:
    """`record` may come without its list of shards. Only a build has `sources`."""
    layout, report, fingerprint, slots = layout_of(record), ShardReport(), Fingerprint(), 0
    counts, findings = [Counts()] * len(shard.lanes), list[Finding]()
    comparison = sources and ShardComparison(sources, tokenizer, record.name, shard)
    try:
        for block in layout.read(folder, shard):
            fingerprint.add(block)
            counts = [a + b for a, b in zip(counts, block.counts(len(counts)), strict=True)]
            findings += _check_block(tokenizer, record, shard, block, shard.start + slots)
            findings += layout.check_block(tokenizer, shard, block)
            findings += exclusions.check(folder, record, shard, block, report.hashed_documents)
            findings += comparison.check(block) if comparison else ()
            slots += len(block.ids)
    except Unreadable as error:
        # No check passes on a shard that could not be read.
        findings += [Finding(check, error.file, error.cause) for check in {error.check, *layout.shard_checks}]
    else:
        findings += _compare(shard, counts, slots, fingerprint.value())
    report.findings = _first_of_each(findings, shard)
    report.counted = dict(zip(shard.lanes, counts, strict=True))
    report.compared = dict(comparison.compared) if comparison else {}
    return report


def compare_shard(
    folder: Path, tokenizer: TokenizerRecord, record: SetRecord, shard: ShardRecord, sources: Sources
) -> ShardReport:
    """Only what `sources` add to `check_shard`, so that another worker can do it at the same time."""
    comparison, findings = ShardComparison(sources, tokenizer, record.name, shard), list[Finding]()
    with contextlib.suppress(Unreadable):  # which `check_shard` reports
        for block in layout_of(record).read(folder, shard):
            findings += comparison.check(block)
    return ShardReport(_first_of_each(findings, shard), dict(comparison.compared))


def _first_of_each(findings: list[Finding], shard: ShardRecord) -> list[Finding]:
    first = {(f.check, f.file, f.message.partition(" at token")[0]): f for f in reversed(findings)}
    return sorted((finding.at(shard.index) for finding in first.values()), key=str)


def _check_block(
    tokenizer: TokenizerRecord, record: SetRecord, shard: ShardRecord, block: Block, offset: int
) -> Iterator[Finding]:
    ids = block.ids.view(f"<u{block.ids.itemsize}")  # so a negative id is too high
    if int(ids.max(initial=0)) >= tokenizer.vocab_size:
        at = int(np.argmax(ids >= tokenizer.vocab_size))
        message = f"has an id outside the vocabulary of {tokenizer.vocab_size:,} at token {offset + at:,}"
        yield Finding("token_counts", shard.files["ids"], message)
    for at, fault in check_mask(block, [record.lanes[lane] for lane in shard.lanes]):
        file = shard.files.get("mask", shard.files["ids"])
        yield Finding("mask_validity", file, f"is wrong: {fault} at token {offset + at:,}")


def _compare(shard: ShardRecord, counts: list[Counts], slots: int, fingerprint: str) -> Iterator[Finding]:
    file = shard.files["ids"]
    if slots != shard.slots:
        yield Finding("token_counts", file, f"has {slots:,} slots, but the index says {shard.slots:,}")
    for lane, found, listed in zip(shard.lanes, counts, shard.counts, strict=True):
        for unit in Counts.model_fields:
            if getattr(found, unit) != getattr(listed, unit):
                what = f"{getattr(found, unit):,} {unit.replace('_', ' ')} of `{lane}`"
                where = shard.files.get("mask", file) if unit == "trained_tokens" else file
                yield Finding(
                    "token_counts", where, f"has {what}, but the index says {getattr(listed, unit):,}"
                )
    if fingerprint != shard.fingerprint:
        yield Finding("hash_integrity", file, "or a file beside it does not match the shard's fingerprint")


def check_mask(block: Block, lanes: Sequence[LaneRecord]) -> Iterator[tuple[int, str]]:
    """Yields the slot at which each rule is first broken, and how."""
    chat = np.array([lane.kind == "chat" for lane in lanes])[block.spans["lane"]]
    if block.mask is None:
        if chat.any():
            yield 0, "a chat lane has no mask"
        return
    if block.mask.max(initial=0) > 1:
        yield int(np.argmax(block.mask > 1)), "a mask value is neither 0 nor 1"
        return
    for start in block.starts[chat & (block.trained == 0)][:1]:
        yield int(start), "a conversation has no trained token"
    for start in block.starts[block.mask[block.starts] != 0][:1]:
        yield int(start), "a document's first token is trained"
    for rules in dict.fromkeys(lane.mask_rules for lane in lanes if lane.mask_rules):
        own = np.array([lane.mask_rules == rules for lane in lanes])[block.spans["lane"]]
        starts, stops = block.starts[own], block.stops[own]
        bounds = bounds_of(stops - starts)
        whole = bounds[-1] == len(block.ids)
        ids, mask = (values if whole else gather(values, starts, stops) for values in (block.ids, block.mask))
        for position, fault in mask_faults(ids, mask, bounds[:-1], rules) if len(starts) else ():
            span = int(np.searchsorted(bounds, position, "right")) - 1
            yield int(starts[span] + position - bounds[span]), fault

"""A lane's own rules, in order: removed records, filters, held-out texts, copies, near-copies.

Workers have stored what each rule needs beside the piece. Here that is only applied and counted.
"""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from shardmill.base.digests import digest
from shardmill.base.errors import ShardmillError
from shardmill.base.store import PieceAccount
from shardmill.filters.chain import BuiltIn, Chain, Rule, Verdicts
from shardmill.filters.derived import Derived
from shardmill.filters.duplicates import is_in
from shardmill.filters.near import SKETCHES
from shardmill.lanes.duplicates import (
    NEAR_REMOVED,
    REMOVED,
    Duplicates,
    removed_in,
    removed_signatures,
    whole_records,
)
from shardmill.lanes.funnel import EXAMPLES_PER_REASON, DroppedExample, Funnel, Histogram
from shardmill.lanes.held_out import HeldOutMatcher
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.job import HASHES, Job
from shardmill.lanes.parts import LanePiece, detail_of
from shardmill.lanes.piece import redacted_in
from shardmill.lanes.scores import Scored, histogram_of
from shardmill.sources.files import LocalFile

JUDGED_ENOUGH = 100_000  # documents, to tell before a lane's end that its filters do not fit it


def _removed_tokens(part: LanePiece) -> list[tuple[int, int]]:
    """Of records that are one document. Other conversations may open with the same part."""
    if not len(indexes := removed_in(part)):
        return []
    _, firsts, counts = np.unique(part.table["row"][indexes], return_index=True, return_counts=True)
    table = part.table[indexes[firsts[counts == 1]]]
    return table[table["length"] > 0][["length", "hash"]].tolist()


class Screening:
    def __init__(self, lane: str, filters: Chain, matchers: Sequence[HeldOutMatcher], inputs: Inputs) -> None:
        self._lane, self._filters, self._matchers, self._inputs = lane, filters, matchers, inputs
        self._duplicates, removals = Duplicates.in_lane(lane, inputs), inputs.removals.hashes
        self._listed = np.array(
            sorted({*removals.contents, *(value for _, value in removals.tokens)}), np.uint64
        )
        self._signatures = removed_signatures(lane, inputs)
        self._rules: set[Rule] = set()
        self._judged = self._unspaced = 0
        self._rejected: list[DroppedExample] = []  # of the records that never became documents
        self._rejected_counts: Counter[str] = Counter()

    def apply(self, part: LanePiece, summary: PieceAccount) -> None:
        for reason, rows in summary.rejected.items():
            for row in rows[: max(0, EXAMPLES_PER_REASON - self._rejected_counts[reason])]:
                self._rejected.append(DroppedExample(reason=reason, place=(part.file, part.piece, row)))
                self._rejected_counts[reason] += 1
        if len(self._listed):
            hashes = Derived(part.store, part.key, HASHES).read()[0]
            columns = [part.table["hash"], *(hashes[name] for name in hashes.dtype.names or ())]
            listed = np.any([is_in(column, self._listed) for column in columns], 0)
            part.drop(whole_records(part, np.flatnonzero(listed)), REMOVED)
        if self._signatures:
            copies = self._signatures.near_copies(Derived(part.store, part.key, SKETCHES).read()[0])
            part.drop(whole_records(part, copies), NEAR_REMOVED)
        if self._filters.steps:
            self._filter(part)
        for matcher in self._matchers:
            if found := matcher.matches(part.key, part.store):
                matching, reason = whole_records(part, np.array(found)), f"held_out_{matcher.name}"
                if matcher.drops:
                    part.drop(matching, reason)
                else:
                    part.account.flagged[reason] += len(matching)
        self._duplicates.apply(part)

    def report(self, dropped: Mapping[str, int]) -> None:
        if cause := self._filters.misjudged(self._judged, self._unspaced, dropped):
            raise ShardmillError(f"Lane `{self._lane}`: {cause}")

    def filter_names(self) -> dict[str, str]:
        """Each reason that a filter gave, and that filter, in the order of the rules."""
        rules = sorted(self._rules, key=lambda rule: (rule.step, rule.position, rule.reason))
        return {rule.reason: self._filters.steps[rule.step].name for rule in rules}

    def funnel(self, parts: Sequence[LanePiece], jobs: Mapping[str, Job]) -> Funnel:
        drawn, removals = list(self._histograms(parts)), self._inputs.removals
        examples = (*self._rejected, *_examples(parts), *(each for _, own in drawn for each in own))
        self._store_origins(examples, jobs)
        gone = [
            (part, part.table[drop.indexes])
            for part in parts
            for drop in part.drops
            if drop.reason in (REMOVED, NEAR_REMOVED)
        ]
        tokens = {each for part in parts for each in _removed_tokens(part)} | removals.hashes.tokens
        return Funnel(
            filters=self.filter_names(),
            examples=examples,
            histograms=tuple(histogram for histogram, _ in drawn),
            removals=removals.digest,
            removed_tokens=tuple(f"{count}:{value:016x}" for count, value in sorted(tokens)),
            removed_places=tuple(
                (part.file, part.piece, row) for part, rows in gone for row in rows["row"].tolist()
            ),
        )

    def _histograms(self, parts: Sequence[LanePiece]) -> Iterator[tuple[Histogram, list[DroppedExample]]]:
        def read(at: int) -> Iterator[Scored]:
            for part in parts:
                found = Verdicts.read(part.key, part.store).scores(at)
                for drop in (drop for drop in part.drops if drop.reason in (REMOVED, NEAR_REMOVED)):
                    found = found[~np.isin(found["document"], drop.indexes)]
                yield Scored(part, found["document"], found["value"])

        for at, step in enumerate(self._filters.steps):
            if isinstance(step, BuiltIn) and (measure := step.provides("HISTOGRAM")):
                rules, title = step.options.rules, " ".join(each.name for each in step.needs) or step.name
                low, high = (rules.get(end, rules.get(f"{end}_{measure}")) for end in ("min", "max"))
                if found := histogram_of(f"filters.{at}", title, (low, high), partial(read, at)):
                    yield found

    def _filter(self, part: LanePiece) -> None:
        verdicts = Verdicts.read(part.key, part.store)
        dropped = verdicts.dropped
        self._unspaced += verdicts.unspaced
        self._judged += len(part.table)
        self._rules.update(verdicts.rules)
        for number, rule in enumerate(verdicts.rules):
            failing = part.still_in(dropped["document"][dropped["rule"] == number])
            part.drop(failing, rule.reason, partial(self._causes, part, number))
        if self._judged >= JUDGED_ENOUGH:
            self.report(part.account.dropped)

    def _causes(self, part: LanePiece, rule: int) -> np.ndarray:
        verdicts = Verdicts.read(part.key, part.store)
        dropped, limit = verdicts.entries[verdicts.entries["rule"] == rule], verdicts.rules[rule].limit
        causes = part.blank_causes(dropped["document"])
        causes["label"] = dropped["label"]
        if limit is not None:
            causes["value"], causes["limit"] = dropped["value"], limit
        return causes

    def _store_origins(self, examples: Sequence[DroppedExample], jobs: Mapping[str, Job]) -> None:
        """Tells `inspect` where the examples' files are. That must not be in the release, so it is in the store."""
        wanted = {example.place[0] for example in examples}
        for source, job in jobs.items() if wanted else ():
            for extent in self._inputs.extents[source]:
                if extent.pin.id in wanted and type(file := extent.file) is LocalFile:
                    origin = {
                        "path": os.fsencode(file.path).decode("latin-1"),
                        "version": file.version,
                        "used": file.used,
                        "reading": extent.reading.model_dump(mode="json"),
                        "field": job.field,
                        "redact": redacted_in(source, self._inputs.recipe),
                    }
                    first = min(extent.taken.values()).digest
                    self._inputs.store.put_memo(
                        origin_key(self._inputs.recipe.name, source, extent.pin.id, first), origin
                    )


def origin_key(release: str, source: str, file: int, first_piece: str) -> str:
    return digest("origin", release, source, file, first_piece)


def _examples(parts: Sequence[LanePiece]) -> Iterator[DroppedExample]:
    """The first few for each reason. What was removed is never pointed out."""
    counts: Counter[str] = Counter({REMOVED: EXAMPLES_PER_REASON, NEAR_REMOVED: EXAMPLES_PER_REASON})
    for part in parts:
        for reason, indexes, causes in part.drops:
            if counts[reason] < EXAMPLES_PER_REASON:
                found = causes() if causes else part.blank_causes(indexes)
                rows = np.unique(part.table["row"][indexes]).tolist()
                for row in rows[: EXAMPLES_PER_REASON - counts[reason]]:
                    counts[reason] += 1
                    detail = detail_of(found[found["row"] == row][0])._asdict()
                    yield DroppedExample(reason=reason, place=(part.file, part.piece, row), **detail)

"""A lane as one set reads it: its pieces, tokenized on demand, less what the lane's own rules drop."""

import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np

from shardmill.base.errors import ShardmillError
from shardmill.base.lock import PinnedPiece
from shardmill.base.progress import Progress
from shardmill.base.workers import Workers
from shardmill.lanes.account import EXAMPLES_PER_LANE, Example, LaneAccount, OpenAccount
from shardmill.lanes.fitting import Fit
from shardmill.lanes.funnel import Funnel
from shardmill.lanes.held_out import HeldOutMatcher
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.job import Job
from shardmill.lanes.order import slots
from shardmill.lanes.parts import LanePiece, TableCache
from shardmill.lanes.prefetch import Prefetcher, TokenizedPiece
from shardmill.lanes.questions import one_cause
from shardmill.lanes.screening import Screening
from shardmill.recipe.lane import Kind
from shardmill.recipe.sets import SetSpec
from shardmill.sources.pinning import locked_mismatch

# With this many records read and over half of them broken, there is no point in reading on.
HOPELESS_AFTER = 1000
MOST_LOST = 0.01  # of a lane's trained tokens, to long conversations, unless the recipe says what to do


class Lane:
    def __init__(
        self,
        name: str,
        jobs: dict[str, Job],
        matchers: list[HeldOutMatcher],
        inputs: Inputs,
        workers: Workers,
        progress: Progress,
        layout: SetSpec | None,
    ) -> None:
        self.name, self.spec, self.account = name, inputs.recipe.lanes[name], OpenAccount()
        self.kind: Kind = next(iter(jobs.values())).kind
        self.seeded = bool(layout and layout.packs_rows) or self.spec.max_tokens is not None
        self._layout = layout
        self._fit = Fit(layout.width) if layout and layout.width and self.kind == "chat" else None
        self._trained = self._too_long = 0  # trained tokens, and those of them that lie past the width
        # How many tokens the layout expects to take, or None for all. It only steers the look-ahead.
        self.wanted: float | None = None
        self._inputs, self._progress = inputs, progress
        extents = [extent for source in jobs for extent in inputs.extents[source]]
        extents.sort(key=lambda extent: extent.pin.batch)
        self.extents = [extent for extent in extents if extent.source != self.spec.validation]
        # The lane's own validation source comes first, so that its documents are the originals of any copies.
        order = itertools.chain(
            slots([e for e in extents if e.source == self.spec.validation], None, inputs.store, workers),
            slots(self.extents, inputs.recipe.seed if self.seeded else None, inputs.store, workers),
        )
        takes_all = self.spec.max_tokens is None and not (layout and layout.reads_on_demand)
        self._prefetcher = Prefetcher(order, jobs, matchers, self._fit, inputs.store, workers, takes_all)
        self._parts: list[LanePiece] = []
        self._validation_parts: list[LanePiece] = []
        self._tables = TableCache(inputs.store)
        self.jobs = jobs
        self._screening = Screening(name, next(iter(jobs.values())).filters, matchers, inputs)
        # What each source gave under the lane's own rules, before a cap or a set drops any.
        self.supply: dict[str, Counter[str]] = {source: Counter() for source in jobs}
        self._taken = 0
        self._ended = False
        self._broken: Counter[str] = Counter()
        self._faults: list[tuple[TokenizedPiece, int, str, str]] = []
        progress.lane_opened(name, sum(e.pin.size - e.pin.start for e in extents), self.spec.max_tokens)

    @property
    def last_batch(self) -> int:
        return self.extents[-1].pin.batch

    def fraction_read(self) -> float:
        """An estimate, from the sizes of the files, until the lane has ended."""
        if self._ended:
            return 1.0
        taken = Counter(part.file for part in self._parts)
        pins = [extent.pin for extent in self.extents]
        read = sum((pin.size - pin.start) * taken[pin.id] / pin.piece_count for pin in pins if taken[pin.id])
        return read / sum(pin.size - pin.start for pin in pins)

    def expect(self, tokens: float) -> None:
        """Steers the look-ahead to about `tokens` more than the lane has yielded."""
        self.wanted = self._taken + tokens
        if tokens > 0:
            self.start()

    def start(self) -> None:
        """Puts the first pieces to work, so that lanes with few pieces run side by side."""
        if not self._ended:
            self._prefetcher.fill(self._still_wanted())

    def __iter__(self) -> Iterator[LanePiece]:
        """Every pass yields the same parts. A piece is tokenized when the first pass reaches it."""
        position = 0
        while position < len(self._parts) or self._advance():
            if position < len(self._parts):
                yield self._parts[position]
                position += 1

    def validation_parts(self) -> list[LanePiece]:
        """Those of the lane's own validation source."""
        next(iter(self), None)
        return self._validation_parts

    @property
    def parts(self) -> list[LanePiece]:
        """Those that have been read."""
        return self._validation_parts + self._parts

    def close(self) -> LaneAccount:
        self._end()
        faults = self._faults[:EXAMPLES_PER_LANE]
        self.account.examples = [
            Example(where=self._locate(s, row), reason=reason) for s, row, reason, _ in faults
        ]
        self.account.report(self.name, self._inputs.recipe, self._inputs.notes)
        self._screening.report(self.account.dropped)
        return self.account.close()

    def filter_of(self, reason: str) -> str | None:
        return self._screening.filter_names().get(reason)

    def funnel(self) -> Funnel:
        """Call it once the set is planned."""
        return self._screening.funnel(self.parts, self.jobs)

    def _still_wanted(self) -> float | None:
        limits = [limit for limit in (self.wanted, self.spec.max_tokens) if limit is not None]
        return min(limits) - self._taken if limits else None

    def _advance(self) -> bool:
        stored = None if self._ended else self._prefetcher.take(self._still_wanted())
        if stored is None:
            self._end()
            return False
        extent, table = stored.slot.extent, stored.table
        self._pin(stored)
        self._count(stored)
        is_whole = len(table) == stored.summary.rows and not stored.summary.extra_parts
        part = LanePiece(
            stored.key,
            extent.pin.id,
            stored.slot.number,
            extent.pin.batch,
            self._inputs.store,
            self.account,
            self._tables,
            stored.tokens,
            extent.continuous,
            next(iter(self.jobs[extent.source].groups), None),
            self._fit,
            whole_rows=len(table) if is_whole else None,
        )
        self._tables.get(stored.key, table)
        self._screening.apply(part, stored.summary)
        self._progress.piece_done(
            self.name,
            (part.file, part.piece),
            stored.slot.span.size,
            stored.tokens,
            stored.fresh,
        )
        tokens = part.kept_tokens()
        self.supply[extent.source]["records"] += stored.summary.records
        self.supply[extent.source]["tokens"] += tokens
        is_validation = extent.source == self.spec.validation
        (self._validation_parts if is_validation else self._parts).append(part)
        is_full = not is_validation and self._cap(part, tokens)
        self._drop_unfit(part)
        if is_full:
            self._end()
        return True

    def _cap(self, part: LanePiece, tokens: int) -> bool:
        """Says whether the lane has reached `max_tokens`."""
        before, self._taken = self._taken, self._taken + tokens
        if not self.spec.max_tokens or self._taken < self.spec.max_tokens:
            return False
        indexes, table = part.kept()
        totals = before + np.cumsum(table["length"], dtype=np.int64)
        part.drop(indexes[totals > self.spec.max_tokens], "over_cap")
        return True

    def _drop_unfit(self, part: LanePiece) -> None:
        if not ((layout := self._layout) and (layout.packs_rows or self._fit)):
            return
        indexes, table = part.kept()
        if self.kind == "text":
            part.drop(indexes[table["length"] < 2], "single_token")  # a span's first token is never a target
        if not self._fit:
            return
        self._trained += int(table["trained"].sum())
        if (long := table["length"] > self._fit.width).any():
            indexes, written = indexes[long], part.written()[indexes[long]]
            # A `flat` lane keeps a conversation whole, and the trainer's window cuts it.
            is_cut = layout.long_rule in (None, "cut")
            stays = is_cut & ((written["length"] > 0) | (not layout.packs_rows))
            self._too_long += int(table["trained"][long].sum()) - int(written["trained"][stays].sum())
            part.drop(indexes[~stays], "longer_than_row" if layout.packs_rows else "longer_than_window")
            if not layout.packs_rows:
                self.account.flagged["longer_than_window"] += int(stays.sum())

    def _settle_long(self) -> None:
        if not (self._layout and self._too_long):
            return
        layout, share = self._layout, self._too_long / self._trained
        loss = (
            f"Lane `{self.name}`: {self._too_long:,} trained tokens ({share:.1%}) are in conversations, or ends of "
            f"them, that do not fit `seq_len: {getattr(layout, 'seq_len', '')}`."
        )
        if layout.long_rule is None and share > MOST_LOST:
            raise ShardmillError(
                f"{loss} Raise the set's `seq_len`, or add one of these to the set:\n"
                "  long: split    # train each reply once, after as many earlier turns as fit\n"
                "  long: cut      # train only the replies that fit\n"
                "  long: drop     # leave long conversations out"
            )
        fix = "Raise `seq_len`" if layout.long_rule == "split" else "`long: split` or a larger `seq_len`"
        verb = " to keep them." if layout.long_rule == "split" else " would keep them."
        self._inputs.notes.add(self.name, f"long_{layout.width}", f"{loss} {fix}{verb}")

    def _pin(self, stored: TokenizedPiece) -> None:
        extent, number = stored.slot.extent, stored.slot.number
        # A published lock has no digest of a piece that holds something private.
        if self._inputs.locked and extent.locked_digest(number) not in ("", stored.digest):
            raise locked_mismatch(
                extent.source, f"{extent.file.name}, or how much is read of it, has changed"
            )
        extent.taken[number] = PinnedPiece(number, stored.slot.span.start, stored.summary.rows, stored.digest)

    def _count(self, stored: TokenizedPiece) -> None:
        summary, source = stored.summary, stored.slot.extent.source
        self.account.add(source, summary, stored.slot.extent.file.name)
        if summary.dropped or summary.flagged or any(doubts for _, doubts in summary.unread.values()):
            self.account.stop_on_questions(self.name, self._inputs.recipe)
        self.account.documents += len(stored.table)
        self.account.tokens += stored.tokens
        self._broken[source] += summary.broken
        if len(self._faults) < EXAMPLES_PER_LANE or (
            summary.broken and self._broken[source] == summary.broken
        ):
            self._faults += [(stored, *example) for example in summary.examples]
        if self.account.sources[source].records >= HOPELESS_AFTER:
            self._refuse_if_broken(source, at_least=0.5)

    def _end(self) -> None:
        if not self._ended:
            self._ended = True
            self._prefetcher.stop()
            self._progress.lane_closed(self.name)
            for source in self.account.sources:
                self._refuse_if_broken(source)
            self._settle_long()

    def _refuse_if_broken(self, source: str, at_least: float = 0) -> None:
        broken, records = self._broken[source], self.account.sources[source].records
        limit = self._inputs.recipe.sources[source].max_broken
        if broken > max(limit, at_least) * records:
            own = [
                fault
                for fault in self._faults
                if fault[0].slot.extent.source == source
                and fault[2] not in ("empty", "spreadsheet_error")
                and not fault[2].startswith("template_lacks")
            ]
            shown = "".join(
                f"\n  {self._locate(stored, row)}: {reason.replace('_', ' ')}{f' ({detail})' if detail else ''}"
                for stored, row, reason, detail in own[:5]
            )
            fix = one_cause(self.account.sources[source].dropped, records) or (
                f"That is over its `max_broken` of {limit:g}. Mend them, or raise `max_broken` to drop them."
            )
            raise ShardmillError(
                f"Source `{source}`: {broken:,} of {records:,} records are broken. {fix}{shown}"
            )

    def _locate(self, stored: TokenizedPiece, row: int) -> str:
        return self._inputs.locate(stored.slot.extent, stored.slot.number, row)

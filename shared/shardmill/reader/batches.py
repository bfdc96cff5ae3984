"""One rank's batches. A batch depends only on its step, so any of them can be made first."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from shardmill.base.errors import ShardmillError
from shardmill.base.numbers import MISSHAPEN, whole_number
from shardmill.reader.ahead import Ahead, least_cache
from shardmill.reader.arrays import Batch, arrange, sequence_lengths
from shardmill.reader.cache import too_small
from shardmill.reader.contents import groups
from shardmill.reader.layouts import StoredSet
from shardmill.reader.loaders import loader_worker, unwrapped
from shardmill.reader.phases import DRAWS, Phase
from shardmill.reader.pools import Pool, Validation
from shardmill.reader.schedule import Drawn, Schedule
from shardmill.reader.state import NOT_A_STATE, STATE_FORMAT, History, resume
from shardmill.reader.trace import StepTracer, TracedDocument

if TYPE_CHECKING:
    from shardmill.reader.hugging_face import TransformersBatches

# The windows of all ranks that are chosen at once, to spread numpy's cost for each call, and the most slots in them.
PLANNED, PLANNED_SLOTS = 1 << 14, 1 << 24


class Plan(NamedTuple):
    """One rank's windows in some steps."""

    drawn: Drawn
    windows: np.ndarray  # as `arrange` takes them
    bounds: list[int]  # where each step's begin
    hides: bool  # whether any may hold tokens that must not be trained


class Batches:
    """An iterator of batches. `batches[n]` looks n steps ahead, so it is also a PyTorch map-style dataset."""

    _saved: str  # the history as text, once it was asked for

    def __init__(
        self,
        contents: StoredSet,
        pools: Sequence[Pool],
        phase: Phase,
        rank: int,
        shift: bool,
        cu_seqlens: bool,
        epochs: int | None,
        step: int = 0,
        after: Mapping[str, Any] | None = None,
        even: bool = True,
    ) -> None:
        self._contents, self._pools, self._shift, self._cu_seqlens = contents, pools, bool(shift), cu_seqlens
        self._rank = whole_number("rank", rank, 0, phase.world_size - 1)
        self._epochs = None if epochs is None else whole_number("epochs", epochs, 1, 1 << 20)
        self._validating, self._even = isinstance(pools[0], Validation), even
        step = whole_number("start_step", step, 0, DRAWS // phase.global_size - 1)
        if (limit := contents.files.cache_limit) and limit < (
            least := least_cache(contents, pools, phase.world_size)
        ):
            raise too_small(limit, least)
        self._begin(History([phase], {}, {}), step)
        if after is not None:
            self._begin(self._resumed(after, new_stage=True)[0], step)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_plans": {}, "_ahead": None}

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        return self._next(self._shift)

    def __len__(self) -> int:
        """The batches that are left."""
        phase, end = self._phase, self._end - (0 if self._even else self._rank)
        return max(0, phase.step - (phase.draw - end) // phase.global_size - self._step)

    def __getitem__(self, ahead: int) -> Batch:
        if not 0 <= ahead < len(self):
            raise IndexError(ahead)
        self._indexed = True
        return self._batch(self._step + ahead, self._shift)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Plain values for a checkpoint, equal on every rank.

        Behind anything that reads ahead, such as a DataLoader, pass the batches that were trained since these were
        made or last loaded.
        """
        step = self._step if consumed is None else self._start[1] + whole_number("consumed", consumed, 0)
        self._saved = self._saved or self._history.text(self._pools, self._end)
        # Such a state means something only beside the loader's own count, or the other workers' states.
        partial = consumed is None and bool(self._indexed or loader_worker())
        return {**self._settings(), "step": step, "history": self._saved, "partial": partial}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved state, or a StatefulDataLoader's, of any `world_size` and `batch_size`."""
        self._begin(*self._resumed(state, new_stage=False))

    def trace(self, step: int, rank: int | None = None) -> list[TracedDocument]:
        """The documents that every rank, or one, reads at `step`: where each came from, and its text."""
        return StepTracer(self._contents, self._schedule, self._shift, self._end).documents(step, rank)

    def steps_of(self, file: str, line: int, until: int | None = None) -> list[TracedDocument]:
        """What `trace` says of a record, at each step before `until` that reads it.

        By default, that is up to the end of the epoch that the record's lane is in.
        """
        if self._validating:
            raise ShardmillError("`steps_of` finds the steps of training. Call it on `batches`.")
        return StepTracer(self._contents, self._schedule, self._shift, self._end).steps(
            file, line, self._step, until
        )

    def for_transformers(self, flatten: bool = False, *, model: Any = None) -> "TransformersBatches":
        """These batches as a causal model's keyword arguments, for a loop or for `Trainer`. It needs torch.

        `flatten` joins a batch's rows into one, and adds the sequence lengths that FlashAttention takes. A `model`
        that cannot keep the documents of a row apart is given each in a row of its own.
        """
        from shardmill.reader.hugging_face import TransformersBatches

        return TransformersBatches(self, flatten, model)

    def _settings(self) -> dict[str, Any]:
        return {
            "format": STATE_FORMAT,
            "data": self._contents.digest,
            "split": "validation" if self._validating else "train",
            "batch_size": self._phase.batch_size,
            "seed": self._phase.seed,
            "world_size": self._phase.world_size,
            "seq_len": self._pools[0].width - self._shift,
            "shift": self._shift,
        }

    def _resumed(self, state: Mapping[str, Any], new_stage: bool) -> tuple[History, int]:
        try:
            state = unwrapped(state)
            history, unchanged = resume(
                state, self._settings(), self._contents, self._pools, self._epochs, new_stage
            )
            Schedule(self._pools, history.phases)
        except (*MISSHAPEN, StopIteration):
            raise ShardmillError(NOT_A_STATE) from None
        if state.get("partial") and not unchanged:
            raise ShardmillError(
                "A StatefulDataLoader can only resume a run as it was. For other sizes, data or weights, pass "
                "the loader's whole state to `batches.load_state_dict` or as `after`, and not to the loader. "
                "Under any other loader, save `batches.state_dict(consumed)`."
            )
        return history, int(state["step"])

    def _begin(self, history: History, step: int) -> None:
        self._go_to(history, step, self._epochs)
        self._start, self._length = (history, step), len(self)

    def _go_to(self, history: History, step: int, epochs: int | None) -> None:
        self._schedule, self._history, self._phase = (
            Schedule(self._pools, history.phases),
            history,
            history.phases[-1],
        )
        self._step, self._end, self._saved, self._indexed = step, self._phase.end(epochs), "", False
        self._plans: dict[int, Plan] = {}
        self._ahead: tuple[int, Ahead] | None = None

    def _begin_pass(self, number: int) -> None:
        """Pass 0 starts where the batches were made or loaded. Each later pass reads the next `epochs` epochs."""
        history, step = self._start
        if number and self._epochs and not self._validating:
            last = history.phases[-1]
            draw = last.end(number * self._epochs)
            step = last.step - (last.draw - draw) // last.global_size
            phase = last.resized(step, draw, last.batch_size, last.world_size)
            self._go_to(history._replace(phases=[*history.phases, phase]), step, (number + 1) * self._epochs)
        elif self._epochs or not number:
            self._go_to(history, step, self._epochs)

    def _next(self, shift: bool, alone: bool = False) -> Batch:
        """A DataLoader's workers take the steps in turn, unless one reads `alone`. A step that fails is not passed."""
        worker, workers = (not alone and loader_worker()) or (0, 1)
        if worker >= len(self):
            raise StopIteration
        batch = self._batch(self._step + worker, shift)
        self._step, self._indexed = self._step + workers, False
        return batch

    @property
    def _planned_steps(self) -> int:
        return max(1, min(PLANNED, PLANNED_SLOTS // self._pools[0].width) // self._phase.global_size)

    def _plan(self, number: int) -> Plan:
        if (plan := self._plans.get(number)) is None:
            steps = self._planned_steps
            first = self._phase.step + number * steps
            drawn = self._schedule.drawn(-1, first, steps, self._end)
            drawn = drawn.only(drawn.ranks == self._rank)
            windows = np.column_stack(
                [self._contents.block_of(drawn.slots), drawn.slots, drawn.slots + drawn.lengths]
            )
            bounds = np.searchsorted(drawn.steps, first + np.arange(steps + 1)).tolist()
            cursors = self._schedule.cursors[-1]
            hides = any(cursors[lane].hidden(drawn.earlier[own[0]]) for lane, own in groups(drawn.lanes))
            plan = Plan(drawn, windows, bounds, hides)
            self._plans = {n: each for n, each in self._plans.items() if n == number - 1} | {number: plan}
        return plan

    def _batch(self, step: int, shift: bool) -> Batch:
        contents, (number, place) = self._contents, divmod(step - self._phase.step, self._planned_steps)
        plan = self._plan(number)
        rows = slice(*plan.bounds[place : place + 2])
        # Where the last step has no window for this rank, it gets a row of padding, so that all ranks end together.
        windows = plan.windows[rows] if rows.stop > rows.start else np.zeros((1, 3), np.int64)
        if contents.files.cache_limit and not self._ahead:  # the first batch waits only for its own blocks
            contents.fetch_ahead(plan.drawn.slots[rows])
        hidden = self._schedule.hidden(-1, plan.drawn.only(rows)) if plan.hides else {}
        batch = arrange(contents, windows, self._pools[0].width, shift, hidden)
        if (contents.inflated or contents.files.cache_limit) and rows.stop > rows.start:
            if not self._ahead or self._ahead[0] != number:
                plans = [plan.drawn.only(slice(rows.start, None)), self._plan(number + 1).drawn]
                self._ahead = number, Ahead(contents, plans, self._phase.world_size)
            self._ahead[1].reach(step + 1)
        return batch | sequence_lengths(batch["position_ids"]) if self._cu_seqlens else batch

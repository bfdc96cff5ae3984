"""Takes each set through tokenizing, selection and placement. The caller decides what is done with the units."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardmill.base.errors import ShardmillError
from shardmill.base.lock import Lock, PinnedSet
from shardmill.base.progress import Progress
from shardmill.base.workers import Workers
from shardmill.building.describing import set_record, tokenizer_record
from shardmill.building.pinned_sets import pinned_set, previous_sets, with_splits
from shardmill.lanes.fates import FatesRecord, Twins, write_fates
from shardmill.lanes.held_out import make_matcher
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.job import Job
from shardmill.lanes.lane import Lane
from shardmill.lanes.piece import jobs_of
from shardmill.lanes.selection import Selection
from shardmill.lanes.splits import Split, choose_splits
from shardmill.lanes.validation import ValidationDocument
from shardmill.layouts import LAYOUTS
from shardmill.layouts.base import Placed, Planning
from shardmill.layouts.shards import Placement, Unit
from shardmill.recipe.sets import SetSpec
from shardmill.release.index import (
    SetRecord,
    TokenizerRecord,
)
from shardmill.tokenizing import load_tokenizer

Emit = Callable[[str, Unit, Placement], None]


def _ignore(name: str, unit: Unit, placement: Placement) -> None:
    pass


class ReleasePlanner:
    def __init__(self, inputs: Inputs, workers: Workers, progress: Progress) -> None:
        self.inputs, self.recipe, self._workers, self._progress = inputs, inputs.recipe, workers, progress
        matchers = (make_matcher(name, inputs) for name in self.recipe.held_out)
        self.matchers = {matcher.name: matcher for matcher in matchers if matcher}
        self._jobs: dict[str, dict[str, Job]] = {}
        self.plannings: dict[str, Planning] = {}
        self.selections: dict[str, Selection] = {}
        self._placed: dict[str, Placed] = {}
        # By set and lane, then by file and piece: the shards that draw on it.
        self._shards: dict[tuple[str, str], dict[tuple[int, int], list[int]]] = {}
        self._layouts = {name: LAYOUTS[spec.layout](name, spec) for name, spec in self.recipe.sets.items()}
        self._previous = previous_sets(inputs)

    @functools.cached_property
    def tokenizer(self) -> TokenizerRecord:
        return tokenizer_record(self.inputs)

    def lane_alone(self, lane: str) -> Lane:
        """The lane as the set that needs most of it would read it."""
        lanes = [
            self._prepared(name, spec.weights, [lane], _ignore).lanes[lane]
            for name, spec in self.recipe.sets.items()
            if lane in spec.weights
        ]
        return max(lanes or [self._open(lane, None)], key=lambda each: each.wanted or math.inf)

    def planning(self, name: str, emit: Emit = _ignore) -> Planning:
        """A set that its layout has accepted. No lane is started."""
        weights = self._weights(name)
        return self._prepared(
            name, weights, [lane for lane in weights if not self.recipe.lanes[lane].link], emit
        )

    def plan(self, emit: Emit) -> dict[str, SetRecord]:
        """Tokenizes what the sets need, and emits their units. The records still lack their shards."""
        splits = self._choose_splits(emit)
        if any(self._searched(name, own) for name, own in splits.items()):
            # The search read further than a build from the new lock will, which must not show in the release.
            self._previous = {
                name: with_splits(name, self.plannings[name], own) for name, own in splits.items()
            }
            for extent in itertools.chain(*self.inputs.extents.values()):
                extent.taken.clear()
            splits = self._choose_splits(emit)
        linkable: dict[str, Any] = {}
        for name, planning in self.plannings.items():
            own = splits[name] | {
                lane: split
                for lane in planning.weights.keys() - planning.lanes.keys()
                if (split := splits[self._home(name, lane)].get(self.recipe.target(lane)))
            }
            self.selections[name] = selection = Selection(
                name,
                planning.lanes,
                planning.weights,
                own,
                self._kept_out(name, splits),
                planning.previous,
                self.inputs,
            )
            self._placed[name] = placed = self._layouts[name].plan(planning, selection, linkable)
            for lane, account in placed.accounts.items():
                planning.lanes[lane].account.merge(account)
            linkable = placed.linkable | linkable
            for note in placed.notes:
                self.inputs.notes.add(note.subject, note.kind, note.text)
        return {name: self._record(name) for name in self._layouts}

    def lock(self) -> Lock:
        sets = {
            name: pinned_set(name, planning, self.selections[name], self._placed[name], self.inputs)
            for name, planning in self.plannings.items()
        }
        return self.inputs.new_lock(sets, {name: matcher.blob for name, matcher in self.matchers.items()})

    def lane(self, name: str, lane: str) -> Lane:
        """The lane as the set `name` has it. For a link, that is its target in an earlier set."""
        return self.plannings[self._home(name, lane)].lanes[self.recipe.target(lane)]

    def write_fates(self, folder: Path) -> dict[tuple[str, str], tuple[FatesRecord, str]]:
        """Writes a file for each set and lane, as far as they were planned. Returns its entry and SHA-256."""
        picks = [
            pick for each in self.selections.values() for own in each.validation.values() for pick in own
        ]
        twins = {
            name: Twins([part for lane in planning.lanes.values() for part in lane.parts], picks)
            for name, planning in self.plannings.items()
        }
        written = {}
        for name, lane in ((name, lane) for name, each in self.plannings.items() for lane in each.weights):
            file, unplaced = (
                f"fates/{name}/{lane}.fates",
                self._placed.get(name, Placed()).unplaced.get(lane, {}),
            )
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            parts, shards = self.lane(name, lane).parts, self._shards.get((name, lane), {})
            written[name, lane] = write_fates(
                folder / file, file, parts, twins[self._home(name, lane)], shards, unplaced
            )
        return written

    def _emit(self, emit: Emit, name: str, unit: Unit, placement: Placement) -> None:
        for (index, _), sources in zip(placement.shards, unit.sources(), strict=False):
            for lane, file, piece in sources:
                self._shards.setdefault((name, placement.lanes[lane]), {}).setdefault(
                    (file, piece), []
                ).append(index)
        emit(name, unit, placement)

    def _choose_splits(self, emit: Emit) -> dict[str, dict[str, Split]]:
        self.plannings = {name: self.planning(name, emit) for name in self._layouts}
        self._progress.stage("Tokenizing")
        started: set[str] = set()
        for planning in self.plannings.values():
            for lane in planning.lanes.values():
                if lane.name not in started:  # a later set finds the pieces that an earlier one stored
                    lane.start()
            started |= planning.lanes.keys()
        return {
            name: choose_splits(name, each.lanes, each.weights, each.previous, self.inputs)
            for name, each in self.plannings.items()
        }

    def _searched(self, name: str, splits: dict[str, Split]) -> bool:
        """Whether a set that reads only what it needs had to look for validation documents."""
        previous = self.plannings[name].previous
        changed = with_splits(name, self.plannings[name], splits).validation != previous.validation
        return changed and self.recipe.sets[name].reads_on_demand

    def piece_keys(self) -> list[str]:
        lanes = [lane for planning in self.plannings.values() for lane in planning.lanes.values()]
        stored = (placed.stored for placed in self._placed.values())
        return sorted({part.key for lane in lanes for part in lane.parts}.union(*stored))

    def _open(self, lane: str, spec: SetSpec | None) -> Lane:
        if lane not in self._jobs:
            self._jobs[lane] = jobs_of(lane, self.inputs)
        jobs = {
            source: replace(job, split_at=spec.split_at) if spec and job.kind == "chat" else job
            for source, job in self._jobs[lane].items()
        }
        matchers = [self.matchers[name] for name in self.recipe.held_out_of(lane) if name in self.matchers]
        return Lane(lane, jobs, matchers, self.inputs, self._workers, self._progress, spec)

    def _prepared(
        self, name: str, weights: dict[str, float | None], lanes: list[str], emit: Emit
    ) -> Planning:
        layout = self._layouts[name]
        planning = Planning(
            recipe=self.recipe,
            store=self.inputs.store,
            lanes={lane: self._open(lane, layout.spec) for lane in lanes},
            tokenizer=self.tokenizer,
            weights=weights,
            previous=self._previous.get(name, PinnedSet()),
            workers=self._workers,
            emit=functools.partial(self._emit, emit, name),
        )
        _check_id_width(name, layout.spec, self.inputs)
        layout.prepare(planning)
        return planning

    def _weights(self, name: str) -> dict[str, float | None]:
        """An optional lane gets its weight if it has data, and the others share the rest."""
        weights = {
            n: weight for n, weight in self.recipe.sets[name].weights.items() if self.inputs.present(n)
        }
        if not weights:
            raise ShardmillError(f"Set `{name}` has no data: none of its optional sources has a file.")
        known = {lane: weight for lane, weight in weights.items() if weight is not None}
        if not known or math.isclose(sum(known.values()), 1, abs_tol=1e-6):
            return weights
        fixed = {lane for lane in known if self.recipe.is_optional(lane)}
        fixed = fixed if len(fixed) < len(known) else set()
        taken = sum(known[lane] for lane in fixed)
        scale = (1 - taken) / (sum(known.values()) - taken)
        return {
            lane: weight if lane in fixed else round(weight * scale, 12) for lane, weight in known.items()
        }

    def _home(self, name: str, lane: str) -> str:
        """The set that writes the files which `lane` has in the set `name`."""
        if not (target := self.recipe.lanes[lane].link):
            return name
        layout = self.recipe.sets[name].layout
        return next(
            n for n, spec in self.recipe.sets.items() if spec.layout == layout and target in spec.weights
        )

    def _kept_out(
        self, name: str, splits: dict[str, dict[str, Split]]
    ) -> tuple[list[ValidationDocument], list[ValidationDocument]]:
        """The validation documents of the set, and of the sets that it excludes."""

        def validation(each: str) -> list[ValidationDocument]:
            homes = {
                self.recipe.target(lane): self._home(each, lane) for lane in self.plannings[each].weights
            }
            found = (splits[home].get(lane) for lane, home in homes.items())
            return [pick for split in found if split for pick in split.picks]

        # A link cannot drop documents, so the set that it leads to drops them on its behalf.
        served = {
            n for n, p in self.plannings.items() if any(self._home(n, lane) == name for lane in p.weights)
        }
        excluded = {other for each in served for other in self.recipe.sets[each].exclude_validation_of}
        own, others = ([pick for each in sets for pick in validation(each)] for sets in (served, excluded))
        return own, others

    def _record(self, name: str) -> SetRecord:
        lanes = {lane: self.lane(name, lane) for lane in self.plannings[name].weights}
        return set_record(name, self.plannings[name], lanes, self._placed[name])


def _check_id_width(name: str, spec: SetSpec, inputs: Inputs) -> None:
    """The tokenizer's ids count, since an embedding may be larger."""
    if (highest := load_tokenizer(inputs.tokenizer).vocab_size - 1) >> 8 * spec.id_bytes:
        fix = "Remove `dtype`" if hasattr(spec, "dtype") else "Use the `flat` or `packed` layout"
        raise ShardmillError(
            f"`sets.{name}` holds uint16 ids, up to 65,535, but the tokenizer's highest is {highest:,}. "
            f"{fix}, or use a smaller tokenizer."
        )

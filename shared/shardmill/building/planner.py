"""One pass from pinned inputs to planned sets and their index. What is done with the units is the caller's choice."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from shardmill.base.digests import digest
from shardmill.base.errors import ShardmillError
from shardmill.base.history import carried_over
from shardmill.base.lock import Lock, PinnedLane, PinnedSet
from shardmill.base.progress import Progress
from shardmill.base.workers import Workers
from shardmill.lanes.fates import FatesRecord, Twins, write_fates
from shardmill.lanes.held_out import HeldOutMatcher, make_matcher
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.job import Job
from shardmill.lanes.lane import Lane
from shardmill.lanes.piece import encoder_for, jobs_of
from shardmill.lanes.removing import without_removed
from shardmill.lanes.selection import Selection
from shardmill.lanes.splits import STAND_INS, Split, choose_splits
from shardmill.lanes.validation import ValidationDocument
from shardmill.layouts import LAYOUTS, layout_of
from shardmill.layouts.base import Placed, Planning
from shardmill.layouts.shards import Placement, Unit
from shardmill.recipe.model import Recipe
from shardmill.recipe.sets import SetSpec
from shardmill.release.index import (
    TOKENIZER_FOLDER,
    HeldOutRecord,
    Index,
    LaneRecord,
    SetRecord,
    SourceRecord,
    TokenizerRecord,
)
from shardmill.sources.listing import describe_source
from shardmill.tokenizing import load_tokenizer
from shardmill.tokenizing.files import release_files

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
        outlines = {name: PinnedSet(**self._outline(name)) for name in self._layouts}
        self._previous = carried_over(inputs.lock, inputs.new_lock(outlines, {})) if inputs.lock.sets else {}

    @functools.cached_property
    def tokenizer(self) -> TokenizerRecord:
        return _tokenizer_record(self.inputs)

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
            self._previous = {name: self._with_splits(name, own) for name, own in splits.items()}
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
        sets = {name: self._pinned(name) for name in self._layouts}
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

    def _pinned(self, name: str) -> PinnedSet:
        previous, selection, placed = self.plannings[name].previous, self.selections[name], self._placed[name]
        batches = max(extent.pin.batch for extent in itertools.chain(*self.inputs.extents.values())) + 1
        own = {lane: split for lane, split in selection.splits.items() if not self.recipe.lanes[lane].link}
        return self._with_splits(name, own).but(
            **self._outline(name),
            shards=placed.shards,
            # A missing lane changes the mixture's shape, and its return changes it back.
            horizons=(previous.horizons if self.inputs.missing else {}) | placed.horizons,
            corpora=selection.corpus_order,
            # The numbers of removed batches are used again.
            old_batches=previous.old_batches if self.inputs.missing else min(previous.old_batches, batches),
        )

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
        changed = self._with_splits(name, splits).validation != previous.validation
        return changed and self.recipe.sets[name].reads_on_demand

    def _with_splits(self, name: str, splits: dict[str, Split]) -> PinnedSet:
        present = self.plannings[name].lanes
        return self.plannings[name].previous.but(
            validation_size=self.recipe.sets[name].validation_size,
            validation={
                lane: tuple(pick.pin for pick in split.picks)
                for lane, split in splits.items()
                if lane in present
            },
            validation_rules={lane: split.rule for lane, split in splits.items() if split.rule},
            suspended={lane: split.original for lane, split in splits.items() if split.original}
            | {lane + STAND_INS: split.stand_ins for lane, split in splits.items() if split.stand_ins},
        )

    def _outline(self, name: str) -> dict[str, Any]:
        """What the lock knows a set by, whatever it is called."""
        spec, lanes = self.recipe.sets[name], {}
        for lane in spec.weights:
            own = self.recipe.lanes[lane]
            options = own.model_dump(
                mode="json", exclude_defaults=True, exclude={"source", "link", "max_tokens", "repeat"}
            )
            lanes[lane] = PinnedLane(
                sources=self.recipe.sources_of(lane), options=digest(options, bool(own.link))[:8]
            )
        return {"layout": spec.layout, "lanes": lanes}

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
        planning, placed, lanes = self.plannings[name], self._placed[name], {}
        for lane_name, weight in planning.weights.items():
            lane = self.lane(name, lane_name)
            jobs = lane.jobs
            lanes[lane_name] = LaneRecord(
                kind=lane.kind,
                sources=tuple(jobs),
                weight=placed.weights.get(lane_name, weight),
                repeat=1 if weight else lane.spec.repeat,
                link=self.recipe.lanes[lane_name].link,
                withheld=lane.spec.withhold,
                dedup=lane.spec.dedup != "none",
                continuous=tuple(sorted({part.file for part in lane.parts if part.continuous})),
                mask_rules=getattr(encoder_for(next(iter(jobs.values()))), "rules", None),
                account=lane.close(),
                funnel=lane.funnel(),
            )
        return SetRecord(
            name=name, spec=self.recipe.sets[name], lanes=lanes, shards=(), details=placed.details
        )


def _check_id_width(name: str, spec: SetSpec, inputs: Inputs) -> None:
    """The tokenizer's ids count, since an embedding may be larger."""
    if (highest := load_tokenizer(inputs.tokenizer).vocab_size - 1) >> 8 * spec.id_bytes:
        fix = "Remove `dtype`" if hasattr(spec, "dtype") else "Use the `flat` or `packed` layout"
        raise ShardmillError(
            f"`sets.{name}` holds uint16 ids, up to 65,535, but the tokenizer's highest is {highest:,}. "
            f"{fix}, or use a smaller tokenizer."
        )


def _tokenizer_record(inputs: Inputs) -> TokenizerRecord:
    files, declared = inputs.tokenizer, inputs.recipe.tokenizer.vocab_size
    tokenizer = load_tokenizer(files)
    if declared and declared < tokenizer.vocab_size:
        raise ShardmillError(
            f"`tokenizer.vocab_size` is {declared}, but the highest id is {tokenizer.vocab_size - 1}."
        )
    return TokenizerRecord(
        name=files.name,
        revision=files.revision,
        sha256=files.sha256,
        vocab_size=declared or tokenizer.vocab_size,
        special=dict(sorted(tokenizer.special.items())),
    )


def index_of(planner: ReleasePlanner, sets: dict[str, SetRecord]) -> Index:
    inputs, recipe = planner.inputs, planner.recipe
    return Index(
        name=recipe.name,
        description=recipe.description,
        sample=recipe.sample,
        scale=recipe.scale,
        seed=recipe.seed,
        license=recipe.publish.license,
        language=recipe.publish.language,
        tags=recipe.publish.tags,
        tokenizer=planner.tokenizer,
        sources={name: _source(inputs, name) for name, extents in inputs.extents.items() if extents},
        held_out={name: _held_out(recipe, matcher) for name, matcher in planner.matchers.items()},
        sets={
            name: each.but(details=each.details | layout_of(each).details(each))
            for name, each in sets.items()
        },
        notes=inputs.notes.all(),
    )


def other_files(planner: ReleasePlanner) -> dict[str, bytes]:
    inputs = planner.inputs
    files = {f"{TOKENIZER_FOLDER}/{name}": data for name, data in release_files(inputs.tokenizer).items()}
    files |= {
        _ngrams_file(name): inputs.store.blob(matcher.blob) for name, matcher in planner.matchers.items()
    }
    for name, extents in inputs.extents.items():
        found = list({extent.file.name: extent.file for extent in extents}.values())
        if (path := inputs.recipe.sources[name].copy_to) and found:
            if len(found) > 1 or inputs.recipe.sources[name].generator or path in files:
                raise ShardmillError(
                    f"`sources.{name}.copy_to` needs a source of one file, and a path of its own."
                )
            with found[0].open() as stream:
                files[path] = without_removed(stream.read(extents[-1].pin.size), name, found[0], inputs)
    return files


def _ngrams_file(name: str) -> str:
    return f"held_out/{name}.sieve"


def _held_out(recipe: Recipe, matcher: HeldOutMatcher) -> HeldOutRecord:
    spec = recipe.held_out[matcher.name]
    return HeldOutRecord(
        origin=describe_source(spec),
        words=spec.words,
        action=spec.action,
        lanes=tuple(lane for lane in recipe.lanes if matcher.name in recipe.held_out_of(lane)),
        texts=matcher.texts,
        file=_ngrams_file(matcher.name),
    )


def _source(inputs: Inputs, name: str) -> SourceRecord:
    spec, pins = inputs.recipe.sources[name], [extent.pin for extent in inputs.extents[name]]
    formats = {spec.format or PurePosixPath(pin.name).suffix.lower().lstrip(".") or pin.name for pin in pins}
    return SourceRecord(
        origin=describe_source(spec),
        config=spec.config,
        split=spec.split,
        revisions=tuple(dict.fromkeys(pin.revision for pin in pins if pin.revision)),
        files=len({pin.name for pin in pins}),
        formats=tuple(sorted(formats)),
        license=spec.license,
        notice=spec.notice,
        copy_to=spec.copy_to,
    )

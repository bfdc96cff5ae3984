"""The shrink gate: a build stops if a lane or a held-out text has lost over a tenth, and nothing explains it.

A lane's records are compared, and the tokens that its own rules keep. Where those are unknown, because it is not
read whole or another version counted them, its files' bytes are. Each is held against its largest amount, so that
small losses add up.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from shardmill.base.digests import engine_sha256
from shardmill.base.display import listed
from shardmill.base.errors import DamagedStore, ShardmillError
from shardmill.base.notes import Notes
from shardmill.base.progress import Progress
from shardmill.base.terminal import size_text
from shardmill.base.workers import Workers
from shardmill.building.kept import Baseline
from shardmill.building.planner import ReleasePlanner
from shardmill.building.renames import LastRelease
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.lane import Lane
from shardmill.recipe.source import SourceSpec
from shardmill.release.recipe import Edit
from shardmill.sources.listing import list_path

LEAST_LEFT = 0.9 - 1e-9
FILES_SHOWN = 5
# An edit to these cannot change how much a source, or a lane, has to give.
_NEUTRAL_SOURCE_KEYS = ("license", "notice", "copy_to", "max_broken", "piece_bytes", "optional")
_NEUTRAL_LANE_KEYS = ("repeat", "group_by", "expected_tokens", "withhold")
Sizes = dict[str, int]  # by file name


class Shrank(ShardmillError):
    """A build that the gate stopped. `Settings.allow_shrink` goes on."""


@dataclass(frozen=True)
class Amounts:
    """One measure of a lane or a held-out text."""

    measure: str
    before: int
    now: int
    left_before: float = 1.0

    @property
    def left(self) -> float:
        return min(1.0, self.left_before * self.now / self.before) if self.before > 0 else self.left_before

    def __str__(self) -> str:
        def text(amount: float) -> str:
            return size_text(amount) if self.measure == "bytes" else f"{round(amount):,} {self.measure}"

        had = f"{text(self.before)} in the last release"
        if self.left_before < 1:
            had += f" and {text(self.before / self.left_before)} before a run of smaller losses"
        return f"lost {1 - self.left:.0%}: it has {text(self.now)}, and had {had}"


@dataclass(frozen=True)
class SourceFiles:
    """A source's files, in the last release and now."""

    before: Sizes
    now: Sizes
    left_out: bool  # whether a file that is still there is no longer read, which is no loss

    @classmethod
    def of(cls, before: Sizes, now: Sizes, spec: SourceSpec, inputs: Inputs) -> "SourceFiles":
        """A file that came back in another format, such as compressed, counts as if it had always been so."""
        gone = {name: size for name, size in before.items() if name not in now}
        if not gone:
            return cls(before, now, False)
        listings = [list_path(path, spec, inputs.store) for path in spec.path]
        there = {file.name: file.size for listing in listings for file in listing.files}
        skipped = {name for listing in listings for name in listing.skipped}
        left_out = {name for name, size in gone.items() if name in skipped or there.get(name, -1) >= size}
        new = {_stem(name): name for name in now if name not in before}
        comparable = {name: size for name, size in before.items() if name not in left_out}
        for name in gone.keys() - left_out:
            if successor := new.get(_stem(name)):
                del comparable[name]
                comparable[successor] = now[successor]
        converted = now and not _suffixes(now) & _suffixes(before)
        return cls(now if converted else comparable, now, bool(left_out))

    def faults(self) -> list[str]:
        """The largest loss first."""
        losses = {name: size - self.now.get(name, 0) for name, size in self.before.items()}
        return [
            f"{name} ({size_text(self.before[name])}, now "
            + (f"{size_text(self.now[name])})" if name in self.now else "gone)")
            for name in sorted(losses, key=losses.__getitem__, reverse=True)
            if losses[name] > 0
        ]


def _stem(name: str) -> str:
    folder, slash, last = name.rpartition("/")
    return folder + slash + last.partition(".")[0]


def _suffixes(names: Iterable[str]) -> set[str]:
    return {PurePosixPath(name).suffix.lower() for name in names}


class ShrinkGate:
    def __init__(self, inputs: Inputs, last: LastRelease, new_removals: int, allowed: bool) -> None:
        self._inputs, self._last, self._edits = inputs, last, last.edits
        self._new_removals, self._allowed = new_removals, allowed
        self._same_engine = last.engine == engine_sha256()
        self._files = {
            source: SourceFiles.of(
                {pin.name: pin.size for pin in last.pins.get(source, ())},
                {extent.pin.name: extent.pin.size for extent in extents},
                inputs.recipe.sources[source],
                inputs,
            )
            for source, extents in inputs.extents.items()
            if extents and self._is_watched(f"sources.{source}", inputs.recipe.sources[source])
        }
        self.lanes: dict[str, Baseline] = {}
        self.held_out: dict[str, Baseline] = {}
        self.accepted: list[str] = []  # the losses that were allowed

    def before_work(self, workers: Workers, progress: Progress) -> None:
        """Counts each lane whose files have lost bytes. Only its changed pieces are tokenized for that."""
        for name in () if self._allowed else self._last.lanes.keys() & self._inputs.recipe.used_lanes:
            if (size := self._bytes(name)).left >= LEAST_LEFT:
                continue
            if not self._has_counts(name):
                raise self._lane_error(name, size)
            # What is read here must not show in the release.
            alone = replace(self._inputs, notes=Notes())
            try:
                lane = ReleasePlanner(alone, workers, progress).lane_alone(name)
                for _ in lane:
                    pass
            except DamagedStore:
                raise
            except ShardmillError as error:
                raise Shrank(
                    f"{self._lane_error(name, size)}\nWhat is left cannot be built: {error}"
                ) from None
            self._judge_lane(lane, alone)

    def judge_held_out(self, planner: ReleasePlanner) -> None:
        for name, spec in self._inputs.recipe.held_out.items():
            last = self._last.held_out.get(name, Baseline())
            if name not in planner.matchers:  # it is optional, and missing
                self.held_out[name] = last
                continue
            sizes = {file.name: file.size for file in self._inputs.held_out[name]}
            texts, left = planner.matchers[name].texts, {}
            if last.counts and self._is_watched(f"held_out.{name}", spec):
                files, had = SourceFiles.of(last.files, sizes, spec, self._inputs), last.counts[name]["texts"]
                found = [_bytes_of([files], last), Amounts("texts", had, texts, last.left.get("texts", 1))]
                # A file that is one text stays one, however much of it is left.
                by_bytes = last.files and (had <= len(last.files) or not self._same_engine)
                amounts = found[0 if by_bytes else 1]
                consequence = "What it lost would be trained on. "
                error = _error(f"Held-out `{name}`", amounts, files.faults(), f"held_out.{name}", consequence)
                left = self._judged([amounts], [error])
            self.held_out[name] = Baseline(counts={name: {"texts": texts}}, left=left, files=sizes)

    def judge_lanes(self, planner: ReleasePlanner) -> None:
        """Of a lane in several sets, the one that read most is taken."""
        lanes = [lane for planning in planner.plannings.values() for lane in planning.lanes.values()]
        most = {lane.name: lane for lane in sorted(lanes, key=lambda lane: lane.account.records)}
        self.lanes = {name: self._judge_lane(lane, self._inputs) for name, lane in most.items()}
        for name in self._last.lanes.keys() & self._inputs.recipe.used_lanes:
            self.lanes.setdefault(name, self._last.lanes[name])  # until its optional sources return

    def _judge_lane(self, lane: Lane, inputs: Inputs) -> Baseline:
        name, last = lane.name, self._last.lanes.get(lane.name)
        baseline = Baseline(
            counts={
                source: {m: counts[m] for m in ("records", "tokens")}
                for source, counts in lane.supply.items()
            },
            whole=_is_read_whole(lane, inputs),
            removed=lane.account.dropped["removed"],
            rules=inputs.rules_digest(name),
        )
        if last is None:
            return baseline
        found = [self._bytes(name)]
        if baseline.whole and self._has_counts(name):
            found = self._counts(name, last, baseline)
        # A validation source is too small for its loss to show in the lane's.
        if (
            (own := lane.spec.validation) in self._watched_files(name)
            and own in last.counts
            and self._same_engine
        ):
            measure, counts = "validation records", (each.counts[own]["records"] for each in (last, baseline))
            found.append(
                Amounts(measure, next(counts) - self._new_removals, next(counts), last.left.get(measure, 1))
            )
        left = self._judged(found, [self._lane_error(name, amounts) for amounts in found])
        if found[0].measure != "bytes":  # where the counts are unknown next time, the bytes go on from here
            left["bytes"] = left["records"]
        missing = [s for s in inputs.recipe.sources_of(name) if s in last.counts and s not in baseline.counts]
        waiting = {source: {"records": last.counts[source]["records"]} for source in missing}
        return baseline.but(left=left, counts=baseline.counts | waiting)

    def _judged(self, found: list[Amounts], errors: list[Shrank]) -> dict[str, float]:
        """Returns what is left of each. A loss that was allowed sets the new baseline."""
        for amounts, error in zip(found, errors, strict=True):
            if amounts.left < LEAST_LEFT:
                if not self._allowed:
                    raise error
                self.accepted.append(f"{str(error).partition('. ')[0]}. That was allowed.")
                return {each.measure: 1.0 for each in found}
        return {each.measure: each.left for each in found}

    def _has_counts(self, lane: str) -> bool:
        return self._same_engine and self._last.lanes[lane].whole

    def _watched_files(self, lane: str) -> dict[str, SourceFiles]:
        if any(edit.is_under("scale") for edit in self._edits):
            return {}
        return {s: self._files[s] for s in self._inputs.recipe.sources_of(lane) if s in self._files}

    def _bytes(self, lane: str) -> Amounts:
        return _bytes_of(self._watched_files(lane).values(), self._last.lanes[lane])

    def _counts(self, lane: str, last: Baseline, baseline: Baseline) -> list[Amounts]:
        def amounts(measure: str, sources: list[str], explained: int = 0) -> Amounts:
            known = [source for source in sources if source in baseline.counts]
            before = sum(last.counts.get(source, {}).get(measure, 0) for source in known)
            now = sum(baseline.counts[source][measure] for source in known)
            return Amounts(
                measure, before - min(explained, max(0, before - now)), now, last.left.get(measure, 1)
            )

        sources = [source for source, files in self._watched_files(lane).items() if not files.left_out]
        # A record that is on the list of removed ones may also have been deleted from its file.
        deleted = self._new_removals + max(0, last.removed - baseline.removed)
        same_rules = last.rules == baseline.rules and not any(
            self._changes_rules(lane, e) for e in self._edits
        )
        return [
            amounts("records", list(filter(self._is_divided_alike, sources)), deleted),
            amounts("tokens", sources if same_rules else []),
        ]

    def _is_divided_alike(self, source: str) -> bool:
        """Whether its text files' records end where they did. If not, only its tokens can be compared."""
        before = {pin.name: pin.detected.get("separator") for pin in self._last.pins.get(source, ())}
        now = {
            extent.pin.name: extent.pin.detected.get("separator") for extent in self._inputs.extents[source]
        }
        return all(before[name] == now[name] for name in before.keys() & now.keys())

    def _changes_rules(self, lane: str, edit: Edit) -> bool:
        held_out = [f"held_out.{name}" for name in self._inputs.recipe.held_out_of(lane)]
        neutral = [f"lanes.{lane}.{key}" for key in _NEUTRAL_LANE_KEYS]
        # A set decides where a long conversation is split, and which near-copies of removed records go.
        sets = [name for name, spec in self._inputs.recipe.sets.items() if lane in spec.weights]
        of_sets = [f"sets.{name}.{key}" for name in sets for key in ("long", "seq_len")]
        if self._inputs.removals and "dedup" in edit.key.split(".")[2:]:
            return True
        concerned = edit.is_under(f"lanes.{lane}", "tokenizer", *held_out, *of_sets)
        return concerned and not edit.is_under(*neutral)

    def _is_watched(self, key: str, spec: SourceSpec) -> bool:
        neutral = [f"{key}.{name}" for name in _NEUTRAL_SOURCE_KEYS]
        edited = any(edit.is_under(key) and not edit.is_under(*neutral) for edit in self._edits)
        return not (spec.may_shrink or edited)

    def _lane_error(self, lane: str, amounts: Amounts) -> Shrank:
        faults = {source: files.faults() for source, files in self._watched_files(lane).items()}
        source = max(faults, key=lambda each: len(faults[each]), default=lane)
        return _error(
            f"Lane `{lane}`", amounts, [f for own in faults.values() for f in own], f"sources.{source}"
        )


def _is_read_whole(lane: Lane, inputs: Inputs) -> bool:
    """A file has no `piece_count` until it is reached, and keeps none if it has no records."""
    read = Counter(part.file for part in [*lane.parts, *lane.validation_parts()])
    pins = [extent.pin for source in lane.supply for extent in inputs.extents[source]]
    unread = [pin for pin in pins if read[pin.id] < (pin.piece_count or pin.size > pin.start)]
    return not unread or not (lane.seeded or any(pin.piece_count for pin in unread))


def _bytes_of(groups: Iterable[SourceFiles], last: Baseline) -> Amounts:
    totals = [(sum(files.before.values()), sum(files.now.values())) for files in groups]
    return Amounts("bytes", sum(a for a, _ in totals), sum(b for _, b in totals), last.left.get("bytes", 1))


def _error(subject: str, amounts: Amounts, faults: list[str], key: str, consequence: str = "") -> Shrank:
    cause = (
        f"At fault: {listed(faults, FILES_SHOWN)}."
        if faults
        else "No file is smaller, so look at what its records hold now: `shardmill why` says why one is dropped."
    )
    return Shrank(
        f"{subject} {amounts}. {cause} {consequence}The release was left as it was. Restore the data, or build with "
        f"--allow-shrink to accept the loss. If it shrinks by design, set `may_shrink: true` on `{key}`."
    )

"""All that `inspect` finds: the release's report, and what only its shards and the local sources can tell."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardmill.base.display import Table
from shardmill.checks.hashes import refuse_escapes
from shardmill.layouts.report import Report, SetFigures
from shardmill.release.index import Counts, SetRecord
from shardmill.tools.inspect import OpenRelease
from shardmill.tools.inspect.funnel import Funnels, Scores, Step
from shardmill.tools.inspect.lengths import Lengths, bytes_per_token, lengths_of
from shardmill.tools.inspect.samples import Sample, samples_of


@dataclass(frozen=True)
class ShardFigures:
    index: int
    split: str
    file: str
    slots: int  # tokens and padding
    documents: int
    tokens: int
    trained_tokens: int


@dataclass(frozen=True)
class SetInspection:
    figures: SetFigures
    shards: list[ShardFigures]
    samples: list[Sample]
    # These four are by lane.
    lengths: dict[str, Lengths]
    bytes_per_token: dict[str, float | None]
    funnels: dict[str, list[Step]]
    scores: dict[str, list[Scores]]

    @property
    def fill(self) -> float:
        """The share of the shards that is not padding."""
        return sum(shard.tokens for shard in self.shards) / (sum(shard.slots for shard in self.shards) or 1)

    def sizes(self) -> Table:
        """Of the documents, in tokens, and of a token, in bytes of text."""
        rows = [
            (lane, each.min, each.median, each.p95, each.max, f"{size:.2f}" if size else "")
            for lane, each in self.lengths.items()
            for size in [self.bytes_per_token[lane]]
        ]
        return Table(["lane", "shortest document", "median", "95%", "longest", "bytes a token"], rows)

    def to_dict(self) -> dict[str, Any]:
        lanes = {
            name: lane.to_dict()
            | {"lengths": self.lengths.get(name), "bytes_per_token": self.bytes_per_token[name]}
            for name, lane in self.figures.lanes.items()
        }
        scores = {
            lane: [{**each.histogram.model_dump(mode="json"), "examples": each.examples} for each in own]
            for lane, own in self.scores.items()
            if own
        }
        return {
            "layout": self.figures.layout,
            "tokens": sum(shard.tokens for shard in self.shards),
            "trained_tokens": sum(shard.trained_tokens for shard in self.shards),
            "fill": self.fill,
            "lanes": lanes,
            "shards": self.shards,
            "funnels": self.funnels,
            "scores": scores,
            "samples": self.samples,
        }


@dataclass(frozen=True)
class Inspection:
    report: Report
    sets: dict[str, SetInspection]

    def to_dict(self) -> dict[str, Any]:
        about = self.report.index.model_dump(mode="json", exclude={"format", "sets"})
        sets = {name: each.to_dict() for name, each in self.sets.items()}
        return {**about, "notices": self.report.notices(), "sets": sets}


def inspect_release(
    folder: Path, set_name: str | None, lane: str | None, shard: int | None, samples: int, examples: int
) -> Inspection:
    """Takes `samples` documents of each lane, and `examples` records for each reason to drop one."""
    release = OpenRelease(folder)
    refuse_escapes(folder)
    report, funnels = Report(release.index), Funnels(release, examples)

    def inspect_set(record: SetRecord) -> SetInspection:
        chosen = {name: each for name, each in record.lanes.items() if lane in (None, name)}
        return SetInspection(
            figures=report.sets[record.name],
            shards=[
                ShardFigures(s.index, s.split, s.files["ids"], s.slots, **dict(sum(s.counts, Counts())))
                for s in record.shards
            ],
            lengths=lengths_of(release.folder, record),
            bytes_per_token={name: bytes_per_token(release, record, name) for name in record.lanes},
            samples=samples_of(release, record, lane, shard, samples, withheld=lane is not None),
            funnels={name: funnels.of(each) for name, each in chosen.items()},
            scores={name: funnels.scores(each) for name, each in chosen.items()},
        )

    return Inspection(report, {each.name: inspect_set(each) for each in release.sets(set_name, lane, shard)})

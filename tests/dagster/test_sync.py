"""After any sequence of runs and edits, the instance says what the disk holds.

SEQUENCES=50 pytest tests/dagster/test_sync.py tries more of them.
"""

import os
import random

import pytest

import shardmill
from shardmill.release.findings import shard_name
from tests.support import texts

RELEASE, SHARDS = "demo_main", "demo_main_shards"


class Sequence:
    """Keeps its own account of which assets an edit has touched since they were built."""

    def __init__(self, location, seed):
        self.ui, self.project, self.random = location, location.project, random.Random(seed)
        self.mix, self.dedup, self.built, self.lanes = 0.7, "none", None, {}

    def edit_data(self):
        self.project.jsonl("web/a.jsonl", texts(self.random.randint(20, 70)))

    def edit_recipe(self):
        self.mix, self.dedup = self.random.choice([0.5, 0.7, 0.9]), self.random.choice(["none", "exact"])
        self.ui.edit(lanes={"notes": {"dedup": self.dedup}})
        self.ui.pack(mix={"web": self.mix, "notes": round(1 - self.mix, 1)})
        self.ui.reload()
        stale = self.ui.not_fresh()
        if self.built != (self.mix, self.dedup):
            assert RELEASE in stale
        assert ("demo_lane_notes" in stale) == (self.lanes["notes"] != self.dedup)

    def damage(self):
        (self.project.out / self.random.choice(self.shards())["files"]["ids"]).unlink(missing_ok=True)

    def run_lane(self):
        assert self.ui.materialize("demo_lane_notes").success
        self.lanes["notes"] = self.dedup
        assert "demo_lane_notes" not in self.ui.not_fresh()

    def run_shard(self):
        shard = self.random.choice(self.shards())
        result = self.ui.materialize(SHARDS, partition=shard_name(shard["index"]))
        if result.success:
            self.lanes["notes"] = self.dedup
            assert (self.project.out / shard["files"]["ids"]).exists()
        else:
            assert f"Materialize `{RELEASE}`" in self.ui.failure(result)

    def run_checks(self):
        result, found = (
            self.ui.execute_checks(self.random.choice([RELEASE, SHARDS])),
            shardmill.verify(self.project.out),
        )
        red = self.ui.red_checks()
        assert result.success == found.passed
        assert {check for name, _, check in red if name == RELEASE} == {
            c for c, ok in found.checks.items() if not ok
        }
        missing = {
            shard_name(s["index"])
            for s in self.shards()
            if not (self.project.out / s["files"]["ids"]).exists()
        }
        assert {key for name, key, _ in red if name == SHARDS and key} == missing

    def run_release(self):
        assert self.ui.materialize(RELEASE).success
        self.compare()

    def run_all(self):
        keys, everything = (
            self.ui.partitions(SHARDS),
            [key.path[0] for key in self.ui.graph.materializable_asset_keys],
        )
        assert self.ui.materialize(*everything, partition=(keys[0], keys[-1])).success
        self.ui.tick()
        self.compare()

    def build_elsewhere(self):
        shardmill.build(self.project.path, workspace=self.project.folder)
        self.ui.tick()
        self.compare()

    def tick(self):
        before = self.ui.not_fresh()
        self.ui.tick()
        assert self.ui.not_fresh() == before

    def shards(self):
        return self.ui.index()["sets"]["main"]["shards"]

    def compare(self):
        self.built, self.lanes["notes"] = (self.mix, self.dedup), self.dedup
        assert shardmill.verify(self.project.out)
        assert (self.ui.not_fresh(), self.ui.red_checks()) == (set(), set())
        tokens = {shard_name(s["index"]): sum(c["tokens"] for c in s["counts"]) for s in self.shards()}
        assert {key: self.ui.shown(SHARDS, key)["tokens"] for key in self.ui.partitions(SHARDS)} == tokens
        assert self.ui.shown(RELEASE)["tokens"] == sum(tokens.values())
        for name, lane in self.ui.index()["sets"]["main"]["lanes"].items():
            assert self.ui.shown(f"demo_lane_{name}")["dagster/row_count"] == lane["account"]["documents"]


EDITS = ["edit_data", "edit_recipe", "damage"]
PARTS = ["run_lane", "run_shard", "run_checks", "tick"]
BUILDS = ["run_release", "run_all", "build_elsewhere"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEQUENCES", 2))))
def test_the_instance_agrees_with_the_disk(packed, seed):
    packed.edit(sources={"web": {"path": "web", "may_shrink": True}, "notes": "notes.jsonl"})
    packed.reload()
    sequence, steps = Sequence(packed, seed), ["build_elsewhere"]
    for _ in range(2):
        steps += [*sequence.random.sample(EDITS + PARTS, 5), sequence.random.choice(BUILDS)]
    print(steps)
    for step in steps:
        getattr(sequence, step)()

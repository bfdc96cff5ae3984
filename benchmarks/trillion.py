"""Planning, the lock and Dagster's reporting at Fruit's real size and at a trillion tokens.

The engine's own code plans one `flat` lane. Only the store is simulated: it claims to hold every piece, and
answers with a made-up table of 1,000 documents, so no token is read or written.
usage: trillion.py [TOKENS...]
"""

import resource
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dagster as dg
import numpy as np

from benchmarks.builds import project
from benchmarks.harness import empty_folder, hardware
from shardmill.api.last_build import BuildRecord, LastBuild
from shardmill.api.status import Status
from shardmill.base.digests import digest, draw
from shardmill.base.display import table
from shardmill.base.documents import TABLE
from shardmill.base.lock import Lock
from shardmill.base.progress import Progress
from shardmill.base.shuffling import scramble
from shardmill.base.store import PieceAccount, Store
from shardmill.base.workers import open_workers
from shardmill.building.context import Workspace
from shardmill.building.describing import make_index
from shardmill.building.planner import ReleasePlanner
from shardmill.dagster.outline import Outline
from shardmill.dagster.reconcile import Reconciler
from shardmill.dagster.view import View
from shardmill.lanes.inputs import Inputs
from shardmill.layouts.shards import Written
from shardmill.recipe.load import load_recipe
from shardmill.release.index import Counts, ShardContents
from shardmill.sources.files import InputFile
from shardmill.sources.formats.base import PieceRange
from shardmill.sources.pieces import cut_key

DOCUMENTS, LENGTH, PIECES_A_FILE = 1000, 1000, 500
SHARD_TOKENS = {7.5e9: 1 << 26, 1e12: 1 << 30}
VERSION = "simulated"
MEMOS: dict[str, Any] = {}


@dataclass(frozen=True)
class SimulatedStore(Store):
    def memo(self, key: str, kind: str = "memos") -> Any:
        return MEMOS.get(key, [draw(VERSION), key])  # any other memo is a piece's digest

    def has(self, kind: str, key: str) -> bool:
        return True

    def head(self, key: str) -> tuple[PieceAccount, np.ndarray]:
        rows = np.zeros(DOCUMENTS, TABLE)
        rows["length"], rows["hash"] = LENGTH, scramble(int(key[:16], 16), np.arange(DOCUMENTS))
        return PieceAccount(DOCUMENTS, DOCUMENTS), rows


class SimulatedFile(InputFile):
    @property
    def place(self) -> str:
        return self.name


def simulate(tokens: float) -> list[object]:
    source = empty_folder("scale_input") / "text.jsonl"
    source.write_text('{"text": "shape"}\n')
    flat = {"layout": "flat", "mix": {"lane": 1}, "val_tokens": 262_144}
    folder = project(
        "scale", source, sets={"flat": flat | {"shard_tokens": SHARD_TOKENS.get(tokens, 1 << 30)}}
    )
    recipe, workspace = load_recipe(folder / "recipes/bench.yaml"), Workspace.at(folder)
    real = Inputs.find(recipe, workspace.store, Lock(), False, ["lane"])
    probe = ReleasePlanner(real, open_workers(1), Progress())
    probe.lane_alone("lane")
    step, count = recipe.sources["lane"].piece_bytes, round(tokens / (DOCUMENTS * LENGTH * PIECES_A_FILE))
    spans = [vars(PieceRange("jsonl", at * step, (at + 1) * step, step)) for at in range(PIECES_A_FILE)]
    files = [SimulatedFile(f"{number:05}.jsonl", step * PIECES_A_FILE, VERSION) for number in range(count)]
    MEMOS.update({cut_key(file, recipe.sources["lane"].reading): spans for file in files})
    inputs = Inputs(
        recipe, SimulatedStore(workspace.home), Lock(), False, real.tokenizer, {"lane": files}, {}, {}
    )

    started, placed = time.perf_counter(), []
    planner = ReleasePlanner(inputs, open_workers(1), Progress())
    planner._jobs = probe._jobs
    record = planner.plan(lambda name, unit, placement: placed.append((unit.key, placement)))["flat"]
    planning, started = time.perf_counter() - started, time.perf_counter()
    data = planner.lock().to_json()
    Lock.parse(data, "lock")
    locking = time.perf_counter() - started

    placement = placed[-1][1]
    contents = [
        ShardContents(slots=1, spans=1, counts=(Counts(),), fingerprint=digest(n)) for n in placement.shards
    ]
    shards = tuple(placement.records(Written(hashes={}, shards=tuple(contents))))
    index = make_index(inputs, {}, {"flat": record.but(shards=shards)})
    reporting = report(Outline.of(recipe, workspace, {}), LastBuild(folder, index, BuildRecord.bare("", 0)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    seconds = [f"{value:.1f}" for value in (planning, locking, *reporting)]
    return [
        record.lanes["lane"].account.tokens,
        count * PIECES_A_FILE,
        len(shards),
        *seconds,
        f"{len(data) / 1e6:.1f}",
        peak,
    ]


def report(outline: Outline, built: LastBuild) -> list[float]:
    """Seconds to tell a new SQLite instance every shard, and to find that it lacks nothing."""
    seconds = []

    @dg.op(out={})
    def catch_up(context: dg.OpExecutionContext):
        started = time.perf_counter()
        Reconciler(context.instance, View(outline, Status(built))).partitions(delete=True)
        view = View(outline, Status())  # with no files to preview
        view.ahead += view.shards(built.record, "flat", built.index.sets["flat"].shards)
        yield from Reconciler(context.instance, view).events()
        seconds.append(time.perf_counter() - started)

    job = dg.GraphDefinition(name="report", node_defs=[catch_up]).to_job()
    with tempfile.TemporaryDirectory() as home:
        Path(home, "dagster.yaml").write_text("telemetry: {enabled: false}\n")
        with dg.DagsterInstance.from_config(home) as instance:
            for _ in range(2):
                job.execute_in_process({"loggers": {"console": {"config": {"log_level": "ERROR"}}}}, instance)
    return seconds


if __name__ == "__main__":
    header = [
        "Tokens",
        "Pieces",
        "Shards",
        "Plan s",
        "Lock s",
        "First report s",
        "Next report s",
        "Lock MB",
        "Peak MB",
    ]
    print(
        table(header, [simulate(float(size)) for size in sys.argv[1:] or SHARD_TOKENS]),
        hardware(),
        sep="\n\n",
    )

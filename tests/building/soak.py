"""Kills builds of all three layouts at seeded random moments: python -m tests.building.soak [ROUNDS] [SEED]"""

import contextlib
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.support import BIN, Project, chats, snapshot, texts

FAULTS = ("kill the build", "kill a worker", "Ctrl-C", "terminate")
SETS = {
    "flat": {"layout": "flat", "val_tokens": 500, "shard_tokens": 50_000, "mix": {"web": 0.5, "talk": 0.5}},
    "packed": {"layout": "packed", "seq_len": 512, "rows_per_shard": 100, "mix": {"web": 0.5, "talk": 0.5}},
    "rows": {"layout": "rows", "seq_len": 128, "rows_per_shard": 400, "val_documents": 50, "lanes": ["web"]},
}


class Scene:
    """A project that has a release and new data, with the releases before and after an undisturbed refresh."""

    def __init__(self, folder, layout):
        self.project, self.start = Project(folder / "live"), folder / "start"
        sources = {name: {"path": name, "piece_bytes": 16_384} for name in ("web", "talk")}
        self.project.recipe(sources, sets={layout: SETS[layout]})
        self._add("first", 500)
        self.project.build()
        self._add("second", 4000)
        self.before = snapshot(self.project.out)
        shutil.copytree(self.project.folder, self.start)
        with self.building() as (process, _):
            started = time.monotonic()
            assert process.wait() == 0
        self.seconds, self.after = time.monotonic() - started, snapshot(self.project.out)
        assert self.before != self.after

    def _add(self, tag, count):
        self.project.jsonl(f"web/{tag}.jsonl", texts(count, tag, words=30))
        self.project.jsonl(f"talk/{tag}.jsonl", chats(count // 2, tag))

    def reset(self):
        shutil.rmtree(self.project.folder)
        shutil.copytree(self.start, self.project.folder)

    @contextlib.contextmanager
    def building(self, **keys):
        """Yields the build once its two workers are up, and afterwards requires that none is left."""
        command = [BIN / "shardmill", "build", "recipe.yaml", "--workers", "2"]
        # A shell starts a background job with Ctrl-C ignored, which the build would inherit.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with tempfile.TemporaryFile("w+") as errors:
            process = psutil.Popen(
                command, cwd=self.project.folder, stdout=subprocess.DEVNULL, stderr=errors, **keys
            )
            workers = []
            while len(workers) < 2 and process.poll() is None:
                time.sleep(0.002)
                workers = process.children()
            try:
                yield process, workers
            finally:
                process.wait(120)
            errors.seek(0)
            self.errors = errors.read()
        deadline = time.monotonic() + 10
        while any(map(is_running, workers)):
            assert time.monotonic() < deadline, "a worker was left behind"
            time.sleep(0.02)

    def require_recovery(self):
        """The release is whole, and the next build, with another worker count, ends in the right bytes."""
        assert snapshot(self.project.out) in (self.before, self.after)
        outcome = self.project.build()
        assert snapshot(self.project.out) == self.after
        assert {path.name for path in self.project.out.parent.iterdir()} == {"demo", ".demo.history"}
        return outcome

    def round(self, fault, moment):
        """Returns the exit status of the disturbed build."""
        self.reset()
        with self.building() as (process, workers), contextlib.suppress(psutil.NoSuchProcess):
            time.sleep(moment * self.seconds)
            if fault == "kill a worker":
                for worker in workers[:1]:
                    worker.kill()
            elif fault == "Ctrl-C":  # a terminal signals the workers too
                for member in [process, *workers]:
                    member.send_signal(signal.SIGINT)
            else:
                process.send_signal(signal.SIGKILL if fault == "kill the build" else signal.SIGTERM)
        assert "Traceback" not in self.errors, self.errors
        assert fault != "kill a worker" or process.returncode == 0, self.errors
        self.require_recovery()
        return process.returncode


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def main(rounds=200, seed=0):
    rng, tally = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as folder:
        scenes = {layout: Scene(Path(folder, layout), layout) for layout in SETS}
        for _ in range(rounds):
            layout, fault = rng.choice(list(SETS)), rng.choice(FAULTS)
            tally[fault, "finished" if scenes[layout].round(fault, rng.random()) == 0 else "stopped"] += 1
    for (fault, end), count in sorted(tally.items()):
        print(f"{fault}: {count} builds {end}")
    print(f"{rounds} rounds. Every release stayed whole, and every next build gave the undisturbed bytes.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""Times whole `shardmill build` processes."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import yaml

from benchmarks.harness import BIN, TINY, Timing, empty_folder, timed, tokenizer_folder

CORES = len(os.sched_getaffinity(0))
# An installed package has its bytecode, so the checkout may write its own.
BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}


def project(name: str, source: Path, **keys: object) -> Path:
    """An empty working folder, so a cold store, with one `flat` lane over the files in `source`."""
    folder = empty_folder(name)
    recipe = {
        "name": "bench",
        "tokenizer": str(tokenizer_folder()),
        "sources": {"lane": str(source)},
        "sets": {"flat": {"layout": "flat", "mix": {"lane": 1}}},
    }
    (folder / "recipes").mkdir()
    (folder / "recipes/bench.yaml").write_text(yaml.safe_dump(recipe | keys))
    return folder


def build(folder: Path, programs: Path = BIN) -> Timing:
    return timed([programs / "shardmill", "build", "recipes/bench.yaml", "--json"], folder, **BYTECODE)


def in_turns(runs: Sequence[Callable[[], Timing]], rounds: int, warm_up: bool = False) -> list[list[Timing]]:
    """Each contender's timings. They take turns, so that a slow minute hits them all."""
    rounds, warm_up = (1, False) if TINY else (rounds, warm_up)
    timings = [[run() for run in runs] for _ in range(rounds + warm_up)][warm_up:]
    return list(map(list, zip(*timings, strict=True)))


def medians(runs: Sequence[Callable[[], Timing]], rounds: int = 5, warm_up: bool = True) -> list[Timing]:
    """A warm-up round is not counted."""
    timings = in_turns(runs, rounds, warm_up)
    return [sorted(own, key=lambda timing: timing.seconds)[(len(own) - 1) // 2] for own in timings]

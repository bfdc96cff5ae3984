"""Runs each benchmark once on a tiny input, to show that it still works. usage: tiny.py [--peers PYTHON] [NAME...]

The times that they print mean nothing. A part that reaches a peer which is not installed ends there, and says so.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import clean_data, crawl, speed
from benchmarks.builds import CORES
from benchmarks.harness import HOME, NO_PEER, tokenizer_folder

ROOT = Path(__file__).parents[1]
# The slowest come first. A part has a command of its own, so that a missing peer ends no other part.
COMMANDS = [
    "khmer",
    "masks",
    "scale 2",
    "packing --rows 600",
    "trillion 5e8",
    "conformance qwen3",
    "streaming --megabytes 8",
    "exports",
    *(
        f"{module.__name__.rpartition('.')[2]} {part}"
        for module in (speed, crawl, clean_data)
        for part in module.PARTS
    ),
    "reader --tokens 1000000",
]


def run(command: str, peers: str) -> bool:
    name, *arguments = command.split()
    with tempfile.TemporaryDirectory() as home:
        Path(home, "templates").symlink_to(HOME / "templates")
        environment = {"SHARDMILL_BENCH": home, "SHARDMILL_BENCH_TINY": peers, "PYTHONDONTWRITEBYTECODE": ""}
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", f"benchmarks.{name}", *arguments],
            cwd=ROOT,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
    outcomes = {0: "ran", NO_PEER: "ran up to a peer that is not installed"}
    outcome = outcomes.get(done.returncode, f"FAILED\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    print(f"{command}: {time.perf_counter() - started:.0f} s, {outcome}", flush=True)
    return done.returncode in outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as `crawl` or `speed chat`. Default: all")
    parser.add_argument("--peers", default=sys.executable, help="an interpreter that has some of the peers")
    options = parser.parse_args()
    commands = [each for each in COMMANDS if each.startswith(tuple(options.names) or "")]
    if not commands:
        parser.error(f"the benchmarks are {', '.join(COMMANDS)}")
    (HOME / "templates").mkdir(parents=True, exist_ok=True)
    tokenizer_folder(), tokenizer_folder(speed.GPT2)  # downloaded once
    with ThreadPoolExecutor(CORES) as pool:
        passed = list(pool.map(run, commands, [os.path.abspath(options.peers)] * len(commands)))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()

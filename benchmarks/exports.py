"""Has other tools read what Shardmill gives them, and fails unless they see the release's own tokens.

megatron-core, datatrove and `datasets` read the exports, and TRL's SFTTrainer trains on the Parquet, through
`benchmarks.read_back`. They are in an environment of their own.
"""

import sys
from pathlib import Path

from benchmarks.harness import BIN, hardware, python_with, timed
from benchmarks.reader import build_release

ROOT = Path(__file__).parents[1]
TRAINERS = [
    "torch==2.13.0",
    "megatron-core>=0.16,<1",
    "datatrove>=0.10,<0.11",
    "datasets>=5.2,<6",
    "trl>=1.16,<2",
]
AS_STORED = ["--no-mix", "--train-on-prompts", "--split-at-eos"]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def main() -> None:
    python, release = python_with("trainers", TRAINERS), build_release("exports", files=200)
    folder = release.parents[1]
    for to in ("megatron", "parquet", "nanotron"):
        timed([BIN / "shardmill", "export", release, to, "--to", to, *AS_STORED], folder)
    environment = {**OFFLINE, "PYTHONPATH": f"{ROOT}:{ROOT / 'shared'}", "HF_HOME": str(folder / "cache")}
    print(f"{hardware()}.\n")
    sys.stdout.write(timed([python, "-m", "benchmarks.read_back", release], folder, **environment).output)


if __name__ == "__main__":
    main()

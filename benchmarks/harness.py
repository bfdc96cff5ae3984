"""What the benchmarks share: a scratch folder, the peers' environment, Debian's files, and a stopwatch."""

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from benchmarks.stand_ins import write_package

HOME = Path(os.environ.get("SHARDMILL_BENCH", Path(__file__).parents[1] / ".bench"))
BIN = Path(sys.executable).parent
# `benchmarks.tiny` sets it to the peers' interpreter. Inputs are then generated, and nothing is installed.
TINY = os.environ.get("SHARDMILL_BENCH_TINY")
NO_PEER = 77  # the exit status of a tiny run that reached a peer which that interpreter lacks
_LACKS_PEER = re.compile(r"No module named '(datatrove|spacy|transformers|megatron|trl|streaming|litdata)\b")
T = TypeVar("T")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These need tokenizers below 0.24, so they cannot share Shardmill's fast environment.
PEERS = [
    "transformers>=5.27,<6",
    "datatrove>=0.10,<0.11",
    "datasets>=5.2,<6",
    "orjson",
    "jinja2",
    "sentencepiece",
]
# A child's peak memory starts at its parent's, so a small process stands between.
STOPWATCH = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print("", time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=sys.stderr)
sys.exit(bool(status))
"""


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float
    peak_mb: float  # of the largest process
    output: str


def sized(full: T, tiny: T) -> T:
    return tiny if TINY else full


def timed(command: Sequence[object], folder: Path, **environment: str) -> Timing:
    """Runs a whole process, and counts its children too."""
    if not TINY:
        os.sync()
    stopwatch = [sys.executable, "-S", "-c", STOPWATCH, *map(str, command)]
    done = subprocess.run(stopwatch, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode and TINY and _LACKS_PEER.search(done.stderr):
        sys.exit(NO_PEER)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    seconds, cpu_seconds, peak_kb = map(float, done.stderr.split()[-3:])
    return Timing(seconds, cpu_seconds, peak_kb / 1024, done.stdout)


def empty_folder(name: str) -> Path:
    shutil.rmtree(HOME / name, ignore_errors=True)
    (HOME / name).mkdir(parents=True)
    return HOME / name


def python_with(name: str, requirements: Sequence[str]) -> Path:
    """The interpreter of a virtual environment of its own, made on first use."""
    if TINY:
        return Path(TINY)
    python, ready = HOME / name / "bin" / "python", HOME / name / "ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", HOME / name], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        ready.touch()
    return python


def peers_python() -> Path:
    return python_with("peers", PEERS)


def debian_files(package: str) -> Path:
    """The unpacked files of a Debian package. It needs apt, with its lists up to date."""
    folder = HOME / "debian" / package
    if TINY and not folder.exists():
        write_package(package, folder)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            subprocess.run(
                ["apt-get", "download", "-qq", package], cwd=scratch, check=True, capture_output=True
            )
            subprocess.run(
                ["dpkg-deb", "-x", next(Path(scratch).glob("*.deb")), f"{scratch}/files"], check=True
            )
            Path(scratch, "files").rename(folder)
    return folder


@functools.cache
def tokenizer_folder(repo: str = SMOLLM) -> Path:
    from huggingface_hub import hf_hub_download

    hf_hub_download(repo, "tokenizer_config.json")
    return Path(hf_hub_download(repo, "tokenizer.json")).parent


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    model = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )
    return f"{os.cpu_count()} cores of {model}, Python {platform.python_version()}"

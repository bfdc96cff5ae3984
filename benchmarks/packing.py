"""Builds Zenyx at the original's size, and recounts its fill and shares from the shards.

    python -m benchmarks.packing [--rows N]

The five generators are the real ones. The ten upstreams are stood in for by conversations cut at random
from Debian's Python and Linux manuals, with log-normal lengths. They are made once, and kept.
"""

import argparse
import itertools
import json
import math
import random
import shutil
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import yaml

from benchmarks.harness import BIN, HOME, debian_files, empty_folder, hardware, timed, tokenizer_folder
from shardmill.shard_formats.spans import SPAN

ZENYX = Path(__file__).parents[1] / "zenyx_assets"
RECIPE = yaml.safe_load((ZENYX / "recipe.yaml").read_text())
SET = RECIPE["sets"]["sft"]
# Our guess at each upstream's median tokens in one exchange, and its most exchanges in a conversation.
SHAPES = {
    "smoltalk": (300, 3),
    "tulu3": (400, 2),
    "mot_science": (1100, 1),
    "mot_math": (1400, 1),
    "math_sft": (1200, 1),
    "opc1_realuser": (550, 1),
    "opc2_edu": (170, 1),
    "zenyx_synth": (150, 3),
    "arith_sagheer": (120, 1),
    "cardano": (250, 1),
}
CHARACTERS_PER_TOKEN, SPARE = 3.6, 1.2


def conversations(name: str, text: str, tokens: float) -> Iterator[dict[str, object]]:
    """Enough to have `tokens` in those that fit a row."""
    rng, (median, most) = random.Random(name), SHAPES[name]
    while tokens > 0:
        sizes = [max(12, rng.lognormvariate(math.log(median), 0.6)) for _ in range(rng.randint(1, most))]
        tokens -= sum(sizes) * (sum(sizes) < SET["seq_len"])
        messages = []
        for size in sizes:
            for role, part in (("user", 0.25), ("assistant", 0.75)):
                length = round(size * part * CHARACTERS_PER_TOKEN)
                start = rng.randrange(len(text) - length)
                messages.append({"role": role, "content": text[start : start + length].strip() or "-"})
        yield {"messages": messages}


def stand_ins(rows: int) -> Path:
    folder = HOME / f"packing-data-{rows}"
    if (folder / "ready").exists():
        return folder
    empty_folder(folder.name)
    files = [f for name in ("python3.11-doc", "linux-doc-6.1") for f in debian_files(name).rglob("*.rst.txt")]
    text = " ".join(word for file in sorted(files) for word in file.read_text().split() if word.isascii())
    for name in SHAPES:
        records = conversations(name, text, SPARE * SET["mix"][name] * rows * SET["seq_len"])
        for number in itertools.count():
            if not (group := list(itertools.islice(records, 20_000))):
                break
            table = pyarrow.Table.from_pylist(group)
            pyarrow.parquet.write_table(table, folder / f"{name}-{number:03}.parquet", row_group_size=1000)
    (folder / "ready").touch()
    return folder


def write_recipe(folder: Path, data: Path, rows: int) -> None:
    recipe = {
        "extends": str(ZENYX / "recipe.yaml"),
        "tokenizer": {"path": str(tokenizer_folder()), "chat_template": str(ZENYX / "chat_template.jinja")},
        "sources": {name: {"path": f"{data}/{name}-*.parquet"} for name in SHAPES},
        "sets": {"sft": {"rows": rows, "max_epochs": 1}},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))


def recount(release: Path) -> dict[str, str]:
    lanes = json.loads((release / "meta.json").read_text())["lanes"]
    shards, shares = sorted(release.glob("shard-*.npz")), np.array([SET["mix"][lane] for lane in lanes])
    tables = [np.fromfile(release / "documents" / f"{shard.stem}.spans", SPAN) for shard in shards]
    tokens = np.array([np.bincount(table["lane"], table["length"], len(lanes)) for table in tables])
    rows = trained = 0
    for shard in shards:
        with np.load(shard, allow_pickle=False) as arrays:
            mask = arrays["mask"]
        rows, trained = rows + len(mask), trained + np.count_nonzero(mask)

    def error(counts: np.ndarray) -> str:
        return f"{100 * np.abs(counts / counts.sum(-1, keepdims=True) - shares).max():.4f} points"

    return {
        "Rows, shards": f"{rows:,}, {len(shards)}",
        "Tokens, trained": f"{tokens.sum():,.0f}, {trained:,}",
        "Size of the shards": f"{sum(shard.stat().st_size for shard in shards) / 1e6:,.0f} MB",
        "Fill": f"{tokens.sum() / (rows * SET['seq_len']):.3%}",
        "Largest share error, set": error(tokens.sum(0)),
        "Largest share error, any shard": error(tokens),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Build Zenyx from stand-in sources.")
    parser.add_argument("--rows", type=int, default=SET["rows"])
    rows = parser.parse_args().rows
    # In a process of its own: a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1) as pool:
        data = pool.submit(stand_ins, rows).result()
    folder, command = empty_folder("packing"), [BIN / "shardmill", "build", "recipe.yaml", "--workers", 2]
    write_recipe(folder, data, rows)
    cold = timed(command, folder)
    (folder / "out").rename(folder / "first")
    for units in list((folder / ".shardmill").rglob("units")):
        shutil.rmtree(units)
    warm = timed(command, folder)
    manifests = {(folder / out / "zenyx" / "MANIFEST.sha256").read_text() for out in ("first", "out")}
    figures = {
        "Build, with checks": f"{cold.seconds:.0f} s ({cold.cpu_seconds:.0f} CPU s)",
        "Mixing, packing and checks alone": f"{warm.seconds:.0f} s ({warm.cpu_seconds:.0f} CPU s)",
        "Both builds gave the same bytes": "yes" if len(manifests) == 1 else "NO",
        "Largest process": f"{max(cold.peak_mb, warm.peak_mb):,.0f} MB",
        **recount(folder / "out" / "zenyx"),
    }
    print(f"{hardware()}, 2 workers, SmolLM2's tokenizer\n\n| Figure | Measured |\n| --- | ---: |")
    print("\n".join(f"| {name} | {value} |" for name, value in figures.items()))


if __name__ == "__main__":
    main()

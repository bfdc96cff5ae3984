"""Checks PAD and MASK in a folder of Khmer shards that has no index. usage: python -m khmer_assets.verify FOLDER

`shardmill verify` checks the rest of such a folder, but only an index would tell it the tokenizer's ids.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

PAD, MASK = 0, 4


def faults(folder: Path) -> Iterator[str]:
    """For each file, the first row that breaks each rule."""
    paths = [*sorted(folder.glob("train_*.npy")), *sorted(folder.glob("val_*.npy"))]
    if not paths:
        yield f"{folder} has no train_*.npy or val_*.npy"
    for path in paths:
        try:
            ids = np.load(path, mmap_mode="r", allow_pickle=False)
            padding = ids == PAD
            rules = {
                f"has MASK (id {MASK})": (ids == MASK).any(axis=1),
                f"has a token after PAD (id {PAD})": (padding[:, :-1] & ~padding[:, 1:]).any(axis=1),
                "has only padding": padding.all(axis=1),
                "has padding, which only training rows may have,": padding[:, -1]
                & path.name.startswith("val"),
            }
        except (OSError, EOFError, ValueError, IndexError):
            yield f"{path.name} is not a table of ids. `shardmill verify` says why"
            continue
        yield from (
            f"{path.name} {rule} in row {rows.argmax():,}" for rule, rows in rules.items() if rows.any()
        )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m khmer_assets.verify FOLDER")
    if found := list(faults(Path(sys.argv[1]))):
        sys.exit("\n".join(found))
    print("No shard has MASK, and PAD only ends training rows.")

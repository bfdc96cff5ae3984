"""The reader's speed in one process, beside a plain numpy loop over the same files.

The plain loop draws random rows or windows and shifts them. It gives no position ids, no epochs and no resume.
"""

import argparse
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import yaml

from benchmarks.harness import BIN, debian_files, empty_folder, hardware, timed, tokenizer_folder
from shardmill.reader import open_set

TARGET = 20e6
SEQ_LEN = 2048
BATCH_TOKENS = 1 << 15


def build_release(name: str, files: int | None = None) -> Path:
    """A set in each layout from the kernel's documentation: as text, and as paragraphs in made-up chats."""
    folder = empty_folder(name)
    paths = sorted(debian_files("linux-doc-6.1").rglob("*.rst.txt"))[:files]
    with (folder / "text.jsonl").open("w") as text, (folder / "chat.jsonl").open("w") as chat:
        for path in paths:
            paragraphs = path.read_text(errors="replace").split("\n\n")
            for first in range(0, len(paragraphs), 12):
                ask, *reply = paragraphs[first : first + 12]
                print(json.dumps({"text": "\n\n".join([ask, *reply])}), file=text)
                if ask.strip() and "".join(reply).strip():
                    turns = [
                        {"role": "user", "content": ask},
                        {"role": "assistant", "content": "\n\n".join(reply)},
                    ]
                    print(json.dumps({"messages": turns}), file=chat)
    mix = {"text": 0.5, "chat": 0.5}
    usual = {
        "flat": {"mix": mix, "seq_len": SEQ_LEN, "val_tokens": 4096, "long": "cut"},
        # With three shards or more, every epoch inflates them again, as in a large set.
        "packed": {
            "mix": mix,
            "seq_len": SEQ_LEN + 1,
            "rows_per_shard": 1024,
            "val_documents": 20,
            "long": "cut",
        },
        "rows": {
            "lanes": ["text"],
            "seq_len": 512,
            "rows_per_shard": 4000,
            "short_rows": 0.01,
            "val_documents": 20,
        },
    }
    recipe = {
        "name": "bench",
        "tokenizer": {"path": str(tokenizer_folder())},
        "sources": {lane: {"path": f"{lane}.jsonl"} for lane in mix},
        "sets": {key: {"layout": key, "folder": key, **spec} for key, spec in usual.items()},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    timed([BIN / "shardmill", "build", "recipe.yaml"], folder)
    return folder / "out" / "bench"


def shifted(ids: np.ndarray, mask: np.ndarray) -> dict[str, np.ndarray]:
    return {
        "input_ids": ids[:, :-1].astype(np.int64),
        "target_ids": ids[:, 1:].astype(np.int64),
        "mask": mask[:, 1:] != 0,
    }


def plain_flat(folder: Path, size: int) -> Iterator[dict[str, np.ndarray]]:
    rng, lanes = (
        np.random.default_rng(0),
        [np.memmap(folder / f"{n}.u32", "<u4", "r") for n in ("text", "chat")],
    )
    masks = [np.ones(len(lanes[0]), np.uint8), np.memmap(folder / "chat.mask.u8", "u1", "r")]
    while True:
        draws = [(lane, rng.integers(len(lanes[lane]) - SEQ_LEN)) for lane in rng.integers(2, size=size)]
        yield shifted(
            *(np.stack([of[lane][at : at + SEQ_LEN + 1] for lane, at in draws]) for of in (lanes, masks))
        )


def plain_packed(folder: Path, size: int) -> Iterator[dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    for path in itertools.cycle(sorted(folder.glob("shard-*.npz"))):
        with np.load(path) as shard:
            ids, mask = shard["ids"], shard["mask"]
        for rows in np.array_split(rng.permutation(len(ids)), -(-len(ids) // size)):
            yield shifted(ids[rows], mask[rows])


def plain_rows(folder: Path, size: int) -> Iterator[dict[str, np.ndarray]]:
    rng, shards = (
        np.random.default_rng(0),
        [np.load(path, "r") for path in sorted(folder.glob("train_*.npy"))],
    )
    while True:
        shard = shards[rng.integers(len(shards))]
        ids = shard[rng.integers(len(shard), size=size)]
        yield shifted(ids, ids)


def speed(batches: Iterator[dict[str, np.ndarray]], tokens: int) -> float:
    """Tokens a CPU second."""
    started, read = time.process_time(), 0
    while read < tokens:
        read += next(batches)["input_ids"].size
    return read / (time.process_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=100_000_000, help="to read from each set")
    tokens, release = parser.parse_args().tokens, build_release("reader")
    print(f"Batches of {BATCH_TOKENS:,} tokens, files in the page cache, {hardware()}.\n")
    print(
        "| Layout | Reader, M tokens/s | Plain numpy, M tokens/s | Ratio | First batch at step 10^9, ms | 20 M/s |"
    )
    print("|---|---:|---:|---:|---:|---|")
    for layout, plain, width in [
        ("flat", plain_flat, SEQ_LEN),
        ("packed", plain_packed, SEQ_LEN),
        ("rows", plain_rows, 512),
    ]:
        size, started = BATCH_TOKENS // width, time.perf_counter()
        next(batches := open_set(release / layout).batches(size, start_step=10**9))
        resumed = time.perf_counter() - started
        ours, theirs = speed(batches, tokens), speed(plain(release / layout, size), tokens)
        figures = f"{ours / 1e6:.0f} | {theirs / 1e6:.0f} | {ours / theirs:.2f} | {resumed * 1000:.0f}"
        print(f"| {layout} | {figures} | {'met' if ours >= TARGET else 'missed'} |")


if __name__ == "__main__":
    main()

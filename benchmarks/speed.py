"""Shardmill against its targets. usage: speed.py [PART...], where `PARTS` has the names."""

import functools
import itertools
import shutil
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.builds import BYTECODE, CORES, build, in_turns, project
from benchmarks.corpus import chat_files, kernel_files, tenfold_folder, text_files, texts, write_lines
from benchmarks.harness import (
    BIN,
    HOME,
    Timing,
    empty_folder,
    hardware,
    peers_python,
    python_with,
    timed,
    tokenizer_folder,
)
from shardmill.base.display import table

ROOT, PEERS = Path(__file__).parents[1], Path(__file__).parent / "peers"
GPT2, GPT2_EOS, SMOLLM_EOS = "openai-community/gpt2", 50256, 2
ROUNDS = 3
SETS = {
    "flat": {"layout": "flat", "mix": {"lane": 1}},
    "packed": {"layout": "packed", "seq_len": 2049, "mix": {"lane": 1}},
    "rows": {"layout": "rows", "seq_len": 512, "lanes": ["lane"]},
}
Row = tuple[str, str, str, str, str]  # the work, Shardmill's seconds, the other's, the ratio, the target


def cold(name: str, source: Path, layout: str = "flat", **keys: object) -> Path:
    """A new project under GPT-2's tokenizer."""
    return project(name, source, tokenizer=str(tokenizer_folder(GPT2)), sets={"flat": SETS[layout] | keys})


def peer(script: str, source: Path) -> Timing:
    command = [peers_python(), PEERS / f"{script}.py", tokenizer_folder(), source, CORES]
    # Each of a peer's processes gets one core, as Shardmill's do.
    return timed(command, empty_folder(script), TOKENIZERS_PARALLELISM="false", HF_HUB_OFFLINE="1")


def bare(name: str, source: Path, tokenizer: Path, eos: int, *encoder: str) -> Timing:
    command = [BIN / "python", PEERS / "bare_loop.py", tokenizer, source, CORES, eos, *encoder]
    return timed(command, empty_folder(name))


def median(timings: Sequence[Timing]) -> float:
    return statistics.median(timing.seconds for timing in timings)


def spread(timings: Sequence[Timing]) -> str:
    seconds = [timing.seconds for timing in timings]
    return f"{median(timings):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"


def slower(work: str, ours: Sequence[Timing], other: Sequence[Timing], target: float) -> Row:
    return work, spread(ours), spread(other), f"{median(ours) / median(other):.2f}x its time", f"{target}x"


def faster(work: str, ours: Sequence[Timing], other: Sequence[Timing], target: float) -> Row:
    return work, spread(ours), spread(other), f"{median(other) / median(ours):.1f}x faster", f"{target}x"


def require_equal(name: str, ours: np.ndarray, theirs: np.ndarray) -> None:
    if not np.array_equal(ours, theirs):
        sys.exit(f"{name} gave other values than Shardmill.")


def joined(folder: str, pattern: str = "*.u32", dtype: str = "<u4") -> np.ndarray:
    return np.concatenate([np.fromfile(path, dtype) for path in sorted((HOME / folder).glob(pattern))])


def small() -> Iterator[Row]:
    source = empty_folder("small-data")
    write_lines(source / "a.jsonl", ({"text": text} for text in itertools.islice(texts(), 20)))
    load = "import sys, numpy, tokenizers; tokenizers.Tokenizer.from_file(sys.argv[1]).compile()"
    command = [BIN / "python", "-c", load, tokenizer_folder() / "tokenizer.json"]
    runs = [lambda: build(project("small", source)), lambda: timed(command, source)]
    ours, least = in_turns(runs, 3 * ROUNDS, warm_up=True)
    bare("bare", source, tokenizer_folder(), SMOLLM_EOS)
    require_equal("The bare loop", joined("small/out/bench"), joined("bare"))
    yield slower(
        "20 documents, against importing numpy and tokenizers and loading the tokenizer", ours, least, 2
    )


def large() -> Iterator[Row]:
    source, tokenizer = kernel_files()[0].parent, tokenizer_folder(GPT2)
    size = sum(path.stat().st_size for path in kernel_files())
    *ours, plain, giga = in_turns(
        [
            *(lambda layout=layout: build(cold(layout, source, layout)) for layout in SETS),
            lambda: bare("bare", source, tokenizer, GPT2_EOS),
            lambda: bare("giga", source, tokenizer, GPT2_EOS, "gigatoken"),
        ],
        ROUNDS,
    )
    ids = joined("flat/out/bench")
    for name in ("bare", "giga"):
        require_equal(f"The {name} loop", ids, joined(name))
    rows = np.concatenate([np.load(path).ravel() for path in sorted((HOME / "rows/out/bench").glob("*.npy"))])
    require_equal("`rows`", ids[: len(ids) // 512 * 512], rows)
    # `packed` shuffles, and pads with EOS, so its other ids are counted.
    counts = (np.bincount(np.load(path)["ids"].ravel()) for path in (HOME / "packed/out/bench").glob("*.npz"))
    require_equal("`packed`", np.bincount(ids)[:GPT2_EOS], sum(each[:GPT2_EOS] for each in counts))
    best, name = min((plain, "tokenizers 1.0"), (giga, "gigatoken"), key=lambda each: median(each[0]))
    for layout, timings in zip(SETS, ours, strict=True):
        work = f"{size / 1e6:.0f} MB, {layout}, against the faster bare loop ({name})"
        yield slower(work, timings, best, 1.3 if layout == "flat" else 1.6)
    for name in (*SETS, "bare", "giga"):
        empty_folder(name)


def datatrove() -> Iterator[Row]:
    source, size = text_files()[0].parent, sum(path.stat().st_size for path in text_files())
    build(project("text", source))
    ours, theirs = in_turns(
        [lambda: build(project("text", source)), lambda: peer("with_datatrove", source)], ROUNDS
    )
    bare("bare", source, tokenizer_folder(), SMOLLM_EOS)
    require_equal("The bare loop", joined("text/out/bench"), joined("bare"))
    # Each of datatrove's tasks takes every CORES-th file.
    files = sorted((HOME / "bare").glob("*.u32"))
    wanted = np.concatenate(
        [np.fromfile(path, "<u4") for task in range(CORES) for path in files[task::CORES]]
    )
    require_equal("datatrove", wanted, joined("with_datatrove/tokens", "*.ds", "<u2"))
    yield faster(f"{size / 1e6:.0f} MB, against datatrove", ours, theirs, 18)


def beside() -> Iterator[Row]:
    source, python = (
        text_files()[0].parent,
        python_with("beside", ["transformers>=5.27,<6", "--editable", str(ROOT)]),
    )
    runs = [lambda: build(cold("with", source), python.parent), lambda: build(cold("alone", source))]
    together, alone = in_turns(runs, ROUNDS + 2, warm_up=True)
    require_equal("The install beside transformers", joined("alone/out/bench"), joined("with/out/bench"))
    yield slower("The same, installed beside transformers, against installed alone", together, alone, 1.3)


def chat() -> Iterator[Row]:
    source, size = chat_files()[0].parent, sum(path.stat().st_size for path in chat_files())
    ours, theirs = in_turns(
        [lambda: build(project("chat", source)), lambda: peer("with_datasets", source)], ROUNDS
    )
    for pattern, dtype in [("*.u32", "<u4"), ("*.u8", "u1")]:
        require_equal(
            "transformers", joined("chat/out/bench", pattern, dtype), joined("with_datasets", pattern, dtype)
        )
    yield faster(
        f"{size / 1e6:.0f} MB of chat, against datasets.map with transformers' mask", ours, theirs, 14
    )


def refresh() -> Iterator[Row]:
    copies, more, numbers = sorted(tenfold_folder().glob("?.jsonl")), list(texts())[::10], itertools.count()

    def built(name: str, files: list[Path], layout: str) -> Path:
        for file in files:
            (HOME / f"{name}-data" / file.name).symlink_to(file)
        build(
            folder := cold(
                name, HOME / f"{name}-data", layout, **{"flat": {"files": "per_shard"}}.get(layout, {})
            )
        )
        return folder

    def grow(folder: Path) -> Timing:
        name = f"more{next(numbers)}"
        write_lines(Path(f"{folder}-data/{name}.jsonl"), ({"text": f"{name} {text}"} for text in more))
        return build(folder)

    for layout in SETS:
        for name in ("large-data", "small-data"):
            empty_folder(name)
        folders = built("large", copies, layout), built("small", copies[:1], layout)
        timings = in_turns([functools.partial(grow, folder) for folder in folders], ROUNDS + 2)
        name = "flat, per_shard" if layout == "flat" else layout
        yield slower(f"Adding 10 MB to 1 GB, against adding it to 100 MB: {name}", *timings, 1.5)
    shutil.rmtree(HOME / "large")


def main_share() -> Iterator[Row]:
    for layout in SETS:
        command = [BIN / "python", ROOT / "benchmarks/main_share.py", "recipes/bench.yaml"]
        timing = timed(
            command, cold("share", kernel_files()[0].parent, layout), PYTHONSAFEPATH="1", **BYTECODE
        )
        yield (
            f"The main process's share of CPU time after start-up: {layout}",
            "",
            "",
            f"{float(timing.output):.1%}",
            "3%",
        )
    shutil.rmtree(HOME / "share")


def fidelity() -> Iterator[Row]:
    """Its cost is below the noise of whole builds, so the time spent in its functions is added up."""
    for kind, files in (("text", text_files()), ("chat", chat_files())):
        command = [BIN / "python", ROOT / "benchmarks/fidelity_share.py", "recipes/bench.yaml"]
        timing = timed(command, project(kind, files[0].parent), PYTHONSAFEPATH="1", **BYTECODE)
        yield f"source_fidelity's share of CPU time: {kind}", "", "", f"{float(timing.output):.1%}", "5%"


PARTS = {
    part.__name__.partition("_")[0]: part
    for part in (small, large, datatrove, beside, chat, refresh, main_share, fidelity)
}

if __name__ == "__main__":
    rows = []
    for row in itertools.chain.from_iterable(PARTS[name]() for name in sys.argv[1:] or PARTS):
        print(*row, sep="  ", file=sys.stderr)
        rows.append(row)
    print(table(["Work", "Seconds", "The other's", "Result", "Target"], rows))
    print(f"\nMedians, with their range, on {hardware()}. All ids are equal.")

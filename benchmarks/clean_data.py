"""What cleaning costs, as whole cold builds. usage: clean_data.py [datatrove] [near] [exact]"""

import functools
import itertools
import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.builds import CORES, build, medians, project
from benchmarks.corpus import kernel_files, text_files, texts, write_files, write_lines
from benchmarks.harness import (
    HOME,
    Timing,
    empty_folder,
    hardware,
    python_with,
    sized,
    timed,
    tokenizer_folder,
)
from shardmill.base.display import table

GPT2 = "openai-community/gpt2"
# Its MinHash hands xxhash strings, which xxhash 4 refuses.
DATATROVE = [
    "datatrove>=0.10,<0.11",
    "spacy>=3.8,<4",
    "xxhash<4",
    "tokenizers<0.24",
    "nltk",
    "orjson",
    "regex",
]
FINEWEB = {"filters": "fineweb", "drop_unspaced": True}  # the corpus has Chinese and Khmer
PAGES, PAGE_CHARACTERS = 6000, 4000
ITEMS, WORDS, QUOTED = sized(10_000, 40), 50, sized(100, 4)


def cold_build(source: Path, **keys: object) -> Timing:
    return build(project("clean", source, tokenizer=str(tokenizer_folder(GPT2)), **keys))


def lane_of(timing: Timing) -> dict:
    return json.loads(timing.output)["sets"]["flat"]["lane"]


def dropped(timing: Timing) -> int:
    return sum(lane_of(timing)["dropped"].values())


def prose() -> Iterator[str]:
    """Pages of the corpus's English paragraphs, each on one line as in text from the web."""
    page = ""
    for paragraph in dict.fromkeys(each for text in texts() if text.isascii() for each in text.split("\n\n")):
        if paragraph[:1].isupper() and paragraph.endswith(".") and not set(paragraph) & set("{["):
            page += " ".join(paragraph.replace("`", "").split()) + "\n"
            if len(page) >= PAGE_CHARACTERS:
                yield page
                page = ""


def pages_folder() -> Path:
    """A stand-in for a crawl: prose, near-copies of a tenth of it, and the corpus's raw documents."""
    folder = HOME / "corpus" / "pages"
    if not folder.exists():
        pages = list(prose())
        pages += [f"This page is a mirror of another one.\n{page}" for page in pages[::10]]
        pages += itertools.islice(texts(), PAGES - len(pages))
        random.Random(0).shuffle(pages)
        write_files(folder, [{"text": page} for page in pages], CORES)
    return folder


def against_datatrove() -> str:
    return "\n\n".join(map(whole_job, (pages_folder(), text_files()[0].parent)))


def whole_job(source: Path) -> str:
    """FineWeb's filters, near-duplicates and tokens."""
    script = Path(__file__).parent / "peers/filter_with_datatrove.py"
    (ours,) = medians([lambda: cold_build(source, lanes={"lane": FINEWEB | {"dedup": "near"}})])
    folder = empty_folder("clean")
    command = [python_with("datatrove", DATATROVE), script, tokenizer_folder(GPT2), source, CORES]
    theirs = timed(command, folder, TOKENIZERS_PARALLELISM="false", HF_HUB_OFFLINE="1")
    their_documents = sum(path.stat().st_size // 8 for path in folder.glob("tokens/*.ds.index"))
    rows = [
        ("Shardmill", f"{ours.seconds:.2f}", f"{ours.cpu_seconds:.2f}", lane_of(ours)["documents"]),
        ("datatrove", f"{theirs.seconds:.2f}", f"{theirs.cpu_seconds:.2f}", their_documents),
        (
            "Ratio",
            f"{theirs.seconds / ours.seconds:.0f}x",
            f"{theirs.cpu_seconds / ours.cpu_seconds:.0f}x",
            "",
        ),
    ]
    return table([f"{megabytes(source)} MB, whole job", "Seconds", "CPU seconds", "Documents kept"], rows)


def near_duplicates() -> str:
    return added_by({"`dedup: near`": {"lanes": {"lane": {"dedup": "near"}}}}, kernel_files()[0].parent, 3)


def other_rules() -> str:
    file = empty_folder("items") / "items.jsonl"
    write_lines(file, held_out_items())
    recipes = {
        "`dedup: exact`": {"lanes": {"lane": {"dedup": "exact"}}},
        f"{ITEMS:,} held-out items of {WORDS} words": {"held_out": {"items": str(file)}},
        "`fineweb`": {"lanes": {"lane": FINEWEB}},
    }
    return added_by(recipes, text_files()[0].parent, 5)


def held_out_items() -> list[dict]:
    """Stretches of the corpus's English. A few are quoted as they stand; the rest are reversed, to keep its words."""
    rng = random.Random(0)
    long = [words for text in texts() if text.isascii() and len(words := text.split()) > 2 * WORDS]
    stretches = [words[WORDS : 2 * WORDS] for words in rng.sample(long, ITEMS)]
    return [
        {"question": " ".join(words if at < QUOTED else words[::-1])} for at, words in enumerate(stretches)
    ]


def added_by(recipes: dict[str, dict], source: Path, rounds: int) -> str:
    recipes, rows = {"Plain": {}, **recipes}, []
    timings = medians([functools.partial(cold_build, source, **keys) for keys in recipes.values()], rounds)
    for name, timing in zip(recipes, timings, strict=True):
        added = timing.seconds / timings[0].seconds - 1, timing.cpu_seconds / timings[0].cpu_seconds - 1
        rows.append((name, f"{timing.seconds:.2f}", *(f"{share:+.0%}" for share in added), dropped(timing)))
    return table([f"{megabytes(source)} MB", "Seconds", "Added time", "Added CPU", "Dropped"], rows)


def megabytes(folder: Path) -> int:
    return round(sum(path.stat().st_size for path in folder.iterdir()) / 1e6)


PARTS = {"datatrove": against_datatrove, "near": near_duplicates, "exact": other_rules}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        print(PARTS[part](), end="\n\n", flush=True)
    empty_folder("clean")
    print(hardware())

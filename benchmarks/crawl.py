"""From WARC files to tokens, as whole cold builds. usage: crawl.py [--megabytes N] [bare] [datatrove]"""

import argparse
import bisect
import functools
import gzip
import itertools
import json
import random
import statistics
import sys
from pathlib import Path

from benchmarks.builds import CORES, build, medians, project
from benchmarks.clean_data import DATATROVE, GPT2, lane_of
from benchmarks.harness import (
    BIN,
    HOME,
    Timing,
    debian_files,
    empty_folder,
    hardware,
    python_with,
    timed,
    tokenizer_folder,
)
from shardmill.base.display import table

# About 210 MB of HTML in Debian 12. The handbook comes in 26 languages, many of them partly English.
PACKAGES = (
    "debian-handbook python3.11-doc postgresql-doc-15 python-django-doc apache2-doc sqlite3-doc git-doc"
)
BLOCKED = "git-doc.example.org"
PEER = [
    *DATATROVE,
    *"warcio faust-cchardet python-magic trafilatura>=2.4,<2.5 lxml_html_clean".split(),  # noqa: SIM905
    *"tldextract pyahocorasick fasteners py3langid".split(),  # noqa: SIM905
]
PEERS = Path(__file__).parent / "peers"
GPT2_EOS = 50256


@functools.cache
def crawl_of(megabytes: float) -> tuple[Path, str]:
    """A seeded sample of the pages, in a file for each core, since the peers share work by file. Also its title."""
    pages = [
        (f"https://{package}.example.org/{path.relative_to(debian_files(package))}", path)
        for package in PACKAGES.split()
        for path in sorted(debian_files(package).rglob("*.html"))
        if path.is_file() and not path.is_symlink()
    ]
    random.Random(0).shuffle(pages)
    sizes = [0, *itertools.accumulate(path.stat().st_size for _, path in pages)]
    taken = pages[: bisect.bisect_left(sizes, megabytes * 1e6)]
    folder = HOME / "corpus" / f"crawl-{len(taken)}-{CORES}"
    if not folder.exists():
        scratch = empty_folder("corpus/crawl-partial")
        taken.sort(key=lambda page: page[1].stat().st_size)
        for part in range(CORES):  # of equal sizes
            own = random.Random(part).sample(taken[part::CORES], len(taken[part::CORES]))
            (scratch / f"part-{part}.warc.gz").write_bytes(b"".join(response(*page) for page in own))
        scratch.rename(folder)
    return folder, f"{sizes[len(taken)] / 1e6:.0f} MB of HTML, {len(taken):,} pages"


def response(url: str, path: Path) -> bytes:
    """As Common Crawl stores one."""
    block = b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n\r\n" + path.read_bytes()
    head = (
        f"WARC/1.0\r\nWARC-Type: response\r\nWARC-Date: 2024-01-01T00:00:00Z\r\nWARC-Record-ID: <{url}>\r\n"
        f"WARC-Target-URI: {url}\r\nWARC-Identified-Payload-Type: text/html\r\n"
        f"Content-Type: application/http; msgtype=response\r\nContent-Length: {len(block)}\r\n\r\n"
    )
    return gzip.compress(head.encode() + block + b"\r\n\r\n", 6, mtime=0)


def cold_build(source: Path, extractor: str, cleaned: bool) -> Timing:
    filters = [{"url": {"block": "blocked.txt"}}, {"language": "en"}, "fineweb"]
    folder = project(
        "crawl",
        source,
        tokenizer=str(tokenizer_folder(GPT2)),
        sources={"lane": {"path": str(source), "extractor": extractor}},
        lanes={"lane": {"filters": filters, "dedup": "near", "redact": ["email", "ip"]} if cleaned else {}},
    )
    (folder / "recipes/blocked.txt").write_text(BLOCKED)
    return build(folder)


def against_bare_loop(megabytes: float) -> str:
    """No filter, and the same tokens."""
    source, title = crawl_of(megabytes)
    loop = [
        sys.executable,
        PEERS / "bare_crawl_loop.py",
        tokenizer_folder(GPT2),
        source,
        CORES,
        GPT2_EOS,
        "gigatoken",
    ]
    runs = [lambda: cold_build(source, "resiliparse", False), lambda: timed(loop, empty_folder("crawl"))]
    ours, bare = medians(runs, 3, warm_up=False)
    rows = [
        ("Shardmill", f"{ours.seconds:.2f}", f"{ours.cpu_seconds:.2f}", lane_of(ours)["tokens"]),
        ("Bare loop", f"{bare.seconds:.2f}", f"{bare.cpu_seconds:.2f}", int(bare.output)),
        ("Ratio", f"{ours.seconds / bare.seconds:.2f}x", f"{ours.cpu_seconds / bare.cpu_seconds:.2f}x", ""),
    ]
    return table([f"{title}, no filter", "Seconds", "CPU seconds", "Tokens"], rows)


def against_datatrove(megabytes: float) -> str:
    """Domains, extraction, language, FineWeb's filters, near-duplicates, addresses and tokens."""
    source, title = crawl_of(megabytes)
    folder, ours = HOME / "crawl", {}
    # The first round may compile the filters.
    for extractor, rounds in [("resiliparse", 3), ("trafilatura", 1)]:
        (timing,) = medians([functools.partial(cold_build, source, extractor, True)], rounds, warm_up=False)
        timed([BIN / "shardmill", "export", "recipes/bench.yaml", "kept", "--to", "jsonl"], folder)
        ours[f"Shardmill, {extractor}"] = timing, pages_in(folder / "kept")
    command = [
        python_with("datatrove-crawl", PEER),
        PEERS / "crawl_with_datatrove.py",
        tokenizer_folder(GPT2),
    ]
    offline = {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_OFFLINE": "1"}
    theirs = timed([*command, source, CORES, BLOCKED], empty_folder("crawl"), **offline)
    their_pages, rows = pages_in(folder / "kept"), []
    for name, (timing, pages) in {"datatrove, trafilatura": (theirs, their_pages), **ours}.items():
        both = pages.keys() & their_pages.keys()
        words = [jaccard(set(pages[url].split()), set(their_pages[url].split())) for url in both]
        times = (
            f"{timing.seconds:.1f}",
            f"{timing.cpu_seconds:.1f}",
            f"{theirs.seconds / timing.seconds:.1f}x",
        )
        rows.append((name, *times, len(pages), len(both), f"{statistics.median(words or [0]):.0%}"))
    heads = [
        "Seconds",
        "CPU seconds",
        "Faster",
        "Pages kept",
        "Kept by both",
        "Their words in common (median)",
    ]
    return table([f"{title}, whole job", *heads], rows)


def pages_in(folder: Path) -> dict[str, str]:
    records = (
        json.loads(line) for path in folder.rglob("*.jsonl") for line in path.read_bytes().splitlines()
    )
    return {record.get("metadata", record)["url"]: record["text"] for record in records}


def jaccard(first: set[str], second: set[str]) -> float:
    return len(first & second) / len(first | second)


PARTS = {"bare": against_bare_loop, "datatrove": against_datatrove}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--megabytes", type=float, default=250, help="at most this much HTML")
    options = parser.parse_args()
    for part in options.parts:
        print(PARTS[part](options.megabytes), end="\n\n", flush=True)
    empty_folder("crawl")
    print(hardware())

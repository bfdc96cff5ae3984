"""Streams the same tokens with Shardmill's reader, Mosaic's and litdata's, from a server that delays each request.

The peers read only from object stores, so the server on 127.0.0.1 answers as S3 does. It also measures the mixing.
"""

import argparse
import contextlib
import json
import re
import shutil
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import yaml

from benchmarks.harness import BIN, HOME, empty_folder, hardware, python_with, sized, timed, tokenizer_folder
from shardmill.reader.order import Grid
from shardmill.reader.pools import CompressedRows, Pool

DELAY = 0.05  # seconds
WINDOW, GLOBAL_BATCH, DOCUMENT = 2048, 512, 1000
PEERS = {"mosaic": "mosaicml-streaming>=0.13,<0.14", "litdata": "litdata>=0.2.78,<0.3"}
HEADER = "| Reader | First batch, s | M tokens/s | Downloaded, MB |\n|---|---:|---:|---:|"
SCRIPT = Path(__file__).parent / "peers" / "read_stream.py"
WORDS = "a an as at be by do go he if in is it me my no of on or so to up us we".split()  # noqa: SIM905


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url, self.sent = folder, f"http://127.0.0.1:{self.server_port}", list[int]()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def environment(self) -> dict[str, str]:
        """Under which S3 clients talk to this server, and to nothing else."""
        return {
            **dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "S3_ENDPOINT_URL"], self.url),
            **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy"),
            **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], str(self.folder / "none")),
            "AWS_EC2_METADATA_DISABLED": "true",
            **dict.fromkeys(["LITDATA_DISABLE_VERSION_CHECK", "HF_HUB_DISABLE_TELEMETRY"], "1"),
            **dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1"),
            "AWS_DEFAULT_REGION": "us-east-1",
        }


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: Server

    def do_GET(self) -> None:
        time.sleep(DELAY)
        path = self.server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        if not path.is_file() or ".." in path.parts:
            self.send_error(404)
            return
        size, asked = path.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop = (int(asked[1]), min(size, int(asked[2] or size) + 1)) if asked else (0, size)
        self.send_response(206 if asked else 200)
        headers = {"Content-Length": stop - start, "ETag": '"0"', "Last-Modified": self.date_time_string(0)}
        for name, value in (
            headers | ({"Content-Range": f"bytes {start}-{stop - 1}/{size}"} if asked else {})
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET" and stop > start:
            with path.open("rb") as file, contextlib.suppress(OSError):
                self.server.sent.append(self.connection.sendfile(file, start, stop - start))

    do_HEAD = do_GET

    def log_message(self, *arguments: object) -> None:
        pass


def build(folder: Path, tokens: int) -> Path:
    """Random words of one token each, as a `flat` and a `packed` set. It is published in `bucket/shardmill`."""
    rng, words = np.random.default_rng(0), np.array([f" {word}".encode() for word in WORDS if len(word) == 2])
    with (folder / "text.jsonl").open("wb") as file:
        for length in rng.integers(1, 2 * DOCUMENT - 2, tokens // DOCUMENT).tolist():
            file.write(b'{"text": "%s"}\n' % words[rng.integers(len(words), size=length)].tobytes())
    recipe = {
        "name": "bench",
        "tokenizer": {"path": str(tokenizer_folder())},
        "sources": {"text": "text.jsonl"},
        "sets": {
            "flat": {"layout": "flat", "folder": "flat", "seq_len": WINDOW},
            "packed": {"layout": "packed", "folder": "packed", "seq_len": WINDOW + 1},
        },
        "publish": {"url": (folder / "bucket/shardmill").as_uri()},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    for command in ("build", "publish"):
        timed([BIN / "shardmill", command, "recipe.yaml"], folder)
    (folder / "text.jsonl").unlink()
    return folder / "out/bench"


def read(
    server: Server, python: Path | str, reader: str, source: object, **options: object
) -> dict[str, float]:
    """With an empty cache. Adds the bytes that were downloaded."""
    cache = tempfile.mkdtemp(prefix="cache-", dir=server.folder)  # Mosaic's shared memory goes by its name
    server.sent.clear()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    done = timed(
        [python, SCRIPT, reader, source, f"--cache={cache}", *flags], server.folder, **server.environment
    )
    shutil.rmtree(cache)
    return json.loads(done.output.splitlines()[-1]) | {"bytes": sum(server.sent)}


def row(name: str, found: dict[str, float]) -> None:
    speed = found["tokens"] / found["seconds"] / 1e6
    print(f"| {name} | {found['first']:.2f} | {speed:.0f} | {found['bytes'] / 1e6:,.0f} |", flush=True)


def mixing() -> None:
    """How far apart an epoch puts two windows that lie side by side. It needs no data."""
    print(f"| Tokens | Layout | Median distance, % of an epoch | In one step of {GLOBAL_BATCH}, % |")
    print("|---:|---|---:|---:|")
    for tokens in sized([4 * 10**6, 5 * 10**7, 5 * 10**8, 10**10], [4 * 10**6]):
        count = tokens // (WINDOW + 1)
        lane, packed = Pool(), object.__new__(CompressedRows)
        lane.width = packed.width = WINDOW + 1
        packed.rows = np.diff(np.append(np.arange(0, count, 8192), count))
        places = {
            name: pool.shuffle(Grid(count, WINDOW + 1, WINDOW + 1), 0, 0).places(0, np.arange(count))
            for name, pool in [("`flat`, `rows`", lane), ("`packed`", packed)]
        }
        for name, own in (places | {"A full shuffle": np.random.default_rng(0).permutation(count)}).items():
            distance, together = (
                np.median(abs(np.diff(own))) / count,
                np.mean(np.diff(own // GLOBAL_BATCH) == 0),
            )
            print(f"| {tokens:,} | {name} | {distance * 100:.1f} | {together * 100:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--megabytes", type=int, default=2000, help="of uint32 tokens; 0 measures only the mixing"
    )
    parser.add_argument(
        "--environments", type=Path, help="a folder that has the peers' already, as mosaic/ and litdata/"
    )
    options = parser.parse_args()
    mixing()
    if not options.megabytes:
        return
    release = build(folder := empty_folder("streaming"), options.megabytes * 10**6 // 4)
    server, ours = Server(folder), sys.executable
    print(
        f"\n{options.megabytes:,} MB of tokens, {DELAY * 1000:.0f} ms a request, batches of 32, {hardware()}.\n"
    )
    print(HEADER)
    url = f"{server.url}/bucket/shardmill"
    row("Shardmill `flat`, HTTP", read(server, ours, "shardmill", url, set="flat"))
    row("Shardmill `flat`, S3", read(server, ours, "shardmill", "s3://bucket/shardmill", set="flat"))
    row("Shardmill `packed`, HTTP", read(server, ours, "shardmill", url, set="packed"))
    row("Shardmill `flat`, from a folder", read(server, ours, "shardmill", release, set="flat"))
    print(f"\nFour machines, a global batch of {GLOBAL_BATCH}:\n")
    for name in ("flat", "packed"):
        size = sum(path.stat().st_size for path in (release / name).rglob("*.*"))
        # A small set's share is all open at once, so a quarter would be refused.
        limit = size // 4 if options.megabytes >= 1000 else 2 * size
        keys = {"set": name, "world_size": 4, "batch_size": GLOBAL_BATCH // 4, "cache_limit": limit}
        total = sum(read(server, ours, "shardmill", url, rank=rank, **keys)["bytes"] for rank in range(4))
        print(
            f"- `{name}`: {total / size:.2f} times its {size / 1e6:,.0f} MB, with caches of {limit / 1e6:,.0f} MB"
        )
    print(f"\n{HEADER}")
    for name, package in PEERS.items():
        python = (
            options.environments / name / "bin/python"
            if options.environments
            else python_with(name, [package])
        )
        write = [python, SCRIPT, name, release / "flat/text.u32", "--write", folder / "bucket" / name]
        timed(write, folder, **server.environment)
        # With two workers, Mosaic 0.13 failed here on a shard that it found too short, and once hung.
        for workers in (0,) if name == "mosaic" else (0, 2):
            row(
                f"{name}, {workers} workers",
                read(server, python, name, f"s3://bucket/{name}", workers=workers),
            )
    shutil.rmtree(HOME / "streaming")


if __name__ == "__main__":
    main()

"""One epoch of shuffled batches from a URL with one reader, or a peer's copy of the tokens in its own format.

It runs in that reader's environment, and prints the seconds to the first batch and to the last, and the tokens.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from types import ModuleType

import numpy as np

WINDOW, SHARD_BYTES = 2048, 1 << 26


def write_mosaic(tokens: np.ndarray, folder: Path) -> None:
    from streaming import MDSWriter

    columns = {"tokens": f"ndarray:uint32:{WINDOW}"}
    with MDSWriter(out=str(folder), columns=columns, size_limit=SHARD_BYTES) as writer:
        for row in tokens:
            writer.write({"tokens": np.array(row)})


def write_litdata(tokens: np.ndarray, folder: Path) -> None:
    from litdata.streaming import Cache, TokensLoader

    folder.mkdir()
    cache = Cache(str(folder), chunk_bytes=SHARD_BYTES, item_loader=TokensLoader())
    for number, row in enumerate(tokens):
        cache[number] = row.astype(np.int32)
    cache.done()
    cache.merge()


def mosaic(options: argparse.Namespace):
    from streaming import StreamingDataset
    from torch.utils.data import DataLoader

    yield
    keys = {"remote": options.source, "local": options.cache, "batch_size": options.batch_size}
    dataset = StreamingDataset(shuffle=True, **keys)
    for batch in DataLoader(dataset, options.batch_size, num_workers=options.workers):
        yield batch["tokens"].numel()


def litdata(options: argparse.Namespace):
    from litdata.streaming import StreamingDataLoader, StreamingDataset, TokensLoader, downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = (
        True  # its client insists on TLS, which the server lacks
    )
    yield
    keys = {"cache_dir": options.cache, "item_loader": TokensLoader(WINDOW)}
    dataset = StreamingDataset(options.source, shuffle=True, **keys)
    for batch in StreamingDataLoader(dataset, batch_size=options.batch_size, num_workers=options.workers):
        yield batch.numel()


def shardmill(options: argparse.Namespace):
    from shardmill import open_set

    if options.source.startswith("s3:"):
        import s3fs  # noqa: F401
    yield
    data = open_set(options.source, options.set, cache=options.cache, cache_limit=options.cache_limit)
    for batch in data.batches(options.batch_size, 0, options.rank, options.world_size, epochs=1):
        yield batch["input_ids"].size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=["shardmill", "mosaic", "litdata"])
    parser.add_argument("source", help="a URL or a folder; with --write, a file of uint32 ids")
    parser.add_argument("--write", type=Path)
    parser.add_argument("--cache")
    parser.add_argument("--set")
    for name, default in [
        ("batch-size", 32),
        ("workers", 0),
        ("rank", 0),
        ("world-size", 1),
        ("cache-limit", None),
    ]:
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    # Mosaic's sample data sets are not used, and the torchvision that they need does not load beside a CPU-only torch.
    sys.modules |= {
        name: ModuleType(name) for name in ("streaming.vision", "streaming.text", "streaming.multimodal")
    }
    if options.write:
        tokens = np.memmap(options.source, "<u4", "r")
        write = {"mosaic": write_mosaic, "litdata": write_litdata}[options.reader]
        write(tokens[: len(tokens) // WINDOW * WINDOW].reshape(-1, WINDOW), options.write)
        return
    sizes = {"shardmill": shardmill, "mosaic": mosaic, "litdata": litdata}[options.reader](options)
    next(sizes)  # imports are not timed
    started = time.perf_counter()
    count, first = next(sizes), time.perf_counter() - started
    count += sum(sizes)
    print(json.dumps({"first": first, "seconds": time.perf_counter() - started, "tokens": count}))


if __name__ == "__main__":
    main()

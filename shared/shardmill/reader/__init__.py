"""Reads a set for training. It imports only numpy and the standard library."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardmill.base.errors import ShardmillError
from shardmill.base.numbers import whole_number
from shardmill.reader.batches import Batches
from shardmill.reader.layouts import StoredSet
from shardmill.reader.opening import read_local, read_set
from shardmill.reader.state import first_phase

__all__ = ["Batches", "OpenSet", "open_set"]


class OpenSet:
    """One set of one release. A later build does not change what it reads. It can be pickled."""

    def __init__(self, contents: StoredSet) -> None:
        self._contents = contents

    @property
    def layout(self) -> str:
        """`flat`, `packed` or `rows`."""
        return self._contents.layout

    @property
    def vocab_size(self) -> int | None:
        """Every id is below this. None for a folder with no index."""
        return self._contents.vocab_size

    @property
    def revision(self) -> str | None:
        """What pins this release at its URL: a commit on the Hub, elsewhere its digest. None for a folder."""
        return self._contents.files.revision

    def batches(
        self,
        batch_size: int,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        start_step: int = 0,
        *,
        epochs: int | None = None,
        seq_len: int | None = None,
        shift: bool = True,
        weights: Mapping[str, float] | None = None,
        after: Mapping[str, Any] | None = None,
        cu_seqlens: bool = False,
    ) -> Batches:
        """One rank's training batches. Every rank passes the same arguments, apart from `rank`.

        Args:
            batch_size: One rank's rows in a step.
            seed: Decides the order.
            rank: This process, from 0.
            world_size: How many ranks there are.
            start_step: The first step. Any step costs the same to reach.
            epochs: The batches end after so many, and `len()` gives those that are left. Default: they never end.
            seq_len: The window of a `flat` set. Default: the recipe's. A smaller one cuts longer conversations.
            shift: If False, inputs and targets are both the whole window, as for a masked-diffusion model.
            weights: Replace the weights of a `flat` set's lanes. A lane that is not named is not read.
            after: The last state of an earlier stage of training, from which each lane goes on.
            cu_seqlens: Add `cu_seqlens` and `max_seqlen`, the lengths that variable-length attention takes.
        """
        pools = self._contents.training(seq_len, bool(shift), weights)
        phase = first_phase(batch_size, world_size, seed, pools)
        return Batches(self._contents, pools, phase, rank, shift, cu_seqlens, epochs, start_step, after)

    def validation(
        self,
        batch_size: int,
        rank: int = 0,
        world_size: int = 1,
        *,
        seq_len: int | None = None,
        shift: bool = True,
        lane: str | None = None,
        cu_seqlens: bool = False,
        even: bool = False,
    ) -> Batches:
        """One rank's part of the validation split, once and in order. Other arguments are as for `batches`.

        Args:
            lane: Score only this lane.
            even: Give a row of padding to a rank that would have a batch fewer than the others, as FSDP needs.
                Without it, reduce across ranks after the loop.
        """
        pools = [self._contents.validation(seq_len, bool(shift), lane)]
        phase = first_phase(batch_size, world_size, 0, pools)
        return Batches(self._contents, pools, phase, rank, shift, cu_seqlens, 1, even=even)


def open_set(
    folder: str | os.PathLike[str],
    name: str | None = None,
    *,
    eos_id: int | None = None,
    cache: str | os.PathLike[str] | None = None,
    cache_limit: int | None = None,
    revision: str | None = None,
) -> OpenSet:
    """Opens a set for training. A later build or publish does not change what it reads.

    Args:
        folder: A set's folder, or a release's folder or URL: `s3://` and other fsspec URLs, `hf://datasets/owner/name`,
            or `https://` on a server that sends ranges.
        name: The set, if the release has several and not exactly one in its root.
        eos_id: The id that ends a document, for a folder that has no index and so stores no boundaries.
        cache: The local folder for downloads, which a machine's ranks share. Default: `~/.cache/shardmill`.
        cache_limit: The most bytes in the cache. Default: 20 GiB.
        revision: A digest from `shardmill log`, or on the Hub a branch, tag or commit. Default: the newest release.
    """
    if not looks_like_url(folder):
        if revision is not None:
            raise ShardmillError("`revision` goes with a URL. A folder holds one release.")
        return OpenSet(read_local(folder, name, eos_id))
    # Imported here, since HTTP and TLS would add to the start of every command.
    from shardmill.reader.cache import DEFAULT_LIMIT, Cache, default_folder
    from shardmill.reader.remote import RemoteFiles

    if not isinstance(folder, str) or "://" not in folder:
        raise ShardmillError(
            "Give a URL as a string, such as 's3://bucket/name'. A `Path` drops one of its slashes."
        )
    if isinstance(cache_limit, float) and cache_limit.is_integer():  # as in 50e9
        cache_limit = int(cache_limit)
    limit = DEFAULT_LIMIT if cache_limit is None else whole_number("cache_limit", cache_limit, 1, 1 << 60)
    if cache is not None and looks_like_url(cache):
        raise ShardmillError("`cache` must be a local folder, and cannot be a URL.")
    place = default_folder() if cache is None else Path(cache).expanduser().absolute()
    files = RemoteFiles(folder, revision, Cache(place, limit))
    contents = read_set(files, files.index(), Path(), name)
    assert contents
    return OpenSet(contents)


def looks_like_url(path: str | os.PathLike[str]) -> bool:
    """Also after `Path` has left it one slash."""
    return bool(re.match(r"([a-z][\w+.-]*::)*[a-z][\w+.-]+:/", os.fspath(path), re.ASCII | re.IGNORECASE))


def refuse_url(folder: str | os.PathLike[str]) -> None:
    """The message omits the URL, which may hold credentials."""
    if looks_like_url(folder):
        raise ShardmillError(
            "A release is read from a local folder, and this is a URL. Run `shardmill fetch URL FOLDER` first, "
            "and give that folder."
        )

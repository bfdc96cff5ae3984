"""Loads licence texts from a release of the SPDX License List. Each file is downloaded once."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from shardmill.base.digests import digest
from shardmill.base.disk import write_whole
from shardmill.base.errors import ShardmillError

UPSTREAM = "https://raw.githubusercontent.com/spdx/license-list-data/{tag}"
URL_VARIABLE = "SHARDMILL_SPDX_URL"
INDEX = "json/licenses.json"
IDENTIFIER = re.compile(r"[A-Za-z0-9][A-Za-z0-9.+-]{0,127}")
TIMEOUT_SECONDS = 30
ATTEMPTS = 4
FIRST_PAUSE_SECONDS = 1
LARGEST_FILE = 16 << 20
CONNECTIONS = 8


def licenses(
    folder: Path,
    cache: Path,
    tag: str = "v3.27.0",
    url: str | None = None,
    only: Sequence[str] | None = None,
    leave_out: Sequence[str] = (),
    first: Sequence[str] = (),
) -> Iterator[dict[str, str]]:
    """Yields `{"id", "text"}` in order of id, with those of `first` ahead, and so out of a validation tail.

    `url` is the address or the folder that holds `json/`. Default: SHARDMILL_SPDX_URL, else GitHub at `tag`.
    """
    if not url and (url := os.environ.get(URL_VARIABLE)):
        folder = Path()
    url = (url or UPSTREAM.format(tag=tag)).rstrip("/")
    remote = url.startswith(("http://", "https://"))
    tree = _Tree(cache / digest(url, tag), url) if remote else _Tree(folder / Path(url).expanduser(), None)
    listed = tree.read(INDEX)
    for name in [*(only or ()), *leave_out]:
        if name not in listed:
            raise ShardmillError(f"the SPDX list has no licence {name!r}. Check `only` and `leave_out`.")
    names = sorted(
        set(listed if only is None else only) - set(leave_out), key=lambda name: (name not in first, name)
    )
    files = [f"json/details/{name}.json" for name in names]
    tree.prefetch(files)
    for name, file in zip(names, files, strict=True):
        yield {"id": name, "text": tree.read(file)}


@dataclass(frozen=True)
class _Tree:
    """The list's files in `folder`. With a `url`, the folder is a cache, and what it lacks is downloaded."""

    folder: Path
    url: str | None

    def read(self, file: str) -> Any:
        try:
            return _content(file, (self.folder / file).read_bytes())
        except (OSError, ValueError) as error:
            if not self.url:
                cause = error.strerror if isinstance(error, OSError) else error
                raise ShardmillError(f"{file} of the SPDX list cannot be read: {cause}.") from None
        return self._download(file)

    def prefetch(self, files: list[str]) -> None:
        if missing := [file for file in files if self.url and not (self.folder / file).is_file()]:
            from concurrent.futures import ThreadPoolExecutor

            # The threads end with the block, before the build forks. A failure cancels the downloads in line.
            with ThreadPoolExecutor(CONNECTIONS) as pool:
                list(pool.map(self._download, missing))

    def _download(self, file: str) -> Any:
        from http.client import HTTPException, InvalidURL
        from urllib.error import HTTPError
        from urllib.request import urlopen

        import tenacity

        failures = (OSError, HTTPException, ValueError)

        def passing(error: BaseException) -> bool:
            if isinstance(error, HTTPError):
                return error.code >= 500 or error.code in (408, 429)
            return isinstance(error, failures) and not isinstance(error, InvalidURL)

        @tenacity.retry(
            retry=tenacity.retry_if_exception(passing),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=tenacity.wait_exponential(FIRST_PAUSE_SECONDS, exp_base=4),
            reraise=True,
        )
        def get() -> tuple[bytes, Any]:
            with urlopen(f"{self.url}/{file}", timeout=TIMEOUT_SECONDS) as response:
                return (data := response.read(LARGEST_FILE)), _content(file, data)

        try:
            data, content = get()
        except failures as error:
            cause = f"HTTP {error.code}" if isinstance(error, HTTPError) else getattr(error, "reason", error)
            if isinstance(error, InvalidURL):  # its message would quote a password
                cause = "the address is not of the form https://host/path"
            raise ShardmillError(
                f"{file} of the SPDX list cannot be downloaded: {cause}. Build again to go on from there, "
                f"or set {URL_VARIABLE} to a mirror or a checkout of spdx/license-list-data."
            ) from None
        write_whole(self.folder / file, [data])
        return content


def _content(file: str, data: bytes) -> Any:
    """The index's ids, or a licence's text. Nothing that fails here is cached."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        parsed = orjson.loads(data)
        if file == INDEX:
            names = [entry["licenseId"] for entry in parsed["licenses"]]
            if names and all(map(IDENTIFIER.fullmatch, names)):
                return names
        elif isinstance(text := parsed["licenseText"], str) and text.strip():
            return text
    raise ValueError(f"it is not JSON with {'a list of licence ids' if file == INDEX else 'a `licenseText`'}")

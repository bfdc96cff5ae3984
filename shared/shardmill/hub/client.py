"""One repo on the Hub: its commits, tree and bytes, with time-outs, retries and messages that say what to do."""

import contextlib
import hashlib
import io
import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal, NamedTuple, TypeVar
from urllib.parse import quote, urlsplit

import httpx2
import tenacity
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import (
    build_hf_headers,
    disable_progress_bars,
    get_session,
    hf_raise_for_status,
    parse_ratelimit_headers,
)

from shardmill.base.disk import scratch_name
from shardmill.base.errors import ShardmillError

if TYPE_CHECKING:
    from huggingface_hub import GitCommitInfo, HfApi

T = TypeVar("T")

ATTEMPTS = 7  # with pauses that double from 1 s
LONGEST_PAUSE = 330  # the Hub's rate limits are counted over five minutes
TIMEOUT = httpx2.Timeout(120, connect=15)
# 409 and 412 mean that another commit came first. An attempt starts by reading the head again.
PASSING = (408, 409, 412, 429, 500, 502, 503, 504)
RANGE_BYTES = 1 << 30  # the most that one request asks for, since the Hub fails on a very large GET
LOG_IN = "run `hf auth login` or set HF_TOKEN"
_OVER_QUOTA = re.compile(r"storage|quota", re.IGNORECASE)


class Missing(ShardmillError):
    """The repo does not exist, or the token cannot see it."""


class MissingRevision(ShardmillError):
    """The repo has no such branch, tag or commit."""


class Interrupted(Exception):
    """A transfer went wrong in a way that another attempt may mend."""


def _pause(state: tenacity.RetryCallState) -> float:
    asked = _asked_pause(_cause(state.outcome.exception() if state.outcome else None))
    return max(2 ** (state.attempt_number - 1), min(asked, LONGEST_PAUSE))


def is_unreachable(attempt: Callable[[], object]) -> bool:
    """One try, for a caller that has a copy to fall back on. A refusal is an answer."""
    try:
        attempt()
    except (httpx2.HTTPError, OfflineModeIsEnabled) as error:
        return not isinstance(error, HfHubHTTPError) or _passing(error)
    return False


def _cause(error: BaseException | None) -> BaseException | None:
    """The client wraps some network errors in others. Its Xet uploads raise the built-in ones."""
    known = (httpx2.HTTPError, OfflineModeIsEnabled, ConnectionError, TimeoutError, Interrupted)
    while error is not None and not isinstance(error, known) and not _status(error):
        error = error.__cause__
    return error


def _status(error: BaseException | None) -> int | None:
    if isinstance(error, httpx2.HTTPStatusError | HfHubHTTPError):
        return error.response.status_code
    if type(error).__name__ == "XetAuthenticationError":
        return 401
    # Xet gives a status only in its message.
    said = isinstance(error, ConnectionError) and re.search(r"\b([45]\d\d) [A-Z][a-z]", str(error))
    return int(said[1]) if said else None


def _passing(error: BaseException | None) -> bool:
    if status := _status(error):
        return status in PASSING
    return error is not None and not isinstance(
        error, OfflineModeIsEnabled | httpx2.UnsupportedProtocol | httpx2.LocalProtocolError
    )


def _asked_pause(error: BaseException | None) -> float:
    if not isinstance(error, HfHubHTTPError):
        return 0
    headers = error.response.headers
    if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        return limit.reset_in_seconds
    return int(asked) if (asked := headers.get("Retry-After", "")).isdecimal() else 0


def _reason(error: HfHubHTTPError) -> str:
    """The Hub's own words. Its LFS server has them under a key that the client does not read."""
    reason = error.server_message or ""
    with contextlib.suppress(ValueError, AttributeError, httpx2.StreamError):
        reason = reason or str(error.response.json().get("message", ""))
    return " ".join(reason.split())[:300]


def _explained(error: BaseException, repo: str, page: str) -> ShardmillError:
    if isinstance(error, OfflineModeIsEnabled):
        return ShardmillError(f"`{repo}` is on the Hub, and HF_HUB_OFFLINE is set. Unset it.")
    if isinstance(error, Interrupted):
        return ShardmillError(f"`{repo}`: {error}. Try again later; finished work is kept.")
    if not (status := _status(error)):
        return ShardmillError(
            f"`{repo}` cannot be reached at {urlsplit(constants.ENDPOINT).hostname} ({type(error).__name__}). "
            "Check the network and HF_ENDPOINT, and try again; finished work is kept."
        )
    code, said = None, str(status)
    if isinstance(error, HfHubHTTPError):
        code = error.response.headers.get("X-Error-Code")
        said += f", {reason}" if (reason := _reason(error)) else ""
    if code == "GatedRepo":
        return ShardmillError(f"`{repo}` is gated. Accept its terms at {page}, then {LOG_IN}.")
    if code == "RevisionNotFound":
        return MissingRevision(f"`{repo}` has no such branch, tag or commit. Check the revision.")
    if code == "RepoNotFound" or (status == 404 and code is None):
        return Missing(
            f"`{repo}` is not on the Hub, or is private. Check the name; if it is private, {LOG_IN}."
        )
    if status == 403 and _OVER_QUOTA.search(said):
        return ShardmillError(
            f"The Hub has no room for `{repo}` ({said}). Free some of the account's storage, raise its quota, or "
            "publish to a URL."
        )
    if status in (401, 403):
        return ShardmillError(
            f"The Hub refused access to `{repo}` ({said}). With a token that may read it, or write to it for "
            f"publishing, {LOG_IN}."
        )
    later = " Try again later; finished work is kept." if status in PASSING else ""
    return ShardmillError(f"The Hub refused a request for `{repo}` ({said}).{later}")


class Entry(NamedTuple):
    """A file at some commit."""

    path: str
    size: int
    hash: str  # SHA-256 for an LFS file, else git's blob id
    lfs: bool

    def hasher(self) -> "hashlib._Hash":
        if self.lfs:
            return hashlib.sha256()
        return hashlib.new("sha1" if len(self.hash) == 40 else "sha256", b"blob %d\0" % self.size)

    def is_in(self, file: BinaryIO) -> bool:
        total = self.hasher()
        file.seek(0)
        while chunk := file.read(1 << 20):
            total.update(chunk)
        return total.hexdigest() == self.hash


@dataclass(frozen=True)
class Repo:
    """Holds no token and no connection, so it can go to a worker. Plain methods make one attempt."""

    name: str
    kind: Literal["dataset", "model"] = "dataset"

    @property
    def api(self) -> "HfApi":
        from huggingface_hub import HfApi

        return HfApi(library_name="shardmill")

    @property
    def page(self) -> str:
        """For messages, so without any password in HF_ENDPOINT."""
        url = urlsplit(self._root)
        return url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()

    @property
    def _root(self) -> str:
        return f"{constants.ENDPOINT}/{'datasets/' if self.kind == 'dataset' else ''}{self.name}"

    def with_retries(self, attempt: Callable[[], T], attempts: int | None = None) -> T:
        """Calls `attempt` until it works, or fails in a way that waiting cannot mend."""
        disable_progress_bars()
        # The client's warnings quote signed URLs.
        logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: _passing(_cause(error))),
            stop=tenacity.stop_after_attempt(attempts or ATTEMPTS),
            wait=_pause,
            sleep=time.sleep,
            # The client makes a new session after a failure.
            before=lambda _: setattr(get_session(), "timeout", TIMEOUT),
            reraise=True,
        )
        try:
            return retrying(attempt)
        except Exception as error:
            if cause := _cause(error):
                raise _explained(cause, self.name, self.page) from None
            raise

    def refuse_over_quota(self) -> None:
        """Xet reports a refused upload without the Hub's reason, so this asks what Xet asked."""
        url = f"{constants.ENDPOINT}/api/{self.kind}s/{self.name}/xet-write-token/main"
        try:
            hf_raise_for_status(get_session().get(url, headers=build_hf_headers(library_name="shardmill")))
        except HfHubHTTPError as error:
            if _OVER_QUOTA.search(_reason(error)):
                raise

    def commits(self) -> "list[GitCommitInfo]":
        """Those of `main`, newest first."""
        return self.api.list_repo_commits(self.name, repo_type=self.kind)

    def commit(self, revision: str | None = None) -> str:
        """A gated repo shows its tree to anyone, so this also asks whether its files may be read."""
        info = self.api.repo_info(self.name, repo_type=self.kind, revision=revision, timeout=30)
        if getattr(info, "gated", False):
            self.api.auth_check(self.name, repo_type=self.kind)
        return str(info.sha)

    def tree(self, commit: str) -> dict[str, Entry]:
        from huggingface_hub import RepoFile

        listed = self.api.list_repo_tree(self.name, repo_type=self.kind, revision=commit, recursive=True)
        return {
            file.path: Entry(
                file.path, file.size, file.lfs.sha256 if file.lfs else file.blob_id, bool(file.lfs)
            )
            for file in listed
            if isinstance(file, RepoFile)
        }

    def read_range(self, commit: str, entry: Entry, start: int, stop: int) -> bytes:
        """Retries. No hash covers a range, so only its place and length are confirmed."""
        buffer = io.BytesIO()
        self._transfer(commit, entry, start, stop, buffer)
        return buffer.getvalue()

    def read(self, commit: str, entry: Entry) -> bytes:
        """Retries and verifies."""
        buffer = io.BytesIO()
        self._whole(commit, entry, buffer)
        return buffer.getvalue()

    def download(self, commit: str, entry: Entry, target: Path) -> None:
        """Retries and verifies. `target` appears only when it is right."""
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = scratch_name(target)
        try:
            with scratch.open("w+b") as file:
                self._whole(commit, entry, file)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)

    def wrong_bytes(self, entry: Entry) -> ShardmillError:
        return ShardmillError(
            f"{entry.path} of `{self.name}` arrived with the wrong bytes: its hash is not the one that the Hub "
            "lists. Try again, and check any proxy or mirror on the way."
        )

    def _whole(self, commit: str, entry: Entry, file: BinaryIO) -> None:
        for _ in range(2):
            file.seek(0)
            self._transfer(commit, entry, 0, entry.size, file)
            if entry.is_in(file):
                return
        raise self.wrong_bytes(entry)

    def _transfer(self, commit: str, entry: Entry, start: int, stop: int, file: BinaryIO) -> None:
        """Writes the range at the start of `file`. After a break it goes on from the last byte received.

        The client's own download has no ranges, refuses a file over 50 GB, and prints signed URLs.
        """

        def attempt() -> None:
            first = start + file.tell()
            try:
                self._stream(commit, entry, first, min(stop, first + RANGE_BYTES), file)
            except (httpx2.TransportError, Interrupted):
                # A request that made headway is not counted as a failure, so a long file can break often.
                if start + file.tell() - first < 16 << 20:
                    raise

        while start + file.tell() < stop:
            self.with_retries(attempt)

    def _stream(self, commit: str, entry: Entry, start: int, stop: int, file: BinaryIO) -> None:
        url, whole = f"{self._root}/resolve/{commit}/{quote(entry.path)}", (start, stop) == (0, entry.size)
        headers = build_hf_headers(library_name="shardmill") | {"Accept-Encoding": "identity"}
        if not whole:
            headers["Range"] = f"bytes={start}-{stop - 1}"
        with get_session().stream("GET", url, headers=headers) as response:
            if response.is_error:
                response.read()
                hf_raise_for_status(response)
            if not whole and not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                raise Interrupted(
                    f"the server did not answer with the range of {entry.path} that was asked for"
                )
            for chunk in response.iter_bytes():
                start += file.write(chunk[: stop - start])
        if start < stop:
            raise Interrupted(f"{entry.path} ended early")

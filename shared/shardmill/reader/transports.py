"""Gets bytes from a URL, over HTTP with the standard library or through fsspec, and tries again after a fault."""

import base64
import functools
import http.client
import os
import re
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

from shardmill.base.errors import ShardmillError, fsspec_errors
from shardmill.shard_formats.release import LARGEST_JSON

T = TypeVar("T")

TIMEOUT = 30.0  # seconds without a byte
ATTEMPTS = 8
FIRST_PAUSE = 0.5  # seconds. It doubles, so the attempts span a minute
LONGEST_PAUSE = 330  # the Hub counts its rate limits over five minutes
PIECE = 1 << 20
CLIENTS = {
    "s3": "s3fs",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "az": "adlfs",
    "abfs": "adlfs",
    "sftp": "fsspec[sftp]",
}
FSSPEC_PIECE = 1 << 24
MOST_SKIPPED = 1 << 26  # bytes before a range, from a server that sends only whole files


class Absent(Exception):
    """There is no such file."""


class Refused(Exception):
    """Another attempt would get the same answer. The message continues a sentence about the file."""


class Transient(Exception):
    """Another attempt may work. The message is a few words that hold no URL."""

    def __init__(self, cause: str, pause: float = 0) -> None:
        super().__init__(cause)
        self.pause = pause


def shown_url(url: str) -> str:
    """Without a password or a query, which may be a credential."""
    return re.sub(r"//[^/]*@", "//", url.partition("?")[0]).rstrip("/")


def with_retries(
    name: str, attempt: Callable[[], T], attempts: int = ATTEMPTS, progress: Callable[[], int] = int
) -> T:
    """`name` is the file in messages. Attempts are counted since `progress` last grew."""
    failures, reached = 0, progress()
    while True:
        try:
            return attempt()
        except Refused as error:
            raise ShardmillError(f"{name} {error}") from None
        except Transient as error:
            failures, reached = 1 if progress() > reached else failures + 1, max(reached, progress())
            if failures >= attempts:
                raise ShardmillError(
                    f"{name} could not be downloaded in {attempts} attempts ({error}). Check the URL and the "
                    "connection, and try again."
                ) from None
            time.sleep(max(FIRST_PAUSE * 2 ** (failures - 1), min(error.pause, LONGEST_PAUSE)))


class Transport:
    """Each method makes one attempt. It holds no connection, so it can go to a worker."""

    def __init__(self, url: str) -> None:
        self.url = url

    def pieces(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        raise NotImplementedError

    def get(self, name: str) -> bytes:
        raise NotImplementedError

    def size(self, name: str) -> int:
        raise NotImplementedError


class Denied(Refused):
    """The credentials are missing, or may not read it."""


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: Any, *answer: Any) -> Any:
        """Credentials follow a redirect only to the same server."""
        new = super().redirect_request(request, *answer)
        secret = request.get_header("Authorization")
        if new and secret and urlsplit(new.full_url)[:2] == urlsplit(request.full_url)[:2]:
            new.add_unredirected_header("Authorization", secret)
        return new


@functools.cache
def _opener(secure: bool) -> urllib.request.OpenerDirector:
    """Loading the certificates takes longer than a request, so it is done once."""
    context = ssl.create_default_context() if secure else None
    return urllib.request.build_opener(_Redirects, urllib.request.HTTPSHandler(context=context))


class Http(Transport):
    advice = "Check the URL, and that it may be read without logging in."

    def __init__(self, url: str) -> None:
        super().__init__(url)
        # Where each file's redirect led. The Hub limits requests to itself, and not to its storage.
        self._moved: dict[str, str] = {}

    def authorization(self) -> str | None:
        parts = urlsplit(self.url)
        login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        return f"Basic {base64.b64encode(login.encode()).decode()}" if parts.username else None

    def pieces(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        with self._open(name, {"Range": f"bytes={start}-{stop - 1}"}) as answer:
            at = _range_of(answer)[0]
            if start - at > MOST_SKIPPED:
                raise Refused("is on a server that sends no ranges. Use one that does, or `shardmill fetch`.")
            if at > start:
                raise Transient("the answer was another range")
            while at < stop:
                piece = _read(answer, min(PIECE, (start if at < start else stop) - at))
                if not piece:
                    raise Transient("the answer ended early")
                if at >= start:
                    yield piece
                at += len(piece)

    def get(self, name: str) -> bytes:
        with self._open(name, {"Cache-Control": "no-cache"}) as answer:
            return _body(answer)

    def size(self, name: str) -> int:
        with self._open(name, {"Range": "bytes=0-0"}) as answer:
            if (size := _range_of(answer)[1]) is None:
                raise Refused("is on a server that does not tell its size.")
            return size

    def _open(self, name: str, headers: Mapping[str, str]) -> Any:
        if moved := self._moved.get(name):
            try:
                return self.request(moved, headers, None)
            except (Absent, Refused):  # a signed URL expires
                self._moved.pop(name, None)
        parts = urlsplit(self.url)
        host, path = parts.netloc.rpartition("@")[2], f"{parts.path.rstrip('/')}/{quote(name)}"
        answer = self.request(parts._replace(netloc=host, path=path).geturl(), headers, self.authorization())
        if urlsplit(answer.url).netloc != host:
            self._moved[name] = answer.url
        return answer

    def request(self, url: str, headers: Mapping[str, str], authorization: str | None) -> Any:
        try:
            request = urllib.request.Request(url, headers={"User-Agent": "shardmill", **headers})
            if authorization:
                request.add_unredirected_header("Authorization", authorization)
            return _opener(url.startswith("https")).open(request, timeout=TIMEOUT)
        except urllib.error.HTTPError as error:
            error.close()
            raise self._fault(error.code, error.headers) from None
        except (ValueError, http.client.InvalidURL):
            raise Refused("is not a valid URL.") from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise Refused(f"is on a server whose certificate fails: {cause.verify_message}.") from None
            raise Transient(type(cause).__name__) from None

    def _fault(self, status: int, headers: Any) -> Exception:
        if status in (404, 410):
            return Absent()
        if status in (401, 403):
            return Denied(f"cannot be read: access was refused ({status}). {self.advice}")
        if status == 416:
            return Refused("is shorter than the release says.")
        if status < 500 and status not in (408, 429):
            return Refused(f"cannot be read: the server answered {status}.")
        asked = re.search(r"^\d+$|(?<=;t=)\d+", headers.get("Retry-After") or headers.get("RateLimit") or "")
        return Transient(f"the server answered {status}", int(asked[0]) if asked and status == 429 else 0)


def _range_of(answer: Any) -> tuple[int, int | None]:
    """The first byte of the answer, and the size of its file."""
    if found := re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", answer.headers.get("Content-Range", "")):
        return int(found[1]), None if found[2] == "*" else int(found[2])
    return 0, answer.length


def _read(answer: Any, size: int) -> bytes:
    try:
        return answer.read(size)
    except (OSError, http.client.HTTPException) as error:
        raise Transient(type(error).__name__) from None


def _body(answer: Any) -> bytes:
    data = bytearray()
    while piece := _read(answer, PIECE):
        data += piece
        if len(data) > LARGEST_JSON:
            raise Refused(f"is damaged: it has more than {LARGEST_JSON:,} bytes.")
    if answer.length:
        raise Transient("the answer ended early")
    return bytes(data)


class Hub(Http):
    """huggingface_hub gives the address and the token. Its own downloads have no ranges."""

    advice = "If the repo is private or gated, run `hf auth login` or set HF_TOKEN."

    @staticmethod
    def client() -> Any:
        try:
            import huggingface_hub.constants
        except ImportError:
            raise ShardmillError("Reading from the Hub needs `pip install huggingface_hub`.") from None
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            raise ShardmillError("The release is on the Hub, and HF_HUB_OFFLINE is set. Unset it.")
        return huggingface_hub

    def authorization(self) -> str | None:
        return f"Bearer {token}" if (token := self.client().get_token()) else None

    def page(self, url: str) -> tuple[bytes, str | None]:
        """An answer of the Hub's API, and the URL of the next page."""
        with self.request(url, {}, self.authorization()) as answer:
            following = re.search(r'<([^>]+)>; *rel="next"', answer.headers.get("Link", ""))
            here = following and urlsplit(following[1])[:2] == urlsplit(url)[:2]
            return _body(answer), following[1] if following and here else None


class Fsspec(Transport):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._opened: tuple[int, Any, str] | None = None
        with fsspec_errors(f"The URL {shown_url(url)}", "read"):
            try:
                self._system()
            except ImportError:
                client = CLIENTS.get(url.partition(":")[0], "fsspec")
                raise ShardmillError(
                    f"Reading {shown_url(url)} needs its client: `pip install {client}`."
                ) from None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_opened": None}

    def pieces(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        for at in range(start, stop, FSSPEC_PIECE):
            end = min(stop, at + FSSPEC_PIECE)
            if len(piece := self._call("cat_file", name, start=at, end=end)) != end - at:
                raise Transient("the answer ended early")
            yield piece

    def get(self, name: str) -> bytes:
        return self._call("cat_file", name)

    def size(self, name: str) -> int:
        return self._call("size", name)

    def _system(self) -> tuple[Any, str]:
        """A client does not survive a fork, so each process makes its own."""
        if not self._opened or self._opened[0] != os.getpid():
            import fsspec

            system, path = fsspec.url_to_fs(self.url, skip_instance_cache=True)
            self._opened = os.getpid(), system, path
        return self._opened[1:]

    def _call(self, method: str, name: str, **keys: int) -> Any:
        try:
            system, path = self._system()
            return getattr(system, method)(f"{path.rstrip('/')}/{name}", **keys)
        except FileNotFoundError:
            raise Absent from None
        except Exception as error:  # each file system has its own, and they may quote credentials
            kind = type(error).__name__
            if isinstance(error, PermissionError) or "Credential" in kind:
                raise Denied(
                    f"cannot be read: access was refused ({kind}). Set credentials that may read there."
                ) from None
            raise Transient(kind) from None

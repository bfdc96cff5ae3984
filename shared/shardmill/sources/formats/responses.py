"""From a WARC record to the page in it: which records are pages, and their bodies as a browser would get them."""

import contextlib
import io
import re
import zlib
from typing import Any

import brotli
import zstandard
from fastwarc.warc import HeaderMap
from resiliparse.parse.http import iterate_http_chunks

from shardmill.base.errors import Rejected
from shardmill.sources.formats.html import MAX_PAGE_BYTES, decoded, main_text, page_too_large, parsed

_HTML = ("text/html", "application/xhtml+xml")
_UNKNOWN = ("", "application/octet-stream", "unknown/unknown", "*/*")
_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)
_HEADERS_END = re.compile(rb"\r?\n\r?\n")
_CHUNK = re.compile(rb"[0-9a-fA-F]+[ \t]*(;.*)?\r\n")
_MARKUP = re.compile(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--)")
_CONTROLS = re.compile(rb"[\0-\x08\x0e-\x1a]")


def dropped(reason: str) -> Rejected:
    """Every crawl has such records, so they do not count as broken."""
    return Rejected(reason, broken=False)


def text_in(block: bytes, content_type: str, is_whole: bool, options: dict[str, Any]) -> str:
    """`block` is a record's content, or its start, and `content_type` what the record's own header calls it."""
    headers = HeaderMap()
    if content_type.startswith("application/http") or (not content_type and block.startswith(b"HTTP/")):
        block = _split(block, headers)
        content_type = headers.get("Content-Type") or ""
    kind = content_type.partition(";")[0].strip().lower()
    if kind not in (*_HTML, "text/plain", *_UNKNOWN):
        raise dropped("not_html_or_text")
    if not is_whole:
        raise page_too_large()
    body = _body(block, headers)
    if len(body) > MAX_PAGE_BYTES:
        raise page_too_large()
    is_html = kind in _HTML or _MARKUP.match(body)
    label = found[1] if (found := _CHARSET.search(content_type)) else options["encoding"]
    text = decoded(body, label)
    # Servers also send PDFs and images under their default type.
    if (kind in _UNKNOWN and not is_html) or text.startswith("%PDF-") or _is_binary(text):
        raise dropped("not_html_or_text")
    if is_html:
        return main_text(text, parsed(text), options["extractor"])
    return text.replace("\r\n", "\n").strip()


def _is_binary(text: str) -> bool:
    start = text[:1024].encode()
    return len(_CONTROLS.findall(start)) > max(2, len(start) // 50)


def _split(block: bytes, headers: HeaderMap) -> bytes:
    """Fills `headers`, and returns what follows them."""
    if not (end := _HEADERS_END.search(block)):
        raise dropped("damaged_response")
    try:
        headers.parse(io.BytesIO(b"\r\n".join(block[: end.start()].splitlines()) + b"\r\n\r\n"))
    except OSError:
        raise dropped("damaged_response") from None
    status = headers.status_code or 0
    if 100 <= status < 200 and block.startswith(b"HTTP/", end.end()):
        return _final(block, headers)
    if status == 206:
        raise dropped("truncated")
    if not 200 <= status < 300:
        raise dropped(
            "http_redirect" if 300 <= status < 400 else "http_error" if status else "damaged_response"
        )
    return block[end.end() :]


def _final(block: bytes, headers: HeaderMap) -> bytes:
    """The response that follows interim ones, such as `103 Early Hints`."""
    interim = re.match(rb"(?:HTTP/\S+ +1\d\d.*\n(?:[^\r\n].*\n)*\r?\n)+", block)
    if not interim:
        raise dropped("damaged_response")
    headers.clear()
    return _split(block[interim.end() :], headers)


def _body(data: bytes, headers: HeaderMap) -> bytes:
    """FastWARC's own decoding takes a cut-off gzip body for a whole one. It also fails where a crawler stored the
    body decoded, and kept the headers."""
    transfer = (headers.get("Transfer-Encoding") or "").lower()
    length = (headers.get("Content-Length") or "").strip()
    if "chunked" in transfer and _CHUNK.match(data):
        try:
            data = b"".join(iterate_http_chunks(io.BytesIO(data)))
        except (OSError, ValueError, OverflowError):
            raise dropped("truncated") from None
    elif not transfer and re.fullmatch(r"[0-9]{1,18}", length) and int(length) > len(data):
        raise dropped("truncated")
    codings = f"{headers.get('Content-Encoding') or ''},{transfer}".lower()
    for coding in reversed(re.findall(r"gzip|deflate|\bbr\b|zstd", codings)[:4]):
        data = _decompressed(data, coding) if len(data) <= MAX_PAGE_BYTES else data
    return data


def _decompressed(data: bytes, coding: str) -> bytes:
    """It stops soon after the limit of a page."""
    if not data or _MARKUP.match(data):
        return data
    with contextlib.suppress(zlib.error, brotli.error, zstandard.ZstdError):
        if coding == "br":
            reader = brotli.Decompressor()
            body, ended = reader.process(data, output_buffer_limit=MAX_PAGE_BYTES + 1), reader.is_finished()
        elif coding == "zstd":
            body = zstandard.ZstdDecompressor().stream_reader(data).read(MAX_PAGE_BYTES + 1)
            frame = zstandard.ZstdDecompressor().decompressobj()
            frame.decompress(data if len(body) <= MAX_PAGE_BYTES else b"")
            ended = frame.eof
        else:  # `deflate` comes with and without zlib's header
            has_header = data.startswith(b"\x1f\x8b") or (data[0] & 15, int.from_bytes(data[:2]) % 31) == (
                8,
                0,
            )
            stream = zlib.decompressobj(47 if has_header or coding == "gzip" else -15)
            body, ended = stream.decompress(data, MAX_PAGE_BYTES + 1), stream.eof
        if ended or len(body) > MAX_PAGE_BYTES:
            return body
        if _CONTROLS.search(data):
            raise dropped("truncated")
    if _CONTROLS.search(data):
        raise dropped("damaged_response")
    return data

"""A web page's main text, and a file that is one page."""

import codecs
import contextlib
import functools
import importlib.util
import itertools
import logging
import re
from collections.abc import Iterator
from typing import Any

from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.encoding import bytes_to_str, detect_encoding, map_encoding_to_html5
from resiliparse.parse.html import HTMLTree

from shardmill.base.digests import bytes_digest, digest
from shardmill.base.errors import Rejected, ShardmillError
from shardmill.base.store import Store
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats.base import Format, Piece, PieceRange, Refusal
from shardmill.sources.formats.decoding import BLOCK_BYTES, HEAD_BYTES, head_of, raw_blocks

# Raise this when a page gives another text, as it may with a new version of an extractor.
PAGES_VERSION = 1
MAX_PAGE_BYTES = 5 << 20  # where Common Crawl cuts a page off
MAX_DEPTH = 256  # libxml2's limit too. Extraction takes at least the square of the depth
_TOO_DEEP = ">".join("*" * (MAX_DEPTH + 1))
# The parser compares each open formatting element with all others, so thousands must be found before it runs.
MOST_OPEN_FORMATTING = 4096
_FORMATTING = re.compile(r"<(/?)(?:[bisu]|big|code|em|font|small|strike|strong|tt)[\s>]", re.I | re.ASCII)
# What browsers mean by these names.
_SUPERSETS = {
    "shift_jis": "cp932",
    "euc_kr": "cp949",
    "gbk": "gb18030",
    "iso8859-11": "cp874",
    "big5": "cp950",
}
_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def page_options(reading: Reading) -> dict[str, Any]:
    """The `details` of a piece of pages: all that decides their text, but for their bytes."""
    if reading.extractor == "trafilatura" and not importlib.util.find_spec("trafilatura"):
        raise _no_trafilatura()
    return {"version": PAGES_VERSION, "extractor": reading.extractor, "encoding": reading.encoding}


def page_too_large() -> Rejected:
    return Rejected("page_too_large", f"the limit is {MAX_PAGE_BYTES >> 20} MiB", broken=False)


def decoded(body: bytes, label: str | None) -> str:
    """Pages often have a wrong label, and text in another encoding is next to never valid UTF-8."""
    if body.startswith(_UTF16):
        return body.decode("utf-16", "replace")
    text = body.decode("utf-8-sig", "replace")
    if faults := text.count("\ufffd"):
        is_utf8 = len(text) - len(text.encode("ascii", "ignore")) > 2 * faults
    else:  # ISO-2022-JP and UTF-16 may keep to seven bits
        is_utf8 = "\x1b$" not in text and "\0" not in text[:2]
    if is_utf8:
        return text
    labelled = map_encoding_to_html5((label or "").replace("_", "-"), fallback_utf8=False) or _codec(label)
    found = (labelled, detect_encoding(body, from_html_meta=True), detect_encoding(body))
    first, *others = [_SUPERSETS.get(name, name) for name in found if name and name != "utf-8"] or ["utf-8"]
    return bytes_to_str(body, first, "replace", others)


def _codec(label: str | None) -> str | None:
    """Servers and recipes also use names that browsers don't know."""
    with contextlib.suppress(LookupError, ValueError):
        return label and b"a".decode(label, "replace") and codecs.lookup(label).name
    return None


def parsed(html: str) -> HTMLTree:
    slashes = _FORMATTING.findall(html) if len(html) > 16 * MOST_OPEN_FORMATTING else []
    depths = itertools.accumulate(-1 if slash else 1 for slash in slashes)
    if len(slashes) > MOST_OPEN_FORMATTING and max(depths) > MOST_OPEN_FORMATTING:
        raise _too_deep()
    tree = HTMLTree.parse(html)
    if tree.document and tree.document.query_selector(_TOO_DEEP):
        raise _too_deep()
    return tree


def _too_deep() -> Rejected:
    return Rejected("page_too_deep", f"the limit is {MAX_DEPTH} levels", broken=False)


def main_text(html: str, tree: HTMLTree, extractor: str) -> str:
    """With the options that DCLM gave Resiliparse, or that FineWeb gave trafilatura."""
    if extractor == "trafilatura":
        return _trafilatura().extract(html, favor_precision=True, include_comments=False) or ""
    return extract_plain_text(tree, main_content=True, alt_texts=False).strip()


@functools.cache
def _trafilatura() -> Any:
    try:
        import trafilatura
    except ImportError:
        raise _no_trafilatura() from None
    logging.getLogger("trafilatura").setLevel(logging.CRITICAL)  # it logs each page that has no text
    return trafilatura


def _no_trafilatura() -> ShardmillError:
    return ShardmillError("`extractor: trafilatura` needs that package: pip install 'shardmill[trafilatura]'")


class Html(Format):
    """A record's `url` is the page's canonical link, if it has one."""

    unit = "row"

    def cut(self, file: InputFile, reading: Reading, store: Store) -> list[PieceRange]:
        details = page_options(reading) | {"compression": head_of(file, reading).compression}
        return [PieceRange("html", 0, 1, file.size, details=details)]

    def read(self, file: InputFile, span: PieceRange, store: Store) -> Piece:
        options, body = dict(span.details), b""
        size = min(file.size + HEAD_BYTES, BLOCK_BYTES)
        with contextlib.closing(raw_blocks(file, options.pop("compression"), size)) as blocks:
            for block in blocks:
                if len(body := body + block) > MAX_PAGE_BYTES:
                    break

        def record(refusal: Refusal | None) -> dict[str, Any]:
            if len(body) > MAX_PAGE_BYTES:
                raise page_too_large()
            tree = parsed(html := decoded(body, options["encoding"]))
            link = tree.document and tree.document.query_selector("link[rel=canonical][href*='//']")
            url = link.getattr("href") if link else None
            if refusal and (rejected := refusal(url)):
                raise rejected
            return {"text": main_text(html, tree, options["extractor"]), "url": url, "date": None}

        def records(refusal: Refusal | None = None) -> Iterator[tuple[int, Any]]:
            try:
                yield 1, record(refusal)
            except Rejected as rejected:
                yield 1, rejected

        return Piece(digest("html", options, bytes_digest(body)), 1, records, records)

"""Any text file as UTF-8 without a byte-order mark, whatever its compression, encoding and line ends."""

import codecs
import contextlib
import functools
import io
import json
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from shardmill.base.errors import Rejected, ShardmillError
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile

HEAD_BYTES = 64 << 10
BLOCK_BYTES = 4 << 20  # each read may be an HTTP request
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",
    b"\xfd7zXZ\0": "xz",
    **{b"BZh%d%b" % (level, block): "bzip2" for level in range(1, 10) for block in (b"1AY&SY", b"\x17rE8P")},
}


def raw_blocks(file: InputFile, compression: str | None, size: int) -> Generator[bytes, None, None]:
    """The decompressed bytes. The file is asked for `size` at a time."""
    import bz2
    import lzma

    import zstandard
    from isal import igzip, isal_zlib

    with file.open() as raw:
        stream: Any = io.BufferedReader(raw, size)
        try:
            if compression == "zstd":  # large corpora are often packed with `zstd --long=31`
                yield from _frames(stream, zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj)
            elif compression == "xz":
                yield from _frames(stream, lzma.LZMADecompressor)
            elif compression == "bzip2":
                yield from _frames(stream, bz2.BZ2Decompressor)
            else:
                read = (igzip.open(stream) if compression else stream).read
                yield from iter(lambda: read(size), b"")
        except EOFError:
            raise ShardmillError(
                f"{file.name} is cut off: its {compression} data ends early. Download or copy it again."
            ) from None
        except (OSError, isal_zlib.error, zstandard.ZstdError, lzma.LZMAError) as error:  # type: ignore[misc]
            if getattr(error, "errno", None):  # from the disk, not from the decoder
                raise
            raise ShardmillError(
                f"{file.name} is a damaged {compression} file. Download or compress it again."
            ) from None
        finally:
            stream.detach()


def _frames(stream: BinaryIO, decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """`zstandard.open` ends in silence at a cut-off file, and `lzma.open` at a padded or damaged later stream."""
    frame = None
    while data := stream.read(1 << 10):  # which zstd turns into at most 32 MiB
        while data := data if frame else data.lstrip(b"\0"):
            frame = frame or decompressor()
            if hasattr(frame, "needs_input"):  # bzip2 can turn it into a gigabyte
                yield frame.decompress(data, BLOCK_BYTES)
                while not (frame.needs_input or frame.eof):
                    yield frame.decompress(b"", BLOCK_BYTES)
            else:
                yield frame.decompress(data)
            frame, data = (None, frame.unused_data) if frame.eof else (frame, b"")
    if frame:
        raise EOFError


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest, self._given = blocks, memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(filter(None, self._blocks), b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        self._given += size
        return size

    def tell(self) -> int:
        return self._given


def as_stream(blocks: Iterator[bytes]) -> BinaryIO:
    return io.BufferedReader(_Blocks(blocks))


BOM = codecs.BOM_UTF8
# Bytes that do not decode become a surrogate, so their line is invalid UTF-8 and is counted as broken.
codecs.register_error("shardmill", lambda error: ("\udcff", getattr(error, "end", 0)))


class Head(NamedTuple):
    """The start of a file."""

    raw: bytes  # decompressed
    text: bytes  # as `text_blocks` gives it
    whole: bool
    compression: str | None
    encoding: str
    cr_ends_lines: bool

    @property
    def by_range(self) -> bool:
        """Whether the bytes of the file are its text."""
        return not self.compression and self.encoding == "utf-8" and not self.cr_ends_lines

    @property
    def lines(self) -> list[bytes]:
        """The complete lines that are not blank, stripped."""
        lines = self.text.split(b"\n")[: None if self.whole else -1]
        return [stripped for line in lines if (stripped := line.strip())]


def head_of(file: InputFile, reading: Reading) -> Head:
    return _head(file, reading.encoding)


@functools.lru_cache(maxsize=1)  # detecting a format and cutting both need it
def _head(file: InputFile, given: str | None) -> Head:
    with file.open() as stream:
        raw = stream.read(HEAD_BYTES)
    if compression := next((name for magic, name in _COMPRESSIONS.items() if raw.startswith(magic)), None):
        with contextlib.closing(raw_blocks(file, compression, HEAD_BYTES)) as blocks:
            raw = next(_sized(blocks, HEAD_BYTES), b"")
    encoding = _encoding(raw, given)
    text = b"".join(_as_utf8([raw], encoding)).removeprefix(BOM)
    cr_ends_lines = _cr_ends_lines(text)
    text = text.replace(b"\r", b"\n") if cr_ends_lines else text
    return Head(raw, text, len(raw) < HEAD_BYTES, compression, encoding, cr_ends_lines)


def text_blocks(file: InputFile, reading: Reading, size: int = 1 << 20) -> Generator[bytes, None, None]:
    """The text in blocks of exactly `size` bytes, but for the last, so cuts do not depend on a library."""
    head = head_of(file, reading)
    raw = [head.raw] if head.whole else raw_blocks(file, head.compression, BLOCK_BYTES)
    for number, block in enumerate(_sized(_as_utf8(raw, head.encoding), size)):
        text = block if number else block.removeprefix(BOM)
        yield text.replace(b"\r", b"\n") if head.cr_ends_lines else text


def undecodable() -> Rejected:
    return Rejected("invalid_encoding", "if the file is not UTF-8, set the source's `encoding`")


def is_utf8(start: bytes) -> bool:
    """Whether it has characters beyond ASCII, all of them valid. `start` may end inside one."""
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(start).isascii()
    except UnicodeDecodeError:
        return False


def refuse_other_encoding(file: InputFile, reading: Reading) -> None:
    """Several bad lines and no good character beyond ASCII mean an older encoding, not damage."""
    head = head_of(file, reading)
    if not head.encoding.startswith("utf") and is_utf8(head.raw):
        raise ShardmillError(
            f"{file.name} is UTF-8, so `encoding: {reading.encoding}` would garble it. Give it a source of its "
            "own without `encoding`, or save all of the source's files as UTF-8."
        )
    if reading.encoding or head.encoding != "utf-8" or head.text.isascii():
        return
    text = head.text.decode(errors="surrogateescape")
    if not re.search("[^\0-\x7f\udc80-\udcff]", text):
        bad = [number for number, line in enumerate(text.split("\n"), 1) if not line.isascii()]
        if len(bad) >= 3:
            raise ShardmillError(
                f"{file.name}, line {bad[0]}: the file is not UTF-8. Set the source's `encoding`: Excel and "
                "Notepad often write `cp1252`. With `encoding: utf-8`, such lines are counted as broken."
            )


def _cr_ends_lines(text: bytes) -> bool:
    """Universal newlines would also split a record at a stray CR, and change the digests of CRLF files."""
    if b"\r" not in text[:-1] or b"\r\n" in text:
        return False
    # Excel for Mac ends rows with CR, and breaks lines within a quoted cell with LF.
    unquoted = b"".join(text.split(b'"')[::2])
    return b"\n" not in text or (b"\n" not in unquoted and unquoted.count(b"\r") > 1)


def _encoding(raw: bytes, given: str | None) -> str:
    """A mark wins. The codec is one that leaves it in the text."""
    if (marked := json.detect_encoding(raw)) in ("utf-8-sig", "utf-16", "utf-32"):
        return "utf-8" if marked == "utf-8-sig" else f"{marked}-{'le' if raw[0] == 0xFF else 'be'}"
    if given in (None, "utf-16") and b"\0" in raw:
        # Without a mark, `detect_encoding` needs ASCII at the start. Other scripts have zeros in line feeds.
        for encoding, high, low in [("utf-16-le", raw[1::2], raw[::2]), ("utf-16-be", raw[::2], raw[1::2])]:
            feeds = raw.decode(encoding, "replace").count("\n")
            if high.count(0) > 2 * low.count(0) and (
                2 * high.count(0) > len(high) or 2 * feeds > raw.count(10)
            ):
                return encoding
    return {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(
        given or "", given or "utf-8"
    )


def _as_utf8(blocks: Iterable[bytes], encoding: str) -> Iterable[bytes]:
    if encoding == "utf-8":  # not even validated: that is done record by record, in the workers
        return blocks
    return codecs.iterencode(codecs.iterdecode(blocks, encoding, "shardmill"), "utf-8", "surrogatepass")


def _sized(blocks: Iterable[bytes], size: int) -> Iterator[bytes]:
    pending = bytearray()
    for block in blocks:
        pending += block
        while len(pending) >= size:
            yield bytes(memoryview(pending)[:size])
            del pending[:size]
    if pending:
        yield bytes(pending)

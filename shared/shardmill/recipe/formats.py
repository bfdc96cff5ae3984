"""The file formats. A new one is a module in `sources/formats/` with a `Format`, and an entry here."""

from typing import TYPE_CHECKING, Literal, NamedTuple


class FormatEntry(NamedTuple):
    reader: str  # `module:Class`, imported when a file needs it
    suffixes: tuple[str, ...] = ()
    # A pattern that tells such a file when it is named as plain text, or not at all.
    start: bytes | None = None
    copy: str | None = None  # reads the copies that `cut` stores of a file that cannot be read by range
    cheap: tuple[str, ...] = ()  # compressions under which `cut` reads little; "" is none
    # Whether the whole file has one encoding, which is UTF-8 unless the recipe says otherwise.
    utf8: bool = True


_WARC = FormatEntry("warc:Warc", copy="warc:RepackedWarc", cheap=("gz",), utf8=False)
FORMATS = {
    "jsonl": FormatEntry(
        "lines:JsonLines", ("jsonl", "ndjson", "jsonlines"), copy="lines:CopiedJsonLines", cheap=("",)
    ),
    "json": FormatEntry("json_array:JsonArray", ("json",)),
    "parquet": FormatEntry("columnar:Parquet", ("parquet", "pq"), cheap=("",), utf8=False),
    "arrow": FormatEntry("columnar:Arrow", ("arrow", "feather"), utf8=False),
    "csv": FormatEntry("table:Csv", ("csv",)),
    "tsv": FormatEntry("table:Tsv", ("tsv", "tab")),
    "text": FormatEntry("lines:TextLines", ("txt", "text"), copy="lines:CopiedTextLines", cheap=("",)),
    "document": FormatEntry("lines:Document"),
    "warc": _WARC._replace(suffixes=("warc",), start=rb"WARC/\d\.\d+\r?\n"),
    "wet": _WARC._replace(suffixes=("wet",)),
    "html": FormatEntry(
        "html:Html",
        ("html", "htm", "xhtml"),
        start=rb"(?is)(<\?xml.{,200}?>\s*|<!--.{,2000}?-->\s*){,8}<(!doctype html|html|head|body)\b",
        utf8=False,
    ),
}

if TYPE_CHECKING:
    FormatName = str
else:
    FormatName = Literal[tuple(FORMATS)]

"""Decides a file's format from its name, its first bytes and the recipe, or says why it cannot."""

import re

from shardmill.base.errors import ShardmillError
from shardmill.base.patterns import lazy_pattern
from shardmill.recipe.formats import FORMATS
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats.base import parse
from shardmill.sources.formats.decoding import Head, head_of, refuse_other_encoding

SUFFIXES = {suffix: name for name, entry in FORMATS.items() for suffix in entry.suffixes}
COMPRESSED = ("gz", "gzip", "zst", "zstd", "xz", "bz2")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_ARCHIVES = (".zip", ".tar", ".tgz", ".tbz2", ".txz", *WORKBOOKS)
_PROSE = (".md", ".markdown", ".mdx", ".rst", ".adoc", ".org", ".tex")
_CODE = lazy_pattern(
    r".*\.(x?html?|xml|css|py|pyi|ipynb|sh|[ch](pp|c|xx)?|cs|cu|go|rs|java|kt|scala|swift|[jt]sx?|rb|php|pl|lua|r|jl|hs"
    r"|sql|ya?ml|toml)"
)
_PAGE_ASSET = lazy_pattern(
    r".*\.(css|m?js|map|xml|webmanifest|ico|webp|woff2?|ttf|eot)|(.*/)?robots\.txt"
    r"|(.*/)?(_sources|_static|[^/]*_files)/.*"  # Sphinx's, and a browser's beside a saved page
)
# `train.pl` is Polish, and `corpus.cs` Czech.
_CORPUS = lazy_pattern(r"(corpus|train|valid|dev|test|.*\.[a-z]{2}-[a-z]{2})\.(cs|pl)")

# Files that describe data, and that a tokenizer or `save_to_disk` leaves beside it.
_DESCRIPTION = lazy_pattern(
    r"""(readme|licen[cs]e|copying|notice|changelog|citation|authors)(\.(md|txt|rst|cff))?
    | (dataset_infos?|dataset_dict|state|meta|metadata|manifest|config|generation_config)\.json
    | (tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json
    | sample_?submission\.csv
    | (merges|vocab|requirements|checksums)\.txt | (md5|sha\d+)sums(\.txt)?
    | licen[cs]e[-_.](mit|apache|bsd|cc)[\w.-]*
    | _success | _(common_)?metadata | _(started|committed)_\d+ | .*\.(crc|md5|sha\d+|png|jpe?g|gif|svg|model)""",
    re.VERBOSE,
)
# These come and go as programs run, so a release that counted them would change with no change of data.
_TEMPORARY = lazy_pattern(r"thumbs\.db|desktop\.ini|~\$.*|.*(~|\.lock|\.pyc)|cache-[0-9a-f]+(_\w+)?\.arrow")
_PROGRAM = lazy_pattern(r"makefile|.*\.(py|sh|ipynb|ya?ml|toml|cfg|ini|jinja|log)")
_NOTES_SHEET = lazy_pattern(r".*\.(xls[xmb]?|ods)/(read ?me|info|about|instructions|legend|metadata)\.csv")


def uncompressed_name(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return stem if suffix.lower() in COMPRESSED else name


def format_by_name(name: str) -> str | None:
    suffixes = uncompressed_name(_last(name)).split(".")[1:]
    if len(suffixes) > 1 and suffixes[-1] == "txt" and suffixes[-2] in SUFFIXES:
        suffixes.pop()  # Notepad adds its own
    return SUFFIXES.get(suffixes[-1]) if suffixes else None


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def is_temporary(name: str) -> bool:
    return bool(_TEMPORARY.fullmatch(_last(name)))


def is_description(name: str) -> bool:
    return bool(_DESCRIPTION.fullmatch(_last(name)) or _NOTES_SHEET.fullmatch(name.lower()))


def is_side_file(name: str, format: str | None = None) -> bool:
    """Whether a file found by a folder or a wildcard is known not to be data."""
    program = format not in ("text", "document") and _PROGRAM.fullmatch(_last(name))
    return bool(program) or is_description(name) or is_temporary(name)


def is_archive(name: str) -> bool:
    return uncompressed_name(_last(name)).endswith(_ARCHIVES)


def is_workbook(name: str) -> bool:
    return _last(name).endswith(WORKBOOKS)


def is_prose(name: str) -> bool:
    return uncompressed_name(_last(name)).endswith(_PROSE)


def is_page(name: str) -> bool:
    return format_by_name(name) == "html"


def is_page_asset(name: str) -> bool:
    """Whether a file may be a part of a web site, and no text of its own."""
    return bool(_PAGE_ASSET.fullmatch(uncompressed_name(name.lower())))


def is_code(name: str) -> bool:
    last = uncompressed_name(_last(name))
    return bool(_CODE.fullmatch(last)) and not _CORPUS.fullmatch(last)


def is_cheap_to_cut(name: str) -> bool:
    """Whether a file of this name can be cut without reading all of it."""
    entry, last = FORMATS.get(format_by_name(name) or ""), _last(name)
    return entry is not None and last.removeprefix(uncompressed_name(last)).lstrip(".") in entry.cheap


def _last(name: str) -> str:
    return name.rpartition("/")[2].lower()


_COLUMNAR = {b"PAR1\x15": "parquet", b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_DOCUMENTS = (".docx", ".doc", ".odt", ".epub", ".pptx", ".ppt", ".odp", ".pages")
_UNREADABLE = {
    rb"PK\x03\x04": "a zip archive or an Office file. Name it .zip, .xlsx or .ods if it is one, or save it as text",
    rb"\xd0\xcf\x11\xe0": "an Office file. Name it .xls if it is a workbook, or save it as text",
    rb"(?s).{257}ustar(\x0000|  \x00)": "a tar archive. Name it .tar",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive. Unpack it",
    rb"%PDF-\d": "a PDF. Extract its text first",
    rb"version https://git-lfs\S+\r?\noid ": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_EXTRACT = "Extract its text into JSON Lines first"
# Text that is mostly not meant to be trained. A `format` takes it as it is.
_MARKUP = {
    rb"<\?xml |<mediawiki ": f"XML, whose markup would be trained. {_EXTRACT}",
    rb"\{\\rtf1": "an RTF file, whose markup would be trained. Save it as plain text",
    rb"-DOCSTART-|# (sent_id|newdoc|global\.columns)\b|1(\t[^\t\n ]+){9}\r?\n|__label__": (
        f"annotated text, whose labels would be trained. {_EXTRACT}"
    ),
    rb"From \S+ +\w{3} \w{3} +\d|(Received|Return-Path|Delivered-To|MIME-Version|Message-ID): ": (
        f"mail, whose headers and encoded parts would be trained. {_EXTRACT}"
    ),
    rb"\{'[^'\n]+': ": "printed Python, whose keys would be trained. Write it with `json.dumps`",
    rb"#separator:": "an Anki deck. Set `format: tsv` and `header_row: 0`, without its `#` lines",
    rb"WEBVTT|\d+\r?\n[\d:,.]+ --> ": f"a subtitle file, whose times would be trained. {_EXTRACT}",
}
_TURNS = lazy_pattern(
    rb'\[\s*\{\s*"(role|from)"|\[\s*\{\s*"(content|value)"\s*:\s*"(\\.|[^"\\])*"\s*,\s*"(role|from)"'
)
_CLASS = rb"(-?\d+|ham|spam|pos(itive)?|neg(ative)?|neutral)"
_LABELLED = lazy_pattern(rb"%b\t[^\t]+|[^\t]+\t%b" % (_CLASS, _CLASS))  # a text with its id or class
_HEADER = lazy_pattern(rb"(?i)(^|\t)(\w*_)?(id|label|title|document|sentence\d?|review|source|target)(\t|$)")
_TEXT_COLUMN = lazy_pattern(rb'(?i)(^|\t)"?(text|content|prompt|question|instruction)"?(\t|$)')


def sniff(file: InputFile, reading: Reading) -> str:
    named = format_by_name(file.name)
    if not file.size and (reading.format or named) not in ("parquet", "arrow"):
        return "jsonl"  # no spans, whatever it was meant to be
    if (reading.format or named) == "parquet":
        return "parquet"  # the footer will tell, and that saves a request
    head = head_of(file, reading)
    refuse_other_content(file, reading)
    for magic, columnar in _COLUMNAR.items():
        if head.raw.startswith(magic):
            if reading.format not in (None, columnar):
                raise ShardmillError(f"{file.name} is {columnar}, not {reading.format}. Remove `format`.")
            return columnar
    name = reading.format or _by_content(file, head, named, reading)
    if FORMATS[name].utf8:
        refuse_other_encoding(file, reading)
    if reading.separator and name in ("csv", "tsv"):
        raise ShardmillError(f"{file.name} is a table, and `separator` is for plain text. Use `delimiter`.")
    return "separated" if name == "text" and (reading.separator or not reading.format) else name


def refuse_other_content(file: InputFile, reading: Reading) -> None:
    """Names what a file is, if that is something well known that cannot be read."""
    head = head_of(file, reading)
    if head.compression and head.raw.startswith(tuple(_COLUMNAR)):
        raise ShardmillError(f"{file.name} is Parquet or Arrow inside a compressed file. Decompress it.")
    if head.raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) and _last(file.name).endswith(_DOCUMENTS):
        raise ShardmillError(
            f"{file.name} is a word processor's, slide or e-book file. Save it as plain text. For .docx, .odt and "
            ".epub, `pandoc FILE -t plain --wrap=none -o FILE.txt` does that."
        )
    for pattern, what in _UNREADABLE.items():
        if re.match(pattern, head.raw):
            raise ShardmillError(f"{file.name} is {what}.")


def _by_content(file: InputFile, head: Head, named: str | None, reading: Reading) -> str:
    start = head.text.lstrip()
    if named in ("json", "jsonl") or (
        named is None and not is_prose(file.name) and re.match(rb'\{\s*"|\[\s*[\[{"]|\Z', start)
    ):
        if re.match(rb"(?i)<(!doctype|html|\?xml)", start):
            raise ShardmillError(f"{file.name} is a web page, not JSON. Download the raw file.")
        return "json" if reading.records_at or not _is_json_lines(head, named) else "jsonl"
    if named not in (None, "text"):
        return str(named)
    return "text" if reading.separator else _plain_text(file, head, named)


def _plain_text(file: InputFile, head: Head, named: str | None) -> str:
    """The format of a file that is named as plain text, or as nothing known."""
    for name, entry in FORMATS.items():
        if entry.start and re.match(entry.start, head.text.lstrip()) and not is_prose(file.name):
            return name
    as_it_is = "or set `format: document` to train on it as it is"
    for pattern, what in _MARKUP.items():
        if re.match(pattern, head.text.lstrip()) and not is_prose(file.name):
            raise ShardmillError(f"{file.name} is {what}, {as_it_is}.")
    if is_xml(file.name):
        raise ShardmillError(f"{file.name} is XML, whose markup would be trained. {_EXTRACT}, {as_it_is}.")
    if is_yaml(file.name):
        raise ShardmillError(f"{file.name} is YAML. Save its records as JSON, {as_it_is}.")
    if named is None and (file.among == "records" or is_code(file.name) or b"\0" in head.text):
        raise ShardmillError(
            f"{file.name} is in no known format. Set the source's `format` (`text` is a document a line, "
            "`document` a document a file), or leave it out with `ignore` or a narrower `path`."
        )
    return "text" if is_prose(file.name) else _disguised(file, head) or "text"


def is_xml(name: str) -> bool:
    return uncompressed_name(_last(name)).endswith(".xml")


def is_yaml(name: str) -> bool:
    return uncompressed_name(_last(name)).endswith((".yaml", ".yml"))


def _is_json_lines(head: Head, named: str | None) -> bool:
    start, lines = head.text.lstrip(), head.lines[:3]
    if start.startswith(b"["):  # one array, or a list of turns on each line
        if len(lines) < 2:
            return named == "jsonl" and bool(_TURNS.match(start)) and all(_is(list, line) for line in lines)
        return _is(list, lines[0]) or all(line.endswith(b"]") and _is(list, line) for line in lines[1:])
    if not lines or not start.startswith(b"{") or lines[0].endswith((b"}", b"},")):
        return True
    # An object that is spread over lines, or a first line that is broken.
    if lines[0].endswith((b"{", b"[", b",")):
        return len(lines) == 3 and all(line.endswith(b"}") and _is(dict, line) for line in lines[1:])
    return True


def _is(kind: type, line: bytes) -> bool:
    return isinstance(parse(line), kind)


def _disguised(file: InputFile, head: Head) -> str | None:
    lines = head.lines[:50]
    if lines and all(line.startswith(b'{"') and _is(dict, line) for line in lines[:5]):
        return "jsonl"
    # Excel's "Unicode Text" is a table.
    if lines and b"\t" in lines[0] and _TEXT_COLUMN.search(lines[0]):
        return "tsv"
    if (
        not file.detected
        and len(lines) > 2
        and len({line.count(b"\t") for line in lines}) == 1
        and b"\t" in lines[0]
    ):
        if _HEADER.search(lines[0]) or all(_LABELLED.fullmatch(line) for line in lines):
            return "tsv"
        raise ShardmillError(
            f"{file.name} has columns that are split by tabs. Set `format: tsv` to pick among them, "
            "or `format: text` to train each line as it is."
        )
    return None

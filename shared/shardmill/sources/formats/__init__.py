"""The file formats. A new one is a module with a `Format`, a line here, and its name in `FormatName`."""

import functools
import pkgutil

from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats.base import Format
from shardmill.sources.formats.detection import is_cheap_to_cut, sniff

__all__ = ["FORMATS", "detect_format", "format_named", "is_cheap_to_cut"]

FORMATS = {
    "jsonl": "shardmill.sources.formats.lines:JsonLines",
    "json": "shardmill.sources.formats.json_array:JsonArray",
    "parquet": "shardmill.sources.formats.columnar:Parquet",
    "arrow": "shardmill.sources.formats.columnar:Arrow",
    "csv": "shardmill.sources.formats.table:Csv",
    "tsv": "shardmill.sources.formats.table:Tsv",
    "text": "shardmill.sources.formats.lines:TextLines",
    "separated": "shardmill.sources.formats.text:Text",
    "document": "shardmill.sources.formats.lines:Document",
    "generated": "shardmill.sources.computed:Generated",
    # These read the copies that `cut` stores of a file that cannot be read by range.
    "jsonl-copy": "shardmill.sources.formats.lines:CopiedJsonLines",
    "text-copy": "shardmill.sources.formats.lines:CopiedTextLines",
    "separated-copy": "shardmill.sources.formats.text:CopiedText",
    "rows-copy": "shardmill.sources.formats.base:CopiedRows",
}


@functools.cache
def format_named(name: str) -> Format:
    return pkgutil.resolve_name(FORMATS[name])()


def detect_format(file: InputFile, reading: Reading) -> Format:
    return format_named(sniff(file, reading))

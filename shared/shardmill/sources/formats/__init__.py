"""The readers of the file formats that `recipe/formats.py` lists."""

import functools
import pkgutil

from shardmill.recipe.formats import FORMATS
from shardmill.sources.formats.base import Format
from shardmill.sources.formats.detection import is_cheap_to_cut

__all__ = ["format_named", "is_cheap_to_cut"]

# What a piece may name as its reader. A recipe cannot name the last four.
_READERS = {
    **{name: f"formats.{entry.reader}" for name, entry in FORMATS.items()},
    **{f"{name}-copy": f"formats.{entry.copy}" for name, entry in FORMATS.items() if entry.copy},
    "separated": "formats.text:Text",
    "separated-copy": "formats.text:CopiedText",
    "rows-copy": "formats.base:CopiedRows",
    "generated": "computed:Generated",
}


@functools.cache
def format_named(name: str) -> Format:
    return pkgutil.resolve_name(f"shardmill.sources.{_READERS[name]}")()

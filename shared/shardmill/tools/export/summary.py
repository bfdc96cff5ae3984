"""`export.json`: what an export holds. It leaves the machine with the files."""

from shardmill.base.models import Model, Stored
from shardmill.release.index import TokenizerRecord

EXPORT_FILE = "export.json"


class LaneShare(Model):
    tokens: int
    epochs: float  # those tokens, over what the set has of the lane in that split


class Exported(Model):
    set: str
    split: str
    name: str  # a `flat` set's lane, else "all"
    weight: float | None  # of that lane, among those exported
    sequences: int
    tokens: int
    trained_tokens: int
    files: tuple[str, ...]
    lanes: dict[str, LaneShare] = {}


class Export(Stored):
    to: str
    name: str
    release: str | None  # the digest that `verify` reports, unless it covers private data
    tokenizer: TokenizerRecord
    streams: tuple[Exported, ...]
    warnings: tuple[str, ...]  # notes: the files are right as they are
    seed: int | None = None  # if a set is mixed

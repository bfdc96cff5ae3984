"""A source, or a held-out text: where records come from, and how to read them."""

import codecs
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from shardmill.base.models import InsidePath, Model
from shardmill.recipe.fields import Base, CallOrName, Count, Strings
from shardmill.recipe.formats import FormatName


class Columns(Model):
    """Where a conversation's parts are, when the columns have no well-known names."""

    messages: str | None = Field(None, description="The column with the list of turns.")
    prompt: str | None = Field(None, description="The column with the user's text.")
    response: str | None = Field(None, description="The column with the reply.")
    reasoning: str | None = Field(None, description="The column with the reply's reasoning.")
    system: str | None = Field(None, description="The column with the system prompt.")
    tools: str | None = Field(None, description="The column with the tool definitions.")
    context: Strings = Field(
        (),
        description="Columns that join the prompt, such as a passage or a table. If `prompt` is named, no others do.",
    )
    first_choice: int | None = Field(
        None,
        ge=0,
        le=1,
        description="The number of the first choice, where answers are numbers. Default: detected.",
    )
    role: str | None = Field(None, description="The key of a turn's speaker.")
    content: str | None = Field(None, description="The key of a turn's text.")
    roles: dict[str, str] = Field(
        {}, description="Speakers' names, to `system`, `user`, `assistant` or `tool`."
    )


class Reading(Model):
    """The keys that decide how a file's bytes become records."""

    format: FormatName | None = Field(
        None,
        description="`text` is plain text with a document on each line, unless `separator` is set. `document` makes "
        "each file one document, as for code. Default: detected.",
    )
    separator: str | None = Field(
        None,
        min_length=1,
        max_length=256,
        description="Where a text file's documents end: at a marker such as `<|endoftext|>` or `---`, at each `line`, "
        "at each `blank_line`, at WikiExtractor's `doc_tags`, at each `title` of WikiText, or at the end "
        "of the `file`. `none` is continuous text. Default: detected.",
    )
    encoding: str | None = Field(
        None,
        description="The encoding of files that have no byte-order mark, such as `cp1252`. Default: UTF-8.",
    )
    records_at: str | None = Field(
        None,
        description="The key of the list of records, in a JSON file that is one object. Default: detected.",
    )
    delimiter: str | None = Field(
        None, description="The character between a table's cells. Default: detected."
    )
    header_row: int | None = Field(
        None,
        ge=0,
        description="The line with a table's column names, counted from 1. With 0 there is none, and the columns are "
        "`column_1`, `column_2` and so on. Default: detected.",
    )
    column_names: Strings = Field((), description="Names for the columns of a table that has no header.")
    quoted: bool | None = Field(
        None, description="`false` makes quotation marks in a table ordinary text. Default: detected."
    )
    pad_rows: bool = Field(
        False,
        description="Fill a table's short rows with empty cells. Otherwise they count as broken, since an unquoted "
        "line break looks the same.",
    )
    turns_by: str | Literal[False] | None = Field(
        None,
        description="Where each record is one turn, the column that names its conversation. `false` takes each record "
        "alone. Default: detected, except in Parquet and Arrow.",
    )
    extractor: Literal["resiliparse", "trafilatura"] = Field(
        "resiliparse",
        description="What finds a web page's main text: Resiliparse as in DCLM, or trafilatura as in FineWeb. The "
        "second keeps less, is slower, and needs the `trafilatura` extra.",
    )
    piece_bytes: int = Field(
        4 << 20,
        ge=256,
        le=256 << 20,
        description="The size of a piece, the part of a file that a worker tokenizes at once.",
    )

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")  # also refuses codecs that are not for text, such as base64
            return name and codecs.lookup(name).name
        except (LookupError, ValueError):
            raise ValueError(f"{name!r} is not a text encoding, such as `cp1252` or `utf-16-le`") from None

    @field_validator("separator")
    @classmethod
    def _by_name(cls, given: str | None) -> str | None:
        """Single quotation marks in YAML leave a backslash as it is."""
        marker = given and given.replace("\\n", "\n").replace("\r\n", "\n")
        return {"\n": "line", "\n\n": "blank_line"}.get(marker or "", marker)

    @model_validator(mode="after")
    def _separator_is_for_text(self) -> Self:
        if self.separator and self.format not in (None, "text"):
            raise ValueError(f"`separator` is for plain text, so it takes no `format: {self.format}`")
        return self

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, given: str | None) -> str | None:
        delimiter = "\t" if given in ("tab", "\\t") else given
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError("give one character other than a quotation mark or a line break, or `tab`")
        return delimiter


class SourceSpec(Reading):
    path: Strings = Field((), description="Files, folders, archives, patterns, URLs or an `hf://` repo.")
    config: str | None = Field(None, description="A Hub dataset's config.")
    split: str | None = Field(
        None,
        description="The split to read, such as `validation`, or `all`. Default: `train`, or what `path` names.",
    )
    revision: str | None = Field(None, description="A Hub branch, tag or commit. Default: `main`.")
    generator: CallOrName | None = Field(
        None, description="`function(index, seed, **options)` makes a record."
    )
    count: Count | None = Field(None, description="How many records the generator can make.")
    loader: CallOrName | None = Field(
        None, description="`function(folder, cache, **options)` yields records."
    )
    field: str | None = Field(
        None,
        description="The column with the text or the conversation. `meta.body` reaches into a nested record. Default: "
        "detected.",
    )
    columns: Columns = Field(Columns.model_construct(), description="Where a conversation's parts are.")
    ignore: Strings = Field(
        (),
        description="Columns that are meant to go unused, such as `id` or `score_*`, and files to leave out, such as "
        "`old.jsonl` or `drafts/`. A bare word names a column.",
    )
    max_broken: float = Field(0.05, ge=0, le=1, description="The share of broken records that stops a build.")
    optional: bool = Field(
        False,
        description="If the source has no files, build without its lanes. The other lanes share their weight.",
    )
    may_shrink: bool = Field(
        False, description="The source shrinks by design, so a loss of over a tenth does not stop a build."
    )
    license: str | None = Field(None, description="The source's terms, for the card.")
    notice: str | None = Field(
        None, description="A warning that follows the data into manifests, card and UI."
    )
    copy_to: InsidePath | None = Field(
        None, description="Also put the source's one file here in the release."
    )
    base: Base = Path()

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(map(bool, [self.path, self.generator, self.loader])) != 1:
            raise ValueError("give exactly one of `path`, `generator` and `loader`")
        if bool(self.generator) != bool(self.count):
            raise ValueError("`generator` and `count` go together")
        if (self.config or self.revision) and not self.on_hub:
            raise ValueError("`config` and `revision` are for `hf://` paths")
        return self

    @property
    def on_hub(self) -> bool:
        return any(path.startswith("hf://") for path in self.path)

    @property
    def reading(self) -> Reading:
        return Reading.model_construct(**{name: getattr(self, name) for name in Reading.model_fields})


class HeldOutSpec(SourceSpec):
    """Read like a source. Every text in a record is held out, or only those under `field`."""

    words: int = Field(
        13,
        ge=3,
        le=64,
        description="How many consecutive words a document must share with a held-out text. A shorter text, of five "
        "words or more, is matched whole.",
    )
    action: Literal["drop", "report"] = Field(
        "drop", description="`drop` leaves a matching document out. `report` keeps it, and counts it."
    )
    lanes: Strings = Field((), description="The lanes to search. Default: all.")

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        for key in ("columns", "max_broken", "copy_to"):
            if key in self.model_fields_set:
                raise ValueError(f"`{key}` is for sources, and has no effect on held-out texts")
        return self

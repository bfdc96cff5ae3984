"""The recipe keys of a set: those that every layout has, then each layout's own."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, PlainValidator, SerializeAsAny, model_validator

from shardmill.base.errors import ShardmillError
from shardmill.base.models import InsidePath, Model
from shardmill.recipe.fields import Count, Strings, Weights
from shardmill.recipe.filters import Dedup
from shardmill.recipe.lane import LaneSpec

Long = Literal["split", "cut", "drop"]
LONG = (
    "For a conversation that does not fit: `split` trains each reply once, after as many turns as fit, `cut` keeps "
    "the first replies, and `drop` none. Default: `cut`, but losing over 1% of a lane's trained tokens stops."
)


class SetSpec(Model):
    """A layout that has the key `mix`, `long` or `dtype` gives it the meaning that it has in the others."""

    shard_size_key: ClassVar[str] = "rows_per_shard"  # the key to raise for fewer files
    validation_unit: ClassVar[Literal["tokens", "documents"]] = "documents"
    # Whether shards hold rows that are filled from the lanes in seeded order. A document must then fit a row.
    packs_rows: ClassVar[bool] = False
    drops_repeated_corpora: ClassVar[bool] = False

    layout: str = Field(description="`flat`, `packed` or `rows`.")
    folder: InsidePath | None = Field(None, description="The set's folder in the release. Default: the root.")
    dedup: Dedup = Field("none", description="Drop copies, or near-duplicates too, across the set's lanes.")
    exclude_validation_of: Strings = Field(
        (), description="Sets whose validation records must not be trained on here."
    )
    lanes: Strings = Field((), description="The lanes of a set with no `mix`, in order. Default: all.")
    val_from: Literal["all", "tail"] = Field(
        "all", description="Draw the validation split from all files, or take a lane's last documents."
    )

    @model_validator(mode="after")
    def _lanes_once(self) -> Self:
        if twice := [lane for lane in self.lanes if self.lanes.count(lane) > 1]:
            raise ValueError(f"`lanes` lists `{twice[0]}` twice")
        if self.lanes and self.shares:
            raise ValueError("`mix` names the set's lanes, so it takes no `lanes`")
        return self

    @property
    def shares(self) -> dict[str, float] | None:
        """The `mix`. Without one, the set takes every document of every lane."""
        return getattr(self, "mix", None)

    @property
    def weights(self) -> dict[str, float | None]:
        """The set's lanes in order, each with its requested share if there is a `mix`."""
        return dict(self.shares) if self.shares else dict.fromkeys(self.lanes)

    @property
    def validation_size(self) -> int:
        """In `validation_unit`."""
        return getattr(self, f"val_{self.validation_unit}")

    @property
    def reads_on_demand(self) -> bool:
        """Whether a lane is read only as far as the shards need it."""
        return False

    @property
    def width(self) -> int | None:
        """The most tokens of one conversation that the model sees together, if the recipe tells."""
        return None

    @property
    def long_rule(self) -> Long | None:
        return getattr(self, "long", None)

    @property
    def split_at(self) -> int | None:
        return self.width if self.long_rule == "split" else None

    @property
    def id_bytes(self) -> int:
        return 2 if getattr(self, "dtype", "uint16") == "uint16" else 4

    def scaled(self, scale: float) -> Self:
        """The set for a rehearsal at a fraction of its size."""
        raise NotImplementedError

    @property
    def file_per_lane(self) -> bool:
        """Whether a file grows with its lane. Otherwise it holds one shard."""
        return False

    def expected_files(self, tokens: Mapping[str, float]) -> int:
        """About how many files of ids the set will have, given each lane's tokens."""
        raise NotImplementedError

    def check_lanes(
        self, name: str, lanes: Mapping[str, LaneSpec], earlier: Sequence["SetSpec"], published: bool
    ) -> None:
        """Refuses what the layout cannot build. By default, that is links and published withheld lanes."""
        for lane in self.weights:
            if lanes[lane].link:
                raise ShardmillError(f"`sets.{name}`: the link `{lane}` works only in a `flat` set.")
            if lanes[lane].withhold and published:
                raise ShardmillError(
                    f"`sets.{name}` would publish shards that hold the withheld lane `{lane}`. "
                    "Take the lane out of the set, or remove `publish.repo` and `publish.url`."
                )

    def place(self, name: str) -> str:
        """The path in the release of the set's file `name`."""
        return f"{self.folder}/{name}" if self.folder else name


def shrink(size: int, scale: float) -> int:
    return max(1, round(size * scale)) if size else 0


class FlatSpec(SetSpec):
    shard_size_key = "shard_tokens"
    validation_unit = "tokens"

    layout: Literal["flat"] = Field(description="One file of ids for each lane.")
    mix: Weights | None = Field(
        None,
        description="How often the trainer draws each lane, as weights that add up to 1. Default: by its size and "
        "`repeat`.",
    )
    dtype: Literal["uint32", "uint16"] = Field("uint32", description="`uint16` takes half the bytes.")
    long: Long | None = Field(None, description=LONG)
    val_tokens: int = Field(0, ge=0, description="Each lane's validation tokens, which end its file.")
    seq_len: Count | None = Field(
        None,
        description="The tokens that the model reads at once. A lane must hold its validation tokens and one such "
        "window.",
    )
    train_tokens: Count | None = Field(
        None, description="The length of training. Default: the size of the set."
    )
    max_epochs: float = Field(
        4, gt=0, description="A lane that training would repeat more often gets a note."
    )
    shard_tokens: Count = Field(
        1 << 26, description="The size of a shard, the unit of checks and partitions."
    )
    files: Literal["per_lane", "per_shard"] = Field(
        "per_lane",
        description="With `per_lane`, a lane that grew is written, kept and uploaded whole. With `per_shard`, a "
        "refresh costs only its new shards. Both give the same batches.",
    )

    @model_validator(mode="after")
    def _window_known(self) -> Self:
        if self.long and not self.seq_len:
            raise ValueError("`long` needs `seq_len`, the trainer's window")
        return self

    @property
    def width(self) -> int | None:
        return self.seq_len and self.seq_len + 1  # a window's last target follows it

    def shortest_lane(self, tail: int) -> int:
        return tail + (self.seq_len or 1) + 1

    @property
    def file_per_lane(self) -> bool:
        return self.files == "per_lane"

    def expected_files(self, tokens: Mapping[str, float]) -> int:
        if self.file_per_lane:
            return len(tokens)
        return sum(math.ceil(count / self.shard_tokens) for count in tokens.values())

    def check_lanes(
        self, name: str, lanes: Mapping[str, LaneSpec], earlier: Sequence[SetSpec], published: bool
    ) -> None:
        for lane in self.weights:
            if target := lanes[lane].link:
                home = next((s for s in earlier if isinstance(s, FlatSpec) and target in s.weights), None)
                if home is None or (home.val_tokens, home.dtype) != (self.val_tokens, self.dtype):
                    raise ShardmillError(
                        f"`lanes.{lane}.link`: `{target}` must be in a `flat` set that comes before "
                        f"`{name}` and has the same `val_tokens` and `dtype`."
                    )
                if self.dedup != "none":
                    raise ShardmillError(f"`sets.{name}.dedup` cannot drop documents of the link `{lane}`.")
        if published and all(lanes[lanes[lane].link or lane].withhold for lane in self.weights):
            raise ShardmillError(f"`sets.{name}` has only withheld lanes, so there is nothing to publish.")

    def scaled(self, scale: float) -> Self:
        return self.but(
            val_tokens=shrink(self.val_tokens, scale),
            seq_len=self.seq_len and shrink(self.seq_len, scale),
            # The smaller window is no model's, so it must not change conversations.
            long=self.seq_len and "cut",
            train_tokens=self.train_tokens and shrink(self.train_tokens, scale),
            shard_tokens=shrink(self.shard_tokens, scale),
        )


ShareUnit = Literal["tokens", "trained_tokens", "documents"]
# A shard is written and checked in memory, and its ids must fit a zip member without zip64.
MOST_SLOTS = 1 << 29


class PackedSpec(SetSpec):
    packs_rows = True

    layout: Literal["packed"] = Field(description="Rows of whole conversations, mixed, in `.npz` shards.")
    mix: Weights | None = Field(
        None,
        description="Each lane's share of the set, as weights that add up to 1. The set ends when a lane runs out. "
        "Default: all of every lane, `repeat` times.",
    )
    dtype: Literal["int32", "uint16"] = Field("int32", description="`uint16` takes half the memory.")
    long: Long | None = Field(None, description=LONG)
    unit: ShareUnit = Field("tokens", description="What the shares are shares of.")
    seq_len: int = Field(ge=3, le=1 << 24, description="The width of a row: the model's context, plus one.")
    rows: Count | None = Field(None, description="Training rows. Default: as many as the mix allows.")
    rows_per_shard: Count = Field(8192, description="The rows of every shard but the last.")
    max_epochs: Count = Field(1, description="How many times the `mix` may use each of a lane's documents.")
    val_documents: int = Field(
        0, ge=0, description="Documents for `val-*.npz`, drawn from the lanes by their shares."
    )
    effort: dict[str, NonNegativeInt] = Field(
        {},
        description="Bands by which `meta.json` counts conversations: a name, and the fewest characters of "
        "reasoning that it takes, as in `{none: 0, low: 1, high: 4000}`.",
    )

    @model_validator(mode="after")
    def _bands_ascend(self) -> Self:
        if (least := list(self.effort.values())) and least != sorted({0, *least}):
            raise ValueError("the bands of `effort` must start at 0 and ascend")
        return self

    @model_validator(mode="after")
    def _shard_fits(self) -> Self:
        if min(self.rows_per_shard, self.rows or self.rows_per_shard) * self.seq_len > MOST_SLOTS:
            raise ValueError(
                f"a shard holds at most {MOST_SLOTS:,} slots, so lower `rows_per_shard` to "
                f"{MOST_SLOTS // self.seq_len:,} or less"
            )
        if not self.mix and (self.rows or self.max_epochs > 1 or self.unit != "tokens"):
            raise ValueError(
                "with no `mix` the set takes every document, so it has no use for `rows`, `max_epochs` or `unit`. "
                "Give a `mix`, or set `repeat` or `max_tokens` on a lane"
            )
        return self

    @property
    def reads_on_demand(self) -> bool:
        return bool(self.mix)

    @property
    def width(self) -> int:
        return self.seq_len

    @property
    def grain(self) -> int:
        """The most that one span adds to a lane's share."""
        return 1 if self.unit == "documents" else self.seq_len

    def expected_files(self, tokens: Mapping[str, float]) -> int:
        most = sum(tokens.values())
        if self.mix:
            most = min((n * self.max_epochs / self.mix[lane] for lane, n in tokens.items()), default=0)
        return math.ceil((self.rows or most / self.seq_len) / self.rows_per_shard)

    def scaled(self, scale: float) -> Self:
        return self.but(
            rows=self.rows and shrink(self.rows, scale),
            rows_per_shard=shrink(self.rows_per_shard, scale),
            val_documents=shrink(self.val_documents, scale),
        )


# A shard is written and checked in memory.
MAX_SHARD_SLOTS = 1 << 28


class RowsSpec(SetSpec):
    drops_repeated_corpora = True

    layout: Literal["rows"] = Field(description="Files of uint16 rows, with documents running across rows.")
    seq_len: int = Field(ge=2, description="The width of a row.")
    rows_per_shard: Count = Field(20_000, description="The rows in a full shard.")
    val_documents: int = Field(
        0, ge=0, description="Validation documents. With `val_from: tail`, the first lane's last ones."
    )
    short_rows: float = Field(
        0, ge=0, le=1, description="The chance that a training row is cut at a random length and padded."
    )
    max_unknown: float = Field(
        0.01,
        ge=0,
        le=1,
        description="The share of UNK ids in a lane that stops a build, since the tokenizer may be the wrong one.",
    )

    @model_validator(mode="after")
    def _buildable(self) -> Self:
        if self.shard_slots > MAX_SHARD_SLOTS:
            raise ValueError(f"a shard holds at most {MAX_SHARD_SLOTS:,} tokens, so lower `rows_per_shard`")
        return self

    @property
    def shard_slots(self) -> int:
        return self.rows_per_shard * self.seq_len

    def expected_files(self, tokens: Mapping[str, float]) -> int:
        return sum(math.ceil(count / self.shard_slots) for count in tokens.values())

    def scaled(self, scale: float) -> Self:
        # A document is at least a token and an EOS, so this many always fill a row.
        enough = min(self.val_documents, (self.seq_len + 1) // 2)
        return self.but(
            rows_per_shard=shrink(self.rows_per_shard, scale),
            val_documents=max(enough, shrink(self.val_documents, scale)),
        )


# Each subclass above, by the value of its `layout`.
SPECS = {get_args(spec.model_fields["layout"].annotation)[0]: spec for spec in SetSpec.__subclasses__()}


def _by_layout(value: Any) -> SetSpec:
    if isinstance(value, SetSpec):
        return value
    layout = value.get("layout") if isinstance(value, dict) else None
    if not isinstance(layout, str) or layout not in SPECS:
        raise ValueError(f"`layout` must be one of {', '.join(SPECS)}, not {layout!r}")
    return SPECS[layout].model_validate(value)


AnySet = SerializeAsAny[Annotated[SetSpec, PlainValidator(_by_layout, json_schema_input_type=SetSpec)]]

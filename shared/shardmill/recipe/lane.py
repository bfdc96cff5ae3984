"""A lane: one stream of tokenized documents."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from shardmill.base.models import Model
from shardmill.recipe.fields import CallOrName, Count, Strings
from shardmill.recipe.filters import Filtering

Kind = Literal["text", "chat"]
Scalar = str | int | float | bool | None


class Condition(Model):
    one_of: tuple[Scalar, ...] | None = Field(None, description="Values to keep; `null` stands for absent.")
    none_of: tuple[Scalar, ...] = Field((), description="Values to drop.")
    min: float | None = Field(None, description="The lowest number to keep.")
    max: float | None = Field(None, description="The highest number to keep.")
    missing: Literal["keep", "drop"] | None = Field(
        None,
        description="For records without the column. Default: a file in which none has it stops the build.",
    )


def _from_values(value: Any) -> Any:
    if isinstance(value, dict | Condition):
        return value
    return {"one_of": value if isinstance(value, list) else [value]}


Filter = Annotated[
    Condition, BeforeValidator(_from_values, json_schema_input_type=Condition | list[Scalar] | Scalar)
]


class Tokenizing(Model):
    """The keys that decide a record's tokens. A change to one of them tokenizes the lane again."""

    kind: Kind | None = Field(
        None, description="`text` joins a conversation's turns by newlines. Default: detected."
    )
    where: dict[str, Filter] = Field({}, description="Keep only records whose columns meet these conditions.")
    transform: CallOrName | None = Field(
        None, description="`function(record, **options)` returns a record or None."
    )
    clean: CallOrName | None = Field(
        None, description="`function(texts, **options)` returns a text or None for each."
    )
    bos: bool | None = Field(None, description="Start each text with BOS. Default: if the tokenizer does.")
    eos: bool = Field(True, description="End each text with EOS.")
    reasoning: Literal["keep", "strip"] = Field("keep", description="What to do with replies' reasoning.")
    train_on: Literal["all", "last"] = Field("all", description="Which replies are trained.")
    templated: bool = Field(
        False, description="The text already has the template's markers, and its replies are trained."
    )
    template: Literal["chat", "none"] = Field(
        "chat", description="`none` joins prompt and completion with no markers, for a base model."
    )
    allow_tokens: Strings = Field(
        (), description="Control tokens that replies and texts may spell out, such as `<think>`."
    )
    unsupported: Literal["stop", "drop", "inline"] = Field(
        "stop",
        description="Where the template has no place for tool calls, a system prompt, tool definitions or "
        "reasoning: `inline` writes them as text, and `drop` leaves out what cannot be written.",
    )


class LaneSpec(Filtering, Tokenizing):
    source: Strings = Field((), description="One source, or several in order. Default: the lane's own name.")
    link: str | None = Field(None, description="Reuse the files of this lane of an earlier `flat` set.")
    repeat: Count = Field(1, description="How many times a set with no `mix` takes each document.")
    validation: str | None = Field(
        None, description="A source whose records are the lane's validation split, in place of a drawn one."
    )
    group_by: str | None = Field(
        None, description="A column. Records with the same value stay on one side of the validation split."
    )
    max_tokens: Count | None = Field(None, description="A cap, sampled across the source in seeded order.")
    expected_tokens: Count | None = Field(None, description="An uncapped lane's size, for `SHARDMILL_SCALE`.")
    withhold: str | None = Field(None, min_length=1, description="Why the lane is built but never published.")

    @model_validator(mode="after")
    def _link_alone(self) -> Self:
        if self.link and (others := self.model_fields_set - {"link"}):
            raise ValueError(f"a link has the same bytes as its target, so it takes no `{min(others)}`")
        return self

    @model_validator(mode="after")
    def _one_way_to_mark_turns(self) -> Self:
        if self.templated and self.template == "none":
            raise ValueError("`templated` text has the template's markers, so it takes no `template: none`")
        if self.kind == "text" and (self.templated or self.template == "none"):
            key = "templated" if self.templated else "template: none"
            raise ValueError(f"`{key}` trains only the replies, so it takes no `kind: text`")
        if self.templated and self.reasoning == "strip":
            raise ValueError("`templated` text is taken as it is, so it takes no `reasoning: strip`")
        if self.template == "none" and not self.eos:
            raise ValueError("with `template: none` only EOS ends a completion, so it takes no `eos: false`")
        return self

    @property
    def tokenizing(self) -> Tokenizing:
        return Tokenizing.model_construct(**{name: getattr(self, name) for name in Tokenizing.model_fields})

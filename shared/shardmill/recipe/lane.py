"""A lane: one stream of tokenized documents."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from shardmill.base.models import Model
from shardmill.recipe.fields import CallOrName, Count, Strings
from shardmill.recipe.filters import Filtering

Kind = Literal["text", "chat"]
Scalar = str | int | float | bool | None


class Condition(Model):
    one_of: tuple[Scalar, ...] | None = Field(
        None,
        description="Values to keep. `null` stands for an absent value, and a list matches if one of its items does.",
    )
    none_of: tuple[Scalar, ...] = Field(
        (), description="Values to drop. A record that lacks the column passes."
    )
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
        None,
        description="Whether the lane holds texts or conversations. `text` joins a conversation's turns by newlines "
        "and trains all of it. Default: detected.",
    )
    where: dict[str, Filter] = Field(
        {},
        description="Keep only records whose columns meet these conditions, such as `{meta.lang: [en, km], score: "
        "{min: 3}}`. A value or a list is short for `one_of`, and `{}` keeps every record.",
    )
    transform: CallOrName | None = Field(
        None,
        description="`function(record, **options)` returns a record, or None to drop it. It runs after `where`.",
    )
    clean: CallOrName | None = Field(
        None,
        description="`function(texts, **options)` returns a list, with a text or None for each. It is not for "
        "conversations.",
    )
    bos: bool | None = Field(None, description="Start each text with BOS. Default: if the tokenizer does.")
    eos: bool = Field(True, description="End each text with EOS.")
    reasoning: Literal["keep", "strip"] = Field(
        "keep",
        description="`strip` removes the replies' reasoning, whether it stands under a key or in `<think>` tags.",
    )
    train_on: Literal["all", "last"] = Field("all", description="Which replies are trained.")
    templated: bool = Field(
        False,
        description="The text already has this template's markers, and its replies are trained. Every marker counts, "
        "whoever wrote it, so use this only for text that you trust.",
    )
    template: Literal["chat", "none"] = Field(
        "chat",
        description="`none` joins a prompt and its completion with nothing between them, for a base model, and trains "
        "the completion and EOS.",
    )
    allow_tokens: Strings = Field(
        (),
        description="Control tokens, such as `<tool_call>`, that become their ids where a reply or a text spells "
        "them. Tokens that open or end turns are refused.",
    )
    unsupported: Literal["stop", "drop", "inline"] = Field(
        "stop",
        description="What happens where the template has no place for tool calls, tool definitions, reasoning or a "
        "system prompt. `inline` writes them as `<tool_call>`, `<tool_response>`, `<tools>` and `<think>` "
        "blocks, and the system prompt as a first paragraph. `drop` leaves out the reasoning and the "
        "definitions, and whole conversations that have the others.",
    )


class LaneSpec(Filtering, Tokenizing):
    source: Strings = Field((), description="One source, or several in order. Default: the lane's own name.")
    link: str | None = Field(
        None, description="Reuse the files of this lane of an earlier `flat` set, as hard links."
    )
    repeat: Count = Field(1, description="How many times a set with no `mix` takes each document.")
    validation: str | None = Field(
        None,
        description="A source whose records are all of the lane's validation split, in place of a drawn one.",
    )
    group_by: str | None = Field(
        None, description="A column. Records with the same value stay on one side of the validation split."
    )
    max_tokens: Count | None = Field(
        None,
        description="The most tokens to take. They are sampled across the source by `seed`, and the sample stays when "
        "new files arrive.",
    )
    expected_tokens: Count | None = Field(None, description="An uncapped lane's size, for `SHARDMILL_SCALE`.")
    withhold: str | None = Field(
        None,
        min_length=1,
        description="Why the lane must not be published. It is built and trained on locally, and only its name, "
        "counts and this reason leave.",
    )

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

"""The tokenizer and its chat template."""

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import ConfigDict, Field, JsonValue, field_validator, model_validator

from shardmill.base.models import Model
from shardmill.recipe.fields import Base, Count, Strings

END_OF_TEXT, UNKNOWN, CHATML_TOKENS = "<|endoftext|>", "<|unk|>", ("<|im_start|>", "<|im_end|>")
_BRACKETED = re.compile(r"<(?!0x)[!-~]+>|\[[!-~]+\]")


class Training(Model):
    """The lock pins the tokenizer. A change to one of these keys trains it again."""

    vocab_size: int = Field(
        le=1 << 20,
        description="How many tokens, with the special ones. Too little text gives fewer, and a note.",
    )
    model: Literal["bpe", "unigram"] = Field(
        "bpe",
        description="`bpe` is a byte-level BPE with GPT-2's pattern, which trains in seconds. `unigram` is a "
        "SentencePiece Unigram with byte fallback, which takes minutes and suits scripts with vowel "
        "signs, such as Khmer and Thai. Both decode any text back exactly.",
    )
    chatml: bool = Field(True, description="Give it ChatML's two tokens and its template.")
    special_tokens: Strings = Field(
        (),
        description="More special tokens, such as `<|pad|>`. Special tokens have the first ids, from `<|endoftext|>` "
        "on.",
    )
    sample_bytes: int = Field(
        100_000_000,
        ge=1000,
        le=1_000_000_000,
        description="The most text that it is trained on. Lanes share this by their `mix` weights, or else by size.",
    )
    seed: int = Field(0, ge=0, lt=2**63, description="Decides the sample. Change it to train again.")


class TokenizerSpec(Model):
    model_config = ConfigDict(json_schema_extra={"oneOf": [{"required": ["path"]}, {"required": ["train"]}]})

    path: str = Field(
        "",
        description="A Hub repo, a folder, a `tokenizer.json` or a SentencePiece `.model`. A chat template needs a "
        "`tokenizer.json`.",
    )
    train: Training | None = Field(None, description="Train one on the lanes' text, in place of `path`.")
    file: str | None = Field(None, description="The tokenizer's file within the repo or folder.")
    revision: str | None = Field(
        None, description="A Hub branch, tag or commit. Default: the one in the lock."
    )
    chat_template: str | None = Field(
        None,
        description="A Jinja file. Default: the tokenizer's `chat_template.jinja`, else the template in its config.",
    )
    fallback_template: str | None = Field(
        None, description="A Jinja file, for a tokenizer that has no template of its own."
    )
    template_options: dict[str, JsonValue] = Field(
        {},
        description="Variables for the template, such as `enable_thinking`. A record's `chat_template_kwargs`, and "
        "its columns that the template reads, override them.",
    )
    bos: str | None = Field(None, description="The BOS token. Default: the tokenizer's.")
    eos: str | None = Field(
        None,
        description="The EOS token. Default: the one that the tokenizer's config files name, else its only usual one.",
    )
    pad: str | None = Field(None, description="The padding token. Default: the tokenizer's, else EOS.")
    vocab_size: Count | None = Field(
        None, description="The model's embedding size, if above the tokenizer's."
    )
    base: Base = Path()

    @field_validator("template_options")
    @classmethod
    def _not_the_conversation(cls, options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := options.keys() & {"messages", "tools", "add_generation_prompt"}:
            raise ValueError(f"`{min(taken)}` is set from each conversation, so it cannot be an option")
        return options

    @model_validator(mode="after")
    def _found_or_trained(self) -> Self:
        if bool(self.path) == bool(self.train):
            raise ValueError("give either `path`, or `train` such as `train: {vocab_size: 32000}`")
        if not self.train:
            return self
        if self.file or self.revision:
            raise ValueError("`file` and `revision` go with `path`, and not with `train`")
        for token in self.special_tokens:
            if not _BRACKETED.fullmatch(token):
                raise ValueError(
                    f"the special token {token!r} must be ASCII in brackets, as <|pad|> or [PAD] is"
                )
        if self.train.vocab_size <= (least := 256 + len(self.special_tokens)):
            raise ValueError(f"`train.vocab_size` must be above {least}, which bytes and special tokens take")
        if self.vocab_size and self.vocab_size < self.train.vocab_size:
            raise ValueError("`vocab_size`, the embedding's size, cannot be below `train.vocab_size`")
        return self

    @property
    def special_tokens(self) -> list[str]:
        """Of a tokenizer to be trained, in the order of their ids, from 0."""
        assert self.train
        tokens = [
            END_OF_TEXT,
            *CHATML_TOKENS * self.train.chatml,
            *[UNKNOWN] * (self.train.model == "unigram"),
        ]
        named = filter(None, [self.eos, self.bos, self.pad])
        return list(dict.fromkeys([*tokens, *self.train.special_tokens, *named]))

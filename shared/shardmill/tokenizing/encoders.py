"""Chooses the encoder that turns a lane's texts or conversations into ids and masks."""

from typing import Any, Protocol

from shardmill.recipe.lane import Kind, Tokenizing
from shardmill.tokenizing import load_tokenizer
from shardmill.tokenizing.chat.pairs import PairEncoder
from shardmill.tokenizing.files import TokenizerFiles
from shardmill.tokenizing.text import TextEncoder
from shardmill.tokenizing.tokenizer import Encoded


class Encoder(Protocol):
    def encode(self, inputs: Any, /) -> Encoded: ...


def make_encoder(
    files: TokenizerFiles, options: Tokenizing, kind: Kind, split_at: int | None = None
) -> Encoder:
    """With `split_at`, a longer conversation becomes several documents. A pair has one reply, and stays whole."""
    if kind == "text":
        return TextEncoder(load_tokenizer(files), options)
    if options.template == "none":
        return PairEncoder(load_tokenizer(files), options)
    # The other lanes are spared loading Jinja.
    from shardmill.tokenizing.chat.encoder import ChatEncoder
    from shardmill.tokenizing.chat.templated import TemplatedEncoder

    return (TemplatedEncoder if options.templated else ChatEncoder)(load_tokenizer(files), options, split_at)

"""Tokenizers: finding their files, and one interface over the libraries that run them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardmill.tokenizing.files import TokenizerFiles
    from shardmill.tokenizing.tokenizer import Tokenizer

_loaded: dict[str, "Tokenizer"] = {}


def load_tokenizer(files: "TokenizerFiles") -> "Tokenizer":
    """Compiles once in each process, and imports only the library that is needed."""
    key = files.digest
    if key not in _loaded:
        if len(_loaded) >= 4:
            del _loaded[next(iter(_loaded))]
        if files.is_sentencepiece:
            from shardmill.tokenizing.sentence_piece import SentencePieceTokenizer

            _loaded[key] = SentencePieceTokenizer(files)
        else:
            from shardmill.tokenizing.hugging_face import HuggingFaceTokenizer

            _loaded[key] = HuggingFaceTokenizer(files)
    return _loaded[key]

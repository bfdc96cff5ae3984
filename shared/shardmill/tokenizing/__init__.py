"""Tokenizers: finding their files, and one interface over the libraries that run them."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from shardmill.tokenizing.files import TokenizerFiles
from shardmill.tokenizing.tokenizer import Tokenizer

_loaded: dict[str, Tokenizer] = {}
_ahead: set[ThreadPoolExecutor] = set()


def load_tokenizer(files: TokenizerFiles) -> Tokenizer:
    """Compiles once in each process, and imports only the library that is needed."""
    for thread in list(_ahead):
        thread.shutdown()  # which also lets workers be forked
    return _load(files)


@contextlib.contextmanager
def loading_ahead(files: TokenizerFiles) -> Iterator[None]:
    """The library compiles without the GIL, so the caller can import meanwhile. `load_tokenizer` reports faults."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_load, files)
        _ahead.add(thread)
        try:
            yield
        finally:
            _ahead.discard(thread)


def _load(files: TokenizerFiles) -> Tokenizer:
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

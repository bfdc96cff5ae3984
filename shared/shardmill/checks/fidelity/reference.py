"""The tokenizer and the chat template as their libraries run them, with none of the engine's shortcuts."""

import functools
import json
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

from shardmill.tokenizing import load_tokenizer
from shardmill.tokenizing.files import TokenizerFiles


class Reference:
    added: dict[int, str]  # the tokens that are matched whole, before the model sees the text
    prefix: list[int]  # the ids that it puts before a text

    def encode(self, text: str) -> list[int]:
        """Without BOS or EOS. An added token's spelling becomes its id."""
        raise NotImplementedError

    def decode(self, ids: list[int]) -> str:
        raise NotImplementedError

    def has_added(self, ids: list[int]) -> bool:
        return not self.added.keys().isdisjoint(ids)

    def round_trip(self, text: str) -> str:
        """What a lossy tokenizer leaves of the text."""
        return self.decode(self.encode(text))

    @functools.cached_property
    def keeps_markup(self) -> bool:
        """Whether text around added tokens decodes as it was written, so that it can be encoded again."""
        mark = next(iter(self.added.values()), "")
        probe = f"{mark}A b{mark} c\n{mark}\nd  e , f.{mark}"
        return self.round_trip(probe) == probe


class _Tokenizers(Reference):
    def __init__(self, files: TokenizerFiles) -> None:
        from shardmill.tokenizing.hugging_face import HuggingFaceTokenizer

        # Compiling it again would cost more than the whole comparison.
        loaded = load_tokenizer(files)
        assert isinstance(loaded, HuggingFaceTokenizer)
        library = loaded.library
        self._library, self.added = (
            library,
            {number: token.content for number, token in library.added.items()},
        )
        bare, dressed = (library.inner.encode("a", add_special_tokens=add).ids for add in (False, True))
        self.prefix = dressed[: dressed.index(bare[0])] if bare and bare[0] in dressed else []

    def encode(self, text: str) -> list[int]:
        return self._library.encode([text], True)[0].tolist()

    def decode(self, ids: list[int]) -> str:
        return self._library.inner.decode(ids, skip_special_tokens=False)


class _SentencePiece(Reference):
    def __init__(self, files: TokenizerFiles) -> None:
        from sentencepiece import SentencePieceProcessor

        self._library = SentencePieceProcessor(model_file=str(files.model), num_threads=1)
        bos = (
            self._library.piece_to_id(files.tokens["bos"])
            if "bos" in files.tokens
            else self._library.bos_id()
        )
        self.prefix = [bos] if files.adds_bos else []
        pieces = self._library.id_to_piece(list(range(len(self._library))))
        self.added = {
            at: piece
            for at, piece in enumerate(pieces)
            if re.fullmatch(r"<(?!0x).+>|\[.+\]", piece) and not self._library.is_unknown(at)
        }

    def encode(self, text: str) -> list[int]:
        return self._library.encode(text)

    def decode(self, ids: list[int]) -> str:
        return self._library.decode(ids)


_loaded: dict[str, Reference] = {}


def reference_of(files: TokenizerFiles) -> Reference:
    if files.digest not in _loaded:
        _loaded.clear()
        _loaded[files.digest] = (_SentencePiece if files.is_sentencepiece else _Tokenizers)(files)
    return _loaded[files.digest]


def rendering(files: TokenizerFiles, messages: list[dict[str, str]]) -> str | None:
    """None if the template fails on them."""
    tokens = {f"{name}_token": text for name, text in files.tokens.items()}
    given = (
        {"documents": None, "strftime_now": datetime(2025, 1, 1).strftime} | tokens | files.template_options
    )
    try:
        return _compiled(files.template or "")(
            given, messages=messages, tools=None, add_generation_prompt=False
        )
    except Exception:  # a template can raise anything
        return None


@functools.lru_cache(maxsize=4)
def variables_read(template: str) -> frozenset[str]:
    """The names that the template may take from a record's columns, apart from the conversation itself."""
    from jinja2 import TemplateError, meta

    try:
        return frozenset(meta.find_undeclared_variables(_parsed(template)) - {"messages", "tools"})
    except TemplateError:
        return frozenset()


@functools.lru_cache(maxsize=4)
def _compiled(template: str) -> Callable[..., str]:
    tree = _parsed(template)
    return tree.environment.from_string(tree).render


def _parsed(template: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    # transformers' `generation` tags are a scope, as `with` is.
    return sandbox.parse(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template))

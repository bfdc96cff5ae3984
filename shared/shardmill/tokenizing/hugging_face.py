"""A `tokenizer.json`, with users' text kept apart from its control tokens."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import orjson

from shardmill.base.documents import bounds_of
from shardmill.base.errors import ShardmillError
from shardmill.base.patterns import lazy_pattern
from shardmill.tokenizing.controls import NONCE, Strings, control_tokens, unescape
from shardmill.tokenizing.files import WHOLE_TOKEN, TokenizerFiles
from shardmill.tokenizing.giga import GigaEncoder
from shardmill.tokenizing.libraries import HIDDEN_BYTES, IS_COMPILED, open_file, open_json
from shardmill.tokenizing.tokenizer import Tokenizer, joined


class LiteralTokenizer:
    def __init__(self, contents: bytes, controls: dict[str, int]) -> None:
        self._controls = Strings(controls)
        self._names = names = {text: f"<{NONCE}-{number}>" for text, number in controls.items()}
        saved = orjson.loads(contents)
        saved["post_processor"] = saved["padding"] = None
        added = saved["added_tokens"] = saved.get("added_tokens") or []
        for text in sorted(controls.keys() - {token["content"] for token in added}):
            added.append({"id": controls[text], "content": text, **WHOLE_TOKEN})
        for token in added:
            token["content"] = names.get(token["content"], token["content"])
        model = saved["model"]
        if isinstance(model["vocab"], list):
            model["vocab"] = [[names.get(text, text), score] for text, score in model["vocab"]]
        else:
            model["vocab"] = {names.get(text, text): number for text, number in model["vocab"].items()}
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        if model.get("merges"):
            pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
            model["merges"] = [[a, b] for a, b in pairs if not (a in names or b in names or a + b in names)]
        self._library = open_json(orjson.dumps(saved))

    def encode_text(self, texts: Sequence[str]) -> list[np.ndarray]:
        return self._library.encode(texts, specials=True)

    def encode_markup(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Control tokens become their ids, and escaped ones are text."""
        rename = self._controls.pattern.sub
        return self.encode_text(
            [unescape(rename(lambda found: self._names[found[0]], text)) for text in texts]
        )


_BYTE = lazy_pattern(r"<0x([0-9A-F]{2})>")


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, files: TokenizerFiles) -> None:
        self.files = files
        try:
            self.library = open_json(files.contents()) if files.is_amended else open_file(files.model)
            bare, dressed = (
                self.library.inner.encode("a", add_special_tokens=add).ids for add in (False, True)
            )
        except Exception as error:  # before 1.0 the library raises nothing narrower
            raise ShardmillError(f"{files.model.name} is not a usable tokenizer: {error}") from None
        self.special = self.named_ids()
        self.prefix = next(
            (dressed[:at] for at in range(len(dressed)) if dressed[at:][: len(bare)] == bare), []
        )
        if self.prefix:
            self.special["bos"] = dressed[0]
        self.vocab_size = self._highest_id() + 1
        named = {
            self.library.inner.id_to_token(token): token for token in [*self.special.values(), *self.prefix]
        }
        self.controls = control_tokens(self.library.added, named, files.all_templates)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        ids, lengths, _ = self.encode_joined(texts)
        return np.split(ids, np.cumsum(lengths)[:-1]) if len(lengths) else []

    def encode_joined(
        self, texts: Sequence[str], before: Sequence[int] = (), after: Sequence[int] = ()
    ) -> tuple[np.ndarray, np.ndarray, Sequence[int]]:
        # Control tokens are looked for among the ids, which costs far less than a search of the text.
        encoded = self.fast.encode(texts)
        ids, lengths = joined(encoded, self.dtype, before, after)
        counts = np.diff(np.searchsorted(self.find_controls(ids), bounds_of(lengths)))
        own = len(self.find_controls(np.array([*before, *after], self.dtype)))
        found = set(np.flatnonzero(counts > own).tolist())
        if self._unknown:
            found.update(at for at, text in enumerate(texts) if self._unknown in text)
        if not (spelling := sorted(found)):
            return ids, lengths, spelling
        for at in spelling:
            encoded[at] = self._spelled_out(texts[at])
        return *joined(encoded, self.dtype, before, after), spelling

    def _spelled_out(self, text: str) -> np.ndarray:
        ids = self.library.encode([text], specials=False)[0].astype(self.dtype)
        # The library still matches added tokens that are not special, and control tokens that are
        # in the model's own vocabulary, even where only normalization makes the text spell them.
        if len(self.find_controls(ids)) or (self._unknown and self._unknown in text):
            return self.literal.encode_text([text])[0]
        return ids

    def encode_markup(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Control tokens become their ids, and escaped ones are text."""
        if not self._splits_cleanly:
            return self.literal.encode_markup(texts)
        splits = [self._splitter.split(text) for text in texts]
        plain = iter(self.encode([unescape(part) for parts in splits for part in parts[::2]]))
        return [
            np.concatenate(
                [[self.controls[part]] if at % 2 else next(plain) for at, part in enumerate(parts)]
            )
            for parts in splits
        ]

    def find_controls(self, ids: np.ndarray) -> np.ndarray:
        """The positions of control ids, other than UNK, which ordinary text can give."""
        table, low, high = self._control_table
        near = np.flatnonzero(ids - ids.dtype.type(low) <= high - low)  # unsigned, so lower ids wrap round
        return near[table[ids[near]]]

    def decode(self, ids: np.ndarray) -> str:
        return self.library.inner.decode(ids.tolist(), skip_special_tokens=False)

    def round_trip(self, texts: Sequence[str]) -> list[str]:
        """Without the fast encoder, whose cache would take hundreds of megabytes."""
        return [self.decode(ids) for ids in self.library.encode(texts, specials=False)]

    def token_id(self, token: str) -> int | None:
        return self.library.inner.token_to_id(token)

    def token_bytes(self) -> list[bytes]:
        return [self.bytes_of(token) for token in range(self.vocab_size)]

    def is_added(self, token: int) -> bool:
        return token in self.library.added

    def bytes_of(self, token: int) -> bytes:
        if added := self.library.added.get(token):
            text = added.content
            if text in self.controls:
                return b" "
            if not _BYTE.fullmatch(text):
                return text.replace("▁", " ").encode()
        text = self.library.inner.id_to_token(token) or ""
        if self._spelling == "bytes":
            try:
                return text.translate(HIDDEN_BYTES).encode("latin-1")
            except UnicodeEncodeError:
                return text.encode()
        if byte := _BYTE.fullmatch(text):
            return bytes.fromhex(byte[1])
        if self._spelling == "continuations":
            return (text[2:] if text.startswith("##") else f" {text}").encode()
        return text.replace("▁", " ").replace("</w>", " ").encode()

    def slowness(self) -> str | None:
        if IS_COMPILED or self.fast.is_usable():
            return None
        return (
            "The installed tokenizers library is older than 1.0, and gigatoken cannot run this tokenizer, so "
            "tokenizing is many times slower. For large builds, use an environment with `tokenizers>=1.0`."
        )

    @cached_property
    def fast(self) -> GigaEncoder:
        """For bulk work. `library` is always the tokenizers library itself."""
        return GigaEncoder(self.library, self.files.contents, self._spelling == "bytes")

    @cached_property
    def literal(self) -> LiteralTokenizer:
        return LiteralTokenizer(self.files.contents(), self.controls)

    @cached_property
    def marks(self) -> Strings:
        """The control tokens that `find_controls` finds."""
        return Strings(text for text in self.controls if text != self._unknown)

    @cached_property
    def _splitter(self) -> re.Pattern[str]:
        return re.compile(f"({Strings(self.controls).pattern.pattern})")

    @cached_property
    def _splits_cleanly(self) -> bool:
        """Whether text between control tokens encodes as it does alone, which saves loading `literal`."""
        tokens = [token for token in self.library.added.values() if token.content in self.controls]
        return self._spelling == "bytes" and not any(
            token.lstrip or token.rstrip or token.single_word or token.normalized for token in tokens
        )

    @cached_property
    def _unknown(self) -> str | None:
        """The control token that the model gives for a character it lacks. A config's `unk` may be another."""
        rare = set(self.library.encode(["\U00013000 \U0001d800 \U0010fffd"], specials=False)[0].tolist())
        return next((text for text, token in self.controls.items() if token in rare), None)

    @cached_property
    def _control_table(self) -> tuple[np.ndarray, int, int]:
        ids = [self.controls[text] for text in self.marks.strings]
        table = np.zeros(self.vocab_size, bool)
        table[ids] = True
        return table, min(ids, default=0), max(ids, default=0)

    @cached_property
    def _spelling(self) -> str:
        """How the vocabulary writes its tokens."""
        ids = self.library.encode(["a zqxjkv"], specials=False)[0].tolist()
        sample = "".join(self.library.inner.id_to_token(token) or "" for token in ids)
        return "bytes" if "Ġ" in sample else "continuations" if "##" in sample else "plain"

    def _highest_id(self) -> int:
        inner = self.library.inner
        count = inner.get_vocab_size()
        # If the lowest ids are all taken there is none above them. Listing the vocabulary costs far more.
        if all(map(inner.id_to_token, range(count))):
            return count - 1
        return max(inner.get_vocab().values())

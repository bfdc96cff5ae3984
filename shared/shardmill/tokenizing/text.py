"""Encodes text documents: each gets one EOS, and a BOS where the tokenizer or the lane asks.

A marker that the text already starts or ends with is not encoded. A passage is marked only at its file's ends.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from shardmill.base.errors import Rejected, ShardmillError
from shardmill.recipe.lane import Tokenizing
from shardmill.sources.passages import Passage
from shardmill.tokenizing.controls import EdgeMarkers, Strings
from shardmill.tokenizing.tokenizer import SPELLS_CONTROL_TOKENS, Encoded, Tokenizer, joined

if TYPE_CHECKING:
    from shardmill.tokenizing.hugging_face import HuggingFaceTokenizer


class TextEncoder:
    def __init__(self, tokenizer: Tokenizer, options: Tokenizing) -> None:
        self.tokenizer = tokenizer
        self.before = self._mark("bos", tokenizer.adds_bos if options.bos is None else options.bos)
        self.before = self.before and (tokenizer.prefix or self.before)  # such as GLM's `[gMASK]<sop>`
        self.after = self._mark("eos", options.eos)
        self.allowing = with_markup(tokenizer, "`allow_tokens`") if options.allow_tokens else None
        if self.allowing:
            self.excluded = disallowed_controls(
                self.allowing, options.allow_tokens, [*self.before, *self.after]
            )
        self._markers = Strings(set(tokenizer.template_tokens.strings) - set(options.allow_tokens))
        self._edges = EdgeMarkers(tokenizer.files.tokens, options.allow_tokens, options.eos)

    def encode(self, texts: Sequence[str]) -> Encoded:
        rejected: dict[int, Rejected] = {}
        try:
            ids, lengths, spelling = self.ids_of(texts)
        except (TypeError, ValueError, RuntimeError):
            # Files are checked as they are read, but a user's function can still return a lone surrogate.
            rejected = {
                at: Rejected("invalid_unicode") for at, text in enumerate(texts) if not is_unicode(text)
            }
            ids, lengths, spelling = self.ids_of(
                ["" if at in rejected else text for at, text in enumerate(texts)]
            )
        for at in np.flatnonzero(lengths == 0).tolist():
            rejected.setdefault(at, Rejected("no_tokens", broken=False))
        flagged = {SPELLS_CONTROL_TOKENS: spelling} if spelling else {}
        return Encoded(ids, None, lengths[lengths > 0], rejected, flagged)

    def ids_of(self, texts: Sequence[str], marked: bool = True) -> tuple[np.ndarray, np.ndarray, int]:
        """The ids, `marked` with BOS and EOS, each text's length, and how many spell a marker that stays text."""
        strip = self._edges.strip
        if any(isinstance(text, Passage) for text in texts):
            return self._ids_of_passages(
                [t if isinstance(t, Passage) else Passage(t, "", True) for t in texts]
            )
        return self._ids_of([strip(text, True, marked) for text in texts], marked)

    def _ids_of_passages(self, passages: list[Passage]) -> tuple[np.ndarray, np.ndarray, int]:
        """Each is encoded after its lead, since many tokenizers treat the start of a text in a way of their own."""
        texts = [self._edges.strip(str(each), not each.lead, each.last) for each in passages]
        ids, lengths, spelling = self._ids_of(
            [p.lead + text for p, text in zip(passages, texts, strict=True)]
        )
        leads, lead_lengths, _ = self._ids_of([each.lead for each in passages])
        wholes, parts = np.split(ids, np.cumsum(lengths)), []
        for each, text, whole, lead in zip(
            passages, texts, wholes, np.split(leads, np.cumsum(lead_lengths)), strict=False
        ):
            # A token may span the cut, where the text has no better place for one.
            own = whole[len(lead) :] if np.array_equal(whole[: len(lead)], lead) else self._ids_of([text])[0]
            marks = [] if each.lead else self.before, self.after if each.last else []
            parts.append(joined([own], self.tokenizer.dtype, *marks)[0])
        return *joined(parts, self.tokenizer.dtype), spelling

    def _ids_of(self, texts: Sequence[str], marked: bool = False) -> tuple[np.ndarray, np.ndarray, int]:
        marks = (self.before, self.after) if marked else ()
        if self.allowing:
            escaped = [self.excluded.escape(text) for text in texts]
            ids, lengths = joined(self.allowing.encode_markup(escaped), self.tokenizer.dtype, *marks)
            suspects: Sequence[int] = range(len(texts))
        else:
            ids, lengths, suspects = self.tokenizer.encode_joined(texts, *marks)
        return ids, lengths, sum(self._markers.occur_in(texts[at]) for at in suspects)

    def _mark(self, name: str, wanted: bool) -> list[int]:
        if wanted and name not in self.tokenizer.special:
            raise ShardmillError(
                f"The tokenizer does not say which token is {name.upper()}. "
                f"Set `tokenizer.{name}`, or `{name}: false` on the lane."
            )
        return [self.tokenizer.special[name]] if wanted else []


def with_markup(tokenizer: Tokenizer, purpose: str) -> "HuggingFaceTokenizer":
    """The tokenizer, if it can turn a control token's text into its id."""
    from shardmill.tokenizing.hugging_face import HuggingFaceTokenizer

    if not isinstance(tokenizer, HuggingFaceTokenizer):
        raise ShardmillError(
            f"{purpose} needs a `tokenizer.json`: a SentencePiece model cannot read control tokens in text. "
            "Point `tokenizer.path` at one."
        )
    return tokenizer


def disallowed_controls(
    tokenizer: "HuggingFaceTokenizer", allowed: Sequence[str], reserved: Sequence[int]
) -> Strings:
    """The control tokens that are not `allowed`. The `reserved` ids give a lane its structure."""
    for token in allowed:
        if tokenizer.token_id(token) is None:
            raise ShardmillError(f"`allow_tokens` names {token!r}, which is not a token of the tokenizer.")
        if tokenizer.token_id(token) in reserved:
            raise ShardmillError(
                f"`allow_tokens` cannot name {token!r}, which marks where turns or documents begin and end."
            )
    return Strings(tokenizer.controls.keys() - set(allowed))


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True

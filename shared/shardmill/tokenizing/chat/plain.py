"""Encodes plain conversations, whose turns are only a role and a text, without running the template on each.

For each sequence of roles, the template is traced once (`tracing.py`). That gives a frame: the fixed text around
the turns, and the replies' places, counted from its control tokens. A conversation is its texts put into the
frame. It is tokenized whole, so tokens merge across a seam as they always do, and the ids are then held against
the frame's. Whatever is not proven, at any of these steps, is rendered in the ordinary way.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from operator import itemgetter

import numpy as np

from shardmill.base.documents import bounds_of, gather
from shardmill.base.errors import Rejected
from shardmill.tokenizing.chat.conversation import END_THINK, Conversation
from shardmill.tokenizing.chat.masking import Rendered
from shardmill.tokenizing.chat.renderer import Renderer
from shardmill.tokenizing.chat.tracing import PLACEHOLDER, Tracer, Unproven, placeholder
from shardmill.tokenizing.controls import Strings
from shardmill.tokenizing.hugging_face import HuggingFaceTokenizer
from shardmill.tokenizing.tokenizer import Encoded, joined, mask_of

# Longer conversations seldom have the same roles, and a proof costs several renderings.
MOST_TURNS = 100
# A text with more characters than this for each token of `split_at` would likely be tokenized in vain.
CHARACTERS_PER_TOKEN = 4
_ROLE, _CONTENT = itemgetter("role"), itemgetter("content")


@dataclass(frozen=True, eq=False, slots=True)
class Frame:
    """A token's place is given as the number of a control token, and an offset from that."""

    text: str  # with `%s` for each turn
    absent: Strings  # what no turn may hold
    bad_starts: frozenset[str]  # the characters that no turn may start with
    bad_ends: frozenset[str]
    controls: int
    fixed: np.ndarray  # three rows: the place and the id of each control token, and of each reply's header
    edges: np.ndarray  # two rows: the place of each trained run's first token, and of the one after its last

    def fits(self, texts: tuple[str, ...]) -> bool:
        for text in texts:
            if not text or text[0] in self.bad_starts or text[-1] in self.bad_ends or text.isspace():
                return False
        return not self.absent.occur_in("".join(texts))


class PlainEncoder:
    def __init__(self, tokenizer: HuggingFaceTokenizer, renderer: Renderer, split_at: int | None) -> None:
        self._tokenizer, self._renderer, self._split_at = tokenizer, renderer, split_at
        self._frame_for = lru_cache(2_000)(self._frame)
        self._absent = cache(lambda own: Strings([*renderer.markup.strings, END_THINK, *own]))

    def encode(
        self, conversations: Sequence[Conversation], otherwise: Callable[[Sequence[Conversation]], Encoded]
    ) -> Encoded:
        """`otherwise` encodes those that are not proven."""
        positions, texts, by_frame = self._fill(conversations)
        if not texts:
            return otherwise(conversations)
        ids, lengths = joined(self._tokenizer.fast.encode(texts), self._tokenizer.dtype)
        mask, proven = self._mask(ids, lengths, by_frame)
        plain = Encoded(ids, mask, lengths, {})
        if len(proven) == len(conversations):
            return plain
        owners = np.array(positions)[proven]
        rest = np.setdiff1d(np.arange(len(conversations)), owners, assume_unique=True).tolist()
        return _merged(plain, proven, owners, otherwise([conversations[at] for at in rest]), rest)

    def _fill(
        self, conversations: Sequence[Conversation]
    ) -> tuple[list[int], list[str], dict[Frame, list[int]]]:
        """The positions and the texts of those that fit a frame, and which of the texts each frame has."""
        positions, texts, by_frame = list[int](), list[str](), defaultdict[Frame, list[int]](list)
        for position, conversation in enumerate(conversations):
            turns = conversation.messages
            if conversation.tools or conversation.variables or sum(map(len, turns)) != 2 * len(turns):
                continue
            frame = self._frame_for(*map(_ROLE, turns)) if len(turns) <= MOST_TURNS else None
            if frame and frame.fits(said := tuple(map(_CONTENT, turns))):
                text = frame.text % said
                if not self._split_at or len(text) <= CHARACTERS_PER_TOKEN * self._split_at:
                    by_frame[frame].append(len(texts))
                    positions.append(position)
                    texts.append(text)
        return positions, texts, by_frame

    def _mask(
        self, ids: np.ndarray, lengths: np.ndarray, by_frame: dict[Frame, list[int]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mask, and the documents that have their frame's tokens. A reply may merge with its header."""
        controls = self._tokenizer.find_controls(ids)
        firsts = np.searchsorted(controls, bounds_of(lengths))
        counts, proven, edges = np.diff(firsts), [], []
        if self._split_at:
            counts[lengths > self._split_at] = -1
        for frame, own in by_frame.items():
            documents = np.array(own)[counts[own] == frame.controls]
            control, offset, wanted = frame.fixed
            found = ids.take(controls[firsts[documents, None] + control] + offset, mode="clip")
            proven.append(documents := documents[(found == wanted).all(1)])
            control, offset = frame.edges
            edges.append((controls[firsts[documents, None] + control] + offset).ravel())
        return mask_of(np.sort(np.concatenate(edges)).tolist(), len(ids)), np.sort(np.concatenate(proven))

    @cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self._renderer.traits.template)

    def _frame(self, *roles: str) -> Frame | None:
        grammar, said = self._renderer.grammar, tuple(map(placeholder, range(len(roles))))
        messages = [{"role": role, "content": text} for role, text in zip(roles, said, strict=True)]
        if grammar.has_plain_ends or grammar.has_plain_results:
            return None
        try:
            if not (rendered := self._renderer.render(Conversation(messages), None)) or rendered.flags:
                return None
            text, conditions = self._tracer.trace(messages)
            controls, fixed, edges = self._places(rendered)
        except (Rejected, Unproven):
            return None
        cut = PLACEHOLDER.split(rendered.text)
        if text + grammar.appended != rendered.text or list(map(int, cut[1::2])) != list(range(len(roles))):
            return None
        starts, ends = _across_seams(cut[::2], grammar.searched())
        frame = Frame(
            "%s".join(piece.replace("%", "%%") for piece in cut[::2]),
            self._absent(frozenset(conditions.absent)),
            frozenset(starts | conditions.trimmed),
            frozenset(ends | conditions.trimmed),
            controls,
            np.array(fixed).T,
            np.array(edges).T,
        )
        return frame if frame.fits(said) else None

    def _places(self, rendered: Rendered) -> tuple[int, list[tuple[int, int, int]], list[tuple[int, int]]]:
        """A frame's `controls`, `fixed` and `edges`."""
        tokenizer, text = self._tokenizer, rendered.text
        marks = list(tokenizer.marks.pattern.finditer(text))
        starts = [mark.start() for mark in marks]
        fixed = [(number, 0, tokenizer.controls[mark[0]]) for number, mark in enumerate(marks)]
        edges = []
        for header_end, start, stop in rendered.spans:
            for at in sorted({header_end, start}):
                number = bisect_left(starts, at) - 1
                header = text[starts[number] : at] if number >= 0 else ""
                # A space at its end would merge with nearly every reply.
                if not header or header.endswith(" ") or PLACEHOLDER.search(header):
                    raise Unproven
                ids = tokenizer.library.encode([header], True)[0].tolist()
                fixed += [(number, offset, token) for offset, token in enumerate(ids)]
            edges += [(number, len(ids)), (bisect_left(starts, stop) - 1, 1)]
        return len(marks), fixed, edges


def _across_seams(pieces: list[str], searched: set[str]) -> tuple[set[str], set[str]]:
    """The first and the last characters with which a turn could form a part of a `searched` string."""
    halves = [(text[:cut], text[cut:]) for text in searched for cut in range(1, len(text))]
    starts = {tail[0] for piece in set(pieces[:-1]) for head, tail in halves if piece.endswith(head)}
    ends = {
        head[-1]
        for piece in set(pieces[1:])
        for head, tail in halves
        if piece.startswith(tail) or tail.startswith(piece)
    }
    return starts, ends


def _merged(
    plain: Encoded, proven: np.ndarray, owners: np.ndarray, other: Encoded, rest: list[int]
) -> Encoded:
    """The `proven` documents of `plain` and all of `other`, in the order of the inputs at `owners` and `rest`."""
    assert plain.mask is not None and other.mask is not None
    parts = [0 if at in other.rejected else other.parts.get(at, 1) for at in range(len(rest))]
    documents = np.r_[proven, len(plain.lengths) + np.arange(len(other.lengths))]
    documents = documents[np.argsort(np.r_[owners, np.repeat(rest, parts)], kind="stable")]
    lengths = np.r_[plain.lengths, other.lengths]
    # Neighbours are copied as one slice.
    runs, bounds = np.flatnonzero(np.diff(documents, prepend=-2, append=-2) != 1), bounds_of(lengths)
    starts, stops = bounds[documents[runs[:-1]]], bounds[documents[runs[1:] - 1] + 1]
    return replace(
        other,
        ids=gather(np.r_[plain.ids, other.ids], starts, stops),
        mask=gather(np.r_[plain.mask, other.mask], starts, stops),
        lengths=lengths[documents],
        rejected={rest[at]: why for at, why in other.rejected.items()},
        parts={rest[at]: count for at, count in other.parts.items()},
    )

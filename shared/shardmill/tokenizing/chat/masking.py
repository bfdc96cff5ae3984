"""Tokenizes rendered conversations in one call, and turns their replies' places in the text into a mask."""

import re
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass

import numpy as np

from shardmill.base.documents import bounds_of, gather
from shardmill.base.errors import Rejected
from shardmill.tokenizing.chat.grammar import Grammar, ReplyRange
from shardmill.tokenizing.chat.masks import MaskRules, mask_faults
from shardmill.tokenizing.chat.probing import CALL, REPLY, RESULT, SYSTEM, USER, TemplateTraits
from shardmill.tokenizing.hugging_face import HuggingFaceTokenizer
from shardmill.tokenizing.tokenizer import Encoded, joined, mask_of

_SHORT = 80
_SPANNING = (
    "one token holds both a header's text and a reply's; use a template whose header ends in a control token"
)


@dataclass(slots=True)
class Rendered:
    text: str
    spans: list[ReplyRange]  # those that are trained
    flags: tuple[str, ...] = ()
    escaped: bool = False
    # Its markers are not those that the lane's rules were learned from, so it is held against them at once.
    unproved: bool = False
    ids: np.ndarray | None = None  # once it has been measured


class Masker:
    def __init__(self, tokenizer: HuggingFaceTokenizer, rules: MaskRules) -> None:
        self._tokenizer, self._rules, self._has_plain_ends = tokenizer, rules, not rules.ends
        self._known: dict[tuple[str, bool], list[int]] = {}

    def lengths(self, items: list[Rendered]) -> list[int]:
        """Each keeps its ids, so that none is tokenized twice."""
        if new := [item for item in items if item.ids is None]:
            count = self._tokenizer.marks.pattern.findall
            ids, bounds, _, literal = self._tokenize(new, [len(count(item.text)) for item in new])
            for at, (item, own) in enumerate(zip(new, np.split(ids, bounds[1:-1]), strict=True)):
                item.ids, item.escaped = own, at in literal
        return [len(item.ids) for item in items if item.ids is not None]

    def encode(self, rendered: dict[int, list[Rendered]], rejected: dict[int, Rejected]) -> Encoded:
        """Both are by position among the inputs. An input is kept with all its parts, or with none."""
        items, find = (
            [part for parts in rendered.values() for part in parts],
            self._tokenizer.marks.pattern.finditer,
        )
        marks = [list(map(re.Match.start, find(item.text))) for item in items]
        ids, bounds, controls, literal = self._tokenize(items, list(map(len, marks)))
        firsts, places, tokens = np.searchsorted(controls, bounds).tolist(), controls.tolist(), ids.data
        edges: list[int] = []
        late: dict[int, Rejected] = {}
        for at, (item, start) in enumerate(zip(items, bounds.tolist(), strict=False)):
            own = places[firsts[at] : firsts[at + 1]]
            try:
                edges += self._edges(item, marks[at], tokens, start, own, at in literal)
            except Rejected as rejection:
                late[at] = rejection.with_traceback(None)
        mask, lengths = mask_of(edges, len(ids)), np.diff(bounds)
        unproved = [at for at, item in enumerate(items) if item.unproved and at not in late]
        late |= self._faulty(ids, mask, bounds, np.array(unproved, int))
        positions = [position for position, parts in rendered.items() for _ in parts]
        if late:
            rejected = rejected | {positions[at]: why for at, why in late.items()}
            kept = np.flatnonzero([position not in rejected for position in positions])
            ids, mask = (gather(values, bounds[kept], bounds[kept + 1]) for values in (ids, mask))
            lengths = lengths[kept]
        flags = {(at, flag) for at, item in zip(positions, items, strict=True) for flag in item.flags}
        flagged = Counter(sorted(flag for at, flag in flags if at not in rejected))
        parts = {at: len(own) for at, own in rendered.items() if len(own) > 1 and at not in rejected}
        return Encoded(ids, mask, lengths, rejected, dict(flagged), parts=parts)

    def _faulty(
        self, ids: np.ndarray, mask: np.ndarray, bounds: np.ndarray, chosen: np.ndarray
    ) -> dict[int, Rejected]:
        """Those of the chosen documents that break the rules, found by halving."""
        if not len(chosen):
            return {}
        starts, stops = bounds[chosen], bounds[chosen + 1]
        own_ids, own_mask = gather(ids, starts, stops), gather(mask, starts, stops)
        if not (faults := mask_faults(own_ids, own_mask, bounds_of(stops - starts)[:-1], self._rules)):
            return {}
        if len(chosen) == 1:
            return {int(chosen[0]): Rejected("bad_markers", f"with its markers as they are, {faults[0][1]}")}
        first, second = (self._faulty(ids, mask, bounds, half) for half in np.array_split(chosen, 2))
        return first | second

    def _tokenize(
        self, items: list[Rendered], marks: list[int]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, set[int]]:
        """The ids, each text's bounds, the control tokens' positions, and which texts took the literal way."""
        tokenizer, texts = self._tokenizer, [item.text for item in items]
        literal = {at for at, item in enumerate(items) if item.escaped}
        known = {at: item.ids for at, item in enumerate(items) if item.ids is not None}
        encoded = tokenizer.fast.encode(
            ["" if at in literal or at in known else text for at, text in enumerate(texts)]
        )
        for at, own in known.items():
            encoded[at] = own
        ids, lengths = joined(encoded, tokenizer.dtype)
        bounds, controls = bounds_of(lengths), tokenizer.find_controls(ids)
        # Text that spells a control token only once it is normalized shows as one too many.
        counts = np.diff(np.searchsorted(controls, bounds))
        literal.update(np.flatnonzero(counts != marks).tolist())
        if unknown := sorted(literal - known.keys()):
            again = tokenizer.encode_markup([texts[at] for at in unknown])
            for at, own in zip(unknown, again, strict=True):
                encoded[at] = own
            ids, lengths = joined(encoded, tokenizer.dtype)
            bounds, controls = bounds_of(lengths), tokenizer.find_controls(ids)
        return ids, bounds, controls, literal

    def _edges(
        self, item: Rendered, marks: list[int], ids: memoryview, origin: int, places: list[int], literal: bool
    ) -> list[int]:
        """The first token of each trained run and the one after its last. `places` are the marks' tokens."""

        def lead_of(at: int) -> tuple[int, list[int]]:
            """The place of the last control token before `at`, and the ids of the text from there to `at`."""
            mark = bisect_left(marks, at) - 1
            since, token = (marks[mark], places[mark]) if mark >= 0 else (0, origin)
            return token, self._ids_of(item.text[since:at], literal)

        edges: list[int] = []
        if len(places) != len(marks):
            raise Rejected(
                "control_token_lost", "the tokenizer does not read each of the template's control tokens"
            )
        for header_end, start, stop in item.spans:
            last, first = places[bisect_left(marks, stop) - 1], origin
            if self._has_plain_ends:
                token, lead = lead_of(stop)
                last = token + self._tokenizer.count_within(lead, ids[token : token + len(lead) + 1])[0] - 1
            for at in (header_end,) if start == header_end else (header_end, start):
                token, lead = lead_of(at)
                count = len(lead)
                if ids[token : token + count].tolist() != lead:
                    count, blank = self._tokenizer.count_within(lead, ids[token:last])
                    if at == header_end and not blank:
                        raise Rejected("token_spans_header", _SPANNING)
                if token + count > first:
                    first = token + count
            edges += (first if first < last else last, last + 1)
        return edges

    def _ids_of(self, lead: str, literal: bool) -> list[int]:
        if (ids := self._known.get((lead, literal))) is None:
            tokenizer = self._tokenizer
            encoded = tokenizer.encode_markup([lead]) if literal else tokenizer.library.encode([lead], True)
            ids = encoded[0].tolist()
            if len(lead) <= _SHORT and len(self._known) < 10_000:
                self._known[lead, literal] = ids
        return ids


def mask_rules(tokenizer: HuggingFaceTokenizer, traits: TemplateTraits, grammar: Grammar) -> MaskRules:
    """Only sequences that start with a control token are used, since a reply may spell any other."""
    control = tokenizer.marks.pattern

    def forms(header: str) -> list[tuple[int, ...]]:
        """Its ids without the final white space, which a reply may merge with, and then with it."""
        if not (found := control.search(header)):
            return []
        alone, followed = (
            ids.tolist()
            for ids in tokenizer.library.encode(
                [header[found.start() :] + reply for reply in ("", "Yes")], True
            )
        )
        firm = list(alone)
        while firm[-1] not in tokenizer.controls.values() and not tokenizer.bytes_of(firm[-1]).strip():
            firm.pop()
        return [
            tuple(firm),
            tuple(alone),
            tuple(followed[: max(len(firm), tokenizer.count_within(alone, followed)[0])]),
        ]

    replies = [forms(header) for header in grammar.headers]
    never = [] if grammar.has_call_header else forms(grammar.user_header)
    if not grammar.has_inner_headers:
        never += [form for header in replies for form in header]
    starts = [
        (USER, REPLY),
        (SYSTEM, USER, REPLY),
        (REPLY,),
        (SYSTEM, REPLY),
        (RESULT, REPLY),
        (CALL, RESULT, REPLY),
    ]
    texts = [traits.probe(*turns, tools=tools) for turns in starts for tools in (False, True)]
    firsts = [control.match(text) for text in texts if text]
    return MaskRules(
        openings=tuple(sorted({tokenizer.controls[first[0]] for first in firsts if first}))
        if all(firsts)
        else (),
        headers=tuple(sorted(set(never))),
        before_replies=tuple(sorted(header[0] for header in replies))
        if all(replies) and not grammar.has_plain_results
        else (),
        ends=tuple(sorted(tokenizer.controls[end] for end in grammar.ends if not grammar.has_plain_ends)),
        inner_ends=tuple(sorted(tokenizer.controls[end] for end in grammar.inner_ends)),
    )

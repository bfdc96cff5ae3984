"""Encodes text that already has the chat template's markers. They become ids, and its replies are trained."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from shardmill.base.errors import Rejected
from shardmill.recipe.lane import Tokenizing
from shardmill.tokenizing.chat.conversation import Conversation
from shardmill.tokenizing.chat.encoder import ChatEncoder
from shardmill.tokenizing.chat.masking import Rendered
from shardmill.tokenizing.chat.parts import Outline
from shardmill.tokenizing.chat.probing import REPLY, SYSTEM, TOOL_USE, USER, word
from shardmill.tokenizing.text import is_unicode
from shardmill.tokenizing.tokenizer import Encoded, Tokenizer


class TemplatedEncoder(ChatEncoder):
    """Takes whole texts, or conversations whose last turn is the completion of those before it."""

    def __init__(self, tokenizer: Tokenizer, options: Tokenizing, split_at: int | None = None) -> None:
        super().__init__(tokenizer, options, split_at)
        self._grammar = grammar = self.default.grammar
        sample = self.default.traits.single_exchange() + grammar.appended
        self._end = self.tokenizer.marks.pattern.findall(sample[: grammar.spans(sample)[-1][2]])[-1]
        # Texts are often saved without the template's BOS, for the tokenizer to add.
        bos = tokenizer.files.tokens.get("bos", "")
        self._bos = bos if sample.startswith(bos) else ""
        self._asking, self._system_inside = self._user_markup()

    def encode(self, inputs: Sequence[Any]) -> Encoded:
        return self.encode_rendered(inputs)

    def render(self, given: str | Conversation, replies: int | None = None) -> Rendered:
        prompt, completion = ("", given) if isinstance(given, str) else _halves(given)
        text = (prompt + completion).lstrip() if self.rules.openings else prompt + completion
        if not is_unicode(text):
            raise Rejected("invalid_unicode", "a lone surrogate")
        if not text.startswith(self._bos):
            text = self._bos + text
        since = len(text) - len(completion)
        flags: tuple[str, ...] = ()
        spans, ended = self._grammar.spans(text), self._grammar.spans(text + self._end)
        if len(ended) > len(spans) and text[ended[-1][1] :].strip():
            text, spans = text + self._end, ended
            # A completion is whole by definition, but a text may have been cut short.
            flags = () if prompt or self._grammar.appended else ("end_token_added",)
        if not ended:
            header = next(iter(self._grammar.headers))
            raise Rejected("not_templated", f"no reply opens with the template's {header!r}")
        spans = [(header, max(start, since), stop) for header, start, stop in spans if stop > since]
        if not spans:
            raise Rejected("no_reply", broken=False)
        return Rendered(text, spans[-1:] if self.options.train_on == "last" else spans, flags, unproved=True)

    def outline(self, given: str | Conversation) -> Outline:
        """Its turns are what comes before the first user's turn, and then each exchange's prompt and replies."""
        whole = self.render(given)
        text, starts = whole.text, [span[0] for span in whole.spans]
        cuts = self._exchanges(text)
        firsts = [bisect_left(starts, cut) for cut in cuts] + [len(starts)]

        def render(turns: list[int], first: int) -> Rendered:
            start, last = cuts[turns[1] // 2], turns[-1] // 2 - 1
            spans, skipped = whole.spans[firsts[first // 2 - 1] : firsts[last + 1]], start - cuts[0]
            stop = spans[-1][2] if last + 1 < len(cuts) else len(text)
            moved = [(header - skipped, begin - skipped, end - skipped) for header, begin, end in spans]
            return Rendered(text[: cuts[0]] + text[start:stop], moved, whole.flags, unproved=True)

        trained = [2 * at + 2 for at in range(len(cuts)) if firsts[at] < firsts[at + 1]]
        return Outline(["system", *["user", "assistant"] * len(cuts)], trained, render)

    def _exchanges(self, text: str) -> list[int]:
        """Where each begins. A text is one exchange if its system prompt cannot be taken from its first turn."""
        replies, cuts, since = self._grammar.spans(text), list[int](), 0
        for header, _, stop in replies:
            if found := self._asking.search(text, since, header):
                cuts.append(found.start())
            # The token that ends a reply may be the one that opens the user's turn.
            since = stop - len(found[0]) if (found := self._asking.search(text, header, stop)) else stop
        opening = text[cuts[0] : replies[0][0]] if cuts else ""
        return cuts if opening and not (self._system_inside and self._system_inside in opening) else [0]

    def _user_markup(self) -> tuple[re.Pattern[str], str]:
        """What opens a user's turn and no tool's result, and what marks a system prompt inside such a turn."""
        traits, grammar = self.default.traits, self._grammar
        talk = traits.probe(USER, REPLY, USER, REPLY) + grammar.appended
        if not (spans := grammar.spans(talk)) or word(2) not in talk:
            return re.compile("(?!)"), ""
        header = talk[spans[0][2] : talk.index(word(2))].lstrip()
        header = header or talk[talk.index(word(1)) + len(word(1)) : talk.index(word(2))].lstrip()

        def before(text: str, turn: int) -> str:
            """What stands between the header and a turn's text, if the header opens that turn."""
            lead = text.partition(word(turn))[0].rpartition(word(turn - 1, "call0"))[2]
            return lead.rpartition(header)[2].strip() if header in lead and word(turn) in text else ""

        result = before(traits.probe(*TOOL_USE, tools=True), 2)
        unless = rf"(?!\s*{re.escape(result)})" if result else ""
        return re.compile(re.escape(header) + unless), before(traits.probe(SYSTEM, USER, REPLY), 0)


def _halves(conversation: Conversation) -> tuple[str, str]:
    *prompt, completion = conversation.messages
    if conversation.tools or any(
        m.keys() & {"tool_calls", "reasoning_content"} for m in conversation.messages
    ):
        raise Rejected("not_templated", "it has tools, calls or reasoning outside its text")
    if completion.get("weight") == 0:
        raise Rejected("no_reply", broken=False)
    return "".join(message["content"] for message in prompt), completion["content"]

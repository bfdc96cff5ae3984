"""Learns, from a few skeletons, the text that opens and ends a reply under a template.

Users' text is escaped, so that text is only ever the template's own, and one rendering is enough to find
the replies. What is learned is a guess until `map_replies` has proved it for a conversation's shape: every
turn and tool call must be rendered, every part of a reply must be trained, and no other turn's text may.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from shardmill.base.errors import Rejected, ShardmillError
from shardmill.tokenizing.chat.conversation import Message
from shardmill.tokenizing.chat.probing import (
    CALL,
    REPLY,
    RESULT,
    SYSTEM,
    THINKING,
    TOOL,
    TOOL_USE,
    USER,
    TemplateTraits,
    Turn,
    skeleton,
    word,
)
from shardmill.tokenizing.chat.template import TemplateFailure
from shardmill.tokenizing.controls import Strings

# Where a reply's header ends, where its trained text begins, and where the token that ends it ends.
ReplyRange = tuple[int, int, int]


class Grammar:
    def __init__(self, traits: TemplateTraits, controls: Strings, eos: str | None) -> None:
        self._traits, self._control = traits, controls.pattern
        self._unit = re.compile(rf"{controls.pattern.pattern}|</?\w+>|\w+|.", re.DOTALL)
        self.headers: dict[str, str] = {}  # each with what the generation prompt adds to it
        self.ends: set[str] = set()
        self.appended = ""  # follows the last reply, where the template ends it with nothing
        self.user_header = ""
        self.forgeable: set[str] = set()  # plain text that marks turns, which users' text must not spell
        self.has_plain_ends = self.has_plain_results = False
        self._after_call: str | None = None
        self._call_end = self._plain_end = self._plain_result = self._call_header = ""
        self._not_replies: list[str] = []
        single = self._single()
        self._learn_ends(single, eos)
        self._learn_header()
        if "tool_calls" not in traits.lacks:
            self._learn_calls()
            self._learn_results()
        # Reasoning and answer may be messages of their own, and the model writes the header between them.
        inside = _between(traits.probe(USER, THINKING), word(1, "reasoning"), word(1)) or ""
        self.has_call_header = bool(self._call_header)
        self.has_inner_headers = self.has_call_header or any(header in inside for header in self.headers)
        self._inner_header_ends = {end for end in self.ends if self.has_inner_headers and end in inside}
        self.inner_ends = self._inner_header_ends | {e for e in self.ends if self._call_header.startswith(e)}
        self.forgeable |= {header.strip() for header in self.headers if not self._control.search(header)}
        self._compile()

    def closing(self, last: Message) -> str:
        """What follows the rendering, where the template leaves its last reply open."""
        return self._after_call if self._after_call is not None and "tool_calls" in last else self.appended

    def spans(self, text: str) -> list[ReplyRange]:
        spans, at, opening, ending = [], 0, self._opening.search, self._ending.search
        while (header := opening(text, at)) and (end := ending(text, header.end())):
            at = end.end()
            spans.append((header.start(header.lastindex or 0), header.end(), at))
        return spans

    def searched(self) -> set[str]:
        """Each run of fixed text that `spans` looks for, under a template with no plain ends or results."""
        headers = {header + prompted for header, prompted in self.headers.items()}
        bare = {header.lstrip() for header in self.headers}
        return {*headers, *bare, *self.ends, *self._not_replies, self._call_header}

    def _single(self) -> str:
        try:
            text = self._traits.single_exchange()
        except TemplateFailure as failure:
            raise _refusal(f"it fails on a question and an answer ({failure})") from None
        if _between(text, word(0), word(1)) is None:
            raise _refusal("it does not write the text of a question and then of its answer")
        return text

    def _learn_ends(self, single: str, eos: str | None) -> None:
        tail = _after(single, word(1))
        gap = _between(self._traits.probe(USER, REPLY, USER, REPLY), word(1), word(2)) or ""
        shared = self._control.findall(self._common([gap, tail]))
        # Some templates end with a generation prompt whether asked or not.
        always_prompts = len(shared) > 1 and tail == _between(single, word(0), word(1))
        # Others end by opening one more turn, with the token that opens every turn.
        following = self._control.match(tail, len(self._common([gap, tail])))
        earlier = single.partition(word(1))[0]
        if (
            len(shared) > 1
            and following
            and shared[-2] + shared[-1] in earlier
            and shared[-1] + following[0] in earlier
        ):
            self.ends.add(shared[0 if always_prompts else -2])
        elif shared:
            self.ends.add(shared[0 if always_prompts else -1])
        else:
            later = _between(self._traits.probe(USER, REPLY, SYSTEM, USER, REPLY), word(1), word(2)) or ""
            self.ends.update(
                found[0] for text in (gap, later) if (found := self._control.match(text.lstrip()))
            )
            self.ends.update(self._control.findall(tail)[:1])
            if not self._control.search(tail):
                if tail.strip():
                    raise _refusal(
                        f"it ends a reply with {tail.strip()[:40]!r}, which is not a control token"
                    )
                if not eos or not self._control.fullmatch(eos):
                    raise _refusal(
                        "no control token ends a reply, and the tokenizer names no EOS to end it with"
                    )
                self.appended = eos
                self.ends.add(eos)
                if gap.strip() and gap[0].isspace() and not self._control.search(gap):
                    # Nothing but the white space before the next turn's name ends a reply.
                    self.has_plain_ends, name = True, gap.strip()
                    self._plain_end = f"{re.escape(gap.partition(name)[0])}(?={re.escape(name)})"
                    self.forgeable.add(name)
        self.user_header = next((gap.partition(end)[2] for end in sorted(self.ends) if end in gap), "")

    def _learn_header(self) -> None:
        asked, prompt = (_after(self._traits.probe(USER, prompt=on), word(0)) for on in (False, True))
        replies = [(REPLY,), (REPLY, USER, REPLY), (THINKING,)]
        replies += [] if "tool_calls" in self._traits.lacks else [TOOL_USE[1:]]
        gaps = [self._gap(0, USER, *turns) for turns in replies]
        whole = self._common(filter(None, gaps))
        closing = self._common([asked, whole])
        # The header stops where the generation prompt does. Without one, it is all that comes before every reply.
        prompted = self._common([prompt, whole])
        if prompted.strip() and (prompt != asked or not whole[len(prompted) :].strip()):
            whole = prompted
        header = whole[len(closing) :] if whole[len(closing) :].strip() else whole
        for end in self.ends:
            header = header.removeprefix(end) or header
        if not header.strip():
            raise _refusal("nothing but white space stands between a question and its answer")
        self.headers[header] = prompt[len(whole) :] if prompt.startswith(whole) else ""

    def _learn_calls(self) -> None:
        probe = self._traits.probe
        text = probe(*TOOL_USE, tools=True)
        gap = _between(text, word(1, "call0"), word(2)) or ""
        if not any(end in gap for end in self.ends):
            tail = _after(probe(USER, CALL, tools=True), word(1, "call0"))
            shared = self._common([gap, tail])
            unended = self.appended or any(end in tail for end in self.ends)
            if unended and (following := self._control.search(gap, len(shared))):
                self._call_end = following[0]
                self._after_call = following[0] if self.appended else None
            elif inside := self._control.findall(shared):
                self._call_end, self._after_call = inside[-1], ""
            self.ends.update(filter(None, [self._call_end]))
        # A call may be a message of its own, after the reply's text and an end token.
        beside = (
            _between(probe(USER, CALL._replace(content=True), tools=True), word(1), word(1, "name0")) or ""
        )
        marks = list(self._control.finditer(beside))
        if len(marks) > 1 and marks[0][0] in self.ends and not any(h in beside for h in self.headers):
            self._call_header = beside[marks[0].start() : marks[1].end()]

    def _learn_results(self) -> None:
        probe = self._traits.probe
        gaps = [self._gap(2, USER, CALL, RESULT, *turns) for turns in ((REPLY,), (THINKING,), TOOL_USE[1:])]
        whole = self._common(filter(None, gaps))
        marks = list(self._control.finditer(whole))
        if not whole.strip() or any(header in whole for header in self.headers):
            return
        if not marks and self._call_end:
            # The results stand inside the reply's turn, and plain text closes them.
            self.has_plain_results = True
            self._plain_result = rf"(?<={re.escape(self._call_end)})(?s:.*?){re.escape(whole)}()"
            self.forgeable.add(whole.strip())
            return
        # The reply follows the token that closes the results, unless another result does.
        prompt = _after(probe(USER, CALL, RESULT, tools=True, prompt=True), word(2))
        header = whole[marks[-1].start() :] if marks else whole
        if header in _after(probe(USER, REPLY), word(0)) and self._common([prompt, whole]).strip():
            header = whole = self._common([prompt, whole])  # that token alone says too little
        self.headers[header] = prompt[len(whole) :] if prompt.startswith(whole) else ""
        two = probe(USER, CALL._replace(calls=2), RESULT, RESULT, REPLY, tools=True)
        between = _after(_between(two, word(2), word(3)) or "", header)
        self._not_replies = self._control.findall(between)[:1]

    def _gap(self, at: int, *turns: Turn) -> str:
        """The text from the turn at `at` to the first word of the reply after it."""
        text = self._traits.probe(*turns, tools=CALL in turns)
        rest = _after(text, word(at))
        found = re.search(rf"zq{at + 1}[a-z]", rest)
        return rest[: found.start()] if found else ""

    def _common(self, texts: Iterable[str]) -> str:
        """The prefix that the texts share, in whole tags and words."""
        shared = []
        for units in zip(*map(self._unit.findall, texts), strict=False):
            if len(set(units)) > 1:
                break
            shared.append(units[0])
        return "".join(shared)

    def _compile(self) -> None:
        unless = "".join(rf"(?!\s*{re.escape(text)})" for text in self._not_replies)
        openings = []
        for header, prompted in self.headers.items():
            # As much of the generation prompt as the reply starts with is given to the model, not learned.
            given = ""
            for unit in reversed(self._unit.findall(prompted)):
                given = f"(?:{re.escape(unit)}{given})?"
            openings.append(f"{re.escape(header)}{unless}({given})")
        self._opening = re.compile("|".join(filter(None, [*openings, self._plain_result])))
        goes_on = rf"(?!\s*(?:{'|'.join(re.escape(header.lstrip()) for header in self.headers)}))"
        endings = [
            re.escape(end)
            + (goes_on if end in self._inner_header_ends else "")
            + (f"(?!{re.escape(self._call_header[len(end) :])})" if self._call_header.startswith(end) else "")
            for end in sorted(self.ends)
        ]
        self._ending = re.compile("|".join(filter(None, [*endings, self._plain_end])))


def _after(text: str, start: str) -> str:
    return text.partition(start)[2]


def _between(text: str, start: str, stop: str) -> str | None:
    gap, found, _ = _after(text, start).partition(stop)
    return gap if found else None


def _refusal(why: str) -> ShardmillError:
    return ShardmillError(
        f"Replies cannot be masked exactly under this chat template: {why}. Name another in `tokenizer.chat_template`."
    )


_WORD = re.compile(r"zq(\d+)(content|reasoning|call\d+)z")
_INLINE = "set `unsupported: inline` on the lane to write {} as text, or use a template that has {}"


@dataclass(frozen=True)
class ReplyMap:
    owners: tuple[int, ...]  # for each span, the message that it belongs to, or -1 for a turn that none wrote
    # What the template leaves out of replies, by its own design: the message, "reasoning" or "content", and
    # whether it would write that if the conversation ended there.
    omitted: tuple[tuple[int, str, bool], ...]
    omits_tools: bool


def map_replies(turns: tuple[Turn, ...], tools: bool, traits: TemplateTraits, grammar: Grammar) -> ReplyMap:
    """Raises `Rejected` for a shape that the template cannot express, or whose replies cannot be found."""
    if "tool_calls" in traits.lacks and any(turn.calls for turn in turns):
        raise Rejected("template_lacks_tool_calls", _INLINE.format("them", "them"), broken=False)
    if "system" in traits.lacks and turns[0].role == "system" and turns[0].content:
        raise Rejected("template_lacks_system", _INLINE.format("the prompt", "one"), broken=False)
    try:
        stand_in = skeleton(turns, tools)
        text = traits.render(stand_in) + grammar.closing(stand_in.messages[-1])
    except TemplateFailure as failure:
        raise Rejected("template_error", str(failure)) from None
    words = [(found.start(), int(found[1]), found[2]) for found in _WORD.finditer(text)]
    omitted = tuple(
        (at, part, traits.shows_when_last(turns[at], part, turns[at - 1].role == "tool", tools))
        for at, part in _omissions(turns, {(at, part) for _, at, part in words})
    )
    order = [at for _, at, _ in words if turns[at].role != "system"]
    if order != sorted(order):
        raise Rejected("template_reorders_turns", "it moves part of a turn past a later one", broken=False)
    owners, inside, places = [], 0, [place for place, _, _ in words]
    for _, start, stop in grammar.spans(text):
        held = [at for _, at, _ in words[bisect_left(places, start) : bisect_left(places, stop)]]
        if not held and any(turn.calls for turn in turns):  # some templates add an empty reply after a call
            owners.append(-1)
            continue
        if len(set(held)) != 1 or turns[held[0]].role != "assistant":
            raise _unclear(turns)
        owners.append(held[0])
        inside += len(held)
    if inside != sum(turns[at].role == "assistant" for _, at, _ in words):
        raise _unclear(turns)
    return ReplyMap(tuple(owners), omitted, tools and TOOL not in text)


def _omissions(turns: tuple[Turn, ...], rendered: set[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    for at, turn in enumerate(turns):
        if any((at, f"call{number}") not in rendered for number in range(turn.calls)):
            raise Rejected("template_drops_tool_call", f"of the {turn.calls} in turn {at + 1}", broken=False)
        if turn.reasoning and (at, "reasoning") not in rendered:
            yield at, "reasoning"
        if turn.content and (at, "content") not in rendered:
            if not turn.calls:
                raise Rejected("template_drops_turn", f"turn {at + 1}, the {turn.role}'s", broken=False)
            yield at, "content"


def _unclear(turns: tuple[Turn, ...]) -> Rejected:
    roles = ", ".join(turn.role for turn in turns[:12])
    return Rejected(
        "replies_not_found",
        f"the template does not open and end each reply with tokens of its own in: {roles}",
    )

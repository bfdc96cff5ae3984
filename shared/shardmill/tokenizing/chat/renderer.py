"""Renders one conversation under a template, and finds the replies that are trained in its text."""

from collections.abc import Callable
from typing import Any

from shardmill.base.errors import Rejected
from shardmill.recipe.lane import Tokenizing
from shardmill.tokenizing.chat.conversation import END_THINK, IN_TAGS, THINK, Conversation, Message, inlined
from shardmill.tokenizing.chat.grammar import Grammar, ReplyMap, map_replies
from shardmill.tokenizing.chat.masking import Rendered, mask_rules
from shardmill.tokenizing.chat.probing import TemplateTraits, Turn
from shardmill.tokenizing.chat.reasoning import as_template_takes, with_reasoning
from shardmill.tokenizing.chat.template import Template, TemplateFailure
from shardmill.tokenizing.controls import NONCE, Strings, unescape
from shardmill.tokenizing.hugging_face import HuggingFaceTokenizer
from shardmill.tokenizing.text import disallowed_controls, is_unicode
from shardmill.tokenizing.tokenizer import SPELLS_CONTROL_TOKENS

# The flag for each thing that a template may have no place for.
_OMISSIONS = {
    "reasoning": "template_omits_reasoning",
    "tool_calls": "template_omits_text_beside_call",
    "tools": "template_omits_tool_definitions",
}


def cached(cache: dict[Any, Any], key: Any, make: Callable[[], Any]) -> Any:
    """Remembers a rejection too."""
    if (value := cache.get(key)) is None:
        try:
            value = make()
        except Rejected as rejection:
            value = rejection.with_traceback(None)
        if len(cache) >= 2_000:
            cache.clear()
        cache[key] = value
    if isinstance(value, Rejected):
        raise Rejected(*value.args)
    return value


class Renderer:
    """One template with one set of variables, and all that was learned by probing it."""

    def __init__(self, tokenizer: HuggingFaceTokenizer, options: Tokenizing, template: Template) -> None:
        self.traits = traits = TemplateTraits(template)
        self.grammar = Grammar(traits, tokenizer.marks, tokenizer.files.tokens.get("eos"))
        self.rules = rules = mask_rules(tokenizer, traits, self.grammar)
        reserved = [tokenizer.controls[end] for end in self.grammar.ends]
        reserved += [header[0] for header in rules.headers + rules.before_replies]
        # A template that splits replies at the tags must not find them in users' text, tokens or not.
        tags = {THINK, END_THINK} - tokenizer.controls.keys() if traits.knows_tags else set()
        plain = self.grammar.forgeable | tags
        self._inlines, self._last_only = options.unsupported == "inline", options.train_on == "last"
        self.markup = Strings([*tokenizer.controls, *plain])
        disallowed = disallowed_controls(tokenizer, options.allow_tokens, reserved)
        self._markup_in_replies = Strings([*disallowed.strings, *plain])
        # What `inline` writes becomes tokens, but for tags at which the template would cut the reply.
        hidden = Strings([THINK, END_THINK] if traits.knows_tags else [])
        self._tags = hidden.escape(THINK), hidden.escape(END_THINK)
        self._find_tokens = Strings({*tokenizer.template_tokens.strings} - {THINK, END_THINK}).pattern.findall
        self._plans: dict[tuple[Any, ...], ReplyMap | Rejected] = {}

    def render(self, given: Conversation, replies: int | None) -> Rendered | None:
        given, replies = as_template_takes(given, self.traits), 1 if self._last_only else replies
        conversation = self._escape(given)
        if not self._inlines:
            return self._render(conversation, replies)
        try:
            rendered = self._render(inlined(conversation, self.traits.lacks, self._tags), replies)
            lacks = {lack for lack, flag in _OMISSIONS.items() if rendered and flag in rendered.flags}
            if not lacks:
                return rendered
        except Rejected as rejection:
            if rejection.broken:
                raise
            lacks = {"tool_calls"}
        # The template has a place for such things, but not as they stand in this conversation.
        return self._render(inlined(conversation, self.traits.lacks | lacks, self._tags), replies)

    def _escape(self, conversation: Conversation) -> Conversation:
        """Escapes the markup that the conversation spells, so that a rendering's markers are the template's own."""
        messages = []
        for message in conversation.messages:
            markup = self._markup_in_replies if message["role"] == "assistant" else self.markup
            messages.append(
                {
                    key: value if key in ("role", IN_TAGS) else _escaped(value, markup)
                    for key, value in message.items()
                }
            )
        return Conversation(messages, *_escaped([conversation.tools, conversation.variables], self.markup))

    def _render(self, conversation: Conversation, replies: int | None) -> Rendered | None:
        plan, messages = self._plan(conversation), conversation.messages
        first, last = _first_trained(messages, replies), len(messages) - 1
        omitted = {"tools"} if plan.omits_tools else set()
        adds_reasoning = False
        for at, part, shown_when_last in plan.omitted:
            if at >= first and "weight" not in messages[at]:
                if shown_when_last and at < last:
                    return None
                if (at, part) == (last, "reasoning") and self.traits.reasons_in_tags:
                    adds_reasoning = True
                else:
                    omitted.add("reasoning" if part == "reasoning" else "tool_calls")
        flags = tuple(_OMISSIONS[lack] for lack in omitted) if omitted else ()
        try:
            text = self.traits.render(conversation) + self.grammar.closing(messages[-1])
        except TemplateFailure as failure:
            raise Rejected("template_error", str(failure)) from None
        if (conversation.tools or conversation.variables) and not is_unicode(text):
            raise Rejected("invalid_unicode", "a lone surrogate")
        spans = self.grammar.spans(text)
        if adds_reasoning and len(spans) == len(plan.owners):
            reply = spans[plan.owners.index(last)]
            text = with_reasoning(text, reply, messages[last]["reasoning_content"].strip())
            spans = self.grammar.spans(text)
        if len(spans) != len(plan.owners):
            raise Rejected("replies_not_found", "the template's markup depends on this conversation's text")
        owned = zip(spans, plan.owners, strict=True)
        spans = [span for span, at in owned if at >= first and "weight" not in messages[at]]
        if not spans:
            raise Rejected("no_reply", broken=False)
        escaped = NONCE in text.lower()
        if escaped and len(self._find_tokens(unescape(text))) > len(self._find_tokens(text)):
            flags += (SPELLS_CONTROL_TOKENS,)
        return Rendered(text, spans, flags, escaped)

    def _plan(self, conversation: Conversation) -> ReplyMap:
        turns, tools = tuple(map(_turn, conversation.messages)), bool(conversation.tools)
        return cached(
            self._plans, (turns, tools), lambda: map_replies(turns, tools, self.traits, self.grammar)
        )


def _escaped(value: Any, strings: Strings) -> Any:
    if isinstance(value, str):
        return strings.escape(value)
    if isinstance(value, dict):
        return {_escaped(key, strings): _escaped(item, strings) for key, item in value.items()}
    return [_escaped(item, strings) for item in value] if isinstance(value, list | tuple) else value


def _turn(message: Message) -> Turn:
    content, calls = message["content"], len(message.get("tool_calls", ()))
    has_content = bool(content.strip() if calls else content)
    has_reasoning = bool(message.get("reasoning_content", "").strip())
    return Turn(message["role"], has_content, has_reasoning, calls, IN_TAGS in message)


def _first_trained(messages: list[Message], replies: int | None) -> int:
    if replies is None:
        return 0
    return [at for at, message in enumerate(messages) if message["role"] == "assistant"][-replies]

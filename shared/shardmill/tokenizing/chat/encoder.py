"""Encodes conversations under the chat template, with a mask on the replies."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from shardmill.base.errors import Rejected, ShardmillError
from shardmill.recipe.lane import Tokenizing
from shardmill.tokenizing.chat.conversation import Conversation
from shardmill.tokenizing.chat.masking import Masker, Rendered
from shardmill.tokenizing.chat.parts import Outline, parts_of
from shardmill.tokenizing.chat.plain import PlainEncoder
from shardmill.tokenizing.chat.renderer import Renderer, cached
from shardmill.tokenizing.chat.template import Template
from shardmill.tokenizing.text import with_markup
from shardmill.tokenizing.tokenizer import Encoded, Tokenizer

# Where no length bounds the parts, each holds all earlier turns, and their sum grows with the square.
MOST_PARTS = 500
_FREE_TEXT = "Some text."


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, options: Tokenizing, split_at: int | None = None) -> None:
        self.tokenizer, self.options = with_markup(tokenizer, "A chat lane"), options
        self._split_at = split_at
        files = tokenizer.files
        self.default = self._for_tools = Renderer(self.tokenizer, options, Template(files, files.template))
        self.rules = self.default.rules
        if files.tool_template:
            self._for_tools = Renderer(self.tokenizer, options, Template(files, files.tool_template))
            self.rules = self.rules.merged(self._for_tools.rules)
        self._masker = Masker(self.tokenizer, self.rules)
        self._renderers: dict[Any, Renderer | Rejected] = {}
        self.plain = PlainEncoder(self.tokenizer, self.default, split_at)

    def encode(self, inputs: Sequence[Any]) -> Encoded:
        return self.plain.encode(inputs, self.encode_rendered)

    def encode_rendered(self, inputs: Sequence[Any]) -> Encoded:
        """Runs the template on each."""
        whole, parts, rejected = {}, {}, {}
        for position, given in enumerate(inputs):
            try:
                whole[position] = self.render(given)
            except Rejected as rejection:
                rejected[position] = rejection.with_traceback(None)
        if self._split_at:
            self._masker.lengths([rendered for rendered in whole.values() if rendered])
        for position, rendered in whole.items():
            try:
                is_one = rendered and (not self._split_at or self._fits(rendered))
                parts[position] = [rendered] if rendered and is_one else self._parts(inputs[position])
            except Rejected as rejection:
                rejected[position] = rejection.with_traceback(None)
        return self._masker.encode(parts, rejected)

    def render(self, conversation: Conversation, replies: int | None = None) -> Rendered | None:
        """Trains the last so many `replies`, or all. None where the template leaves out some of an earlier one."""
        renderer = self._for_tools if conversation.tools else self.default
        if not conversation.variables:
            return renderer.render(conversation, replies)
        # A variable such as `enable_thinking` changes the generation prompt, and so what is trained.
        template = renderer.traits.template
        switches = {
            name: _switch(value) for name, value in conversation.variables.items() if template.reads(name)
        }
        rendered = cached(
            self._renderers, (renderer, repr(switches)), lambda: self._renderer(template, switches)
        ).render(conversation, replies)
        if rendered:
            rendered.unproved = True
            if len(switches) < len(conversation.variables):
                rendered.flags += ("template_omits_variables",)
        return rendered

    def outline(self, conversation: Conversation) -> Outline:
        messages = conversation.messages
        roles = [message["role"] for message in messages]
        trained = [
            at for at, role in enumerate(roles) if role == "assistant" and "weight" not in messages[at]
        ]

        def render(turns: list[int], first: int) -> Rendered | None:
            part = Conversation([messages[at] for at in turns], conversation.tools, conversation.variables)
            return self.render(part, roles[first : turns[-1] + 1].count("assistant"))

        return Outline(roles, trained[-1:] if self.options.train_on == "last" else trained, render)

    def _fits(self, rendered: Rendered) -> bool:
        return self._masker.lengths([rendered])[0] <= (self._split_at or 0)

    def _parts(self, given: Any) -> list[Rendered]:
        if self._split_at:
            return list(parts_of(self.outline(given), self._fits))
        if len(parts := list(islice(parts_of(self.outline(given), None), MOST_PARTS + 1))) > MOST_PARTS:
            raise ShardmillError(
                f"The conversation that begins {given.as_text()[:60]!r} has over {MOST_PARTS} replies whose reasoning "
                "the template leaves out of later turns, so each needs a document with all the turns before it. Set "
                "`long: split` on the set to bound those, or `reasoning: strip` or `train_on: last` on the lane."
            )
        return parts

    def _renderer(self, template: Template, variables: dict[str, Any]) -> Renderer:
        try:
            return Renderer(self.tokenizer, self.options, template.given(variables))
        except ShardmillError as error:
            raise Rejected("template_error", str(error)) from None


def _switch(value: Any) -> Any:
    """A variable with its free text replaced, so that rows which differ only in that are probed once."""
    if isinstance(value, dict):
        return {key: _switch(item) for key, item in value.items()}
    if isinstance(value, list):
        if value and isinstance(first := value[0], dict):  # records, such as `documents`
            return [
                {
                    key: _FREE_TEXT if isinstance(item, str | int) else _switch(item)
                    for key, item in first.items()
                }
            ]
        return list(map(_switch, value))
    is_word = (
        not isinstance(value, str)
        or not value
        or (len(value) <= 20 and value.replace("-", "_").isidentifier())
    )
    return value if is_word else _FREE_TEXT

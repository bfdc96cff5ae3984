"""Finds how a template wants its messages, and what it has no place for, by rendering skeletons.

A skeleton is a stand-in conversation whose every part is a unique word.
"""

import itertools
import json
from typing import Any, NamedTuple

from shardmill.base.errors import ShardmillError
from shardmill.tokenizing.chat.budget import OverBudget
from shardmill.tokenizing.chat.conversation import END_THINK, IN_TAGS, THINK, Conversation, Message
from shardmill.tokenizing.chat.template import Template, TemplateFailure


class Turn(NamedTuple):
    """All of a message that shapes its rendering, apart from its text."""

    role: str
    content: bool = True
    reasoning: bool = False
    calls: int = 0
    in_tags: bool = False  # its reasoning is given in its text


SYSTEM, USER, REPLY, RESULT = Turn("system"), Turn("user"), Turn("assistant"), Turn("tool")
THINKING, CALL = Turn("assistant", reasoning=True), Turn("assistant", content=False, calls=1)
TOOL = "zqtoolz"


def word(turn: int, part: str = "content") -> str:
    return f"zq{turn}{part}z"


def skeleton(turns: tuple[Turn, ...], tools: bool = False) -> Conversation:
    messages: list[Message] = []
    for at, turn in enumerate(turns):
        message: Message = {"role": turn.role, "content": word(at) if turn.content else ""}
        if turn.reasoning:
            message["reasoning_content"] = word(at, "reasoning")
        if turn.in_tags:
            message[IN_TAGS] = THINK
        if turn.calls:
            message["tool_calls"] = [_call(at, number) for number in range(turn.calls)]
        messages.append(message)
    parameters = {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "A key."}},
        "required": ["key"],
    }
    tool = {
        "type": "function",
        "function": {"name": TOOL, "description": "A tool.", "parameters": parameters},
    }
    return Conversation(messages, [tool] if tools else None)


def _call(at: int, number: int) -> dict[str, Any]:
    function = {"name": word(at, f"name{number}"), "arguments": {"key": word(at, f"call{number}")}}
    return {"type": "function", "function": function}


TOOL_USE = (USER, CALL, RESULT, REPLY)


class TemplateTraits:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.lacks: set[str] = set()
        # Some templates for tool use fail without a list of tools.
        self._needs_tools = self._renumbers = self.call_ids = self.json_arguments = False
        self._needs_tools = not self.probe(USER, REPLY) and bool(self.probe(USER, REPLY, tools=True))
        for self.call_ids, self.json_arguments in itertools.product((False, True), repeat=2):
            text = self.probe(*TOOL_USE, tools=True)
            # A template that prints a mapping as Python does was written for strings.
            if (
                word(1, "call0") in text
                and word(2) in text
                and "{'key': " + repr(word(1, "call0")) not in text
            ):
                break
        else:
            self.call_ids = self.json_arguments = False
            self.lacks.add("tool_calls")
        if self.call_ids:
            other_id = skeleton(TOOL_USE, tools=True)
            other_id.messages[1]["tool_calls"][0]["id"] = "call_of_another_length"
            self._renumbers = not self._attempt(other_id)
        if word(0) not in self.probe(SYSTEM, USER, REPLY):
            self.lacks.add("system")
        if TOOL not in self.probe(USER, REPLY, tools=True):
            self.lacks.add("tools")
        self._learn_reasoning()
        self._shown: dict[tuple[Turn, bool, bool], str] = {}

    def _learn_reasoning(self) -> None:
        def last_reply(turn: Turn) -> str:
            return self.probe(USER, turn).partition(word(0))[2]

        tagged = last_reply(THINKING._replace(in_tags=True))
        self.knows_tags = THINK in self.template.source or END_THINK in self.template.source
        self.takes_key = word(1, "reasoning") in last_reply(THINKING)
        # A template that does not look for the tags may write a block of its own before them.
        self.takes_tags = (
            self.knows_tags
            and word(1, "reasoning") in tagged
            and tagged.count(END_THINK) == 1 >= tagged.count(THINK)
        )
        lone = skeleton((USER, THINKING._replace(in_tags=True)), self._needs_tools)
        lone.messages[1][IN_TAGS] = ""
        self.reads_closing_tag = self._attempt(lone).partition(word(0))[2] == tagged
        # Whether its model reasons between the tags, which a generation prompt that closes them rules out.
        prompt = self.probe(USER, prompt=True).partition(word(0))[2]
        self.reasons_in_tags = self.knows_tags and END_THINK not in prompt
        if not (self.takes_key or self.takes_tags or self.reasons_in_tags):
            self.lacks.add("reasoning")

    def shows_when_last(self, reply: Turn, part: str, after_result: bool, tools: bool) -> bool:
        """Whether a part of a reply, such as its reasoning, is written where the conversation ends with it."""
        turns = (*(TOOL_USE[:-1] if after_result else (USER,)), reply)
        if (key := (reply, after_result, tools)) not in self._shown:
            self._shown[key] = self.probe(*turns, tools=tools)
        return word(len(turns) - 1, part) in self._shown[key] or (
            part == "reasoning" and self.reasons_in_tags
        )

    def render(self, conversation: Conversation, prompt: bool = False) -> str:
        messages = self._spoken(conversation.messages)
        return self.template.render(messages, conversation.tools, prompt, conversation.variables)

    def probe(self, *turns: Turn, tools: bool = False, prompt: bool = False) -> str:
        """A skeleton's rendering, or nothing if the template refuses it."""
        return self._attempt(skeleton(turns, tools or self._needs_tools), prompt)

    def single_exchange(self) -> str:
        return self.render(skeleton((USER, REPLY), self._needs_tools))

    def _attempt(self, conversation: Conversation, prompt: bool = False) -> str:
        try:
            return self.render(conversation, prompt)
        except TemplateFailure as failure:
            if isinstance(failure.__context__, OverBudget):
                raise ShardmillError(
                    f"The chat template cannot be used: on a short conversation {failure}. "
                    "Name another in `tokenizer.chat_template`."
                ) from None
            return ""

    def _spoken(self, messages: list[Message]) -> list[Message]:
        spoken: list[Message] = []
        waiting: list[tuple[Any, dict[str, Any]]] = []  # calls that have no result yet, by the record's ids
        numbers = itertools.count(1)
        for original in messages:
            spoken.append(message := dict(original))
            if IN_TAGS in message:
                thought = message.pop(IN_TAGS) + message.pop("reasoning_content", "")
                message["content"] = thought + END_THINK + message["content"]
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning_content"]
            if "tool_calls" in message:
                waiting = [
                    (call.get("id"), self._call(call, next(numbers))) for call in message["tool_calls"]
                ]
                message["tool_calls"] = [call for _, call in waiting]
            elif message["role"] == "tool" and waiting:
                at = next(
                    (at for at, (own, _) in enumerate(waiting) if own == message.get("tool_call_id")), 0
                )
                call = waiting.pop(at)[1]
                message.setdefault("name", call["function"]["name"])
                if "id" in call and self._needs_id(message.get("tool_call_id")):
                    message["tool_call_id"] = call["id"]
        return spoken

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        if self.json_arguments:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            call = {**call, "function": {**call["function"], "arguments": arguments}}
        if self.call_ids and self._needs_id(call.get("id")):
            return {"id": None} | call | {"id": f"call{number:05}"}
        return call

    def _needs_id(self, given: Any) -> bool:
        """Mistral's templates take only ids of nine characters, as ours are."""
        return given is None or (self._renumbers and len(str(given)) != 9)

"""A conversation in one form, whatever form its file had, and the lane's options applied to it."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

import orjson
from xxhash import xxh3_64_intdigest

from shardmill.base.errors import Rejected
from shardmill.base.patterns import lazy_pattern
from shardmill.recipe.lane import Tokenizing

# Has `role` and a string `content`. A reply may have `reasoning_content`, `tool_calls` (with mappings
# as arguments) and `weight: 0`; a tool's result may have `name` and `tool_call_id`.
Message = dict[str, Any]

THINK, END_THINK = "<think>", "</think>"
# On a reply that the template gets with its reasoning in its text: the opening tag, as it was written.
IN_TAGS = "reasoning_opens_with"
_OPENING_THOUGHTS = lazy_pattern(rf"(?:\s*{THINK}.*?(?:{END_THINK}|\Z))+", re.DOTALL)
# A reply that opens with reasoning may reason again. A block in backticks or in a sentence is an example.
_CODE_OR_THOUGHT = lazy_pattern(
    rf"""(```.*?```|`[^`]*`)|(?<![ '"]){THINK}(?:(?!{THINK}).)*?{END_THINK}""", re.DOTALL
)
# A closing tag that is quoted, or that stands in a sentence like a word.
_MENTIONED_END = lazy_pattern(rf"""[`'"]{END_THINK}[`'"]|\w {END_THINK}(?: [a-z]|[.,;:)])""")


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] | None = None  # the record's own, for the template

    def as_text(self) -> str:
        return "\n".join([m["content"] if len(m) == 2 else _whole_text(m) for m in self.messages])

    def origin(self) -> int:
        """Identifies the conversation as its source has it, before any lane's options."""
        try:
            return xxh3_64_intdigest(orjson.dumps(self.messages))
        except TypeError:
            pass
        # orjson takes neither integers past 64 bits, which are fine here, nor lone surrogates.
        try:
            return xxh3_64_intdigest(json.dumps(self.messages, ensure_ascii=False).encode())
        except UnicodeEncodeError:
            raise Rejected("invalid_unicode", "a lone surrogate") from None
        except (TypeError, ValueError, RecursionError) as error:
            raise Rejected("bad_tool_call", str(error)) from None

    def lists_tools_twice(self) -> bool:
        """Whether the system prompt already has the definitions, as JSON, which the template will write again."""
        first = self.messages[0]
        if first["role"] != "system" or not self.tools or '"name"' not in first["content"]:
            return False
        functions = (tool.get("function") for tool in self.tools)
        return all(
            isinstance(each, dict) and f'"{each.get("name")}"' in first["content"] for each in functions
        )

    def reasoning_length(self) -> int:
        """In characters, whether it has a key of its own or stands in the reply between tags."""
        total = 0
        for message in self.messages:
            if message["role"] == "assistant":
                content = message["content"]
                total += len(message.get("reasoning_content", "")) + len(content) - len(_answer(content))
        return total

    def without_reasoning(self) -> "Conversation":
        messages = []
        for message in self.messages:
            if message["role"] == "assistant":
                message = {**message, "content": _answer(message["content"])}
                message.pop("reasoning_content", None)
            messages.append(message)
        return Conversation(messages, self.tools, self.variables)


def for_training(conversation: Conversation, options: Tokenizing) -> Conversation:
    """Applies the lane's options and drops trailing turns that no reply follows."""
    if options.reasoning == "strip":
        conversation = conversation.without_reasoning()
    messages, kept = conversation.messages, 0
    for number, message in enumerate(messages, 1):
        if message["role"] == "assistant":
            kept, content = number, message["content"]
            if (not content or content.isspace()) and "tool_calls" not in message:
                raise Rejected("empty_reply", broken=False)
    if not kept:
        raise Rejected("no_reply", broken=False)
    return conversation if kept == len(messages) else replace(conversation, messages=messages[:kept])


def call_as_json(call: dict[str, Any]) -> str:
    return json.dumps(call["function"], ensure_ascii=False)


def _whole_text(message: Message) -> str:
    calls = map(call_as_json, message.get("tool_calls", ()))
    return "\n".join(filter(None, [message.get("reasoning_content"), message["content"], *calls]))


def _answer(reply: str) -> str:
    """Only a tag that opens the reply starts reasoning. The prompt may have held that tag."""
    if "<" not in reply or (THINK not in reply and END_THINK not in reply):
        return reply
    if thoughts := _OPENING_THOUGHTS.match(reply):
        reply = _CODE_OR_THOUGHT.sub(r"\1", reply[thoughts.end() :]).strip()
    # Reasoning may be closed more than once. A tag after an opening one, in code or in a sentence, is an example.
    code = [found.span() for found in _CODE_OR_THOUGHT.finditer(reply) if found[1]] if thoughts else []
    cut = 0
    for end in re.finditer(END_THINK, reply.partition(THINK)[0]):
        mentioned = _MENTIONED_END.search(reply[max(0, end.start() - 2) : end.end() + 2])
        if not mentioned and not any(start < end.start() < stop for start, stop in code):
            cut = end.end()
    return reply[cut:].strip() if cut else reply


def inlined(
    conversation: Conversation, lacks: set[str], tags: tuple[str, str] = (THINK, END_THINK)
) -> Conversation:
    """Writes as text what a template `lacks`. Reasoning stands between the `tags`."""
    messages, tools = [dict(message) for message in conversation.messages], conversation.tools
    if "tool_calls" in lacks:
        messages = _without_tool_turns(messages)
    if "reasoning" in lacks:
        for message in messages:
            if IN_TAGS not in message and (thought := message.pop("reasoning_content", None)):
                message["content"] = f"{tags[0]}\n{thought}\n{tags[1]}\n\n{message['content']}"
    if tools and "tools" in lacks:
        listed = _tagged(
            "tools", "\n".join(json.dumps(tool, ensure_ascii=False, default=str) for tool in tools)
        )
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})
        messages[0]["content"], tools = _joined("\n\n", messages[0]["content"], listed), None
    if "system" in lacks and messages[0]["role"] == "system":
        messages[0]["role"] = "user"
        if messages[1]["role"] == "user":
            messages[0]["content"] = _joined("\n\n", messages[0]["content"], messages.pop(1)["content"])
    return Conversation(messages, tools, conversation.variables)


def _without_tool_turns(messages: list[Message]) -> list[Message]:
    written: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message["role"] != "tool":
            calls = [_tagged("tool_call", call_as_json(call)) for call in message.pop("tool_calls", ())]
            written.append({**message, "content": _joined("\n", message["content"], *calls)})
        elif before and before["role"] == "tool":
            written[-1]["content"] += "\n" + _tagged("tool_response", message["content"])
        else:
            written.append({"role": "user", "content": _tagged("tool_response", message["content"])})
    return written


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _joined(separator: str, *texts: str) -> str:
    return separator.join(filter(None, texts))

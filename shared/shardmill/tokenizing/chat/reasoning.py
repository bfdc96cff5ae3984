"""Gives a reply's reasoning to the template in the form that it takes: under a key, or between `<think>` tags.

Some templates write no reply's reasoning, not even the last one's, though their models do. There it is put
into the rendering, where the model writes it.
"""

import re

from shardmill.tokenizing.chat.conversation import END_THINK, IN_TAGS, THINK, Conversation, Message
from shardmill.tokenizing.chat.grammar import ReplyRange
from shardmill.tokenizing.chat.probing import TemplateTraits

_TAGGED = re.compile(rf"(\s*{THINK})?(.*?){END_THINK}(.*)", re.DOTALL)
_EMPTY_BLOCK = re.compile(rf"(\s*)(?:(?:{THINK})?(\s*{END_THINK})|{THINK}\s*)?")


def as_template_takes(conversation: Conversation, traits: TemplateTraits) -> Conversation:
    """Under a template that knows nothing of reasoning, the tags stay in the reply's text."""
    if not (traits.knows_tags or traits.takes_key):
        return conversation
    messages = [_reply(m, traits) if m["role"] == "assistant" else m for m in conversation.messages]
    return Conversation(messages, conversation.tools, conversation.variables)


def with_reasoning(text: str, reply: ReplyRange, reasoning: str) -> str:
    """A block that the template opened there, or left empty, is filled."""
    header_end, start, _ = reply
    opened = text.find(THINK, header_end, start)
    found = _EMPTY_BLOCK.match(text, start if opened < 0 else opened)
    assert found
    block = f"{THINK}{reasoning}{found[2]}" if found[2] else f"{THINK}\n{reasoning}\n{END_THINK}\n\n"
    return text[: found.end(1)] + block + text[found.end() :]


def _reply(message: Message, traits: TemplateTraits) -> Message:
    if found := _reasoning_in(message):
        opening, thought, answer = found[1] or "", found[2], found[3]
        if traits.takes_tags:
            opening = opening or ("" if traits.reads_closing_tag else f"{THINK}\n")
            return message | {"content": answer, "reasoning_content": thought, IN_TAGS: opening}
        message = message | {"content": answer.lstrip()}
        if thought.strip():
            message["reasoning_content"] = thought.strip()
    if message.get("reasoning_content") and traits.takes_tags and not traits.takes_key:
        thought, answer = f"\n{message['reasoning_content']}\n", f"\n\n{message['content']}"
        return message | {"content": answer, "reasoning_content": thought, IN_TAGS: THINK}
    return message


def _reasoning_in(message: Message) -> re.Match[str] | None:
    """A reply's opening `<think>` block, or all before a lone closing tag that is not merely mentioned."""
    if "reasoning_content" in message or END_THINK not in message["content"]:
        return None
    return _TAGGED.match(message["content"]) if Conversation([message]).reasoning_length() else None

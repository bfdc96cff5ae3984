"""A text that some model's chat template has written, read back into turns for this tokenizer's template."""

import re
from typing import Any, NamedTuple

from shardmill.base.errors import Rejected
from shardmill.base.patterns import lazy_pattern
from shardmill.tokenizing.chat.conversation import Message
from shardmill.tokenizing.chat.shapes.nodes import Node
from shardmill.tokenizing.chat.shapes.turns import TurnReader, untrained


class Family(NamedTuple):
    name: str
    header: re.Pattern[str]  # opens a turn, and its one group is the speaker
    is_read: bool = True


_WHO = "(system|developer|user|human|assistant|model|tool|ipython)"
_DEEPSEEK = Family("DeepSeek", lazy_pattern("<｜(User|Assistant)｜>"))
_FAMILIES = (
    Family("ChatML", lazy_pattern(rf"<\|im_start\|> ?{_WHO}(?:<\|im_sep\|>|\s)")),
    Family(
        "Llama 3",
        lazy_pattern(rf"<\|(?:start_header_id|header_start)\|>{_WHO}<\|(?:end_header_id|header_end)\|>"),
    ),
    Family("Llama 2 or Mistral", lazy_pattern(r"\[(/?INST|SYSTEM_PROMPT)\]")),
    Family("Gemma", lazy_pattern(rf"<start_of_turn>{_WHO}\s")),
    Family("Zephyr, Phi or GLM", lazy_pattern(r"<\|(system|user|prompter|assistant|observation)\|>")),
    _DEEPSEEK,
    Family("Granite", lazy_pattern(rf"<\|start_of_role\|>{_WHO}<\|end_of_role\|>")),
    Family("Command R", lazy_pattern(r"<\|START_OF_TURN_TOKEN\|><\|(SYSTEM|USER|CHATBOT)_TOKEN\|>")),
    Family("gpt-oss", lazy_pattern(rf"<\|start\|>{_WHO}"), is_read=False),
)
_ROLES = {"inst": "user", "/inst": "assistant", "system_prompt": "system"}
_BOS = r"<s>|<bos>|<BOS_TOKEN>|<\|begin_of_text\|>|<\|startoftext\|>|<｜begin▁of▁sentence｜>|\[gMASK\]|<sop>"
_ENDS = (
    r"</s>|<eos>|<end_of_turn>|\[/SYSTEM_PROMPT\]|<｜end▁of▁sentence｜>"
    r"|<\|(?:im_end|eot_id|eom_id|eot|end|endoftext|end_of_text|END_OF_TURN_TOKEN)\|>"
)
_OPENING = lazy_pattern(rf"(?:\s|{_BOS})*+")
_MARKER = lazy_pattern(rf"{_BOS}|{_ENDS}")
_SYSTEM = lazy_pattern(r"<<SYS>>(.*?)<</SYS>>(.*)", re.DOTALL)
# These would be trained as characters, in a form that no other template has.
_OWN_TOOLS = lazy_pattern(r"\[(TOOL_CALLS|AVAILABLE_TOOLS)\]|<\|python_tag\|>|<｜tool▁calls▁begin｜>")


def family_of(text: Any) -> Family | None:
    """Only a text that opens with a turn's marker is one. Elsewhere a marker is a mention."""
    if not isinstance(text, str) or not text[:8].lstrip().startswith(("<", "[")):
        return None
    if text.startswith("<｜begin") and _DEEPSEEK.header.search(text):  # its system prompt has no marker
        return _DEEPSEEK
    start = _OPENING.sub("", text[:200], count=1)
    return next((family for family in _FAMILIES if family.header.match(start)), None)


def conversation_in(text: Any) -> Family | None:
    """The family, if the text has more than one turn."""
    family = family_of(text)
    return family if family and len(family.header.findall(text)) > 1 else None


def from_text(text: Any, reader: TurnReader) -> list[Message] | None:
    if not reader.reads_markers or not (family := family_of(text)):
        return None
    if not family.is_read or _OWN_TOOLS.search(text):
        raise Rejected(
            "foreign_markers",
            f"it has {family.name}'s markers for tools or channels. Under that model's tokenizer set "
            "`templated: true`; else rewrite it as `messages`",
        )
    cut = ["system", *family.header.split(text)]
    messages = [
        {"role": _ROLES.get(who.lower()) or reader.roles[who.lower()], "content": bare(said)}
        for who, said in zip(cut[::2], cut[1::2], strict=True)
    ]
    messages = [message for message in messages if message["content"] or message["role"] != "system"]
    if messages and messages[0]["role"] == "user" and (system := _SYSTEM.match(messages[0]["content"])):
        messages[0]["content"] = system[2].strip()
        messages.insert(0, {"role": "system", "content": system[1].strip()})
    return messages


def unwrapped(messages: list[Message], reader: TurnReader) -> list[Message]:
    """Turns whose prompts are each a whole prompt of some template, up to the marker that opens the reply."""
    found = []
    for message in messages:
        inner = from_text(message["content"], reader) if message["role"] == "user" else None
        if message["role"] != "user":
            found.append(message | {"content": bare(message["content"])})
        elif inner and len(inner) > 1 and inner[-1] == {"role": "assistant", "content": ""}:
            found += untrained(inner[:-1])
        else:
            return messages
    return found


def bare(said: str) -> str:
    """Without the markers at its ends."""
    start, stop = len(said) - len(_OPENING.sub("", said, count=1)), len(said)
    for marker in reversed(list(_MARKER.finditer(said, start))):
        if said[marker.end() : stop].strip():
            break
        stop = marker.start()
    return said[start:stop].strip()


def from_cell(cell: Node, reader: TurnReader) -> list[Message] | None:
    return from_text(cell.value, reader) if conversation_in(cell.value) else None

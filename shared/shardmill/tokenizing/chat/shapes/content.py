"""Reads a turn's content: a string, a number, or parts as OpenAI, Anthropic, Gemini and Bedrock write them."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shardmill.base.errors import Rejected
from shardmill.base.patterns import lazy_pattern
from shardmill.tokenizing.chat.conversation import Message
from shardmill.tokenizing.chat.shapes.calls import (
    ARGUMENT_KEYS,
    CALL_ID_KEYS,
    NAME_KEYS,
    call_of,
    calls_of,
    without_nulls,
)
from shardmill.tokenizing.chat.shapes.nodes import Node, folded

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_KEYS = ("text", "content", "value")
_BESIDE_TEXT = ("thought", "thoughtsignature", "cache_control", "annotations")
_MEDIA = ("image", "video", "audio", "file", "document")
_MEDIA_KIND = lazy_pattern(f"(^|[_-])({'|'.join(_MEDIA)})")
_MEDIA_KEYS = (*_MEDIA, "inlinedata", "inline_data", "filedata", "file_data")


@dataclass(slots=True)
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    null_filled: bool = False


def content_of(node: Node, null_filled: bool = False) -> Content:
    if node.value is None or isinstance(node.value, str):
        return Content(node.value or "")
    if isinstance(node.value, int | float):
        return Content(json.dumps(node.value))
    match node.value:
        case [[str(only)]]:  # Qianfan's
            return Content(only)
    if is_data(node.value) and not any(map(_has_text_or_type, node.items())):
        return Content(as_json(node.value))
    content = Content(null_filled=null_filled)
    for part in node.items():
        if isinstance(part.value, str):
            content.text += part.value
        elif isinstance(part.value, dict):
            read_part(part, content)
        else:
            raise Rejected(
                "bad_turn", f"`{node.path or 'content'}` holds {type(part.value).__name__}, not text"
            )
    return content


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def is_data(value: Any) -> bool:
    """Whether it is an object or a list that someone wrote, such as extracted fields, and not a message's parts."""
    if isinstance(value, dict):
        keys = {folded(key) for key, inner in value.items() if inner is not None}
        kind = folded(value.get("type"))
        is_typed = (kind in PARTS or bool(_MEDIA_KIND.search(kind))) and "type" in keys
        is_keyed = not keys.isdisjoint((*_KEYED, *_MEDIA_KEYS, "parts"))
        return not (is_typed or is_keyed or keys <= {*_TEXT_KEYS, *_BESIDE_TEXT})
    if not isinstance(value, list) or not value or (len(value) == 1 and isinstance(value[0], str)):
        return False
    return all(not isinstance(item, dict) or is_data(item) for item in value)


def _has_text_or_type(part: Node) -> bool:
    """In a turn, these are parts, be they of an unknown kind."""
    value = part.value
    return isinstance(value, str) or (
        isinstance(value, dict) and not value.keys().isdisjoint(("text", "type"))
    )


def text_of(node: Node) -> str:
    """For a place that takes nothing but text, such as a system prompt."""
    if node.value is None or isinstance(node.value, str):
        return node.value or ""
    content = content_of(node)
    if content.reasoning or content.calls or content.results:
        raise Rejected("bad_turn", f"`{node.path}` holds reasoning, a call or a result, and must be text")
    return content.text


def are_passages(value: Any) -> bool:
    """Whether it lists several texts, with nothing to say that they are the parts of one."""
    return (
        isinstance(value, list)
        and len(value) > 1
        and all(
            isinstance(item, str)
            or (isinstance(item, dict) and item.get("text") and not (item.get("type") or item.get("thought")))
            for item in value
        )
    )


def passages_of(node: Node) -> str:
    """As `text_of`, for a column that may list passages: a blank line goes where two would run together."""
    if not are_passages(node.value):
        return text_of(node)
    text = ""
    for passage in map(text_of, node.items()):
        text += "\n\n" * bool(text[-1:].strip() and passage[:1].strip()) + passage
    return text


def reasoning_of(node: Node) -> str:
    content = content_of(node)
    if content.calls or content.results:
        node.leave()
    return content.text + content.reasoning


def result_text(node: Node) -> str:
    """A tool may return any JSON, so only what is plainly a list of parts is read as one."""
    value = node.value
    if isinstance(value, dict | list) and not (
        value and isinstance(value, list) and all(map(_is_part, value))
    ):
        return as_json(value)
    return text_of(node)


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    kind = str(value.get("type")).lower()
    if PARTS.get(kind) is _text:
        return any(isinstance(value.get(key), str) for key in _TEXT_KEYS)
    if isinstance(value.get("document"), dict) and "data" in value["document"]:  # Cohere's result
        return False
    payloads = (kind, "source", "data", "image_url", "file_data", "file_id")
    return bool(_MEDIA_KIND.search(kind)) and (
        any(value.get(key) for key in payloads) or not kind.startswith(("file", "document"))
    )


def read_part(part: Node, content: Content) -> None:
    kind = str(part.pop("type") or "").lower()
    if _MEDIA_KIND.search(kind) or part.key(*_MEDIA_KEYS, filled=True):
        raise Rejected("has_media", broken=False)
    if part.value.get("text", "") is None:  # Parquet gave it the keys of the other parts
        content.null_filled = True
    if not kind:
        if part.key("parts") is not None:  # Gemini's system instruction is a turn
            part.pop("role")
            content.text += text_of(part.take("parts"))
            return
        # Gemini and Bedrock name a part's kind by its key.
        kind = str(part.key(*_KEYED) or "text").lower()
        if kind == "text" and part.key(*_TEXT_KEYS) is None:
            raise Rejected(
                "bad_turn",
                f"`{part.path or 'content'}` is an object of {list(part.value)[:5]}, with no `text`",
            )
    if kind not in PARTS:
        raise Rejected("bad_turn", f"a part of `{part.path or 'content'}` has the unknown type {kind!r}")
    PARTS[kind](part, kind, content)


def _text(part: Node, kind: str, content: Content) -> None:
    text = part.pop(kind, *_TEXT_KEYS)
    if not isinstance(text, str):
        raise Rejected("bad_turn", f"a content part of type {kind!r} has no text")
    if kind == "reasoning_text" or (part.peek("thought") in (True, False) and part.pop("thought")):
        content.reasoning += text
    else:
        content.text += text


def _reasoning(part: Node, kind: str, content: Content) -> None:
    content.reasoning += reasoning_of(part.take(kind, *_TEXT_KEYS, "summary", filled=True))


def _no_text(part: Node, kind: str, content: Content) -> None:
    """There is nothing to train on, and its keys stay unread."""


def _call(part: Node, kind: str, content: Content) -> None:
    if part.key(*NAME_KEYS, "function", *ARGUMENT_KEYS) is not None:
        content.calls.append(call_of(part, content.null_filled))
    else:
        content.calls += calls_of(part.take(kind, *_TEXT_KEYS), content.null_filled)


def _result(part: Node, kind: str, content: Content) -> None:
    result = part.take(kind) if isinstance(part.peek(kind), dict) else part
    given = result.take("output", "response", "result", *_TEXT_KEYS)
    text = result_text(given.item(without_nulls(given.value)) if content.null_filled else given)
    if result.peek("is_error") is False:
        result.pop("is_error")
    about = {"name": result.pop(*NAME_KEYS), "tool_call_id": result.pop(*CALL_ID_KEYS, "id")}
    content.results.append({"role": "tool", "content": text} | {k: str(v) for k, v in about.items() if v})


_CALLS = ("tool_call", "tool_use", "function_call", "functioncall", "tooluse", "tool-call")
_RESULTS = (
    *("tool_result", "tool_response", "function_response", "function_call_output"),
    *("functionresponse", "toolresult", "tool-result"),
)
_BEDROCK_REASONING = ("reasoningcontent", "reasoningtext")
_KEYED = _CALLS + _RESULTS + _BEDROCK_REASONING
PARTS: dict[str, Callable[[Node, str, Content], None]] = {
    **dict.fromkeys(
        ("text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text"), _text
    ),
    **dict.fromkeys(REASONING_KEYS + _BEDROCK_REASONING, _reasoning),
    **dict.fromkeys(("redacted_thinking", "step-start"), _no_text),
    **dict.fromkeys(_CALLS, _call),
    **dict.fromkeys(_RESULTS, _result),
}
# The parts that OpenAI's Responses lists among the turns, with no speaker.
ITEMS = frozenset(("reasoning", "function_call", "function_call_output"))

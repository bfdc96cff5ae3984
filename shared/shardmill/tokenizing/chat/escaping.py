"""Escapes the control tokens that a conversation spells, so that a rendering's markers are the template's own."""

from typing import Any

from shardmill.tokenizing.chat.conversation import IN_TAGS, Conversation, Message
from shardmill.tokenizing.controls import Strings


class Escaping:
    def __init__(self, everywhere: Strings, in_replies: Strings) -> None:
        self._everywhere, self._in_replies = everywhere, in_replies

    def apply(self, conversation: Conversation) -> Conversation:
        tools, variables = _escaped([conversation.tools, conversation.variables], self._everywhere)
        return Conversation(list(map(self._message, conversation.messages)), tools, variables)

    def _message(self, message: Message) -> Message:
        strings = self._in_replies if message["role"] == "assistant" else self._everywhere
        return {
            key: value if key in ("role", IN_TAGS) else _escaped(value, strings)
            for key, value in message.items()
        }


def _escaped(value: Any, strings: Strings) -> Any:
    if isinstance(value, str):
        return strings.escape(value)
    if isinstance(value, dict):
        return {_escaped(key, strings): _escaped(item, strings) for key, item in value.items()}
    return [_escaped(item, strings) for item in value] if isinstance(value, list | tuple) else value

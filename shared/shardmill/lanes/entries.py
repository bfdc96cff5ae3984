"""From one record to the text or conversation that is tokenized, with a count of what went unread."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any

from shardmill.base.errors import Rejected
from shardmill.base.patterns import lazy_pattern
from shardmill.lanes.account import OpenPieceAccount
from shardmill.lanes.job import Job
from shardmill.lanes.judgements import refuse_if_marked
from shardmill.lanes.records import Entry, text_of, value_at
from shardmill.lanes.unread import UnreadCounter, is_name
from shardmill.tokenizing import load_tokenizer
from shardmill.tokenizing.chat.conversation import THINK, Conversation, Message, for_training
from shardmill.tokenizing.chat.shapes import ConversationReader
from shardmill.tokenizing.chat.shapes.markers import conversation_in, unwrapped
from shardmill.tokenizing.chat.shapes.nodes import Leftovers, Node, folded, folded_keys
from shardmill.tokenizing.encoders import make_encoder
from shardmill.tokenizing.tokenizer import Tokenizer

# What a spreadsheet saves in place of a formula's result: in English, German, French, Spanish, Portuguese, Italian,
# Dutch and Russian. A reply that starts with `=`, `+` or `-` becomes one too.
_ERROR_VALUES = lazy_pattern(
    r"#(N/[ABD]|NV|Н/Д|GETTING_DATA|¿?(NAME|NOM|NOMBRE|NOME|NAAM|ИМЯ)\?|¡?(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|FIELD"
    r"|BLOCKED|CONNECT|BUSY|UNKNOWN|ERROR|WERT|BEZUG|ZAHL|VALEUR|NOMBRE|VALOR|NÚM|VALORE|RIF|WAARDE|VERW|GETAL|DEEL/0"
    r"|ЗНАЧ|ССЫЛКА|ЧИСЛО|ДЕЛ/0)!)"
)


def renders_turns(job: Job) -> bool:
    options = job.options
    return (
        options.kind != "text"
        and options.template == "chat"
        and not options.templated
        and bool(job.tokenizer.template)
    )


def reader_for(job: Job) -> ConversationReader:
    directed = job.options.kind == "chat" and not job.options.templated
    return ConversationReader(
        job.field, job.columns, directed, job.tokenizer.all_templates if renders_turns(job) else ""
    )


def entry_maker(job: Job, account: OpenPieceAccount) -> Callable[[int, Any], Entry]:
    """The function that it returns counts in `account` what it leaves unread."""
    options, field, filtered = job.options, job.field or "text", set(map(folded, job.options.where))
    unread = UnreadCounter(account.unread, options.where, guesses=not job.columns.prompt)
    wants_markers = options.templated or options.kind == "text" or bool(options.allow_tokens)

    def text(row: int, record: Any) -> Entry:
        text = _not_empty(text_of(record, job.field))
        _refuse_error_value(text)
        if text[0] in "<[" and not wants_markers and (family := conversation_in(text)):
            account.flagged[f"markers_of_{family.name}"] += 1
        if isinstance(record, dict):
            if field not in record:
                unread.add(_beside(record, field))
            elif len(record) > 1:
                unread.add([("", record, False)], used=field)
        return row, text, 0, 0

    def judge(record: Any, conversation: Conversation) -> None:
        """What lies beside the conversation may mark it as bad, or may be a part of it."""
        if reader.leftovers:
            refuse_if_marked(
                reader.leftovers, conversation.messages[-1]["content"], filtered, job.kind == "chat"
            )
            parts = reader.parts_of(record) if isinstance(record, dict) else {}
            unread.add(reader.leftovers, conversation, "prompt" in parts and "messages" not in parts)

    def chat(row: int, record: Any) -> Entry:
        conversation = reader.read(record)
        if len(turns := conversation.messages) > 1 and turns[-2]["content"].startswith(("<", "[")):
            conversation.messages = unwrapped(turns, reader.turns)
        if renders and reader.doubtful_prompt is None and not reader.names and _needs_nothing(conversation):
            judge(record, conversation)
            return row, conversation, conversation.origin(), 0
        origin, trained = conversation.origin(), for_training(conversation, options)
        _refuse_error_turns(trained)
        if _answers_nothing(trained):
            raise Rejected("empty_prompt", broken=False)
        if reader.names and not writes_names():
            for name in reader.names:
                name.leave()
        judge(record, trained)
        if len(trained.messages) < len(conversation.messages):
            account.flagged["turns_after_last_reply"] += 1
        if reader.doubtful_prompt is not None and is_name(reader.doubtful_prompt):
            account.flagged["name_as_prompt"] += 1
        if trained.tools and trained.lists_tools_twice():
            account.flagged["tools_in_system_prompt"] += 1
            trained = replace(trained, tools=None)
        if renders:
            if control_tags((turn for turn in trained.messages if "</" in turn["content"]), tokenizer()):
                account.flagged["tagged_replies"] += 1
        elif not wants_markers and (family := conversation_in(trained.messages[0]["content"])):
            account.flagged[f"markers_of_{family.name}"] += 1
        return row, trained, origin, trained.reasoning_length()

    def chat_as_text(row: int, record: Any) -> Entry:
        conversation = reader.read_if_known(record)
        # One column may hold conversations as JSON in some rows, and plain text in others.
        if conversation is None and job.field and isinstance(value_at(record, job.field), str):
            return text(row, record)
        conversation = conversation or reader.read(record)
        _refuse_error_turns(conversation)
        shown = conversation.without_reasoning() if options.reasoning == "strip" else conversation
        entry = row, _not_empty(shown.as_text()), conversation.origin(), 0
        for name in reader.names:
            name.leave()
        judge(record, conversation)
        if reader.turns.has_loss_flags:
            account.flagged["untrained_replies_as_text"] += 1
        return entry

    if job.holds == "text":
        return text
    reader, renders, writes_names = reader_for(job), renders_turns(job), cache(lambda: _writes_names(job))
    tokenizer = cache(lambda: load_tokenizer(job.tokenizer))
    return chat if job.kind == "chat" else chat_as_text


def _needs_nothing(conversation: Conversation) -> bool:
    """Most conversations end with a reply and are only texts, with no reasoning or tags to deal with."""
    for message in conversation.messages:
        text = message["content"]
        if (
            len(message) > 2
            or not text
            or text.isspace()
            or (len(text) < 20 and "#" in text)
            or ("<" in text and ("</" in text or THINK in text))
        ):
            return False
    return message["role"] == "assistant" and not conversation.tools


def _answers_nothing(conversation: Conversation) -> bool:
    """An empty turn right after the system prompt only lets the assistant speak first."""
    messages = conversation.messages
    rest = messages[2:] if messages[0]["role"] == "system" else messages
    return any(message["role"] == "user" and not message["content"] for message in rest)


_TAGGED_BLOCK = lazy_pattern(r"^(<(\w+)>)(?=.*?(</\2>))", re.MULTILINE | re.DOTALL)


def control_tags(messages: Iterable[Message], tokenizer: Tokenizer) -> tuple[str, ...]:
    """Control tokens that enclose blocks in replies, as `<tool_call>` does. A mention in a sentence is no block."""
    replies = (message["content"][:50_000] for message in messages if message["role"] == "assistant")
    pairs = dict.fromkeys(
        (block[1], block[3]) for reply in replies for block in _TAGGED_BLOCK.finditer(reply)
    )
    return tuple(
        tag for pair in pairs if all(tokenizer.token_id(each) is not None for each in pair) for tag in pair
    )


def _beside(record: dict[Any, Any], field: str) -> Leftovers:
    """What is left once `value_at` has found the field in another letter case, or nested."""
    node = Node(record, [])
    while field:
        keys = folded_keys(tuple(node.value))
        name, _, field = (field, "", "") if folded(field) in keys else field.partition(".")
        node = node.at(name if name in node.value else keys[folded(name)])
    return node.leftovers


def _writes_names(job: Job) -> bool:
    """Whether the template has any use for a speaker's `name`. Few do."""
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    named = [turn | {"name": "Alexandra"} for turn in turns]
    encoded = make_encoder(job.tokenizer, job.options, "chat").encode(
        [Conversation(turns), Conversation(named)]
    )
    return len(set(encoded.lengths.tolist())) > 1


def _refuse_error_value(text: str) -> None:
    if len(text) < 20 and _ERROR_VALUES.fullmatch(text.strip()):
        raise Rejected("spreadsheet_error", text.strip(), broken=False)


def _refuse_error_turns(conversation: Conversation) -> None:
    """A tool may well return one."""
    for message in conversation.messages:
        if message["role"] != "tool":
            _refuse_error_value(message["content"])


def _not_empty(text: str) -> str:
    if not text or text.isspace():
        raise Rejected("empty", broken=False)
    return text

"""Templates with the habits of well-known ones, and short ways to write and read conversations."""

import numpy as np

from shardmill.base.documents import bounds_of
from shardmill.recipe.lane import Tokenizing
from shardmill.recipe.source import Columns
from shardmill.tokenizing.chat.conversation import for_training
from shardmill.tokenizing.chat.encoder import ChatEncoder
from shardmill.tokenizing.chat.masks import mask_faults
from shardmill.tokenizing.chat.shapes import ConversationReader
from tests.support import CHATML
from tests.tokenizing.tiny import tiny

CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
# Its terminator is not EOS, it prints BOS, trims, and has no system role.
TURNS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}"
    "{{ raise_exception('No system role') }}{% endif %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
# It has no end-of-turn token.
ROLES = (
    "<s>{% for m in messages %}<|{{ 'observation' if m.role == 'tool' else m.role }}|>"
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    + CALLS
    + "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|><think>{{ '</think>' if enable_thinking is false }}{% endif %}"
)
# It shows reasoning in the last turn only, and finds it in the reply's text too.
LAST_THINKS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}{% set text, thought = m.content, m.reasoning_content %}"
    "{% if m.role == 'assistant' and '</think>' in text %}"
    "{% set thought, text = text.split('<think>')[-1].split('</think>') %}{% endif %}"
    "<|im_start|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}<think>{{ thought }}</think>{% endif %}"
    "{{ text }}"
    + CALLS
    + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Reasoning is a message of its own, and the last reply ends differently.
CHANNELS = (
    "{% for m in messages %}{% if m.thinking %}<|start|>assistant thought<|body|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}<|body|>{{ m.content }}{{ '<|stop|>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# Its headers are plain text.
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% else %}[ASK] {{ m.content }} [/ASK]{% endif %}{% endfor %}"
)
TEMPLATES = {
    "chatml": CHATML,
    "turns": TURNS,
    "roles": ROLES,
    "last_thinks": LAST_THINKS,
    "channels": CHANNELS,
    "brackets": BRACKETS,
}


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name="add", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def result(text):
    return {"role": "tool", "content": text}


def encode(records, tokenizer=None, split_at=None, **options):
    """Whatever a test encodes must also pass the release's mask check."""
    options = Tokenizing(**options)
    encoder = ChatEncoder(tokenizer or tiny(), options, split_at)
    encoded = encoder.encode(
        [for_training(ConversationReader(None, Columns()).read(r), options) for r in records]
    )
    assert mask_faults(encoded.ids, encoded.mask, bounds_of(encoded.lengths)[:-1], encoder.rules) == []
    return encoded


def documents(encoded, tokenizer):
    """Each one's text, with what is trained between « and »."""
    cuts = bounds_of(encoded.lengths)[1:-1]
    return [
        "".join(
            ("{}", "«{}»")[at % 2].format(tokenizer.decode(run))
            for at, run in enumerate(np.split(ids, np.flatnonzero(np.diff(mask, prepend=0))))
        )
        for ids, mask in zip(np.split(encoded.ids, cuts), np.split(encoded.mask, cuts), strict=True)
    ]


def runs(encoded):
    """Untrained and trained ids in turn."""
    return np.split(encoded.ids, np.flatnonzero(np.diff(encoded.mask, prepend=0)))


def shown(record, template=CHATML, tokenizer=None, **options):
    """The text, with what is trained between « and », or the reason for its rejection."""
    tokenizer = tokenizer or tiny("bytes", template)
    encoded = encode([record], tokenizer, **options)
    if encoded.rejected:
        return encoded.rejected[0].reason
    return "".join(documents(encoded, tokenizer))

"""Plain conversations skip the template, and must get exactly what running it gives."""

import random

import pytest

from shardmill.recipe.lane import Tokenizing
from shardmill.tokenizing.chat.conversation import Conversation
from shardmill.tokenizing.chat.encoder import ChatEncoder
from shardmill.tokenizing.chat.template import Template
from tests.support import CHATML
from tests.tokenizing.chat.talk import TEMPLATES, documents, reply, system, user
from tests.tokenizing.tiny import FAMILIES, tiny

# Ways to write the text `c` of the turn `m`, for which one rendering can stand for many.
PROVABLE = [
    "{{ c }}",
    "{{ '100% ' ~ c + '%s' }}",
    "{{ c | trim }}",
    "{{ (' ' + c).strip('a\n') }}",
    "{{ c if c is string else c[0].text }}",
    "{{ c or 'nothing' }}{{ '.' if c != '' }}",
    "{{ c }}{{ '!' if 'ab' in c }}{{ '?' if c == 'b' }}{{ ';' if c.endswith('.') }}",
    "{{ c.split('ab')[-1] | replace('\n\n', '\n') }}",
    "{{ c }}{{ loop.index * (messages | length) if m.role == 'assistant' }}{{ '.' if loop.last }}",
    "{{ messages | selectattr('role', 'eq', 'user') | list | length }}{{ c }}",
    "{{ messages | selectattr('content', 'eq', 'b') | list | length }}{{ c }}",
    "{% set ns = namespace(text=c) %}{% macro say(x) %}{{ x }}{% endmacro %}{{ say(ns.text) }}",
    "{% set kept %}{{ m.get('content') }}{% endset %}{{ kept }}",
    "{{ c }}{{ '.' if c | length > 0 }}",
]
# Each of these writes some text otherwise than it writes a word.
UNPROVABLE = [
    "{{ c[:40] }}",
    "{{ c" + " + ''" * 110 + " }}",  # but for this one, which is only too deep to be traced
    "{{ c | lower }}",
    "{{ c.lower() }}",
    "{% filter lower %}{{ c }}{% endfilter %}",
    "{{ c | tojson }}",
    "{{ [c] }}",
    "{{ [c] | string }}",
    "{{ '' | safe + c }}",
    "{% autoescape true %}{{ c }}{% endautoescape %}",
    "{{ c.format() }}",
    "{{ '%.40s' % c }}",
    "{{ '{:.40}'.format(c) }}",
    "{{ c.split() | join(' ') }}",
    "{{ c.split(maxsplit=1, sep='b')[0] }}",
    "{{ c }}{{ '!' if c[0] == 'a' }}",
    "{{ c }}{{ '!' if c | length < 3 }}",
    "{{ c }}{{ '!' if c | length == 1 }}",
    "{{ c }}{{ '!' if (c ~ '.') | length < 4 }}",
    "{{ c }}{{ '!' if c < 'b' }}",
    "{{ c }}{{ '!' if 'a' <= c <= 'b' }}",
    "{{ c }}{{ '!' if c in 'abc' }}",
    "{{ c }}{{ '!' if c in ['a', 'b'] }}",
    "{{ c }}{{ '!' if 'b' in [c] }}",
    "{{ c }}{{ '!' if 'b.' in c + '.' }}",
    "{{ c }}{{ '!' if 'z' not in c }}",
    "{{ c }}{{ '!' if [c].count('b') }}",
    "{{ c }}{{ {'a': '!'}[c] }}",
    "{{ c }}{{ {c: '!'}.a }}",
    "{{ c }}{{ '!' if c is upper }}",
    "{{ c }}{{ '!' if not loop.first and c == loop.previtem.content }}",
    "{{ c }}{{ '!' if not loop.last and m == messages[-1] }}",
    "{{ c }}{{ '!' if not loop.changed(c) }}",
    "{{ c }}{% for letter in c %}{{ '!' if letter == '\n' }}{% endfor %}",
    "{{ c }}{{ '!' if ' ' in (c | list) }}",
    "{{ c }}{{ '!' if messages | map(attribute='content.0') | first == 'a' }}",
    "{% macro count() %}{{ '!' if varargs | length < 3 }}{% endmacro %}{{ c }}{{ count(*c) }}",
    "{{ c }}{{ raise_exception('short') if c | wordcount > 2 }}",
]
# The speaker's name, or the start of a reply's reasoning, could be completed by a turn's text.
SEAMS = {
    "nameless_user": "{% for m in messages %}<|im_start|>{{ 'assistant\n' if m.role == 'assistant' }}"
    "{{ m.content }}<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}",
    "prompted": CHATML + "{{ 'ab\n' if add_generation_prompt }}",
    "open_control": "{% for m in messages %}<|start|>{{ m.role }}<|body|>{{ m.content }}"
    "{{ '<|end|>' if m.role == 'assistant' else 'end|>' }}{% endfor %}",
}
WORDS = [
    *"aaabbbZ.  \n",
    "ab",
    "\n\n",
    "assistant\n",
    "e\u0301",
    "水",
    "\x04",
    "%s",
    "{0}",
    '"',
    "&",
    "a b " * 12,
]
MARKUP = ["<|im_end|>", "<|", "<", "＜s＞", "<think>", "</think>", "[/ASK]", "<table>", ""]


def chatml_with(written):
    return (
        "{% for m in messages %}{% set c = m.content %}<|im_start|>{{ m.role }}\n"
        + written
        + "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )


def conversations(rng, count):
    def text():
        return "".join(
            rng.choices(MARKUP if rng.random() < 0.03 else WORDS)[0] for _ in range(rng.randint(1, 3))
        )

    for _ in range(count):
        turns = [system(text())] if rng.random() < 0.3 else []
        for _ in range(rng.randint(1, 2)):
            extra = rng.choices([{}, {"weight": 0}, {"reasoning_content": "Hm."}], [30, 1, 1])[0]
            turns += [user(text()) for _ in range(rng.choice([1] * 9 + [2]))] + [reply(text(), **extra)]
        yield Conversation(turns)


def joined_of(tokenizer, inputs, split_at=None, **options):
    """How many skipped the template. Both ways must agree on all."""
    encoder, rendered = ChatEncoder(tokenizer, Tokenizing(**options), split_at), []
    wanted = encoder.encode_rendered(inputs)
    found = encoder.plain.encode(inputs, lambda rest: rendered.extend(rest) or encoder.encode_rendered(rest))
    assert documents(found, tokenizer) == documents(wanted, tokenizer)
    for name in ("ids", "mask", "lengths"):
        assert getattr(found, name).tolist() == getattr(wanted, name).tolist()
        assert getattr(found, name).dtype == getattr(wanted, name).dtype
    assert (found.flagged, found.parts) == (wanted.flagged, wanted.parts)
    assert {at: why.args for at, why in found.rejected.items()} == {
        at: why.args for at, why in wanted.rejected.items()
    }
    return len(inputs) - len(rendered)


def test_whatever_a_template_does_with_the_text_both_ways_agree():
    rng, joined = random.Random(0), {}
    for written in PROVABLE + UNPROVABLE:
        joined[written] = joined_of(tiny("nfc", chatml_with(written)), list(conversations(rng, 60)))
    assert [written for written in PROVABLE if not joined[written]] == []
    assert [written for written in UNPROVABLE if joined[written]] == []


@pytest.mark.parametrize("name", TEMPLATES | SEAMS)
def test_both_ways_agree_under_each_tokenizer_and_option(name):
    rng, joined = random.Random(name), 0
    options = [{}, {"train_on": "last"}, {"unsupported": "inline"}, {"split_at": 60}]
    for family, chosen in zip(["nfc", *rng.sample([*FAMILIES, "crossing"], 3)], options, strict=True):
        tokenizer = tiny(family, (TEMPLATES | SEAMS)[name])
        joined += joined_of(tokenizer, list(conversations(rng, 80)), **chosen)
    # Its headers are no tokens, so the place of a reply depends on the question.
    assert joined == 0 if name == "brackets" else joined > 20


def test_ordinary_conversations_are_not_rendered(monkeypatch):
    encoder, render, calls = ChatEncoder(tiny(), Tokenizing()), Template.render, []
    encoder.encode([Conversation([user("First?"), reply("Yes.")])])
    monkeypatch.setattr(Template, "render", lambda *given: calls.append(given) or render(*given))
    encoded = encoder.encode([Conversation([user(" a < b?\n"), reply("No.\n")])])
    assert not calls
    assert documents(encoded, tiny()) == [
        "<|im_start|>user\n a < b?\n<|im_end|>\n<|im_start|>assistant\n«No.\n<|im_end|>»\n"
    ]

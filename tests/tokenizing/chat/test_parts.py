"""A conversation that becomes several documents: for its reasoning, or for its length."""

import random
import re

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.recipe.lane import Tokenizing
from shardmill.tokenizing.chat import encoder
from shardmill.tokenizing.chat.templated import TemplatedEncoder
from tests.support import CHATML
from tests.tokenizing.chat.talk import (
    LAST_THINKS,
    ROLES,
    TURNS,
    call,
    documents,
    encode,
    reply,
    result,
    system,
    user,
)
from tests.tokenizing.tiny import tiny

# Reasoning stays until the next user's turn.
SINCE_QUESTION = LAST_THINKS.replace(
    "loop.last and m.role == 'assistant'",
    "m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') | list",
)
EMPTY_BLOCK = CHATML.replace(
    "{{ m.content }}", "{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}"
)
OWN_BLOCK = EMPTY_BLOCK.replace("'<think></think>'", "'<think>' ~ m.reasoning_content ~ '</think>'")
OPENS_BLOCK = CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")


def short(text):
    """ChatML without its markup: `u:Q a:«A» `."""
    text = re.sub(r"<\|im_start\|>(\w)\w+\n", r"\1:", text).replace("<|im_end|>", "").replace("\n", " ")
    return re.sub(r"<tool_call>.*?</tool_call>", "call", text).strip()


def parts(talk, template=CHATML, split_at=None, **options):
    tokenizer = tiny("bytes", template)
    encoded = encode([talk], tokenizer, split_at, **options)
    assert not encoded.rejected
    return list(map(short, documents(encoded, tokenizer)))


def thought(text, reasoning, **more):
    return reply(text, reasoning_content=reasoning, **more)


def size(talk, template=CHATML, **options):
    return len(encode([talk], tiny("bytes", template), **options).ids)


@pytest.mark.parametrize("first", [thought("A", "X"), reply("<think>X</think>A"), reply("X</think>A")])
def test_a_reply_whose_reasoning_history_lacks_ends_a_document(first):
    assert parts([user("Q"), first, user("R"), thought("B", "Y")], LAST_THINKS) == [
        "u:Q a:«<think>X</think>A»",
        "u:Q a:A u:R a:«<think>Y</think>B»",
    ]


def test_replies_that_lose_nothing_share_a_document():
    talk = [user("Q"), reply("A"), user("R"), thought("B", "Y"), user("S"), reply("C")]
    assert parts(talk, LAST_THINKS) == [
        "u:Q a:«A» u:R a:«<think>Y</think>B»",
        "u:Q a:A u:R a:B u:S a:«<think></think>C»",
    ]
    assert len(parts(talk[:4], LAST_THINKS)) == len(parts(talk, OWN_BLOCK)) == 1


def test_a_round_of_tool_use_stays_together_while_the_template_keeps_its_reasoning():
    talk = [user("Q"), thought("", "X", tool_calls=[call()]), result("T"), reply("A"), user("R"), reply("B")]
    assert parts(talk, SINCE_QUESTION) == [
        "u:Q a:«<think>X</think>call» t:T a:«<think></think>A»",
        "u:Q a:call t:T a:A u:R a:«<think></think>B»",
    ]


def test_replies_that_are_not_trained_get_no_document():
    talk = [user("Q"), thought("A", "X"), user("R"), thought("B", "Y")]
    last = ["u:Q a:A u:R a:«<think>Y</think>B»"]
    assert parts(talk, LAST_THINKS, train_on="last") == last
    assert parts([talk[0], talk[1] | {"weight": 0}, *talk[2:]], LAST_THINKS) == last
    assert parts([*talk[:3], talk[3] | {"weight": 0}], LAST_THINKS) == ["u:Q a:«<think>X</think>A»"]
    assert len(parts(talk, LAST_THINKS, reasoning="strip")) == 1


@pytest.mark.parametrize("tags", [False, True])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (EMPTY_BLOCK, ["u:Q a:«<think>X</think>A»", "u:Q a:<think></think>A u:R a:«<think>Y</think>B»"]),
        (OWN_BLOCK, ["u:Q a:«<think>X</think>A» u:R a:«<think>Y</think>B»"]),
        (OPENS_BLOCK, ["u:Q a:<think> «X </think>  A» u:R a:<think> «Y </think>  B»"]),
        (
            OPENS_BLOCK.replace("m.content", "m.content.split('</think>')[-1]"),
            ["u:Q a:<think> «X </think>  A»", "u:Q a:A u:R a:<think> «Y </think>  B»"],
        ),
    ],
    ids=["never shown", "only under a key", "only in tags", "always cut out"],
)
def test_reasoning_is_trained_in_real_tags_whichever_form_the_template_takes(template, expected, tags):
    first, second = (
        reply(f"<think>\n{why}\n</think>\n\n{text}") if tags else thought(text, why)
        for text, why in ("AX", "BY")
    )
    talk, tokenizer = [user("Q"), first, user("R"), second], tiny("bytes", template)
    assert parts(talk, template) == expected
    encoded = encode([talk], tokenizer)
    assert (encoded.ids[encoded.mask == 1] == tokenizer.token_id("</think>")).sum() == 2
    assert encoded.flagged == {}


def test_reasoning_is_not_forced_on_a_template_whose_thinking_is_off():
    template = EMPTY_BLOCK.replace("assistant\n{% endif", "assistant\n<think></think>{% endif")
    assert encode([[user("Q"), thought("A", "X")]], tiny("bytes", template)).flagged == {
        "template_omits_reasoning": 1
    }


def test_inline_writes_calls_as_text_where_the_template_would_lose_some():
    one_call = LAST_THINKS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
    talk = [user("Q"), reply("", tool_calls=[call("one"), call("two")])]
    assert parts(talk, one_call, unsupported="inline") == ["u:Q a:«<think></think>call call»"]
    no_text = LAST_THINKS.replace("{{ text }}", "{{ text if not m.tool_calls }}")
    talk = [user("Q"), reply("A", tool_calls=[call()])]
    assert parts(talk, no_text, unsupported="inline") == ["u:Q a:«<think></think>A call»"]


def test_parts_without_a_bound_on_their_length_are_bounded_in_number(monkeypatch):
    monkeypatch.setattr(encoder, "MOST_PARTS", 3)
    talk = [user("Q"), thought("A", "X")] * 4
    with pytest.raises(ShardmillError, match="long: split"):
        parts(talk, LAST_THINKS)
    assert len(parts(talk, LAST_THINKS, 200)) == 4


FOUR = [system("S"), *(turn for q, a in ("QA", "RB", "UC", "VD") for turn in (user(q), reply(a)))]
TWO_AT_A_TIME = ["s:S u:Q a:«A» u:R a:«B»", "s:S u:R a:B u:U a:«C»", "s:S u:U a:C u:V a:«D»"]


def test_each_reply_follows_the_system_prompt_and_as_many_turns_as_fit():
    assert parts(FOUR, split_at=size(FOUR[:5])) == parts(FOUR, split_at=size(FOUR[:7]) - 1) == TWO_AT_A_TIME
    assert parts(FOUR, split_at=size(FOUR)) == parts(FOUR)
    assert parts(FOUR, split_at=size(FOUR[:5]), train_on="last") == TWO_AT_A_TIME[-1:]


def test_a_later_instruction_stays_with_its_question_and_a_result_with_its_call():
    assert parts([*FOUR[:3], system("N"), *FOUR[3:5]], split_at=9)[1] == "s:S s:N u:R a:«B»"
    talk = [user("Q"), reply("", tool_calls=[call()]), user("Hurry"), result("T"), reply("A")]
    assert parts(talk, LAST_THINKS, 9)[1] == "u:Q a:call u:Hurry t:T a:«<think></think>A»"


def test_an_exchange_that_cannot_fit_is_a_part_of_its_own():
    talk = [user("Q"), reply("A"), user("R" * 99), reply("B"), user("U"), reply("C")]
    assert parts(talk, split_at=60) == ["u:Q a:«A»", f"u:{'R' * 99} a:«B»", "u:U a:«C»"]


def test_a_long_round_of_tool_use_keeps_its_question_and_each_result_its_call():
    steps = [turn for n in "123" for turn in (reply(n, tool_calls=[call()]), result(f"T{n}"))]
    talk = {"messages": [user("Q"), *steps, reply("A")], "tools": [{"name": "add"}]}
    limit = size(talk | {"messages": talk["messages"][:4]}, LAST_THINKS)
    found = [part.partition(" u:") for part in parts(talk, LAST_THINKS, limit)]
    assert all('"add"' in tools for tools, _, _ in found)
    assert [rest.replace("<think></think>", "") for _, _, rest in found] == [
        "Q a:«1call» t:T1 a:«2call»",
        "Q a:2call t:T2 a:«3call»",
        "Q a:3call t:T3 a:«A»",
    ]


def test_a_system_prompt_that_is_written_into_the_first_turn_is_in_every_part():
    found = parts(FOUR, TURNS, size(FOUR[:3], TURNS, unsupported="inline"), unsupported="inline")
    assert [re.search(r"S  (\w)", part)[1] for part in found] == list("QRUV")


def test_a_conversation_is_rejected_with_all_its_parts():
    talks = [[user("Q"), reply("A"), user("R"), reply("Z")], FOUR]
    encoded = encode(talks, tiny("crossing"), 5)
    assert (list(encoded.rejected), encoded.parts, len(encoded.lengths)) == ([0], {1: 4}, 4)


def templated_parts(text, template, split_at):
    tokenizer = tiny("bytes", template)
    return documents(
        TemplatedEncoder(tokenizer, Tokenizing(templated=True), split_at).encode([text]), tokenizer
    )


def test_templated_text_is_split_at_its_markers():
    text = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in FOUR)
    assert list(map(short, templated_parts(text, CHATML, size(FOUR[:5])))) == TWO_AT_A_TIME
    first, second = "<|user|>Q<|assistant|><think>", "<|user|>R<|assistant|><think>"
    assert templated_parts(f"<s><|system|>S{first}</think>A{second}</think>B", ROLES, 12) == [
        f"<s><|system|>S{first}«</think>A<|user|>»",
        f"<s><|system|>S{second}«</think>B<|endoftext|>»",
    ]


def test_templated_text_is_not_split_at_a_result_in_a_users_turn():
    template = LAST_THINKS.replace(
        "{{ m.role }}\n", "{{ 'user\\nResult: ' if m.role == 'tool' else m.role ~ '\\n' }}"
    )
    turns = [user("Q"), reply("C"), user("Result: T"), reply("A"), user("R"), reply("B")]
    text = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in turns)
    assert list(map(short, templated_parts(text, template, 9))) == [
        "u:Q a:«C» u:Result: T a:«A»",
        "u:R a:«B»",
    ]


@pytest.mark.parametrize("template", [LAST_THINKS, SINCE_QUESTION, OWN_BLOCK], ids=range(3))
def test_each_reply_is_trained_once_after_the_longest_history_that_fits(template):
    rng = random.Random(1)
    for _ in range(10):
        talk, limit = [system("Rules")], rng.randint(60, 300)
        for n in range(rng.randint(1, 9)):
            talk.append(user(f"q{n}." + "w" * rng.randint(0, 40)))
            talk.append(thought(f"a{n}.", f"x{n}." + "w" * rng.randint(0, 60)))
        found, seen = parts(talk, template, limit), []
        lengths = encode([talk], tiny("bytes", template), limit).lengths
        for part, length in zip(found, lengths, strict=True):
            asked = list(map(int, re.findall(r"q(\d)\.", part)))
            assert part.startswith("s:Rules u:")
            assert asked == list(range(asked[0], asked[-1] + 1))
            assert length <= limit or len(asked) == 1
            seen += (own := list(map(int, re.findall(r"«<think>x(\d)\.w*</think>a\1\.»", part))))
            longer = [talk[0], *talk[2 * asked[0] - 1 : 2 * own[0] + 3]]
            assert asked[0] == 0 or size(longer, template, train_on="last") > limit
        assert seen == list(range(len(talk) // 2))

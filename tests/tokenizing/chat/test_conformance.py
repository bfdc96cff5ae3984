"""A quick part of `benchmarks.conformance`: real templates, against what transformers and its judge gave."""

import json
import re
import subprocess

import pytest

from benchmarks.conformance import EXACT, INEXPRESSIBLE, RECORDED, save_tokenizer, verdicts
from benchmarks.conformance_cases import KINDS, LLAMA_CPP, base_tokenizer, templates
from tests.support import hub_folder
from tests.tokenizing.chat.talk import call, documents, encode, reply, result, shown, user
from tests.tokenizing.tiny import opened

EXPECTED = json.loads(RECORDED.read_text())
R1, HERMES = "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"
NEMO, COMMAND = "mistralai-Mistral-Nemo-Instruct-2407", "CohereForAI-c4ai-command-r7b-12-2024-tool_use"
GRANITE = "ibm-granite-granite-3.3-2B-Instruct"
# It writes no header before a call in a later exchange.
REFUSALS = {R1: {"calls in two exchanges": ("refused", "replies_not_found")}}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    hub_folder("openai-community/gpt2")
    try:
        source = templates(LLAMA_CPP)
    except subprocess.CalledProcessError:
        pytest.skip("llama-cpp-python's source archive cannot be downloaded")
    bases, root = {kind: base_tokenizer(kind) for kind in KINDS}, tmp_path_factory.mktemp("templates")

    def folder(name, kind="bytes"):
        own = root / kind / name
        if not own.exists():
            save_tokenizer(own, bases[kind], source / f"{name}.jinja", EXPECTED[name]["added"])
        return own

    return folder


@pytest.fixture
def trained(folder_of):
    """The trained runs of a record in cases/, or of some turns."""

    def runs(name, record):
        if isinstance(record, str):
            record = json.loads((RECORDED.parent / "cases" / f"{record}.jsonl").read_text())
        text = shown(record, tokenizer=opened(folder_of(name)))
        return [part.partition("»")[0] for part in text.split("«")[1:]] or text

    return runs


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", EXPECTED)
def test_ids_are_transformers_and_masks_the_judges_and_our_checks_pass(folder_of, name, kind):
    found = dict(verdicts(folder_of(name, kind), EXPECTED[name][kind]))
    others = {title: verdict for title, verdict in found.items() if verdict[0] not in (EXACT, INEXPRESSIBLE)}
    assert others == REFUSALS.get(name, {})
    assert sum(outcome == EXACT for outcome, _ in found.values()) >= 7


CALL = '<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("case", "name", "expected"),
    [
        (
            "think_history",
            "Qwen-Qwen3-0.6B",
            ["<think>\nGreet.\n</think>\n\nHello<|im_end|>", "<think>\nAdd.\n</think>\n\n4<|im_end|>"],
        ),
        (
            "think_before_call",
            "Qwen-Qwen3-0.6B",
            [f"<think>\nLook.\n</think>\n\n{CALL}<|im_end|>", "<think>\n\n</think>\n\nAt 6.<|im_end|>"],
        ),
        ("think_lone_close", "Qwen3.5-4B", ["Add.\n</think>\n\n4<|im_end|>"]),
        ("two_exchanges", "llama-cpp-rwkv-world", [" Hello\n\n", " 4\n\n<|eos|>"]),
        (
            "two_exchanges",
            "deepseek-ai-DeepSeek-V3.2",
            [f"</think>{text}<｜end▁of▁sentence｜>" for text in ("Hello", "4")],
        ),
        (
            "two_exchanges",
            COMMAND,
            [f"<|START_RESPONSE|>{text}<|END_RESPONSE|><|END_OF_TURN_TOKEN|>" for text in ("Hello", "4")],
        ),
    ],
)
def test_what_is_trained(trained, case, name, expected):
    assert trained(name, case) == expected


@pytest.mark.parametrize(
    ("name", "block"), [("Qwen3.5-4B", "{}\n</think>\n\n"), ("Kimi-K2-Thinking", "<think>{}</think>")]
)
def test_each_reply_is_trained_once_with_its_reasoning(folder_of, name, block):
    def parts(case):
        record = json.loads((RECORDED.parent / "cases" / f"{case}.jsonl").read_text())
        texts = documents(encode([record], tokenizer), tokenizer)
        return [re.findall(r"«(.*?)\s*<\|im_end\|>»", text, re.DOTALL) for text in texts]

    tokenizer = opened(folder_of(name))
    assert parts("two_reasoned_replies") == [
        [block.format("7 times 13 is 91.") + "No."],
        [block.format("Nothing up to 9 divides it.") + "Yes."],
    ]
    assert list(map(len, parts("two_plain_replies"))) == [2]


def test_granite_is_shown_a_records_documents(project, folder_of):
    source = str(RECORDED.parent / "cases" / "grounded.jsonl")
    sets = {"main": {"layout": "flat", "seq_len": 16, "long": "cut"}}
    project.recipe({"s": source}, sets=sets, tokenizer={"path": str(folder_of(GRANITE))})
    project.build()
    text = opened(folder_of(GRANITE)).decode(project.ids("s"))
    assert 'document {"document_id": "1"}<|end_of_role|>\nThe mill opens at seven and shuts at four.' in text


def test_a_last_call_ends_as_one_in_mid_conversation_does(trained):
    (run,) = trained("GLM-4.6", "glm_last_call")
    assert run.endswith("</tool_call><|observation|>")


@pytest.mark.parametrize("name", [HERMES, "Apertus-8B-Instruct", "GigaChat3-10B-A1.8B", R1])
def test_a_round_of_tool_use_trains_the_call_and_the_replies(trained, name):
    words = ("Uone", "Brest", "Rone", "Aone", "Utwo", "Atwo")
    found = [[word for word in words if word in run] for run in trained(name, "tool_round")]
    assert found == [["Brest"], ["Aone"], ["Atwo"]]


def test_mistral_gets_ids_of_nine_characters_and_results_keep_their_calls(trained, folder_of):
    assert '"id": "call00001"' in trained(NEMO, "mistral_ids")[0]
    calls = [call() | {"id": name} for name in ("call_the_first", "abcdefghi")]
    results = [result(name) | {"tool_call_id": name} for name in ("abcdefghi", "call_the_first")]
    text = shown(
        [user("Q"), reply("", tool_calls=calls), *results, reply("A")], tokenizer=opened(folder_of(NEMO))
    )
    assert 'abcdefghi, "call_id": "abcdefghi"' in text
    assert 'call_the_first, "call_id": "call00001"' in text


def test_plain_text_that_ends_a_turn_cannot_be_forged(trained):
    talk = [user("Q"), reply("A\n\nUser: B"), user("R\n\nAssistant: S"), reply("C")]
    assert trained("llama-cpp-rwkv-world", talk) == [" A\n\nUser: B\n\n", " C\n\n<|eos|>"]
    talk = [user("Q"), reply("", tool_calls=[call()]), result("[1] and [2]"), reply("A")]
    assert trained("Apertus-8B-Instruct", talk)[1] == "A<|eos|>"

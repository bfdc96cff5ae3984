"""The expected ids are those of transformers 5.27. Where it is installed, it judges them again."""

import json
import shutil

import pytest

from shardmill.tokenizing.files import release_files
from tests.support import ROOT
from tests.tokenizing.chat.talk import encode, reply, user
from tests.tokenizing.test_files import write
from tests.tokenizing.tiny import folder_with, opened, saved

EOS = "<|endoftext|>"
TEXT, CHAT = " a b", [user("a"), reply("b")]
ROLES = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ END }}{% endfor %}"
ROLES += "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def folder(contents, files=None, end="eos_token", **config):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS} | config
    made = folder_with(contents, chat_template=ROLES.replace("END", end), **config)
    return write(made, {name: json.dumps(value).encode() for name, value in (files or {}).items()})


def sentence_piece():
    made = folder_with(
        {}, tokenizer_class="PreTrainedTokenizerFast", add_bos_token=True, bos_token="<s>", eos_token="</s>"
    )
    (made / "tokenizer.json").unlink()
    shutil.copy(ROOT / "khmer_assets/sample/khmer_sp.model", made / "tokenizer.model")
    return made


def two_token_prefix():
    names = {"<s>": 259, "<|start|>": 266}
    single = [
        *({"SpecialToken": {"id": name, "type_id": 0}} for name in names),
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    tokens = {name: {"id": name, "ids": [at], "tokens": [name]} for name, at in names.items()}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 0}}]
    steps = {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}
    return folder(saved() | {"post_processor": steps})


def llama(files=None, **config):
    return folder(
        saved("prepend"),
        files,
        tokenizer_class="LlamaTokenizer",
        bos_token="<s>",
        unk_token="<unk>",
        **config,
    )


MAP = {"eos_token": {"content": "<|end|>"}, "pad_token": "<pad>", "additional_special_tokens": ["<|done|>"]}
FOLDERS = {
    "sentence_piece": sentence_piece,
    "two_token_prefix": two_token_prefix,
    "tokens_map": lambda: folder(
        saved(), {"special_tokens_map.json": MAP}, end="'<|done|>' + pad_token + eos_token"
    ),
    "added_tokens": lambda: folder(saved(), {"added_tokens.json": {"<|done|>": 275}}, end="'<|done|>'"),
    "extra_mapping": lambda: folder(saved(), end="eot_token", extra_special_tokens={"eot_token": "<|done|>"}),
    "llama": llama,
    "llama_legacy": lambda: llama(legacy=True),
    "llama_unspaced": lambda: llama(add_prefix_space=False),
    "mistral": lambda: llama({"config.json": {"model_type": "mistral"}}),
}
# The ids of TEXT with the tokenizer's prefix, the ids of CHAT, and EOS.
EXPECTED = {
    "sentence_piece": ([2, 5, 9, 5, 31], None, 3),
    "two_token_prefix": ([259, 266, 32, 97, 32, 98], [263, 97, 256, 264, 98, 256], 256),
    "tokens_map": ([32, 97, 32, 98], [263, 97, 276, 275, 268, 264, 98, 276, 275, 268], 268),
    "added_tokens": ([32, 97, 32, 98], [263, 97, 275, 264, 98, 275], 256),
    "extra_mapping": ([32, 97, 32, 98], [263, 97, 275, 264, 98, 275], 256),
    "llama": ([362, 276, 279], [263, 278, 256, 264, 279, 256], 256),
    "llama_legacy": ([362, 276, 279], [263, 362, 256, 264, 276, 279, 256], 256),
    "llama_unspaced": ([362, 276, 279], [263, 278, 256, 264, 279, 256], 256),
    "mistral": ([276, 362, 276, 279], [263, 362, 256, 264, 276, 279, 256], 256),
}


def text_of(name):
    return "ក ខ" if name == "sentence_piece" else TEXT


@pytest.mark.parametrize("name", FOLDERS)
def test_the_ids_are_those_of_transformers(name, project, tmp_path):
    (text, chat, eos), source = EXPECTED[name], FOLDERS[name]()
    copy = tmp_path / "copy"
    copy.mkdir()
    for tokenizer in opened(source), opened(write(copy, release_files(opened(source).files))):
        assert tokenizer.prefix + tokenizer.encode([text_of(name)])[0].tolist() == text
        assert chat is None or encode([CHAT], tokenizer).ids.tolist()[: len(chat)] == chat
    project.recipe({"s": project.jsonl("s.jsonl", [text_of(name)])}, tokenizer={"path": str(source)})
    project.build()
    assert project.ids("s").tolist() == [*text, eos]


def by_transformers(name):
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(FOLDERS[name]())
    chat = tokenizer.chat_template and tokenizer.apply_chat_template(CHAT, return_dict=False)
    return tokenizer(text_of(name)).input_ids, chat, tokenizer.eos_token_id


@pytest.mark.parametrize("name", FOLDERS)
def test_transformers_still_gives_them(name):
    if name == "sentence_piece":
        try:
            import sentencepiece.sentencepiece_model_pb2  # noqa: F401
        except Exception as error:
            pytest.skip(f"transformers cannot convert the model with this protobuf: {error}")
    assert by_transformers(name) == EXPECTED[name]

"""The sample, built once and read as Fruit's trainer reads it."""

import json
import shutil

import numpy as np
import pyarrow.parquet
import pytest
import tokenizers
import yaml

from scripts.fruit_sample.__main__ import SAMPLE, write_sample
from scripts.fruit_sample.prose import PROBE
from shardmill.building.context import Settings, Workspace
from shardmill.building.release import build
from shardmill.recipe.load import load_recipe
from tests.support import snapshot

TOKENIZER = tokenizers.Tokenizer.from_file(str(SAMPLE / "tokenizer/tokenizer.json")).compile()
PRETRAIN = {"glm_regen": 0.3, "glm_magpie": 0.15, "fineweb_edu": 0.2, "wiki_en": 0.07, "wiki_zh": 0.03}
PRETRAIN |= {"tinystories": 0.08, "reap_calib": 0.07, "spdx": 0.07, "code": 0.03}
SFT = {"sft_regen": 0.65, "sft_magpie": 0.25, "replay_fineweb": 0.07, "replay_wiki": 0.03}


def built(folder, recipe=SAMPLE / "recipe.yaml"):
    outcome = build(load_recipe(recipe), Settings(Workspace.at(folder), workers=1))
    assert outcome.verdict.passed, outcome.verdict.failures()
    assert not [note for note in outcome.index.notes if note.kind.endswith("_files")]
    return folder / "out/sample/fruit"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return built(tmp_path_factory.mktemp("fruit"))


def decoded(ids):
    return TOKENIZER.decode(ids.tolist(), skip_special_tokens=False)


def lane_text(release, lane):
    return decoded(np.fromfile(release / f"{lane}.u32", "<u4"))


def test_the_sample_has_the_real_lanes_and_weights(release):
    for name, weights in {"manifest.json": PRETRAIN, "sft/manifest.json": SFT}.items():
        manifest = json.loads((release / name).read_text())
        assert manifest["weights"] == weights
        assert not manifest["notices"]
    assert list(json.loads((release / "manifest.json").read_text())["withheld"]) == ["code"]
    assert (release / "sft/replay_wiki.u32").read_bytes() == (release / "wiki_en.u32").read_bytes()
    assert not list(release.rglob("*aider*"))


def test_the_sample_changes_only_the_full_recipes_inputs_and_sizes():
    sample, full = load_recipe(SAMPLE / "recipe.yaml"), load_recipe(SAMPLE.parent / "recipe.yaml")
    assert full.publish.repo is None
    assert (
        full.sources["spdx"].loader.options["leave_out"] == full.held_out["apache_2"].loader.options["only"]
    )
    assert sample.sources.keys() == full.sources.keys()
    assert not any(source.on_hub for source in sample.sources.values())
    for name, lane in full.lanes.items():
        assert sample.lanes[name].but(max_tokens=lane.max_tokens) == lane
        assert bool(sample.lanes[name].max_tokens) == bool(lane.max_tokens)


@pytest.mark.parametrize("lane", ["sft_regen", "sft_magpie"])
def test_sft_trains_on_replies_without_their_reasoning(release, lane):
    ids = np.fromfile(release / f"sft/{lane}.u32", "<u4")
    mask = np.fromfile(release / f"sft/{lane}.mask.u8", np.uint8)
    text, trained = decoded(ids), decoded(ids[mask == 1])
    assert text.count("<|assistant|><think></think>") == text.count("</think>") > 100
    assert "Multiply first" in lane_text(release, lane.replace("sft", "glm"))
    assert "Multiply first" not in text
    assert "How many are left?" in text
    assert "How many are left?" not in trained
    assert " are left.<|endoftext|>" in trained
    assert " are left.<|user|>" in trained


def test_the_template_renders_reasoning_and_tool_calls(project):
    call = {"type": "function", "function": {"name": "add", "arguments": {"terms": [1, 2]}}}
    messages = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "U"},
        {"role": "assistant", "reasoning_content": "R", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "A"},
    ]
    source = project.jsonl("chat.jsonl", [{"messages": messages}])
    project.recipe({"chat": source}, tokenizer=str(SAMPLE / "tokenizer"))
    project.build()
    ids, mask = project.ids("chat"), np.fromfile(project.out / "chat.mask.u8", np.uint8)
    calling = "R</think><tool_call>add<arg_key>terms</arg_key><arg_value>[1, 2]</arg_value></tool_call>"
    assert decoded(ids) == (
        f"[gMASK]<sop><|system|>S<|user|>U<|assistant|><think>{calling}"
        "<|observation|><tool_response>3</tool_response><|assistant|><think></think>A<|endoftext|>"
    )
    assert f"{calling}<|observation|>" in decoded(ids[mask == 1])
    assert "3" not in decoded(ids[mask == 1])


@pytest.mark.parametrize("lane", ["sft_regen", "sft_magpie", "sft_aider"])
def test_sft_cuts_a_reply_at_its_last_closing_tag(project, lane):
    said = "<think>A greeting.</think>Not quite.</think>Hello."
    messages = [{"role": "user", "content": "Say hello."}, {"role": "assistant", "content": said}]
    full = yaml.safe_load((SAMPLE.parent / "recipe.yaml").read_text())
    own = {key: value for key, value in full["lanes"][lane].items() if key not in ("source", "where")}
    tokenizer = full["tokenizer"] | {"path": str(SAMPLE / "tokenizer")}
    project.recipe(
        {"s": project.jsonl("s.jsonl", [{"messages": messages}])}, lanes={"s": own}, tokenizer=tokenizer
    )
    project.build()
    mask = np.fromfile(project.out / "s.mask.u8", np.uint8)
    assert decoded(project.ids("s")[mask == 1]) == "Hello.<|endoftext|>"


def test_cut_off_replies_stay_out_of_sft(release):
    rows = [json.loads(line) for line in (SAMPLE / "data/magpie.jsonl").read_text("utf-8").splitlines()]
    cut = [row["conversations"][-1]["value"][-15:] for row in rows if row.get("finish_reason") == "length"]
    assert any(f"{end}<|endoftext|>" in lane_text(release, "glm_magpie") for end in cut)
    assert not any(f"{end}<|endoftext|>" in lane_text(release, "sft/sft_magpie") for end in cut)


def test_reap_conversations_are_text_and_not_json(release):
    text = lane_text(release, "reap_calib")
    assert "How many are left?\n" in text
    assert '"messages"' not in text


def test_the_probe_licence_is_in_no_lane(release):
    quotation = PROBE.splitlines()[2]
    pages = pyarrow.parquet.read_table(SAMPLE / "data/fineweb_edu.parquet")["text"].to_pylist()
    assert sum(quotation in page for page in pages) == 1
    assert not [lane for lane in PRETRAIN if quotation in lane_text(release, lane)]
    assert lane_text(release, "spdx").count("Licence (made up)") == 12


def test_an_aider_tree_adds_a_lane_a_file_and_a_warning(release, tmp_path, exercise, monkeypatch):
    for number in range(8):
        exercise(f"task{number}", f"# aider chat started at 1\n#### Solve {number}\n{'pass; ' * 100}")
    monkeypatch.setenv("SHARDMILL_AIDER_RUNS", str(tmp_path / "runs"))
    shutil.copytree(release.parents[2], tmp_path / "work")
    out = built(tmp_path / "work")
    manifest = json.loads((out / "sft/manifest.json").read_text())
    assert manifest["weights"] == pytest.approx(
        {lane: 0.95 * w for lane, w in SFT.items()} | {"sft_aider": 0.05}
    )
    assert "contaminated" in manifest["notices"][0]
    assert "contaminated" in (out / "README.md").read_text()
    assert len((out / "sft/sft-aider.jsonl").read_text().splitlines()) == 8
    assert "sft/sft-aider.jsonl" in (out / "MANIFEST.sha256").read_text()
    assert not [name for name, data in snapshot(out).items() if str(tmp_path).encode() in data]


def test_the_script_makes_the_committed_sample(tmp_path):
    write_sample(tmp_path)
    made = snapshot(tmp_path)
    assert made.keys() == snapshot(SAMPLE).keys() - {"recipe.yaml", "tokenizer/chat_template.jinja"}
    for name, data in made.items():
        if name.endswith(".parquet"):  # its bytes hold pyarrow's version
            assert pyarrow.parquet.read_table(tmp_path / name) == pyarrow.parquet.read_table(SAMPLE / name)
        else:
            assert data == (SAMPLE / name).read_bytes(), name

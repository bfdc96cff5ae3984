"""The sample, read as Zenyx's trainer reads it, and the full recipe against a stand-in Hub."""

import hashlib
import json
import re
import shutil
from collections import defaultdict

import numpy as np
import pytest
import tokenizers

from shardmill.base.progress import Progress
from shardmill.building.context import Settings, Workspace
from shardmill.building.partial import build_shards
from shardmill.building.release import build
from shardmill.recipe.load import load_recipe
from shardmill.shard_formats.spans import SPAN
from tests.stand_in_hub import StandInHub
from tests.stand_in_hub.contents import card
from tests.support import ROOT, byte_tokenizer, snapshot

SAMPLE = ROOT / "zenyx_assets" / "sample"
TOKENIZER = tokenizers.Tokenizer.from_file(str(SAMPLE / "tokenizer/tokenizer.json")).compile()
PERCENT = {"smoltalk": 26, "tulu3": 15, "mot_science": 10, "arith_levels": 9, "arith_multi_mixed": 7}
PERCENT |= {"hierarchy": 5, "math_sft": 5, "opc1_realuser": 5, "zenyx_synth": 4, "arith_sagheer": 4}
PERCENT |= {"tool_calc": 3, "mot_math": 2, "opc2_edu": 2, "cardano": 2, "identity": 1}


def built(folder, recipe):
    outcome = build(load_recipe(recipe), Settings(Workspace.at(folder), workers=1))
    assert outcome.verdict.passed, outcome.verdict.failures()
    assert not [note for note in outcome.index.notes if note.kind.endswith("_files")]
    return outcome.folder


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return built(tmp_path_factory.mktemp("zenyx"), SAMPLE / "recipe.yaml")


@pytest.fixture(scope="module")
def conversations(release):
    """Each lane's conversations, as ids and mask."""
    lanes, found = read(release, "meta.json")["lanes"], defaultdict(list)
    for path in sorted(release.glob("shard-*.npz")):
        ids, mask = (np.load(path, allow_pickle=False)[name].reshape(-1) for name in ("ids", "mask"))
        for start, length, lane, *_ in np.fromfile(release / f"documents/{path.stem}.spans", SPAN).tolist():
            found[lanes[lane]].append((ids[start : start + length], mask[start : start + length]))
    return found


def read(release, name):
    return json.loads((release / name).read_text())


def decoded(ids):
    return TOKENIZER.decode(ids.tolist(), skip_special_tokens=False)


def test_plain_numpy_agrees_with_meta(release):
    shards, meta = [np.load(path) for path in sorted(release.glob("shard-*.npz"))], read(release, "meta.json")
    assert [shard["ids"].shape for shard in shards] == [(32, 2049)] * 3 + [(24, 2049)]
    assert (meta["context_window"], meta["rows"]) == (2048, 120)
    assert meta["trained_tokens"] == sum(shard["mask"][:, 1:].sum() for shard in shards)
    assert (
        meta["tokenizer_sha256"]
        == hashlib.sha256((SAMPLE / "tokenizer/tokenizer.json").read_bytes()).hexdigest()
    )
    assert len(bytes.fromhex(meta["pipeline_sha256"])) == 32
    assert meta["effort"]["smoltalk"]["low"] == meta["effort"]["mot_science"]["none"] == 0
    assert meta["effort"]["math_sft"]["none"] == 0 < meta["effort"]["math_sft"]["low"]


def test_all_15_sources_have_their_shares(conversations):
    tokens = {lane: sum(len(ids) for ids, _ in found) for lane, found in conversations.items()}
    assert {lane: 100 * n / sum(tokens.values()) for lane, n in tokens.items()} == pytest.approx(
        PERCENT, abs=0.1
    )


def test_replies_and_calls_are_trained_and_nothing_else(conversations):
    for ids, mask in (each for found in conversations.values() for each in found):
        replies = re.findall(r"<\|assistant\|>\n(.*?<\|end\|>)", decoded(ids), re.DOTALL)
        assert decoded(ids[mask == 1]) == "".join(replies)
    for lane, tool in {"tool_calc": "calculator", "zenyx_synth": "stock"}.items():
        ids, mask = next(each for each in conversations[lane] if "<|tool|>" in decoded(each[0]))
        assert f'TOOL: {{"name": "{tool}"' in decoded(ids[mask == 1])
    assert all("<think>" in decoded(ids[mask == 1]) for ids, mask in conversations["math_sft"])
    assert any("Zenyx-Mini" in decoded(ids) for ids, _ in conversations["identity"])


def test_the_manifests_cover_every_source(release):
    sources, state = read(release, "manifest_sft.json")["sources"], read(release, "state.json")
    assert (
        sources.keys() == state["epochs"].keys() == {*state["readers"], *state["generators"]} == set(PERCENT)
    )
    assert (len(sources["smoltalk"]["files"]), sources["smoltalk"]["data_format"]) == (2, "parquet")
    assert state["generators"]["identity"] == 60


def test_one_shard_is_rebuilt_alone_to_the_same_bytes(release, tmp_path):
    copy = shutil.copytree(release, tmp_path / "out/sample/zenyx")
    (copy / "shard-00002.npz").unlink()
    settings = Settings(Workspace.at(tmp_path), workers=1)
    assert not build_shards(load_recipe(SAMPLE / "recipe.yaml"), "sft", ["2"], settings, Progress()).findings
    assert snapshot(copy) == snapshot(release)


def upstream(configs):
    """A dataset repo's files: a card, and one of the sample's files for each config."""
    paths = {config: SAMPLE / "data" / name for config, name in configs.items()}
    files = {f"{config}/{path.name}": path.read_bytes() for config, path in paths.items()}
    return {"README.md": card({config: {"train": f"{config}/*"} for config in configs}), **files}


def test_a_rehearsal_of_the_full_recipe(tmp_path):
    repos = {
        "HuggingFaceTB/smoltalk": upstream({"all": "smoltalk/train-00000-of-00002.parquet"}),
        "allenai/tulu-3-sft-mixture": upstream({"default": "tulu3.parquet"}),
        "open-r1/Mixture-of-Thoughts": upstream(
            {"science": "mot_science.parquet", "math": "mot_math.parquet"}
        ),
        "nvidia/Nemotron-SFT-Math-v3": {"data/train.jsonl": (SAMPLE / "data/math_sft.jsonl").read_bytes()},
        "OpenCoder-LLM/opc-sft-stage1": upstream({"realuser_instruct": "opc1_realuser.parquet"}),
        "OpenCoder-LLM/opc-sft-stage2": upstream({"educational_instruct": "opc2_edu.parquet"}),
        "Arko007/zenyx-v3-synthetic-sft-v4": upstream({"default": "zenyx_synth.jsonl"}),
        "SagheerLab/Arithmetic-Reasoning": upstream({"default": "arith_sagheer.parquet"}),
        "decimalist/cardano": upstream({"default": "cardano.jsonl"}),
    }
    full = load_recipe(SAMPLE.parent / "recipe.yaml")
    assert (full.sets["sft"].rows, full.sets["sft"].rows_per_shard, full.publish.repo) == (
        149_571,
        8192,
        None,
    )
    # Small pieces keep the generators from making thousands of records for a few rows.
    generated = {n: s.but(piece_bytes=1 << 16) for n, s in full.sources.items() if s.generator}
    recipe = full.but(sources=full.sources | generated, sets={"sft": full.sets["sft"].scaled(0.001)})
    with StandInHub() as hub:
        commits = {name: hub.add(name, files) for name, files in repos.items()}
        # The template must work with a tokenizer that has no control token but EOS.
        tokenizer = snapshot(byte_tokenizer(tmp_path / "tokenizer", controls=["</s>"], template=None))
        hub.add("Arko007/Zenyx-100M-Base", tokenizer, kind="model")
        outcome = build(recipe, Settings(Workspace.at(tmp_path), workers=1))
    assert outcome.verdict.passed, outcome.verdict.failures()
    sources, meta = read(outcome.folder, "manifest_sft.json")["sources"], read(outcome.folder, "meta.json")
    assert {source["commit"] for source in sources.values()} == {None, *commits.values()}
    assert sources["mot_math"]["files"] == ["math/mot_math.parquet"]
    assert (meta["rows"], meta["shards"]) == (150, 19)
    assert meta["shares"] == pytest.approx({lane: n / 100 for lane, n in PERCENT.items()}, abs=0.003)

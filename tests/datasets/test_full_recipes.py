"""The full recipes at a small scale, against repos with their upstreams' names, layouts and columns.

The text is generated. docs/datasets says which of the layouts and columns are assumed.
"""

import json
import random
from collections import Counter

import numpy as np
import pytest

from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.building.release import build
from shardmill.recipe.load import load_recipe
from shardmill.tools.fetch import fetch
from shardmill.tools.publish import publish
from tests.stand_in_hub.contents import card, jsonl, parquet
from tests.support import CHATML, IM_START, ROOT, WORDS, byte_tokenizer, snapshot, texts


@pytest.fixture
def rehearse(project, hub, monkeypatch):
    """Builds, publishes and fetches. Returns the index, the local folder and the fetched one."""

    def rehearse(name, scale):
        monkeypatch.setenv("SHARDMILL_PROFILE", "full")
        monkeypatch.setenv("SHARDMILL_SCALE", str(scale))
        monkeypatch.setenv("SHARDMILL_SPDX_URL", f"{hub.url}/pages/spdx")
        assert load_recipe(name).publish.repo is None
        monkeypatch.setenv(f"SHARDMILL_{name.upper()}_REPO", f"me/{name}")
        served, recipe = {repo.at("main").sha for repo in hub.repos.values()}, load_recipe(name)
        outcome = build(recipe, project.settings())
        assert outcome.verdict.passed, outcome.verdict.failures()
        assert outcome.folder == project.folder / "out" / f"scale-{scale}" / name

        lock = Lock.read(outcome.folder / LOCK_FILE)
        pins = [pin for _, pin in lock.files.values()]
        assert {pin.revision for pin in pins if pin.revision} | {lock.tokenizer.revision} == served
        assert not [pin.name for pin in pins if "unwanted" in pin.name or "validation" in pin.name]

        publish(recipe, project.settings())
        return outcome.index, outcome.folder, fetch(f"me/{name}", project.folder / "fetched").folder

    return rehearse


def add_configs(hub, repo, configs):
    """Parquet under a folder for each config, beside a config and a split that must not be read."""
    files, globs = {}, {}
    for config, records in (configs | {"unwanted": ["not this"]}).items():
        for part in (0, 1):
            files[f"{config}/train-0000{part}-of-00002.parquet"] = parquet(records[part::2], 100)
        files[f"{config}/validation-00000-of-00001.parquet"] = parquet(["not this"])
        globs[config] = {split: f"{config}/{split}-*" for split in ("train", "validation")}
    hub.add(repo, files | {"README.md": card(globs)})


def add_default(hub, repo, records):
    files = {"data/train-00000-of-00001.parquet": parquet(records, 100)}
    hub.add(repo, files | {"data/validation-00000-of-00001.parquet": parquet(records[:1])})


def pairs(count, tag):
    return zip(texts(count, f"{tag} ask", 20), texts(count, f"{tag} reply", 40), strict=True)


def sharegpt(count, tag, thought=""):
    return [
        {"conversations": [{"from": "human", "value": ask}, {"from": "gpt", "value": thought + reply}]}
        for ask, reply in pairs(count, tag)
    ]


def messages(count, tag, thought="", **more):
    return [
        {
            "messages": [
                {"role": "user", "content": ask},
                {"role": "assistant", "content": thought + reply, **more},
            ]
        }
        for ask, reply in pairs(count, tag)
    ]


def pages(count, tag):
    return [{"id": str(n), "title": tag, "text": text} for n, text in enumerate(texts(count, tag, 120))]


def test_fruit(hub, rehearse):
    hub.add("zai-org/GLM-5.2-FP8", snapshot(ROOT / "fruit_assets/sample/tokenizer"), kind="model")
    regen = [
        row | {"finish_reason": ("stop", "length")[n % 5 == 0]}
        for n, row in enumerate(sharegpt(900, "regen", "hidden thought</think>"))
    ]
    add_default(hub, "mgoin/open-perfectblend-glm5.2-regen", regen)
    magpie = [
        row | {"finish_reason": ("stop", "length")[n % 5 == 0]}
        for n, row in enumerate(sharegpt(600, "magpie"))
    ]
    hub.add("mgoin/GLM-5.2-FP8-magpie-ultrachat", {"train.jsonl": jsonl(magpie)})
    hub.add(
        "HuggingFaceFW/fineweb-edu",
        {
            "README.md": card({"default": {"train": "data/*/*"}, "sample-10BT": {"train": "sample/10BT/*"}}),
            "data/CC-MAIN-2024-10/unwanted.parquet": parquet(["not this"]),
            **{f"sample/10BT/00{n}_00000.parquet": parquet(pages(600, f"web{n}"), 100) for n in (0, 1)},
        },
    )
    add_configs(
        hub, "wikimedia/wikipedia", {"20231101.en": pages(600, "en"), "20231101.zh": pages(300, "百科")}
    )
    add_default(hub, "roneneldan/TinyStories", texts(400, "story", 80))
    calibration = [*texts(30, "plain"), *map(json.dumps, messages(30, "reap"))]
    hub.add(
        "brandonmusic/GLM-5.2-EXL3-TR3-3.0bpw",
        {"calibration_encoder/calibration/reap_recall_calib.jsonl": jsonl(calibration)},
        kind="model",
    )
    code = {
        name: jsonl({"content": text, "lang": name} for text in texts(200, name, 80))
        for name in ("c", "python")
    }
    hub.add("bigcode/the-stack-smol", {f"data/{name}/data.json": data for name, data in code.items()})
    lengths = {"Apache-2.0": 1500, "MIT": 160, "0BSD": 100, "Zlib": 130, "ISC": 110}
    licences = {name: " ".join(random.Random(name).choices(WORDS, k=k)) for name, k in lengths.items()}
    hub.pages["spdx/json/licenses.json"] = json.dumps(
        {"licenses": [{"licenseId": name} for name in licences]}
    ).encode()
    for name, text in licences.items():
        hub.pages[f"spdx/json/details/{name}.json"] = json.dumps({"licenseText": text}).encode()

    index, local, fetched = rehearse("fruit", 0.0001)
    pretrain, sft = index.sets["pretrain"].lanes, index.sets["sft"].lanes
    assert len(pretrain) == 9 and list(sft) == ["sft_regen", "sft_magpie", "replay_fineweb", "replay_wiki"]
    assert all(lane.account.written for lane in [*pretrain.values(), *sft.values()])
    assert 140_000 < pretrain["fineweb_edu"].account.written < 160_000
    for account in (sft["sft_regen"].account, sft["sft_magpie"].account):
        assert 0.15 < account.dropped["where_finish_reason"] / account.records < 0.25
    assert index.held_out["apache_2"].texts == 1
    assert (local / "code.u32").exists() and not (fetched / "code.u32").exists()
    assert (fetched / "sft/replay_wiki.u32").read_bytes() == (local / "wiki_en.u32").read_bytes()


def test_fruits_code_lane_samples_every_language(project, hub, monkeypatch):
    """The cap is a quarter of the upstream and about 150 pieces, as it is at full size."""
    languages = [f"language{number:02}" for number in range(30)]
    files = {
        f"data/{name}/data.json": jsonl({"content": f"{name} {n} " * 20, "lang": name} for n in range(80))
        for name in languages
    }
    hub.add("bigcode/the-stack-smol", files)
    monkeypatch.setenv("SHARDMILL_PROFILE", "full")
    monkeypatch.setenv("SHARDMILL_SCALE", "0.001")
    fruit, mine = load_recipe("fruit"), load_recipe(project.recipe({"code": "unused"}))
    sources = {"code": fruit.sources["code"].but(piece_bytes=1024)}
    project.out = build(
        mine.but(sources=sources, lanes={"code": fruit.lanes["code"]}), project.settings()
    ).folder
    drawn = Counter(text.split()[0] for text in project.documents("code"))
    assert sorted(drawn) == languages and drawn.total() < 30 * 80 / 3


def test_zenyx(hub, rehearse):
    def instructions(tag):
        return [{"instruction": ask, "output": reply} for ask, reply in pairs(300, tag)]

    hub.add("Arko007/Zenyx-100M-Base", snapshot(ROOT / "zenyx_assets/sample/tokenizer"), kind="model")
    add_configs(hub, "HuggingFaceTB/smoltalk", {"all": messages(1200, "smol")})
    add_default(hub, "allenai/tulu-3-sft-mixture", messages(800, "tulu"))
    thoughts = {name: messages(500, name, "<think>\nWeigh it.\n</think>\n") for name in ("science", "math")}
    add_configs(hub, "open-r1/Mixture-of-Thoughts", thoughts)
    solved = jsonl(messages(300, "solve", reasoning_content="Step by step."))
    hub.add("nvidia/Nemotron-SFT-Math-v3", {"data/train.jsonl": solved})
    add_configs(hub, "OpenCoder-LLM/opc-sft-stage1", {"realuser_instruct": instructions("user")})
    add_configs(hub, "OpenCoder-LLM/opc-sft-stage2", {"educational_instruct": instructions("edu")})
    # The columns of these three are unknown, so each gets another common shape.
    hub.add("Arko007/zenyx-v3-synthetic-sft-v4", {"train.jsonl": jsonl(messages(300, "synth"))})
    add_default(
        hub, "SagheerLab/Arithmetic-Reasoning", [{"question": q, "answer": a} for q, a in pairs(300, "sum")]
    )
    hub.add("decimalist/cardano", {"cardano.json": json.dumps(sharegpt(200, "chain"))})

    index, local, fetched = rehearse("zenyx", 0.0005)
    lanes = index.sets["sft"].lanes
    assert len(lanes) == 15 and all(lane.account.written for lane in lanes.values())
    shapes = [np.load(shard)["ids"].shape for shard in fetched.glob("shard-*.npz")]
    assert sum(rows for rows, _ in shapes) == 75 and {width for _, width in shapes} == {2049}
    assert hub.repo("HuggingFaceTB/smoltalk").at("main").sha in (fetched / "manifest_sft.json").read_text()
    # A recipe that has `ignore` or `where` stays behind, since those may name people.
    differing = {name for name, _ in snapshot(fetched).items() ^ snapshot(local).items()}
    assert differing == {"MANIFEST.sha256", "shardmill.recipe.json"}


@pytest.mark.parametrize(("own", "opening"), [(CHATML, [IM_START, *b"user"]), (None, [*b"<|use"])])
def test_zenyx_takes_its_tokenizers_template_where_there_is_one(project, hub, monkeypatch, own, opening):
    tokenizer = snapshot(byte_tokenizer(project.folder / "upstream", template=own))
    hub.add("Arko007/Zenyx-100M-Base", tokenizer, kind="model")
    monkeypatch.setenv("SHARDMILL_PROFILE", "full")
    mine = load_recipe(project.recipe({"talk": project.jsonl("talk.jsonl", messages(3, "talk"))}))
    assert build(mine.but(tokenizer=load_recipe("zenyx").tokenizer), project.settings()).verdict.passed
    assert project.ids("talk")[:5].tolist() == opening


def test_khmer(hub, rehearse):
    sample = ROOT / "khmer_assets/sample"

    def records(name):
        return [json.loads(line) for line in (sample / name).read_bytes().splitlines()]

    hub.add(
        "Panhapich/khmer-sp-8k", {"khmer_sp.model": (sample / "khmer_sp.model").read_bytes()}, kind="model"
    )
    corpus = {"all_text_segmented.txt": (sample / "segmented.txt").read_bytes(), "unwanted.txt": "not this"}
    hub.add("Panhapich/khmer-text-corpus", corpus)
    add_default(hub, "nphearum/khmer-raw-text-3M-v2", records("raw_text.jsonl"))
    add_configs(hub, "wikimedia/wikipedia", {"20231101.km": records("wiki_km.jsonl")})

    index, _, fetched = rehearse("khmer", 0.0002)
    assert all(lane.account.written for lane in index.sets["llada"].lanes.values())
    for name in ("train_0000.npy", "train_0001.npy", "val_0000.npy"):
        rows = np.load(fetched / name)
        assert (rows.dtype, rows.shape[1]) == (np.uint16, 512)

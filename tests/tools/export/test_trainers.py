"""With no flag, an export suits its trainer or stops. Each trainer's loading rules are restated here."""

import json
from collections import Counter

import numpy as np
import pytest

from shardmill.base.errors import ShardmillError
from shardmill.tools.export import export_release
from tests.reader.releases import PROSE, TALK, edit_json, text_tokens
from tests.support import EOS, byte_tokenizer, texts
from tests.tools.export.test_export import read, read_llmc


def build(project, lanes, name="main", recipe=None, **spec):
    sources = {lane: project.jsonl(f"{lane}.jsonl", records) for lane, records in lanes.items()}
    project.recipe(sources, sets={name: {"layout": "flat", **spec}}, **recipe or {})
    project.build()


def decoded(sequences):
    return [bytes(ids[:-1]).decode() for ids, _ in sequences]


def test_datasets_keeps_the_splits_apart_whatever_the_names(project, shardmill, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    build(project, {"test": PROSE}, "train", val_tokens=400)
    shardmill("export", project.out, "there", "--to", "parquet")
    splits = datasets.load_dataset(str(project.folder / "there"), cache_dir=str(project.folder / "cache"))
    assert list(splits) == ["train", "validation"]
    train, validation = (list(splits[split]["input_ids"]) for split in splits)
    assert 400 <= sum(map(len, validation)) < 600 and not any(ids in train for ids in validation)
    assert sorted(train + validation) == sorted(map(text_tokens, PROSE))


@pytest.mark.parametrize("to", ["megatron", "nanotron", "llmc", "nanogpt"])
def test_prompts_are_trained_only_on_request(release, project, shardmill, to):
    with pytest.raises(
        ShardmillError, match=r"prompts of `talk`.*--train-on-prompts.*--to parquet"
    ) as raised:
        shardmill("export", release, "there", "--to", to)
    assert "--split-at-eos" not in str(raised.value) and not list(project.folder.glob("*there*"))
    shardmill("export", release, "there", "--to", to, "--train-on-prompts")
    shardmill("export", release / "rows", "text", "--to", to)


def test_turns_become_documents_only_on_request(project, shardmill):
    byte_tokenizer(project.folder / "tokenizer", ("<|im_end|>", "<|im_start|>"))
    build(project, {"talk": TALK})
    for to in ("megatron", "nanotron"):
        with pytest.raises(ShardmillError, match=r"--train-on-prompts.*--split-at-eos"):
            shardmill("export", project.out, to, "--to", to)
        with pytest.raises(ShardmillError, match="`talk` has one after each turn"):
            shardmill("export", project.out, to, "--to", to, "--train-on-prompts")
        shardmill("export", project.out, to, "--to", to, "--train-on-prompts", "--split-at-eos")
    shardmill("export", project.out, "parquet", "--to", "parquet")


def test_parquet_has_a_flat_set_s_weights_unless_asked_not_to(project, shardmill):
    lanes = {"a": texts(200, "a"), "b": texts(200, "b")}
    build(project, lanes, mix={"a": 0.8, "b": 0.2}, dtype="uint16")
    shardmill("export", project.out, "mixed", "--to", "parquet")
    rows = decoded(read("parquet", project.folder / "mixed/main/train", "all"))
    share = sum(len(text) + 1 for text in rows if text in lanes["a"]) / sum(len(text) + 1 for text in rows)
    assert share == pytest.approx(0.8, abs=0.005)
    shardmill("export", project.out, "apart", "--to", "parquet", "--no-mix")
    assert {
        lane: decoded(read("parquet", project.folder / "apart/main/train", lane)) for lane in lanes
    } == lanes
    for flags in (["llmc"], ["parquet", "--seed", 1]):
        with pytest.raises(ShardmillError, match="cannot go with `--no-mix`"):
            shardmill("export", project.out, "never", "--no-mix", "--to", *flags)


@pytest.mark.parametrize("layout", ["flat", "packed"])
def test_a_lane_comes_as_often_as_it_is_repeated(project, layout):
    lanes = {"a": texts(60, "a"), "b": texts(90, "b")}
    spec = {"val_tokens": 200} if layout == "flat" else {"seq_len": 200, "val_documents": 6}
    build(project, lanes, recipe={"lanes": {"a": {"repeat": 5}}}, layout=layout, **spec)
    for to, mix in [("parquet", None), ("megatron", None), ("nanotron", True)]:
        done, found = export_release(project.out, project.folder / to, to, mix=mix), {}
        for each in done.streams:
            sequences = read(to, project.folder / to / "main" / each.split, each.name)
            found.setdefault(each.split, Counter()).update(decoded(sequences))
        assert set(found["validation"].values()) == {1} and not any("repeated" in n for n in done.warnings)
        wanted = dict.fromkeys(lanes["a"], 5) | dict.fromkeys(lanes["b"], 1)
        assert found["train"] == {text: n for text, n in wanted.items() if text not in found["validation"]}


def test_a_trainer_that_runs_sequences_together_gets_split_documents_whole(project):
    records = texts(80, words=30)
    build(project, {"a": records}, layout="packed", seq_len=64)
    export_release(project.out, project.folder / "there", "megatron")
    found = read("megatron", project.folder / "there/main/train", "all")
    assert sorted(ids for ids, _ in found) == sorted(map(text_tokens, records))


def test_the_parts_around_a_short_row_are_not_joined(project):
    records = texts(80, words=30)
    build(project, {"a": records}, layout="rows", seq_len=32, rows_per_shard=3, short_rows=0.3)
    for mix in (True, False):
        export_release(project.out, project.folder / str(mix), "megatron", mix=mix)
        for ids, _ in read("megatron", project.folder / f"{mix}/main/train", "all"):
            assert any(bytes(token for token in ids if token != EOS).decode() in text for text in records)


def test_modded_nanogpt_finds_all_that_it_reads(project):
    def like_gpt2(tokenizer):
        tokenizer["model"]["vocab"] |= {f"unused{n}": n for n in range(256, 50_256)}
        tokenizer["added_tokens"] = [tokenizer["added_tokens"][0] | {"id": 50_256}]

    def documents(ids):
        assert ids[0] == 50_256
        parts = np.split(ids, np.flatnonzero(ids == 50_256))
        return [bytes(part[1:].tolist()).decode() for part in parts if len(part) > 1]

    edit_json(project.folder / "tokenizer/tokenizer.json", like_gpt2)
    build(project, {"a": PROSE}, val_tokens=400)
    done = export_release(project.out, folder := project.folder / "there", "llmc")
    first, second = map(read_llmc, sorted(folder.glob("main/main_train_*.bin")))
    (validation,) = map(read_llmc, folder.glob("main/main_val_*.bin"))
    assert first.dtype == np.uint16 and abs(len(first) - len(second)) < 250
    # It takes steps of this size from one file, as long as two more tokens follow the step.
    assert 5 * 2_097_152 + 1 < len(validation) == done.streams[1].tokens < 10_490_000
    train = documents(first) + documents(second)
    held = [text for text in PROSE if text not in train]
    size = sum(len(text) + 1 for text in held)
    assert len(train) + len(held) == len(PROSE) and sorted(documents(validation[:size])) == sorted(held)
    assert (validation[:-1].reshape(-1, size) == validation[:size]).all()
    assert "raise `max_num_docs`" in done.warnings[0] and "are repeated" in done.warnings[1]


def test_nanotron_s_metadata_names_a_tokenizer_that_loads(copy, project, shardmill):
    def named(target, *flags):
        shardmill("export", copy / "rows", target, "--to", "nanotron", *flags)
        (line,) = {path.read_text().split("\n")[0] for path in project.folder.glob(f"{target}/**/*.metadata")}
        name, size = line.split("|")
        assert size == "2"
        return name

    assert named("local") == str(project.folder / "local/tokenizer")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (project.folder / "local/tokenizer" / name).read_bytes() == (
            copy / "tokenizer" / name
        ).read_bytes()
    assert str(project.folder) not in (project.folder / "local/export.json").read_text()
    assert named("given", "--tokenizer-name", "/data/tokenizer") == "/data/tokenizer"
    for target in ((project.folder / "bucket").as_uri(), "a|b"):
        with pytest.raises(ShardmillError, match="--tokenizer-name"):
            named(target)
    edit_json(
        copy / "shardmill.json", lambda index: index["tokenizer"].update(name="some/repo", revision="0f")
    )
    assert named("hub") == "some/repo"
    assert json.loads((project.folder / "hub/export.json").read_text())["tokenizer"]["revision"] == "0f"

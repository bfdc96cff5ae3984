import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import sentencepiece
import yaml
from khmernltk import word_tokenize

from scripts.khmer_sample import make
from shardmill.recipe.load import load_recipe
from tests.stand_in_hub import StandInHub
from tests.support import ROOT

FULL, SAMPLE = ROOT / "khmer_assets" / "recipe.yaml", ROOT / "khmer_assets" / "sample"
PAD, EOS = 0, 3


def records(name):
    return [json.loads(line) for line in (SAMPLE / name).read_text("utf-8").splitlines()]


def extend(project, parent, **keys):
    project.path.write_text(yaml.safe_dump({"extends": str(parent), **keys}))
    return project.build()


def rows_of(outcome, lane, split="train"):
    shards = [s for s in outcome.index.sets["llada"].shards if (s.lanes, s.split) == ((lane,), split)]
    return np.concatenate([np.load(outcome.folder / shard.files["ids"]) for shard in shards])


def test_the_sample_is_what_khmer_nltk_and_sentencepiece_give(project):
    outcome = extend(project, SAMPLE / "recipe.yaml")
    assert not [note for note in outcome.index.notes if note.kind.endswith("_files")]
    model = sentencepiece.SentencePieceProcessor(model_file=str(SAMPLE / "khmer_sp.model"))

    def packed(lines):
        ids = [token for line in lines for token in [*model.encode(line), EOS]]
        return np.array(ids[: len(ids) // 512 * 512]).reshape(-1, 512)

    lines = (SAMPLE / "segmented.txt").read_text("utf-8").splitlines()
    raw = [record["text"] for name in ("raw_text.jsonl", "wiki_km.jsonl") for record in records(name)]
    tidy = [" ".join(text.replace("\u200b", "").split()) for text in raw]
    expected = {
        "original": packed(line for line in lines[:-100] if line not in lines[-100:]),
        "extra": packed(" ".join(word_tokenize(text)) for text in tidy if len(text) >= 5),
    }
    for lane, whole in expected.items():
        rows = rows_of(outcome, lane)
        assert np.array_equal(rows, np.where(rows == PAD, PAD, whole))
        assert 0 < (rows[:, -1] == PAD).mean() < 0.3
    assert np.array_equal(rows_of(outcome, "original", "validation"), packed(lines[-100:]))
    assert outcome.index.tokenizer.special == {"pad": 0, "unk": 1, "bos": 2, "eos": 3, "mask": 4}
    assert outcome.verdict.select() == []
    assert "| train_0004.npy | extra | 24 |" in (outcome.folder / "README.md").read_text()


def test_the_script_makes_the_samples_text_and_a_model_with_no_path(tmp_path):
    make(tmp_path)
    for name in ("segmented.txt", "raw_text.jsonl", "wiki_km.jsonl"):
        assert (tmp_path / name).read_bytes() == (SAMPLE / name).read_bytes()
    for folder in (tmp_path, SAMPLE):
        assert b"khmer_sp" not in (folder / "khmer_sp.model").read_bytes()


def test_a_recipe_keeps_terms_whole_or_names_its_own_function(project):
    (project.folder / "own.py").write_text(
        "def words(texts):\n    return ['ទៅ ផ្សារ'] * len(texts)\n", "utf-8"
    )
    model = sentencepiece.SentencePieceProcessor(model_file=str(SAMPLE / "khmer_sp.model"))
    keeping = {"function": "khmer_assets.segmenter:clean", "options": {"keep": ["បានទៅ"]}}
    for clean, present in [(keeping, " បានទៅ "), ("own:words", "ទៅ ផ្សារ ទៅ ផ្សារ")]:
        outcome = extend(project, SAMPLE / "recipe.yaml", lanes={"extra": {"clean": clean}})
        text = model.decode(rows_of(outcome, "extra").ravel().tolist())
        assert present in text
        assert "បាន ទៅ" not in text


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


def test_the_full_recipe_builds_from_upstreams_of_the_real_names(project):
    assert load_recipe(FULL).publish.repo is None
    lines = (SAMPLE / "segmented.txt").read_text("utf-8").splitlines()
    corpus = "".join(f"{line} {number}\n" for number, line in enumerate(lines * 5))
    wiki = [{"id": "1", "url": "", "title": "", **record} for record in records("wiki_km.jsonl")]
    configs = [
        {"config_name": name, "data_files": [{"split": "train", "path": f"{name}/train-*"}]}
        for name in ("20231101.en", "20231101.km")
    ]
    with StandInHub() as hub:
        hub.add(
            "Panhapich/khmer-sp-8k", {"khmer_sp.model": (SAMPLE / "khmer_sp.model").read_bytes()}, "model"
        )
        hub.add("Panhapich/khmer-text-corpus", {"all_text_segmented.txt": corpus, "all_text.txt": "unread\n"})
        hub.add(
            "nphearum/khmer-raw-text-3M-v2",
            {"data/train-00000-of-00001.parquet": parquet(records("raw_text.jsonl"))},
        )
        hub.add(
            "wikimedia/wikipedia",
            {
                "README.md": f"---\n{yaml.safe_dump({'configs': configs})}---\n",
                "20231101.km/train-00000-of-00001.parquet": parquet(wiki),
                "20231101.en/train-00000-of-00001.parquet": parquet([{"text": "unread text"}]),
            },
        )
        outcome = extend(project, FULL)
    record = outcome.index.sets["llada"]
    assert {name: lane.account.records for name, lane in record.lanes.items()} == {
        "original": 5500,
        "extra": 300,
    }
    assert sorted(file.name for file in outcome.folder.glob("*.npy")) == [
        "train_0000.npy",
        "train_0001.npy",
        "val_0000.npy",
    ]

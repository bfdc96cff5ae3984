import json
import subprocess

import numpy as np
import pytest
import tokenizers

from shardmill.base.digests import file_sha256
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.layouts.shards import SPAN
from shardmill.release.manifest import read_manifest
from tests.support import OUTSIDE, chats, hub_folder, needs_outside_data, poke, snapshot, texts


def test_the_files_are_what_the_trainer_reads(project):
    sources = {"web": project.jsonl("web.jsonl", texts(40)), "talk": project.jsonl("talk.jsonl", chats(30))}
    sets = {
        "pre": {"layout": "flat", "val_tokens": 50, "mix": {"web": 1}},
        "sft": {"layout": "flat", "folder": "sft", "val_tokens": 50, "mix": {"talk": 0.75, "replay": 0.25}},
    }
    project.recipe(sources, lanes={"replay": {"link": "web"}}, sets=sets)
    assert project.build().tokenized == 2
    manifest = json.loads((project.out / "sft/manifest.json").read_text())
    ids, mask = project.ids("sft/talk"), np.fromfile(project.out / "sft/talk.mask.u8", "u1")
    starts = np.fromfile(project.out / "sft/talk.starts.u64", "<u8")
    assert manifest["weights"] == {"talk": 0.75, "replay": 0.25}
    assert manifest["tokens"] == {"talk": len(ids), "replay": len(project.ids("web"))}
    assert (manifest["val_tokens"], len(mask), len(starts)) == (50, len(ids), 30)
    trained = ids[: starts[1]][mask[: starts[1]] == 1]
    assert bytes(trained[:-1].tolist()).decode() == chats(30)[0]["messages"][1]["content"]
    assert (project.out / "sft/replay.u32").samefile(project.out / "web.u32")
    subprocess.run(["sha256sum", "--quiet", "-c", "MANIFEST.sha256"], cwd=project.out, check=True)


def test_a_literal_eos_is_text_and_the_document_stays_one(project):
    project.recipe({"web": project.jsonl("web.jsonl", ["before <|endoftext|> after", "next"])})
    project.build()
    assert project.documents("web") == ["before <|endoftext|> after", "next"]
    assert np.fromfile(project.out / "documents/web.spans", SPAN)["length"].tolist() == [27, 5]


def test_a_lane_can_do_without_eos(project):
    project.recipe({"web": project.jsonl("web.jsonl", ["ab", "cd"])}, lanes={"web": {"eos": False}})
    project.build()
    assert bytes(project.ids("web").tolist()) == b"abcd"


def test_a_document_larger_than_a_shard_leaves_no_shard_empty(project):
    sets = {"main": {"layout": "flat", "mix": {"web": 1}, "shard_tokens": 10}}
    project.recipe({"web": project.jsonl("web.jsonl", ["a", "b" * 99, "c"])}, sets=sets)
    assert [shard.slots for shard in project.build().index.sets["main"].shards] == [102, 2]


def test_a_lane_shorter_than_its_tail_and_a_window_is_refused(project):
    sets = {"main": {"layout": "flat", "mix": {"web": 1}, "val_tokens": 10, "seq_len": 64}}
    project.recipe({"web": project.jsonl("web.jsonl", ["a" * 20, "b" * 20])}, sets=sets)
    with pytest.raises(ShardmillError, match=r"`web` has 42 tokens.*val_tokens"):
        project.build()
    assert not project.out.exists()


@pytest.mark.parametrize(("present", "weights"), [(False, {"web": 1}), (True, {"web": 0.95, "extra": 0.05})])
def test_an_optional_lane_takes_its_weight_only_if_it_has_data(project, present, weights):
    if present:
        project.jsonl("extra.jsonl", texts(5, "extra"))
    extra = {"path": "extra.jsonl", "optional": True, "notice": "Mind <b>this</b>."}
    sets = {"main": {"layout": "flat", "mix": {"web": 1, "extra": 0.05}}}
    project.recipe({"web": project.jsonl("web.jsonl", texts(5)), "extra": extra}, sets=sets)
    project.build()
    assert json.loads((project.out / "manifest.json").read_text())["weights"] == weights
    assert ("Mind &lt;b&gt;this" in (project.out / "README.md").read_text()) == present


def test_every_document_leads_back_to_its_line(project):
    project.recipe({"web": {"path": project.jsonl("web.jsonl", texts(60)), "piece_bytes": 300}})
    project.build()
    project.jsonl("web.jsonl", texts(20, "late"), mode="a")
    project.build()
    lock, spans = Lock.read(project.out / LOCK_FILE), np.fromfile(project.out / "documents/web.spans", SPAN)
    places = [lock.locate(*place) for place in spans[["file", "piece", "row"]].tolist()]
    assert places == [f"web.jsonl, line {line}" for line in range(1, 81)]


@needs_outside_data
def test_real_files_give_the_real_tokenizers_own_ids(project):
    web, talk = OUTSIDE / "text/c4_demo.jsonl", OUTSIDE / "chat/fastchat_dummy_conversation.json"
    project.recipe({"web": str(web), "talk": str(talk)}, tokenizer=str(hub_folder()))
    project.build()
    own = tokenizers.Tokenizer.from_file(hub_folder() / "tokenizer.json").compile()
    lines = web.read_bytes().splitlines()
    assert project.ids("web").tolist() == [
        i for line in lines for i in [*own.encode(json.loads(line)["text"]).ids, 2]
    ]
    system = (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    )
    roles = {"human": "user", "gpt": "assistant"}
    rendered = [
        system
        + "".join(f"<|im_start|>{roles[t['from']]}\n{t['value']}<|im_end|>\n" for t in row["conversations"])
        for row in json.loads(talk.read_bytes())
    ]
    assert project.ids("talk").tolist() == [i for text in rendered for i in own.encode(text).ids]


def test_what_a_template_leaves_out_reaches_the_report(project):
    thinking = {"role": "assistant", "content": "Yes.", "reasoning_content": "Let me see."}
    calling = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}
    rows = [{"messages": [{"role": "user", "content": "Well?"}, reply]} for reply in (thinking, calling)]
    project.recipe({"talk": project.jsonl("talk.jsonl", rows)}, lanes={"talk": {"unsupported": "drop"}})
    shown = project.cli("build", "recipe.yaml").stdout
    assert "flagged: 1 template omits reasoning" in shown
    assert "1 template lacks tool calls" in shown


def per_shard_project(project, files):
    sources = {"web": project.jsonl("web.jsonl", texts(300)), "talk": project.jsonl("talk.jsonl", chats(100))}
    keys = {"layout": "flat", "files": files, "val_tokens": 200, "shard_tokens": 4000}
    sets = {
        "main": keys | {"mix": {"web": 0.5, "talk": 0.5}},
        "again": keys | {"folder": "again", "mix": {"replay": 1}},
    }
    project.recipe(sources, lanes={"replay": {"link": "web"}}, sets=sets)
    return project.build()


def test_files_per_shard_hold_the_lanes_bytes_with_validation_apart(project):
    per_shard_project(project, "per_lane")
    whole = snapshot(project.out)
    per_shard_project(project, "per_shard")
    listed, found = json.loads((project.out / "manifest.json").read_text())["files"], snapshot(project.out)
    assert listed["web"]["validation"] == ["web-val.u32"] and len(listed["web"]["train"]) > 2
    for lane, suffix in [("web", ".u32"), ("talk", ".u32"), ("talk", ".mask.u8")]:
        names = [name.replace(".u32", suffix) for names in listed[lane].values() for name in names]
        assert b"".join(map(found.get, names)) == whole[lane + suffix]
    assert (project.out / "again/replay-val.u32").samefile(project.out / "web-val.u32")


def test_a_refresh_of_files_per_shard_writes_and_reads_only_new_shards(project, in_process, monkeypatch):
    from shardmill.layouts import flat

    per_shard_project(project, "per_shard")
    before, read, read_shard = (
        {path: path.stat().st_ino for path in project.out.glob("*.u32")},
        [],
        flat.read_shard,
    )
    monkeypatch.setattr(
        flat, "read_shard", lambda *given: read.append(given[1].files["ids"]) or read_shard(*given)
    )
    project.jsonl("talk.jsonl", chats(5, "later"), "a")
    project.build()
    (new,) = set(project.out.glob("*.u32")) - before.keys()
    assert read == [new.name]
    assert before == {path: path.stat().st_ino for path in before}

    whole = snapshot(project.out)
    poke(project.out / "web-00000.u32", "<u4", 3, 0)
    project.jsonl("talk.jsonl", chats(5, "last"), "a")
    project.build()
    assert (project.out / "web-00000.u32").read_bytes() == whole["web-00000.u32"]


def test_a_shard_is_written_before_the_last_piece_is_tokenized(project, in_process, monkeypatch):
    from shardmill.layouts.flat.files import ShardUnit

    stored, write = [], ShardUnit.write

    def noting(self, store, output):
        stored.append(len(list(store.root.glob("pieces/*/*"))))
        return write(self, store, output)

    monkeypatch.setattr(ShardUnit, "write", noting)
    source = {"path": project.jsonl("web.jsonl", texts(600)), "piece_bytes": 1000}
    project.recipe(
        {"web": source}, sets={"main": {"layout": "flat", "mix": {"web": 1}, "shard_tokens": 4000}}
    )
    project.build()
    assert stored[0] < stored[-1] / 2
    assert project.documents("web") == texts(600)


def test_a_lane_that_is_hashed_as_it_grows_has_the_hash_of_its_bytes(project, monkeypatch):
    monkeypatch.setattr("shardmill.building.units.FOLLOWED_BYTES", 20_000)
    for count in (900, 1000):
        sets = {"main": {"layout": "flat", "mix": {"web": 1}, "shard_tokens": 4000}}
        project.recipe({"web": project.jsonl("web.jsonl", texts(count))}, sets=sets)
        project.build(workers=2)
        listed = read_manifest(project.out)
        assert listed == {name: file_sha256(project.out / name) for name in listed}


def test_a_lane_with_no_documents_is_not_blamed_on_its_validation(project):
    project.recipe({"web": project.jsonl("web.jsonl", [{"text": " "}])})
    with pytest.raises(ShardmillError, match=r"`web` has no documents\. Dropped: 1 empty"):
        project.build()

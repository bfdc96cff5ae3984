import errno
import json
import subprocess

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from shardmill.base.digests import file_sha256
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.checks.release import check_release
from shardmill.layouts.flat.files import FlatUnit
from shardmill.layouts.flat.plan import cut
from shardmill.release.manifest import read_manifest
from shardmill.shard_formats.spans import SPAN
from tests.reader.releases import edit_json, list_hashes
from tests.support import OUTSIDE, NoWorkers, chats, hub_folder, needs_outside_data, poke, snapshot, texts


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
    assert "1 template_omits_reasoning" in shown.partition("Kept, but flagged")[2]
    assert "1 template_lacks_tool_calls" in shown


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


def test_a_lane_is_written_before_its_last_piece_is_tokenized(project, in_process, monkeypatch):
    stored, write = [], FlatUnit.write_range

    def write_range(self, store, folder):
        stored.append(len(list(store.root.glob("pieces/*/*"))))
        return write(self, store, folder)

    monkeypatch.setattr(FlatUnit, "write_range", write_range)
    monkeypatch.setattr("shardmill.layouts.flat.plan.PART_TOKENS", 4000)
    source = {"path": project.jsonl("web.jsonl", texts(600)), "piece_bytes": 1000}
    project.recipe({"web": source})
    project.build()
    assert stored[0] < stored[-1] / 2
    assert project.documents("web") == texts(600)

    stored.clear()
    project.recipe({"web": source}, description="The lane's files are there already.")
    assert project.build().changed and not stored


@given(st.lists(st.integers(1, 30), max_size=20), st.integers(0, 19), st.integers(20, 60))
def test_a_shard_ends_with_the_document_that_fills_it(lengths, held, size):
    wanted, room = [[]], size - held
    for length in lengths:
        wanted[-1].append(length)
        if (room := room - length) <= 0:
            wanted, room = [*wanted, []], size
    found = [(lengths[own], tokens) for own, tokens in cut(np.array(lengths, np.uint32), held, size)]
    assert found == [(own, sum(own)) for own in wanted if own]


@pytest.mark.parametrize("in_index", [False, True])
def test_a_tail_that_is_not_the_validation_split_fails(project, in_process, in_index):
    """A trainer would validate on training text, or train on the split."""
    sets = {"main": {"layout": "flat", "mix": {"web": 1}, "val_tokens": 50}}
    project.recipe({"web": project.jsonl("web.jsonl", texts(40))}, sets=sets)
    held = project.build().index.sets["main"].totals("validation")["web"].tokens
    wrong = {"web": held + 1 if in_index else 1}
    edit_json(project.out / "manifest.json", lambda manifest: manifest.update(lane_val_tokens=wrong))
    if in_index:
        edit_json(project.out / "manifest.json", lambda manifest: manifest.update(val_tokens=held + 1))
        edit_json(
            project.out / "shardmill.json",
            lambda index: index["sets"]["main"]["details"].update(val_tokens=wrong),
        )
    list_hashes(project.out)
    (failure,) = check_release(project.out, NoWorkers(1)).failures()
    assert failure.message == "gives `web` another validation tail than its shards have"


def test_a_lane_that_is_hashed_as_it_grows_has_the_hash_of_its_bytes(project):
    for count in (900, 1000):
        sets = {"main": {"layout": "flat", "mix": {"web": 1}, "shard_tokens": 4000}}
        project.recipe(
            {"web": {"path": project.jsonl("web.jsonl", texts(count)), "piece_bytes": 3000}}, sets=sets
        )
        project.build(workers=2)
        listed = read_manifest(project.out)
        assert listed == {name: file_sha256(project.out / name) for name in listed}


def test_a_flush_that_fails_while_a_lane_grows_stops_the_build(project, in_process, monkeypatch):
    errors = [OSError(errno.EIO, "Input/output error")]

    def flush(paths):
        if errors:
            raise errors.pop()

    monkeypatch.setattr("shardmill.building.units.flush", flush)
    sets = {"main": {"layout": "flat", "mix": {"web": 1}, "shard_tokens": 1000}}
    project.recipe({"web": project.jsonl("web.jsonl", texts(100))}, sets=sets)
    with pytest.raises((OSError, ShardmillError), match="Input/output error"):
        project.build()
    assert not project.out.exists()


def test_a_lane_with_no_documents_is_not_blamed_on_its_validation(project):
    project.recipe({"web": project.jsonl("web.jsonl", [{"text": " "}])})
    with pytest.raises(ShardmillError, match=r"`web` has no documents\. Dropped: 1 empty"):
        project.build()

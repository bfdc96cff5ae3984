"""`shardmill trace`, compared with the source files. `test_schedule` traces runs that change."""

import json

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock
from shardmill.reader import open_set
from shardmill.reader.trace import Origins
from tests.reader.releases import LAYOUTS, PROSE, SECRET, TALK
from tests.support import texts

CHATS = [
    "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in chat["messages"]) for chat in TALK
]
FILES = {
    "talk.jsonl": CHATS,
    "prose.jsonl": [f"{text}<|endoftext|>" for text in PROSE],
    "secret.jsonl": [f"{text}<|endoftext|>" for text in SECRET],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_leads_to_its_lines_and_back(release, shardmill, layout):
    sizes = ["--batch-size", 3, "--world-size", 2, "--seed", 4, *["--seq-len", 200] * (layout == "flat")]
    documents = shardmill.json("trace", release / layout, "--step", 10**12, *sizes)["documents"]
    assert {(each["rank"], each["row"]) for each in documents} == {(r, n) for r in range(2) for n in range(3)}
    for each in documents:
        text = FILES[each["file"]][each["line"] - 1]
        assert each["text"] in text and each["whole"] == (each["text"] == text)
        assert each["file"] == f"{each['lane']}.jsonl"
    one = shardmill.json("trace", release, "--set", layout, "--step", 2, "--rank", 1, *sizes)["documents"][0]
    record = ["--record", f"data/{one['file']}:{one['line']}"]
    assert one in shardmill.json("trace", release / layout, *record, *sizes)["documents"]
    assert one["where"] in shardmill("trace", release / layout, *record, *sizes)
    assert "Step 2, rank 1, row 0" in shardmill("trace", release / layout, "--step", 2, *sizes)


def test_a_saved_state_traces_a_run_that_changed(release, project, shardmill):
    data = open_set(release / "flat")
    first = data.batches(
        2, 1, seq_len=99, weights={"talk": 1}, after=data.batches(5, seq_len=99).state_dict(3)
    )
    second = data.batches(1, 1, 0, 3, seq_len=99, weights={"talk": 1})
    second.load_state_dict(first.state_dict(4))
    (project.folder / "state.json").write_text(json.dumps(second.state_dict()))
    for step, reader in [(3, first), (4, second)]:
        found = shardmill.json("trace", release / "flat", "--step", step, "--state", "state.json")
        assert found["documents"] == reader.trace(step)


def test_a_record_is_trained_once_an_epoch_and_validation_never(release):
    data = open_set(release / "packed")
    line = next(each["line"] for each in data.batches(4).trace(0) if each["lane"] == "talk")
    assert [each["step"] // 10 for each in data.batches(4).steps_of("talk.jsonl", line, 50)] == [*range(5)]
    assert [each["step"] // 10 for each in data.batches(4, start_step=25).steps_of("talk.jsonl", line)] == [
        0,
        1,
        2,
    ]
    held = data.validation(4).trace(0)[0]
    assert data.batches(4).steps_of(held["file"], held["line"], 50) == []


def test_lines_are_those_of_the_lock_in_grown_and_partly_read_files(project):
    sources = {
        name: {"path": project.jsonl(f"{name}.jsonl", texts(900, name)), "piece_bytes": 4096} for name in "ab"
    }
    project.recipe(sources, lanes={"b": {"max_tokens": 9000}})
    project.build()
    project.jsonl("a.jsonl", texts(200, "later"), "a")
    project.build()
    lock, origins = Lock.read(project.out / LOCK_FILE), Origins(open_set(project.out)._contents)
    places = [(file.id, piece.number, 2) for _, file in lock.files.values() for piece in file.pieces]
    assert [origins.of(*place)["where"] for place in places] == [lock.locate(*place) for place in places]
    assert {origins.of(*place)["line"] is None for place in places} == {True, False}
    assert open_set(project.out).batches(1, seq_len=500).steps_of("a.jsonl", 905)[0]["text"] in (
        f"{texts(200, 'later')[4]}<|endoftext|>"
    )


def test_text_stays_text_in_a_terminal(project, shardmill):
    project.recipe({"a": {"path": project.jsonl("a.jsonl", ["\x1b[2Jone\ntwo", "three"])}})
    project.build()
    assert "\\x1b[2Jone↵two" in shardmill(
        "trace", project.out, "--step", 0, "--batch-size", 1, "--seq-len", 17
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--batch-size 1", "either --step"),
        ("--step 1", "--batch-size, or its --state"),
        ("--step 1 --batch-size 1 --rank 1", "`rank` must be"),
        ("--step 1 --state tokenizer/tokenizer.json", "not a state"),
        ("--step 1 --state x.json --seed 1", "no other option"),
        ("--record prose.jsonl --batch-size 1", "takes FILE:LINE"),
        ("--record other.jsonl:1 --batch-size 1", "no file named other.jsonl. It has prose.jsonl"),
        ("--record prose.jsonl:151 --batch-size 1", "no line 151"),
        ("--record prose.jsonl:1 --batch-size 1 --until 999999999", "lower `until`"),
    ],
)
def test_mistakes_are_refused(release, shardmill, arguments, message):
    with pytest.raises(ShardmillError, match=message):
        shardmill("trace", release / "rows", *arguments.split())


def test_a_url_or_a_folder_without_a_lock_gets_the_next_step(copy, shardmill):
    with pytest.raises(ShardmillError, match="does not know its protocol") as refusal:
        shardmill("trace", "nosuch://key:secret@bucket/x", "--step", 0, "--batch-size", 1)
    assert "secret" not in str(refusal.value)
    (copy / LOCK_FILE).unlink()
    with pytest.raises(ShardmillError, match="Tracing needs"):
        open_set(copy / "rows").batches(1).trace(0)


def test_a_source_s_name_tells_files_of_one_name_apart(project, shardmill):
    paths = {name: project.jsonl(f"{name}/part.jsonl", texts(40, name)) for name in "ab"}
    project.recipe(paths | {"again": paths["a"]})
    project.build()
    batches = open_set(project.out).batches(1, seq_len=99)
    for name, sources in [("part.jsonl", "a again b"), ("a/part.jsonl", "a again"), ("b/part.jsonl", "b")]:
        assert sorted({each["source"] for each in batches.steps_of(name, 20)}) == sources.split()
    shown = shardmill("trace", project.out, "--record", "part.jsonl:20", "--batch-size", 1, "--seq-len", 99)
    assert shown.count("part.jsonl, line 20") == 3

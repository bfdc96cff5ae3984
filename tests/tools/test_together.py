"""Near-duplicates, refreshes, removal, publishing, the reader and exports, on one release in every layout."""

import json
from collections import Counter

import numpy as np
import pytest

from shardmill import ShardmillError, open_set
from tests.filters.pages import words
from tests.support import EOS, chats, snapshot

FLAT = {
    "layout": "flat",
    "seq_len": 200,
    "val_tokens": 600,
    "shard_tokens": 3000,
    "mix": {"a": 0.5, "b": 0.5},
}
ROWS = {"rows_per_shard": 8, "val_documents": 4}
SETS = {
    "per_shard": FLAT | {"files": "per_shard"},
    "per_lane": FLAT,
    "packed": {"layout": "packed", "seq_len": 1200, "mix": {"a": 0.5, "b": 0.5}, **ROWS},
    "rows": {"layout": "rows", "seq_len": 200, "lanes": ["a", "b"], **ROWS},
}
pytestmark = pytest.mark.filterwarnings("ignore:The refresh packed")


def text(seed):
    return " ".join(words(seed, 40))


class Crawl:
    """Two sources, each with a file named `part.jsonl`. `lines` holds every record by its path and line."""

    def __init__(self, project, kind):
        self.project, self.lines = project, {}
        self.add("data/a/part.jsonl", [*map(text, range(40)), f"{text(3)} More."])
        self.add("data/b/part.jsonl", map(text, range(100, 140)))
        project.recipe(
            {name: {"path": f"data/{name}", "piece_bytes": 4096} for name in "ab"},
            sets={"main": SETS[kind] | {"dedup": "near"}},
            publish={"url": (project.folder / "bucket").as_uri()},
        )
        project.build()

    def add(self, name, records):
        before = sum(path == name for path, _ in self.lines)
        self.project.jsonl(name, records := list(records), "a")
        self.lines |= {(name, before + at): record for at, record in enumerate(records, 1)}

    def refresh(self):
        """One file grows, and a new one sorts before the old."""
        self.add("data/a/part.jsonl", [f"{text(105)} More.", *map(text, range(200, 220))])
        self.add("data/b/early.jsonl", [f"{text(106)} More.", *map(text, range(300, 320))])
        self.project.build()

    def text_of(self, document):
        return self.lines[f"data/{document['source']}/{document['file']}", document["line"]]


@pytest.fixture(params=SETS)
def crawl(request, project, in_process):
    return Crawl(project, request.param)


def tokens_at(release, span):
    path = release / span["file"]
    ids = np.fromfile(path, "<u4") if path.suffix == ".u32" else np.load(path)
    return (ids["ids"] if path.suffix == ".npz" else ids).ravel()[span["offset"] :][: span["tokens"]].tolist()


def exported(folder):
    """nanoGPT's documents, by split."""
    found = {}
    for split in ("train", "val"):
        ids = np.fromfile(folder / f"main/{split}.bin", "<u2")
        parts = np.split(ids, np.flatnonzero(ids == EOS) + 1)
        found[split] = Counter(bytes(part[part != EOS].tolist()).decode() for part in parts if len(part))
    return found


def test_why_follows_a_refresh(crawl, project, shardmill):
    crawl.refresh()
    twins = {
        "data/a/part.jsonl:42": "b/part.jsonl, line 6",
        "data/b/early.jsonl:1": "b/part.jsonl, line 7",
    }
    for where, twin in twins.items():
        answer = shardmill.json("why", "recipe.yaml", where)
        assert not answer["kept"] and answer["twin"] == twin, where
    for (name, line), record in list(crawl.lines.items())[::9]:
        answer = shardmill.json("why", "recipe.yaml", f"{name}:{line}")
        stored = [token for span in answer["spans"] for token in tokens_at(project.out, span)]
        assert answer["kept"] == bool(stored)
        assert not stored or bytes(token for token in stored if token != EOS) in 2 * record.encode()


def test_a_run_resumes_and_is_traced_in_a_fetched_refresh(crawl, project, shardmill):
    shardmill("publish", "recipe.yaml")
    shardmill("fetch", (project.folder / "bucket").as_uri(), "copy")
    first = open_set(project.folder / "copy").batches(2)
    seen = [row.tobytes() for _ in range(4) for row in next(first)["input_ids"]]
    crawl.refresh()
    shardmill("publish", "recipe.yaml")
    shardmill("fetch", (project.folder / "bucket").as_uri(), "copy")
    assert snapshot(project.folder / "copy") == snapshot(project.out)

    resumed = open_set(project.folder / "copy").batches(3)
    resumed.load_state_dict(first.state_dict())
    seen += [row.tobytes() for _ in range(5) for row in next(resumed)["input_ids"]]
    assert len(set(seen)) == len(seen)
    (project.folder / "state.json").write_text(json.dumps(resumed.state_dict()))
    documents = [each for step in range(4, 9) for each in resumed.trace(step)]
    assert {each["file"] for each in documents} == {"part.jsonl", "early.jsonl"}
    for each in documents:
        assert each["text"].removesuffix("<|endoftext|>") in crawl.text_of(each)
    for each in documents[::4]:
        where = f"data/{each['source']}/{each['file']}:{each['line']}"
        found = shardmill.json("trace", "copy", "--record", where, "--state", "state.json")["documents"]
        assert each in found and {one["source"] for one in found} == {each["source"]}


def test_a_removed_record_leaves_the_bucket_and_its_exports(crawl, project, shardmill):
    url = (project.folder / "bucket").as_uri()
    shardmill("publish", "recipe.yaml")
    state = open_set(project.out).batches(2).state_dict(3)
    crawl.refresh()
    shardmill("remove", "recipe.yaml", "data/a/part.jsonl:4", "data/b/part.jsonl:7")
    # The last line of `a` is a near-copy that was taken first, and goes too.
    assert "removed" in shardmill.json("why", "recipe.yaml", "a/part.jsonl:41")["reason"]
    with pytest.raises(ShardmillError, match="Build again"):
        shardmill("publish", "recipe.yaml")
    assert not project.build().tokenized
    shardmill("publish", "recipe.yaml")
    shardmill("export", url, "exported", "--to", "nanogpt", "--tokens", 100_000)
    found = exported(project.folder / "exported")
    assert not found["train"].keys() & found["val"].keys()
    for seed in (3, 106):
        assert not [each for each in found["train"] + found["val"] if text(seed)[:40] in each]
    assert sum(each in found["train"] + found["val"] for each in crawl.lines.values()) > 100
    assert shardmill.json("why", "recipe.yaml", "early.jsonl:1")["reason"] == "near_copy_of_removed"
    (resumed := open_set(project.out).batches(2, epochs=1)).load_state_dict(state)
    read = {each["where"] for step in range(3, 3 + len(resumed)) for each in resumed.trace(step)}
    assert read
    assert not any(where.startswith("early.jsonl") and where.endswith("line 1") for where in read)


def test_a_stage_goes_on_through_links_in_a_fetched_copy_without_the_withheld_lane(project, shardmill):
    data = {"web": map(text, range(60)), "talk": chats(200), "secret": map(text, range(500, 520))}
    mixes = {"main": {"web": 0.5, "talk": 0.3, "secret": 0.2}, "anneal": {"web2": 0.2, "talk2": 0.8}}
    project.recipe(
        {name: project.jsonl(f"{name}.jsonl", records) for name, records in data.items()},
        lanes={"secret": {"withhold": "under review"}, "web2": {"link": "web"}, "talk2": {"link": "talk"}},
        sets={
            name: SETS["per_shard"] | {"folder": name, "mix": mix, "long": "cut"}
            for name, mix in mixes.items()
        },
        publish={"url": (url := (project.folder / "bucket").as_uri())},
    )
    project.build()
    first = open_set(project.out / "main").batches(4)
    seen = [row.tobytes() for _ in range(20) for row in next(first)["input_ids"]]
    project.jsonl("talk.jsonl", chats(50, "later"), "a")
    project.build()
    shardmill("publish", "recipe.yaml")
    shardmill("fetch", url, "copy")
    second = open_set(project.folder / "copy/anneal").batches(4, after=first.state_dict())
    seen += [row.tobytes() for _ in range(25) for row in next(second)["input_ids"]]
    assert len(set(seen)) == len(seen)
    assert any("later" in each["text"] for step in range(25) for each in second.trace(step))

import random
import re

import numpy as np
import pytest

from shardmill.base.store import Store
from shardmill.filters import near
from shardmill.filters.near import NearIndex, store_sketches
from tests.filters.pages import dropped, words
from tests.support import snapshot


def jaccard(*texts):
    lists = [re.findall(r"[^\W_]+", text.lower()) for text in texts]
    a, b = ({tuple(each[at : at + 5]) for at in range(max(1, len(each) - 4))} for each in lists)
    return len(a & b) / len(a | b)


def text(seed, count=200):
    return " ".join(words(seed, count))


def edited(original, edits, seed=0):
    rng, found = random.Random(seed), original.split()
    for at in rng.sample(range(len(found)), edits):
        found[at] = f"edit{rng.randrange(10**6)}"
    return " ".join(found)


def twins(folder, texts, threshold=0.8, size=50):
    """Each dropped text's number -> its twin's number and their similarity."""
    store, found = Store(folder), {}
    index = NearIndex(threshold, store)
    for number, start in enumerate(range(0, len(texts), size)):
        store_sketches(f"{number:032x}", texts[start : start + size], store)
        matches = index.match(f"{number:032x}", np.arange(len(texts[start : start + size])), True)
        found |= {start + own: (piece * size + twin, value) for own, piece, twin, value in matches.tolist()}
    return found


@pytest.mark.parametrize(("threshold", "sure"), [(0.8, 0.9), (0.5, 0.65), (0.95, 0.97)])
def test_planted_pairs_against_brute_force(tmp_path, monkeypatch, threshold, sure):
    rng = random.Random(0)
    originals = [text(seed, rng.randint(30, 600)) for seed in range(400)]
    texts = [
        each for at, one in enumerate(originals) for each in (one, edited(one, rng.randint(0, 8), at).upper())
    ]
    order = rng.sample(range(len(texts)), len(texts))
    place, shuffled = {old: new for new, old in enumerate(order)}, [texts[at] for at in order]
    found = twins(tmp_path / "memory", shuffled, threshold)
    for own, (twin, similarity) in found.items():
        assert twin < own and twin not in found
        assert (
            similarity == pytest.approx(jaccard(shuffled[own], shuffled[twin]))
            and similarity >= threshold - 1e-6
        )
    close = [at for at in range(0, len(texts), 2) if jaccard(texts[at], texts[at + 1]) >= sure]
    assert len(close) > 40
    assert sum(max(place[at], place[at + 1]) in found for at in close) >= 0.99 * len(close)
    monkeypatch.setattr(near, "IN_MEMORY", 60)
    assert twins(tmp_path / "disk", shuffled, threshold) == found


@pytest.mark.parametrize("size", [1, 50])
def test_a_drop_never_follows_a_chain(tmp_path, size):
    base = words(0, 230)
    a, b, c = (" ".join(base[start : start + 200]) for start in (0, 14, 28))
    assert min(jaccard(a, b), jaccard(b, c)) > 0.8 > jaccard(a, c)
    assert list(twins(tmp_path, [a, b, c], size=size)) == [1]


def test_copies_are_found_among_pages_of_one_template(tmp_path):
    pages = [f"{text('menu', 140)} {text(seed, 60)}" for seed in range(600)]
    found = twins(tmp_path, [*pages, *(edited(each, 2, at) for at, each in enumerate(pages[500:]))])
    assert len(found) >= 98 and all(twin == own - 100 for own, (twin, _) in found.items())


def test_numbers_count_and_wordless_texts_match_nothing(tmp_path):
    sums = [f"What is {a} plus {b}?" for a in range(40) for b in range(40)]
    assert not twins(tmp_path, [*sums, *map(str, range(3000)), "?!", "...", "😀"], size=2000)


@pytest.mark.parametrize(("first", "letters", "marks"), [(0x4E00, 500, ""), (0x1780, 33, "ាិុេ")])
def test_unspaced_scripts(tmp_path, first, letters, marks):
    rng = random.Random(0)
    one, other = (
        "".join(chr(first + rng.randrange(letters)) + rng.choice(["", *marks]) for _ in range(400))
        for _ in "ab"
    )
    assert list(twins(tmp_path, [one, other, one[:200] + chr(first) + one[201:]])) == [2]


def test_system_prompts_and_tools_do_not_count(project):
    def chat(system, seed, edits=0):
        turns = [("system", system), ("user", text(seed, 20)), ("assistant", edited(text(-seed, 100), edits))]
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    shared = text("prompt", 3000)
    source = project.jsonl("s.jsonl", [chat(shared, 1), chat(shared, 2), chat("Be brief.", 1, edits=1)])
    for kind in ("chat", "text"):
        project.recipe({"s": source}, lanes={"s": {"dedup": "near", "kind": kind}})
        (example,) = project.build().index.sets["main"].lanes["s"].funnel.examples
        assert (example.reason, example.place[2], example.twin[2]) == ("near_duplicate", 3, 1)


def test_a_refresh_compares_only_new_documents_and_keeps_shards(project, monkeypatch):
    old = [text(seed) for seed in range(20)]
    project.jsonl("data/b.jsonl", [*old, edited(old[0], 1), old[1]])
    project.recipe({"s": "data"})
    project.build()
    project.recipe({"s": "data"}, lanes={"s": {"dedup": "near"}})
    outcome, compared, compare = project.build(), [], NearIndex._compare
    assert (dropped(outcome), outcome.tokenized) == ({"duplicate": 1, "near_duplicate": 1}, 0)
    monkeypatch.setattr(
        NearIndex, "_compare", lambda *given: compared.append(len(given[2])) or compare(*given)
    )
    project.jsonl("data/a.jsonl", [edited(old[5], 1), text("new")])
    shards = project.build().index.sets["main"].shards
    assert compared == [2] and shards[0] == outcome.index.sets["main"].shards[0]
    assert project.documents("s") == [*old, text("new")]


@pytest.mark.parametrize(
    ("lane", "whole", "expected"),
    [
        ("none", "near", {"near_duplicate": 1, "validation_near_copy": 1}),
        ("near", "none", {"validation_near_copy": 1}),
        ("none", {"near": 0.99}, {}),
    ],
)
def test_across_lanes_and_against_validation(project, lane, whole, expected):
    sources = {
        "s": project.jsonl("s.jsonl", [edited(text("last"), 1), text(1), text(2), text(3)]),
        "t": project.jsonl("t.jsonl", [edited(text(1), 1), text(4), text("last")]),
    }
    sets = {"main": {"layout": "flat", "val_tokens": 100, "val_from": "tail", "dedup": whole}}
    project.recipe(sources, lanes={"t": {"dedup": lane}}, sets=sets)
    outcome = project.build()
    assert dropped(outcome) | dropped(outcome, "t") == expected
    assert project.documents("t")[-1] == text("last")


def test_workers_and_a_damaged_store_change_nothing(project, real_workers):
    records = [edited(text(seed % 30), 1, seed) for seed in range(90)]
    source = {"path": project.jsonl("s.jsonl", records), "piece_bytes": 16384}
    project.recipe({"s": source}, lanes={"s": {"dedup": "near", "filters": [{"length": {"min_words": 9}}]}})
    assert dropped(project.build(workers=3)) == {"near_duplicate": 60}
    before = snapshot(project.out)
    for path in (project.folder / ".shardmill").glob("*/derived/*/*"):
        path.write_bytes(bytes(reversed(path.read_bytes())))
    project.build(recheck=True)
    assert snapshot(project.out) == before


def test_many_small_files(project):
    for number in range(40):
        project.jsonl(f"data/{number:02}.jsonl", [edited(text(number % 20), 1, number)])
    project.recipe({"s": "data"}, lanes={"s": {"dedup": "near", "filters": ["gopher_repetition"]}})
    assert dropped(project.build()) == {"near_duplicate": 20}


LAYOUTS = {
    "flat": {"layout": "flat", "mix": {"s": 1}, "val_tokens": 3000, "shard_tokens": 10_000},
    "packed": {"layout": "packed", "mix": {"s": 1}, "seq_len": 2048, "val_documents": 3, "rows_per_shard": 4},
    "rows": {"layout": "rows", "lanes": ["s"], "seq_len": 64, "val_documents": 3, "rows_per_shard": 100},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("owner", ["lane", "set"])
def test_a_refresh_of_near_copies_adds_none_and_changes_no_finished_shard(project, layout, owner):
    old, dedup = [text(seed) for seed in range(30)], {"lane": "none", "set": "none", owner: "near"}
    project.jsonl("data/b.jsonl", old)
    sets = {"main": LAYOUTS[layout] | {"dedup": dedup["set"]}}
    project.recipe({"s": "data"}, lanes={"s": {"dedup": dedup["lane"]}}, sets=sets)
    before = project.build().index.sets["main"].shards
    project.jsonl("data/a.jsonl", [*(edited(each, 1) for each in old), text("new"), text("newer")])
    outcome = project.build()
    near = {reason: count for reason, count in dropped(outcome).items() if "near" in reason}
    assert sum(near.values()) == 30 and (owner == "lane" or near["validation_near_copy"] == 3)
    finished = sorted(before, key=lambda shard: shard.index)[: -1 if layout == "packed" else None]
    assert len(finished) > 3
    assert {s.fingerprint for s in finished} <= {s.fingerprint for s in outcome.index.sets["main"].shards}


def test_templated_text_is_compared_without_its_system_prompt(project):
    def chat(system, seed, edits=0):
        turns = [("system", system), ("user", text(seed, 20)), ("assistant", edited(text(-seed, 100), edits))]
        return "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)

    shared = text("prompt", 3000)
    source = project.jsonl("s.jsonl", [chat(shared, 1), chat(shared, 2), chat("Be brief.", 1, edits=1)])
    project.recipe({"s": source}, lanes={"s": {"dedup": "near", "templated": True}})
    (example,) = project.build().index.sets["main"].lanes["s"].funnel.examples
    assert (example.reason, example.place[2], example.twin[2]) == ("near_duplicate", 3, 1)


def test_tool_definitions_do_not_count_and_the_arguments_of_calls_do(project):
    def chat(question, number, about):
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"order": number}}}
        tool = {"name": "look_up", "description": text(about, 2000), "parameters": {}}
        turns = [{"role": "user", "content": question}, {"role": "assistant", "tool_calls": [call]}]
        return {"messages": turns, "tools": [{"type": "function", "function": tool}]}

    records = [chat("Where is it?", 17, 0), chat("Where is it?", 18, 0), chat("where is it", 17, 1)]
    lane = {"dedup": "near", "unsupported": "inline"}
    project.recipe({"s": project.jsonl("s.jsonl", records)}, lanes={"s": lane})
    (example,) = project.build().index.sets["main"].lanes["s"].funnel.examples
    assert (example.reason, example.place[2], example.twin[2]) == ("near_duplicate", 3, 1)

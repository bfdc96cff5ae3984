"""Each check must fail on damage of its own kind, name the file, and be repaired by the next build."""

import json
import os
import shutil

import numpy as np
import pytest

from shardmill.base.workers import NoWorkers
from shardmill.checks.release import check_release
from shardmill.layouts.flat import plan
from shardmill.recipe.load import load_recipe
from tests.support import chats, poke, snapshot, texts


@pytest.fixture
def built(project):
    sources = {"web": project.jsonl("web.jsonl", texts(80)), "talk": project.jsonl("talk.jsonl", chats(40))}
    sets = {
        "main": {"layout": "flat", "mix": {"web": 0.5, "talk": 0.5}, "val_tokens": 100, "shard_tokens": 1500}
    }
    project.recipe(sources, sets=sets)
    project.build()
    return project


def verdict_of(folder):
    return check_release(folder, NoWorkers())


def edit(change):
    def apply(path):
        value = json.loads(path.read_text())
        change(value)
        path.write_text(json.dumps(value))

    return apply


def clear_first_reply(path):
    poke(path, "u1", slice(0, int(np.fromfile(path.with_name("talk.starts.u64"), "<u8")[1])), 0)


def train_first_header(path):
    first = int(np.flatnonzero(np.fromfile(path, "u1"))[0])
    poke(path, "u1", slice(first - len("-assistant\n"), first), 1)


DAMAGE = {
    "id outside the vocabulary": ("token_counts", "web.u32", lambda p: poke(p, "<u4", 7, 259)),
    "cut lane": ("token_counts", "web.u32", lambda p: os.truncate(p, p.stat().st_size - 4)),
    "longer lane": ("token_counts", "web.u32", lambda p: os.truncate(p, p.stat().st_size + 4)),
    "manifest's count": ("token_counts", "manifest.json", edit(lambda m: m["tokens"].update(web=5))),
    "lost document": (
        "token_counts",
        "shardmill.json",
        edit(lambda i: i["sets"]["main"]["lanes"]["web"]["account"].update(records=81)),
    ),
    "weights' sum": ("mixture_shares", "manifest.json", edit(lambda m: m["weights"].update(web=0.4))),
    "unknown lane": (
        "mixture_shares",
        "manifest.json",
        edit(lambda m: m["weights"].update(web=0.25, x=0.25)),
    ),
    "short lane": ("mixture_shares", "web.u32", lambda p: os.truncate(p, 400)),
    "mask value": ("mask_validity", "talk.mask.u8", lambda p: poke(p, "u1", 30, 2)),
    "mask length": ("mask_validity", "talk.mask.u8", lambda p: os.truncate(p, p.stat().st_size + 1)),
    "untrained conversation": ("mask_validity", "talk.mask.u8", clear_first_reply),
    "trained header": ("mask_validity", "talk.mask.u8", train_first_header),
    "moved start": ("mask_validity", "talk.starts.u64", lambda p: poke(p, "<u8", 1, 3)),
    "descending starts": ("mask_validity", "talk.starts.u64", lambda p: poke(p, "<u8", 2, 0)),
    "another valid id": ("hash_integrity", "web.u32", lambda p: poke(p, "<u4", 7, 1)),
    "missing file": ("hash_integrity", "talk.u32", lambda p: p.unlink()),
    "stray file": ("hash_integrity", "stray.bin", lambda p: p.write_text("?")),
}


@pytest.mark.parametrize(("check", "file", "damage"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_found_and_repaired(built, check, file, damage):
    whole = snapshot(built.out)
    damage(built.out / file)
    assert file in {finding.file for finding in verdict_of(built.out).failures(check=check)}
    assert built.build().tokenized == 0
    assert snapshot(built.out) == whole


def test_a_build_moves_other_files_aside_and_deletes_none(built):
    whole, mine = snapshot(built.out), {"runs/model.pt": b"weights", ".git/HEAD": b"ref"}
    for number in (1, 2):
        for name, data in mine.items():
            (built.out / name).parent.mkdir()
            (built.out / name).write_bytes(data)
        assert f"demo.kept-{number}" in built.cli("build", built.path).stderr
        assert snapshot(built.out.with_name(f"demo.kept-{number}")) == mine
    assert snapshot(built.out) == whole


def test_a_folder_that_took_a_releases_place_is_refused(built):
    shutil.rmtree(built.out)
    built.jsonl("out/demo/README.md", ["mine"])
    assert "it must be a release" in built.cli("build", built.path).stderr
    assert list(snapshot(built.out)) == ["README.md"]


def test_verify_exits_non_zero_and_names_the_file_and_only_the_damaged_shard(built):
    poke(built.out / "web.u32", "<u4", 7, 259)
    result = built.cli("verify", built.out)
    assert result.returncode == 1
    assert "FAILED  token_counts\n        web.u32 has an id outside the vocabulary" in result.stdout
    assert {finding.shard for finding in verdict_of(built.out).failures()} == {0, None}


def test_a_lane_that_training_would_repeat_is_flagged_but_passes(project):
    project.recipe(
        {"web": project.jsonl("web.jsonl", texts(200)), "tiny": project.jsonl("tiny.jsonl", texts(3, "t"))}
    )
    (warning,) = project.build().verdict.select(check="mixture_shares")
    assert (warning.is_note, warning.file) == (True, "tiny.u32")


def test_a_faulty_writer_fails_the_build_and_leaves_the_previous_release(built, monkeypatch):
    from shardmill.building.release import build

    whole = snapshot(built.out)
    built.jsonl("web.jsonl", texts(90))
    runs = plan._runs

    def with_the_tail_first_too(*arguments):
        first, *rest = runs(*arguments)
        return [rest[-1]._replace(shard=first.shard), *rest]

    monkeypatch.setattr(plan, "_runs", with_the_tail_first_too)
    outcome = build(load_recipe(built.path), built.settings())
    assert {finding.check for finding in outcome.verdict.failures()} == {"token_counts", "exclusions"}
    assert snapshot(built.out) == whole
    assert {path.name for path in built.out.parent.iterdir()} == {"demo", ".demo.history"}

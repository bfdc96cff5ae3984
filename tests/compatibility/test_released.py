"""What a released commit stored and offered still opens and runs.

Format 1 is from b5b99d4, and format 2 from 94b73b5.
"""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from shardmill import ShardmillError, open_set
from shardmill.api.last_build import last_build
from shardmill.recipe.load import load_recipe
from shardmill.recipe.schema import SCHEMA_FILE
from shardmill.tools.publish import publish
from tests.compatibility import surface
from tests.support import snapshot, texts

GONE = ".doubts.quiet"  # every message that was not quiet is now an error, or a note like the others
DATA = (".u32", ".u8", ".u64", ".npz", ".npy", ".spans")


class Frozen:
    def __init__(self, project, cli):
        self.project, self.cli, self.out = project, cli, project.folder / "out/frozen"
        self.surface = json.loads((project.folder / "surface.json").read_text())

    def shards(self):
        return {name: data for name, data in snapshot(self.out).items() if name.endswith(DATA)}

    def command(self, line):
        # The upgrade step in CHANGELOG.md, for a chat lane that goes to Megatron.
        flags = ["--train-on-prompts", "--split-at-eos"] if "--to megatron" in line else []
        return self.cli(*line.split(), *flags)


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name)
def frozen(request, project, shardmill):
    with tarfile.open(request.param) as archive:
        archive.extractall(project.folder, filter="data")
    # The upgrade step in CHANGELOG.md, for a set that cuts over 1% of a lane.
    recipe = project.path.read_text()
    project.path.write_text(re.sub(r"(    layout: (flat|packed)\n)", r"\1    long: cut\n", recipe))
    return Frozen(project, shardmill)


def test_the_release_verifies_untouched(frozen):
    before = snapshot(frozen.out)
    assert frozen.cli.json("verify", frozen.out)["passed"]
    assert snapshot(frozen.out) == before


def test_saved_reader_states_resume_with_the_same_batches(frozen):
    for spec, saved in zip(surface.READERS, frozen.surface["readers"], strict=True):
        batches = surface.reader(open_set, frozen.out, *spec)
        batches.load_state_dict(saved["state"])
        assert surface.next_batches(batches) == saved["then"], spec
    with pytest.raises(ShardmillError):
        batches.load_state_dict({})


@pytest.mark.parametrize("store", ["kept", "deleted"])
@pytest.mark.parametrize("flags", [["--locked"], []], ids=["locked", "plain"])
def test_a_rebuild_gives_the_same_shards(frozen, store, flags):
    before = frozen.shards()
    if store == "deleted":
        shutil.rmtree(frozen.project.folder / ".shardmill")
    assert frozen.cli.json("build", "recipe.yaml", *flags)["passed"]
    assert frozen.shards() == before


def test_a_refresh_keeps_finished_shards_and_validation(frozen):
    def fingerprints():
        sets = json.loads((frozen.out / "shardmill.json").read_text())["sets"]
        found = {name: record["shards"] for name, record in sets.items()}
        last = max(shard["index"] for shard in found["packed"])  # the one shard that is not full
        return {
            (name, shard["index"]): shard["fingerprint"]
            for name, shards in found.items()
            for shard in shards
            if (name, shard["index"]) != ("packed", last)
        }

    before = fingerprints()
    frozen.project.jsonl("data/notes/2.jsonl", texts(100, "later", 40), "a")
    built = frozen.cli.json("build", "recipe.yaml")
    after = fingerprints()
    assert built["changes"] == ["Source `notes`, grew: 2.jsonl."]
    assert before.items() < after.items()


def test_the_record_of_the_last_build_opens(frozen):
    for path in frozen.project.folder.glob(".shardmill/*/releases/*/built.json"):  # format 1 had none
        last = last_build(load_recipe(frozen.project.path), frozen.project.settings().workspace)
        assert last.record.started == json.loads(path.read_text())["started"]


def test_gc_keeps_what_the_release_needs(frozen):
    freed = frozen.cli.json("gc")
    assert freed["releases"] == ["out/frozen"]
    assert freed["kept"]["pieces"]["count"] > freed["freed"]["pieces"]["count"]


def test_every_command_flag_and_json_key_is_still_there(frozen, upstream):
    for found, known in [
        (surface.printed_keys(frozen.command), frozen.surface["json"]),
        (surface.flags(frozen.command), frozen.surface["flags"]),
    ]:
        assert {line: lost for line in known if (lost := set(known[line]) - {*found[line], GONE})} == {}


def test_every_recipe_key_and_dagster_name_is_still_there(frozen):
    assert (
        set(frozen.surface["recipe"]) - set(surface.recipe_keys(json.loads(SCHEMA_FILE.read_text()))) == set()
    )
    assert {re.sub("^shared ", "shardmill ", name) for name in frozen.surface["dagster"]} - set(
        surface.dagster_names(frozen.project.folder)
    ) == set()


def test_a_publish_before_the_first_build_stops_since_it_could_miss_an_edit(frozen):
    recipe, published = frozen.project.path.read_text(), frozen.project.folder / "elsewhere"
    recipe = recipe.replace("{dedup: exact}", "{dedup: exact, filters: [{length: {min_chars: 400}}]}")
    frozen.project.path.write_text(
        recipe.replace("repo: someone/frozen", f"url: '{published.as_uri()}'").replace("    long: cut\n", "")
    )
    with pytest.raises(ShardmillError, match="Build it, then publish"):
        publish(load_recipe(frozen.project.path), frozen.project.settings())
    assert not published.exists()


def test_a_published_copy_fetches_and_takes_a_new_publish(frozen):
    if not (published := frozen.project.folder / "published").is_dir():
        pytest.skip("this release could not publish to a URL")
    before, fetched = frozen.shards(), frozen.project.folder / "fetched"
    frozen.cli("fetch", published.as_uri(), fetched)
    assert {name: data for name, data in before.items() if "code" not in name}.items() <= snapshot(
        fetched
    ).items()
    recipe = frozen.project.path.read_text()
    frozen.project.path.write_text(recipe.replace("repo: someone/frozen", f"url: '{published.as_uri()}'"))
    frozen.project.jsonl("data/notes/3.jsonl", texts(50, "later"))
    frozen.command("build recipe.yaml")
    frozen.command("publish recipe.yaml")
    frozen.cli("fetch", published.as_uri(), fetched)
    assert (
        snapshot(fetched)["flat/notes.u32"] == frozen.shards()["flat/notes.u32"] != before["flat/notes.u32"]
    )

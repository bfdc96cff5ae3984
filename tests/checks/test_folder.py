"""`shardmill verify` on releases, on folders in the original formats, and on damage to either."""

import contextlib
import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.base.errors import ShardmillError
from shardmill.base.workers import NoWorkers
from shardmill.checks.folder import check_folder
from shardmill.release.findings import CHECKS
from shardmill.release.manifest import MANIFEST_FILE, files_in
from tests.reader.releases import damage_bytes, damage_json, edit_json, list_hashes, restored


def failures(folder):
    return {(found.check, found.file) for found in check_folder(folder, NoWorkers()).verdict.failures()}


def write_flat(folder):
    folder.mkdir(parents=True)
    for lane in ("text", "chat"):
        np.arange(12, dtype="<u4").tofile(folder / f"{lane}.u32")
    np.array([0, 0, 1, 1] * 3, "u1").tofile(folder / "chat.mask.u8")
    np.array([0, 4, 8], "<u8").tofile(folder / "chat.starts.u64")
    manifest = {
        "weights": {"text": 0.5, "chat": 0.5},
        "tokens": {"text": 12, "chat": 12, "code": 9},
        "val_tokens": 4,
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))


def packed(path, ids=((5, 6, 7),), mask=((0, 1, 1),), dtype=np.int32, **more):
    np.savez_compressed(path, ids=np.array(ids, dtype), mask=np.array(mask, np.uint8), **more)


def rows(path, ids=((5, 3, 6), (7, 0, 0)), dtype=np.uint16):
    np.save(path, np.array(ids, dtype))


def write_originals(folder):
    """One folder in each format, written with plain numpy."""
    write_flat(folder / "flat")
    write_flat(folder / "flat" / "sft")
    for name in ("packed", "rows"):
        (folder / name).mkdir()
    for number in range(3):
        packed(folder / f"packed/shard-{number:05}.npz")
        rows(folder / f"rows/train_{number:04}.npy")
    rows(folder / "rows/val_0000.npy", [[5, 6, 3]])
    return folder


@pytest.fixture
def originals(tmp_path):
    return write_originals(tmp_path / "originals")


def test_a_set_s_folder_stands_for_its_release(copy, project):
    result = project.cli("verify", copy / "rows", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["folder"], report["checks"]) == (0, "copy", dict.fromkeys(CHECKS, True))
    (copy / "flat/notes.txt").write_text("added")
    assert failures(copy / "rows") == {("hash_integrity", "flat/notes.txt")}


def test_what_cannot_be_checked_is_skipped_and_not_passed(originals, project):
    result = project.cli("verify", originals / "rows")
    statuses = [line.split()[0] for line in result.stdout.splitlines()[1:] if not line.startswith(" ")]
    assert (result.returncode, statuses) == (0, ["passed", *["skipped"] * 5])
    list_hashes(originals / "flat")
    (originals / "flat/text.u32").write_bytes(bytes(48))
    (originals / os.fsdecode(b"flat/\xff\x1b[2J")).touch()
    result = project.cli("verify", originals / "flat/sft", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, list(report["checks"].values())) == (1, [True, True, True, False, None, None])
    assert [found["file"] for found in report["findings"]] == ["text.u32", r"\udcff\x1b[2J"]


@pytest.mark.parametrize("layout", ["flat", "packed", "rows"])
def test_our_sets_pass_as_originals(release, tmp_path, layout):
    assert not failures(shutil.copytree(release / layout, tmp_path / "bare"))


def test_a_flat_set_of_uint16_ids_passes_as_an_original(project, tmp_path):
    spec = {"layout": "flat", "folder": "flat", "lanes": ["web"], "dtype": "uint16"}
    project.recipe({"web": project.jsonl("web.jsonl", ["some text"])}, sets={"main": spec})
    bare = shutil.copytree(project.build().folder / "flat", tmp_path / "bare")
    assert not failures(bare)
    os.truncate(bare / "web.u16", 18)
    assert failures(bare) == {("token_counts", "web.u16")}


def values(dtype, *numbers):
    return lambda path: np.array(numbers, dtype).tofile(path)


def manifest(**changes):
    return lambda path: edit_json(path, lambda value: value.update(changes))


@pytest.mark.parametrize(
    ("file", "damage", "check", "message"),
    [
        ("flat/sft/text.u32", values("<u4", *range(11)), "token_counts", "44 bytes, not 48"),
        ("flat/text.u32", os.remove, "mixture_shares", "no .u32 file"),
        ("flat/manifest.json", os.remove, "token_counts", "is missing"),
        ("flat/manifest.json", manifest(val_tokens=11), "mixture_shares", "shorter than its tail"),
        ("flat/manifest.json", manifest(weights={"text": 2}), "mixture_shares", "add up to 2"),
        ("flat/manifest.json", manifest(weights={"../text": 1}), "mixture_shares", "no .u32 file"),
        ("flat/manifest.json", manifest(tokens={"chat": 12}), "token_counts", "not in the `tokens`"),
        ("flat/chat.mask.u8", os.remove, "mask_validity", "is missing"),
        ("flat/chat.mask.u8", values("u1", 0, 1), "mask_validity", "2 values for 12"),
        ("flat/chat.mask.u8", values("u1", *[0, 2] * 6), "mask_validity", "neither 0 nor 1"),
        ("flat/chat.mask.u8", values("u1", *[0, 1] * 4, 0, 0, 0, 0), "mask_validity", "nothing in the"),
        ("flat/chat.mask.u8", values("u1", *[1] * 12), "mask_validity", "the first token"),
        ("flat/chat.starts.u64", values("<u8", 0, 8, 4), "mask_validity", "at entry 1"),
        ("flat/chat.starts.u64", values("<u8", 0, 2**63), "mask_validity", "at entry 1"),
        ("flat/chat.starts.u64", values("<u8", 4, 8), "mask_validity", "begin with 0"),
        ("packed/shard-00001.npz", os.remove, "token_counts", "follows a shard that is missing"),
        ("packed/shard-00001.npz", lambda p: packed(p, ids=[[5, -1, 7]]), "token_counts", "negative id"),
        ("packed/shard-00001.npz", lambda p: packed(p, mask=[[1, 0, 0]]), "mask_validity", "no trained"),
        ("packed/shard-00001.npz", lambda p: packed(p, mask=[[0, 2, 0]]), "mask_validity", "neither 0"),
        ("packed/shard-00001.npz", lambda p: packed(p, mask=[[0, 1]]), "token_counts", "of shape (1, 3)"),
        ("packed/shard-00001.npz", lambda p: packed(p, dtype=np.int64), "token_counts", "`ids` as int32"),
        ("packed/shard-00001.npz", lambda p: packed(p, extra=[1]), "token_counts", "exactly `ids`"),
        ("packed/shard-00001.npz", lambda p: os.truncate(p, 99), "token_counts", "not a whole"),
        ("rows/train_0000.npy", lambda p: rows(p, [[5, 6]]), "token_counts", "others have 3"),
        ("rows/train_0000.npy", lambda p: rows(p, np.zeros((0, 3))), "token_counts", "no rows"),
        ("rows/train_0000.npy", lambda p: os.truncate(p, 134), "token_counts", "size that its header"),
    ],
)
def test_damage_to_an_original_is_found(originals, file, damage, check, message):
    folder = originals / file.partition("/")[0]
    assert not failures(folder)
    damage(originals / file)
    found = check_folder(folder, NoWorkers()).verdict.failures(check=check)
    assert any(message in finding.message for finding in found), found


def test_no_pickle_is_loaded(copy, originals, tmp_path):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "loaded"),)

    objects = np.array([[Marks()]])
    for folder in (copy, originals):
        np.save(folder / "rows/train_0000.npy", objects)
        np.savez(folder / "packed/shard-00000.npz", ids=objects, mask=objects)
        assert {
            ("token_counts", "rows/train_0000.npy"),
            ("token_counts", "packed/shard-00000.npz"),
        } <= failures(folder)
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize("path", ["../outside", "/outside", "flat/../../outside", "..\\outside"])
def test_a_manifest_that_leaves_its_folder_is_refused(copy, originals, path):
    for folder in (copy, originals):
        with (folder / MANIFEST_FILE).open("a") as file:
            file.write(f"{'0' * 64}  {path}\n")
        with pytest.raises(ShardmillError, match="not a plain path inside"):
            failures(folder)


@pytest.mark.parametrize("name", ["flat/link", ".cache/link", "shardmill.json"])
def test_links_that_leave_and_pipes_are_refused(copy, tmp_path, name):
    (path := copy / name).parent.mkdir(exist_ok=True)
    for make, message in [
        (lambda: path.symlink_to(tmp_path), "link that leaves"),
        (lambda: os.mkfifo(path), "a pipe"),
    ]:
        path.unlink(missing_ok=True)
        make()
        with pytest.raises(ShardmillError, match=message):
            failures(copy)


def test_a_release_is_never_mistaken_for_an_original(copy, tmp_path):
    with pytest.raises(ShardmillError, match="holds one"):
        failures(tmp_path)
    (copy / "shardmill.lock").write_text("{}")
    list_hashes(copy)
    assert failures(copy) == {("hash_integrity", "shardmill.lock")}
    edit_json(copy / "shardmill.json", lambda index: index.update(sets={}))
    with pytest.raises(ShardmillError, match="lists no set"):
        failures(copy)
    (copy / "shardmill.json").unlink()
    with pytest.raises(ShardmillError, match=r"shardmill\.json cannot be read"):
        failures(copy)
    (tmp_path / "empty").mkdir()
    with pytest.raises(ShardmillError, match="not a release"):
        failures(tmp_path / "empty")


def require_noticed(folder, path, damage, data):
    """Any change to a listed file fails a check or is refused. Nothing else is raised."""
    before = path.read_bytes()
    with restored(path), contextlib.suppress(ShardmillError):
        damage(data, path)
        assert failures(folder) or path.read_bytes() == before or path.name == MANIFEST_FILE


@given(st.data())
def test_fuzz_the_index(scratch, data):
    require_noticed(scratch, scratch / "shardmill.json", damage_json, data)


@given(st.data(), st.sampled_from(["shardmill.lock", "flat/manifest.json", "packed/meta.json"]))
def test_fuzz_the_lock_and_manifests(scratch, data, name):
    require_noticed(scratch, scratch / name, damage_json, data)


@given(st.data())
def test_fuzz_the_bytes(scratch, data):
    names = st.sampled_from([name for name in files_in(scratch) if name != "README.md"])
    require_noticed(scratch, scratch / data.draw(st.just(MANIFEST_FILE) | names), damage_bytes, data)


@pytest.fixture(scope="module")
def listed_originals(tmp_path_factory):
    list_hashes(folder := write_originals(tmp_path_factory.mktemp("originals")))
    return folder


@given(st.data())
def test_fuzz_the_originals(listed_originals, data):
    path = listed_originals / data.draw(st.sampled_from(files_in(listed_originals)))
    require_noticed(listed_originals, path, damage_json if path.suffix == ".json" else damage_bytes, data)

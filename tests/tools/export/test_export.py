"""Exports, compared with the source records. `benchmarks.exports` has other tools read them."""

import itertools
import json
import pickle
import struct
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from shardmill.base.errors import ShardmillError
from shardmill.layouts.assembly import assemble_public
from shardmill.release.index import TokenizerRecord
from shardmill.tools.export import FORMATS, export_release, llmc, megatron, nanogpt, parquet
from shardmill.tools.export.writer import Sequences, Stream, Writer
from tests.reader.releases import LAYOUTS, PAD, PROSE, SECRET, TALK, chat_tokens, stored_rows, text_tokens
from tests.stand_in_s3 import s3
from tests.support import snapshot

__all__ = ["s3"]
ANY_CHAT = {"train_on_prompts": True, "tokenizer_name": "someone/tokenizer"}


def read_megatron(prefix):
    index, values = (prefix.with_name(prefix.name + end).read_bytes() for end in (".idx", ".bin"))
    magic, version, code, count, boundaries = struct.unpack_from("<9sQBQQ", index)
    assert (magic, version, boundaries, len(index)) == (b"MMIDIDX\0\0", 1, count + 1, 42 + 20 * count)
    lengths, rest = np.frombuffer(index, "<i4", count, 34), np.frombuffer(index, "<i8", offset=34 + 4 * count)
    assert rest[count:].tolist() == list(range(count + 1))
    dtype = {1: "u1", 4: "<i4", 8: "<u2"}[code]
    return [np.frombuffer(values, dtype, n, at).tolist() for n, at in zip(lengths, rest[:count], strict=True)]


def read_nanotron(path):
    name, count = path.with_suffix(".ds.metadata").read_text().split("\n")
    ids, ends = np.fromfile(path, f"<u{name.rpartition('|')[2]}"), np.fromfile(f"{path}.index", "<u8")
    loss = path.with_suffix(".ds.loss")
    mask = np.fromfile(loss, "u1") if loss.exists() else np.ones(len(ids), int)
    assert len(ids) == len(mask) == int(count) == ends[-1]
    return [(ids[a:b].tolist(), mask[a:b].tolist()) for a, b in itertools.pairwise([0, *ends])]


def read_llmc(path):
    header = np.fromfile(path, "<i4", 256)
    ids = np.fromfile(path, {(20240520, 1): "<u2", (20240801, 7): "<u4"}[tuple(header[:2])], offset=1024)
    assert header[2] == len(ids) and not header[3:].any()
    return ids


def stream(vocab_size):
    tokenizer = TokenizerRecord(name="t", sha256="", vocab_size=vocab_size, special={})
    return Stream("main", "train", "a", tokenizer, False)


def read(to, folder, name):
    """Each sequence's ids and mask."""
    if to == "parquet":
        rows = [row for path in sorted(folder.glob(f"{name}-*")) for row in pq.read_table(path).to_pylist()]
        assert all(
            label in (-100, token)
            for r in rows
            for token, label in zip(r["input_ids"], r["labels"], strict=True)
        )
        assert all(row["attention_mask"] == [1] * len(row["input_ids"]) for row in rows)
        return [(row["input_ids"], [int(label != -100) for label in row["labels"]]) for row in rows]
    if to == "nanotron":
        return read_nanotron(folder / name / f"{name}.ds")
    ids, masked = read_megatron(folder / name), (folder / f"{name}.mask.bin").exists()
    return list(
        zip(
            ids,
            read_megatron(folder / f"{name}.mask") if masked else [[1] * len(s) for s in ids],
            strict=True,
        )
    )


@pytest.mark.parametrize("to", ["megatron", "parquet", "nanotron"])
def test_every_layout_comes_back_whole(release, tmp_path, to, monkeypatch):
    monkeypatch.setattr(megatron, "ENTRIES_READ", 7)
    monkeypatch.setattr(parquet, "GROUP_TOKENS", 2000)
    monkeypatch.setattr(parquet, "FILE_TOKENS", 5000)
    done = export_release(release, out := tmp_path / "out", to, mix=False, **ANY_CHAT)
    written = {name for name in snapshot(out) if name != "README.md" and not name.startswith("tokenizer/")}
    assert written == {"export.json", *(file for stream in done.streams for file in stream.files)}
    wanted = {
        "talk": map(chat_tokens, TALK),
        "prose": ((ids, [1] * len(ids)) for ids in map(text_tokens, PROSE)),
    }
    for lane, documents in wanted.items():
        train, validation = (read(to, out / "flat" / split, lane) for split in ("train", "validation"))
        assert validation and sorted(train + validation) == sorted(documents)
    for layout, split, pattern in [
        ("packed", "train", "shard-*.npz"),
        ("packed", "validation", "val-*.npz"),
        ("rows", "train", "train_*.npy"),
        ("rows", "validation", "val_*.npy"),
    ]:
        ids, mask = stored_rows(release / layout, pattern)
        found = read(to, out / layout / split, "all")
        assert np.array_equal(np.concatenate(found, axis=1), [ids[ids != PAD], mask[ids != PAD]])
        stream = next(s for s in done.streams if (s.set, s.split) == (layout, split))
        assert (stream.sequences, stream.tokens, stream.trained_tokens) == (
            len(found),
            (ids != PAD).sum(),
            mask.sum(),
        )
    blend = {
        "megatron": "0.666667 flat/train/prose 0.333333 flat/train/talk",
        "nanotron": "[0.666667, 0.333333]",
    }
    assert to == "parquet" or any(blend[to] in note for note in done.warnings)
    export_release(release, tmp_path / "again", to, mix=False, **ANY_CHAT)
    assert snapshot(tmp_path / "again") == snapshot(out)


def test_withheld_lanes_leave_only_on_request(release, tmp_path):
    assemble_public(release, tmp_path / "public")
    for name, folder, asked in [("default", release, False), ("absent", tmp_path / "public", True)]:
        done = export_release(folder / "flat", tmp_path / name, "parquet", asked, mix=False)
        assert {s.name: round(s.weight, 3) for s in done.streams} == {"prose": 0.667, "talk": 0.333}
    done = export_release(release / "flat", tmp_path / "asked", "parquet", include_withheld=True, mix=False)
    assert sum(s.sequences for s in done.streams if s.name == "secret") == len(SECRET)


def test_a_withheld_lane_is_taken_out_of_mixed_shards(project):
    project.recipe(
        {
            name: {"path": project.jsonl(f"{name}.jsonl", rows)}
            for name, rows in [("a", PROSE), ("b", SECRET)]
        },
        lanes={"b": {"withhold": "no"}},
        sets={"main": {"layout": "packed", "seq_len": 200, "rows": 10, "mix": {"a": 0.5, "b": 0.5}}},
    )
    project.build()
    result = project.cli("export", "out/demo", "there", "--to", "parquet", "--json")
    assert json.loads(result.stdout) == json.loads((project.folder / "there/export.json").read_text())
    rows = pq.read_table(project.folder / "there/main/train").to_pylist()
    assert rows and all(row["lane"] == "a" and row["input_ids"] in map(text_tokens, PROSE) for row in rows)


@pytest.mark.parametrize(("vocab_size", "size"), [(65_536, 2), (65_537, 4)])
def test_megatron_s_type_holds_the_highest_id(tmp_path, vocab_size, size):
    writer = megatron.MegatronWriter(tmp_path, stream(vocab_size))
    writer.add(Sequences(np.array([1, vocab_size - 1, 2]), None, np.array([2, 1]), np.zeros(2, int), ("a",)))
    assert writer.finish()[0].stat().st_size == 3 * size
    assert read_megatron(tmp_path / "train/a") == [[1, vocab_size - 1], [2]]


def test_a_damaged_release_leaves_no_target(copy, tmp_path):
    with (copy / "flat/talk.u32").open("r+b") as file:
        file.write(b"\7")
    with pytest.raises(ShardmillError, match=r"talk\.u32 or a file beside it does not match"):
        export_release(copy, tmp_path / "out", "megatron", **ANY_CHAT)
    assert list(tmp_path.iterdir()) == [copy]


def test_mistakes_are_refused(copy, tmp_path):
    for folder, target, to, message in [
        (copy, tmp_path, "parquet", "exists already"),
        (copy, copy / "inside", "parquet", "inside the release"),
        (copy, tmp_path / "out", "csv", "one of: megatron, parquet"),
        (copy / "tokenizer", tmp_path / "out", "parquet", "not a release"),
        (Path("s3://bucket/x"), tmp_path / "out", "parquet", "shardmill fetch URL"),
        (copy, Path("s3://bucket/x"), "parquet", "URL that lost a slash"),
    ]:
        with pytest.raises(ShardmillError, match=message):
            export_release(folder, target, to)


@pytest.mark.parametrize(
    ("vocab_size", "count", "sizes"), [(65_536, 27, [10, 10, 7]), (65_537, 22, [10, 12]), (300, 13, [6, 7])]
)
def test_llmc_files_are_even_and_hold_the_highest_id(tmp_path, monkeypatch, vocab_size, count, sizes):
    monkeypatch.setattr(llmc, "FILE_TOKENS", 10)
    writer, ids = llmc.LlmcWriter(tmp_path, stream(vocab_size)), np.arange(vocab_size - count, vocab_size)
    for part in np.split(ids, [3, 20]):
        writer.add(Sequences(part, None, np.array([len(part)]), np.zeros(1, int), ("a",)))
    paths = writer.finish()
    assert [path.name for path in sorted(tmp_path.iterdir())] == [path.name for path in paths]
    assert paths[0].name == "main_train_000001.bin" and [len(read_llmc(path)) for path in paths] == sizes
    assert np.array_equal(np.concatenate([read_llmc(path) for path in paths]), ids)


def test_nanogpt_learns_of_a_large_vocabulary_or_refuses_it(tmp_path):
    assert [path.name for path in nanogpt.NanoGptWriter(tmp_path, stream(50_257)).finish()] == ["train.bin"]
    meta = nanogpt.NanoGptWriter(tmp_path, stream(65_536)).finish()[1]
    assert (meta.name, pickle.loads(meta.read_bytes())) == ("meta.pkl", {"vocab_size": 65_536})
    with pytest.raises(ShardmillError, match="reads uint16"):
        nanogpt.NanoGptWriter.check(stream(65_537).tokenizer)


def test_an_export_reaches_a_bucket(release, project, shardmill, s3):
    release = release / "rows"
    shardmill("export", release, "local", "--to", "nanogpt")
    before = snapshot(project.folder)
    assert f"{s3.url}/x is ready" in shardmill("export", release, f"{s3.url}/x", "--to", "nanogpt")
    assert s3.files() == {f"x/{name}": data for name, data in snapshot(project.folder / "local").items()}
    assert [path for method, path in s3.requests if method == "PUT"][-1].endswith("/export.json")
    assert snapshot(project.folder) == before
    with pytest.raises(ShardmillError, match="holds files already"):
        shardmill("export", release, f"{s3.url}/x", "--to", "llmc")


def test_a_published_release_is_exported_from_its_url(project, shardmill, s3):
    project.recipe({"a": project.jsonl("a.jsonl", PROSE)}, publish={"url": f"{s3.url}/release"})
    shardmill("build", project.path)
    shardmill("publish", project.path)
    for folder, target in [(project.out, "near"), (f"{s3.url}/release", "far")]:
        shardmill("export", folder, target, "--to", "llmc")
    assert snapshot(project.folder / "far") == snapshot(project.folder / "near")
    with pytest.raises(ShardmillError, match="holds no Shardmill release"):
        shardmill("export", f"{s3.url}/nothing", "never", "--to", "llmc")
    assert not list(project.folder.glob("*never*"))


class LengthsWriter(Writer):
    reads_masks = True

    def __init__(self, folder, stream):
        super().__init__(folder, stream)
        self.file = self.open(f"{stream.split}-{stream.name}.txt")

    def add(self, sequences):
        np.savetxt(self.file, sequences.lengths, "%d")


@pytest.mark.parametrize("mix", [[], ["--mix"]])
def test_a_new_format_is_one_writer_and_one_registration(release, project, shardmill, monkeypatch, mix):
    monkeypatch.setitem(FORMATS, "lengths", f"{__name__}:LengthsWriter")
    streams = shardmill.json("export", release, "there", "--to", "lengths", *mix)["streams"]
    assert {each["set"] for each in streams} == set(LAYOUTS)
    for each in streams:
        assert np.loadtxt(project.folder / "there" / each["files"][0]).sum() == each["tokens"]

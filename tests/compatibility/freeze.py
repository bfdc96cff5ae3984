"""Makes the fixture of a released commit: `CHECKOUT/.venv/bin/python -m tests.compatibility.freeze format_N`.

CHECKOUT is a clone at that commit. All building, publishing and reading is done by its code.
"""

import csv
import gzip
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq

import shardmill
from tests.compatibility import surface
from tests.stand_in_hub import StandInHub

RECIPE = """\
name: frozen
seed: 3
tokenizer: tokenizer
sources:
  notes: {path: data/notes, piece_bytes: 4096}
  chats: {path: data/chats.jsonl, piece_bytes: 8192}
  stories: data/stories.parquet
  table: data/table.csv
  code: {path: data/code.jsonl.gz, field: content}
  sums: {generator: "sums:record", count: 60}
lanes:
  notes: {dedup: exact}
  chats: {where: {finish_reason: [stop, null]}, reasoning: strip}
  code: {withhold: Not ours to publish.}
  stories: {max_tokens: 4000}
held_out:
  exam: data/exam.jsonl
sets:
  flat:
    layout: flat
    folder: flat
    seq_len: 64
    val_tokens: 300
    shard_tokens: 4000
    mix: {notes: 0.4, chats: 0.3, stories: 0.2, code: 0.1}
  packed:
    layout: packed
    folder: packed
    seq_len: 257
    rows_per_shard: 8
    val_documents: 20
    max_epochs: 2
    mix: {chats: 0.5, notes: 0.4, sums: 0.1}
  rows:
    layout: rows
    folder: rows
    seq_len: 96
    rows_per_shard: 30
    val_documents: 5
    short_rows: 0.1
    lanes: [notes, table]
publish: {repo: someone/frozen}
"""
SUMS = """\
def record(index, seed):
    return {"prompt": f"What is {index} + {seed}?", "response": f"It is {index + seed}."}
"""


def write_project(folder, sample):
    """Returns a function that adds the data for one refresh."""
    data = folder / "data"
    (data / "notes").mkdir(parents=True)
    shutil.copytree(sample / "tokenizer", folder / "tokenizer")
    shutil.copy(sample / "data/tinystories.parquet", data / "stories.parquet")
    (folder / "recipe.yaml").write_text(RECIPE)
    (folder / "sums.py").write_text(SUMS)
    texts = [text[:400] for text in pq.read_table(sample / "data/fineweb_edu.parquet")["text"].to_pylist()]
    notes = [json.dumps({"text": text}) + "\n" for text in texts]
    chats = (sample / "data/magpie.jsonl").read_text().splitlines(keepends=True)
    (data / "notes/1.jsonl").write_text("".join(notes[:40] + notes[:1]))
    (data / "chats.jsonl").write_text("".join(chats[:50]))
    (data / "exam.jsonl").write_text(notes[3])
    code = (sample / "data/code.jsonl").read_bytes().splitlines(keepends=True)
    (data / "code.jsonl.gz").write_bytes(gzip.compress(b"".join(code[:15]), mtime=0))
    with (data / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts[70:85])])

    def grow():
        (data / "notes/1.jsonl").write_text("".join(notes[:40] + notes[:1] + notes[40:55]))
        (data / "notes/2.jsonl").write_text("".join(notes[55:70]))
        (data / "chats.jsonl").write_text("".join(chats[:70]))

    return grow


def freeze(name, scratch):
    checkout = Path(shardmill.__file__).parents[2]
    assert not Path(__file__).is_relative_to(checkout)
    folder, copy, program = scratch / "project", scratch / "copy", [sys.executable, "-m", "shardmill"]
    grow = write_project(folder, checkout / "fruit_assets/sample")
    surface.run(program, folder, "build recipe.yaml")
    shutil.copytree(folder / "out/frozen", folder / "first")
    grow()
    surface.run(program, folder, "build recipe.yaml")
    readers = []
    for spec in surface.READERS:
        batches = surface.reader(shardmill.open_set, folder / "out/frozen", *spec)
        surface.next_batches(batches, 4 if spec[1] == "train" else 1)
        readers.append({"state": batches.state_dict(), "then": surface.next_batches(batches)})
    shutil.copytree(folder, copy)
    with StandInHub(), mock.patch.dict(os.environ, SHARDMILL_FROZEN_URL=(folder / "published").as_uri()):
        surface.run(program, folder, "publish recipe.yaml")

    def command(line):
        # With the store at hand, `inspect` of 94b73b5 fails on a dropped Parquet record.
        with mock.patch.dict(os.environ, {"SHARDMILL_HOME": "none"} if line.startswith("inspect") else {}):
            return surface.run(program, copy, line)

    with StandInHub():
        described = {
            "readers": readers,
            "json": surface.printed_keys(command),
            "flags": surface.flags(command),
            "dagster": surface.dagster_names(copy),
            "recipe": surface.recipe_keys(
                json.loads(next(checkout.glob("shared/**/recipe.schema.json")).read_text())
            ),
        }
    (folder / "surface.json").write_text(json.dumps(described, indent=1))
    for note in folder.glob(".shardmill/*/notes/*/*"):
        if os.fsencode(scratch) in note.read_bytes():  # where `inspect` finds a source on this machine
            note.unlink()
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "w:xz") as archive:
        archive.add(folder, ".", filter=lambda entry: None if "__pycache__" in entry.name else entry)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        freeze(sys.argv[1], Path(scratch))

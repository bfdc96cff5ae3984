"""An export tells nothing of private data, and a killed one leaves nothing that the next does not clear."""

import json
import subprocess
import sys

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.base.progress import Progress
from shardmill.tools.export import export_release
from shardmill.tools.export.target import staging
from shardmill.tools.storage import Storage
from tests.support import snapshot, texts

QUESTION = "SECRET which river runs past the old copper market in the winter before the orchard is in bloom"
KILLED = """
import os, sys
from shardmill.tools.export import export_release, nanogpt
nanogpt.NanoGptWriter.finish = lambda self: os.kill(os.getpid(), 9)
export_release(*sys.argv[1:], "nanogpt")
"""


def test_the_summary_tells_nothing_of_private_data(project, shardmill):
    people = [
        {"text": text, f"SECRET{n}@example.com": "x" * 300} for n, text in enumerate(texts(20, "staff"))
    ]
    project.jsonl("web.jsonl", ["SECRET to remove", f"A page that quotes {QUESTION}", *texts(60), *people])
    project.jsonl("SECRET-merger.jsonl", texts(60, "SECRET code"))
    project.recipe(
        {
            "web": {"path": "web.jsonl", "field": "text", "notice": "Credit the web."},
            "SECRET_lane": {"path": "SECRET-merger.jsonl", "notice": "SECRET terms."},
        },
        lanes={"SECRET_lane": {"withhold": "SECRET reason"}},
        held_out={"exam": project.jsonl("SECRET-exam.jsonl", [QUESTION])},
    )
    project.build()
    shardmill("remove", project.path, "web.jsonl:1")
    with pytest.raises(ShardmillError, match="Build again"):
        export_release(project.out, project.folder / "there", "nanotron")
    project.build()
    said, progress = [], Progress()
    progress.say = said.append
    export_release(project.out, project.folder / "there", "nanotron", progress=progress)
    assert "`SECRET_lane` of `main` is left out" in said[0]
    files = snapshot(project.folder / "there")
    assert not [name for name, data in files.items() if b"SECRET" in name.encode() + data.replace(b"\0", b"")]
    summary = json.loads(files["export.json"])
    assert summary["release"] is None and "Credit the web." in summary["warnings"]


def test_the_summary_names_a_release_with_nothing_private(project, shardmill):
    project.recipe({"web": project.jsonl("web.jsonl", texts(60))})
    project.build()
    digest = shardmill.json("export", project.out, "there", "--to", "nanogpt")["release"]
    assert len(digest) > 8 and digest in shardmill("verify", project.out, "--json")


def test_the_next_run_clears_what_a_killed_one_left_and_nothing_else(release, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, release / "rows", tmp_path / "one"]).returncode == -9
    assert list(tmp_path.glob(".one.*/**/train.bin"))
    (tmp_path / ".theirs.0123.partial").mkdir()
    with staging(tmp_path / "running", None, Progress()) as staged:
        (staged / "file").write_text("kept")
        export_release(release / "rows", tmp_path / "two", "nanogpt")
    assert {path.name for path in tmp_path.iterdir()} == {".theirs.0123.partial", "running", "two"}
    assert (tmp_path / "running/file").read_text() == "kept"


def test_an_upload_that_broke_off_is_replaced(release, tmp_path, monkeypatch):
    def upload(self, source, name):
        if name == "export.json":
            raise KeyboardInterrupt
        self.write(name, source.read_bytes()[:9])

    url = (bucket := tmp_path / "bucket").as_uri()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Storage, "upload", upload)
        export_release(release / "rows", url, "megatron")
    assert "rows/train/all.bin" in snapshot(bucket)
    (bucket / "theirs").write_text("kept")
    with pytest.raises(ShardmillError, match="holds files already"):
        export_release(release / "rows", url, "nanogpt")
    (bucket / "theirs").unlink()
    for target in (url, tmp_path / "local"):
        export_release(release / "rows", target, "nanogpt")
    assert snapshot(bucket) == snapshot(tmp_path / "local")

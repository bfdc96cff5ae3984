"""Follows each guide from top to bottom, with the byte tokenizer in place of the Hub's.

`sh` and `python` blocks always run, and `py` blocks where torch is installed. A block that starts with `# recipes/x` is
that file, and one with `# In recipes/x` replaces those of its keys. `console` blocks install packages or start servers.
"""

import importlib.util
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from shardmill import open_set
from tests.crawls import article, crawl, packed, response
from tests.docs.test_manual import blocks
from tests.stand_in_s3 import s3
from tests.support import ROOT, SMOLLM, chats, texts

__all__ = ["s3"]
HAS_TORCH = all(map(importlib.util.find_spec, ["torch", "transformers"]))
QUESTION = "Which of the seven lamps in the old harbour office is lit first on a winter evening?"


class Reader:
    """Does what the blocks say, and keeps what each command printed."""

    def __init__(self, shardmill, places):
        self._shardmill, self.places, self.shown, self.names = shardmill, places, {}, {}

    def follow(self, steps):
        for language, text in steps:
            for written, meant in self.places.items():
                text = text.replace(written, meant)
            if file := re.match(r"# (In )?(recipes/\S+)", text):
                self._write(Path(file[2]), text, merge=file[1])
            elif language == "python" or (language == "py" and HAS_TORCH):
                exec(text, self.names)
            elif language == "sh":
                for line in text.splitlines():
                    self._run(line)

    def _write(self, path, text, merge):
        path.parent.mkdir(exist_ok=True)
        path.write_text(
            yaml.safe_dump(yaml.safe_load(path.read_text()) | yaml.safe_load(text)) if merge else text
        )

    def _run(self, line):
        program, command, *arguments = shlex.split(line)
        if program == "shardmill":
            self.shown.setdefault(command, []).append(self._shardmill(command, *arguments))
        else:
            subprocess.run(line, shell=True, check=True)


@pytest.fixture
def reader(project, shardmill):
    places = {
        SMOLLM: str(project.folder / "tokenizer"),
        "file:///tmp/": f"{project.folder.as_uri()}/published/",
    }
    return Reader(shardmill, places)


@pytest.fixture
def files(project):
    """The first guide's two records, and more of their kind."""
    ticket, note = map(json.loads, dict(blocks("guides/fine-tune.md"))["json"].splitlines())
    project.jsonl("data/tickets.jsonl", [ticket, *chats(100)])
    project.jsonl("data/notes.jsonl", [note, *texts(100)])


@pytest.fixture
def support(reader, files):
    """The recipe with which the first guide ends."""
    reader.follow(step for step in blocks("guides/fine-tune.md") if step[0] == "yaml")


def test_readme(reader, project):
    project.jsonl("tickets.jsonl", chats(100))
    (_, console), code, *_ = blocks("../README.md")
    reader.follow([("sh", "\n".join(re.findall(r"(?m)^\$ (shardmill .+)", console))), code])
    assert len(reader.names["batch"]["input_ids"]) == 8


def test_fine_tune(reader, files, project):
    if HAS_TORCH:
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        LlamaForCausalLM(LlamaConfig(vocab_size=259, **sizes)).save_pretrained(project.folder / "tokenizer")
    reader.follow(blocks("guides/fine-tune.md"))
    assert re.search(r"\+ │ chat reply|\+ │ It left today", reader.shown["inspect"][0])
    assert "kept" in reader.shown["why"][0]
    assert next(open_set("out/support").batches(1))["input_ids"].shape == (1, 1024)
    assert list(Path("support-parquet").rglob("*.parquet"))
    assert Path("tuned/model.safetensors").exists() == Path("tuned/tokenizer.json").exists() == HAS_TORCH


def test_pretrain(reader, project, shardmill, capsys):
    short = "\n\n".join(article(101).split("\n\n")[:4])
    spoiled = [f"{article(2)} Thanks.", f"{article(102)} Add to cart.", f"{article(103)}\n\n{QUESTION}"]
    first = crawl([article(100), article(0), short, *map(article, range(1, 30)), *spoiled])
    second = crawl([f"{article(104)} Write to ada@harbour.org today.", "Le port était calme ce matin-là."])
    second += [*crawl([article(105)], "www.spam.example"), response("https://a.example", "", status="404 No")]
    Path("crawl").mkdir()
    Path("crawl/part-0.warc.gz").write_bytes(packed(first))
    Path("crawl/part-1.warc.gz").write_bytes(packed(second))
    project.jsonl("exam.jsonl", [{"question": QUESTION}])

    _, commands, (_, excerpt), *rest = blocks("guides/pretrain.md")
    reader.follow([commands])
    recipe, tokenizer = (
        yaml.safe_load(Path("recipes/web.yaml").read_text()),
        Path("out/web/tokenizer/tokenizer.json"),
    )
    assert recipe | yaml.safe_load(excerpt) == recipe
    assert "Ġharbour" in json.loads(trained := tokenizer.read_bytes())["model"]["vocab"]

    reader.follow(rest)
    assert "Le port" in Path("web.html").read_text()
    assert reader.shown["why"][0].startswith(next(text for language, text in rest if language == "text"))
    reasons = (
        "c4_min_sentences held_out_exam http_error language_min_score near_duplicate score_min url_blocked"
    )
    dropped = shardmill.json("build", "web")["sets"]["train"]["crawl"]["dropped"]
    assert dropped == dict.fromkeys(reasons.split(), 1)
    assert tokenizer.read_bytes() == trained
    cleaned = "".join(path.read_text() for path in Path("cleaned").rglob("*.jsonl"))
    assert len(cleaned.splitlines()) == 32 and "Write to" in cleaned and "ada@harbour.org" not in cleaned
    if HAS_TORCH:
        losses = list(map(float, re.findall(r"(?m)^\d+ (\S+)$", capsys.readouterr().out)))
        assert losses[-1] < 0.9 * losses[0]


def test_train_from_a_bucket(reader, support, request):
    """Where moto is not installed, from the folder that the guide offers in its place."""
    in_folder = f"{Path('published').absolute().as_uri()}"
    reader.places["s3://my-bucket"] = (
        request.getfixturevalue("s3").url if importlib.util.find_spec("moto") else in_folder
    )
    reader.follow(blocks("guides/train.md"))
    assert reader.names["step"] == 9
    assert "Step 3" in reader.shown["trace"][0] and ".jsonl, line" in reader.shown["trace"][0]
    assert Path("local-copy/MANIFEST.sha256").read_text() == Path("out/support/MANIFEST.sha256").read_text()


def test_run_unattended_and_recover(reader, support, shardmill):
    *earlier, on_a_new_machine = [step for step in blocks("guides/operate.md") if step[0] != "console"]
    reader.follow(earlier)
    shards = Path("out/support/shard-00000.npz").read_bytes()
    shutil.rmtree("out")
    shutil.rmtree(".shardmill")
    reader.follow([on_a_new_machine])
    assert Path("out/support/shard-00000.npz").read_bytes() == shards
    assert "tickets-new.jsonl" in reader.shown["log"][0]
    assert "tickets-new.jsonl" not in Path("out/support/shardmill.lock").read_text()
    assert shardmill.json("why", "support", "data/tickets.jsonl:7")["reason"] == "removed"


def test_use_it_from_python(reader):
    reader.follow(blocks("guides/python.md"))
    assert reader.names["batch"]["input_ids"].shape == (4, 512)
    assert reader.names["release"].lanes[0]["dropped"] == {"held_out_exam": 1}
    assert next(open_set(reader.names["recipe"]["publish"]["url"], cache="cache").batches(1))


def test_the_example_trains_on_the_first_guides_release(reader, support, shardmill, project):
    pytest.importorskip("torch")
    shardmill("build", "support")
    done = project.run("python", ROOT / "examples/train.py", "out/support", "--steps", 30, "--workers", 0)
    assert done.returncode == 0 and "the loss went from" in done.stdout, done.stdout + done.stderr

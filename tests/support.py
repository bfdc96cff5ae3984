"""A scratch project, driven as a user drives one, and a tiny tokenizer that needs no download."""

import functools
import json
import os
import pickle
import random
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import yaml

from shardmill.base.errors import ShardmillError
from shardmill.building.context import Settings, Workspace
from shardmill.building.release import build
from shardmill.recipe.load import load_recipe
from shardmill.recipe.tokenizer import TokenizerSpec
from shardmill.tokenizing.files import find_tokenizer

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
OUTSIDE = ROOT.parent / "shared" / "data"
needs_outside_data = pytest.mark.skipif(not OUTSIDE.is_dir(), reason="the outside test files are not here")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The byte tokenizer's id for a byte is the byte, so tests can be checked by eye.
EOS, IM_START, IM_END = 256, 257, 258
WORDS = "river stone lamp market winter orchard signal copper harbour thread meadow engine".split()  # noqa: SIM905


def byte_tokenizer(folder, controls=("<|endoftext|>", "<|im_start|>", "<|im_end|>"), template=CHATML):
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    vocab = {chr(byte): byte for byte in shown} | {chr(256 + at): byte for at, byte in enumerate(hidden)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    model = {
        "version": "1.0",
        "added_tokens": [{"id": 256 + at, "content": text, **flags} for at, text in enumerate(controls)],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(model))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": controls[0], "chat_template": template})
    )
    return folder


@functools.cache
def hub_folder(repo=SMOLLM):
    """A public tokenizer's files. Skips the test where they cannot be downloaded."""
    try:
        return find_tokenizer(TokenizerSpec(path=repo), None).model.parent
    except ShardmillError as error:
        pytest.skip(f"{repo} cannot be downloaded: {error}")


def texts(count, tag="doc", words=12):
    rng = random.Random(tag)
    return [f"{tag} {n}: {' '.join(rng.choices(WORDS, k=rng.randint(1, words)))}" for n in range(count)]


def chats(count, tag="chat"):
    pairs = zip(texts(count, f"{tag} ask"), texts(count, f"{tag} reply"), strict=True)
    return [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in pairs
    ]


def snapshot(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()
    }


class NoWorkers:
    """Runs each task at once, after a trip through pickle. Starting a process costs more than most tests."""

    def __init__(self, count):
        self.count = count

    def submit(self, task, *arguments):
        future = Future()
        try:
            future.set_result(task(*pickle.loads(pickle.dumps(arguments))))
        except Exception as error:
            future.set_exception(error)
        return future

    submit_first = submit

    def close(self):
        pass


class InProcess(Settings):
    def open_workers(self):
        return NoWorkers(self.workers)


class Project:
    """A working folder with the byte tokenizer in `tokenizer/`. The release is `out/demo`."""

    def __init__(self, folder):
        self.folder, self.out, self.path = folder, folder / "out" / "demo", folder / "recipe.yaml"
        byte_tokenizer(folder / "tokenizer")

    def jsonl(self, name, records, mode="w"):
        """A string stands for a record with that `text`."""
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.folder / name).open(mode, encoding="utf-8") as file:
            file.writelines(json.dumps({"text": r} if isinstance(r, str) else r) + "\n" for r in records)
        return name

    def recipe(self, sources, **keys):
        """Without `sets`, there is one `flat` set, `main`, that weights the sources equally."""
        sets = {"main": {"layout": "flat", "mix": dict.fromkeys(sources, 1 / len(sources))}}
        recipe = {
            "name": "demo",
            "tokenizer": {"path": "tokenizer"},
            "sources": sources,
            "sets": sets,
            **keys,
        }
        self.path.write_text(yaml.safe_dump(recipe, sort_keys=False))
        return self.path

    def settings(self, **settings):
        """Naming `workers` or a `scheduler` gives real processes, as the command line does."""
        kind = Settings if settings.keys() & {"workers", "scheduler"} else InProcess
        return kind(Workspace.at(self.folder), **{"workers": 1, **settings})

    def build(self, **settings):
        outcome = build(load_recipe(self.path), self.settings(**settings))
        assert outcome.verdict.passed, outcome.verdict.failures()
        return outcome

    def run(self, program, *arguments, **environment):
        command = [BIN / program, *map(str, arguments)]
        return subprocess.run(
            command, cwd=self.folder, env=os.environ | environment, capture_output=True, text=True
        )

    def cli(self, *arguments, **environment):
        return self.run("shardmill", *arguments, **environment)

    def ids(self, lane):
        narrow = self.out / f"{lane}.u16"
        return np.fromfile(narrow, "<u2") if narrow.exists() else np.fromfile(self.out / f"{lane}.u32", "<u4")

    def documents(self, lane):
        """A `flat` text lane's documents, under the byte tokenizer."""
        ids = self.ids(lane)
        return [
            bytes(part[:-1].tolist()).decode() for part in np.split(ids, np.flatnonzero(ids == EOS) + 1)[:-1]
        ]


def poke(path, dtype, where, value):
    """Changes a file in place and sets its modification time back, as a failing disk would."""
    before, array = path.stat(), np.memmap(path, dtype, "r+")
    array[where] = value
    array.flush()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

"""One small release with a set in each layout, for the tests of the reader, the exports and `verify`."""

import contextlib
import hashlib
import json
import shutil

import numpy as np
import pytest
from hypothesis import strategies as st

from shardmill.release.manifest import MANIFEST_FILE, files_in, manifest_bytes
from tests.support import EOS, IM_END, IM_START, Project, byte_tokenizer, chats, texts

PAD = 259
VAL_TOKENS = 400
LAYOUTS = ("flat", "packed", "rows")
PROSE, TALK, SECRET = texts(150, "prose"), chats(90), texts(60, "secret")
SETS = {
    "flat": {
        "val_tokens": VAL_TOKENS,
        "shard_tokens": 3000,
        "mix": {"prose": 0.5, "talk": 0.25, "secret": 0.25},
    },
    "packed": {
        "seq_len": 321,
        "rows": 40,
        "rows_per_shard": 9,
        "val_documents": 12,
        "mix": {"talk": 0.7, "prose": 0.3},
    },
    "rows": {"seq_len": 48, "rows_per_shard": 50, "val_documents": 10, "short_rows": 0.2, "lanes": ["prose"]},
}


def three_sets(project):
    """The release's root has no set. Each is in the folder that is named after its layout."""
    folder = byte_tokenizer(
        project.folder / "tokenizer", ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<pad>")
    )
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(pad_token="<pad>"))
    data = {"prose": PROSE, "talk": TALK, "secret": SECRET}
    project.recipe(
        {name: {"path": project.jsonl(f"{name}.jsonl", records)} for name, records in data.items()},
        lanes={"secret": {"withhold": "under review"}},
        sets={name: {"layout": name, "folder": name, **spec} for name, spec in SETS.items()},
    )
    project.build()
    return project.out


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Its data files are links into the store, so change only a `copy`."""
    return three_sets(Project(tmp_path_factory.mktemp("release")))


@pytest.fixture
def copy(release, tmp_path):
    return shutil.copytree(release, tmp_path / "copy")


@pytest.fixture(scope="module")
def scratch(release, tmp_path_factory):
    """A copy for fuzzing, which each example leaves as it found it."""
    return shutil.copytree(release, tmp_path_factory.mktemp("scratch") / "copy")


def in_streams(monkeypatch, streams=4, chunk_slots=1000, planned=64):
    """Gives small sets the order of large ones."""
    monkeypatch.setattr("shardmill.reader.pools.SMALL", 0)
    monkeypatch.setattr("shardmill.reader.batches.PLANNED", planned)
    monkeypatch.setattr("shardmill.reader.pools.CHUNK_SLOTS", chunk_slots)
    monkeypatch.setattr("shardmill.reader.pools.Pool.streams", (streams, streams))


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def list_hashes(folder):
    hashes = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in files_in(folder)}
    (folder / MANIFEST_FILE).write_bytes(manifest_bytes(hashes))


def text_tokens(text):
    return [*text.encode(), EOS]


def chat_tokens(record):
    """The ids and mask that the template must give, worked out without the engine."""
    ids, mask = [], []
    for message in record["messages"]:
        header, body = [IM_START, *f"{message['role']}\n".encode()], [*message["content"].encode(), IM_END]
        ids += [*header, *body, ord("\n")]
        mask += [0] * len(header) + [int(message["role"] == "assistant")] * len(body) + [0]
    return ids, mask


def stored_rows(folder, pattern):
    """The rows of the shards that match, read with plain numpy, and their mask."""
    shards = [np.load(path) for path in sorted(folder.glob(pattern))]
    if pattern.endswith(".npz"):
        return tuple(np.concatenate([shard[name] for shard in shards]) for name in ("ids", "mask"))
    return np.concatenate(shards), np.concatenate(shards) != PAD


JSON_VALUES = st.sampled_from(
    [
        *(
            None,
            True,
            -1,
            0,
            1,
            3,
            2**31,
            2**40,
            2**63 - 1,
            2**64 - 1,
            0.5,
            1e308,
            "",
            "x",
            "..",
            "/",
            "flat",
            "talk",
        ),
        *(
            "validation",
            "flat/talk.u32",
            "packed/shard-00000.npz",
            "tokenizer",
            "a" * 300,
            "\x1b[2J",
            [],
            {},
            [0],
        ),
    ]
).map(lambda value: json.loads(json.dumps(value)))


def damage_json(data, path):
    """Draws one value of a JSON file, and replaces, drops, doubles or renames it."""

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value) if isinstance(value, list) else 0):
            yield value, key
            yield from places(value[key])

    def change(root):
        # By name first, or the many shards and pieces would get nearly all of the damage.
        named = {}
        for parent, key in places(root):
            named.setdefault(key if isinstance(key, str) else "", []).append((parent, key))
        parent, key = data.draw(st.sampled_from(named[data.draw(st.sampled_from(sorted(named)))]))
        action = data.draw(st.sampled_from(["replace", "replace", "replace", "drop", "move"]))
        if action == "replace":
            parent[key] = data.draw(JSON_VALUES)
        elif action == "drop":
            del parent[key]
        elif isinstance(parent, list):
            parent.append(parent[key])
        else:
            parent[str(data.draw(JSON_VALUES))] = parent.pop(key)

    edit_json(path, change)


def damage_bytes(data, path):
    """Headers and zip directories are at the ends, so half of the damage goes there."""
    content = path.read_bytes()
    at = data.draw(st.integers(-160, 160) | st.integers(0, len(content))) % len(content)
    patch = data.draw(st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, b"9" * 4]))
    path.write_bytes(content[:at] + data.draw(st.sampled_from([patch + content[at + len(patch) :], b""])))


@contextlib.contextmanager
def restored(*paths):
    contents = [path.read_bytes() for path in paths]
    try:
        yield
    finally:
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)

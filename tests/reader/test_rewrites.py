"""Runs through appends and removals, on any ranks and workers. No token occurs twice in the sources, so a count of
the tokens that were trained shows any repeat or gap."""

import functools
import itertools
import json
import operator
import pickle
import random
import shutil
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shardmill.base.errors import ShardmillError
from shardmill.base.progress import Progress
from shardmill.reader import open_set
from shardmill.recipe.load import load_recipe
from shardmill.tools.why.removing import remove_records
from tests.reader.releases import edit_json, in_streams
from tests.support import Project

FIRST_ID, CHARACTERS = 1000, 9000
ALL = {"lanes": ["prose", "talk", "twice"]}
SETS = {
    "flat": ALL | {"layout": "flat", "seq_len": 96, "shard_tokens": 700, "dtype": "uint16"},
    "packed": {
        "layout": "packed",
        "lanes": ["prose", "talk"],
        "seq_len": 97,
        "rows_per_shard": 9,
        "dtype": "uint16",
    },
    "one_shard": {"layout": "packed", "lanes": ["talk", "twice"], "seq_len": 97},
    "rows": {"layout": "rows", "lanes": ["prose"], "seq_len": 24, "rows_per_shard": 9},
    "weighted": {"layout": "flat", "mix": {"prose": 1}, "seq_len": 24, "shard_tokens": 700},
    "chats": {"layout": "flat", "mix": {"talk": 1}, "seq_len": 96},
}


def give_each_character_a_token(tokenizer):
    """The nth CJK character gets the id `FIRST_ID` + n."""
    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    symbols = {byte: symbol for symbol, byte in vocab.items()}
    vocab |= {each["content"]: each["id"] for each in tokenizer["added_tokens"]}
    spelled = [[symbols[byte] for byte in chr(0x4E00 + n).encode()] for n in range(CHARACTERS)]
    for a, b in dict.fromkeys((a, b) for a, b, _ in spelled):
        vocab[a + b] = len(vocab)
        merges.append([a, b])
    vocab |= {f"<unused {n}>": n for n in range(len(vocab), FIRST_ID)}
    for a, b, c in spelled:
        vocab[a + b + c] = len(vocab)
        merges.append([a + b, c])


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """A release; after an append; after removals; and after both at once. Each with the ids of removed records."""
    project, rng, unused = (
        Project(tmp_path_factory.mktemp("rewrites")),
        random.Random(0),
        itertools.count(0x4E00),
    )
    edit_json(project.folder / "tokenizer/tokenizer.json", give_each_character_a_token)
    sources = {name: f"{name}.jsonl" for name in ALL["lanes"]}
    sets = {name: spec | {"folder": name} for name, spec in SETS.items()}
    project.recipe(sources, lanes={"twice": {"repeat": 2}}, sets=sets)
    lines, gone, found = {name: [] for name in sources}, set(), []

    def text(most):
        return "".join(chr(next(unused)) for _ in range(rng.randint(2, most)))

    for count, places in [
        (40, []),
        (12, []),
        (0, [("prose", 3), ("talk", 30)]),
        (7, [("prose", 44), ("twice", 2)]),
    ]:
        for name, line in places:
            gone |= {FIRST_ID + ord(each) - 0x4E00 for each in lines[name][line - 1]}
        if places:
            where = [f"{name}.jsonl:{line}" for name, line in places]
            remove_records(load_recipe(project.path), where, project.settings(), Progress())
        new = {
            "prose": [text(220 if n % 9 == 2 else 30) for n in range(count)],
            "talk": [text(30) for _ in range(count)],
            "twice": [text(20) for _ in range(count // 3)],
        }
        for name, texts in new.items():
            lines[name] += texts
            chats = [{"prompt": "?", "response": each} for each in texts]
            project.jsonl(sources[name], chats if name == "talk" else texts, "a")
        project.build()
        folder = shutil.copytree(project.out, project.folder / f"version-{len(found)}")
        found.append(SimpleNamespace(folder=folder, gone=set(gone)))
    return found


def stored(folder, name):
    """How often an epoch should train each id, by the files alone."""
    found, layout = Counter(), SETS[name]["layout"]
    for path in (folder / name).glob({"flat": "*.u[13][62]", "packed": "*.npz", "rows": "*.npy"}[layout]):
        if layout == "flat":
            ids = np.fromfile(path, "<u2" if path.suffix == ".u16" else "<u4")
            ids = np.tile(ids, 2 if path.stem == "twice" else 1)
        else:
            ids = np.load(path)
            ids = ids if layout == "rows" else ids["ids"][ids["mask"] == 1]
        found.update(ids[ids >= FIRST_ID].tolist())
    return found


def trained(batch):
    ids = batch["target_ids"][batch["loss_mask"]]
    return ids[ids >= FIRST_ID].tolist()


def through_workers(batches, workers):
    """Plays a DataLoader's part."""
    if not workers:
        yield from batches
    copies = [pickle.loads(pickle.dumps(batches)) for _ in range(workers)]
    for worker in itertools.cycle(range(workers)):
        told = SimpleNamespace(id=worker, num_workers=workers)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "torch.utils.data", SimpleNamespace(get_worker_info=lambda: told))  # noqa: B023
            batch = next(copies[worker], None)
        if batch is None:
            return
        yield batch


def one_epoch(versions, name, phases, seed=0):
    """The ids that were trained in each version that the run reached. The last phase goes on to the epoch's end."""
    state, version, counts = None, 0, {}
    for number, (batch_size, world_size, workers, steps, later) in enumerate(phases, 1):
        version = min(version + later, len(versions) - 1)
        data, own = open_set(versions[version].folder, name), counts.setdefault(version, Counter())
        for rank in range(world_size):
            batches = data.batches(batch_size, seed, rank, world_size, epochs=1, shift=False)
            if state:
                batches.load_state_dict(state)
            left = len(batches)
            taken = list(
                itertools.islice(through_workers(batches, workers), steps if number < len(phases) else None)
            )
            assert len(taken) == (min(left, steps) if number < len(phases) else left)
            own.update(token for batch in taken for token in trained(batch))
        if len(taken) == left:
            break
        state = json.loads(json.dumps(batches.state_dict(len(taken))))
    return counts


PHASES = st.lists(
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(0, 2), st.integers(0, 4), st.integers(0, 2)),
    min_size=2,
    max_size=5,
)


@pytest.mark.parametrize("name", SETS)
def test_fuzz_no_token_is_trained_twice_or_skipped(versions, name, monkeypatch):
    monkeypatch.setattr("shardmill.reader.batches.PLANNED", 32)
    files = [stored(version.folder, name) for version in versions]

    @settings(max_examples=settings.default.max_examples // 4)
    @given(PHASES, st.integers(0, 99), st.booleans())
    @example([(2, 2, 0, 2, 0), (1, 1, 0, 3, 1), (1, 2, 0, 2, 1), (3, 1, 2, 0, 1)], 0, True)
    def check(phases, seed, streams):
        with pytest.MonkeyPatch.context() as patch:
            if streams:
                in_streams(patch, chunk_slots=200)
            counts = one_epoch(versions, name, phases, seed)
        total, last = sum(counts.values(), Counter()), max(counts)
        for version, own in counts.items():
            assert not own.keys() & versions[version].gone
        most, least = functools.reduce(operator.or_, (files[n] for n in counts)), files[last]
        if name == "packed":  # where a long text goes on in another row, that token is no target
            cuts = {
                k
                for n in counts
                for k in least
                if k not in files[n] and k - 1 in files[n] and k + 1 in files[n]
            }
            least = Counter(least.keys() - cuts)
        if name == "chats":  # a window ends with the beginning of the next, and the lane's end is left out
            most, least = most + most, Counter({k: 1 for k in least if k < max(least) - 60})
        if name == "weighted":  # the grid leaves out less than a window at each end
            least = Counter(sorted(least)[24:-24])
        assert not total - most, "a repeat"
        assert not least - total, "a gap"

    check()


@pytest.mark.parametrize("name", ["flat", "one_shard"])
def test_an_epoch_with_no_mix_has_every_token_as_often_as_its_lane_repeats(versions, name):
    wanted, data = stored(versions[3].folder, name), open_set(versions[3].folder, name)
    assert set(wanted.values()) == {1, 2}
    for epochs in (1, 3):
        found = Counter(
            token for batch in data.batches(7, epochs=epochs, shift=False) for token in trained(batch)
        )
        assert found == Counter({token: epochs * count for token, count in wanted.items()})


def test_a_packed_row_is_given_without_the_documents_that_the_epoch_has_had(versions):
    first, later = (open_set(versions[n].folder, "one_shard").batches(4, epochs=1) for n in (0, 1))
    early = [each["where"] for step in range(3) for each in first.trace(step) if each["lane"] == "talk"]
    seen = {token for batch in itertools.islice(first, 3) for token in trained(batch)}
    later.load_state_dict(first.state_dict())
    late, talk = [], stored(versions[1].folder, "chats").keys()
    for step, batch in enumerate(later, 3):
        assert not seen & talk & set(batch["input_ids"].ravel().tolist())
        documents = later.trace(step)
        assert sum(each["trained_tokens"] for each in documents) == batch["loss_mask"].sum()
        assert all(batch["position_ids"][each["row"], each["column"]] == 0 for each in documents)
        late += [each["where"] for each in documents if each["lane"] == "talk"]
    assert sorted(early + late) == sorted(f"talk.jsonl, line {n + 1}" for n in range(52))
    with pytest.raises(ShardmillError, match="release of its time"):
        later.trace(0)


@pytest.mark.parametrize("name", ["packed", "rows", "weighted", "chats"])
def test_a_set_too_large_to_outline(versions, name, monkeypatch):
    """An append stays exact. After a removal the epoch keeps its slots, which a chat lane's windows do not."""
    monkeypatch.setattr("shardmill.reader.rewrites.OUTLINED", 0)
    counts = one_epoch(versions, name, [(3, 1, 0, 4, 0), (2, 1, 0, 0, 1)])
    assert name == "chats" or max(sum(counts.values(), Counter()).values()) == 1
    before, after = (open_set(versions[n].folder, name).batches(1, epochs=1) for n in (1, 2))
    if name == "chats":
        with pytest.raises(ShardmillError, match="another release"):
            after.load_state_dict(before.state_dict(9))
        return
    whole = len(after)
    after.load_state_dict(before.state_dict(9))
    assert whole - 9 <= len(after) <= len(before) - 9
    assert not versions[2].gone & {token for batch in after for token in trained(batch)}


def test_an_edit_that_moves_lines_is_refused(project):
    lines = [f"line {'x' * n}" for n in range(40)]
    project.recipe({"a": project.jsonl("a.jsonl", lines)})
    project.build()
    state = open_set(project.out).batches(1, seq_len=50).state_dict(3)
    project.jsonl("a.jsonl", lines[1:])
    project.build()
    with pytest.raises(ShardmillError, match="does not hold the documents"):
        open_set(project.out).batches(1, seq_len=50).load_state_dict(state)

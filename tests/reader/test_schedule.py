"""Runs that change their sizes, stage and data, against an oracle that knows only the files."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.base.errors import ShardmillError
from shardmill.reader import open_set
from tests.reader.releases import in_streams
from tests.reader.test_resuming import take
from tests.support import Project, chats, texts

SEQ_LEN = 250
FLAT = {"layout": "flat", "seq_len": SEQ_LEN, "val_tokens": 300}
SETS = {
    "flat": FLAT | {"shard_tokens": 3000, "mix": {"prose": 0.6, "talk": 0.4}},
    "apart": FLAT | {"shard_tokens": 3000, "mix": {"prose": 0.6, "talk": 0.4}, "files": "per_shard"},
    "anneal": FLAT | {"shard_tokens": 5000, "mix": {"talk": 0.7, "again": 0.3}},
    "packed": {
        "layout": "packed",
        "seq_len": 300,
        "rows_per_shard": 8,
        "val_documents": 5,
        "mix": {"talk": 1},
    },
    "rows": {"layout": "rows", "seq_len": 200, "rows_per_shard": 9, "val_documents": 20, "lanes": ["prose"]},
}


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """A release, and the same after each of two refreshes."""
    project, found = Project(tmp_path_factory.mktemp("versions")), []
    project.recipe(
        {"prose": {"path": "prose.jsonl"}, "talk": {"path": "talk.jsonl"}},
        lanes={"again": {"link": "prose"}},
        sets={name: spec | {"folder": name} for name, spec in SETS.items()},
    )
    for number, count in enumerate([150, 40, 25]):
        project.jsonl("prose.jsonl", texts(count, f"prose{number}"), "a")
        project.jsonl("talk.jsonl", chats(count // 2, f"talk{number}"), "a")
        project.build()
        found.append(shutil.copytree(project.out, project.folder / f"version-{number}"))
    return found


def saved(batches, consumed=None):
    return json.loads(json.dumps(batches.state_dict(consumed), sort_keys=True))


def windows_of(batch):
    return [
        row.astype("<u4").tobytes()
        for row in np.column_stack([batch["input_ids"], batch["target_ids"][:, -1]])
    ]


class Epochs:
    """Is shown what each step reads of a pool, and fails on a repeat or a gap. `whole(one)` is an epoch with `one`."""

    def __init__(self):
        self.due, self.first, self.all = Counter(), None, Counter()

    def read(self, windows, whole):
        if self.due:  # a refresh adds to the epoch, and may take a rewritten shard from it
            now = self.grown(whole(self.first))
            self.due, self.all = (self.due & now) + (now - self.all), now
        windows = Counter(windows)
        if windows.total() > self.due.total():
            assert self.due <= windows, "a gap"
            windows -= self.due
            self.first = next(iter(windows))
            self.due = self.all = whole(self.first)
        assert windows <= self.due, "a repeat"
        self.due = self.due - windows

    def grown(self, now):
        return now


class ChatEpochs(Epochs):
    def grown(self, now):
        """A lane's last window is pulled back to be full. It stays, and the new ones come after it."""
        return self.all + Counter(start for start in now if start > max(self.all))


def stored_shards(folder, name):
    """Each training row, with its shard's fingerprint."""
    rows = {}
    for shard in json.loads((folder / "shardmill.json").read_text())["sets"][name]["shards"]:
        ids = np.load(folder / shard["files"]["ids"])
        if shard["split"] == "train":
            rows |= {
                row.astype("<u4").tobytes(): shard["fingerprint"]
                for row in (ids["ids"] if name == "packed" else ids)
            }
    return rows


def train_stop(folder, lane):
    shards = json.loads((folder / "shardmill.json").read_text())["sets"]["flat"]["shards"]
    return sum(shard["slots"] for shard in shards if (shard["lanes"], shard["split"]) == ([lane], "train"))


def openings(folder):
    """Each window opens with the first conversation that did not fit the one before."""
    starts, stop = np.fromfile(folder / "flat/talk.starts.u64", "<u8").tolist(), train_stop(folder, "talk")
    last, found = max(start for start in starts if start + SEQ_LEN + 1 <= stop), [0]
    while found[-1] < last:
        fits = max(start for start in starts if start <= found[-1] + SEQ_LEN + 1)
        found.append(min(last, max(fits, starts[starts.index(found[-1]) + 1])))
    return Counter(found)


class Oracle:
    def __init__(self):
        self.pools = {"prose": Epochs(), "talk": ChatEpochs(), "rows": Epochs()}

    def open(self, folder, name):
        if SETS[name]["layout"] == "flat":
            self.lanes = {lane: (folder / f"flat/{lane}.u32").read_bytes() for lane in ("prose", "talk")}
            stop, talk = train_stop(folder, "prose"), openings(folder)
            self.whole = {
                "prose": lambda one: Counter(range(one % SEQ_LEN, stop - SEQ_LEN, SEQ_LEN)),
                "talk": lambda one: talk,
            }
        else:
            self.lanes, self.rows = None, stored_shards(folder, name)
            self.whole = {"rows": lambda one: Counter(self.rows.items())}

    def read(self, windows):
        """Returns how many came from each pool."""
        found = {pool: [] for pool in self.whole}
        for window in windows:
            if self.lanes:
                ((lane, at),) = [
                    (lane, data.find(window) // 4) for lane, data in self.lanes.items() if window in data
                ]
                found[lane].append(at)
            else:
                found["rows"].append((window, self.rows[window]))
        for pool, own in found.items():
            self.pools[pool].read(own, self.whole[pool])
        return Counter({pool: len(own) for pool, own in found.items()})


PHASES = st.lists(
    st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 4),
            "world_size": st.integers(1, 5),
            "steps": st.integers(0, 7),
            "refresh": st.booleans(),
            "stage": st.none()
            | st.tuples(
                st.integers(0, 3),
                st.sampled_from(["flat", "apart", "anneal"]),
                st.sampled_from([None, 0, 0.1, 5]),
            ),
        }
    ),
    min_size=2,
    max_size=7,
)


def run(versions, layout, phases):
    """Yields each phase's folder, set, readers, and its steps with each rank's batch."""
    version, name, state, keys = 0, layout, None, {}
    for phase in phases:
        version, stage = min(version + phase["refresh"], len(versions) - 1), phase["stage"]
        if stage:
            keys = {"seed": stage[0]}
        if stage and layout == "flat":
            name = stage[1]
            keys["weights"] = (
                None if stage[2] is None else {"talk": 1, "again" if name == "anneal" else "prose": stage[2]}
            )
        data, ranks = open_set(versions[version], name), []
        for rank in range(phase["world_size"]):
            sizes = {"rank": rank, "world_size": phase["world_size"], "after": state if stage else None}
            ranks.append(data.batches(phase["batch_size"], **sizes, **keys))
            if state and not stage:
                ranks[-1].load_state_dict(state)
        first = saved(ranks[0])["step"]
        assert first == (state["step"] if state and not stage else 0)
        steps = {first + step: [next(each) for each in ranks] for step in range(phase["steps"])}
        yield versions[version], name, ranks, steps
        state = saved(ranks[0])
        assert all(saved(each) == state for each in ranks)


@pytest.fixture
def short_plans(monkeypatch):
    monkeypatch.setattr("shardmill.reader.batches.PLANNED", 16)


every_layout = pytest.mark.parametrize("layout", ["flat", "packed", "rows"])


@every_layout
def test_fuzz_no_change_repeats_or_skips_a_window(versions, layout, short_plans):
    @given(PHASES)
    def check(phases):
        oracle = Oracle()
        if layout == "packed":  # a refresh makes other rows, so `test_rewrites` follows the tokens instead
            phases = [phase | {"refresh": False} for phase in phases]
        for folder, name, _, steps in run(versions, layout, phases):
            oracle.open(folder, name)
            oracle.read([])
            for batches in steps.values():
                oracle.read([window for batch in batches for window in windows_of(batch)])

    check()


@every_layout
def test_fuzz_a_trace_agrees_with_the_batches_in_both_directions(versions, layout, monkeypatch):
    in_streams(monkeypatch, planned=16)

    @settings(max_examples=settings.default.max_examples // 4)
    @given(PHASES, st.data())
    def check(phases, data):
        read = {}
        for folder, _, ranks, steps in run(versions, layout, phases):  # noqa: B007
            read = {
                step: each for step, each in read.items() if step < saved(ranks[0])["step"] - len(steps)
            } | steps
        documents, reader = [], ranks[-1]
        for step, batches in read.items():
            try:
                traced = reader.trace(step)
            except ShardmillError as error:
                assert layout == "packed" and "a later build has rewritten" in str(error)
                continue
            documents += traced
            for rank, batch in enumerate(batches):
                for row, window in enumerate(windows_of(batch)):
                    own = [each for each in traced if (each["rank"], each["row"]) == (rank, row)]
                    text = "".join(
                        chr(token) if token < 256 else CONTROLS[token - 256]
                        for token in np.frombuffer(window, "<u4")
                    )
                    assert text.startswith("".join(each["text"] for each in own)) and own
                    assert sum(each["trained_tokens"] for each in own) == batch["loss_mask"][row].sum()
        if documents:
            one, traceable = data.draw(st.sampled_from(documents)), {each["step"] for each in documents}
            found = reader.steps_of(one["file"], one["line"], until=max(read) + 1)
            assert [each for each in found if each["step"] in traceable] == [
                each for each in documents if each["where"] == one["where"]
            ]

    check()


CONTROLS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")


@pytest.mark.parametrize("name", ["flat", "packed", "rows"])
def test_other_sizes_keep_the_order_of_an_unbroken_run(versions, name):
    data = open_set(versions[0], name)
    whole, state = windows_of(next(data.batches(300, 5))), data.batches(3, 5, 1, 2).state_dict(7)
    resumed = data.batches(258, 5)
    resumed.load_state_dict(state)
    assert windows_of(next(resumed)) == whole[42:]


def test_a_stage_has_its_own_weights_and_resumes_like_any_run(versions):
    data, oracle = open_set(versions[0], "flat"), Oracle()
    first = data.batches(10)
    oracle.open(versions[0], "flat")
    assert oracle.read(windows_of(next(first))) == pytest.approx({"prose": 6, "talk": 4}, abs=1)
    second = data.batches(20, weights={"prose": 1, "talk": 9}, after=saved(first))
    assert oracle.read(windows_of(next(second))) == pytest.approx({"prose": 2, "talk": 18}, abs=1)
    resumed = data.batches(20, weights={"prose": 1, "talk": 9})
    resumed.load_state_dict(saved(second))
    late = data.batches(20, start_step=1, weights={"prose": 1, "talk": 9}, after=saved(first))
    assert take(resumed, 3) == take(second, 3) == take(late, 3)
    with pytest.raises(ShardmillError, match="pass it to `batches` as `after`"):
        data.batches(20).load_state_dict(saved(second))


def test_validation_resumes_on_other_sizes_and_after_a_refresh(versions):
    for name, keys in [("flat", {"seq_len": 40}), ("packed", {}), ("rows", {})]:
        whole, first = (open_set(versions[0], name).validation(size, **keys) for size in (99, 1))
        found = windows_of(next(first))
        for rank in range(3):
            resumed = open_set(versions[1], name).validation(2, rank, 3, **keys)
            resumed.load_state_dict(saved(first))
            found += [window for batch in resumed for window in windows_of(batch)]
        assert len(found) > 1 and sorted(found) == sorted(windows_of(next(whole)))


def test_a_file_for_each_shard_gives_the_same_batches(versions):
    one, apart = (open_set(versions[2], name) for name in ("flat", "apart"))
    assert len(list((versions[2] / "apart").glob("prose-*.u32"))) > 4
    for keys in [{}, {"seq_len": 61, "shift": False}, {"seq_len": 7000}]:
        assert take(one.batches(9, 3, 1, 2, **keys), 30) == take(apart.batches(9, 3, 1, 2, **keys), 30)
        assert take(one.validation(2, **keys), 99) == take(apart.validation(2, **keys), 99)
    assert one.batches(9).state_dict() == apart.batches(9).state_dict()


def test_what_cannot_go_on_is_refused(versions, release):
    state, data = open_set(versions[1], "flat").batches(2).state_dict(4), open_set(versions[1], "flat")
    for attempt, message in [
        (
            lambda: open_set(versions[0], "flat").batches(2, 1).load_state_dict(state),
            "seed=0, not 1",
        ),
        (lambda: open_set(release, "flat").batches(2, seq_len=SEQ_LEN, after=state), "same `val_tokens`"),
        (lambda: open_set(versions[1], "anneal").batches(2).load_state_dict(state), "as `after`"),
        (lambda: data.batches(2, seq_len=500, after=state), "seq_len=250, not 500"),
        (lambda: data.batches(2, after=data.validation(2).state_dict()), "split='validation'"),
        (lambda: data.batches(2, after=data.batches(2)), "not a state"),
        (lambda: data.batches(2, after=state | {"history": "[[], {}]"}), "not a state"),
        (lambda: data.batches(2, weights={"tlak": 1}), "no `flat` lane 'tlak'"),
        (lambda: data.batches(2, weights={"talk": -1}), "numbers from 0 up"),
        (lambda: data.batches(2, weights={"talk": 0}), "none has a weight"),
        (lambda: open_set(versions[1], "rows").batches(2, weights={"prose": 1}), "Only a `flat` set"),
    ]:
        with pytest.raises(ShardmillError, match=message):
            attempt()

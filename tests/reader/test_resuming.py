"""The sequence of batches: across ranks, restarts, processes and rebuilds."""

import itertools
import json
import pickle
import queue
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.base.errors import ShardmillError
from shardmill.reader import files, open_set
from shardmill.reader.sampling import Ranges, interleave, keys_of, permuted, spread, spread_by_lane
from tests.reader.releases import LAYOUTS, PAD, stored_rows, three_sets
from tests.support import ROOT, texts

every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def batches(data, *arguments, **keys):
    return data.batches(*arguments, **keys, seq_len=200 if data.layout == "flat" else None)


def take(iterator, steps):
    return [
        b"".join(array.tobytes() for array in batch.values()) for batch in itertools.islice(iterator, steps)
    ]


@every_layout
def test_resuming_in_the_second_epoch_on_two_ranks_is_exact(release, layout):
    stop = {"flat": 25, "packed": 9, "rows": 32}[layout]
    for rank in range(2):
        whole = take(batches(open_set(release / layout), 3, 7, rank, 2), stop + 20)
        first = batches(open_set(release / layout), 3, 7, 0, 2)
        take(first, stop)
        resumed = batches(open_set(release / layout), 3, 7, rank, 2)
        resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert take(resumed, 20) == whole[stop:]
        assert take(batches(open_set(release / layout), 3, 7, rank, 2, stop), 20) == whole[stop:]


def test_state_from_another_release_is_refused(project, release):
    three_sets(project)
    project.jsonl("prose.jsonl", texts(150, "other"))
    project.build()
    for layout in LAYOUTS:
        state = batches(open_set(release / layout), 2).state_dict()
        with pytest.raises(ShardmillError, match="another release"):
            batches(open_set(project.out / layout), 2).load_state_dict(state)


def test_state_fits_a_moved_copy_but_no_other_arguments(release, copy):
    state = open_set(release / "rows").batches(2).state_dict(consumed=5)
    resumed = open_set(copy / "rows").batches(2)
    resumed.load_state_dict(state)
    assert take(resumed, 1) == take(open_set(release / "rows").batches(2, start_step=5), 1)
    for change in [{"seed": 1}, {"shift": False}]:
        with pytest.raises(ShardmillError, match=f"saved with ({next(iter(change))}|seq_len)"):
            open_set(copy / "rows").batches(**{"batch_size": 2, **change}).load_state_dict(state)
    with pytest.raises(ShardmillError, match="not a state"):
        resumed.load_state_dict({"step": 3})


@every_layout
def test_a_far_step_is_reached_without_replay(release, layout):
    far = 2**50 - 2  # the windows are chosen anew at a power of two
    data = open_set(release / layout)
    assert take(batches(data, 4, start_step=far), 4)[3] == take(batches(data, 4, start_step=far + 3), 1)[0]
    assert take(batches(data, 4, seed=1), 1) != take(batches(data, 4, seed=2), 1)


@pytest.mark.parametrize(("layout", "pattern"), [("packed", "shard-*.npz"), ("rows", "train_*.npy")])
@given(world_size=st.integers(1, 7), seed=st.integers(-(2**63), 2**64 - 1))
def test_ranks_divide_every_epoch(release, layout, pattern, world_size, seed):
    ids, data = stored_rows(release / layout, pattern)[0].astype(np.int64), open_set(release / layout)
    ranks = [data.batches(3, seed, rank, world_size, shift=False, epochs=2) for rank in range(world_size)]
    rows = [row for batches in ranks for batch in batches for row in batch["input_ids"] if (row != PAD).any()]
    assert Counter(map(bytes, rows)) == Counter(map(bytes, [*ids, *ids]))


@every_layout
def test_loader_workers_take_turns(release, layout, monkeypatch):
    """Plays a DataLoader's part. `test_torch` runs the real one."""
    source = batches(open_set(release / layout), 2, 0, 1, 2, 5)
    copies, whole = [pickle.loads(pickle.dumps(source)) for _ in range(3)], take(source, 9)
    assert take((copies[step % 3][step] for step in range(9)), 9) == whole
    worker = SimpleNamespace(id=0, num_workers=3)
    monkeypatch.setitem(sys.modules, "torch.utils.data", SimpleNamespace(get_worker_info=lambda: worker))
    for worker.id, own in enumerate(copies):
        assert take(own, 3) == whole[worker.id :: 3]


def test_a_count_is_from_where_the_batches_began_however_far_they_were_read(release):
    source, ahead = open_set(release / "rows").batches(2, start_step=5), queue.Queue()
    thread = threading.Thread(target=lambda: [ahead.put(batch) for batch in itertools.islice(source, 102)])
    thread.start()
    thread.join()
    assert [source.state_dict(*count)["step"] for count in [(), (100,), (102,)]] == [107, 105, 107]
    source.load_state_dict(source.state_dict(100))
    assert take(source, 2) == take(list(ahead.queue)[100:], 2) and source.state_dict(1)["step"] == 106


def test_an_open_set_outlives_its_release_or_fails_clearly(project, monkeypatch):
    three_sets(project)
    wanted = {layout: take(batches(open_set(project.out / layout), 8), 30) for layout in LAYOUTS}
    mapped = {layout: open_set(project.out / layout) for layout in LAYOUTS}
    pickled = {layout: pickle.dumps(data) for layout, data in mapped.items()}
    monkeypatch.setattr(files, "KEPT", 1)
    monkeypatch.setattr(files, "RECENT", 1)
    assert {layout: take(batches(open_set(project.out / layout), 8), 30) for layout in LAYOUTS} == wanted
    unmapped = {layout: open_set(project.out / layout) for layout in LAYOUTS}
    project.jsonl("prose.jsonl", texts(150, "other"))
    project.build()
    for layout in LAYOUTS:
        assert take(batches(mapped[layout], 8), 30) == wanted[layout]
        for data in (unmapped[layout], pickle.loads(pickled[layout])):
            with pytest.raises(ShardmillError, match="was replaced"):
                take(batches(data, 8), 30)


def test_it_works_where_only_numpy_is_installed(release, tmp_path):
    """As after `pip install --no-deps`: `-S` hides every package but those linked here."""
    for folder in (*Path(np.__file__).parents[1].glob("numpy*"), ROOT / "shared/shardmill"):
        (tmp_path / folder.name).symlink_to(folder)
    script = f"""
import importlib.util, sys, shardmill
assert not importlib.util.find_spec("pydantic")
for layout in {LAYOUTS}:
    data, keys = shardmill.open_set(sys.argv[1], layout), dict(seq_len=200 if layout == "flat" else None)
    first, later = data.batches(2, **keys), data.batches(3, cu_seqlens=True, **keys)
    later.load_state_dict(first.state_dict(4))
    next(later), next(data.validation(2, **keys))
    document = later.trace(4)[0]
    print(document["line"] > 0, document["text"])
"""
    found = subprocess.check_output(
        [sys.executable, "-S", "-E", "-c", script, release], cwd=tmp_path, text=True
    )
    assert found == "True None\n" * 3


@given(st.integers(0, 2**64 - 1), st.integers(1, 3000))
def test_a_permutation_has_every_index_once(seed, count):
    order = permuted(keys_of(seed, np.zeros(count, int)), np.arange(count), count)
    assert sorted(order) == list(range(count))
    assert count < 500 or abs(np.corrcoef(order, np.arange(count))[0, 1]) < 0.2


@given(st.lists(st.floats(1e-4, 1), min_size=1, max_size=9), st.sampled_from([0, 2**32 - 500, 2**61]))
def test_lanes_get_their_share_and_count_their_own_draws(weights, first):
    lanes, earlier = interleave(0, first + np.arange(2000), weights)
    for lane, weight in enumerate(weights):
        own = earlier[lanes == lane]
        assert abs(len(own) - 2000 * weight / sum(weights)) <= len(weights)
        assert (np.diff(own) == 1).all() and (first or not own[:1].any())


@given(st.lists(st.integers(0, 40), min_size=1, max_size=9).filter(sum), st.sampled_from([1, 2**33]))
def test_lanes_that_are_counted_get_exactly_their_counts(counts, scale):
    counts = [count * scale for count in counts]
    draws = np.arange(max(0, sum(counts) - 400), sum(counts))
    lanes, earlier = spread(counts, draws)
    for lane, before in enumerate(spread_by_lane(counts, int(draws[0]))):
        assert earlier[lanes == lane].tolist() == list(range(before, counts[lane]))


@given(*[st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)] * 2)
def test_ranges_agree_with_sets(first, second):
    (a, b), numbers = (
        (Ranges(*np.array(each, int).reshape(-1, 2).T) for each in (first, second)),
        np.arange(32),
    )
    x, y = ({n for start, stop in each for n in range(start, stop)} for each in (first, second))
    for ranges, wanted in [(a - b, x - y), (a | b, x | y), (Ranges.parse(a.text()), x)]:
        assert ranges.at(np.arange(ranges.size)).tolist() == sorted(wanted)
        assert ranges.below(numbers).tolist() == [sum(n < limit for n in wanted) for limit in numbers]

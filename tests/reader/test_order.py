"""One order: on any ranks, to the end of so many epochs, and from files that are checked."""

import itertools
import shutil
import threading
from collections import Counter

import numpy as np
import pytest

from shardmill.base.disk import replace_folder
from shardmill.base.errors import ShardmillError
from shardmill.reader import open_set
from tests.reader.releases import PAD, in_streams, stored_rows
from tests.reader.test_resuming import batches, every_layout, take
from tests.support import chats, poke, texts


def steps_of(data, global_size, world_size, count=None, state=None, **keys):
    """The rows of all ranks at each step."""
    ranks = [
        batches(data, global_size // world_size, 5, rank, world_size, **keys) for rank in range(world_size)
    ]
    for each in ranks if state else ():
        each.load_state_dict(state)
    assert len({len(each) for each in ranks}) == 1
    steps = itertools.islice(zip(*ranks, strict=True), count)
    return [
        Counter(row.tobytes() for batch in step for row in batch["input_ids"] if (row != PAD).any())
        for step in steps
    ]


@every_layout
@pytest.mark.parametrize("streams", [False, True])
def test_each_step_has_the_same_rows_on_any_number_of_ranks(release, layout, streams, monkeypatch):
    if streams:
        in_streams(monkeypatch)
    data = open_set(release / layout)
    whole = steps_of(data, 12, 1, 20)
    assert all(steps_of(data, 12, world_size, 20) == whole for world_size in (2, 3, 4, 12))
    assert steps_of(data, 12, 4, 13, batches(data, 6, 5, 1, 2).state_dict(7)) == whole[7:]


def test_so_it_has_in_a_set_with_no_mix_that_resumes(project):
    sources = {"a": project.jsonl("a.jsonl", texts(90)), "b": project.jsonl("b.jsonl", chats(30))}
    project.recipe(sources, lanes={"b": {"repeat": 3}}, sets={"main": {"layout": "flat"}})
    project.build()
    data = open_set(project.out)
    assert steps_of(data, 4, 1, 40, batches(data, 2, 5, 1, 2).state_dict(7)) == steps_of(data, 4, 4, 47)[7:]


@pytest.mark.parametrize(("layout", "pattern"), [("packed", "shard-*.npz"), ("rows", "train_*.npy")])
def test_epochs_end_on_all_ranks_together_and_a_longer_run_goes_on_from_there(release, layout, pattern):
    data, ids = open_set(release / layout), stored_rows(release / layout, pattern)[0].astype(np.int64)
    epoch, size = Counter(map(bytes, ids)), len(ids) - 1  # so the second step has one row, for one rank
    steps = steps_of(data, size, size, epochs=1, shift=False)
    assert [step.total() for step in steps] == [size, 1] and sum(steps, Counter()) == epoch
    ranks = [data.batches(1, 5, rank, size, epochs=1, shift=False) for rank in range(2)]
    assert [list(each)[-1]["loss_mask"].any() for each in ranks] == [True, False] and len(ranks[0]) == 0
    state = ranks[0].state_dict()
    assert steps_of(data, 7, 1, None, state, epochs=1, shift=False) == []
    assert sum(steps_of(data, size, size, None, state, epochs=3, shift=False), Counter()) == epoch + epoch
    assert sum(steps_of(data, 7, 1, epochs=1, shift=False, after=state), Counter()) == epoch
    assert (
        len(data.batches(1, epochs=1, shift=False, after=data.batches(1, shift=False).state_dict(3)))
        == 2 * len(ids) - 3
    )


def test_by_weight_an_epoch_is_as_many_windows_as_the_lanes_hold(release):
    data = open_set(release / "flat")
    lanes = [len(batches(data, 1, epochs=1, weights={lane: 1})) for lane in ("prose", "talk", "secret")]
    assert len(list(batches(data, 1, epochs=2))) == 2 * sum(lanes)
    resumed = batches(data, 2, epochs=2)
    resumed.load_state_dict(batches(data, 1).state_dict(sum(lanes) + 2))
    assert sum(len(batch["input_ids"]) for batch in resumed) == sum(lanes) - 2


def test_validation_by_lane_scores_only_that_lane(release):
    def targets(batches):
        return Counter(
            np.concatenate([batch["target_ids"][batch["loss_mask"]] for batch in batches]).tolist()
        )

    data = open_set(release / "packed")
    talk, prose = (targets(data.validation(2, lane=lane)) for lane in ("talk", "prose"))
    assert (
        talk + prose == targets(data.validation(2))
        and (talk[256], prose[258]) == (0, 0)
        and talk[258]
        and prose[256]
    )
    assert {each["lane"] for each in data.validation(99, lane="prose").trace(0)} == {"prose"}
    rows = open_set(release / "rows")
    assert take(rows.validation(2, lane="prose"), 99) == take(rows.validation(2), 99)
    with pytest.raises(ShardmillError, match="no lane 'tlak'"):
        data.validation(2, lane="tlak")


def test_even_validation_ends_on_all_ranks_together(release):
    data = open_set(release / "rows")
    count = len(data.validation(1))
    assert [len(data.validation(1, rank, count - 1)) for rank in (0, 1)] == [2, 1]
    assert [batch["loss_mask"].any() for batch in data.validation(1, 1, count - 1, even=True)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    "file",
    [
        "flat/prose.u32",
        "flat/talk.mask.u8",
        "packed/shard-00001.npz",
        "rows/train_0001.npy",
        "rows/documents/train_0001.spans",
    ],
)
def test_a_flipped_bit_is_an_error_before_any_row_of_its_file(copy, file):
    layout, stem = file.partition("/")[0], file.rpartition("/")[2].partition(".")[0]
    poke(copy / file, "u1", 200, (copy / file).read_bytes()[200] ^ 1)
    given = []
    with pytest.raises(ShardmillError, match=f"{file} is damaged"):
        given.extend(
            batch["input_ids"][0] for batch in batches(open_set(copy / layout), 1, shift=False, epochs=1)
        )
    if layout == "flat":
        assert not any(stem.encode() in bytes(row[row < 256].tolist()) for row in given)
    elif layout == "rows":
        assert not {*map(bytes, given)} & {*map(bytes, np.load(copy / f"rows/{stem}.npy").astype(np.int64))}


def test_a_release_without_its_manifest_is_refused(copy):
    (copy / "MANIFEST.sha256").unlink()
    with pytest.raises(ShardmillError, match="cannot be checked"):
        open_set(copy / "rows")


@pytest.mark.parametrize("exchanges", [True, False])
def test_a_set_that_opens_during_a_swap_is_the_old_release_or_the_new(project, exchanges, monkeypatch):
    wanted = []
    for number in range(2):
        project.recipe(
            {"a": project.jsonl("a.jsonl", texts(40, f"text {number}"))},
            sets={"main": {"layout": "flat", "folder": "main", "shard_tokens": 200, "files": "per_shard"}},
        )
        shutil.rmtree(project.out, ignore_errors=True)
        project.build()
        wanted.append(
            take(batches(open_set(shutil.copytree(project.out, project.folder / str(number))), 9), 1)
        )
    if not exchanges:
        monkeypatch.setattr("shardmill.base.disk._exchange", lambda a, b: False)

    def swap():
        for number in range(25):
            replace_folder(
                shutil.copytree(project.folder / str(number % 2), project.folder / "next"), project.out
            )

    (thread := threading.Thread(target=swap)).start()
    found = []
    while thread.is_alive():
        found.append(take(batches(open_set(project.out / "main"), 9), 1))
    assert found and all(each in wanted for each in found)

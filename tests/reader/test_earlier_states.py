"""A run that an earlier release began, and that then changes. `tests/compatibility` has those that do not."""

import json
import tarfile
from collections import Counter

import pytest
import yaml

from shardmill.reader import open_set
from tests.reader.releases import stored_rows
from tests.support import ROOT, texts


@pytest.fixture
def saved(project):
    """The set `packed` of format 2, and a state of three ranks with three rows each, before their first step."""
    with tarfile.open(ROOT / "tests/compatibility/format_2.tar.xz") as archive:
        archive.extractall(project.folder, filter="data")
    states = [each["state"] for each in json.loads((project.folder / "surface.json").read_text())["readers"]]
    return project.folder / "out/frozen/packed", states[4] | {"step": 0}


def rows_of(folder, state, batch_size, world_size, steps, epochs=None):
    """Each step's rows, and the state after them."""
    ranks = [
        open_set(folder).batches(batch_size, 7, rank, world_size, shift=False, epochs=epochs)
        for rank in range(world_size)
    ]
    for each in ranks:
        each.load_state_dict(state)
    found = [
        Counter(row.tobytes() for each in ranks for row in next(each)["input_ids"])
        for _ in range(min(steps, len(ranks[0])))
    ]
    return found, ranks[0].state_dict()


def test_other_sizes_finish_the_epoch_and_then_have_the_one_order(saved):
    folder, state = saved
    early, state = rows_of(folder, state, 3, 3, 1)
    late, state = rows_of(folder, state, 1, 1, 9999, epochs=1)
    assert late and sum(early + late, Counter()) == Counter(
        map(bytes, stored_rows(folder, "shard-*.npz")[0].astype(int))
    )
    assert rows_of(folder, state, 4, 1, 9)[0] == rows_of(folder, state, 1, 4, 9)[0]


def test_a_last_shard_that_is_packed_anew_comes_again_unless_the_state_was_saved_again(
    saved, project, recwarn
):
    folder, state = saved
    early, again = rows_of(folder, state, 3, 3, 1)
    project.jsonl("data/notes/2.jsonl", texts(100, "later", 40), "a")
    recipe = yaml.safe_load(project.path.read_text())
    for name in ("flat", "packed"):
        recipe["sets"][name]["long"] = "cut"  # as it was built
    project.path.write_text(yaml.safe_dump(recipe, sort_keys=False))
    project.build()
    rows_of(folder, again, 1, 1, 1)
    assert not [each for each in recwarn if each.category is UserWarning]
    with pytest.warns(UserWarning, match="will come once more"):
        late, _ = rows_of(folder, state | {"step": 1}, 1, 1, 9999, epochs=1)
    now = Counter(map(bytes, stored_rows(folder, "shard-*.npz")[0].astype(int)))
    assert sum(late, Counter()) == now - early[0]

"""A few rounds of the model. `make model` runs thousands of steps."""

import pytest

from tests.building.model import run_round
from tests.building.publishing_model import PublishingModel


@pytest.mark.parametrize("number", range(4), ids=["flat", "packed", "rows", "per_shard"])
def test_random_changes_keep_every_promise(tmp_path, number):
    run_round(tmp_path, number, steps=5)


def test_nothing_private_is_published_and_the_last_good_release_comes_back(tmp_path, monkeypatch):
    own = PublishingModel
    steps = [own.remove, own.publish, own.publish_from_other, own.withhold, own.lose_list, own.gutted_refresh]
    steps += [own.pull, own.append, own.publish_from_other, own.publish]
    monkeypatch.setattr(own, "changes", lambda self: {steps.pop(0): 1})
    run_round(tmp_path, 0, len(steps), own)

"""Builds a recipe in one process, and prints the share of its CPU time in `source_fidelity`. usage: RECIPE"""

import sys
import time
from collections.abc import Callable
from typing import Any

from shardmill.base import workers
from shardmill.building.release import build
from shardmill.checks.fidelity import ShardComparison
from shardmill.lanes.sampling import RecordSample
from shardmill.recipe.load import load_recipe

spent = 0.0


def clocked(method: Callable[..., Any], yields: bool = False) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        global spent
        start = time.thread_time()
        result = list(method(*arguments)) if yields else method(*arguments)
        spent += time.thread_time() - start
        return result

    return run


if __name__ == "__main__":
    workers.LocalWorkers = lambda count: workers.NoWorkers()
    for owner, names in {
        RecordSample: ["__init__", "offer", "save"],
        ShardComparison: ["__init__", "check"],
    }.items():
        for name in names:
            setattr(owner, name, clocked(getattr(owner, name), yields=name == "check"))
    assert build(load_recipe(sys.argv[1])).verdict.passed
    print(spent / time.process_time())

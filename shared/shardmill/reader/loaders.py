"""What the reader must know of PyTorch's DataLoader and torchdata's StatefulDataLoader. It imports neither."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any


def loader_worker() -> tuple[int, int] | None:
    """In a DataLoader's worker, its number and their count. The loader takes from them in turn."""
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    return (worker.id, worker.num_workers) if worker else None


def unwrapped(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """The whole run's state, if `state` is a StatefulDataLoader's. That has one for each worker."""
    keys = state.keys()  # `in` would search the batches without end, were they given in place of their state
    if "_snapshot" in keys:
        snapshot, later = state["_snapshot"], state["_steps_since_snapshot"]
        parts, indexed = list(snapshot["_worker_snapshots"].values()), snapshot["_snapshot_step"]
    elif "_num_yielded" in keys:
        parts, indexed, later = [state], state["_num_yielded"], 0
    else:
        return state
    states = [next(_states_in(part)) for part in parts]
    # An iterating worker moves on by the number of workers for each batch that it gives. An indexed one stays.
    step = sum(each["step"] for each in states) // len(states) + later
    return {
        **states[0],
        "step": step + (indexed if parts[0]["fetcher_state"] is None else 0),
        "partial": False,
    }


def _states_in(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        if {"format", "data", "step"} <= value.keys():
            yield value
        for each in value.values():
            yield from _states_in(each)

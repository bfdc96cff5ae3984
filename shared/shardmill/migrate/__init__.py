"""All that is known of formats 1 and 2. Each module brings one stored thing into today's form when it is opened.

    lock.py           shardmill.lock
    release.py        shardmill.json and the card
    url_log.py        the pointer and the listings at a URL
    store.py          what a workspace last built and published
    generators.py     the digests of a generator's pieces
    held_out.py       a held-out entry's n-gram index, and its digest
    reader_state.py   a checkpoint, and the order of batches that its run had

Nothing is rewritten in place: the next build or publish writes today's format. Where an earlier version decided
otherwise than today's would, its decision is written down as data, so that finished shards keep their bytes.

To add a format, raise the model's `format` and add a step to its module's `upgrade`.
"""

from collections.abc import Callable, Mapping
from typing import Any

Json = dict[str, Any]


def upgraded(stored: Any, steps: Mapping[int, Callable[[Json], Json]]) -> Any:
    """`steps` turn the JSON of each format into that of the next. Raises `ValueError` if it is damaged."""
    try:
        while isinstance(stored, dict) and (step := steps.get(version := stored.get("format", 0))):
            stored = step(stored) | {"format": version + 1}
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"it does not have the shape of its format ({error!r})") from None
    return stored

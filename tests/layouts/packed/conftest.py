import json
from typing import NamedTuple

import numpy as np
import pytest

from shardmill.shard_formats.spans import CONTINUED, SPAN
from tests.support import EOS, Project

TURN_TOKENS = 21  # what ChatML adds to one prompt and one reply under the byte tokenizer


class Span(NamedTuple):
    lane: str
    shard: int
    row: int
    flags: int
    record: tuple
    ids: list
    mask: list


class Packing(Project):
    """A project with one `packed` set, `sft`, read back with numpy alone."""

    @staticmethod
    def chat(tokens, tag="", reply=None):
        """A conversation of exactly this many tokens."""
        reply = reply or (tokens - TURN_TOKENS + 1) // 2
        prompt = str(tag).ljust(tokens - TURN_TOKENS - reply, "q")
        return {
            "messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": "a" * reply}]
        }

    def pack(self, mix, seed=0, source=None, **keys):
        """Each lane reads the files `<lane>*.jsonl`."""
        sources = {lane: {"path": f"{lane}*.jsonl", **(source or {})} for lane in mix}
        self.recipe(sources, seed=seed, sets={"sft": {"layout": "packed", "mix": mix, **keys}})
        return self.build()

    def json(self, name="meta.json"):
        return json.loads((self.out / name).read_text())

    def account(self, lane):
        return self.json("shardmill.json")["sets"]["sft"]["lanes"][lane]["account"]

    def files(self, prefix="shard"):
        return [path.read_bytes() for path in sorted(self.out.glob(f"{prefix}-*.npz"))]

    def spans(self, prefix="shard"):
        lanes, found = self.json()["lanes"], []
        for number, path in enumerate(sorted(self.out.glob(f"{prefix}-*.npz"))):
            with np.load(path, allow_pickle=False) as shard:
                ids, mask = shard["ids"], shard["mask"]
            table = np.fromfile(self.out / "documents" / f"{path.stem}.spans", SPAN)
            for start, length, lane, flags, *record in table.tolist():
                row, column = divmod(start, ids.shape[1])
                own = (values[row, column : column + length].tolist() for values in (ids, mask))
                found.append(Span(lanes[lane], number, row, flags, tuple(record), *own))
        return found

    def texts(self, lane, prefix="shard"):
        """A text lane's documents, joined from their spans in file order. EOS is shown as `$`."""
        done, latest = [], {}
        for span in self.spans(prefix):
            if span.lane == lane:
                if not span.flags & CONTINUED:
                    done.append([])
                    latest[span.record] = done[-1]
                latest[span.record] += span.ids
        return ["".join("$" if token == EOS else chr(token) for token in ids) for ids in done]


@pytest.fixture
def packing(tmp_path):
    return Packing(tmp_path)


@pytest.fixture(scope="session")
def new_packing(tmp_path_factory):
    return lambda: Packing(tmp_path_factory.mktemp("packing"))

"""The `packed` layout: lanes mixed to exact shares, as rows of whole conversations in `.npz` shards."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from shardmill.base.errors import ShardmillError
from shardmill.base.lock import Lock
from shardmill.base.models import json_bytes
from shardmill.lanes.selection import Selection
from shardmill.layouts.base import Layout, Placed, Planning
from shardmill.layouts.packed.checks import (
    check_all_taken,
    check_meta,
    check_rows,
    check_shard_shares,
    check_shares,
)
from shardmill.layouts.packed.files import read_shard
from shardmill.layouts.packed.manifests import (
    META,
    SOURCES,
    STATE,
    achieved,
    figures,
    lane_states,
    meta,
    shards_of,
    sources,
    state,
)
from shardmill.layouts.packed.plan import PackedPlanner, pad_id, tokens_ahead
from shardmill.layouts.packed.queue import WINDOW
from shardmill.layouts.shards import Block
from shardmill.layouts.suggesting import VALIDATION_SHARE, Keys, Surveyed, narrow_ids, power_below
from shardmill.recipe.sets import PackedSpec
from shardmill.release.findings import Finding
from shardmill.release.index import Counts, Index, SetRecord, ShardRecord, TokenizerRecord, lane_totals

SIZE = "There are {rows:,} training rows, which are {fill:.2%} full. Weights and shares are of {unit}."
FORMAT = """\
Each `shard-*.npz` holds `ids` ({dtype}) and `mask` (uint8), in rows of {width:,}. The mask is 1 where a token \
is a target. A conversation never runs over rows, and a document's first token is never a target. Padding \
is id {pad} with mask 0. `documents/` has each document's place and lane."""
VALIDATION = "`val-*.npz` holds {documents:,} validation documents in the same form. None is trained on."
EXAMPLE = """\
```python
from pathlib import Path

import numpy as np

for path in sorted(Path({folder!r}).glob("shard-*.npz")):
    with np.load(path, allow_pickle=False) as shard:
        ids, mask = shard["ids"], shard["mask"]
    inputs, targets, loss_mask = ids[:, :-1], ids[:, 1:], mask[:, 1:]
    print(path.name, inputs.shape, int(loss_mask.sum()))
```"""


CONTEXTS = (2048, 4096, 8192)  # that `init` chooses from


class Packed(Layout[PackedSpec]):
    summary = "mixed rows of whole conversations, with loss masks"
    pieces_at_a_time = WINDOW
    shard_checks = (*Layout.shard_checks, "mixture_shares")

    def prepare(self, planning: Planning) -> None:
        if pad_id(planning.tokenizer) is None:
            raise ShardmillError(
                f"Set `{self.name}` pads its rows, but the tokenizer names no padding token and no EOS. "
                "Set `tokenizer.pad`."
            )
        for name, lane in planning.lanes.items() if self.spec.mix else ():
            lane.wanted = (planning.weights[name] or 0) * tokens_ahead(self.spec, 0, planning.workers.count)

    @staticmethod
    def suggest(surveys: Mapping[str, Surveyed]) -> Iterator[Keys]:
        chats = [survey for survey in surveys.values() if survey.kind == "chat"]
        longest = max((int(survey.lengths.max()) for survey in chats), default=0)
        # A conversation can be split between its replies, but a reply must fit with its prompt.
        exchange = max((survey.widest_exchange for survey in chats), default=0)
        context = next((size for size in CONTEXTS if size + 1 >= longest), CONTEXTS[-1])
        context = max(context, 2 * power_below(exchange - 1) if exchange > context + 1 else 0)
        drawn = sum(survey.documents for survey in surveys.values() if not survey.has_validation)
        for documents in dict.fromkeys([min(1000, int(VALIDATION_SHARE * drawn)), 0]):
            long: Keys = {"long": ("split", "a longer conversation takes several rows; or `cut`, or `drop`")}
            yield {
                "seq_len": (context + 1, "the model's context plus one"),
                **(long if chats else {}),
                "val_documents": (documents, "drawn from all files"),
                **narrow_ids(surveys),
            }

    def expected_tokens(self, planning: Planning, available: Callable[[str], int]) -> dict[str, float]:
        if not self.spec.mix:
            return {}
        # A mixture reads each lane only for its share, which is taken to be one of tokens.
        spec, shares = self.spec, {name: planning.weights[name] or 1.0 for name in planning.lanes}
        total = (spec.rows or 0) * spec.seq_len or min(
            available(name) * spec.max_epochs / share for name, share in shares.items()
        )
        return {name: total * share for name, share in shares.items()}

    def plan(self, planning: Planning, selection: Selection, linkable: Mapping[str, Any]) -> Placed:
        return PackedPlanner(self.name, self.spec, planning, selection).plan()

    def read(self, folder: Path, shard: ShardRecord) -> Iterator[Block]:
        yield read_shard(folder, shard, self.spec.seq_len, self.spec.dtype)

    def check_block(self, tokenizer: TokenizerRecord, shard: ShardRecord, block: Block) -> Iterable[Finding]:
        yield from check_rows(self.spec.seq_len, pad_id(tokenizer), shard.files["ids"], block)
        weights = {lane: (self.spec.mix or {}).get(lane, 0) for lane in shard.lanes}
        # Optional lanes can leave other weights than the recipe's. Only `check_set` knows those.
        if shard.split == "train" and math.isclose(sum(weights.values()), 1, abs_tol=1e-6):
            counts = dict(zip(shard.lanes, block.counts(len(shard.lanes)), strict=True))
            yield from check_shard_shares(self.spec, weights, shard, counts)

    def check_set(
        self, folder: Path, index: Index, record: SetRecord, counted: dict[int, dict[str, Counts]]
    ) -> Iterable[Finding]:
        weights = {name: lane.weight or 0.0 for name, lane in record.lanes.items()}
        shards = shards_of(record, "train")
        training = lane_totals(counted[shard.index] for shard in shards)
        if not self.spec.mix:
            yield from check_all_taken(self.spec, record, training)
        else:
            if any(weight != self.spec.mix.get(lane) for lane, weight in weights.items()):
                for shard in shards:
                    yield from check_shard_shares(self.spec, weights, shard, counted[shard.index])
            yield from check_shares(self.spec, weights, training)
        yield from check_meta(self.spec, folder, record, counted)

    def manifests(self, index: Index, record: SetRecord, lock: Lock) -> dict[str, bytes]:
        made = {
            META: meta(self.spec, index, record),
            SOURCES: sources(index, record, lock),
            STATE: state(self.spec, index, record, lock),
        }
        return {self.spec.place(name): json_bytes(value) for name, value in made.items()}

    def shares(self, record: SetRecord) -> dict[str, dict[str, float]]:
        shares, states = (
            achieved(self.spec, record.totals("train")),
            lane_states(record),
        )
        return {
            name: {"requested": lane.weight or 0.0, "achieved": shares[name]}
            | ({"epochs": states[name].epochs} if name in states else {})
            for name, lane in record.lanes.items()
        }

    def describe(self, index: Index, record: SetRecord) -> list[str]:
        totals, spec = record.totals("train"), self.spec
        found = figures(spec, record, totals, record.totals("validation"))
        return [
            SIZE.format_map(found | {"unit": spec.unit.replace("_", " ")}),
            FORMAT.format(dtype=spec.dtype, width=spec.seq_len, pad=pad_id(index.tokenizer)),
            VALIDATION.format_map(found["validation"]) if found["validation"]["shards"] else "",
            EXAMPLE.format(folder=spec.folder or "."),
        ]

"""The `rows` layout: each lane is one stream of tokens, cut into uint16 rows of one width."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shardmill.base.display import table
from shardmill.base.errors import ShardmillError
from shardmill.lanes.selection import Selection
from shardmill.layouts.base import Layout, Placed, Planning
from shardmill.layouts.rows.checks import (
    check_block,
    check_rates,
    check_shares,
    listed_unknown,
    shares_of,
)
from shardmill.layouts.rows.files import UNKNOWN, pad_id, read_shard
from shardmill.layouts.rows.plan import plan_rows
from shardmill.layouts.shards import Block
from shardmill.layouts.suggesting import VALIDATION_SHARE, Keys, Surveyed, power_below
from shardmill.recipe.sets import RowsSpec
from shardmill.release.findings import Finding
from shardmill.release.index import Counts, Index, SetRecord, ShardRecord, TokenizerRecord, lane_totals

# With more files than this, neighbours from one lane share a line.
FILES_LISTED = 64
FORMAT = """\
Each `.npy` file is a uint16 array of shape `(n, {width})`. Documents follow one another and run across \
rows. A lane, and each later addition to it, starts a new file. Its last partial row is left out until \
more is added. The files in `documents/` say where each document lies."""
SHORT = """\
Each training row had a {chance:.2%} chance of being cut at a uniform length from 1 to {longest} and filled \
with id {pad}. Token counts leave out that padding."""
VALIDATION = """\
The validation split is {count:,} documents, packed apart and never padded. Data that is added \
later does not change it."""
EXAMPLE = """\
```python
from pathlib import Path

import numpy as np

for file in sorted(Path({folder!r}).glob("train_*.npy")):
    rows = np.load(file, mmap_mode="r")
    print(file.name, rows.shape)
```"""


def _unknown_rates(record: SetRecord) -> str:
    totals, unknown = record.totals(), listed_unknown(record)
    rows = [[lane, f"{unknown.get(lane, 0) / (counts.tokens or 1):.3%}"] for lane, counts in totals.items()]
    return table(["Lane", "UNK rate"], rows) if unknown else ""


def _files(spec: RowsSpec, record: SetRecord) -> str:
    def line(shard: ShardRecord) -> tuple[object, ...]:
        return shard.split, shard.lanes, len(record.shards) <= FILES_LISTED and shard.index

    rows = []
    for _, members in itertools.groupby(
        sorted(record.shards, key=lambda s: (s.index < 0, abs(s.index))), line
    ):
        shards = list(members)
        files = " to ".join(dict.fromkeys(shards[at].files["ids"] for at in (0, -1)))
        tokens = sum(counts.tokens for shard in shards for counts in shard.counts)
        rows.append((files, ", ".join(shards[0].lanes), sum(s.slots for s in shards) // spec.seq_len, tokens))
    return table(["Files", "Lane", "Rows", "Tokens"], rows)


class Rows(Layout[RowsSpec]):
    summary = "uint16 rows of one width, with documents running across them"
    has_masks = False
    unplaced = "short_row"

    def prepare(self, planning: Planning) -> None:
        tokenizer = planning.tokenizer
        if self.spec.short_rows and pad_id(tokenizer) is None:
            raise ShardmillError(
                f"`sets.{self.name}.short_rows` needs a padding token, and the tokenizer has neither PAD nor "
                "EOS. Set `tokenizer.pad`."
            )
        for lane in planning.lanes.values():
            if lane.kind == "chat":
                raise ShardmillError(
                    f"`sets.{self.name}`: the `rows` layout has no loss mask, and `{lane.name}` holds "
                    "conversations. Use the `packed` or `flat` layout, or set `kind: text` on the lane."
                )

    @staticmethod
    def suggest(surveys: Mapping[str, Surveyed]) -> Iterator[Keys]:
        width = max(2, min(512, power_below(min(survey.tokens for survey in surveys.values()) / 8)))
        drawn = [survey for survey in surveys.values() if not survey.has_validation]
        total = sum(survey.documents for survey in drawn)
        # Each lane's validation documents must fill a row, whatever their lengths turn out to be.
        needed = max(
            (math.ceil(4 * width * len(drawn) / np.median(each.lengths)) for each in drawn), default=0
        )
        held = (
            max(needed, min(5000, int(VALIDATION_SHARE * total)))
            if needed <= 5 * VALIDATION_SHARE * total
            else 0
        )
        for documents in dict.fromkeys([held, 0]):
            yield {
                "seq_len": (width, "the width of a row"),
                "val_documents": (documents, "drawn from all files"),
            }

    def plan(self, planning: Planning, selection: Selection, linkable: Mapping[str, Any]) -> Placed:
        return plan_rows(self.name, self.spec, planning, selection)

    def details(self, record: SetRecord) -> dict[str, Any]:
        if not any(UNKNOWN in shard.figures for shard in record.shards):
            return {}
        unknown = dict.fromkeys(record.lanes, 0)
        for shard in record.shards:
            unknown[shard.lanes[0]] += shard.figures[UNKNOWN]
        for lane, counts in record.totals().items():
            if unknown[lane] > self.spec.max_unknown * counts.tokens:
                raise ShardmillError(
                    f"Lane `{lane}` is {unknown[lane] / counts.tokens:.1%} UNK, which is over "
                    f"`sets.{self.name}.max_unknown`. The tokenizer may be the wrong one, or the text may lack the "
                    "cleaning or word segmentation that it was trained on. Mend that, or raise `max_unknown`."
                )
        return {UNKNOWN: unknown}

    def read(self, folder: Path, shard: ShardRecord) -> Iterator[Block]:
        yield read_shard(self.spec, folder, shard)

    def check_block(self, tokenizer: TokenizerRecord, shard: ShardRecord, block: Block) -> Iterable[Finding]:
        return check_block(self.spec, tokenizer, shard, block)

    def check_set(
        self, folder: Path, index: Index, record: SetRecord, counted: dict[int, dict[str, Counts]]
    ) -> Iterable[Finding]:
        yield from check_shares(self.spec, record, lane_totals(counted.values()))
        yield from check_rates(self.spec, folder, index.tokenizer, record)

    def shares(self, record: SetRecord) -> dict[str, dict[str, float]]:
        shares = shares_of({lane: counts.tokens for lane, counts in record.totals().items()})
        return {lane: {"achieved": share} for lane, share in shares.items()}

    def describe(self, index: Index, record: SetRecord) -> list[str]:
        spec, tokenizer = self.spec, index.tokenizer
        short = SHORT.format(chance=spec.short_rows, longest=spec.seq_len - 1, pad=pad_id(tokenizer))
        held = sum(counts.documents for counts in record.totals("validation").values())
        return [
            _unknown_rates(record),
            _files(spec, record),
            FORMAT.format(width=spec.seq_len),
            short if spec.short_rows else "",
            VALIDATION.format(count=held) if held else "",
            EXAMPLE.format(folder=spec.folder or "."),
        ]

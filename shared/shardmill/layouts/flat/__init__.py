"""The `flat` layout: a file of ids for each lane, which the trainer mixes by weight."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from shardmill.base.lock import Lock
from shardmill.base.models import json_bytes
from shardmill.lanes.selection import Selection
from shardmill.layouts.base import Layout, Placed, Planning
from shardmill.layouts.flat.checks import check_manifest, epochs, manifest, weights_of
from shardmill.layouts.flat.files import read_shard
from shardmill.layouts.flat.plan import plan_flat
from shardmill.layouts.shards import Block
from shardmill.layouts.suggesting import VALIDATION_SHARE, Keys, Surveyed, narrow_ids, power_below
from shardmill.recipe.sets import FlatSpec
from shardmill.release.findings import Finding
from shardmill.release.index import Counts, Index, SetRecord, ShardRecord, lane_totals
from shardmill.shard_formats.flat import MANIFEST

FORMAT = """\
Each lane is `<lane>.u{bits}`: little-endian uint{bits} ids with no header. A chat lane also has `<lane>.mask.u8`, \
which is 1 where a token is trained, and `<lane>.starts.u64`, each conversation's first token. Draw a lane \
for each window by its weight in `manifest.json`."""
VALIDATION = "Each lane ends with its validation split, whose size is in the manifest's `lane_val_tokens`."
PER_SHARD = """\
Each shard is a `.u{bits}` file of little-endian uint{bits} ids with no header, and holds whole documents. A chat \
lane's shard also has a `.mask.u8`, which is 1 where a token is trained, and a `.starts.u64`, each conversation's \
first token. `manifest.json` has each lane's weight and lists its training and validation files. Draw a lane for \
each window by its weight.

```python
import json
from pathlib import Path

import numpy as np

folder = Path({folder!r})
manifest = json.loads((folder / "manifest.json").read_text())
for lane, weight in manifest["weights"].items():
    shards = [np.memmap(folder / name, dtype="<u{size}", mode="r") for name in manifest["files"][lane]["train"]]
    print(lane, weight, sum(map(len, shards)))
```"""

EXAMPLE = """\
```python
import json
from pathlib import Path

import numpy as np

folder = Path({folder!r})
manifest = json.loads((folder / "manifest.json").read_text())
for lane, weight in manifest["weights"].items():
    ids = np.memmap(folder / (lane + ".u{bits}"), dtype="<u{size}", mode="r")
    train = ids[: len(ids) - manifest["lane_val_tokens"][lane]]
    print(lane, weight, len(train))
```"""


class Flat(Layout[FlatSpec]):
    summary = "a file of ids for each lane, which the trainer mixes"
    mixed_by_trainer = True

    @staticmethod
    def suggest(surveys: Mapping[str, Surveyed]) -> Iterator[Keys]:
        drawn = [survey.tokens for survey in surveys.values() if not survey.has_validation]
        size = min(1 << 18, power_below(VALIDATION_SHARE * min(drawn, default=0)))
        for tail in dict.fromkeys([size if size >= 256 else 0, 0]):
            yield {"val_tokens": (tail, "of each lane, drawn from all its files"), **narrow_ids(surveys)}

    def plan(self, planning: Planning, selection: Selection, linkable: Mapping[str, Any]) -> Placed:
        return plan_flat(self.spec, planning, selection, linkable)

    def read(self, folder: Path, shard: ShardRecord) -> Iterator[Block]:
        return read_shard(folder, shard, self.spec.id_bytes)

    def check_set(
        self, folder: Path, index: Index, record: SetRecord, counted: dict[int, dict[str, Counts]]
    ) -> Iterable[Finding]:
        return check_manifest(self.spec, folder, record, lane_totals(counted.values()))

    def manifests(self, index: Index, record: SetRecord, lock: Lock) -> dict[str, bytes]:
        return {self.spec.place(MANIFEST): json_bytes(manifest(self.spec, index, record))}

    def shares(self, record: SetRecord) -> dict[str, dict[str, float]]:
        weights = weights_of(record)
        passes = epochs(
            self.spec, record, {name: lane.account.written for name, lane in record.lanes.items()}
        )
        return {lane: {"requested": weight, "epochs": passes[lane]} for lane, weight in weights.items()}

    def describe(self, index: Index, record: SetRecord) -> list[str]:
        spec = self.spec
        validation = [VALIDATION] if any(shard.split == "validation" for shard in record.shards) else []
        texts = [PER_SHARD] if spec.files == "per_shard" else [FORMAT, *validation, EXAMPLE]
        return [
            f"Epochs are for training on {spec.train_tokens:,} tokens." if spec.train_tokens else "",
            *(
                text.format(bits=8 * spec.id_bytes, size=spec.id_bytes, folder=spec.folder or ".")
                for text in texts
            ),
        ]

"""Says before a build what the Hub would refuse of its release. Publishing then counts exactly."""

import math

from shardmill.hub import limits
from shardmill.lanes.inputs import Inputs
from shardmill.sources.computed import BYTES_PER_RECORD, GeneratedFile
from shardmill.sources.formats.detection import COMPRESSED, format_by_name

BYTES_PER_TOKEN = 4
EXPANSION = 2.5  # of a compressed or Parquet file
ID_BYTES = 4


def hub_notes(inputs: Inputs) -> list[str]:
    """Most sizes are guessed from the sources' bytes, so nothing is refused here."""
    recipe, notes, counts = inputs.recipe, [], {}
    if not recipe.publish.repo:
        return []
    for name, spec in recipe.sets.items():
        tokens = {lane: _tokens(inputs, lane) for lane in spec.weights if not recipe.withheld(lane)}
        counts[name] = spec.expected_files({lane: count for lane, count in tokens.items() if count})
        if spec.file_per_lane:
            notes += [
                f"`{lane}` will be a file of about {count * ID_BYTES / 1e9:,.0f} GB, and the Hub refuses one over "
                f"{limits.FILE_BYTES / 1e9:,.0f} GB. {limits.smaller_files(name)}"
                for lane, count in tokens.items()
                if count * ID_BYTES > limits.FILE_BYTES
            ]
    crowded = [name for name in counts if counts[name] > limits.FOLDER_ENTRIES]
    notes += [
        f"`{name}` will have about {counts[name]:,} files in one folder, and the Hub refuses more than "
        f"{limits.FOLDER_ENTRIES:,}. {limits.fewer_files(name, recipe.sets[name])}"
        for name in crowded
    ]
    total, largest = 2 * sum(counts.values()), max(counts, key=counts.__getitem__)  # with `documents/`
    if total > limits.SLOW_COMMIT_FILES and not crowded:
        notes.append(
            f"A first publish will name about {total:,} files in one commit. The Hub refuses more than "
            f"{limits.COMMIT_FILES:,}, and thousands may time out. {limits.fewer_files(largest, recipe.sets[largest])}"
        )
    return notes


def _tokens(inputs: Inputs, lane: str) -> float:
    spec, size = inputs.recipe.lanes[inputs.recipe.target(lane)], 0.0
    for file in (file for source in spec.source for file in inputs.files[source]):
        dense = file.name.lower().endswith(COMPRESSED) or format_by_name(file.name) == "parquet"
        size += file.size * (
            BYTES_PER_RECORD if isinstance(file, GeneratedFile) else EXPANSION if dense else 1
        )
    return min(spec.expected_tokens or size / BYTES_PER_TOKEN, spec.max_tokens or math.inf)

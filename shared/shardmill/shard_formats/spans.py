"""A shard's documents file: an array of `SPAN` with no header, with one for each unbroken span of one document."""

import numpy as np

# `start` counts slots from the beginning of the ids, row after row. `lane` indexes the shard's lanes.
# `file`, `piece` and `row` lead through the lock to the record.
SPAN = np.dtype(
    [
        ("start", "<u8"),
        ("length", "<u4"),
        ("lane", "<u2"),
        ("flags", "<u2"),
        ("file", "<u4"),
        ("piece", "<u4"),
        ("row", "<u4"),
    ]
)
CONTINUED = 1  # the document began in an earlier span
UNFINISHED = 2  # the document goes on in a later span, or its end was cut
HEADLESS = 4  # this is the document's first span, but its beginning was cut


def spans_file(stem: str) -> str:
    return f"documents/{stem}.spans"

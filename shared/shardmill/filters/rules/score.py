"""A number for each text, from a user's function or a fastText classifier."""

import functools
import mmap
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from shardmill.base.display import listed, nearest
from shardmill.base.errors import ShardmillError
from shardmill.filters.files import FilterFile
from shardmill.filters.texts import Texts
from shardmill.recipe.filters import Score
from shardmill.recipe.functions import FAULTS, Function

ON_DEMAND = True
HISTOGRAM = "score"
BATCH = 1000  # texts in one call of a function
_PREFIX = "__label__"
# A fastText file's magic number, its vectors' size, and the number of its labels.
_HEAD, _MAGIC = struct.Struct("<i4xi60xi"), 793712314
_FEWEST_QUANTIZED = 256  # with fewer labels, the file always ends in a plain matrix


def check(options: Score, scorer: Function | FilterFile) -> None:
    if isinstance(scorer, FilterFile):
        labels, wanted = _labels(scorer), (options.label or "").removeprefix(_PREFIX)
        if wanted not in labels:
            cause = f"has no label {wanted!r}.{nearest(wanted, labels)}" if wanted else "needs a `label`."
            raise ShardmillError(f"The model {scorer.pin.name} {cause} It has: {listed(labels, 20)}.")


def measure(texts: Texts, options: Score, scorer: Function | FilterFile) -> dict[str, np.ndarray]:
    strings = texts.strings
    if isinstance(scorer, Function):
        batches = [_call(scorer, strings[at : at + BATCH]) for at in range(0, len(strings), BATCH)]
        return {"score": np.concatenate(batches)}
    model, label = _model(scorer.path, scorer.key), _PREFIX + str(options.label).removeprefix(_PREFIX)
    # fastText reads one line, leaves out labels that it finds very unlikely, and adds 1e-5 to the others.
    answers = (model.predict(" ".join(text.splitlines()), k=-1) for text in strings)
    return {
        "score": np.array([dict(zip(*answer, strict=True)).get(label, 0) for answer in answers]).clip(0, 1)
    }


def _call(function: Function, texts: list[str]) -> np.ndarray:
    score, count = function.load(), len(texts)
    try:
        answer = score(texts)
        answer = answer.tolist() if hasattr(answer, "tolist") else answer  # an array, series or tensor
        values = list(answer) if hasattr(answer, "__iter__") else None
    except FAULTS as error:
        raise function.failure(error) from None
    if values is None or len(values) != count:
        given = f"one {type(answer).__name__}" if values is None else f"{len(values):,} values"
        raise ShardmillError(
            f"{function.name} gets a list of texts, and must return a number for each. For {count:,} texts it "
            f"returned {given}."
        )
    for value in values:
        if not (hasattr(value, "__float__") and abs(float(value)) < 1e38):
            given = repr(value) if isinstance(value, float | None) else f"a {type(value).__name__}"
            raise ShardmillError(
                f"{function.name} must return a finite number for each text, but gave {given}."
            )
    return np.array([float(value) for value in values])


@functools.lru_cache(maxsize=4)
def _model(path: Path, key: str) -> Any:
    import fasttext

    return fasttext.load_model(str(path))


def _labels(file: FilterFile) -> list[str]:
    """Read from the file, since the library gives no list of them, and takes a model that is cut short."""
    refusal = ShardmillError(f"{file.pin.name} is not a fastText classifier, or is cut short.")
    if file.path.stat().st_size < _HEAD.size:
        raise refusal
    with file.path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        magic, size, count = _HEAD.unpack(data[: _HEAD.size])
        last_matrix = data[-4 * count * size - 16 : -4 * count * size] if count < _FEWEST_QUANTIZED else None
        if magic != _MAGIC or count < 1 or last_matrix not in (None, struct.pack("<2q", count, size)):
            raise refusal
        # Each label is followed by its count, and the byte that tells it from a word.
        entries = re.compile(rb"__label__([^\0]*)\0.{8}\x01", re.DOTALL).finditer(data)
        labels = [entry[1].decode(errors="replace") for _, entry in zip(range(count), entries, strict=False)]
        del entries  # it holds the map open
    if len(labels) < count:
        raise refusal
    return sorted(labels)

"""The n-gram index that formats 1 and 2 kept of a held-out entry. Their locks know the entry by its digest."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shardmill.base.digests import bytes_digest
from shardmill.filters.ngrams import (
    STRIDE,
    Alphabet,
    NgramIndex,
    Table,
    hash_runs,
    short_table,
    table_entries,
)
from shardmill.filters.runs import Words
from shardmill.tokenizing.tokenizer import Tokenizer

# Of its arrays: the header, the alphabet's sizes and bytes, the bit table, and the runs' heads, lengths and hashes.
DTYPES = ("<u4", "<u2", "u1", "<u8", "<u8", "<u4", "<u8")
LONGEST = 4095  # bytes of a run that today's index compares


def read_index(data: bytes) -> NgramIndex:
    """A release's file, of any format. Raises `ValueError` for anything that is not an index."""
    if data[8:12] != (1).to_bytes(4, "little"):
        return NgramIndex.from_bytes(data)
    arrays, at = [], 0
    for dtype in DTYPES:
        count = min(int.from_bytes(data[at : at + 8], "little"), len(data))
        arrays.append(np.frombuffer(data, dtype, count, at + 8).copy())
        at += 8 + arrays[-1].nbytes
    header, sizes, letters, bits, heads, lengths, hashes = arrays
    (_, window, texts), entries = header.tolist(), table_entries(heads, np.minimum(lengths, LONGEST), hashes)
    long = Table(window, STRIDE, bits, np.sort(entries))
    index = NgramIndex(texts, Alphabet(sizes, letters), long, short_table([]))
    return NgramIndex.from_bytes(b"".join(index.chunks()))  # which refuses parts that do not fit together


def former_digest(files: Iterable[list[tuple[Any, bool]]], words: int, tokenizer: Tokenizer) -> str:
    """`files` has each record's value, and whether that is a line of a text file."""
    texts: list[str] = []
    for records in files:
        texts += [text for value, is_line in records if not is_line for text in _strings(value)]
        texts += filter(None, ["\n".join(value for value, is_line in records if is_line)])
    texts = tokenizer.round_trip(list(dict.fromkeys(texts)))
    return bytes_digest(former_index(texts, words, Alphabet.of(tokenizer.token_bytes())))


def former_index(texts: list[str], words: int, alphabet: Alphabet) -> bytes:
    batch, window = Words.of(texts), 3 if words >= 10 else 2 if words >= 6 else 1
    runs = batch.runs(words, 8 * window + STRIDE - 1)
    bits = np.zeros(2 << (len(batch.letters) >> 3).bit_length(), np.uint64)
    starts, stops = (batch.offsets[edges].astype(np.int64) for edges in runs)
    heads, hashes = hash_runs(batch.letters, starts, stops - starts, window, bits)
    order = np.unique(hashes, return_index=True)[1]
    order = order[np.argsort(heads[order], kind="stable")]
    header = [1, window, len(np.unique(batch.text_of(runs.starts)))]
    arrays = header, alphabet.sizes, alphabet.data, bits, heads[order], (stops - starts)[order], hashes[order]
    typed = (np.asarray(array, dtype) for array, dtype in zip(arrays, DTYPES, strict=True))
    return b"".join(len(array).to_bytes(8, "little") + array.tobytes() for array in typed)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)

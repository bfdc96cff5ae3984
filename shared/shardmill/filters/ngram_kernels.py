"""The n-gram index's inner loops, compiled. `words` is always a view of the eight bytes at each offset of `letters`.

A run's head is the hash of its first whole windows, up to DEPTH of them. The bit table has a mark for every
window of the texts, every prefix of a head, and every head, so a search gives up after few steps.
"""

from typing import Any

import numpy as np

from shardmill.base.compiling import inlined, kernel

DEPTH = 6
_MIX, _FINAL = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC4CEB9FE1A85EC53)


@inlined
def _grown(total: Any, words: np.ndarray, start: int, count: int) -> Any:
    for at in range(count):
        total = ((total >> np.uint64(29)) ^ total ^ words[np.uint64(start + 8 * at)]) * _MIX
    return total


@inlined
def _run_hash(words: np.ndarray, start: int, length: int) -> Any:
    return _grown(_grown(np.uint64(length), words, start, length // 8), words, start + length - 8, 1)


@inlined
def _pattern(value: Any) -> Any:
    """Three bits of one word of the table: as selective as three look-ups, for one cache miss."""
    one, low = np.uint64(1), np.uint64(63)
    first, second, third = value >> np.uint64(20), value >> np.uint64(26), value >> np.uint64(32)
    return one << (first & low) | one << (second & low) | one << (third & low)


@inlined
def _mark(bits: np.ndarray, shift: Any, value: Any) -> None:
    bits[value >> shift] |= _pattern(value)


@inlined
def _is_marked(bits: np.ndarray, shift: Any, value: Any) -> bool:
    return _pattern(value) & ~bits[value >> shift] == 0


@kernel
def index_runs(
    words: np.ndarray, starts: np.ndarray, lengths: np.ndarray, window: int, shift: Any, filled: Any
) -> None:
    """Fills the bit table, and each run's head and hash."""
    bits, heads, hashes = filled
    for start in range(len(words) - 8 * (window - 1)):
        _mark(bits, shift, _grown(np.uint64(0), words, start, window))
    for run in range(len(starts)):
        head = np.uint64(0)
        for depth in range(min(DEPTH, lengths[run] // (8 * window))):
            head = _grown(head, words, starts[run] + 8 * window * depth, window)
            _mark(bits, shift, head)
        heads[run], hashes[run] = head * _FINAL, _run_hash(words, starts[run], lengths[run])
        _mark(bits, shift, heads[run])


@inlined
def _fold(letters: np.ndarray, size: int, table: np.ndarray) -> int:
    """Lowers or removes each character beyond ASCII, in place. Stray bytes go. Returns the new size."""
    read = written = 0
    while read < size:
        byte = letters[read]
        if byte < 0x80:
            letters[written] = byte
            read, written = read + 1, written + 1
            continue
        width = 0 if byte < 0xC2 else 2 if byte < 0xE0 else 3 if byte < 0xF0 else 4
        point, taken = np.int64(byte) & (0x7F >> width), 1
        while taken < width and read + taken < size and letters[read + taken] & 0xC0 == 0x80:
            point, taken = point << 6 | letters[read + taken] & 0x3F, taken + 1
        read += taken
        if taken == width and point < len(table) and table[point]:
            point = np.int64(table[point])
            for at in range(width - 1, 0, -1):
                letters[written + at], point = 0x80 | point & 0x3F, point >> 6
            letters[written] = (0xF00 >> width) & 0xFF | point
            written += width
    return written


@inlined
def _hits(words: np.ndarray, size: int, table: Any, probes: np.ndarray) -> Any:
    """Leaves in `probes` the offsets of the marked windows, and returns their count.

    The table is larger than a core's cache, and a short loop with no branch waits for many misses at once.
    """
    window, stride, bits, _, shift = table
    count, kept = max(0, size - 8 * window + stride) // stride, np.uint64(0)
    for at in range(np.uint64(count)):
        probes[at] = _grown(np.uint64(0), words, stride * np.int64(at), window)
    for at in range(np.uint64(count)):
        marked = _is_marked(bits, shift, probes[at])
        probes[kept] = np.uint64(stride) * at
        kept += np.uint64(marked)
    return kept


@inlined
def _holds_run(words: np.ndarray, size: int, table: Any, probes: np.ndarray) -> bool:
    """An entry has 24 bits of a run's head, 12 of its length and 28 of its hash."""
    window, stride, bits, entries, shift = table
    rest = np.uint64(40)
    for hit in range(_hits(words, size, table, probes)):
        probe: Any = np.int64(probes[hit])
        for start in range(max(0, probe - stride + 1), probe + 1):
            head = np.uint64(0)
            for depth in range(min(DEPTH, (size - start) // (8 * window))):
                head = _grown(head, words, start + 8 * window * depth, window)
                if not _is_marked(bits, shift, head):
                    break
                if _is_marked(bits, shift, head * _FINAL):
                    key = head * _FINAL >> rest
                    run = np.searchsorted(entries, key << rest)
                    while run < len(entries) and entries[run] >> rest == key:
                        length = np.int64(entries[run] >> np.uint64(28) & np.uint64(0xFFF))
                        own = entries[run] & np.uint64(0xFFFFFFF)
                        if (
                            8 <= length <= size - start
                            and _run_hash(words, start, length) >> np.uint64(36) == own
                        ):
                            return True
                        run += 1
    return False


@kernel
def search(
    ids: np.ndarray, spans: np.ndarray, tokens: Any, room: Any, folds: np.ndarray, tables: Any
) -> None:
    """Marks in `found` the spans that hold a run. `letters` must fit the longest span's, and eight bytes more."""
    (entries, firsts, spelled), (letters, words, probes, found) = tokens, room
    for span in range(len(spans)):
        size, flags = np.uint64(0), np.uint64(0)
        for token in ids[spans[span, 0] : spans[span, 1]]:
            if token < len(firsts):
                # Eight bytes are copied whatever the token's length. The next token overwrites the excess.
                entry, words[size] = entries[token], firsts[token]
                length = entry >> np.uint64(1) & np.uint64(0xFFFF)
                if length > 8:
                    for at in range(8, np.int64(length), 8):
                        words[np.int64(size) + at] = spelled[np.int64(entry >> np.uint64(17)) + at]
                size, flags = size + length, flags | entry
        count = _fold(letters, np.int64(size), folds) if flags & np.uint64(1) else np.int64(size)
        for table in tables:
            if len(table[3]) and not found[span]:
                found[span] = _holds_run(words, count, table, probes)

"""Splits texts into words and lines, compiled.

The published thresholds were tuned on words as the Penn Treebank has them, so these follow it: punctuation
stands alone, `don't` is `do` and `n't`, and abbreviations, numbers and addresses stay whole.
"""

import functools
import string

import numpy as np

from shardmill.base.compiling import helper, inlined, kernel
from shardmill.filters.scripts import categories

# What a character is. A word's `kinds` are those of its characters together.
SPACE, BREAK, LETTER, UPPER, DIGIT, CONTENT, TERMINAL, QUOTE = (1 << bit for bit in range(8))
LEADS, TRAILS, ALONE, CURRENCY, DASH, JOINS = (1 << bit for bit in range(8, 14))
OPENS_SENTENCE = 1 << 14
WORD = np.dtype([("hash", "<u8"), ("length", "<u4"), ("kinds", "<u4")])
# A line's `start` and `stop` leave out the white space around it, and its `hash` and `length` do not.
LINE = np.dtype([("start", "<i8"), ("stop", "<i8"), ("hash", "<u8"), ("length", "<i8")])
_MIX = np.uint64(0x9E3779B97F4A7C15)
_EDGES = "…,:;!?¿؟¡()[]{}<>_#*&。？！，、；：～·।،۔؛٪—–"
_QUOTES = "'\"”“`‘´’‚„»«「」『』（）〔〕【】《》〈〉"
_TITLES = "Mr Mrs Ms Dr Prof St Mt Jr Gen Gov Sen Rep Rev Adm Messrs Inc Corp Co co Ltd Bros vs Ph.D"
_MONTHS = "Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec"
_STATES = "Ala Ariz Calif Colo Conn Fla Ga Ill Ind Kan Ky La Mass Md Mich Minn Mo Neb Nev Okla Ore Pa Tenn Va Wash Wis"
_UNITS = "km m cm mm nm ft in yd kg g mg lb oz t ha mph kb KB mb MB gb GB tb TB K M G T am pm"


@functools.cache
def character_kinds() -> np.ndarray:
    kinds = np.full(0x110000, CONTENT, np.uint16)
    kinds[0x20000:0x40000] |= LETTER
    names = categories()
    known, classes = kinds[: len(names)], names.astype("S1")
    known[(classes == b"P") | (names == b"Cc")] = 0
    known[(classes == b"L") | (classes == b"M")] |= LETTER
    known[names == b"Lu"] |= UPPER
    known[names == b"Nd"] |= DIGIT
    known[names == b"So"] |= LEADS | TRAILS | ALONE
    known[names == b"Sc"] |= LEADS | CURRENCY
    known[classes == b"Z"] = SPACE
    kinds[_points(string.punctuation)] &= ~np.uint16(CONTENT)
    for characters, kind in [
        ("\t\x1f", SPACE),
        ("\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029", SPACE | BREAK),
        (".!?‼‽⁇⁈⁉。．！？｡؟۔।॥։።፧။។៕", TERMINAL),
        (_EDGES, LEADS | TRAILS),
        (_QUOTES, LEADS | TRAILS | QUOTE),
        ("§%=", LEADS),
        ("…", ALONE),
        ("-–—~", DASH),
        (":<>=/", JOINS),
    ]:
        kinds[_points(characters)] |= kind
    return kinds


def _points(characters: str) -> list[int]:
    return list(map(ord, characters))


def _packed(words: str) -> np.ndarray:
    return np.array([int.from_bytes(word.encode()) for word in words.split()], np.int64)


_ABBREVIATIONS, _UNIT_NAMES = _packed(f"{_TITLES} {_MONTHS} {_STATES}"), _packed(_UNITS)
_CLITICS, _NEGATION = _packed("s S m d re ve ll"), _packed("n't")
_DOT, _COMMA, _APOSTROPHE, _CURLY, _SLASH, _AT, _HYPHEN, _PLUS, _PERCENT, _COLON = _points(".,'’/@-+%:")
_BLANK = ord(" ")
_OPERATORS = tuple(_points("+-*^"))


@helper
def _is_among(points: np.ndarray, start: int, stop: int, names: np.ndarray) -> bool:
    if not 0 < stop - start < 8:
        return False
    value = 0
    for at in range(start, stop):
        value = value << 8 | (_APOSTROPHE if points[at] == _CURLY else min(points[at], 255))
    found = False
    for at in range(len(names)):  # with no early exit, many are compared at a time
        found |= names[at] == value
    return found


@inlined
def _prefix(points: np.ndarray, kinds: np.ndarray, start: int, stop: int) -> int:
    """The length of the word that comes off the front."""
    if kinds[points[start]] & LEADS:
        return 1
    if points[start] == _PLUS:
        return 0 if kinds[points[start + 1]] & DIGIT else 1
    dots = 0
    while start + dots < stop and points[start + dots] == _DOT:
        dots += 1
    return dots if dots > 1 else 0


@helper
def _final_dots(points: np.ndarray, kinds: np.ndarray, start: int, stop: int) -> int:
    dots = 1
    while stop - dots > start and points[stop - dots - 1] == _DOT:
        dots += 1
    before = kinds[points[stop - 2]]
    if dots > 1 or not before & LETTER:
        return dots
    single = stop - start == 2 or points[stop - 3] == _DOT
    initial = single or (before & UPPER and not kinds[points[stop - 3]] & UPPER)
    return 0 if initial or _is_among(points, start, stop - 1, _ABBREVIATIONS) else 1


@inlined
def _suffix(points: np.ndarray, kinds: np.ndarray, start: int, stop: int) -> int:
    """The length of the word that comes off the end."""
    last = points[stop - 1]
    if kinds[last] & TRAILS:
        return 1
    if last == _DOT:
        return _final_dots(points, kinds, start, stop)
    if kinds[last] & CURRENCY or last in (_PERCENT, _PLUS):
        return 1 if kinds[points[stop - 2]] & DIGIT else 0
    if stop - start > 3 and _is_among(points, stop - 3, stop, _NEGATION):
        return 3
    for size in range(1, min(4, stop - start)):
        before = points[stop - size - 1]
        if before in (_APOSTROPHE, _CURLY):
            return size + 1 if _is_among(points, stop - size, stop, _CLITICS) else 0
        if kinds[before] & DIGIT:
            return size if _is_among(points, stop - size, stop, _UNIT_NAMES) else 0
    return 0


@inlined
def _is_address(points: np.ndarray, kinds: np.ndarray, start: int, stop: int) -> bool:
    """A URL, a host or an e-mail address: what comes before the path ends in a dot and small letters."""
    letters = -1
    for at in range(start, stop):
        point, kind = points[at], kinds[points[at]]
        if point == _SLASH and (letters > 1 or (at + 1 < stop and points[at + 1] == _SLASH)):
            return True
        if point == _DOT and at > start and points[at - 1] != _DOT:
            letters = 0
        elif kind & LETTER and not kind & UPPER:
            letters += letters >= 0
        elif kind & (LETTER | DIGIT) or point in (_HYPHEN, _AT, _COLON):
            letters = -1
        else:
            return False
    return letters > 1


@inlined
def _infix(points: np.ndarray, kinds: np.ndarray, at: int, stop: int) -> int:
    """The length of the word at `at` that parts its neighbours."""
    point, kind = points[at], kinds[points[at]]
    size = 1
    while (point == _DOT or kind & DASH) and at + size < stop and points[at + size] == point:
        size += 1
    if kind & ALONE or (point == _DOT and size > 1):
        return size
    if at + size == stop:
        return 0
    before, after = kinds[points[at - 1]], kinds[points[at + size]]
    if point == _DOT:
        parts = before & (LETTER | QUOTE) and not before & UPPER and after & (UPPER | QUOTE)
    elif point == _COMMA:
        parts = before & after & LETTER
    elif before & after & DIGIT:
        parts = size == 1 and point in _OPERATORS
    else:
        parts = kind & (DASH | JOINS) and before & (LETTER | DIGIT) and after & LETTER
    return size if parts else 0


@inlined
def _add(points: np.ndarray, kinds: np.ndarray, start: int, stop: int, words: np.ndarray, count: int) -> int:
    total, seen = np.uint64(0), 0
    for at in range(start, stop):
        total, seen = (total + np.uint64(points[at]) + np.uint64(1)) * _MIX, seen | kinds[points[at]]
    word = words[count]
    word.hash, word.length, word.kinds = total, stop - start, seen
    return count + (stop > start)


@helper
def _split(
    points: np.ndarray, kinds: np.ndarray, start: int, stop: int, words: np.ndarray, count: int
) -> int:
    """Adds the words of a stretch with no space in it, and returns the new count."""
    while stop - start > 1:
        size = _prefix(points, kinds, start, stop)
        if not size or (kinds[points[start]] & QUOTE and _is_among(points, start + 1, stop, _CLITICS)):
            break
        count, start = _add(points, kinds, start, start + size, words, count), start + size
    # Suffixes wait, last first, at the end of `words`.
    waiting = len(words) - 1
    while stop - start > 1:
        size = _suffix(points, kinds, start, stop)
        if not size:
            break
        _add(points, kinds, stop - size, stop, words, waiting)
        waiting, stop = waiting - 1, stop - size
    at = stop if _is_address(points, kinds, start, stop) else start + 1
    while at < stop:
        size = 0 if kinds[points[at]] & (LETTER | DIGIT) else _infix(points, kinds, at, stop)
        if size:
            count = _add(points, kinds, start, at, words, count)
            count = _add(points, kinds, at, at + size, words, count)
            start = at + size
            at = start + 1
        else:
            at += 1
            while at < stop and points[at] == points[at - 1]:
                at += 1
    count = _add(points, kinds, start, stop, words, count)
    for suffix in range(waiting + 1, len(words)):
        words[count], count = words[suffix], count + 1
    return count


@inlined
def _mark_sentences(words: np.ndarray, first: int, stop: int, ended: bool) -> bool:
    """Returns whether a sentence has ended, and no word has opened the next."""
    for at in range(first, stop):
        word = words[at]
        if word.kinds & CONTENT:
            word.kinds, ended = word.kinds | OPENS_SENTENCE * ended, False
        elif word.length == 1 and word.kinds & TERMINAL:
            ended = True
    return ended


@kernel
def split_words(
    points: np.ndarray, bounds: np.ndarray, kinds: np.ndarray, words: np.ndarray, firsts: np.ndarray
) -> None:
    """Each text is followed by a line feed. `words` has room for a word at every character, and two more."""
    count, one = np.int64(0), np.uint64(1)
    for text in range(len(bounds) - 1):
        at, end, ended = np.uint64(bounds[text]), np.uint64(bounds[text + 1]), True
        while at < end:
            start, total, seen = at, np.uint64(0), 0
            while kinds[points[at]] & LETTER:
                total = (total + np.uint64(points[at]) + one) * _MIX
                seen, at = seen | kinds[points[at]], at + one
            first, stop = count, np.int64(at)
            word = words[count]
            word.hash, word.length, word.kinds = total, at - start, seen
            # Most stretches are letters alone, or letters and one mark.
            if kinds[points[at]] & SPACE:
                word.kinds |= OPENS_SENTENCE * ended
                count, ended = count + (at > start), ended & (at == start)
            else:
                while not kinds[points[at]] & SPACE:
                    at += one
                if np.int64(start) < stop == np.int64(at) - 1 and _suffix(
                    points, kinds, np.int64(start), stop + 1
                ):
                    count = _add(points, kinds, stop, stop + 1, words, count + 1)
                else:
                    count = _split(points, kinds, np.int64(start), np.int64(at), words, count)
                ended = _mark_sentences(words, first, count, ended)
            ended |= kinds[points[at]] & BREAK != 0
            at += one
            while at < end and points[at] == _BLANK:
                at += one
        firsts[text + 1] = count


@kernel
def split_lines(
    points: np.ndarray, bounds: np.ndarray, kinds: np.ndarray, lines: np.ndarray, firsts: np.ndarray
) -> None:
    """As `str.splitlines` does."""
    count = 0
    for text in range(len(bounds) - 1):
        start, end = bounds[text], bounds[text + 1] - 1
        while start < end:
            at, total = np.uint64(start), np.uint64(0)
            while not kinds[points[at]] & BREAK:
                total, at = (total >> np.uint64(32) ^ total ^ np.uint64(points[at])) * _MIX, at + np.uint64(1)
            line, stop = lines[count], np.int64(at)
            line.hash, line.length = total, stop - start
            following = stop + 1 + (points[stop] == 13 and points[stop + 1] == 10)
            while start < stop and kinds[points[start]] & SPACE:
                start += 1
            while start < stop and kinds[points[stop - 1]] & SPACE:
                stop -= 1
            line.start, line.stop = start, stop
            count, start = count + 1, following
        firsts[text + 1] = count


@kernel
def count_repeats(lines: np.ndarray, firsts: np.ndarray, slots: np.ndarray, counts: np.ndarray) -> None:
    """A slot holds a line's place in its text, from 1. `slots` has room for eight times a text's lines."""
    for text in range(len(firsts) - 1):
        own, bits = lines[firsts[text] : firsts[text + 1]], 1
        while 1 << bits < 4 * len(own):
            bits += 1
        slots[: 1 << bits] = 0
        for number in range(len(own)):
            line = own[number]
            if line.start < line.stop:
                at = np.int64(line.hash * _MIX >> np.uint64(64 - bits))
                while slots[at] and own[np.int64(slots[at]) - 1].hash != line.hash:
                    at = (at + 1) & ((1 << bits) - 1)
                counts[0, text] += 1
                counts[1, text] += slots[at] != 0
                counts[2, text] += line.length * (slots[at] != 0)
                slots[at] = number + 1

"""C4's rules: Raffel et al. 2020, "Exploring the Limits of Transfer Learning", section 2.2.

Its list of bad words and its removal of repeated three-sentence spans are left out, as FineWeb left them out.
"""

import functools
import itertools
from typing import Any

import numpy as np

from shardmill.base.compiling import helper, kernel
from shardmill.filters.texts import Texts
from shardmill.filters.words import DIGIT, OPENS_SENTENCE, SPACE, character_kinds
from shardmill.recipe.filters import C4, C4Lines

ENGLISH = True
REWRITING = {"lines"}
_LOREM, _JAVASCRIPT, _POLICY, _CURLY = 1, 2, 4, 8
_POLICIES = (
    "terms of use",
    "privacy policy",
    "cookie policy",
    "uses cookies",
    "use of cookies",
    "use cookies",
)
_PHRASES = {"lorem ipsum": _LOREM, "javascript": _JAVASCRIPT} | dict.fromkeys(_POLICIES, _POLICY)
# Each phrase's last eight letters as a number, then the earlier ones and a mask for them, and what it means.
_ENDS, _HEADS, _MASKS, _MEANINGS = (
    np.array(column, np.uint64)
    for column in zip(
        *(
            (*divmod(int.from_bytes(phrase.encode()), 1 << 64)[::-1], 256 ** (len(phrase) - 8) - 1, meaning)
            for phrase, meaning in _PHRASES.items()
        ),
        strict=True,
    )
)
_MAY_END = np.bincount(_ENDS.astype(np.uint16), minlength=1 << 16) > 0  # by the last two letters
_EDIT, _NEEDED = (np.array(list(map(ord, mark))) for mark in ("[edit]", "[citation needed]"))
_ENDINGS = tuple(map(ord, ".?!\"'"))
_DOT, _OPEN, _CLOSE, _BRACE, _LINE_FEED = map(ord, ".[]{\n")


def rewrite(texts: Texts, options: C4) -> Texts:
    return _cleaned(texts, options.lines)[0]


def measure(texts: Texts, options: C4) -> dict[str, np.ndarray]:
    cleaned, counts = _cleaned(texts, options.lines)
    sentences = cleaned.words.sum(cleaned.words["kinds"] & OPENS_SENTENCE != 0)
    return {
        "lorem_ipsum": counts[0],
        "curly_brackets": counts[1],
        "sentences": sentences,
        "left": cleaned.lengths,
    }


@functools.cache
def _spaces_and_digits() -> tuple[np.ndarray, np.ndarray]:
    return character_kinds() & SPACE != 0, character_kinds() & DIGIT != 0


def _cleaned(texts: Texts, rules: C4Lines) -> tuple[Texts, np.ndarray]:
    if rules not in texts.shared:
        lines = texts.lines
        kept, bounds = np.empty(len(texts.points), np.uint32), np.zeros(len(texts) + 1, np.int64)
        counts = np.zeros((2, len(texts)), np.int64)
        unwanted = _JAVASCRIPT * rules.javascript | _POLICY * rules.policies
        settings = (
            rules.fewest_words,
            rules.longest_word,
            rules.citations,
            rules.terminal_punctuation,
            unwanted,
        )
        _keep_lines(
            texts.points, lines.values, lines.firsts, *_spaces_and_digits(), settings, (kept, bounds, counts)
        )
        joined = str(kept[: bounds[-1]].data, "utf-32-le", "surrogatepass")
        strings = [joined[start:stop].strip() for start, stop in itertools.pairwise(bounds.tolist())]
        texts.shared[rules] = Texts(strings), counts
    return texts.shared[rules]


@kernel
def _keep_lines(
    points: np.ndarray,
    lines: np.ndarray,
    firsts: np.ndarray,
    spaces: np.ndarray,
    digits: np.ndarray,
    settings: Any,
    results: Any,
) -> None:
    (fewest, longest, citations, terminal, unwanted), (kept, bounds, counts) = settings, results
    size = 0
    for text in range(len(firsts) - 1):
        for place in lines[firsts[text] : firsts[text + 1]]:
            line = points[place.start : place.stop]
            if not _has_fit_words(line, spaces, fewest, longest):
                continue
            copy = kept[size : size + _copy(line, kept[size:], digits, citations)]
            if terminal and not _ends_sentence(copy):
                continue
            found = _phrases_in(copy)
            counts[0, text] += found & _LOREM != 0
            counts[1, text] += found & _CURLY != 0 and not found & unwanted & _JAVASCRIPT
            if not found & unwanted:
                kept[size + len(copy)] = _LINE_FEED
                size += len(copy) + 1
        bounds[text + 1] = size


@helper
def _has_fit_words(line: np.ndarray, spaces: np.ndarray, fewest: int, longest: int) -> bool:
    words = run = 0
    for point in line:
        run = 0 if spaces[point] else run + 1
        words += run == 1
        if run > longest:
            return False
        if words >= fewest and len(line) <= longest:
            break
    return words >= fewest


@helper
def _copy(line: np.ndarray, target: np.ndarray, digits: np.ndarray, without_citations: bool) -> int:
    brackets = False
    for at in range(len(line)):
        target[at], brackets = line[at], brackets | (line[at] == _OPEN)
    if not (brackets and without_citations):
        return len(line)
    at = size = 0
    while at < len(line):
        skipped = _citation(line[at:], digits) if line[at] == _OPEN else 0
        if skipped:
            at += skipped
        else:
            target[size], size, at = line[at], size + 1, at + 1
    return size


@helper
def _citation(rest: np.ndarray, digits: np.ndarray) -> int:
    """The length of the mark that `rest` starts with, or 0."""
    at = 1
    while at < len(rest) and digits[rest[at]]:
        at += 1
    if at < len(rest) and rest[at] == _CLOSE:
        return at + 1
    for mark in (_EDIT, _NEEDED):
        same = 0
        while same < min(len(mark), len(rest)) and rest[same] == mark[same]:
            same += 1
        if same == len(mark):
            return same
    return 0


@helper
def _ends_sentence(line: np.ndarray) -> bool:
    ellipsis = len(line) > 2 and line[-1] == _DOT and line[-2] == _DOT and line[-3] == _DOT
    return len(line) > 0 and line[-1] in _ENDINGS and not ellipsis


@helper
def _phrases_in(line: np.ndarray) -> int:
    found, head, end, byte = 0, np.uint64(0), np.uint64(0), np.uint64(8)
    for point in line:
        head = head << byte | end >> np.uint64(56)
        end = end << byte | np.uint64(min(point, 255) | 32 * (65 <= point <= 90))
        found |= _CURLY * (point == _BRACE)
        if _MAY_END[end & np.uint64(0xFFFF)]:
            for at in range(len(_ENDS)):
                if end == _ENDS[at] and head & _MASKS[at] == _HEADS[at]:
                    found |= np.int64(_MEANINGS[at])
    return found

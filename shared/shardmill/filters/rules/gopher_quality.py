"""The quality rules of MassiveText: Rae et al. 2021, "Scaling Language Models", appendix A.1.1."""

import functools
from typing import Any

import numpy as np

from shardmill.base.compiling import helper, kernel
from shardmill.filters.stop_words import STOP_WORDS
from shardmill.filters.texts import Texts, share
from shardmill.filters.words import CONTENT, LETTER
from shardmill.recipe.filters import GopherQuality

ENGLISH = True
_BULLETS = tuple(map(ord, "•-"))
_DOT, _ELLIPSIS, _HASH = map(ord, ".…#")


def measure(texts: Texts, options: GopherQuality) -> dict[str, np.ndarray]:
    words, lines, lists = texts.words, texts.lines, options.stop_words and (options.stop_words,)
    hashes, slots, languages = _stop_words(lists or (STOP_WORDS["en"], *STOP_WORDS.values()))
    of_words, of_lines = np.zeros((len(texts), 3), np.int64), np.zeros((len(texts), 4), np.int64)
    found = np.zeros((len(texts), languages.shape[1]), np.uint32)
    room = hashes.copy(), np.full(len(hashes), -1), np.empty(len(hashes) + 1, np.uint32)
    _count_words(words.values, words.firsts, (CONTENT, LETTER), of_words)
    _count_stop_words(words.values, words.firsts, slots, languages, room, found)
    _count_marks(texts.points, texts.bounds, lines.values, lines.firsts, of_lines)
    count, length, alphabetic = of_words.T
    # A text with half of the English stop words is English. Any other gets those of the language that fits best.
    stop_words = np.where(found[:, 0] >= languages[:, 0].sum() // 2, found[:, 0], found.max(1))
    hashes, ellipses, bullet_lines, ellipsis_lines = of_lines.T
    return {
        "words": count,
        "word_length": share(length, count),
        "hashes": share(hashes, words.counts),
        "ellipses": share(ellipses, words.counts),
        "bullet_lines": share(bullet_lines, lines.counts),
        "ellipsis_lines": share(ellipsis_lines, lines.counts),
        "alphabetic_words": share(alphabetic, words.counts),
        "stop_words": stop_words,
    }


@functools.cache
def _stop_words(lists: tuple[tuple[str, ...], ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The words' hashes from place 1, a hash table of those places, and for each, which lists have the word."""
    words = Texts([" ".join(each) for each in lists]).words
    distinct, places = np.unique(words["hash"], return_inverse=True)
    languages = np.zeros((len(distinct) + 1, len(lists)), np.uint32)
    languages[places + 1, np.arange(len(lists)).repeat(words.counts)] = 1
    slots = np.zeros(32 << len(distinct).bit_length(), np.uint32)
    for place, value in enumerate(distinct.tolist(), 1):
        at = (value >> 32) % len(slots)
        while slots[at]:
            at = (at + 1) % len(slots)
        slots[at] = place
    return np.append(np.uint64(0), distinct), slots, languages


@kernel
def _count_words(words: np.ndarray, firsts: np.ndarray, kinds: tuple[int, int], counts: np.ndarray) -> None:
    """For each text: the words that are no punctuation, their length, and those with a letter."""
    content, letter = kinds
    for text in range(len(firsts) - 1):
        count = length = alphabetic = 0
        for word in words[firsts[text] : firsts[text + 1]]:
            is_proper = word.kinds & content != 0
            count, length = count + is_proper, length + word.length * is_proper
            alphabetic += word.kinds & letter != 0
        counts[text, 0], counts[text, 1], counts[text, 2] = count, length, alphabetic


@kernel
def _count_stop_words(
    words: np.ndarray,
    firsts: np.ndarray,
    slots: np.ndarray,
    languages: np.ndarray,
    room: Any,
    found: np.ndarray,
) -> None:
    """For each text, the distinct words of each list. Any other word has place 0, so that it takes no other branch."""
    (hashes, last_seen, places), last = room, np.uint64(len(slots) - 1)
    for text in range(len(firsts) - 1):
        count = np.uint64(0)
        for word in words[firsts[text] : firsts[text + 1]]:
            hashes[0], at = word.hash, word.hash >> np.uint64(32) & last
            while hashes[slots[at]] != word.hash:
                at = (at + np.uint64(1)) & last
            places[count] = place = slots[at]
            count += np.uint64(last_seen[place] != text)
            last_seen[place] = text
        for place in places[:count]:
            for language in range(languages.shape[1]):
                found[text, language] += languages[place, language]


@kernel
def _count_marks(
    points: np.ndarray, bounds: np.ndarray, lines: np.ndarray, firsts: np.ndarray, counts: np.ndarray
) -> None:
    """For each text: hash signs, ellipses, and the lines that open with a bullet or end in an ellipsis."""
    for text in range(len(firsts) - 1):
        counts[text, 0], counts[text, 1] = _hashes_and_ellipses(points[bounds[text] : bounds[text + 1]])
        for place in lines[firsts[text] : firsts[text + 1]]:
            if place.start < place.stop:
                line = points[place.start : place.stop]
                counts[text, 2] += line[0] in _BULLETS
                has_dots = len(line) > 2 and line[-3] == _DOT and line[-2] == _DOT and line[-1] == _DOT
                counts[text, 3] += has_dots or line[-1] == _ELLIPSIS


@helper
def _hashes_and_ellipses(text: np.ndarray) -> tuple[int, int]:
    """The first loop takes many characters at a time. Few texts need the second."""
    hashes = ellipses = pairs = dots = 0
    following = text[1:]
    for at in range(len(following)):
        hashes += text[at] == _HASH
        ellipses += text[at] == _ELLIPSIS
        pairs += (text[at] == _DOT) & (following[at] == _DOT)
    for point in text[: len(text) * (pairs > 1)]:
        dots = (dots + 1) * (point == _DOT)
        if dots == 3:
            ellipses, dots = ellipses + 1, 0
    return hashes, ellipses

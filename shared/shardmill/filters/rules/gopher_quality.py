"""The quality rules of MassiveText: Rae et al. 2021, "Scaling Language Models", appendix A.1.1."""

import functools

import numpy as np

from shardmill.base.compiling import kernel
from shardmill.filters.duplicates import is_in
from shardmill.filters.stop_words import STOP_WORDS
from shardmill.filters.texts import Items, Texts, share
from shardmill.filters.words import CONTENT, LETTER
from shardmill.recipe.filters import GopherQuality

ENGLISH = True
_BULLETS = tuple(map(ord, "•-"))
_DOT, _ELLIPSIS, _HASH = map(ord, ".…#")


def measure(texts: Texts, options: GopherQuality) -> dict[str, np.ndarray]:
    words, lines, wanted = texts.words, texts.lines, _hashes_of(options.stop_words or STOP_WORDS["en"])
    of_words, of_lines = np.zeros((2, len(texts), 4), np.int64)
    _count_words(words.values, words.firsts, (CONTENT, LETTER), wanted, np.full(len(wanted), -1), of_words)
    _count_marks(texts.points, lines.values, lines.firsts, of_lines)
    count, length, alphabetic, stop_words = of_words.T
    if not options.stop_words:
        stop_words = np.maximum(stop_words, _in_any_language(words, stop_words < len(wanted) // 2))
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
def _hashes_of(words: tuple[str, ...]) -> np.ndarray:
    return np.unique(Texts(list(words)).words["hash"])


@functools.cache
def _languages() -> tuple[np.ndarray, np.ndarray]:
    """The sorted hashes of all stop words, and for each, which languages have it."""
    own = [_hashes_of(words) for words in STOP_WORDS.values()]
    hashes = np.unique(np.concatenate(own))
    return hashes, np.column_stack([np.isin(hashes, each) for each in own]).astype(np.uint8)


def _in_any_language(words: Items, wanted: np.ndarray) -> np.ndarray:
    """For each wanted text, the most stop words that it has of one language."""
    (hashes, languages), chosen = _languages(), np.repeat(wanted, words.counts)
    found, owners = words["hash"][chosen], np.repeat(np.flatnonzero(wanted), words.counts[wanted])
    known = is_in(found, hashes)
    pairs = np.unique(owners[known] * len(hashes) + np.searchsorted(hashes, found[known]))
    counts = np.zeros((len(wanted), languages.shape[1]), np.uint8)
    np.add.at(counts, pairs // len(hashes), languages[pairs % len(hashes)])
    return counts.max(1)


@kernel
def _count_words(
    words: np.ndarray,
    firsts: np.ndarray,
    kinds: tuple[int, int],
    stop_words: np.ndarray,
    last_seen: np.ndarray,
    counts: np.ndarray,
) -> None:
    """For each text: the words that are no punctuation, their length, those with a letter, distinct stop words."""
    (content, letter), top, one = kinds, np.uint64(58), np.uint64(1)
    openings = np.uint64(0)  # a bit for the first six bits of each stop word's hash
    for stop_word in stop_words:
        openings |= one << (stop_word >> top)
    for text in range(len(firsts) - 1):
        count = length = alphabetic = found = 0
        for word in words[firsts[text] : firsts[text + 1]]:
            is_proper = word.kinds & content != 0
            count, length = count + is_proper, length + word.length * is_proper
            alphabetic += word.kinds & letter != 0
            if openings >> (word.hash >> top) & one:
                for at in range(len(stop_words)):
                    if stop_words[at] == word.hash and last_seen[at] != text:
                        found, last_seen[at] = found + 1, text
        own = counts[text]
        own[0], own[1], own[2], own[3] = count, length, alphabetic, found


@kernel
def _count_marks(points: np.ndarray, lines: np.ndarray, firsts: np.ndarray, counts: np.ndarray) -> None:
    """For each text: hash signs, ellipses, and the lines that open with a bullet or end in an ellipsis."""
    for text in range(len(firsts) - 1):
        hashes = ellipses = bullet_lines = ellipsis_lines = 0
        for place in lines[firsts[text] : firsts[text + 1]]:
            if place.start == place.stop:
                continue
            line, dots = points[place.start : place.stop], 0
            for point in line:
                dots = (dots + 1) * (point == _DOT)
                hashes += point == _HASH
                ellipses += point == _ELLIPSIS or (dots > 2 and dots % 3 == 0)
            bullet_lines += line[0] in _BULLETS
            ellipsis_lines += dots > 2 or line[-1] == _ELLIPSIS
        own = counts[text]
        own[0], own[1], own[2], own[3] = hashes, ellipses, bullet_lines, ellipsis_lines

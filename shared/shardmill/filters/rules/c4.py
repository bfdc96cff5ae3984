"""C4's rules: Raffel et al. 2020, "Exploring the Limits of Transfer Learning", section 2.2.

Its list of bad words and its removal of repeated three-sentence spans are left out, as FineWeb left them out.
"""

import re

import numpy as np

from shardmill.filters.texts import Texts
from shardmill.filters.words import OPENS_SENTENCE
from shardmill.recipe.filters import C4, C4Lines

ENGLISH = True
REWRITING = {"lines"}
_LOREM, _JAVASCRIPT, _CURLY = b"lorem ipsum", b"javascript", b"{"
_POLICIES = (
    b"terms of use",
    b"privacy policy",
    b"cookie policy",
    b"uses cookies",
    b"use of cookies",
    b"use cookies",
)
# Most texts have none of these, and then no line needs a search.
_SIGNS = (_LOREM, _JAVASCRIPT, _CURLY, b"terms of use", b"privacy policy", b"cookie")
_CITATION = re.compile(r"\[(?:\d*|edit|citation needed)]")


def rewrite(texts: Texts, options: C4) -> Texts:
    return _cleaned(texts, options.lines)[0]


def measure(texts: Texts, options: C4) -> dict[str, np.ndarray]:
    cleaned, (lorem, curly) = _cleaned(texts, options.lines)
    sentences = cleaned.words.sum(cleaned.words["kinds"] & OPENS_SENTENCE != 0)
    return {"lorem_ipsum": lorem, "curly_brackets": curly, "sentences": sentences, "left": cleaned.lengths}


def _cleaned(texts: Texts, rules: C4Lines) -> tuple[Texts, np.ndarray]:
    if rules not in texts.shared:
        found = [_without_boilerplate(_proper_lines(text, rules), rules) for text in texts.strings]
        counts = np.array([counts for _, *counts in found], np.int64).reshape(-1, 2)
        texts.shared[rules] = Texts([text.strip() for text, *_ in found]), counts.T
    return texts.shared[rules]


def _proper_lines(text: str, rules: C4Lines) -> list[str]:
    """Those that have the shape of prose, without their citation marks."""
    fewest, longest = rules.fewest_words, rules.longest_word
    lines = [
        line
        for line in map(str.strip, text.splitlines())
        if len(line.split(None, fewest)) >= fewest
        and (len(line) <= longest or max(map(len, line.split())) <= longest)
    ]
    if rules.citations and "[" in text:
        lines = [_CITATION.sub("", line) for line in lines]
    if rules.terminal_punctuation:
        lines = [line for line in lines if line.endswith(tuple(".?!\"'")) and not line.endswith("...")]
    return lines


def _without_boilerplate(lines: list[str], rules: C4Lines) -> tuple[str, int, int]:
    """The text that stays, and how many lines have a placeholder, and a curly bracket."""
    text = "\n".join(lines)
    lower = text.encode(errors="surrogatepass").lower()
    if not any(sign in lower for sign in _SIGNS):
        return text, 0, 0
    kept, lorem, curly = [], 0, 0
    for line, own in zip(lines, lower.split(b"\n"), strict=True):
        is_script = rules.javascript and _JAVASCRIPT in own
        lorem, curly = lorem + (_LOREM in own), curly + (_CURLY in own and not is_script)
        if not is_script and not (rules.policies and any(phrase in own for phrase in _POLICIES)):
            kept.append(line)
    return "\n".join(kept), lorem, curly

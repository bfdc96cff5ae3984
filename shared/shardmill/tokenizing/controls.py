"""Control tokens, and the escape that keeps their spelling in users' text from being read as them.

An escape stands for a string's first character, and is made of letters and digits so that it passes
through a template's filters. It holds a random part that no input can know, and never reaches the ids.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from shardmill.base.patterns import lazy_pattern

NONCE = f"q{secrets.token_hex(8)}"
_ESCAPE = lazy_pattern(f"{NONCE}([0-9a-f]{{6}})", re.IGNORECASE)
_BARRED = lazy_pattern(r"<[|｜].+[|｜]>")
_MARKUP = lazy_pattern(r"[^\w\s].*[^\W\d_].*[^\w\s]")


def control_tokens(added: Mapping[int, Any], named: Mapping[str, int], template: str) -> dict[str, int]:
    """The named tokens, and added tokens that are special, of the form `<|name|>`, or markup in the template.

    Others, such as runs of spaces and added words, are ordinary vocabulary.
    """
    return {
        token.content: number
        for number, token in added.items()
        if token.special
        or _BARRED.fullmatch(token.content)
        or (_MARKUP.fullmatch(token.content) and token.content in template)
    } | dict(named)


def template_tokens(controls: Iterable[str], named: Mapping[str, str], template: str) -> list[str]:
    """Those that it spells, takes from a variable such as `eos_token`, or may build from a role's name."""
    written = {text for name, text in named.items() if f"{name}_token" in template}
    if "role" in template:
        written.update(f"<|{role}|>" for role in ("system", "user", "assistant", "tool"))
    return [text for text in controls if text in written or text in template]


class Strings:
    """A set of strings to find, longest first, or to escape."""

    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = sorted(set(strings))
        self._firsts = sorted({string[0] for string in self.strings})

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(_tree(self.strings) if self.strings else "(?!)")

    @cached_property
    def _starts(self) -> re.Pattern[str]:
        return re.compile(f"(?={self.pattern.pattern}).", re.DOTALL)

    def occur_in(self, text: str) -> bool:
        for first in self._firsts:  # finding a character is far quicker than the pattern's search
            if first in text:
                return self.pattern.search(text) is not None
        return False

    def escape(self, text: str) -> str:
        if self.occur_in(text):
            return self._starts.sub(lambda found: f"{NONCE}{ord(found[0]):06x}", text)
        return text


_STARTS = ("<s>", "<bos>", "<|startoftext|>", "<|begin_of_text|>", "<|im_start|>", "<｜begin▁of▁sentence｜>")
_ENDS = ("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<｜end▁of▁sentence｜>")
_TURN = lazy_pattern(r"\s*<\|im_start\|>(system|user|assistant)\b")


class EdgeMarkers:
    """Texts are often saved with some tokenizer's BOS or EOS, which would be trained as letters."""

    def __init__(self, named: Mapping[str, str], allowed: Iterable[str] = (), eos: bool = True) -> None:
        """`allowed` markers become tokens, so they stay. So do end markers, if no `eos` takes their place."""
        own = {key: [named[key]] if named.get(key, "").strip() else [] for key in ("bos", "eos")}
        # GPT-2's EOS is its BOS too.
        self._starts = tuple(sorted({*_STARTS, "<|endoftext|>", *own["bos"]}.difference(allowed)))
        self._ends = tuple(sorted({*_ENDS, *own["eos"]}.difference(allowed))) if eos else ()
        starts, ends = (_tree(list(markers)) if markers else "(?!)" for markers in (self._starts, self._ends))
        self._opening = re.compile(rf"(?:\s*{starts})+ ?\n?")
        self._seam = re.compile(rf"{ends}(\s*){starts}")

    def strip(self, text: str, start: bool = True, end: bool = True) -> str:
        """A marker within the text stays, except between the parts of a text that markers wrap part by part."""
        opens = start and text.startswith(self._starts)
        closes = end and text[-64:].rstrip().endswith(self._ends)
        if not (opens or closes) or _TURN.match(text):
            return text
        if not opens and text.count("<s>") == text.count("</s>") and text.rstrip().endswith("</s>"):
            return text  # struck-out words in HTML
        stop = len(text.rstrip()) if closes else len(text)
        while closes and (marker := next((m for m in self._ends if text.endswith(m, 0, stop)), None)):
            stop -= len(marker)
            while stop and text[stop - 1].isspace():
                stop -= 1
        text = text[:stop]
        if opens and (opening := self._opening.match(text)):
            text = text[opening.end() :]
        return self._seam.sub(lambda seam: seam[1] or "\n", text) if opens and closes else text


def unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)


def _tree(strings: list[str]) -> str:
    """An alternation with shared prefixes factored out, since a tokenizer may have thousands of controls."""
    if len(strings) == 1:
        return re.escape(strings[0])
    rests: dict[str, list[str]] = {}
    for string in filter(None, strings):
        rests.setdefault(string[0], []).append(string[1:])
    branches = [re.escape(first) + _tree(rest) for first, rest in rests.items()]
    if "" in strings:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"

"""Looks for a record's text in decoded text by its letters alone, since templates and tokenizers respell the rest."""

import contextlib
import json
import re
import unicodedata
from collections.abc import Sequence
from typing import TypeVar

from shardmill.checks.fidelity.reference import Reference

TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,20}\]"
# What a reader or a template may remove or respell inside a string. The text between must survive.
_BREAK = re.compile(
    rf"{TAG}|(?:^|(?<=\s))(?:[Hh]uman|[Aa]ssistant|[Uu]ser|[Ss]ystem|[A-Z ]{{1,17}}):|[\x00-\x1f\"'\\<>&]"
)
THOUGHT = re.compile(r"\A(?:.*</think>|\s*<think>.*)|<think>.*?</think>", re.DOTALL)
_NOT_LETTERS = re.compile(r"[\W_]+")
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")
# A shorter stretch of letters says nothing: it may be a key of a call, or stand in a reply by chance.
TELLING = 10
# Each search may pass over the whole document, so a long conversation's strings are sampled.
MOST_STRINGS = 200
Item = TypeVar("Item")


def sampled(items: Sequence[Item]) -> Sequence[Item]:
    """Evenly spread from the last. The step is odd, so that both speakers have their turn."""
    return items if len(items) <= MOST_STRINGS else items[:: -(len(items) // MOST_STRINGS + 1 | 1)]


def holds(letters: str, text: str, reference: Reference) -> bool:
    if letters_of(text) in letters:
        return True
    parts = [part for part in _BREAK.split(text) if letters_of(part)]
    lost = [
        part for part in parts if letters_of(part) not in letters and _kept(part, reference) not in letters
    ]
    return not lost or (len(lost) < len(parts) and max(len(letters_of(part)) for part in lost) <= TELLING)


def letters_of(text: str) -> str:
    return _NOT_LETTERS.sub("", unicodedata.normalize("NFKC", text).casefold())


def _kept(text: str, reference: Reference) -> str:
    return letters_of(reference.round_trip(text))


def searchable(decoded: str) -> str:
    """Its letters, and its letters with JSON's escapes undone."""
    plain = decoded
    with contextlib.suppress(ValueError):
        plain = _ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), decoded)
    return letters_of(decoded) + ("" if plain == decoded else f" {letters_of(plain)}")

"""Continuous text, such as a book, is read as passages that are tokenized apart and join up again."""

from shardmill.base.lock import PinnedFile

CONTINUOUS = "none"  # as a `separator`


class Passage(str):
    """Only a file's first passage gets a BOS, and only its last an EOS."""

    lead: str  # the few characters before it, which decide how its first word is tokenized
    last: bool

    def __new__(cls, text: str, lead: str = "", last: bool = False) -> "Passage":
        passage = super().__new__(cls, text)
        passage.lead, passage.last = lead, last
        return passage

    def with_text(self, text: str) -> "Passage":
        return Passage(text, self.lead, self.last)


def is_continuous(pin: PinnedFile) -> bool:
    """Whether the file's documents are passages. Two equal ones are then no duplicates."""
    return pin.detected.get("separator") == CONTINUOUS

"""Text for messages, terminals and Markdown, in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardmill.base.patterns import lazy_pattern

# An underscore inside a word is not markup, and names are full of them.
_MARKUP = lazy_pattern(r"[\\`*\[\]|#~!$]|(?<![^\W_])_|_(?![^\W_])")
_CODE = lazy_pattern(r"(`[^`\n]+`)")
_NUMBER = lazy_pattern(r"[-+~\d,.%]*( [kMGT]?B)?")


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def without_empty_columns(self) -> "Table":
        shown = [at for at in range(len(self.header)) if any(row[at] != "" for row in self.rows)]
        return Table([self.header[at] for at in shown], [[row[at] for at in shown] for row in self.rows])

    def cells(self) -> list[list[str]]:
        """Whole numbers get separators."""
        return [[f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in self.rows]

    def numeric(self) -> list[bool]:
        """Which columns hold only numbers, and so are aligned right."""
        cells = self.cells()
        return [all(_NUMBER.fullmatch(row[at]) for row in cells) for at in range(len(self.header))]


def printable(text: str) -> str:
    """Shows control characters, terminal escapes among them, as escapes. Line feeds stay."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def plain(text: object) -> str:
    """One line that renders as exactly this text."""
    line = _MARKUP.sub(r"\\\g<0>", printable(" ".join(str(text).split())))
    return line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def prose(text: str) -> str:
    """A message as Markdown. What it quotes in backticks is code, and the rest is text."""

    def escaped(part: str) -> str:
        return re.sub(r"\S(.*\S)?", lambda words: plain(words[0]), part, flags=re.DOTALL)

    parts = _CODE.split(text)
    return "".join(printable(part) if at % 2 else escaped(part) for at, part in enumerate(parts)).replace(
        "\n", " "
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """In Markdown."""
    whole = Table(header, list(rows))
    lines = [
        [title[:1].upper() + title[1:] for title in header],
        ["---:" if right else "---" for right in whole.numeric()],
        *(map(plain, row) for row in whole.cells()),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def bullets(lines: Iterable[str]) -> str:
    """Messages as a list in Markdown."""
    return "\n".join(f"- {prose(line)}" for line in lines)


def reason_bullets(counts: Table) -> str:
    return bullets(f"{label}: {why}" if why else str(label) for label, why in counts.rows)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def reasons(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in counts.items())


def listed(names: Sequence[object], shown: int) -> str:
    more = len(names) - shown
    return ", ".join(map(str, names[:shown])) + (f" and {more:,} more" if more > 0 else "")


def nearest(word: str, choices: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean `{close[0]}`?" if close else ""

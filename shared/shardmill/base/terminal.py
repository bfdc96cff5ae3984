"""Terminal output in which users' text stays text, and a build's progress on standard error."""

import json
import os
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Iterable, Sequence

from shardmill.base.display import Table, printable
from shardmill.base.models import json_bytes
from shardmill.base.progress import Progress

STYLES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33"}
WIDEST = 100  # columns


def in_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def styled(text: str, style: str | None = None) -> str:
    text = printable(text)
    return f"\x1b[{STYLES[style]}m{text}\x1b[0m" if style and in_colour() else text


def show(text: str = "", style: str | None = None) -> None:
    show_parts((text, style))


def show_parts(*parts: tuple[str, str | None]) -> None:
    """One line in several styles. What the terminal's encoding lacks is shown as an escape."""
    line, encoding = "".join(styled(*part) for part in parts), sys.stdout.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding))


def show_json(value: object) -> None:
    """In ASCII, since JSON would let the controls above U+007E through."""
    escaped = re.sub(r"[^\n -~]+", lambda found: json.dumps(found[0])[1:-1], json_bytes(value).decode())
    sys.stdout.write(escaped)


def width() -> int:
    return max(40, min(WIDEST, shutil.get_terminal_size((WIDEST, 24)).columns))


def show_wrapped(text: str, style: str | None = None, margin: str = "") -> None:
    """`margin` starts the first line, and the others are indented past it."""
    lines = textwrap.wrap(
        printable(text), max(30, width() - len(margin)), break_long_words=False, break_on_hyphens=False
    )
    for number, line in enumerate(lines or [""]):
        show(((" " * len(margin) if number else margin) + line).rstrip(), style)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Leaves out empty columns, and never wraps or shortens a cell."""
    table = Table(header, list(rows)).without_empty_columns()
    lines = [list(map(printable, line)) for line in (table.header, *table.cells())]
    columns = [
        [cell.rjust(size) if right else cell.ljust(size) for cell in column]
        for column, right in zip(zip(*lines, strict=True), table.numeric(), strict=True)
        for size in [max(map(len, column))]
    ]
    for number, line in enumerate(zip(*columns, strict=True)):
        show("  " + "  ".join(line).rstrip(), None if number else "dim")


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.{int(unit != 'B' and size < 99.95)}f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


BAR = 20


class TerminalProgress(Progress):
    def __init__(self) -> None:
        super().__init__()
        self._live = sys.stderr.isatty()
        self._shown = 0.0 if self._live else self.started

    def advanced(self, lane: str) -> None:
        # In a log, a line is for a build that has some way to go.
        if time.monotonic() - self._shown >= (0.1 if self._live else 10) and (
            self._live or self.fraction < 1
        ):
            self._shown, filled = time.monotonic(), round(BAR * self.fraction)
            bar = f"[{'#' * filled}{'-' * (BAR - filled)}] " if self._live else ""
            self._line(f"{bar}{self.fraction:.0%} {self.status()} ({lane})")

    def stage(self, text: str) -> None:
        if self._live:
            self._line(f"{text}...")

    def say(self, text: str) -> None:
        self.close()
        print(printable(text), file=sys.stderr)

    def close(self) -> None:
        if self._live:
            self._line("")

    def _line(self, text: str) -> None:
        line = f"\r\x1b[K{text[: shutil.get_terminal_size().columns - 1]}" if self._live else f"{text}\n"
        print(line, end="", file=sys.stderr, flush=True)

"""A set's five charts, as inline SVG. Text becomes markup only through `tag`, which escapes it.

Horizontal positions are shares of the width and vertical ones are pixels, so text keeps its size on any screen.
"""

import html
import math
from collections.abc import Sequence
from typing import NamedTuple

from shardmill.base.display import Table, printable
from shardmill.layouts.report import SetFigures
from shardmill.release.findings import shard_name
from shardmill.tools.inspect.inspection import SetInspection
from shardmill.tools.inspect.lengths import Lengths

LABEL_LENGTH = 46
LONGEST_BAR = 0.55  # the rest is for its figure
COLUMNS = 160  # of the fill chart; more shards than this share columns
TICKS = 6


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """`css` stands for `class`, and an underscore in an attribute's name for a hyphen."""
    pairs = "".join(
        f' {"class" if key == "css" else key.replace("_", "-")}="{_escaped(value)}"'
        for key, value in attributes.items()
    )
    inside = "".join(child if isinstance(child, Markup) else _escaped(child) for child in children)
    return Markup(f"<{name}{pairs}>{inside}</{name}>")


def _escaped(value: object) -> str:
    return html.escape(printable(f"{value:.1f}" if isinstance(value, float) else str(value)))


def with_code(message: str) -> Markup:
    """What a message quotes in backticks is code."""
    parts = message.split("`")
    return tag("span", *(tag("code", part) if at % 2 else part for at, part in enumerate(parts)))


def html_table(table: Table) -> Markup:
    styles = ["number" if right else "words" for right in table.numeric()]
    lines = [[tag("th", title, css=css) for title, css in zip(table.header, styles, strict=True)]]
    for row in table.cells():
        cells = zip(row, table.header, styles, strict=True)
        lines.append(
            [tag("td", cell and with_code(cell), css=css, data_column=title) for cell, title, css in cells]
        )
    return tag("div", tag("table", *(tag("tr", *line) for line in lines)), css="table wide")


def picture(title: str, height: float, parts: Sequence[Markup], css: str = "") -> Markup:
    return tag("svg", *parts, height=height, role="img", aria_label=title, css=css)


def box(x: float, y: float, width: float, height: float, css: str, tip: str) -> Markup:
    return tag("rect", tag("title", tip), x=f"{x:.2%}", y=y, width=f"{width:.2%}", height=height, css=css)


def rule(x1: float, y1: float, x2: float, y2: float, css: str = "grid") -> Markup:
    return tag("line", x1=f"{x1:.2%}", y1=y1, x2=f"{x2:.2%}", y2=y2, css=css)


def text(x: float, y: float, words: str, anchor: str = "start", shift: int = 0) -> Markup:
    return tag("text", words, x=f"{x:.2%}", dx=shift, y=y, text_anchor=anchor, css="quiet")


def label(y: float, words: str, css: str = "") -> Markup:
    """A long one is shortened, and whole in its tooltip."""
    half = LABEL_LENGTH // 2
    shown = words if len(words) <= LABEL_LENGTH else f"{words[: half - 1]}…{words[-half:]}"
    return tag("text", shown, tag("title", words), y=y, css=css)


class Bar(NamedTuple):
    value: float
    words: str
    css: str = "main"


def charts_of(found: SetInspection) -> list[Markup]:
    figures = found.figures
    return [_shares(figures), _epochs(figures), _lengths(found.lengths), _drops(figures), _fill(found)]


def figure(title: str, note: str, body: Markup, key: Sequence[tuple[str, str]] = ()) -> Markup:
    legend = [tag("span", tag("i", css=css), words) for css, words in key]
    return tag(
        "figure", tag("figcaption", tag("h3", title), tag("p", note)), tag("div", *legend, css="key"), body
    )


def _bars(title: str, rows: Sequence[tuple[str, Sequence[Bar]]], nothing: str, mark: float = 0) -> Markup:
    if not rows:
        return tag("p", nothing, css="nothing")
    scale = LONGEST_BAR / (max(mark, *(bar.value for _, bars in rows for bar in bars)) or 1)
    y, parts = 0, []
    for name, bars in rows:
        parts.append(label(y + 12, name, "" if bars else "heading"))
        y += 17
        for bar in bars:
            width = max(0.003, bar.value * scale)
            parts += [
                box(0, y, width, 12, bar.css, f"{name}: {bar.words}"),
                text(max(width, mark * scale), y + 10, bar.words, shift=6),
                *[rule(mark * scale, y - 2, mark * scale, y + 14, "mark")] * bool(mark),
            ]
            y += 14
        y += 4
    return picture(title, y, parts)


def _shares(figures: SetFigures) -> Markup:
    title, lanes = "Shares", figures.lanes.values()
    asked, mixed = (
        any(getattr(lane, key) is not None for lane in lanes) for key in ("requested", "achieved")
    )
    total, rows = sum(lane.tokens for lane in lanes) or 1, []
    for name, lane in figures.lanes.items():
        requested, got = lane.requested or 0, (lane.achieved or 0) if mixed else lane.tokens / total
        rows.append((name, [Bar(requested, f"{requested:.1%}", "pale")] * asked + [Bar(got, f"{got:.1%}")]))
    note = (
        "Each lane's share of the stored tokens."
        if not asked
        else "The share that the recipe asks for, against the share in the shards."
        if mixed
        else "The trainer draws lanes by their weights, whatever share of the tokens is stored."
    )
    key = [("pale", "requested")] * asked + [("main", "achieved" if mixed else "stored")]
    return figure(title, note, _bars(title, rows, "There are no lanes."), key)


def _lengths(lanes: dict[str, Lengths]) -> Markup:
    title = "Lengths"
    note = "Documents by their tokens, on a log scale. The dashed line and the number are the median."
    if not lanes:
        return figure(title, note, tag("p", "There are no documents here.", css="nothing"))
    low = min(lengths.min for lengths in lanes.values()).bit_length() - 1
    high = max(lengths.max for lengths in lanes.values()).bit_length()
    step = max(48, min(90, 200 // len(lanes)))
    bottom, parts = step * len(lanes), []

    def x(length: float) -> float:
        return (math.log2(length) - low) / (high - low)

    for power in range(low, high, math.ceil((high - low) / TICKS)):
        parts += [
            rule(x(2**power), 18, x(2**power), bottom + 4),
            text(x(2**power), bottom + 16, f"{2**power:,}"),
        ]
    for number, (name, lengths) in enumerate(lanes.items(), 1):
        base, top = number * step, number * step - step + 22
        # Bins of short lengths are wider than the others, so a bar's area is its documents.
        densities = [count / (x(b + 1) - x(a)) for a, b, count in lengths.histogram]
        for (a, b, count), density in zip(lengths.histogram, densities, strict=True):
            height, tip = (
                max(1.0, (base - top) * density / max(densities)),
                f"{a:,} to {b:,} tokens: {count:,}",
            )
            parts.append(box(x(a), base - height, (x(b + 1) - x(a)) * 0.9, height, "main", tip))
        parts += [
            label(top - 6, name),
            rule(0, base, 1, base),
            rule(x(lengths.median), top, x(lengths.median), base, "mark"),
            text(1, top - 6, f"{lengths.median:,}", "end"),
        ]
    sampled = " Measured on the first documents of each shard." * any(each.sampled for each in lanes.values())
    return figure(title, note + sampled, picture(title, bottom + 22, parts))


def _fill(found: SetInspection) -> Markup:
    title, shards, top, height = "Shards", found.shards, 8, 130
    each = math.ceil(len(shards) / COLUMNS) or 1
    groups = [shards[at : at + each] for at in range(0, len(shards), each)]
    width, parts = 1 / max(len(groups), 12), []
    for share in (0, 0.5, 1):
        y = top + height * (1 - share)
        parts += [rule(0, y, 1, y), text(0, y + 4, f"{share:.0%}", "end", -6)]
    for number, group in enumerate(groups):
        slots, tokens, trained = (
            sum(getattr(s, key) for s in group) for key in ("slots", "tokens", "trained_tokens")
        )
        name = (
            f"Shard {shard_name(group[0].index)} ({group[0].file}, {group[0].split})"
            + f" and {len(group) - 1} more" * (each > 1)
        )
        x, y = number * width, float(top + height)
        for count, css, what in [
            (trained, "main", "trained"),
            (tokens - trained, "pale", "untrained"),
            (slots - tokens, "loss", "padding"),
        ]:
            y -= (size := height * count / (slots or 1))
            parts.append(box(x + width * 0.06, y, width * 0.88, size, css, f"{name}: {count:,} {what}"))
        if number % math.ceil(len(groups) / TICKS) == 0:
            parts.append(text(x + width / 2, top + height + 16, shard_name(group[0].index), "middle"))
    note = f"What each shard holds. They are {found.fill:.2%} full."
    key = [("main", "trained"), ("pale", "not trained"), ("loss", "padding")]
    return figure(title, note, picture(title, top + height + 22, parts, "with-axis"), key)


def _drops(figures: SetFigures) -> Markup:
    title, rows = "Dropped", list[tuple[str, list[Bar]]]()
    for name, lane in figures.lanes.items():
        losses = [
            (lane.dropped, lane.documents, "", "loss"),
            (lane.cut, lane.tokens, " tokens", "pale"),
        ]
        if lane.link or not (lane.dropped or lane.cut):
            continue
        rows.append((name, []))
        for counts, kept, unit, css in losses:
            for reason, count in counts.items():
                share = count / (kept + sum(counts.values()) or 1)
                rows.append((reason, [Bar(share, f"{count:,}{unit} ({share:.1%})", css)]))
    key = [("loss", "documents dropped"), ("pale", "tokens cut")] if rows else []
    return figure(
        title, "By lane and reason, as a share of the lane.", _bars(title, rows, "Nothing was dropped."), key
    )


def _epochs(figures: SetFigures) -> Markup:
    title = "Epochs"
    epochs = {name: 1.0 if lane.epochs is None else lane.epochs for name, lane in figures.lanes.items()}
    rows = [
        (name, [Bar(count, f"{count:,.2f}", "loss" if count > 1.005 else "main")])
        for name, count in epochs.items()
    ]
    note = "How often training passes over each lane. Past the dashed line, documents repeat."
    return figure(title, note, _bars(title, rows, "There are no lanes.", mark=1))

"""Draws the scores of a lane's filter with their bounds, for the terminal and for the page."""

from collections.abc import Iterator

from shardmill.lanes.funnel import Histogram
from shardmill.tools.inspect.charts import Markup, box, figure, picture, rule, text

TOP, HEIGHT, TICKS = 30, 130, 5  # pixels, and the most numbers under the chart


def summary(scores: Histogram) -> str:
    passed, total = sum(scores.passed), sum(scores.passed) + sum(scores.dropped)
    if not _bounds(scores):
        return f"{total:,} texts were scored, and none is dropped without a `min` or `max`."
    return f"{passed:,} of {total:,} texts pass ({passed / (total or 1):.1%})."


def terminal_lines(scores: Histogram, width: int) -> Iterator[list[tuple[str, str | None]]]:
    """A line for each bin, and one for each bound. Dropped texts are shaded, so it reads without colour too."""
    numbers, totals = [_number(edge) for edge in scores.edges], _totals(scores)
    digits, counted = max(map(len, numbers)), len(f"{max(totals):,}")
    room = max(10, min(60, width - 2 * digits - counted - 12))
    scale, margin = room / (max(totals) or 1), " " * (2 * digits + counted + 9)
    lines = [(round(at), name) for name, at in _bounds(scores).items()]
    for at in range(len(totals) + 1):
        for name in (name for place, name in lines if place == at):
            yield [(margin, None), (f"{f'── {name} ':─<{room}}", "bold")]
        if at < len(totals):
            dropped, passed = (max(n > 0, round(n * scale)) for n in (scores.dropped[at], scores.passed[at]))
            label = f"  {numbers[at]:>{digits}} to {numbers[at + 1]:<{digits}}  {totals[at]:>{counted},} "
            yield [(label, None), ("░" * dropped, "yellow"), ("█" * passed, "green")]


def chart(lane: str, scores: Histogram) -> Markup:
    totals, base = _totals(scores), TOP + HEIGHT
    bins, most, parts = len(totals), max(totals) or 1, [rule(0, base, 1, base)]
    for at in range(bins):
        y, span = float(base), f"{_number(scores.edges[at])} to {_number(scores.edges[at + 1])}"
        for count, css, what in (
            (scores.passed[at], "main", "pass"),
            (scores.dropped[at], "loss", "dropped"),
        ):
            if count:
                y -= (size := max(1.0, HEIGHT * count / most))
                parts.append(box((at + 0.05) / bins, y, 0.9 / bins, size, css, f"{span}: {count:,} {what}"))
    step = -(-bins // TICKS)
    for at in (at for at in range(bins + 1) if at == bins or (at % step == 0 and 2 * (bins - at) > step)):
        anchor = "start" if at == 0 else "end" if at == bins else "middle"
        parts.append(text(at / bins, base + 16, _number(scores.edges[at]), anchor))
    for number, (name, place) in enumerate(_bounds(scores).items()):
        x = place / bins
        # Two bounds may be close, so each has a line of its own.
        words = text(x, 11 + 13 * number, name, *(("end", -5) if x > 0.7 else ("start", 5)))
        parts += [rule(x, 0, x, base + 4, "mark"), words]
    title, key = f"Scores of {lane}, by {scores.title}", [("main", "pass"), ("loss", "dropped")]
    return figure(title, summary(scores), picture(title, base + 22, parts), key if _bounds(scores) else [])


def _bounds(scores: Histogram) -> dict[str, float]:
    """Each in words, and where it lies, counted in bins."""
    found, edges = {}, scores.edges
    for name, bound in (("min", scores.min), ("max", scores.max)):
        if bound is not None:
            at = sum(edge <= bound for edge in edges[1:-1])
            share = (bound - edges[at]) / (edges[at + 1] - edges[at] or 1)
            found[f"{name} {_number(bound)}"] = at + min(1, max(0, share))
    return found


def _totals(scores: Histogram) -> list[int]:
    return [passed + dropped for passed, dropped in zip(scores.passed, scores.dropped, strict=True)]


def _number(value: float) -> str:
    return f"{value:,.6g}"

"""One self-contained page about a release. It has no script, and its policy forbids loading anything."""

from pathlib import Path

from shardmill.base.disk import write_whole
from shardmill.base.errors import ShardmillError
from shardmill.base.notes import PREFIX
from shardmill.base.reasons import meaning
from shardmill.layouts.report import reason_tables
from shardmill.tools.inspect.charts import Markup, charts_of, html_table, tag, with_code
from shardmill.tools.inspect.funnel import Example, Scores, Step, funnel_table
from shardmill.tools.inspect.inspection import Inspection, SetInspection
from shardmill.tools.inspect.samples import Passage, Sample, gap
from shardmill.tools.inspect.scores import chart

HEAD = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""


def write_page(found: Inspection, release: Path, path: Path) -> None:
    if path.resolve().is_relative_to(release.resolve()):
        raise ShardmillError(
            "A page inside the release would fail its checks. Give --html a path outside it."
        )
    try:
        if path.exists() and not _is_page(path):
            raise ShardmillError(
                f"{path} is there already, and is not a page that `inspect` wrote. Give --html another name."
            )
        write_whole(path, [_page(found).encode()])
    except OSError as error:
        raise ShardmillError(f"{path.name} cannot be written: {error.strerror}.") from None


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(HEAD)) in (b"", HEAD.encode())


def _page(found: Inspection) -> str:
    report, index = found.report, found.report.index
    about = [
        index.description,
        f"Tokenizer: {report.tokenizer}.",
        "This is a sample." * index.sample,
        report.scale,
    ]
    parts = [
        HEAD,
        tag("title", f"{index.name} · Shardmill"),
        tag("style", Markup(Path(__file__).with_suffix(".css").read_text())),
        tag("h1", index.name),
        *(tag("p", text) for text in about if text),
        *(tag("p", notice, css="notice") for notice in report.notices()),
        *(tag("p", with_code(PREFIX + note)) for note in report.notes()),
        *map(_set, found.sets.values()),
        tag("h2", "Sources"),
        html_table(report.sources()),
        "</html>\n",
    ]
    return "\n".join(parts)


def _set(found: SetInspection) -> Markup:
    """A page gets passed on, so it leaves out the samples of withheld lanes."""
    figures = found.figures
    totals = {
        "documents": figures.total("documents"),
        "tokens": figures.total("tokens"),
        "trained tokens": figures.total("trained_tokens"),
        "shards": figures.shards,
    }
    reasons = [each for each in reason_tables(figures.lanes) if each.header[0] != "dropped"]  # see `_funnel`
    tables = (figures.kept(), *reasons, found.sizes())
    shown = [_sample(sample) for sample in found.samples if not figures.lanes[sample.lane].withheld]
    legend = tag("p", tag("mark", "Trained tokens"), " are highlighted and underlined, and ↵ is a line feed.")
    return tag(
        "section",
        tag("h2", f"Set {figures.name}", tag("small", f"{figures.layout} layout")),
        tag("dl", *(tag("div", tag("dt", key), tag("dd", f"{value:,}")) for key, value in totals.items())),
        *(html_table(table) for table in tables if table.rows),
        tag("div", *charts_of(found), css="charts"),
        *(part for lane, steps in found.funnels.items() if steps for part in _funnel(lane, steps)),
        *(part for lane, own in found.scores.items() for each in own for part in _scores(lane, each)),
        *([tag("h3", "Samples"), legend, *shown] if shown else []),
    )


def _funnel(lane: str, steps: list[Step]) -> list[Markup]:
    table = funnel_table(steps)
    rows = [
        tag("tr", tag("th", table.header[0]), *(tag("th", each, css="number") for each in table.header[1:]))
    ]
    meanings = [None, *(meaning(step.reason) for step in steps)]
    for (reason, *numbers), why in zip(table.cells(), meanings, strict=True):
        bar = tag("div", css="main", style=f"width: {numbers[-1]}")
        label = with_code(f"{reason}: {why}" if why else reason)
        rows.append(tag("tr", tag("td", label, bar), *(tag("td", cell, css="number") for cell in numbers)))
    examples = [
        tag("details", tag("summary", f"Examples: {step.reason}"), *map(_example, step.examples))
        for step in steps
        if step.examples
    ]
    return [
        tag("h3", f"From records to documents: {lane}"),
        tag("div", tag("table", *rows), css="table funnel"),
        *examples,
    ]


def _scores(lane: str, scores: Scores) -> list[Markup]:
    texts = tag(
        "details",
        tag("summary", "Texts on either side of the bounds"),
        *map(_example, scores.examples),
        open="",
    )
    return [tag("div", chart(lane, scores.histogram), css="charts"), *[texts] * bool(scores.examples)]


def _example(example: Example) -> Markup:
    heading = tag("p", tag("b", example.where), f" · {example.cause}" * bool(example.cause))
    return tag("article", heading, *[tag("pre", example.text)] * bool(example.text))


def _sample(sample: Sample) -> Markup:
    heading = tag("p", tag("b", sample.lane), f" · {sample.origin} · {sample.facts}")
    return tag("article", heading, tag("pre", *map(passage_html, sample.passages)))


def passage_html(passage: Passage, **if_trained: str) -> Markup:
    content = tag("em", gap(passage)) if passage.text is None else passage.text.replace("\n", "↵\n")
    return tag("mark", content, **if_trained) if passage.trained else tag("span", content)

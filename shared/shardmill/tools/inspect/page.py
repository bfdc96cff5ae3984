"""One self-contained page about a release. It has no script, and its policy forbids loading anything."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from shardmill.layouts.card import HEADER, lane_rows
from shardmill.release.index import Index
from shardmill.tools.inspect.charts import Markup, charts_of, tag
from shardmill.tools.inspect.figures import COMPRESSION_HEADER, SetFigures
from shardmill.tools.inspect.funnel import FUNNEL_HEADER, Example, Scores, Step, funnel_rows
from shardmill.tools.inspect.samples import Passage, Sample, gap
from shardmill.tools.inspect.scores import chart

HEAD = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
SOURCE_HEADER = ("source", "origin", "files", "formats", "revision", "licence")


def page(
    index: Index,
    figures: dict[str, SetFigures],
    samples: dict[str, list[Sample]],
    funnels: dict[str, dict[str, list[Step]]] | None = None,
    scores: dict[str, dict[str, list[Scores]]] | None = None,
) -> str:
    """A page gets passed on, so it leaves out the samples of withheld lanes."""
    parts = [
        HEAD,
        tag("title", f"{index.name} · Shardmill"),
        tag("style", Markup(Path(__file__).with_suffix(".css").read_text())),
        tag("h1", index.name),
        *[tag("p", index.description)] * bool(index.description),
        tag("p", headline(index)),
        *(tag("p", notice, css="notice") for notice in index.notices()),
        *(tag("p", f"Note: {note}") for note in index.notes_on()),
        *(
            _set(
                index,
                name,
                figures[name],
                samples[name],
                (funnels or {}).get(name, {}),
                (scores or {}).get(name, {}),
            )
            for name in figures
        ),
        tag("h2", "Sources"),
        _table(SOURCE_HEADER, source_rows(index)),
        "</html>\n",
    ]
    return "\n".join(parts)


def headline(index: Index) -> str:
    scale = f" A rehearsal at scale {index.scale:g}." if index.scale != 1 else ""
    tokenizer = (
        f"Tokenized by “{index.tokenizer.name}” ({index.tokenizer.vocab_size:,} ids). Seed {index.seed}."
    )
    return tokenizer + " A sample." * index.sample + scale


def source_rows(index: Index) -> list[tuple[object, ...]]:
    return [
        (
            name,
            " ".join(filter(None, [source.origin, source.config, source.split])),
            source.files,
            ", ".join(source.formats),
            ", ".join(revision[:10] for revision in source.revisions),
            source.license or "",
        )
        for name, source in index.sources.items()
    ]


def _set(
    index: Index,
    name: str,
    figures: SetFigures,
    samples: list[Sample],
    funnels: dict[str, list[Step]],
    scores: dict[str, list[Scores]],
) -> Markup:
    totals = {
        "tokens": f"{figures.tokens:,}",
        "trained": f"{figures.trained_tokens / (figures.tokens or 1):.1%}",
        "documents": f"{sum(shard.documents for shard in figures.shards):,}",
        "shards": f"{len(figures.shards):,}",
        "fill": f"{figures.fill:.2%}",
    }
    shown = [_sample(sample) for sample in samples if not figures.lanes[sample.lane].withheld]
    legend = tag("p", tag("mark", "Trained tokens"), " are highlighted and underlined, and ↵ is a line feed.")
    return tag(
        "section",
        tag("h2", f"{index.name}_{name}", tag("small", f"{figures.layout} layout")),
        tag("dl", *(tag("div", tag("dt", key), tag("dd", value)) for key, value in totals.items())),
        _table(HEADER, lane_rows(index.sets[name])),
        _table(COMPRESSION_HEADER, figures.compression_rows()),
        tag("div", *charts_of(figures), css="charts"),
        *(part for lane, steps in funnels.items() if steps for part in _funnel(lane, steps)),
        *(part for lane, own in scores.items() for each in own for part in _scores(lane, each)),
        *([tag("h3", "Samples"), legend, *shown] if shown else []),
    )


def _funnel(lane: str, steps: list[Step]) -> list[Markup]:
    read = steps[0].left + steps[0].dropped
    rows = [tag("tr", tag("th", "reason"), *(tag("th", each, css="number") for each in FUNNEL_HEADER[1:]))]
    for reason, dropped, left, share in funnel_rows(steps):
        bar = tag("div", css="main", style=f"width: {max(left, 0) / read:.1%}")
        cells = (tag("td", cell, css="number") for cell in (dropped and f"{dropped:,}", f"{left:,}", share))
        rows.append(tag("tr", tag("td", reason.replace("_", " "), bar), *cells))
    examples = [
        tag(
            "details",
            tag("summary", f"Examples of {step.reason}"),
            *map(_example, step.examples),
        )
        for step in steps
        if step.examples
    ]
    table = tag("div", tag("table", *rows), css="table funnel")
    return [tag("h3", f"From records to documents: {lane}"), table, *examples]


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
    return tag("article", heading, tag("pre", *map(_passage, sample.passages)))


def _passage(passage: Passage) -> Markup:
    content = tag("em", gap(passage)) if passage.text is None else passage.text.replace("\n", "↵\n")
    return tag("mark" if passage.trained else "span", content)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    cells = [[f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows]
    columns = {
        at: "number" if all(re.fullmatch(r"[\d,.%]*", row[at]) for row in cells) else "words"
        for at in range(len(header))
        if any(row[at] for row in cells)
    }
    lines = [tag("tr", *(tag("th", header[at], css=css) for at, css in columns.items()))]
    lines += [
        tag("tr", *(tag("td", row[at], css=css, data_column=header[at]) for at, css in columns.items()))
        for row in cells
    ]
    return tag("div", tag("table", *lines), css="table wide")

"""A release as Jupyter shows it. Styles are inline, since a notebook may strip the rest, and suit either theme."""

from pathlib import Path

from shardmill.base.errors import ShardmillError
from shardmill.layouts.card import HEADER, lane_rows
from shardmill.release.index import Index, SetRecord
from shardmill.release.manifest import release_digest
from shardmill.tools.inspect import OpenRelease
from shardmill.tools.inspect.charts import Markup, tag
from shardmill.tools.inspect.samples import Passage, gap, samples_of

TRAINED = "background:rgba(31,170,140,.25);color:inherit;border-bottom:2px solid #1f9a85;padding:0"
NOTE = "border-left:4px solid #d9822b;padding-left:8px"
SAMPLE = "white-space:pre-wrap;overflow-wrap:anywhere;margin:0 0 12px;padding:8px;border:1px solid #8885"
LANES_SHOWN = 4  # with more, the samples are folded


def release_html(folder: Path, digest: str, index: Index, summary: str, notes: list[str]) -> str:
    parts = [
        tag("p", tag("b", index.name), f" · {summary}"),
        *(tag("p", f"Note: {note}", style=NOTE) for note in notes),
    ]
    for record in index.sets.values():
        title = f" · {record.spec.layout} layout, {len(record.shards):,} shards"
        parts += [tag("p", tag("b", record.name), title), _table(record)]
        if release_digest(folder) == digest:  # or the samples would be another release's
            parts.append(_samples(folder, record))
    # These classes stop MathJax from reading a text's dollar signs as mathematics.
    return tag("div", *parts, css="tex2jax_ignore mathjax_ignore")


def _table(record: SetRecord) -> Markup:
    rows = [[f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in lane_rows(record)]
    shown = [at for at in range(len(HEADER)) if any(row[at] for row in rows)]
    head = tag("thead", tag("tr", *(tag("th", HEADER[at]) for at in shown)))
    return tag(
        "table", head, tag("tbody", *(tag("tr", *(tag("td", row[at]) for at in shown)) for row in rows))
    )


def _samples(folder: Path, record: SetRecord) -> Markup:
    try:
        samples = samples_of(OpenRelease(folder), record, count=1)
    except ShardmillError as error:
        return tag("p", f"No samples. {error}")
    parts = [tag("summary", "Samples, with ", tag("mark", "trained tokens", style=TRAINED), " highlighted")]
    for sample in samples:
        parts.append(tag("div", tag("b", sample.lane), f" · {sample.origin} · {sample.facts}"))
        parts.append(tag("pre", *map(_passage, sample.passages), style=SAMPLE))
    return tag("details", *parts, **({"open": ""} if len(samples) <= LANES_SHOWN else {}))


def _passage(passage: Passage) -> Markup:
    text = tag("em", gap(passage)) if passage.text is None else passage.text.replace("\n", "↵\n")
    return tag("mark", text, style=TRAINED) if passage.trained else tag("span", text)

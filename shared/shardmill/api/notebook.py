"""A release as Jupyter shows it. Styles are inline, since a notebook may strip the rest, and suit either theme."""

from pathlib import Path

from shardmill.base.errors import ShardmillError
from shardmill.layouts.report import Report, reason_tables
from shardmill.release.index import SetRecord
from shardmill.release.manifest import release_digest
from shardmill.tools.inspect import OpenRelease
from shardmill.tools.inspect.charts import Markup, html_table, tag
from shardmill.tools.inspect.page import passage_html
from shardmill.tools.inspect.samples import samples_of

TRAINED = "background:rgba(31,170,140,.25);color:inherit;border-bottom:2px solid #1f9a85;padding:0"
NOTE = "border-left:4px solid #d9822b;padding-left:8px"
SAMPLE = "white-space:pre-wrap;overflow-wrap:anywhere;margin:0 0 12px;padding:8px;border:1px solid #8885"
LANES_SHOWN = 4  # with more, the samples are folded


def release_html(folder: Path, digest: str, report: Report, summary: str, notes: list[str]) -> str:
    parts = [
        tag("p", tag("b", report.index.name), f" · {summary}"),
        *(tag("p", f"Note: {note}", style=NOTE) for note in notes),
    ]
    for name, figures in report.sets.items():
        parts.append(tag("p", tag("b", name), f" · {figures.headline}"))
        parts += map(html_table, [figures.kept(), *reason_tables(figures.lanes)])
        if release_digest(folder) == digest:  # or the samples would be another release's
            parts.append(_samples(folder, report.index.sets[name]))
    # These classes stop MathJax from reading a text's dollar signs as mathematics.
    return tag("div", *parts, css="tex2jax_ignore mathjax_ignore")


def _samples(folder: Path, record: SetRecord) -> Markup:
    try:
        samples = samples_of(OpenRelease(folder), record, count=1)
    except ShardmillError as error:
        return tag("p", f"No samples. {error}")
    parts = [tag("summary", "Samples, with ", tag("mark", "trained tokens", style=TRAINED), " highlighted")]
    for sample in samples:
        parts.append(tag("div", tag("b", sample.lane), f" · {sample.origin} · {sample.facts}"))
        parts.append(
            tag("pre", *(passage_html(each, style=TRAINED) for each in sample.passages), style=SAMPLE)
        )
    return tag("details", *parts, **({"open": ""} if len(samples) <= LANES_SHOWN else {}))

"""`shardmill inspect`."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from shardmill.base.disk import write_whole
from shardmill.base.errors import ShardmillError
from shardmill.base.terminal import show, show_json, show_parts, show_table
from shardmill.checks.hashes import refuse_escapes
from shardmill.cli import FolderArgument, JsonOption
from shardmill.lanes.funnel import EXAMPLES_PER_REASON
from shardmill.release.index import Index
from shardmill.tools.inspect import OpenRelease
from shardmill.tools.inspect.figures import COMPRESSION_HEADER, SetFigures, figures_of
from shardmill.tools.inspect.funnel import FUNNEL_HEADER, Example, Funnels, Scores, Step, funnel_rows
from shardmill.tools.inspect.page import HEAD, SOURCE_HEADER, headline, page, source_rows
from shardmill.tools.inspect.samples import LEGEND, Passage, Sample, marked_lines, samples_of
from shardmill.tools.inspect.scores import summary, terminal_lines
from shardmill.tools.report import show_sets

WIDEST = 120


def _shard_index(name: str) -> int:
    return -1 - int(name.removeprefix("val_")) if name.startswith("val_") else int(name)


def inspect(
    folder: FolderArgument,
    set_name: Annotated[str | None, typer.Option("--set", metavar="NAME", help="Show only this set.")] = None,
    lane: Annotated[str | None, typer.Option(metavar="NAME", help="Take samples from this lane.")] = None,
    shard: Annotated[
        int | None,
        typer.Option(
            metavar="INDEX", parser=_shard_index, help="Take samples from this shard, such as 3 or val_0."
        ),
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option(
            min=0, max=1000, help="Samples of each lane.", show_default="1, or 3 with --lane or --shard"
        ),
    ] = None,
    as_json: JsonOption = False,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="Write one page with charts and samples."),
    ] = None,
) -> None:
    """Show a release's figures, what each lane dropped, and decoded samples with their trained tokens and origins."""
    release = OpenRelease(folder)
    refuse_escapes(folder)
    if html and html.resolve().is_relative_to(release.folder):
        raise ShardmillError(
            "A page inside the release would fail its checks. Give --html a path outside it."
        )
    if html and not _may_overwrite(html):
        raise ShardmillError(
            f"{html} is there already, and is not a page that `inspect` wrote. Give --html another name."
        )
    records = {record.name: record for record in release.sets(set_name, lane, shard)}
    count = samples if samples is not None else 1 if lane is None and shard is None else 3
    figures = {name: figures_of(release, record) for name, record in records.items()}
    found = {
        name: samples_of(release, record, lane, shard, count, withheld=lane is not None)
        for name, record in records.items()
    }
    reader = Funnels(release, count if samples is not None or not (html or as_json) else EXAMPLES_PER_REASON)
    funnels = {
        name: {each: reader.of(entry) for each, entry in record.lanes.items() if lane in (None, each)}
        for name, record in records.items()
    }
    scores = {
        name: {each: reader.scores(record.lanes[each]) for each in funnels[name]}
        for name, record in records.items()
    }
    if html:
        try:
            write_whole(html, [page(release.index, figures, found, funnels, scores).encode()])
        except OSError as error:
            raise ShardmillError(f"{html.name} cannot be written: {error.strerror}.") from None
    if as_json:
        sets = {
            name: {
                **asdict(figures[name]),
                "funnels": funnels[name],
                "scores": _scores_as_json(scores[name]),
                "samples": found[name],
            }
            for name in records
        }
        about = release.index.model_dump(mode="json", exclude={"format", "sets"})
        show_json({**about, "notices": release.index.notices(), "sets": sets})
    elif html:
        show(f"Wrote {html}.")
    else:
        _show_figures(release.index.but(sets=records), figures)
        _show_funnels(funnels)
        _show_scores(scores)
        _show_samples(release.index, found, lane)


def _may_overwrite(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(HEAD)) in (b"", HEAD.encode())
    except OSError:  # writing says what is wrong
        return not path.exists()


def _show_figures(index: Index, figures: dict[str, SetFigures]) -> None:
    show_parts((index.name, "bold"), (f"  {headline(index)}", None))
    show_table(SOURCE_HEADER, source_rows(index))
    show()
    show_sets(index)
    for name, each in figures.items():
        lengths = {lane: entry.lengths for lane, entry in each.lanes.items() if entry.lengths}
        sampled = ", estimated" * any(found.sampled for found in lengths.values())
        show(f"{index.name}_{name}: {each.fill:.2%} full. Tokens in a document{sampled}:", "bold")
        show_table(
            ("lane", "shortest", "median", "95%", "longest"),
            [(lane, found.min, found.median, found.p95, found.max) for lane, found in lengths.items()],
        )
        show()
        show_table(COMPRESSION_HEADER, each.compression_rows())
        show()


def _width() -> int:
    return max(40, min(WIDEST, shutil.get_terminal_size((100, 24)).columns))


def _show_funnels(funnels: dict[str, dict[str, list[Step]]]) -> None:
    for name, lanes in funnels.items():
        for lane, steps in lanes.items():
            if not steps:
                continue
            show(f"{f'{name}/' * (len(funnels) > 1)}{lane}: from records to documents", "bold")
            show_table(FUNNEL_HEADER, funnel_rows(steps))
            for step in steps:
                for example in step.examples:
                    _show_example(f"  {step.reason}", example)
            show()


def _show_example(heading: str, example: Example) -> None:
    show()
    show_parts((heading, "bold"), (f"  {example.where}", None), (f"  {example.cause}".rstrip(), "dim"))
    for margin, text, _ in marked_lines([Passage(example.text, 0, False)] if example.text else [], _width()):
        show_parts((margin, "dim"), (text, None))


def _show_scores(found: dict[str, dict[str, list[Scores]]]) -> None:
    for name, lanes in found.items():
        for lane, scores in ((lane, each) for lane, own in lanes.items() for each in own):
            title = f"{f'{name}/' * (len(found) > 1)}{lane}: scores by {scores.histogram.title}."
            show_parts((title, "bold"), (f" {summary(scores.histogram)}", None))
            for parts in terminal_lines(scores.histogram, _width()):
                show_parts(*parts)
            for example in scores.examples:
                _show_example("", example)
            show()


def _scores_as_json(lanes: dict[str, list[Scores]]) -> dict[str, list[dict[str, object]]]:
    return {
        lane: [{**each.histogram.model_dump(mode="json"), "examples": each.examples} for each in own]
        for lane, own in lanes.items()
        if own
    }


def _show_samples(index: Index, found: dict[str, list[Sample]], chosen: str | None) -> None:
    width = _width()
    if any(found.values()):
        show(LEGEND, "dim")
    for name, samples in found.items():
        for sample in samples:
            show()
            title = f"{name}/{sample.lane}" if len(index.sets) > 1 else sample.lane
            show_parts((title, "bold"), (f"  {sample.origin}", None), (f"  {sample.facts}", "dim"))
            for margin, text, passage in marked_lines(sample.passages, width):
                style = "dim" if passage.text is None else "green" if passage.trained else None
                show_parts((margin, "green" if passage.trained else "dim"), (text, style))
        for lane, record in index.sets[name].lanes.items():
            if record.absent and chosen in (None, lane):
                show(f"\n{lane} is withheld, so this copy has none of its tokens.", "yellow")
            elif record.withheld and chosen is None:
                show(f"\n{lane} is withheld. `--lane {lane}` shows it.", "yellow")

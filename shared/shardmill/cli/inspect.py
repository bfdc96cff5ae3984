"""`shardmill inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from shardmill.api import commands
from shardmill.base.terminal import show, show_json, show_parts, show_table, show_wrapped, width
from shardmill.cli import FolderArgument, JsonOption
from shardmill.tools.inspect.funnel import Example, funnel_table
from shardmill.tools.inspect.inspection import Inspection, SetInspection
from shardmill.tools.inspect.page import write_page
from shardmill.tools.inspect.samples import LEGEND, Passage, show_passages
from shardmill.tools.inspect.scores import summary, terminal_lines
from shardmill.tools.summary import show_notes, show_set

MOST_SAMPLES = 1000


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
            min=0,
            max=MOST_SAMPLES,
            help="Samples of each lane.",
            show_default="1, or 3 with --lane or --shard",
        ),
    ] = None,
    as_json: JsonOption = False,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="Write one page with charts and samples."),
    ] = None,
) -> None:
    """Show a release's figures, what was dropped, and samples with their trained tokens."""
    count = samples if samples is not None else 1 if lane is None and shard is None else 3
    # A page and a script get every example that the release names.
    examples = MOST_SAMPLES if samples is None and (html or as_json) else count
    found = commands.inspect(
        folder, set_name=set_name, lane=lane, shard=shard, samples=count, examples=examples
    )
    if html:
        write_page(found, folder, html)
    if as_json:
        show_json(found.to_dict())
    elif html:
        show(f"Wrote {html}.")
    else:
        _show(found, lane)


def _show(found: Inspection, lane: str | None) -> None:
    report = found.report
    show(f"{report.index.name}{', a sample' * report.index.sample}", "bold")
    show_wrapped(f"Tokenizer: {report.tokenizer}. {report.scale}")
    show_table(*report.sources())
    show_notes(report.notices(), "yellow")
    show_notes(report.notes())
    for each in found.sets.values():
        show()
        show_set(each.figures)
        sampled = ", estimated" * any(lengths.sampled for lengths in each.lengths.values())
        show(f"The shards are {each.fill:.2%} full. Lengths in tokens{sampled}:", "bold")
        show_table(*each.sizes())
        _show_funnels(each)
        _show_scores(each)
        _show_samples(each, lane)


def _show_funnels(found: SetInspection) -> None:
    for lane, steps in found.funnels.items():
        if steps:
            show(f"\nFrom records to documents: {lane}", "bold")
            show_table(*funnel_table(steps))
        for step in steps:
            for example in step.examples:
                _show_example(f"  {step.reason}", example)


def _show_scores(found: SetInspection) -> None:
    for lane, scores in ((lane, each) for lane, own in found.scores.items() for each in own):
        title = f"\nScores of {lane}, by {scores.histogram.title}."
        show_parts((title, "bold"), (f" {summary(scores.histogram)}", None))
        for parts in terminal_lines(scores.histogram, width()):
            show_parts(*parts)
        for example in scores.examples:
            _show_example("", example)


def _show_example(heading: str, example: Example) -> None:
    show()
    show_parts((heading, "bold"), (f"  {example.where}", None), (f"  {example.cause}".rstrip(), "dim"))
    show_passages([Passage(example.text, 0, False)] if example.text else [])


def _show_samples(found: SetInspection, chosen: str | None) -> None:
    if found.samples:
        show_parts(("\nSamples. ", "bold"), (LEGEND, "dim"))
    for sample in found.samples:
        show()
        show_parts((sample.lane, "bold"), (f"  {sample.origin}", None), (f"  {sample.facts}", "dim"))
        show_passages(sample.passages)
    for name, lane in found.figures.lanes.items():
        if lane.absent and chosen in (None, name):
            show(f"\n{name} is withheld, so this copy has none of its tokens.", "yellow")
        elif lane.withheld and chosen is None:
            show(f"\n{name} is withheld. `--lane {name}` shows it.", "yellow")

"""What a finished build or check prints. That of a small build fits on one screen."""

import os
import shlex
from collections.abc import Mapping

from shardmill.base.display import Table, counted
from shardmill.base.notes import PREFIX
from shardmill.base.terminal import show, show_parts, show_table, show_wrapped
from shardmill.building.release import Outcome
from shardmill.layouts.report import Report, SetFigures, flagged, left_out
from shardmill.release.findings import CHECKS, DESCRIPTIONS, Verdict
from shardmill.tokenizing import load_tokenizer

FINDINGS_SHOWN = 10
NOTES_SHOWN = 4
EDITS_SHOWN = 5
WIDEST_LABEL = 44
SLOW_SECONDS = 5


def show_set(figures: SetFigures) -> None:
    show(f"Set {figures.name}: {figures.headline}", "bold")
    show_table(*figures.kept())
    for counts in (left_out(figures.lanes, places=True), flagged(figures.lanes)):
        _show_reasons(counts)
    show()


def _show_reasons(counts: Table) -> None:
    if not counts.rows:
        return
    size = min(WIDEST_LABEL, max(len(str(label)) for label, _ in counts.rows))
    show(f"  {counts.header[0].capitalize()}:", "dim")
    for label, why in counts.rows:
        show_wrapped(str(why), margin=f"    {label:<{size}}  ")


def show_notes(notes: list[str], style: str | None = None) -> None:
    for note in notes:
        show_wrapped(note, style, PREFIX)


def show_check(check: str, verdict: Verdict, unchecked: str | None = None) -> None:
    lines = [(str(each), "red") for each in verdict.failures(check)]
    lines += [(f"{PREFIX}{each}", "yellow") for each in verdict.notes(check)]
    if verdict.failures(check=check):
        show_parts(("FAILED", "red"), (f"  {check}", None))
    else:
        show_parts(("passed", "green"), (f"  {check:<17}", None), (DESCRIPTIONS[check], "dim"))
    for line, style in lines[:FINDINGS_SHOWN]:
        show(f"        {line}", style)
    if more := len(lines[FINDINGS_SHOWN:]):
        show(f"        and {more:,} more")
    if unchecked:
        show(f"        not checked: {unchecked}", "dim")


def show_checks(verdict: Verdict, skipped: Mapping[str, str], partial: Mapping[str, str]) -> None:
    for check in CHECKS:
        if check in skipped:
            show_parts(("skipped", "yellow"), (f" {check}: {skipped[check]}", None))
        else:
            show_check(check, verdict, partial.get(check))


def show_build(outcome: Outcome, seconds: float) -> None:
    report, verdict, folder = Report(outcome.index), outcome.verdict, os.path.relpath(outcome.folder)
    for figures in report.sets.values():
        show_set(figures)
    notes = report.notes()
    show_notes([*report.notices(), *map(str, verdict.notes())], "yellow")
    show_notes(notes[:NOTES_SHOWN])
    if more := len(notes[NOTES_SHOWN:]):
        show(f"`shardmill inspect` shows {counted(more, 'more note')}.", "dim")
    if outcome.tokenized and seconds > SLOW_SECONDS:
        show_notes([*filter(None, [load_tokenizer(outcome.inputs.tokenizer).slowness()])], "yellow")
    edits = [f"Recipe, {edit}." for edit in outcome.edits]
    if more := len(edits[EDITS_SHOWN:]):
        edits[EDITS_SHOWN:] = [f"Recipe, {counted(more, 'more key')}. `shardmill log` lists them."]
    for change in [*edits, *outcome.changes]:
        show_wrapped(change, "yellow" if change.startswith(PREFIX) else None)
    if not verdict.passed:
        for check in dict.fromkeys(finding.check for finding in verdict.failures()):
            show_check(check, verdict)
        show(f"A check failed, so {folder} was left as it was.", "red")
        return
    if outcome.index.sample:
        show(
            "This is a sample. SHARDMILL_PROFILE=full builds the real dataset; `shardmill init` starts your own."
        )
    state = "ready" if outcome.changed else "up to date"
    show(
        f"{folder} is {state}, and passed all {len(CHECKS)} checks ({seconds:.1f} s{_reuse(outcome)}).",
        "bold",
    )
    show(f"Next: shardmill inspect {shlex.quote(folder)}")


def _reuse(outcome: Outcome) -> str:
    reused = sum(work.reused for work in outcome.work.values())
    percent = 100 * reused // (reused + outcome.tokenized or 1)
    return f", {percent}% was already tokenized" if reused else ""

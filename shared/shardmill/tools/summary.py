"""What a finished build or check prints. That of a small build fits on one screen."""

import os
import shlex
from collections.abc import Mapping

from shardmill.base.display import Table, counted, listed
from shardmill.base.notes import PREFIX
from shardmill.base.terminal import show, show_parts, show_table, show_wrapped
from shardmill.building.release import Outcome
from shardmill.layouts.report import Report, SetFigures, reason_tables
from shardmill.release.findings import CHECKS, DESCRIPTIONS, Check, Verdict
from shardmill.tokenizing import load_tokenizer

FINDINGS_SHOWN = 10
NOTES_SHOWN = 4
EDITS_SHOWN = 5
WIDEST_LABEL = 44
SLOW_SECONDS = 5


def show_set(figures: SetFigures) -> None:
    show(f"Set {figures.name}: {figures.headline}", "bold")
    show_table(*figures.kept())
    for counts in reason_tables(figures.lanes, places=True):
        _show_reasons(counts)
    show()


def _show_reasons(counts: Table) -> None:
    size = min(WIDEST_LABEL, max(len(str(label)) for label, _ in counts.rows))
    show(f"  {counts.header[0].capitalize()}:", "dim")
    for label, why in counts.rows:
        show_wrapped(str(why), margin=f"    {label:<{size}}  ")


def show_notes(notes: list[str], style: str | None = None) -> None:
    for note in notes:
        show_wrapped(note, style, PREFIX)


def _show_check(check: Check, verdict: Verdict) -> None:
    """A damaged file fails several checks in several ways. Each check names it once, and no fault comes twice."""
    faults = verdict.failures(check)
    if faults:
        show_parts(("FAILED", "red"), (f"  {check}", None))
    else:
        show_parts(("passed", "green"), (f"  {check:<17}", None), (DESCRIPTIONS[check], "dim"))
    earlier = {str(fault) for other in CHECKS[: CHECKS.index(check)] for fault in verdict.failures(other)}
    by_file: dict[str, str] = {}
    for fault in (fault for fault in faults if str(fault) not in earlier):
        by_file.setdefault(fault.file, str(fault))
    lines = [(line, "red") for line in by_file.values() or ["as above"] * bool(faults)]
    lines += [(f"{PREFIX}{each}", "yellow") for each in verdict.notes(check)]
    for line, style in lines[:FINDINGS_SHOWN]:
        show(f"        {line}", style)
    if more := len(lines[FINDINGS_SHOWN:]):
        show(f"        and {more:,} more")


def show_checks(verdict: Verdict, skipped: Mapping[str, str], partial: Mapping[str, str]) -> None:
    for check in CHECKS:
        if check in skipped:
            show_parts(("skipped", "yellow"), (f" {check}: {skipped[check]}", None))
            continue
        _show_check(check, verdict)
        if check in partial:
            show(f"        not checked: {partial[check]}", "dim")
    if not verdict.passed:
        show(
            "To repair it, run `shardmill build RECIPE --recheck`, or fetch it again. --json has every fault."
        )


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
        for check in filter(verdict.failures, CHECKS):
            _show_check(check, verdict)
        show(f"A check failed, so {folder} was left as it was.", "red")
        return
    if outcome.index.sample:
        show(
            "This is a sample. SHARDMILL_PROFILE=full builds the real dataset; `shardmill init` starts your own."
        )
    if outcome.repaired:
        show_wrapped(f"Repaired {listed(outcome.repaired, FINDINGS_SHOWN)}.")
    elif outcome.restored:
        show("The release's files were put in place again, which repairs any that were damaged.")
    state = "ready" if outcome.changed else "up to date"
    show(
        f"{folder} is {state}, and passed all {len(CHECKS)} checks ({seconds:.1f} s{_reuse(outcome)}).",
        "bold",
    )
    show(f"Next: shardmill inspect {shlex.quote(folder)}")


def _reuse(outcome: Outcome) -> str:
    reused = sum(work.reused for work in outcome.work.values())
    percent = 100 * reused // (reused + outcome.tokenized or 1)
    return f", {percent}% tokenized before, by `init` or a build" if reused and outcome.tokenized else ""

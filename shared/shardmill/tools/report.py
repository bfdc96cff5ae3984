"""What a finished build or check prints, from the command line or under Dagster."""

import os
from collections.abc import Mapping
from dataclasses import asdict

from shardmill.base.notes import PREFIX
from shardmill.base.terminal import show, show_table, styled
from shardmill.building.release import Outcome
from shardmill.layouts.card import HEADER, lane_rows
from shardmill.release.findings import CHECKS, Finding, Verdict
from shardmill.release.index import Index
from shardmill.tokenizing import load_tokenizer

FINDINGS_SHOWN = 10
EXAMPLES_SHOWN = 5


def show_sets(index: Index) -> None:
    for name, record in index.sets.items():
        show(f"{index.name}_{name}: {record.spec.layout}, {len(record.shards):,} shards", "bold")
        show_table(HEADER, lane_rows(record))
        for lane_name, lane in record.lanes.items():
            for example in () if lane.link else lane.account.examples[:EXAMPLES_SHOWN]:
                show(f"  {lane_name}: dropped {example.where}: {example.reason.replace('_', ' ')}", "yellow")
        show()
    for notice in index.notices():
        show(f"Warning: {notice}", "yellow")
    for note in index.notes_on():
        show(PREFIX + note, "dim")


def show_verdict(verdict: Verdict, skipped: Mapping[str, str] = {}, partial: Mapping[str, str] = {}) -> None:
    for check in CHECKS:
        if check in skipped:
            print(f"{styled('skipped', 'yellow')} {check}: {skipped[check]}")
            continue
        failed, findings = verdict.failures(check=check), verdict.select(check=check)
        print(f"{styled('FAILED', 'red') if failed else styled('passed', 'green')}  {check}")
        for finding in sorted(findings, key=lambda finding: finding.is_note)[:FINDINGS_SHOWN]:
            show(f"        {PREFIX * finding.is_note}{finding}", "yellow" if finding.is_note else "red")
        if len(findings) > FINDINGS_SHOWN:
            show(f"        and {len(findings) - FINDINGS_SHOWN:,} more")
        if check in partial:
            show(f"        not checked: {partial[check]}", "dim")


def _finding_json(finding: Finding) -> dict[str, object]:
    return {"warning" if key == "is_note" else key: value for key, value in asdict(finding).items()}


def verdict_json(verdict: Verdict) -> dict[str, object]:
    return {
        "passed": verdict.passed,
        "digest": verdict.digest,
        "checks": {check: not verdict.failures(check=check) for check in CHECKS},
        "findings": [_finding_json(finding) for finding in verdict.select()],
    }


def show_outcome(outcome: Outcome, seconds: float) -> None:
    show_sets(outcome.index)
    show_verdict(outcome.verdict)
    show()
    for edit in outcome.edits:
        show(f"Recipe, {edit}.")
    for change in outcome.changes:
        show(change, "yellow" if change.startswith(PREFIX) else None)
    folder, reused = os.path.relpath(outcome.folder), sum(work.reused for work in outcome.work.values())
    work = f"Tokenized {outcome.tokenized:,} pieces" + (f" and reused {reused:,}" if reused else "")
    if not outcome.verdict.passed:
        show(f"A check failed, so {folder} was left as it was.", "red")
    else:
        show(
            f"{work} in {seconds:.1f} s. {folder} is {'ready' if outcome.changed else 'up to date'}.", "bold"
        )
    if outcome.tokenized and seconds > 5 and (note := load_tokenizer(outcome.inputs.tokenizer).slowness()):
        show(PREFIX + note, "yellow")
    if outcome.index.sample:
        show(
            "This is a sample. SHARDMILL_PROFILE=full builds the real dataset; `shardmill init` starts your own."
        )

"""What `build` and `verify` return: figures as plain data, and a display for Jupyter."""

import os
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardmill.base.display import counted, listed, printable
from shardmill.base.errors import ShardmillError
from shardmill.building.release import Outcome
from shardmill.layouts.report import Report
from shardmill.release.findings import CHECKS, Verdict

if TYPE_CHECKING:
    from shardmill.checks.folder import Verified

FAILURES_SHOWN = 3
LANE_KEYS = ("records", "documents", "tokens", "trained_tokens", "requested", "achieved", "epochs", "dropped")


class _Checked:
    def __init__(self, folder: Path, verdict: Verdict) -> None:
        self.verdict = verdict
        self.folder: Path = folder
        """The release's path."""
        self.passed: bool = verdict.passed
        """Whether no check failed."""
        self.digest: str = verdict.digest
        """A hash of the bytes that the checks read, which names the release."""
        self.failures: list[str] = [f"{finding.check}: {finding}" for finding in verdict.failures()]
        """What the failed checks found, each with its file."""

    @property
    def checks(self) -> dict[str, bool | None]:
        """Whether each check passed. None if it could not run."""
        return {check: not self.verdict.failures(check=check) for check in CHECKS}

    @property
    def warnings(self) -> list[str]:
        """The notes of checks that passed."""
        return [f"{finding.check}: {finding}" for finding in self.verdict.notes()]

    def to_dict(self) -> dict[str, Any]:
        findings = [asdict(finding) for finding in self.verdict.select()]
        for finding in findings:
            finding["warning"] = finding.pop("is_note")
        return {
            "passed": self.passed,
            "digest": self.digest or None,
            "checks": self.checks,
            "findings": findings,
        }

    def __bool__(self) -> bool:
        return self.passed

    def __fspath__(self) -> str:
        return str(self.folder)


class Release(_Checked):
    """A built release. It is a path too, so `open_set` and `verify` take it as it is."""

    def __init__(self, outcome: Outcome, seconds: float) -> None:
        super().__init__(outcome.folder, outcome.verdict)
        self._outcome, self._seconds = outcome, seconds
        self.name: str = outcome.index.name
        """The recipe's name."""
        self.changed: bool = outcome.changed
        """Whether the folder holds another release than before."""
        self.changes: list[str] = outcome.changes
        """What was different about the inputs."""
        self.edits: list[str] = list(map(str, outcome.edits))
        """The recipe's keys that changed, with both values."""
        self.held: bool = outcome.held
        """Whether a rollback kept the build from running."""
        self.tokenized: int = outcome.tokenized
        """How many pieces of input, of about 4 MiB, had to be tokenized. 0 if the store had them all."""
        self.notes: list[str] = outcome.index.notes_on()
        """The build's own notes, on what is right and could be better."""

    @property
    def warnings(self) -> list[str]:
        """Each source's `notice`, and the notes of checks that passed."""
        return [*self._report.notices(), *super().warnings]

    @property
    def lanes(self) -> list[dict[str, Any]]:
        """A row of figures for each lane of each set, as `pandas.DataFrame` takes them."""
        return [
            {"set": figures.name, "lane": name} | {key: row[key] for key in LANE_KEYS}
            for figures in self._report.sets.values()
            for name, lane in figures.lanes.items()
            for row in [lane.to_dict()]
        ]

    @cached_property
    def _report(self) -> Report:
        return Report(self._outcome.index)

    def show(self) -> None:
        """Prints what `shardmill build` prints."""
        from shardmill.tools.summary import show_build

        show_build(self._outcome, self._seconds)

    def to_dict(self) -> dict[str, Any]:
        """What `shardmill build --json` prints."""
        work, sets = self._outcome.work, self._outcome.index.sets
        return {
            "folder": os.path.relpath(self.folder),
            "changed": self.changed,
            "changes": self.changes,
            "edits": self.edits,
            "held": self.held,
            "pieces": {lane: {"tokenized": w.tokenized, "reused": w.reused} for lane, w in work.items()},
            "sets": {
                name: {lane: entry.account.model_dump(mode="json") for lane, entry in record.lanes.items()}
                for name, record in sets.items()
            },
            **super().to_dict(),
            "warnings": self.warnings,
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        documents, tokens = (sum(row[key] for row in self.lanes) for key in ("documents", "tokens"))
        sizes = f"{counted(documents, 'document')}, {counted(tokens, 'token')}"
        return f"<Release {os.path.relpath(self.folder)}: {sizes}>"

    def _repr_html_(self) -> str:
        from shardmill.api.notebook import release_html

        state = "every check passed" if self.passed else f"FAILED {listed(self.failures, FAILURES_SHOWN)}"
        line = f"{os.path.relpath(self.folder)} · {state}" + " · nothing to tokenize" * (not self.tokenized)
        notes = [*self.warnings, *self._report.notes()]
        return release_html(self.folder, self.digest, self._report, line, notes)


class Verification(_Checked):
    """What the checks found in a folder. It is false if one failed."""

    def __init__(self, verified: "Verified") -> None:
        super().__init__(verified.root, verified.verdict)
        self.skipped: dict[str, str] = verified.skipped
        """The checks that could not run, and why."""
        self.partial: dict[str, str] = verified.partial
        """The checks that ran in part, and what they left out."""

    @property
    def checks(self) -> dict[str, bool | None]:
        """Whether each check passed. None if it could not run."""
        return super().checks | dict.fromkeys(self.skipped)

    def show(self) -> None:
        """Prints what `shardmill verify` prints."""
        from shardmill.tools.summary import show_checks

        show_checks(self.verdict, self.skipped, self.partial)

    def to_dict(self) -> dict[str, Any]:
        """What `shardmill verify --json` prints."""
        folder = printable(os.path.relpath(self.folder))
        return {"folder": folder, **super().to_dict(), "skipped": self.skipped, "partial": self.partial}

    def __repr__(self) -> str:
        found = "passed" if self.passed else f"FAILED {listed(self.failures, FAILURES_SHOWN)}"
        skipped = f"; skipped {', '.join(self.skipped)}" if self.skipped else ""
        return printable(f"<Verification of {os.path.relpath(self.folder)}: {found}{skipped}>")


class ChecksFailed(ShardmillError):
    """A new release failed a check, so its folder was left as it was."""

    def __init__(self, message: str, release: Release | None = None) -> None:
        super().__init__(message)
        self.release = release

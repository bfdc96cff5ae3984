"""What `build` and `verify` return: figures as plain data, and a display for Jupyter."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardmill.api.history import Build
from shardmill.base.display import listed, printable
from shardmill.base.errors import ShardmillError
from shardmill.layouts import layout_of
from shardmill.release.findings import CHECKS, Verdict
from shardmill.tools.report import verdict_json

if TYPE_CHECKING:
    from shardmill.checks.folder import Verified

FAILURES_SHOWN = 3


class _Checked:
    def __init__(self, folder: Path, verdict: Verdict) -> None:
        self.folder: Path = folder
        self.verdict = verdict

    @property
    def passed(self) -> bool:
        return self.verdict.passed

    @property
    def digest(self) -> str:
        """Names the release's bytes."""
        return self.verdict.digest

    @property
    def checks(self) -> dict[str, bool | None]:
        """Whether each check passed. None if it could not run."""
        return {check: not self.verdict.failures(check=check) for check in CHECKS}

    @property
    def failures(self) -> list[str]:
        return [f"{finding.check}: {finding}" for finding in self.verdict.failures()]

    @property
    def warnings(self) -> list[str]:
        return [f"{finding.check}: {finding}" for finding in self.verdict.select() if finding.is_note]

    def __bool__(self) -> bool:
        return self.passed

    def __fspath__(self) -> str:
        return str(self.folder)


class Release(_Checked):
    """A built release. It is a path too, so `open_set` and `verify` take it as it is."""

    def __init__(self, build: Build) -> None:
        self._outcome = outcome = build.outcome
        super().__init__(outcome.folder, outcome.verdict)
        self.name: str = outcome.index.name
        self.changed: bool = outcome.changed  # whether the folder holds another release than before
        self.changes: list[str] = outcome.changes  # what was different about the inputs
        self.edits: list[str] = list(
            map(str, outcome.edits)
        )  # the recipe's keys that changed, with both values
        self.held: bool = outcome.held  # whether a rollback kept the build from running
        self.tokenized: int = outcome.tokenized  # pieces; 0 if the store had them all

    @property
    def warnings(self) -> list[str]:
        return [*self._outcome.index.notices(), *super().warnings]

    @property
    def notes(self) -> list[str]:
        """On what is right, and could be better."""
        return self._outcome.index.notes_on()

    @property
    def lanes(self) -> list[dict[str, Any]]:
        """A row for each lane of each set, as `pandas.DataFrame` takes them."""
        rows = []
        for name, record in self._outcome.index.sets.items():
            totals, shares = record.totals(), layout_of(record).shares(record)
            rows += [
                {
                    "set": name,
                    "lane": lane,
                    "records": entry.account.records,
                    "documents": entry.account.documents,
                    "tokens": entry.account.written,
                    "trained_tokens": totals[lane].trained_tokens,
                    **{key: shares.get(lane, {}).get(key) for key in ("requested", "achieved", "epochs")},
                    "dropped": dict(entry.account.dropped),
                }
                for lane, entry in record.lanes.items()
            ]
        return rows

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
            **verdict_json(self.verdict),
            "warnings": self.warnings,
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        documents, tokens = (sum(row[key] for row in self.lanes) for key in ("documents", "tokens"))
        return f"<Release {os.path.relpath(self.folder)}: {documents:,} documents, {tokens:,} tokens>"

    def _repr_html_(self) -> str:
        from shardmill.api.notebook import release_html

        state = "every check passed" if self.passed else f"FAILED {listed(self.failures, FAILURES_SHOWN)}"
        summary = f"{os.path.relpath(self.folder)} · {state} · {self.tokenized:,} pieces tokenized"
        return release_html(
            self.folder, self.digest, self._outcome.index, summary, [*self.warnings, *self.notes]
        )


class Verification(_Checked):
    """What the checks found in a folder. It is false if one failed."""

    def __init__(self, verified: "Verified") -> None:
        super().__init__(verified.root, verified.verdict)
        self.skipped: dict[str, str] = verified.skipped  # checks that could not run, and why
        self.partial: dict[str, str] = verified.partial  # checks that ran, and what they left out

    @property
    def checks(self) -> dict[str, bool | None]:
        return super().checks | dict.fromkeys(self.skipped)

    def to_dict(self) -> dict[str, Any]:
        """What `shardmill verify --json` prints."""
        return {
            "folder": printable(os.path.relpath(self.folder)),
            **verdict_json(self.verdict),
            "digest": self.digest or None,
            "checks": self.checks,
            "skipped": self.skipped,
            "partial": self.partial,
        }

    def __repr__(self) -> str:
        found = "passed" if self.passed else f"FAILED {listed(self.failures, FAILURES_SHOWN)}"
        skipped = f"; skipped {', '.join(self.skipped)}" if self.skipped else ""
        return printable(f"<Verification of {os.path.relpath(self.folder)}: {found}{skipped}>")


class ChecksFailed(ShardmillError):
    """A new release failed a check, so its folder was left as it was."""

    def __init__(self, message: str, release: Release | None = None) -> None:
        super().__init__(message)
        self.release = release

    @classmethod
    def of(cls, release: Release) -> "ChecksFailed":
        shown = listed(release.failures, FAILURES_SHOWN)
        return cls(
            f"A check failed, so {os.path.relpath(release.folder)} was left as it was. {shown}.", release
        )

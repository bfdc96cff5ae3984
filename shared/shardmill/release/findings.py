"""What the checks find."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, get_args

from shardmill.base.display import listed

FAULTS_SHOWN = 3
Check = Literal[
    "token_counts", "mixture_shares", "mask_validity", "hash_integrity", "exclusions", "source_fidelity"
]
CHECKS: tuple[Check, ...] = get_args(Check)
DESCRIPTIONS = {
    "token_counts": "The files hold the stated counts, and only ids of the vocabulary.",
    "mixture_shares": "Every lane is there, in the share that the recipe asks for.",
    "mask_validity": "Every conversation trains a reply, and no header or padding.",
    "hash_integrity": "Every file has the hash that MANIFEST.sha256 lists.",
    "exclusions": "No validation, held-out or removed text is trained on; `dedup` holds.",
    "source_fidelity": "Sampled documents decode to the records that they came from.",
}


def shard_name(index: int) -> str:
    """A shard in messages, and its partition key."""
    return str(index) if index >= 0 else f"val_{-1 - index}"


@dataclass(frozen=True)
class Finding:
    check: str
    file: str
    message: str  # continues a sentence that starts with the file's name
    is_note: bool = False  # else the check fails
    shard: int | None = None

    def __str__(self) -> str:
        return f"{self.file} {self.message}" + (
            "" if self.shard is None else f" (shard {shard_name(self.shard)})"
        )

    def at(self, shard: int) -> "Finding":
        return replace(self, shard=shard)


def failures(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if not finding.is_note]


def notes(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.is_note]


def faults_text(findings: Iterable[Finding]) -> str:
    """One fault often fails several checks, and one file several ways. Each file is named once."""
    by_file: dict[str, list[Finding]] = {}
    for finding in failures(findings):
        by_file.setdefault(finding.file, []).append(finding)
    lines = [f"{same[0]} [{', '.join(dict.fromkeys(f.check for f in same))}]" for same in by_file.values()]
    return listed(lines, FAULTS_SHOWN)


@dataclass(frozen=True)
class Verdict:
    """The findings for one release, by set."""

    digest: str  # of the bytes that were read
    findings: dict[str, list[Finding]]

    @property
    def passed(self) -> bool:
        return not self.failures()

    def select(self, check: str | None = None) -> list[Finding]:
        """Each once, though a fault in a file of the whole release counts against every set."""
        found = (finding for findings in self.findings.values() for finding in findings)
        return list(dict.fromkeys(finding for finding in found if check in (None, finding.check)))

    def failures(self, check: str | None = None) -> list[Finding]:
        return failures(self.select(check))

    def notes(self, check: str | None = None) -> list[Finding]:
        return notes(self.select(check))

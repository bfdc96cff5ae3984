"""What the checks find."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

Check = Literal[
    "token_counts", "mixture_shares", "mask_validity", "hash_integrity", "exclusions", "source_fidelity"
]
CHECKS: tuple[Check, ...] = get_args(Check)
DESCRIPTIONS = {
    "token_counts": "Files, manifests and the lanes' accounts agree, and every id is inside the vocabulary.",
    "mixture_shares": "Every lane is there, in the share that the recipe asks for.",
    "mask_validity": "Masks and padding are well formed, every conversation trains a reply, and no header is trained.",
    "hash_integrity": "Every file has the hash that MANIFEST.sha256 lists, and every shard its fingerprint.",
    "exclusions": "No validation copy, held-out text, removed record or forbidden duplicate is trained on.",
    "source_fidelity": "Sampled documents decode to their source records, and only their replies are trained.",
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


@dataclass(frozen=True)
class Verdict:
    """The findings for one release, by set."""

    digest: str  # of the bytes that were read
    findings: dict[str, list[Finding]]

    @property
    def passed(self) -> bool:
        return not self.failures()

    def failures(
        self, name: str | None = None, check: str | None = None, shard: int | None = None
    ) -> list[Finding]:
        return [finding for finding in self.select(name, check, shard) if not finding.is_note]

    def select(
        self, name: str | None = None, check: str | None = None, shard: int | None = None
    ) -> list[Finding]:
        sets = self.findings.values() if name is None else [self.findings[name]]
        found = (
            f for findings in sets for f in findings if check in (None, f.check) and shard in (None, f.shard)
        )
        return list(dict.fromkeys(found))

"""A document that is to be compared, and what its lane may rightly have left out of it."""

from dataclasses import dataclass

import numpy as np

from shardmill.checks.fidelity.reference import Reference, variables_read
from shardmill.checks.fidelity.strings import String
from shardmill.lanes.job import Job

# What each count in a piece's account excuses.
EXCUSES = {
    "reasoning": "template_omits_reasoning",
    "reply": "template_omits_text_beside_call",
    "trailing": "turns_after_last_reply",
    "tool_name": "template_omits_tool_definitions",
}


@dataclass(frozen=True)
class SampledDocument:
    ids: np.ndarray
    mask: np.ndarray | None
    whole: bool  # False for a part of a text or of a conversation
    # All the documents of a conversation that became several, given with the first of them that is compared.
    parts: tuple["SampledDocument", ...] = ()
    # Of a passage of continuous text: the characters before it, and whether the text ends with it.
    lead: str = ""
    last: bool = True

    def trained_runs(self, reference: Reference) -> list[str]:
        mask = np.zeros(0, bool) if self.mask is None else self.mask != 0
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
        return [
            reference.decode(self.ids[a:b].tolist()) for a, b in zip(edges[::2], edges[1::2], strict=True)
        ]


@dataclass(frozen=True)
class Expected:
    job: Job
    special: dict[str, int]
    accounted: frozenset[str]  # keys that are reported as unread, ignored, or read by `where`
    flagged: frozenset[str]

    def covers(self, path: str) -> bool:
        path = folded(path)
        return any(path == key or path.startswith(f"{key}.") for key in map(folded, self.accounted))

    def is_variable(self, path: str) -> bool:
        """Whether it lies in a column that the chat template reads."""
        is_rendered = self.job.kind == "chat" and self.job.options.template == "chat"
        return is_rendered and path.partition(".")[0] in variables_read(self.job.tokenizer.all_templates)

    def needs(self, string: String) -> bool:
        options = self.job.options
        if (
            string.kind in ("optional", "json")
            or EXCUSES.get(string.kind) in self.flagged
            or self.covers(string.path)
        ):
            return False
        if self.is_variable(string.path):  # a template writes what it likes of these, but a document's text
            return folded(string.path) in ("documents", "documents.text", "documents.content")
        if string.kind == "tool_name":
            return self.job.kind == "chat" and options.template == "chat"
        return string.kind != "reasoning" or options.reasoning == "keep"


def folded(key: str) -> str:
    return ".".join(part.strip() for part in key.casefold().split("."))

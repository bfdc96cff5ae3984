"""A lane's account. Nothing is lost silently: what was read is what was kept plus what was dropped."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from shardmill.base.errors import Rejected
from shardmill.base.models import Model
from shardmill.base.notes import Notes
from shardmill.base.store import PieceAccount
from shardmill.filters.redaction import redacted
from shardmill.lanes.questions import SourceTotals, questions
from shardmill.lanes.unread import columns_read, counted, describe_unread
from shardmill.recipe.model import Recipe

EXAMPLES_PER_LANE, EXAMPLES_PER_PIECE = 50, 20


class Example(Model):
    where: str
    reason: str


class LaneAccount(Model):
    records: int  # read from the sources
    extra_parts: int = 0  # documents beyond the first, of conversations that became several
    repeated: int = 0  # documents used again in a later epoch
    dropped: dict[str, int] = {}  # documents, by reason
    documents: int  # kept: records + extra_parts + repeated - dropped
    tokens: int  # of the kept documents, before any cut
    cut: dict[str, int] = {}  # tokens of kept documents that no shard holds, by reason
    flagged: dict[str, int] = {}  # kept documents that deserve a look, by reason, and redacted addresses
    examples: tuple[Example, ...] = ()  # where the first broken or empty records are

    @property
    def written(self) -> int:
        return self.tokens - sum(self.cut.values())


# What a note says of the records that were left out, or flagged, for each of these reasons.
_KEEP = "To judge them yourself, name that column in the lane's `where`."
NOTES = {
    "other_split": "left out {records} whose own column names another split. The source's `split` chooses one.",
    "label_false": f"left out {{records}} with `label: false`, which marks a reply to avoid. {_KEEP}",
    "marked_bad": f"left out {{records}} whose reply a column such as `is_correct` or `reward` marks as bad. {_KEEP}",
    "cut_off": f"left out {{records}} whose reply was cut off, as a column such as `finish_reason` says. {_KEEP}",
    "empty_prompt": "left out {records} in which a user's turn is empty.",
    "has_media": "left out {records} with images, sound or files.",
    "tools_in_system_prompt": "in {records} the system prompt has the tool definitions, so `tools` is not written too.",
    "spells_control_tokens": "control tokens are spelled out in {records}, and stay plain characters. "
    "The lane's `allow_tokens` names those that should become ids.",
}
_REDACTED = (("redacted_email", "e-mail"), ("redacted_ip", "IP"))


@dataclass
class OpenAccount:
    """An account while it is being kept."""

    records: int = 0
    extra_parts: int = 0
    repeated: int = 0
    documents: int = 0
    tokens: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    cut: Counter[str] = field(default_factory=Counter)
    flagged: Counter[str] = field(default_factory=Counter)
    examples: list[Example] = field(default_factory=list)
    sources: dict[str, SourceTotals] = field(default_factory=lambda: defaultdict(SourceTotals))

    def add(self, source: str, piece: PieceAccount, file: str = "a file") -> None:
        self.records += piece.records
        self.extra_parts += piece.extra_parts
        if piece.dropped or piece.flagged:
            self.dropped.update(piece.dropped)
            self.flagged.update(piece.flagged)
        self.sources[source].add(piece, file)

    def stop_on_questions(self, lane: str, recipe: Recipe, ended: bool = False) -> None:
        for source, totals in self.sources.items():
            for question in questions(totals, recipe.sources[source], recipe.lanes[lane], ended):
                raise question.for_recipe(lane, source)

    def report(self, lane: str, recipe: Recipe, notes: Notes) -> None:
        """Stops on what the recipe has not answered, and adds the notes."""
        self.stop_on_questions(lane, recipe, ended=True)
        found: dict[str, list[str]] = {}
        for source, totals in sorted(self.sources.items()):
            subject = f"Source `{source}`" + f" in lane `{lane}`" * (lane != source)
            texts = {
                "unread": describe_unread(totals.unread, totals.records, columns_read(recipe.lanes[lane]))
            }
            for kind, text in NOTES.items():
                if count := totals.dropped[kind] + totals.flagged[kind]:
                    texts[kind] = text.format(records=counted(count, "record"))
            if emails_and_ips := [
                (name, totals.flagged[key]) for key, name in _REDACTED if totals.flagged[key]
            ]:
                listed = (f"{count:,} {name} address{'es' * (count > 1)}" for name, count in emails_and_ips)
                texts["redacted"] = f"redacted {' and '.join(listed)}."
            for kind, text in texts.items():
                found.setdefault(kind, []).extend([f"{subject}: {text}"] * bool(text))
        for kind, said_of_each in found.items():
            if said_of_each:
                notes.add(lane, kind, " ".join(said_of_each))

    def drop(self, lengths: np.ndarray, reason: str) -> None:
        """Takes out documents that were counted as kept."""
        self.drop_counted(len(lengths), int(lengths.sum(dtype=np.int64)), reason)

    def drop_counted(self, documents: int, tokens: int, reason: str) -> None:
        self.dropped[reason] += documents
        self.documents -= documents
        self.tokens -= tokens

    def merge(self, placed: "OpenAccount") -> None:
        """Adds what a layout cut, repeated or left out."""
        self.repeated += placed.repeated
        self.documents += placed.documents
        self.tokens += placed.tokens
        self.dropped.update(placed.dropped)
        self.cut.update(placed.cut)

    def repeat(self, lengths: np.ndarray) -> None:
        self.repeated += len(lengths)
        self.documents += len(lengths)
        self.tokens += int(lengths.sum(dtype=np.int64))

    def close(self) -> LaneAccount:
        return LaneAccount(
            records=self.records,
            extra_parts=self.extra_parts,
            repeated=self.repeated,
            dropped=dict(sorted((+self.dropped).items())),
            documents=self.documents,
            tokens=self.tokens,
            cut=dict(sorted((+self.cut).items())),
            flagged=dict(sorted((+self.flagged).items())),
            examples=tuple(self.examples[:EXAMPLES_PER_LANE]),
        )


@dataclass
class OpenPieceAccount:
    """A piece's account while its records are read."""

    dropped: Counter[str] = field(default_factory=Counter)
    flagged: Counter[str] = field(default_factory=Counter)
    unread: dict[str, list[int]] = field(default_factory=dict)
    broken: int = 0
    examples: list[tuple[int, str, str]] = field(default_factory=list)

    def reject(self, row: int, rejected: Rejected, redact: tuple[str, ...] = ()) -> None:
        self.dropped[rejected.reason] += 1
        self.broken += rejected.broken
        worth_showing = rejected.broken or rejected.detail or rejected.reason == "empty"
        if worth_showing and self.dropped[rejected.reason] <= EXAMPLES_PER_PIECE:
            self.examples.append((row, rejected.reason, redacted(rejected.detail, redact)[:300]))

    def close(self, rows: int, records: int) -> PieceAccount:
        return PieceAccount(
            rows, records, self.broken, self.dropped, self.flagged, sorted(self.examples), self.unread
        )

"""A release's figures, worked out once from its index.

The terminal, the JSON, the card, the inspect page and Dagster all show this model, and count nothing themselves.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardmill.base.display import Table, counted
from shardmill.base.reasons import meaning
from shardmill.lanes.account import LaneAccount
from shardmill.layouts import layout_of
from shardmill.release.index import Index, SetRecord

LONGEST_NAMES = 20  # characters of several lanes' names beside a count. Longer ones are only counted
# `short_row` is also the reason for a table's row with too few cells. Only the layout's cuts tokens.
SHORT_ROW = "`short_rows` put padding in its place."
ADDED = {
    "repeated": "The document is used again in a later epoch.",
    "extra_parts": "A conversation became several documents.",
}


class LaneFigures(NamedTuple):
    records: int  # that were read
    documents: int  # that were kept, in both splits
    tokens: int
    dropped: dict[str, int]  # documents, by reason
    added: dict[str, int]  # documents beyond one for each record, by the keys of `ADDED`
    cut: dict[str, int]  # tokens of kept documents, by reason
    flagged: dict[str, int]  # kept documents that deserve a look, by reason
    examples: list[tuple[str, str]]  # the place and reason of the first broken or empty records
    # The rest is known once the lane is in a set.
    kind: str = ""
    sources: tuple[str, ...] = ()
    link: str | None = None
    withheld: str | None = None
    absent: bool = False  # withheld, and this is the published copy, which lacks its shards
    trained_tokens: int = 0  # the targets in the training split
    validation_tokens: int = 0
    scored_tokens: int = 0  # the targets in the validation split
    requested: float | None = None  # the weight
    achieved: float | None = None  # the share of the training shards
    epochs: float | None = None
    filters: Mapping[str, str] = {}  # the filter that gave each reason

    @classmethod
    def of(cls, account: LaneAccount, **in_set: Any) -> "LaneFigures":
        examples = [(example.where, example.reason) for example in account.examples]
        sizes = account.records, account.documents, account.written
        added = {key: count for key in ADDED if (count := getattr(account, key))}
        return cls(*sizes, account.dropped, added, account.cut, account.flagged, examples, **in_set)

    @property
    def untrained_tokens(self) -> int:
        """Those of the training split that are no targets, such as prompts."""
        return 0 if self.absent else self.tokens - self.validation_tokens - self.trained_tokens

    def mixture(self) -> dict[str, str]:
        """Its place in the set's mixture, as text. What the layout does not have is empty."""
        formats = {
            "requested": (self.requested, ".2%"),
            "achieved": (self.achieved, ".2%"),
            "epochs": (self.epochs, ",.2f"),
        }
        return {key: "" if value is None else format(value, spec) for key, (value, spec) in formats.items()}

    def to_dict(self) -> dict[str, Any]:
        """For scripts, `trained_tokens` has always counted the targets of both splits, as the index does."""
        targets = None if self.absent else self.trained_tokens + self.scored_tokens
        return self._asdict() | {"trained_tokens": targets, "dropped": dict(self.dropped)}


class SetFigures(NamedTuple):
    name: str
    layout: str
    shards: int
    validation_shards: int
    lanes: dict[str, LaneFigures]

    def total(self, figure: str) -> int:
        return sum(getattr(lane, figure) for lane in self.lanes.values())

    @property
    def headline(self) -> str:
        sizes = (counted(self.total(f"{noun}s"), noun) for noun in ("document", "token"))
        apart = f", {self.validation_shards:,} of them for validation" if self.validation_shards else ""
        return f"{' and '.join(sizes)} in {counted(self.shards, f'{self.layout} shard')}{apart}"

    def kept(self) -> Table:
        """A row for each lane. A column that would say nothing new is left out."""
        lanes = self.lanes.values()
        columns: dict[str, list[object]] = {
            "lane": [*self.lanes],
            "records": [lane.records for lane in lanes],
            "documents": [lane.documents for lane in lanes],
            "tokens": [lane.tokens for lane in lanes],
            "= trained": ["" if lane.absent else lane.trained_tokens for lane in lanes],
            "+ untrained": [lane.untrained_tokens or "" for lane in lanes],
            "+ validation": [lane.validation_tokens or "" for lane in lanes],
            **{key: [lane.mixture()[key] for lane in lanes] for key in ("requested", "achieved", "epochs")},
            "": [
                f"same as {lane.link}" if lane.link else "withheld" if lane.withheld else "" for lane in lanes
            ],
        }
        obvious = {
            "= trained": columns["= trained"] == columns["tokens"],
            "requested": len(lanes) == 1 or columns["requested"] == columns["achieved"],
            "achieved": len(lanes) == 1,
            "epochs": set(columns["epochs"]) == {"1.00"},
        }
        shown = {title: cells for title, cells in columns.items() if not obvious.get(title)}
        return Table([*shown], list(zip(*shown.values(), strict=True))).without_empty_columns()


def reason_tables(lanes: Mapping[str, LaneFigures], places: bool = False) -> list[Table]:
    """What was dropped, added, cut and flagged, and why. With `places`, a reason's first record is named."""
    examples = [example for lane in lanes.values() for example in lane.examples] if places else []
    firsts = {reason: f" First at {where}." for where, reason in reversed(examples)}
    titles = {"dropped": "dropped", "added": "added", "cut": "tokens cut", "flagged": "kept, but flagged"}
    tables = (
        Table([title, "why"], _by_reason(lanes, figure, firsts if figure == "dropped" else {}))
        for figure, title in titles.items()
    )
    return [table for table in tables if table.rows]


def _by_reason(
    lanes: Mapping[str, LaneFigures], figure: str, additions: Mapping[str, str]
) -> list[tuple[str, str]]:
    """The commonest reason comes first. A filter has one row, which names its rules."""
    found: dict[str, Counter[str]] = defaultdict(Counter)  # by reason, and then by lane
    rules: dict[str, Counter[str]] = defaultdict(Counter)  # by filter
    meanings = dict(ADDED)
    for name, lane in lanes.items():
        meanings |= {"short_row": SHORT_ROW} if "short_row" in lane.cut else {}
        for reason, count in getattr(lane, figure).items():
            found[lane.filters.get(reason, reason)][name] += count
            if step := lane.filters.get(reason):
                rules[step][reason.removeprefix(f"{step}_")] += count
    rows = []
    for reason, counts in sorted(found.items(), key=lambda each: -each[1].total()):
        names = ", ".join(counts)
        if len(counts) > 1 and len(names) > LONGEST_NAMES:
            names = f"{len(counts)} lanes"
        label = f"{counts.total():,} {reason}" + f" ({names})" * (len(lanes) > 1)
        failed = ", ".join(f"`{rule}` ({count:,})" for rule, count in rules[reason].most_common())
        why = f"Failed the filter's {failed}." if failed else meanings.get(reason) or meaning(reason) or ""
        rows.append((label, why + additions.get(reason, "")))
    return rows


class Report:
    def __init__(self, index: Index) -> None:
        self.index = index
        self.sets = {name: _figures_of(record) for name, record in index.sets.items()}

    def notices(self, set_name: str | None = None, lane: str | None = None) -> list[str]:
        """What the recipe states about its sources, or about those of one set or lane."""
        return self.index.notices(self._part(set_name, lane))

    def notes(self, set_name: str | None = None, lane: str | None = None) -> list[str]:
        """Without those that only repeat a count of the tables. Unused columns matter least, and come last."""
        lanes = (each for figures in self.sets.values() for each in figures.lanes.values())
        shown = {reason for each in lanes for reason in (*each.dropped, *each.flagged)}
        notes = [note for note in self.index.notes if note.kind not in shown]
        notes.sort(key=lambda note: note.kind == "unread")
        return self.index.but(notes=notes).notes_on(self._part(set_name, lane))

    def _part(self, set_name: str | None, lane: str | None) -> SetRecord | None:
        record = self.index.sets[set_name] if set_name else None
        return record.but(name="", lanes={lane: record.lanes[lane]}) if record and lane else record

    def sources(self) -> Table:
        lanes = {name: lane for figures in self.sets.values() for name, lane in figures.lanes.items()}
        rows = []
        for name, source in self.index.sources.items():
            readers = ", ".join(lane for lane, figures in lanes.items() if name in figures.sources)
            origin = ", ".join(filter(None, [source.origin, source.config, source.split]))
            commits = " ".join(revision[:12] for revision in source.revisions)
            terms = source.license or "not stated"
            rows.append((name, readers if readers != name else "", origin, commits, source.files, terms))
        return Table(["source", "lanes", "from", "commits", "files", "licence"], rows).without_empty_columns()

    @property
    def tokenizer(self) -> str:
        tokenizer = self.index.tokenizer
        commit = f" at commit {tokenizer.revision[:12]}" if tokenizer.revision else ""
        # Its folder's name says nothing where that is only `tokenizer`.
        name = [tokenizer.name + commit] if tokenizer.name != "tokenizer" else []
        special = [f"{token.upper()} is {number}" for token, number in tokenizer.special.items()]
        return ", ".join([*name, f"{tokenizer.vocab_size:,} ids", *special])

    @property
    def scale(self) -> str:
        """Empty for a release of full size."""
        scale = self.index.scale
        return f"This is a trial run, at {scale:g} of the recipe's size." if scale != 1 else ""


def _figures_of(record: SetRecord) -> SetFigures:
    train, validation = record.totals("train"), record.totals("validation")
    shares, lanes = layout_of(record).shares(record), {}
    for name, lane in record.lanes.items():
        lanes[name] = LaneFigures.of(
            lane.account,
            kind=lane.kind,
            sources=lane.sources,
            link=lane.link,
            withheld=lane.withheld,
            absent=lane.absent,
            trained_tokens=train[name].trained_tokens,
            validation_tokens=validation[name].tokens,
            scored_tokens=validation[name].trained_tokens,
            filters=lane.funnel.filters,
            **shares.get(name, {}),
        )
    apart = sum(shard.split == "validation" for shard in record.shards)
    return SetFigures(record.name, record.spec.layout, len(record.shards), apart, lanes)

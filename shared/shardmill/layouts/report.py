"""A release's figures, worked out once from its index.

The terminal, the JSON, the card, the inspect page and Dagster all show this model, and count nothing themselves.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardmill.base.display import Table, counted, in_words
from shardmill.base.reasons import meaning
from shardmill.lanes.account import LaneAccount
from shardmill.layouts import layout_of
from shardmill.release.index import Index, SetRecord

LONGEST_NAMES = 20  # characters of several lanes' names beside a count. Longer ones are only counted


class LaneFigures(NamedTuple):
    records: int  # that were read
    documents: int  # that were kept, in both splits
    tokens: int
    dropped: dict[str, int]  # documents, by reason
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
        return cls(*sizes, account.dropped, account.cut, account.flagged, examples, **in_set)

    def mixture(self) -> dict[str, str]:
        """Its place in the set's mixture, as text. What the layout does not have is empty."""
        formats = {"weight": (self.requested, ".2%"), "share": (self.achieved, ".2%"), "epochs": (self.epochs, ",.2f")}
        return {key: "" if value is None else format(value, spec) for key, (value, spec) in formats.items()}

    def to_dict(self) -> dict[str, Any]:
        """For scripts, `trained_tokens` has always counted the targets of both splits, as the index does."""
        targets = None if self.absent else self.trained_tokens + self.scored_tokens
        return self._asdict() | {"trained_tokens": targets, "dropped": dict(self.dropped)}


class SetFigures(NamedTuple):
    name: str
    layout: str
    shards: int
    lanes: dict[str, LaneFigures]

    def total(self, figure: str) -> int:
        return sum(getattr(lane, figure) for lane in self.lanes.values())

    @property
    def headline(self) -> str:
        sizes = (counted(self.total(f"{noun}s"), noun) for noun in ("document", "token"))
        return f"{' and '.join(sizes)} in {counted(self.shards, 'shard')} ({self.layout} layout)"

    def kept(self) -> Table:
        """A row for each lane. A column that would say nothing new is left out."""
        lanes = self.lanes.values()
        columns: dict[str, list[object]] = {
            "lane": [*self.lanes],
            "records": [lane.records for lane in lanes],
            "documents": [lane.documents for lane in lanes],
            "tokens": [lane.tokens for lane in lanes],
            "trained": ["" if lane.absent else lane.trained_tokens for lane in lanes],
            "validation": [lane.validation_tokens or "" for lane in lanes],
            **{key: [lane.mixture()[key] for lane in lanes] for key in ("weight", "share", "epochs")},
            "": [f"= {lane.link}" if lane.link else "withheld" if lane.withheld else "" for lane in lanes],
        }
        obvious = {
            "trained": columns["trained"] == columns["tokens"],
            "weight": len(lanes) == 1 or columns["weight"] == columns["share"],
            "share": len(lanes) == 1,
            "epochs": set(columns["epochs"]) == {"1.00"},
        }
        shown = {title: cells for title, cells in columns.items() if not obvious.get(title)}
        return Table([*shown], list(zip(*shown.values(), strict=True))).without_empty_columns()

    def tables(self) -> list[Table]:
        """What was kept, what was left out, and what deserves a look."""
        return [table for table in (self.kept(), left_out(self.lanes), flagged(self.lanes)) if table.rows]


def left_out(lanes: Mapping[str, LaneFigures], places: bool = False) -> Table:
    """Documents that were dropped, and then tokens that were cut. With `places`, the first record is named."""
    examples = [example for lane in lanes.values() for example in lane.examples] if places else []
    firsts = {reason: f" First at {where}." for where, reason in reversed(examples)}
    rows = _by_reason(lanes, "dropped", "", firsts) + _by_reason(lanes, "cut", "tokens, ", {})
    return Table(["left out", "why"], rows)


def flagged(lanes: Mapping[str, LaneFigures]) -> Table:
    return Table(["kept, but worth a look", "why"], _by_reason(lanes, "flagged", "", {}))


def _by_reason(
    lanes: Mapping[str, LaneFigures], figure: str, unit: str, additions: Mapping[str, str]
) -> list[tuple[str, str]]:
    """The commonest reason comes first. A filter's rules are added up."""
    found: dict[str, Counter[str]] = {}
    for name, lane in lanes.items():
        for reason, count in getattr(lane, figure).items():
            found.setdefault(lane.filters.get(reason, reason), Counter())[name] += count
    filters, rows = {name for lane in lanes.values() for name in lane.filters.values()}, []
    for reason, counts in sorted(found.items(), key=lambda each: -each[1].total()):
        names = ", ".join(counts)
        if len(counts) > 1 and len(names) > LONGEST_NAMES:
            names = f"{len(counts)} lanes"
        label = f"{counts.total():,} {unit}{in_words(reason)}" + f" ({names})" * (len(lanes) > 1)
        why = f"The filter `{reason}` rejects the text." if reason in filters else meaning(reason) or ""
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
    return SetFigures(record.name, record.spec.layout, len(record.shards), lanes)

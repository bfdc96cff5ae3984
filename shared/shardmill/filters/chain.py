"""A lane's filters, run in order on one piece.

A filter is given only the documents that earlier ones kept. Its measures are stored, so a new threshold is only
compared with them.
"""

import importlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from shardmill.base.digests import bytes_digest, digest
from shardmill.base.errors import ShardmillError
from shardmill.base.store import Store
from shardmill.filters.derived import Derived
from shardmill.filters.files import FilterFile
from shardmill.filters.scripts import UNSPACED_LANGUAGES
from shardmill.filters.texts import Batch, Texts, batches
from shardmill.recipe.fields import Call
from shardmill.recipe.filters import FileName, Filtering, GopherQuality, Language, Options
from shardmill.recipe.functions import FAULTS, Function

# Raise this when a built-in filter measures or rewrites a text differently.
RULES_VERSION = 2
VERDICTS = "verdicts"  # among a piece's derived files
VERDICT = np.dtype([("document", "<u4"), ("rule", "<u4"), ("value", "<f4"), ("label", "S8")])
SCORED = 1 << 31  # with a filter's place added, the `rule` of an entry that gives a score and drops nothing
MOST_REASONS = 50
# Shares of a lane. Below them, such documents are strays, as in any crawl.
MOST_UNSPACED, MOST_WITHOUT_STOP_WORDS = 0.05, 0.2
_REASON = re.compile(r"[a-z0-9_]{1,40}")


class Rule(NamedTuple):
    step: int  # the filter's place in the chain
    position: int  # the rule's place in the filter
    reason: str
    limit: float | None


@dataclass(frozen=True)
class BuiltIn:
    name: str
    options: Options
    needs: tuple[Function | FilterFile, ...] = ()  # what `options.needs` names, if anything

    def provides(self, name: str) -> Any:
        return getattr(importlib.import_module(f"shardmill.filters.rules.{self.name}"), name, None)

    @cached_property
    def key(self) -> str:
        """Covers what decides the measures, which the bounds on them do not."""
        dumped = self.options.model_dump(mode="json", exclude=set(self.options.NAMING))
        options = {key: dumped[key] for key in dumped if not self.options.is_rule(key)}
        return digest(self.name, options, *(each.key for each in self.needs))

    def measure(self, texts: Texts) -> Mapping[str, np.ndarray]:
        return self.provides("measure")(texts, self.options, *self.needs)

    def failures(self, measures: np.ndarray) -> list[tuple[str, float | None, np.ndarray, np.ndarray]]:
        """Each rule's reason and limit, what it measured, and which documents fail it."""
        found: list[tuple[str, float | None, np.ndarray, np.ndarray]] = []
        for rule, limit in self.options.rules.items():
            values, beyond = (
                measures[rule[4:] or self.name],
                np.less if rule.startswith("min") else np.greater,
            )
            found.append((f"{self.name}_{rule}", limit, values, beyond(values, np.float32(limit))))
        if self.provides("rewrite"):
            found.append((f"{self.name}_nothing_left", None, measures["left"], measures["left"] == 0))
        return found


@dataclass(frozen=True)
class Own:
    """A user's function. Its measure is a label: none to keep the text, or the rest of the reason."""

    function: Function

    @property
    def name(self) -> str:
        return re.sub(r"\W", "", self.function.name.rpartition(":")[2].rpartition(".")[2])

    @property
    def key(self) -> str:
        return self.function.key

    def provides(self, name: str) -> Any:
        return name == "ON_DEMAND"

    def measure(self, texts: Texts) -> Mapping[str, np.ndarray]:
        function = self.function.load()
        try:
            labels = [self._label(function(text)) for text in texts.strings]
        except FAULTS as error:
            raise self.function.failure(error) from None
        return {"label": np.array(labels)}

    def failures(self, measures: np.ndarray) -> list[tuple[str, float | None, np.ndarray, np.ndarray]]:
        labels, unknown = measures["label"], np.full(len(measures), np.nan)
        if len(distinct := np.unique(labels)) > MOST_REASONS:
            raise ShardmillError(
                f"{self.function.name} gave over {MOST_REASONS} different reasons. A reason names a rule, and "
                "is published, so leave the text and what was measured out of it."
            )
        return [
            (f"{self.name}_{label.decode()}".removesuffix("_-"), None, unknown, labels == label)
            for label in distinct[distinct != b""]
        ]

    def _label(self, answer: Any) -> str:
        if isinstance(answer, bool | np.bool_):
            return "" if answer else "-"
        if isinstance(answer, str) and _REASON.fullmatch(label := re.sub("[ -]", "_", answer.lower())):
            return label
        given = "another string" if isinstance(answer, str) else type(answer).__name__
        raise ShardmillError(
            f"{self.function.name} must return True to keep a text, and False or a reason to drop it, but "
            f"returned {given.replace('NoneType', 'None')}. A reason is up to 40 ASCII letters, digits and spaces."
        )


@dataclass(frozen=True)
class Chain:
    steps: tuple[BuiltIn | Own, ...] = ()
    drops_unspaced: bool = False

    @classmethod
    def of(
        cls,
        spec: Filtering,
        functions: Mapping[str, Function],
        files: Mapping[FileName, FilterFile] | None = None,
    ) -> Self:
        """`functions` has the keys of `spec.filter_calls`, and `files` those of `spec.filter_files`."""

        def found(at: int, needs: Call | FileName | None) -> tuple[Function | FilterFile, ...]:
            if needs is None:
                return ()
            return (functions[f"filters.{at}"] if isinstance(needs, Call) else (files or {})[needs],)

        steps = tuple(
            BuiltIn(name, part, found(at, part.needs))
            if isinstance(part, Options)
            else Own(functions[f"filters.{at}"])
            for at, entry in enumerate(spec.filters)
            for name, part in entry.parts.items()
        )
        for step in steps:
            if isinstance(step, BuiltIn) and (check := step.provides("check")):
                check(step.options, *step.needs)
        return cls(steps, spec.drop_unspaced)

    @cached_property
    def rewrites(self) -> dict[int, Any]:
        """The filters that rewrite text, by place, with all that decides how."""
        return {
            at: [RULES_VERSION, step.name, step.options.model_dump(include=step.provides("REWRITING"))]
            for at, step in enumerate(self.steps)
            if isinstance(step, BuiltIn) and step.provides("rewrite")
        }

    @cached_property
    def key(self) -> str:
        """Covers all that decides the verdicts."""
        steps = [[step.key, isinstance(step, BuiltIn) and step.options.rules] for step in self.steps]
        return digest(RULES_VERSION, steps)

    def misjudged(self, judged: int, unspaced: int, dropped: Mapping[str, int]) -> str | None:
        """Why the quality rules do not fit a lane, given how many unspaced texts they dropped, and all drops."""
        options = [step.options for step in self.steps if isinstance(step, BuiltIn)]
        # With `language`, the recipe says which texts it wants.
        chosen = [code for each in options if isinstance(each, Language) for code in each.keep]
        unwanted = self.drops_unspaced or (chosen and not UNSPACED_LANGUAGES.intersection(chosen))
        if unspaced > MOST_UNSPACED * judged and not unwanted:
            return (
                f"its quality filters count words by spaces, and dropped {unspaced:,} of {judged:,} documents in a "
                "script that has none, such as Chinese or Khmer. To keep such text, give it a lane without these "
                "filters. To drop it, add `drop_unspaced: true` to the lane."
            )
        lacking = dropped.get("gopher_quality_min_stop_words", 0)
        named = any(isinstance(each, GopherQuality) and each.stop_words for each in options)
        if lacking > max(10, MOST_WITHOUT_STOP_WORDS * judged) and not named:
            return (
                f"{lacking:,} of {judged:,} documents have no stop words of a language that `gopher_quality` knows. "
                "Give it their language's, as in `{gopher_quality: {stop_words: [the, of, and]}}`, or turn the rule "
                "off with `min_stop_words: null`."
            )
        return None

    def judge(
        self, key: str, rows: np.ndarray, strings: Callable[[], list[str]], store: Store
    ) -> tuple["Verdicts", dict[int, str]]:
        """Judges the records at `rows`, and stores their measures under `key`.

        `strings` is called only if a measure is missing. The kept texts that were then rewritten are returned by row.
        """
        records, tables, rewritten = bytes_digest(rows.astype("<u4").tobytes()), [], dict[int, str]()
        for at, step in enumerate(self.steps):
            name = digest(RULES_VERSION, step.key, sum(place < at for place in self.rewrites), records)
            tables.append(_Measures(step, Derived(store, key, f"measures-{name}"), len(rows)))
        if (verdicts := _decide(tables, len(rows))) is None:
            for batch in batches(strings()):
                kept = _measure(tables, batch)
                if self.rewrites:
                    rewritten.update(zip(rows[kept.indexes].tolist(), kept.texts.strings, strict=True))
            for table in tables:
                table.save()
            verdicts = _decide(tables, len(rows))
        assert verdicts
        return verdicts, rewritten

    def rewrite(self, strings: list[str]) -> list[str]:
        """The texts as the last filter leaves them."""
        for step in self.steps:
            if isinstance(step, BuiltIn) and (rewrite := step.provides("rewrite")):
                strings = [
                    text for each in batches(strings) for text in rewrite(each.texts, step.options).strings
                ]
        return strings


class _Measures:
    """One filter's measures of a piece. It has them for at least the texts that have ever reached that filter."""

    def __init__(self, step: BuiltIn | Own, file: Derived, count: int) -> None:
        self.step, self._file, self._changed = step, file, False
        self.values = found[0].copy() if (found := file.find()) else np.zeros(count, [("measured", "?")])

    def add(self, batch: Batch) -> None:
        new = dict(self.step.measure(batch.texts))
        if self.step.provides("ENGLISH"):
            new["unspaced"] = batch.texts.unspaced
        if self.values.dtype.names == ("measured",):
            fields = [(name, "S40" if name == "label" else "<f4") for name in sorted(new)]
            self.values = np.zeros(len(self.values), [("measured", "?"), *fields])
        for name, values in {**new, "measured": True}.items():
            self.values[name][batch.indexes] = values
        self._changed = True

    def save(self) -> None:
        if self._changed:
            self._file.write(self.values)


def _measure(tables: list[_Measures], batch: Batch) -> Batch:
    """Takes a batch through the chain, adding the measures that are missing. Returns the texts that are kept."""
    kept = np.ones(len(batch.indexes), bool)
    for table in tables:
        step, rewrite = table.step, table.step.provides("rewrite")
        # Filters share a batch's words and lines. A smaller batch must be split again, which seldom pays.
        if rewrite or 4 * kept.sum() < len(kept):
            batch, kept = batch.only(kept), kept[kept]
        if not kept.any():
            break
        if (missing := kept & ~table.values["measured"][batch.indexes]).any():
            table.add(batch.only(missing) if step.provides("ON_DEMAND") else batch)
        for *_, failing in step.failures(table.values[batch.indexes]):
            kept &= ~failing
        if rewrite and isinstance(step, BuiltIn):
            batch = Batch(batch.indexes, rewrite(batch.texts, step.options))
    return batch.only(kept)


def _decide(tables: list[_Measures], count: int) -> "Verdicts | None":
    """None if a measure is missing."""
    kept, unspaced = np.ones(count, bool), np.zeros(count, bool)
    entries, rules = [np.zeros(0, VERDICT)], list[Rule]()
    for at, table in enumerate(tables):
        step, measures = table.step, table.values
        if not kept.any():
            break
        if not measures["measured"][kept].all():
            return None
        if step.provides("ENGLISH"):
            unspaced |= kept & (measures["unspaced"] != 0)
        if drawn := step.provides("HISTOGRAM"):
            entries.append(_entries(kept, SCORED + at, measures[drawn]))
        for position, (reason, limit, values, failing) in enumerate(step.failures(measures)):
            if (dropped := kept & failing).any():
                entries.append(_entries(dropped, len(rules), values))
                if limit is not None and "label" in (measures.dtype.names or ()):
                    entries[-1]["label"] = measures["label"][dropped]
                rules.append(Rule(at, position * isinstance(step, BuiltIn), reason, limit))
                kept &= ~dropped
    return Verdicts(np.concatenate(entries), rules, int((unspaced & ~kept).sum()))


def _entries(chosen: np.ndarray, rule: int, values: np.ndarray) -> np.ndarray:
    entries = np.zeros(chosen.sum(), VERDICT)
    entries["document"], entries["rule"], entries["value"] = np.flatnonzero(chosen), rule, values[chosen]
    return entries


@dataclass(frozen=True)
class Verdicts:
    """What a chain decided about a piece."""

    entries: np.ndarray  # of VERDICT
    rules: list[Rule]
    unspaced: int  # documents in a script without spaces that were dropped after a rule that counts words

    @property
    def dropped(self) -> np.ndarray:
        return self.entries[self.entries["rule"] < SCORED]

    def scores(self, step: int) -> np.ndarray:
        """An entry for each document that reached a filter with a `HISTOGRAM`."""
        return self.entries[self.entries["rule"] == SCORED + step]

    def renumbered(self, documents: np.ndarray) -> Self:
        """`documents` has each record's index in the piece's table, or -1 if it is not there."""
        entries = self.entries[documents[self.entries["document"]] >= 0]
        entries["document"] = documents[entries["document"]]
        return replace(self, entries=entries)

    def write(self, piece: str, store: Store) -> None:
        Derived(store, piece, VERDICTS).write(self.entries, [list(map(list, self.rules)), self.unspaced])

    @classmethod
    def read(cls, piece: str, store: Store) -> Self:
        entries, (rules, unspaced) = Derived(store, piece, VERDICTS).read()
        return cls(entries, [Rule(*rule) for rule in rules], unspaced)

"""A lane's filters, run in order on one piece.

Every document is tokenized whatever its verdict, and each filter's measures are stored. So a new threshold is
only compared with them.
"""

import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from shardmill.base.digests import digest
from shardmill.base.errors import ShardmillError
from shardmill.base.store import Store
from shardmill.filters.derived import Derived
from shardmill.filters.files import FilterFile
from shardmill.filters.scripts import UNSPACED_LANGUAGES
from shardmill.filters.texts import Texts
from shardmill.recipe.fields import Call
from shardmill.recipe.filters import FileName, Filtering, GopherQuality, Language, Options
from shardmill.recipe.functions import FAULTS, Function

# Raise this when a built-in filter measures or rewrites a text differently.
RULES_VERSION = 2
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
        if len(set(labels)) > MOST_REASONS:
            raise ShardmillError(
                f"{self.function.name} gave over {MOST_REASONS} different reasons. A reason names a rule, and "
                "is published, so leave the text and what was measured out of it."
            )
        return {"label": np.array(labels)}

    def failures(self, measures: np.ndarray) -> list[tuple[str, float | None, np.ndarray, np.ndarray]]:
        labels, unknown = measures["label"], np.full(len(measures), np.nan)
        return [
            (f"{self.name}_{label.decode()}".removesuffix("_-"), None, unknown, labels == label)
            for label in np.unique(labels[labels != b""])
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
        return cls(steps)

    @cached_property
    def rewrites(self) -> dict[int, Any]:
        """The filters that rewrite text, by place, with all that decides how."""
        return {
            at: [RULES_VERSION, step.name, step.options.model_dump(include=step.provides("REWRITING"))]
            for at, step in enumerate(self.steps)
            if isinstance(step, BuiltIn) and step.provides("rewrite")
        }

    @cached_property
    def name(self) -> str:
        """Of the verdicts, among a piece's derived files."""
        steps = [[step.key, isinstance(step, BuiltIn) and step.options.rules] for step in self.steps]
        return f"verdicts-{digest(RULES_VERSION, steps)}"

    def misjudged(self, judged: int, unspaced: int, dropped: Mapping[str, int]) -> str | None:
        """Why the quality rules do not fit a lane, given how many unspaced texts they dropped, and all drops."""
        options = [step.options for step in self.steps if isinstance(step, BuiltIn)]
        # With `language`, the recipe says which texts it wants.
        chosen = [code for each in options if isinstance(each, Language) for code in each.keep]
        if unspaced > MOST_UNSPACED * judged and (not chosen or UNSPACED_LANGUAGES.intersection(chosen)):
            return (
                f"its quality filters count words by spaces, and dropped {unspaced:,} of {judged:,} documents in a "
                "script that has none, such as Chinese or Khmer. To keep such text, give it a lane without these "
                "filters. To drop it, put `{language: [en]}`, with your languages, first in `filters`."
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

    def stages(self, strings: list[str]) -> list[Texts]:
        """The texts as each filter gets them, and then as the last leaves them."""
        stages = [Texts(strings)]
        for step in self.steps:
            rewrite = step.provides("rewrite")
            stages.append(
                rewrite(stages[-1], step.options) if isinstance(step, BuiltIn) and rewrite else stages[-1]
            )
        return stages

    def judge(
        self,
        piece: str,
        count: int,
        stages: Callable[[], Sequence[Texts]],
        store: Store,
        documents: np.ndarray | None = None,
    ) -> None:
        """Stores the verdicts on a piece's `count` records. `stages` is called only if a measure is missing.

        `documents` has the table index of each record's last part, if some records have several.
        """
        kept, verdicts, rules = np.ones(count, bool), [np.zeros(0, VERDICT)], list[Rule]()
        unspaced = np.zeros(count, bool)
        for at, step in enumerate(self.steps):
            if not kept.any():
                break
            measures = self._measures(at, piece, kept, stages, store)
            if step.provides("ENGLISH"):
                unspaced |= kept & (measures["unspaced"] != 0)
            if drawn := step.provides("HISTOGRAM"):
                verdicts.append(scores := np.zeros(kept.sum(), VERDICT))
                scores["document"] = np.flatnonzero(kept) if documents is None else documents[kept]
                scores["rule"], scores["value"] = SCORED + at, measures[drawn][kept]
            for position, (reason, limit, values, failing) in enumerate(step.failures(measures)):
                if len(dropped := np.flatnonzero(kept & failing)):
                    verdicts.append(verdict := np.zeros(len(dropped), VERDICT))
                    verdict["document"], verdict["rule"], verdict["value"] = (
                        dropped if documents is None else documents[dropped],
                        len(rules),
                        values[dropped],
                    )
                    if limit is not None and "label" in (measures.dtype.names or ()):
                        verdict["label"] = measures["label"][dropped]
                    rules.append(Rule(at, position * isinstance(step, BuiltIn), reason, limit))
                    kept[dropped] = False
        summary = [list(map(list, rules)), int((unspaced & ~kept).sum())]
        Derived(store, piece, self.name).write(np.concatenate(verdicts), summary)

    def verdicts(self, piece: str, store: Store) -> "Verdicts":
        entries, (rules, unspaced) = Derived(store, piece, self.name).read()
        return Verdicts(entries[entries["rule"] < SCORED], [Rule(*rule) for rule in rules], unspaced)

    def scores(self, at: int, piece: str, store: Store) -> np.ndarray:
        """A `VERDICT` entry for each document that reached a filter with a `HISTOGRAM`."""
        entries = Derived(store, piece, self.name).read()[0]
        return entries[entries["rule"] == SCORED + at]

    def _measures(
        self, at: int, piece: str, wanted: np.ndarray, stages: Callable[[], Sequence[Texts]], store: Store
    ) -> np.ndarray:
        step, earlier = self.steps[at], sum(place < at for place in self.rewrites)
        file = Derived(store, piece, f"measures-{digest(RULES_VERSION, step.key, earlier)}")
        found = file.find()
        missing = wanted & ~found[0]["measured"] if found else wanted
        if found and not missing.any():
            return found[0]
        texts = stages()[at]
        if step.provides("ON_DEMAND"):
            texts = Texts([texts.strings[index] for index in np.flatnonzero(missing).tolist()])
        else:  # they share their words and lines, so the rest cost little
            missing = np.ones(len(wanted), bool)
        new = dict(step.measure(texts))
        if step.provides("ENGLISH"):
            new["unspaced"] = texts.unspaced
        if at in self.rewrites:
            new["left"] = stages()[at + 1].lengths[missing]
        fields = [("measured", "?"), *((name, "S40" if name == "label" else "<f4") for name in sorted(new))]
        measures = found[0].copy() if found else np.zeros(len(wanted), fields)
        for name, values in {**new, "measured": True}.items():
            measures[name][missing] = values
        file.write(measures)
        return measures


class Verdicts(NamedTuple):
    dropped: np.ndarray  # of VERDICT
    rules: list[Rule]
    unspaced: (
        int  # documents that were dropped after rules that count words by spaces, in a script without them
    )

"""What a source's records leave open, where users would differ. Each stops the build until the recipe answers it."""

import fnmatch
import itertools
import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shardmill.base.display import counted, nearest
from shardmill.base.errors import ShardmillError
from shardmill.base.reasons import STAGES
from shardmill.base.store import PieceAccount
from shardmill.lanes.judgements import judgement_kind
from shardmill.lanes.unread import Counts
from shardmill.recipe.lane import Tokenizing
from shardmill.recipe.source import SourceSpec
from shardmill.tokenizing.chat.shapes.nodes import folded

UNREAD_NAMES = 1000  # of one source, whose keys may be data themselves
_UNSUPPORTED = re.compile(r"template_(?:(?:lacks|drops|reorders)_(.*)|omits_(?!variables)(.*))")


@dataclass
class SourceTotals:
    """What one source's pieces held, as far as they were read."""

    records: int = 0
    unread: Counts = field(default_factory=dict)
    dropped: Counter[str] = field(default_factory=Counter)
    flagged: Counter[str] = field(default_factory=Counter)
    in_files: Counter[str] = field(default_factory=Counter)  # records
    lacking: Counter[tuple[str, str]] = field(default_factory=Counter)  # by file and column of `where`

    def add(self, piece: PieceAccount, file: str) -> None:
        self.records += piece.records
        self.in_files[file] += piece.records
        self.dropped.update(piece.dropped)
        self.flagged.update(piece.flagged)
        for flag, count in piece.flagged.items():
            if flag.startswith("without_"):
                self.lacking[file, flag.removeprefix("without_")] += count
        for path, (records, doubts) in piece.unread.items():
            has_room = path in self.unread or len(self.unread) < UNREAD_NAMES
            total = self.unread.setdefault(path if has_room else "other keys", [0, 0])
            total[0] += records
            total[1] += doubts * has_room

    def unsupported(self) -> Counter[str]:
        """The records in which the template cannot write some part, by that part."""
        found = ((_UNSUPPORTED.fullmatch(key), count) for key, count in (self.dropped + self.flagged).items())
        return Counter({(part[1] or part[2]).replace("_", " "): count for part, count in found if part})

    def doubtful(self, ignore: Iterable[str]) -> list[str]:
        """The unread keys that need an answer: any unclear judgement, and what is often part of the prompt."""
        return [
            path
            for path, (records, doubts) in sorted(self.unread.items())
            if doubts and (_is_judgement(path) or 4 * doubts >= records) and not is_ignored(path, ignore)
        ]


class Answer(NamedTuple):
    on_lane: bool  # or else on the source
    line: str
    effect: str
    flags: str = ""  # for `init`


class Question(NamedTuple):
    cause: str
    answers: list[Answer]

    def for_recipe(self, lane: str, source: str) -> ShardmillError:
        lines = "".join(
            f"\n  on the {f'lane `{lane}`' if on_lane else f'source `{source}`'}, `{line}` {effect}"
            for on_lane, line, effect, _ in self.answers
        )
        return ShardmillError(f"Source `{source}`: {self.cause} Choose in the recipe:{lines}")

    def for_init(self, source: str) -> ShardmillError:
        lines = "".join(
            f"\n  {flags}   ({line}) {effect}".rstrip() for _, line, effect, flags in self.answers if flags
        )
        ask = " Choose with a flag, or its line of a recipe:" if lines else ""
        return ShardmillError(f"Source `{source}`: {self.cause}{ask}{lines}")


class Unanswered(ShardmillError):
    """A question from where the source's name is not known. It reads as a build asks it, and `init` rewords it."""

    question: Question


def as_field(column: str, effect: str = "") -> Answer:
    return Answer(False, f"field: {_quoted(column)}", effect, f"--field {shlex.quote(column)}")


def as_columns(effect: str = "", **columns: str | int | list[str] | dict[str, str]) -> Answer:
    """The keys are those of a source's `columns`."""
    columns, pairs = {part: own for part, own in columns.items() if own != {}}, list[str]()
    for part, own in columns.items():
        if isinstance(own, dict):
            pairs += [f"{part}.{name}={role}" for name, role in own.items()]
        else:
            pairs += [f"{part}={name}" for name in (own if isinstance(own, list) else [own])]
    flags = " ".join(f"--field {shlex.quote(pair)}" for pair in pairs)
    return Answer(False, f"columns: {_quoted(columns)}", effect, flags)


def one_cause(dropped: Counter[str], records: int) -> str | None:
    """What to say if most records are broken in one way. To drop them would then leave little or nothing."""
    causes = (text for reason, text in STAGES["Broken records"].items() if 2 * dropped[reason] > records)
    return next((f"Most have one cause, so mend that: {text[0].lower()}{text[1:]}" for text in causes), None)


def questions(totals: SourceTotals, source: SourceSpec, lane: Tokenizing, ended: bool) -> Iterator[Question]:
    """`ended` is whether all has been read that will be."""
    yield from _about_where(totals, lane, ended)
    yield from _about_the_template(totals, source, lane)
    flagged, ignore = totals.flagged, source.ignore
    if 2 * flagged["name_as_prompt"] > totals.records and not is_ignored("user", ignore):
        rival = "request" if "request" in map(folded, totals.unread) else "input"
        yield Question(
            "the column `user` would be read as the prompt, but it looks like a name.",
            [as_columns("takes that instead", prompt=rival), _ignoring(["user"], "keeps it as the prompt")],
        )
    if (count := flagged["untrained_replies_as_text"]) and not is_ignored("loss_flags", ignore):
        yield Question(
            f"replies are marked as untrained in {counted(count, 'record')}, and `kind: text` has no mask.",
            [
                Answer(True, "kind: chat", "masks them, under a tokenizer with a chat template"),
                _ignoring(["loss_flags"], "trains them too"),
            ],
        )
    doubtful = [path for path in totals.doubtful(ignore) if folded(path) not in map(folded, lane.where)]
    for path in filter(_is_judgement, doubtful):
        yield _about_a_judgement(path, totals.unread[path][1])
    if parts := [path for path in doubtful if not _is_judgement(path)]:
        named = ", ".join(
            f"`{path[:80]}` ({counted(totals.unread[path][0], 'record')})" for path in parts[:10]
        )
        joins = as_columns("joins it to the prompt", context=parts)
        if any("." in path for path in parts):
            joins = Answer(True, "transform: MODULE:FUNCTION", "can write it into the turn's text")
        yield Question(
            f"{named} may be part of the prompt, and the reply would be trained without it.",
            [joins, _ignoring(parts, "leaves it out")],
        )


def _about_where(totals: SourceTotals, lane: Tokenizing, ended: bool) -> Iterator[Question]:
    """A column may be rare, so a file is judged at its end, unless it has a column of nearly that name."""
    latest = itertools.islice(reversed(totals.lacking.items()), len(lane.where))
    for (file, column), count in totals.lacking.items() if ended else latest:
        if count < totals.in_files[file]:
            continue
        hint = nearest(column, (path for path in totals.unread if folded(path) != folded(column)))
        if hint or ended:
            yield Question(
                f"{file} has no column `{column}`, so `where` cannot judge its records.{hint} Mend the name, "
                "or say what becomes of records without it.",
                [
                    Answer(True, f"where: {{{column}: {{..., missing: {fate}}}}}", f"{fate}s them")
                    for fate in ("keep", "drop")
                ],
            )


def _about_the_template(totals: SourceTotals, source: SourceSpec, lane: Tokenizing) -> Iterator[Question]:
    if lane.unsupported == "stop" and (parts := totals.unsupported()):
        listed = ", ".join(f"{part} ({counted(count, 'record')})" for part, count in parts.items())
        strips = Answer(True, "reasoning: strip", "trains the replies without their reasoning")
        yield Question(
            f"the chat template has no place for its {listed}. Use a template that has, or set `unsupported`."
            + " Some write reasoning only if `tokenizer.template_options` turns it on."
            * ("reasoning" in parts),
            [
                Answer(True, "unsupported: inline", "writes those parts as text"),
                Answer(True, "unsupported: drop", "leaves out what the template cannot write"),
                *[strips] * ("reasoning" in parts),
            ],
        )
    flagged = totals.flagged
    if is_ignored("control_tokens", source.ignore):
        return
    as_text = _ignoring(["control_tokens"], "trains them as characters")
    if flagged["tagged_replies"] and flagged["spells_control_tokens"] and not lane.allow_tokens:
        yield Question(
            f"in {counted(flagged['tagged_replies'], 'record')}, replies have blocks between tags that the "
            "tokenizer has as control tokens, such as `<tool_call>`.",
            [Answer(True, 'allow_tokens: ["<TAG>", "</TAG>"]', "trains them as those tokens"), as_text],
        )
    for flag in (flag for flag in flagged if flag.startswith("markers_of_")):
        if 100 * flagged[flag] < totals.records:  # a few pages of a crawl quote such things
            continue
        yield Question(
            f"in {counted(flagged[flag], 'record')}, the text is a conversation with the chat markers of "
            f"{flag.removeprefix('markers_of_')}.",
            [
                Answer(True, "kind: chat", "reads it as turns, under a tokenizer with a chat template"),
                Answer(True, "templated: true", "takes it as it is, if those are this template's markers"),
                as_text,
            ],
        )


def _about_a_judgement(path: str, count: int) -> Question:
    keeps_all = _ignoring([path], "trains on all of them")
    if "." in path:
        return Question(
            f"in {counted(count, 'record')}, `{path}` may mark a turn as one to train less, or not at all.",
            [Answer(True, "transform: MODULE:FUNCTION", "can give such a reply `weight: 0`"), keeps_all],
        )
    condition = "{min: 0.5}" if judgement_kind(path) == "reward" else "1"
    return Question(
        f"in {counted(count, 'record')}, `{path}` may mark a reply to avoid, or be only a class or a score.",
        [
            Answer(
                True,
                f"where: {{{path}: {condition}}}",
                "trains only on those with the value that you give",
                f"--where {shlex.quote(f'{path}={condition}')}",
            ),
            keeps_all,
        ],
    )


def _is_judgement(path: str) -> bool:
    return judgement_kind(path.rpartition(".")[2]) is not None


def _ignoring(names: list[str], effect: str) -> Answer:
    flags = " ".join(f"--ignore {shlex.quote(name)}" for name in names)
    return Answer(False, f"ignore: {_quoted(names)}", effect, flags)


def _quoted(value: object) -> str:
    """As a recipe needs it. YAML would read a bare `2024` or `true` as no name."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_quoted(key)}: {_quoted(own)}' for key, own in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_quoted, value))}]"
    is_bare = isinstance(value, str) and re.fullmatch(r"(?i)(?!(true|false|null)$|[\d.])[\w.]+( \w+)*", value)
    return str(value) if is_bare else json.dumps(value, ensure_ascii=False)


def is_ignored(path: str, ignore: Iterable[str]) -> bool:
    """A name covers the keys below it, and may have wildcards."""
    path = folded(path)
    return any(
        path == name or path.startswith(f"{name}.") or fnmatch.fnmatchcase(path, name)
        for name in map(folded, ignore)
    )

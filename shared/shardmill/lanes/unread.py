"""Counts the parts of records that nothing read, and tells those that a reply may depend on from metadata."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal

from shardmill.base.display import counted, listed
from shardmill.lanes.columns import NOT_TEXT, is_prose, meanings
from shardmill.lanes.judgements import judgement, judgement_kind
from shardmill.lanes.urls import COLUMNS as URL_COLUMNS
from shardmill.recipe.lane import LaneSpec
from shardmill.recipe.urls import Url
from shardmill.tokenizing.chat.conversation import Conversation
from shardmill.tokenizing.chat.shapes.nodes import Leftovers, folded
from shardmill.tokenizing.chat.shapes.turns import LOSS_FLAGS

Counts = dict[str, list[int]]  # as `PieceAccount.unread`
_CITED = ("references", "sources", "citations")  # what a reply rests on, if it cites them by number
SENTENCE_WORDS = 7


def is_name(value: Any) -> bool:
    """Whether it could be a person's name, handle or number."""
    return isinstance(value, str | int) and not is_prose(str(value))


class UnreadCounter:
    """`filtered` are the columns that `where` reads. They are counted, since no token comes of them.

    `guesses` is whether the columns of a pair were found by their names, and not named in the recipe.
    """

    def __init__(self, counts: Counts, filtered: Collection[str], guesses: bool) -> None:
        self._counts, self._guesses = counts, guesses
        self._parents = {folded(name)[: dot.start()] for name in filtered for dot in re.finditer(r"\.", name)}

    def add(
        self, leftovers: Leftovers, read: Conversation | None = None, is_pair: bool = False, used: Any = None
    ) -> None:
        """One record's, but for the column `used`. A text is whole, whatever lies beside it."""
        found: dict[str, bool] = {}
        for prefix, left, in_turn in leftovers:
            for key, value in left.items():
                if value is None or key == used or (not value and type(value) in (str, list, dict)):
                    continue
                path = f"{prefix}{key}"
                if self._parents and isinstance(value, dict) and folded(path) in self._parents:
                    self.add([(f"{path}.", value, in_turn)], read, is_pair)
                elif not found.get(path):
                    found[path] = read is not None and self._is_doubtful(path, value, in_turn, read, is_pair)
        for path, doubtful in found.items():
            count = self._counts.setdefault(path, [0, 0])
            count[0] += 1
            count[1] += doubtful

    def _is_doubtful(self, path: str, value: Any, in_turn: bool, read: Conversation, is_pair: bool) -> bool:
        name = path.rpartition(".")[2]
        if kind := judgement_kind(name):
            said = judgement(kind, value, read.messages[-1]["content"])
            # A tool's turn may report a failure, from which the next reply recovers.
            on_turn = in_turn and kind != "finish" and "success" not in name and "valid" not in name
            return (
                name in LOSS_FLAGS if on_turn and not said else bool(said) if on_turn else said == "unclear"
            )
        is_cited = name in _CITED and re.search(r"\[\d+\]", read.messages[-1]["content"])
        role = "grounding" if is_cited else _role_of(name)
        if not role or isinstance(value, int | float):
            return False
        if role != "grounding" and (in_turn or not is_pair or (role == "unknown" and not self._guesses)):
            return False
        texts = [text for text in _strings(value) if _says_enough(text, role, isinstance(value, str))]
        whole = read.as_text() if texts else ""
        return any(text.strip() not in whole and not _is_copy(text, read) for text in texts)


@lru_cache(4096)
def _role_of(name: str) -> Literal["grounding", "asking", "unknown"] | None:
    meant = meanings(name)
    if meant & {*NOT_TEXT, "commentary"}:
        return None
    return "grounding" if "grounding" in meant else "asking" if "asking" in meant else "unknown"


def _strings(value: Any, depth: int = 4) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict) and depth:
        for key, inner in value.items():
            if not meanings(str(key)) & NOT_TEXT:
                yield from _strings(inner, depth - 1)
    elif isinstance(value, list) and depth:
        for item in value[:20]:
            yield from _strings(item, depth - 1)


def _says_enough(text: str, role: str, is_alone: bool) -> bool:
    """One word under `code` or `table` is a name. Under an unknown name, it takes a sentence."""
    if role == "asking" and re.fullmatch(r"\[[\d\s,]*\]", text):  # token ids, as a table holds them
        return False
    if role != "unknown":
        return not is_alone or not re.fullmatch(r"[\w./-]{0,40}", text.strip(), re.ASCII)
    is_sentence = text.rstrip().endswith((".", "?", "!", "。", "？", "！")) and is_prose(text)
    return is_sentence or (is_prose(text, SENTENCE_WORDS) and not text.startswith(("{", "[")))


def _is_copy(text: str, read: Conversation) -> bool:
    """Whether it is the same exchange in another form. A passage may well hold a short reply."""
    asked = next((turn["content"] for turn in read.messages if turn["role"] == "user"), "")
    reply = read.messages[-1]["content"].strip()
    return any(part.strip() in text for part in asked.split("\n\n") if part.strip()) or (
        len(reply) > len(text) / 2 and reply in text
    )


NAMES_SHOWN = 40


def columns_read(lane: LaneSpec) -> list[str]:
    """Those that the lane judges or groups its records by."""
    urls = (value for entry in lane.filters for _, value in entry if isinstance(value, Url))
    named = [column for url in urls for column in ([url.column] if url.column else URL_COLUMNS)]
    return [*lane.where, *named, *filter(None, [lane.group_by])]


def describe_unread(counts: Mapping[str, Sequence[int]], records: int, filtered: Collection[str]) -> str:
    """This is published, and a rare or odd key may be someone's name or address, so those are only counted."""
    used = set(map(folded, filtered))
    paths = sorted((path for path in counts if folded(path) not in used), key=lambda p: (-counts[p][0], p))
    named = [
        f"`{path}` ({counted(counts[path][0], 'record')})"
        for path in paths
        if re.fullmatch(r"[\w. -]{1,80}", path) and counts[path][0] >= min(records, max(2, records / 20))
    ]
    others = [counted(len(paths) - len(named), "rare key")] * (len(named) < len(paths))
    return f"not used: {', '.join(filter(None, [listed(named, NAMES_SHOWN), *others]))}." if paths else ""

"""What a release's masks must look like, in terms that need only ids: no tokenizer and no template."""

from functools import cache
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from shardmill.base.models import Model

Ids = Annotated[tuple[int, ...], Field(min_length=1)]


class MaskRules(Model):
    """A template whose markup is plain text leaves some of these empty, and their rules are not applied."""

    openings: tuple[int, ...]  # the ids that a conversation can start with
    headers: tuple[Ids, ...]  # role headers, which are never trained
    before_replies: tuple[Ids, ...]  # each reply follows one of these
    ends: tuple[int, ...]  # each reply stops at the first of these ...
    inner_ends: tuple[int, ...]  # ... though these can also stand between its reasoning and its answer

    def merged(self, other: "MaskRules") -> "MaskRules":
        """The rules that hold in a lane which two templates write."""

        def either(name: str) -> tuple[Any, ...]:
            mine, theirs = getattr(self, name), getattr(other, name)
            return tuple(sorted({*mine, *theirs})) if mine and theirs else ()

        return MaskRules(
            openings=either("openings"),
            headers=tuple(sorted({*self.headers} & {*other.headers})),
            before_replies=either("before_replies"),
            ends=either("ends"),
            inner_ends=tuple(sorted({*self.inner_ends, *other.inner_ends} | {*self.ends} ^ {*other.ends})),
        )


def mask_faults(
    ids: np.ndarray, mask: np.ndarray, starts: np.ndarray, rules: MaskRules
) -> list[tuple[int, str]]:
    """The first token at which each rule is broken, and how.

    `ids` and `mask` hold whole conversations end to end, which begin at `starts`. A packed conversation
    may stop after any of its replies.
    """
    faults = []

    def fault(positions: np.ndarray, how: str) -> None:
        if len(positions):
            faults.append((int(positions.min()), how))

    trained = np.zeros(len(mask) + 2, bool)
    trained[1:-1] = mask
    edges = np.flatnonzero(trained[1:] != trained[:-1])
    firsts, lasts, trained = edges[::2], edges[1::2] - 1, trained[1:]
    known = {*rules.ends, *(sequence[0] for sequence in rules.headers + rules.before_replies)}
    where = {token: np.flatnonzero(ids == token) for token in known}

    @cache
    def find(sequence: tuple[int, ...]) -> np.ndarray:
        found = where[sequence[0]]
        found = found[found + len(sequence) <= len(ids)]
        for offset, token in enumerate(sequence[1:], 1):
            found = found[ids[found + offset] == token]
        return found

    if rules.openings:
        fault(
            starts[~np.isin(ids[starts], rules.openings)], "a start is not at the beginning of a conversation"
        )
    headers = [(find(header)[:, None] + np.arange(len(header))).ravel() for header in rules.headers]
    inside = np.concatenate([starts[:0].astype(np.int64), *headers])
    fault(inside[trained[inside]], "a role header is trained")
    if rules.before_replies:
        opened = _all([find(header) + len(header) for header in rules.before_replies])
        closed = _all([starts, *(where[end] + 1 for end in rules.ends)])
        fault(
            firsts[_latest(opened, firsts) <= _latest(closed, firsts)],
            "a role header or a turn other than a reply is trained",
        )
    if rules.ends:
        unended = lasts[~np.isin(ids[lasts], rules.ends)]
        fault(unended, "trained tokens stop at a token that does not end a turn")
    final = _all([where[end] for end in rules.ends if end not in rules.inner_ends])
    fault(final[trained[final] & trained[final + 1]] + 1, "training runs on past the end of a reply")
    return faults


def _all(positions: list[np.ndarray]) -> np.ndarray:
    return np.sort(np.concatenate([np.zeros(0, np.int64), *positions], dtype=np.int64, casting="unsafe"))


def _latest(events: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The last of the sorted events at or before each position, or -1."""
    return np.concatenate([[-1], events])[np.searchsorted(events, positions, "right")]

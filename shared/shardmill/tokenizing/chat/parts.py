"""Divides a conversation into parts, each a document, so that every reply is trained once.

A part ends where the next reply would make it too long, or would make the template leave out some of a reply
that the part trains. Before its replies stand the system prompt and as many earlier turns as fit.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from shardmill.tokenizing.chat.masking import Rendered

_ANSWERS = ("assistant", "tool")


@dataclass(frozen=True)
class Outline:
    """A conversation as it is divided. Turns are known by their positions in `roles`."""

    roles: Sequence[str]
    trained: Sequence[int]  # the replies to train, ascending
    # Renders these turns, and trains the replies from the given turn on. None if it leaves out some of those.
    render: Callable[[list[int], int], Rendered | None]


def parts_of(outline: Outline, fits: Callable[[Rendered], bool] | None) -> Iterator[Rendered]:
    """A reply that does not fit even after its shortest history gets a part that is too long."""
    histories, done, reach = _Histories(outline.roles), 0, 0
    while done < len(outline.trained):
        part, replies, reach = _next_part(outline, histories, done, reach, fits)
        done += replies
        yield part


class _Histories:
    """Where a reply's history may begin: at a user's turn, or else at a step of tool use after that turn."""

    def __init__(self, roles: Sequence[str]) -> None:
        self._roles = roles
        self._head = next(at for at, role in enumerate(roles) if role not in ("system", "developer"))
        self._exchanges, self._steps = [self._head], list[int]()
        for at in range(self._head + 1, len(roles)):
            if roles[at] not in _ANSWERS and roles[at - 1] in _ANSWERS:
                # An instruction just before the user's turn stays with it, and a result with its call.
                after = self._after_prompt(at)
                if "user" in roles[at:after] and roles[after] != "tool":
                    self._exchanges.append(at)
            elif roles[at] == "assistant" and roles[at - 1] == "tool":
                self._steps.append(at)

    def starts(self, reply: int) -> tuple[int, Callable[[int], int]]:
        """How many starts the reply has, and a function that gives each, the latest first."""
        exchange = bisect_right(self._exchanges, reply) - 1
        # The reply is no start of its own, since it answers the result before it.
        stop = bisect_left(self._steps, reply)
        steps = stop - bisect_left(self._steps, self._exchanges[exchange])
        return (
            steps + exchange + 1,
            lambda n: self._steps[stop - 1 - n] if n < steps else self._exchanges[exchange + steps - n],
        )

    def turns(self, start: int, last: int) -> list[int]:
        opening = self._exchanges[bisect_right(self._exchanges, start) - 1]
        prompt = range(opening, self._after_prompt(opening)) if start > opening else ()
        return [*range(self._head), *prompt, *range(start, last + 1)]

    def end(self, start: int) -> int:
        """The turn before which a part must end. One that skips steps holds only their exchange."""
        following = bisect_right(self._exchanges, start)
        skips = self._exchanges[following - 1] < start
        return self._exchanges[following] if skips and following < len(self._exchanges) else len(self._roles)

    def _after_prompt(self, at: int) -> int:
        while self._roles[at] not in _ANSWERS and at + 1 < len(self._roles):
            at += 1
        return at


def _next_part(
    outline: Outline, histories: _Histories, done: int, guess: int, fits: Callable[[Rendered], bool] | None
) -> tuple[Rendered, int, int]:
    """The part after `done` replies, how many it trains, and how far back it reaches, as a guess for the next."""
    trained = outline.trained
    count, start_at = histories.starts(trained[done])

    @cache
    def part(reach: int, more: int) -> Rendered | None:
        return outline.render(histories.turns(start_at(reach), trained[done + more]), trained[done])

    def is_good(reach: int, more: int) -> bool:
        return (rendered := part(reach, more)) is not None and (fits is None or fits(rendered))

    reach = _largest(lambda n: is_good(n, 0), count, guess) if fits else count - 1
    left = bisect_left(trained, histories.end(start_at(reach))) - done
    more = _largest(lambda n: is_good(reach, n), left, 0) if is_good(reach, 0) else 0
    rendered = part(reach, more)
    assert rendered  # the last reply of a rendering is never held against it
    return rendered, more + 1, reach


def _largest(holds: Callable[[int], bool], count: int, guess: int) -> int:
    """The largest number below `count` that holds, or 0. It tries few numbers, and those near `guess`."""
    low, high, step, at = 0, count, 1, min(guess, count - 1)
    while high - low > 1:
        if at == 0 or holds(at):
            low, at = at, at + step
        else:
            high, at = at, at - step
        step *= 2
        if not low < at < high:
            at = (low + high) // 2
    return low

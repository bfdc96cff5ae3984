"""Holds all the documents of a conversation against its turns, where the record lists them plainly.

Each reply must be trained once, each document must have the system prompt, and each must be the template's
own rendering of a stretch of the turns.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from shardmill.checks.fidelity.expected import EXCUSES, Expected, SampledDocument
from shardmill.checks.fidelity.letters import TAG, THOUGHT, holds, sampled, searchable
from shardmill.checks.fidelity.reference import Reference, rendering

Turn = dict[str, Any]
Part = tuple[SampledDocument, str]  # with its text
_KEYS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name"}
_ONE_BLOCK = re.compile(r"\s*<think>([^<]*)</think>")
# A reader may take these for other turns, or for a call.
_HOLDS_TURNS = re.compile(rf"{TAG}|(?i:human|user|assistant):")
RENDERED_PARTS = 3


def turn_faults(parts: list[Part], record: Any, reference: Reference, expected: Expected) -> Iterator[str]:
    if not (turns := _plain_turns(record, expected)):
        return
    replies = [at for at, turn in enumerate(turns) if turn["role"] == "assistant"]
    replies = replies[-1:] if expected.job.options.train_on == "last" else replies
    runs = [document.trained_runs(reference) for document, _ in parts]
    count = sum(map(len, runs))
    # Some templates write the text beside a call as a turn of its own.
    most = len(replies) + sum(bool(turns[at].get("tool_calls") and turns[at]["content"]) for at in replies)
    if not len(replies) <= count <= most:
        yield f"trains {count:,} replies of a conversation that has {len(replies):,} to train"
        return
    trained = [run for own in runs for run in own]
    together = searchable("\n".join(trained)) if count > len(replies) else ""
    for number, at in sampled(list(enumerate(replies))):
        letters = together or searchable(trained[number])
        for name, text in _to_train(turns[at], expected):
            if not holds(letters, text, reference):
                yield f"does not train a reply's {name}"
    if len(parts) > 1 and turns[0]["role"] == "system":
        for _, text in sampled(parts):
            if not holds(searchable(text), turns[0]["content"], reference):
                yield "lacks the system prompt in a part of a conversation"
    if _renders_as_it_is(turns, record, reference, expected):
        done = 0
        for number, ((_, text), own) in enumerate(zip(parts, runs, strict=True)):
            done += len(own)
            if number < RENDERED_PARTS - 1 or number == len(parts) - 1:
                stop = replies[done - 1] + 1
                yield from _rendering_faults(text, turns[:stop], len(parts) > 1, reference, expected)


def _plain_turns(record: Any, expected: Expected) -> list[Turn] | None:
    """Up to the last reply, if `messages` is all that decides them."""
    job = expected.job
    turns = record.get("messages") if isinstance(record, dict) else None
    if (
        not isinstance(turns, list)
        or job.options.templated
        or job.options.template != "chat"
        or job.field not in (None, "messages")
        or job.columns.model_fields_set
        or expected.covers("messages")
        or not all(
            key == "tools" or expected.covers(key) or expected.is_variable(key) for key in _others(record)
        )
        or not all(map(_is_plain, turns))
    ):
        return None
    stop = max((at + 1 for at, turn in enumerate(turns) if turn["role"] == "assistant"), default=0)
    # A reader joins a reply's text and its calls where they are listed as two turns.
    in_a_row = any(a["role"] == b["role"] == "assistant" for a, b in pairwise(turns))
    return None if in_a_row else turns[:stop]


def _others(record: dict[str, Any]) -> list[str]:
    return [key for key, value in record.items() if key != "messages" and value is not None]


def _is_plain(turn: Any) -> bool:
    return (
        isinstance(turn, dict)
        and turn.keys() <= _KEYS
        and turn.get("role") in ("system", "user", "assistant", "tool")
        and isinstance(turn.get("content"), str)
        and isinstance(turn.get("reasoning_content", ""), str)
        and not _HOLDS_TURNS.search(_ONE_BLOCK.sub("", turn["content"], count=1))
    )


def _to_train(reply: Turn, expected: Expected) -> Iterator[tuple[str, str]]:
    if not (reply.get("tool_calls") and EXCUSES["reply"] in expected.flagged):
        yield "text", THOUGHT.sub("\n", reply["content"])
    if expected.job.options.reasoning == "keep" and EXCUSES["reasoning"] not in expected.flagged:
        block = _ONE_BLOCK.match(reply["content"])
        yield "reasoning", reply.get("reasoning_content") or (block[1] if block else "")


def _renders_as_it_is(turns: list[Turn], record: Any, reference: Reference, expected: Expected) -> bool:
    """Whether the template gets these very turns, and decoding gives back what it wrote."""
    own = "\n".join(turn["content"] for turn in turns)
    return (
        reference.keeps_markup
        and expected.job.options.unsupported != "inline"
        and all(turn.keys() == {"role", "content"} and turn["role"] != "tool" for turn in turns)
        and all(map(expected.covers, _others(record)))
        and not re.search(TAG, own)
        and not reference.has_added(reference.encode(own))
    )


def _rendering_faults(
    text: str, turns: list[Turn], is_part: bool, reference: Reference, expected: Expected
) -> Iterator[str]:
    head = next(at for at, turn in enumerate(turns) if turn["role"] != "system")
    starts = [
        at for at in range(len(turns) - 1, head, -1) if is_part and turns[at]["role"] != "assistant"
    ] + [head]

    def rendered(start: int) -> str:
        return rendering(expected.job.tokenizer, turns[:head] + turns[start:]) or ""

    # The longest stretches that the text has room for: an end token that follows may be as long as a turn.
    fitting = bisect_left(starts, True, key=lambda start: len(rendered(start)) > len(text))
    wanted = [rendered(start) for start in starts[max(fitting - 2, 0) : max(fitting, 1)]]
    if not any(text.startswith(each) or reference.round_trip(each) != each for each in wanted):
        yield "differs from the chat template's own rendering of a conversation"

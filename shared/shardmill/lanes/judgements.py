"""Columns that say whether a record is one to train on: its split, and judgements on its reply.

A column that the lane's `where` reads is judged by that alone.
"""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any, Literal

from shardmill.base.errors import Rejected
from shardmill.base.patterns import lazy_pattern
from shardmill.sources.splits import split_named
from shardmill.tokenizing.chat.shapes.nodes import Leftovers, folded, parsed, truth
from shardmill.tokenizing.chat.shapes.turns import LOSS_FLAGS

_SPLIT_COLUMNS = ("split", "data_split", "dataset_split", "partition", "set")
_ABOUT_THE_RECORD = ("meta", "metadata", "extra_info")


@lru_cache(1024)
def _split_columns(keys: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(key for key in keys if folded(key) in _SPLIT_COLUMNS + _ABOUT_THE_RECORD)


def split_of_record(record: dict[Any, Any], filtered: Collection[str], prefix: str = "") -> str | None:
    """None if it does not say. An empty cell stands for `train`."""
    for key in _split_columns(tuple(record)):
        value, name = record[key], prefix + folded(key)
        split = None
        if isinstance(value, dict):
            split = None if prefix else split_of_record(value, filtered, f"{name}.")
        elif name not in filtered and folded(key) in _SPLIT_COLUMNS:
            split = "train" if value in (None, "") else split_named(folded(value))
        if split:
            return split
    return None


Kind = Literal["finish", "cut", "good", "flag", "bad", "label", "reward", "opinion", "unclear"]
_KINDS: dict[Kind, str] = {
    "finish": r"(finish|stop|done)_?reason",
    "cut": r"(is_|was_)?(truncated|cut_off)",
    "label": r"label|kto_tag",
    "reward": r"(final_|outcome_)?reward",
    # A harmful prompt may have a good reply, so `prompt_is_safe` is no judgement.
    "good": r"(?!(prompt|question|input|user|query|num|n)_)(\w+_)?(correct|correctness|safe|passed|success"
    r"|successful|valid)|(is_)?(chosen|preferred|good)",
    "flag": "|".join(key for key, trains in LOSS_FLAGS.items() if trains),
    "bad": r"(is_)?(incorrect|wrong|bad|rejected|hallucinated)",
    "opinion": r"(user_)?(feedback|rating|vote|thumbs?)",
    "unclear": r"(is_)?(accepted|resolved)|verdict|judge?ment|grade",
}
_CUT_OFF = lazy_pattern(
    r"(model_|max_)?length|max_(output_|new_)?tokens|content_filter(ed)?|safety|recitation|error|abort(ed)?"
    r"|cancell?ed|timeout|incomplete"
)
_AGAINST = lazy_pattern(r"bad|rejected|undesirable|incorrect|wrong|thumbs?[ _-]?down|disliked?|👎")
_MAY_BE_A_CLASS = lazy_pattern(r"unsafe|invalid|fail(ed|ure)?")
Judgement = Literal["label_false", "marked_bad", "cut_off", "unclear"]


@lru_cache(4096)
def judgement_kind(name: Any) -> Kind | None:
    plain = folded(re.sub(r"(?<=[a-z])(?=[A-Z])| ", "_", str(name).strip()))
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, plain)), None)


def judgement(kind: Kind, value: Any, reply: str) -> Judgement | None:
    """What a column says against a reply. It is "unclear" if it may as well be a class or a score."""
    if isinstance(value := parsed(value), list):  # one for each step or reply
        return "unclear" if any(judgement(kind, each, "") for each in value if each != []) else None
    word, number = folded(value), _number(value)
    if kind == "finish":
        return "cut_off" if _CUT_OFF.fullmatch(word) else None
    if kind in ("cut", "bad"):
        return ("cut_off" if kind == "cut" else "marked_bad") if truth(value) or word == "yes" else None
    if kind == "reward" and number is not None:
        return "marked_bad" if number in (0, -1) else "unclear" if number < 0.5 else None
    is_no = truth(value) is False or (word == "no" and kind != "label") or number == -1
    is_against = bool(_AGAINST.fullmatch(word)) or (kind == "opinion" and word in ("down", "negative"))
    if not (is_no or is_against or _MAY_BE_A_CLASS.fullmatch(word)):
        return "unclear" if kind == "good" and number not in (None, 1) else None
    if kind in ("good", "flag"):
        return "marked_bad"
    if _repeats(reply, word):
        return None
    if kind == "opinion":
        return "marked_bad" if is_against or number == -1 or word == "false" else None
    if kind == "label":
        return "label_false" if word == "false" else "marked_bad" if is_against else "unclear"
    return "unclear"


def _repeats(reply: str, word: str) -> bool:
    """In a task of judging or classing, the column has the right answer, and so the reply has it too."""
    words = re.findall(r"-?\w+", reply[:200].casefold())
    if word == "false":
        return words[:1] in (["false"], ["no"])
    return word in words if word.isalpha() else words == [word]


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def refuse_if_marked(
    leftovers: Leftovers, reply: str, filtered: Collection[str], needs_end: bool, depth: int = 1
) -> None:
    """`needs_end` is whether the reply's end is trained. A judgement on one turn is none on the conversation."""
    for prefix, left, in_turn in leftovers:
        for key, value in left.items():
            if type(value) is dict:
                if depth and not in_turn:
                    refuse_if_marked([(f"{prefix}{key}.", value, False)], reply, filtered, needs_end, 0)
            elif (
                (kind := judgement_kind(key))
                and value is not None
                and folded(f"{prefix}{key}") not in filtered
            ):
                # Inside other metadata, a `label` or a `rating` may be about anything.
                applies = kind == "finish" or not (in_turn or (prefix and kind in ("label", "opinion")))
                said = judgement(kind, value, reply) if applies else None
                if said and said != "unclear" and (needs_end or said != "cut_off"):
                    raise Rejected(said, broken=False)

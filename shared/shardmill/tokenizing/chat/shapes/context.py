"""Columns that are part of a prompt: what the question is about, and the choices that it offers."""

import json
import re
import string
from typing import Any

from shardmill.base.errors import Rejected
from shardmill.base.patterns import lazy_pattern
from shardmill.tokenizing.chat.shapes.nodes import Node, folded, parsed
from shardmill.tokenizing.chat.shapes.row import Row

NUMBERED_ANSWER = "numbered_answer"
_ABOUT = lazy_pattern(
    r"(sql_|db_|database_|table_|retrieved_)?(context|passage|paragraph|article|document|doc|schema|table)s?"
    r"|story|evidence|background"
)
_CHOICES = lazy_pattern(r"(answer_)?(choices|options)")
_ONE_CHOICE = lazy_pattern(r"(?:(?:choice|option)[_ ]?|op)([a-h])|(?:choice|option)[_ ]?(\d)|([a-h])")
_LABELLED = lazy_pattern(r"\s*\(?[A-Ha-h]\s?[.):]")


def context_columns(record: dict[Any, Any]) -> list[Any]:
    """Those whose names leave no doubt. A column `b` is a choice only beside an `a`."""
    single = [key for key in record if _ONE_CHOICE.fullmatch(folded(key))]
    whole = [key for key in record if _ABOUT.fullmatch(folded(key)) or _CHOICES.fullmatch(folded(key))]
    return whole + single * (len(single) > 1)


def with_context(row: Row, instruction: str, question: str) -> str:
    """A passage goes after the instruction and before the question. Choices come last."""
    prompt = f"{instruction}\n{question}"
    about: list[str] = []
    after: list[str] = []
    choices: dict[str, Any] = {}
    for path in row.context:
        cell, name = row.at(path), folded(path[-1])
        if cell.value in (None, "", [], {}):
            continue
        if single := _ONE_CHOICE.fullmatch(name):
            choices[single[single.lastindex or 0].upper()] = cell.value
        elif _CHOICES.fullmatch(name) and (listed := _listed(cell)):
            choices |= listed
        elif _CHOICES.fullmatch(name) and isinstance(cell.value, str):
            after += [cell.value] * (cell.value.strip() not in prompt)
        else:
            about += [text for text in _passages(cell.value) if text.strip() not in prompt]
    parts = [instruction, *about, question, *after]
    if choices and any(part.strip() for part in parts) and not _has_choices(prompt, choices):
        parts.append("\n".join(_lines(row, choices)))
    return "\n\n".join(filter(None, parts))


def _passages(value: Any) -> list[str]:
    is_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return value if is_list else [_written(value)]


def _written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _listed(cell: Node) -> dict[str, Any]:
    """By label, from a list, from `{"A": ...}`, or from `label` and `text` as ARC has them."""
    value = parsed(cell.value)
    if isinstance(value, dict) and value.keys() == {"label", "text"} and isinstance(value["text"], list):
        return dict(zip(map(str, value["label"]), value["text"], strict=False))
    if isinstance(value, dict):
        return {str(label): text for label, text in value.items() if text is not None}
    if not isinstance(value, list):
        return {}
    if all(isinstance(item, dict) and item.keys() == {"label", "text"} for item in value):
        return {str(item["label"]): item["text"] for item in value}
    labels = string.ascii_uppercase if len(value) <= 26 else map(str, range(1, len(value) + 1))
    return dict(zip(labels, value, strict=False))


def _has_choices(prompt: str, choices: dict[str, Any]) -> bool:
    """A question may name its choices, but a reply such as `B` needs their labels too."""
    labels = (rf"(?<!\w){re.escape(label)}\s?[.):：、]" for label in choices)
    return all(_written(text).strip() in prompt for text in choices.values()) and all(
        re.search(label, prompt, re.IGNORECASE) for label in labels
    )


def _lines(row: Row, choices: dict[str, Any]) -> list[str]:
    """They are numbered where the answer is a number, and so the reply stays as the record has it."""
    texts, answer = list(map(_written, choices.values())), str(row.peek("response")).strip()
    labels, first = list(choices), row.first_choice
    if all(map(_LABELLED.match, texts)):
        return texts
    if (
        re.fullmatch(r"\d{1,2}", answer)
        and answer not in labels
        and (first is not None or answer not in texts)
    ):
        labels = [] if first is None else [str(number) for number, _ in enumerate(texts, first)]
        if answer not in labels:
            raise Rejected(NUMBERED_ANSWER, f"no choice has the number {answer}; set `columns.first_choice`")
    return [f"{label}. {text}" for label, text in zip(labels, texts, strict=True)]

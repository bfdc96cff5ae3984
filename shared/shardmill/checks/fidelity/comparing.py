"""Holds one document against its record."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmill.checks.fidelity.expected import EXCUSES, Expected, SampledDocument, folded
from shardmill.checks.fidelity.letters import TAG, TELLING, THOUGHT, holds, letters_of, sampled, searchable
from shardmill.checks.fidelity.reference import Reference, reference_of
from shardmill.checks.fidelity.strings import String, strings_of
from shardmill.checks.fidelity.turns import turn_faults

_AT_EDGE = re.compile(rf"\A(?:{TAG})|(?:{TAG})\Z")
_REPLY_LABEL = re.compile(r"(?i)(?:\n|### )assistant:")
_OTHER_LABEL = re.compile(r"(?i)(?:\n|### )(?:human|user|function response):")


def faults(
    document: SampledDocument, record: Any, rewritten: str | None, expected: Expected
) -> Iterator[str]:
    """Each continues a sentence about the shard. `rewritten` is what the lane's own functions made of the text."""
    job, reference = expected.job, reference_of(expected.job.tokenizer)
    text = record if isinstance(record, str) else _value_at(record, job.field or "text")
    if job.kind == "text" and (rewritten is not None or (job.holds == "text" and isinstance(text, str))):
        yield from _text_faults(document, text if rewritten is None else rewritten, reference, expected)
        if job.holds == "text" and isinstance(record, dict):
            rest = strings_of(_without(record, job.field or "text"), job.columns, None)
            yield from _missing([s for s in rest if s.text != text], "", reference, expected)
        return
    strings = strings_of(record, job.columns, job.field)
    decoded = reference.decode(document.ids.tolist())
    parts = (
        [(document, decoded)]
        if document.whole
        else [(p, reference.decode(p.ids.tolist())) for p in document.parts]
    )
    if parts:
        yield from _missing(strings, "\n".join(text for _, text in parts), reference, expected)
    if job.kind == "chat" and document.mask is not None:
        yield from _wrongly_trained(document.trained_runs(reference), strings)
        # `inline` writes reasoning between tags that are only letters, where the template would cut at them.
        spells_tags = job.options.unsupported == "inline" and "</think>" in decoded
        if reference.keeps_markup and job.options.template == "chat" and not spells_tags:
            yield from _chat_id_faults(document, decoded, strings, reference)
        if parts:
            yield from turn_faults(parts, record, reference, expected)


def _text_faults(
    document: SampledDocument, text: str, reference: Reference, expected: Expected
) -> Iterator[str]:
    options, ids, wanted = expected.job.options, document.ids.tolist(), reference.encode(text)
    if document.lead:
        lead, after_lead = reference.encode(document.lead), reference.encode(document.lead + text)
        wanted = after_lead[len(lead) :] if after_lead[: len(lead)] == lead else wanted
    named = set(expected.special.values()) - {expected.special.get("unk")}
    spells_token = reference.has_added(wanted) or not named.isdisjoint(wanted)
    if (bool(reference.prefix) if options.bos is None else options.bos) and not document.lead:
        wanted = (reference.prefix or [expected.special.get("bos", -1)]) + wanted
    wanted += [expected.special.get("eos", -1)] * (options.eos and document.last)
    if not spells_token and (ids == wanted or (not document.whole and _as_bytes(ids) in _as_bytes(wanted))):
        return
    if not (spells_token or _AT_EDGE.search(text[:64].lstrip() + text[-64:].rstrip())):
        yield "has other ids than the reference tokenizer gives for a record's text"
    # A token that the text spells stays text, and a marker at its edge goes. The library cannot say so.
    elif document.whole and not holds(searchable(reference.decode(ids)), text, reference):
        yield "lacks part of a record's text"


def _missing(strings: list[String], decoded: str, reference: Reference, expected: Expected) -> Iterator[str]:
    letters, needed = searchable(decoded), [string for string in strings if expected.needs(string)]
    chosen = sampled(list(enumerate(needed)))
    prompts = {
        own for _, string in chosen if string.untrained and (own := letters_of(string.text)) in letters
    }
    for at, string in chosen:
        # Reasoning in tags is the template's to keep or cut, as it would in use.
        found = holds(letters, THOUGHT.sub("\n", string.text), reference)
        # A call's argument is often a word of the question, which must not stand in for it.
        if found and "_calls." in string.path and not string.untrained and string.text.isalnum():
            own = letters_of(string.text)
            found = not 0 < letters.count(own) <= sum(prompt.count(own) for prompt in prompts)
        if not found and string.within:  # it may stand as it was written, escapes and all
            found = letters_of(string.within) in letters
        if not found and EXCUSES["trailing"] in expected.flagged:
            found = _trails(needed, at, letters, reference)
        if not found:
            yield f"lacks the text of a record's `{string.path[:80] or 'text'}`, and nothing reports it as unread,"


def _trails(strings: list[String], at: int, letters: str, reference: Reference) -> bool:
    """Whether what is missing may be turns after the last reply: it ends its column, or its transcript."""
    string = strings[at]
    if string.kind != "text":
        return False
    if replies := list(_REPLY_LABEL.finditer(string.text)):
        after = _OTHER_LABEL.search(string.text, replies[-1].end())
        if after and holds(letters, THOUGHT.sub("\n", string.text[: after.start()]), reference):
            return True
    column = string.path.partition(".")[0]
    places = [number for number, other in enumerate(strings) if other.path.partition(".")[0] == column]
    later = (letters_of(strings[number].text) for number in places if number > at)
    return places[0] < at and not any(len(own) > TELLING and own in letters for own in later)


def _wrongly_trained(runs: list[str], strings: list[String]) -> Iterator[str]:
    trained, bare = letters_of("".join(runs)), {letters_of(re.sub(TAG, "", run)) for run in runs}
    # JSON is a reply, whatever speakers it names, if it is trained as it is written: with its keys.
    replies = "".join(
        letters_of(string.path + string.text)
        for string in strings
        if not string.untrained and (string.kind != "json" or _is_trained(string.text, trained))
    )
    for string in sampled(strings):
        own = letters_of(string.text) if string.untrained and string.kind in ("text", "reply") else ""
        if own and (own in bare or (len(own) > TELLING and own in trained)) and own not in replies:
            yield f"trains on a record's `{string.path[:80]}`, which is not a reply to learn from,"


def _is_trained(text: str, trained: str) -> bool:
    """Only its start is looked for, since a conversation may be cut."""
    return letters_of(text[: 4 * TELLING]) in trained


def _chat_id_faults(
    document: SampledDocument, decoded: str, strings: list[String], reference: Reference
) -> Iterator[str]:
    """Applies where decoding loses nothing and the record spells no token, so the text says what the ids must be."""
    own = "\n".join(string.text for string in strings)
    encoded = reference.encode(own)
    is_plain = reference.decode(encoded) == own and not reference.has_added(encoded)
    if is_plain and reference.encode(decoded) != document.ids.tolist():
        yield "has other ids than the reference tokenizer gives for a conversation"


def _as_bytes(ids: list[int]) -> bytes:
    return np.array(ids, np.int64).tobytes()


def _key(record: dict[str, Any], name: str) -> str | None:
    return name if name in record else next((key for key in record if folded(key) == folded(name)), None)


def _value_at(record: Any, field: str) -> Any:
    if not isinstance(record, dict):
        return None
    if (key := _key(record, field)) is not None:
        return record[key]
    outer, dot, inner = field.partition(".")
    return _value_at(_value_at(record, outer), inner) if dot else None


def _without(record: dict[str, Any], field: str) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key != _key(record, field)}

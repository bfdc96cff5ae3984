"""Why a record is dropped, cut or flagged: each reason, and what it means.

The terminal prints a text's first sentence, and the manual all of it. A record meets the rules in this order. A name in
angle brackets stands for one of the user's.
"""

import re

_KEEP = "`where: {COLUMN: {}}` on the lane keeps it."
_INLINE = "`unsupported: inline` writes it as text."
STAGES: dict[str, dict[str, str]] = {
    "Broken records": {
        "invalid_json": "The line is not JSON, or was cut off.",
        "invalid_encoding": "The bytes are not in the source's `encoding`.",
        "lone_surrogate": "The JSON holds half of a character.",
        "invalid_unicode": "The text is not valid Unicode.",
        "too_deep": "The record is nested too deeply.",
        "long_row": "The table's row has too many cells.",
        "invalid_row": "The table's quoting is wrong here.",
        "missing_field": "The record lacks the text's column.",
        "not_text": "The text's column holds a number, a list or an object.",
        "not_a_number": "`where` compares numbers, and the value is not one.",
        "not_a_conversation": "The record holds no list of turns.",
        "bad_turn": "A turn has no speaker, no text, or an unknown part.",
        "unknown_role": "A speaker is not known. `columns.roles` names it.",
        "bad_tool_call": "A tool call has no name, or its arguments are no object.",
        "bad_tools": "The tool definitions are not JSON objects.",
        "foreign_markers": "The text has another model's markers for tools.",
        "numbered_answer": "No choice has the answer's number. See `columns.first_choice`.",
        "not_a_pair": "`template: none` takes one prompt and one completion.",
        "not_templated": "No reply opens with the template's header.",
        "bad_markers": "The text's chat markers are out of order.",
        "template_error": "The template raised an error, or took too much work.",
        "replies_not_found": "The template does not open and end each of these replies.",
        "token_spans_header": "One token holds both a turn's header and its text. End the header with a control token.",
        "control_token_lost": "The tokenizer misreads a control token of the template.",
    },
    "Web pages": {
        "url_blocked": "The page's domain is on a `block` list.",
        "url_not_allowed": "The page's domain is on no `allow` list.",
        "http_error": "The response has a status of 400 or more.",
        "http_redirect": "The response is a redirect.",
        "not_html_or_text": "The response is an image, a PDF or the like.",
        "truncated": "The response was cut off.",
        "damaged_response": "The response's headers or body cannot be read.",
        "revisit": "The record only refers to an earlier one.",
        "robots_txt": "The response is a site's `robots.txt`.",
        "page_too_large": "The page is too large.",
        "page_too_deep": "The page's elements are nested too deeply.",
    },
    "Reading": {
        "repeated_header": "The row repeats the table's header.",
        "other_split": "A column such as `split` names another split. `split: all` on the source keeps it.",
        "where_<column>": "The record does not meet the lane's `where`.",
        "transform": "The lane's `transform` returned None.",
        "label_false": f"`label` or `kto_tag` is false. {_KEEP}",
        "marked_bad": f"A column such as `is_correct` marks the reply as bad. {_KEEP}",
        "cut_off": f"A column such as `finish_reason` says the reply was cut off. {_KEEP}",
        "empty": "The record has no text or no turns.",
        "empty_prompt": "A user's turn is empty.",
        "empty_reply": "A reply has neither text nor tool calls.",
        "spreadsheet_error": "The text, prompt or reply is only a spreadsheet's error. `#N/A` and `#NAME?` are such.",
        "no_reply": "The conversation has no reply to train.",
        "has_media": "The record has an image, audio, video or a file.",
        "clean": "The lane's `clean` returned None.",
        "no_tokens": "The text gives no tokens.",
        "template_lacks_tool_calls": f"The template has no place for a tool call. {_INLINE}",
        "template_lacks_system": f"The template has no place for a system prompt. {_INLINE}",
        "template_drops_turn": "The template would lose a turn.",
        "template_drops_tool_call": f"The template would lose a tool call. {_INLINE}",
        "template_reorders_turns": "The template would move part of a turn.",
    },
    "The lane's rules": {
        "removed": "`shardmill remove` listed this record or a copy of it.",
        "<filter>_<rule>": "The text is beyond one of the filter's bounds.",
        "c4_nothing_left": "The `c4` filter removed every line.",
        "held_out_<name>": "The document shares a run of words with a held-out text.",
        "duplicate": "An earlier document has the same tokens.",
        "near_duplicate": "An earlier document has nearly the same words.",
        "near_copy_of_removed": "The text is a near-duplicate of a removed record.",
        "over_cap": "The lane had reached its `max_tokens`.",
    },
    "The set's rules": {
        "already_in_set": "The set has the same data under another name.",
        "validation_copy": "A validation document has the same tokens.",
        "validation_group": "A validation document has the same `group_by` value.",
        "validation_of_other_set": "Another set has the record in its validation split.",
        "validation_near_copy": "The text is a near-duplicate of a validation document.",
        "longer_than_row": "The conversation does not fit a row. Raise `seq_len`, or see `long`.",
        "longer_than_window": "The conversation is longer than `seq_len`. Raise that, or see `long`.",
        "single_token": "The text is one token, so there is nothing to predict.",
        "partial_row": "The tokens are in a lane's last row, which is not full.",
        "short_row": "The table's row has too few cells. See `pad_rows`. "
        "In a `rows` set, this is also what `short_rows` replaced with padding.",
        "end_of_set": "The set's last row ends within the text.",
        "not_needed": "The lane had reached its share of the `mix`.",
        "not_read": "The lane had enough before this part of the file.",
    },
    "Kept, but flagged": {
        "without_<column>": "The record lacks a column that `where` names.",
        "redacted_<kind>": "An address was replaced with an example value.",
        "spells_control_tokens": "The text spells a control token, which stays text.",
        "tagged_replies": "A reply has blocks between tags. See `allow_tokens`.",
        "markers_of_<model>": "The text has another model's chat markers.",
        "turns_after_last_reply": "The turns after the last reply were removed.",
        "end_token_added": "The last reply had no end token, so it was given one.",
        "name_as_prompt": "The prompt looks like a person's name.",
        "tools_in_system_prompt": "The system prompt already has the tool definitions.",
        "untrained_replies_as_text": "A reply that is marked as untrained is trained as text.",
        "template_omits_variables": "The template never reads one of the record's variables.",
        "template_omits_reasoning": "The template has no place for the reasoning.",
        "template_omits_tool_definitions": "The template has no place for the tool definitions.",
        "template_omits_text_beside_call": "The template has no place for text beside a tool call.",
    },
}
REASONS = {reason: text for stage in STAGES.values() for reason, text in stage.items()}
_FAMILIES = {
    name: re.sub("<.+>", ".+", name) for name in REASONS if name.endswith(">") and not name.startswith("<")
} | {"<filter>_<rule>": "gopher_.+|c4.*|fineweb.*|language.*|length.*|score.*"}


def meaning(reason: str) -> str | None:
    """One short sentence. A filter's name stands for all its rules. None for a reason of the user's own function."""
    families = (name for name, pattern in _FAMILIES.items() if re.fullmatch(pattern, reason))
    text = REASONS.get(reason) or REASONS.get(next(families, ""))
    return text and re.split(r"(?<=\.) ", text)[0]

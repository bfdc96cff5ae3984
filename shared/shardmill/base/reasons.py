"""Why a record is left out of a release: each reason, and what it means. The manual's list is made from these.

A record meets the rules in this order, and is counted under the first that drops it. A name in angle brackets stands
for one of the user's.
"""

import re

STAGES: dict[str, dict[str, str]] = {
    "Broken records": {
        "invalid_json": "The line is not JSON, or was cut off.",
        "invalid_encoding": "The bytes are not in the source's `encoding`.",
        "lone_surrogate": "The JSON holds half of a UTF-16 pair, which is no character.",
        "invalid_unicode": "The text is not valid Unicode.",
        "too_deep": "The record is nested too deeply.",
        "short_row": "The table's row has too few cells, which `pad_rows` would fill. In a `rows` set, it is no broken "
        "record, but what the padding of `short_rows` replaced.",
        "long_row": "The table's row has too many cells.",
        "invalid_row": "The table's quoting is wrong here.",
        "missing_field": "The record lacks the text's column.",
        "not_text": "The text's column holds a number, a list or an object.",
        "not_a_number": "`where` has a `min` or `max`, and the value is not a number.",
        "not_a_conversation": "The record holds no list of turns.",
        "bad_turn": "A turn has no speaker or no text, or has parts of an unknown type.",
        "unknown_role": "A speaker is not known. `columns.roles` names it.",
        "bad_tool_call": "A tool call has no name, or its arguments are not an object.",
        "bad_tools": "The tool definitions are not JSON objects.",
        "foreign_markers": "The text has another model's markers for tools or channels, which cannot be read back.",
        "numbered_answer": "No choice has the answer's number. See `columns.first_choice`.",
        "not_a_pair": "`template: none` takes one prompt and one completion, with no tools.",
        "not_templated": "The lane is `templated`, and no reply opens with the template's header.",
        "bad_markers": "The lane is `templated`, and the text's markers are out of order.",
        "template_error": "The chat template raised an error, or took too much work.",
        "replies_not_found": "The chat template does not open and end each of these replies.",
        "token_spans_header": "One token holds the end of a turn's header and the start of the reply.",
        "control_token_lost": "The tokenizer does not read a control token where the template puts it.",
    },
    "Web pages": {
        "url_blocked": "The page's domain is on a `block` list.",
        "url_not_allowed": "The page's domain is on no `allow` list.",
        "http_error": "The response has a status of 400 or more.",
        "http_redirect": "The response is a redirect.",
        "not_html_or_text": "The response is an image, a PDF or the like.",
        "truncated": "The response was cut off.",
        "damaged_response": "The response's headers or compressed body cannot be read.",
        "revisit": "The record only refers to an earlier one.",
        "robots_txt": "The response is a site's `robots.txt`.",
        "page_too_large": "The page is over the limit of size.",
        "page_too_deep": "The page's elements are nested too deeply.",
    },
    "Reading": {
        "repeated_header": "The row repeats the table's header.",
        "other_split": "A column such as `split` names another split. `split: all` on the source keeps it.",
        "where_<column>": "The record does not meet the lane's `where`.",
        "transform": "The lane's `transform` returned None.",
        "label_false": "`label` or `kto_tag` is false. `where: {label: {}}` on the lane keeps it.",
        "marked_bad": "A column such as `is_correct`, `reward` or `feedback` marks the reply as bad. "
        "`where: {COLUMN: {}}` on the lane keeps it.",
        "cut_off": "`finish_reason` or `stop_reason` says that the reply was cut off. "
        "`where: {COLUMN: {}}` on the lane keeps it.",
        "empty": "The record has no text or no turns.",
        "empty_prompt": "A user's turn is empty.",
        "empty_reply": "A reply has neither text nor tool calls.",
        "no_reply": "The conversation has no reply to train.",
        "has_media": "The record has an image, audio, video or a file.",
        "clean": "The lane's `clean` returned None.",
        "no_tokens": "The text gives no tokens.",
        "template_lacks_tool_calls": "The chat template has no place for tool calls. See `unsupported`.",
        "template_lacks_system": "The chat template has no place for a system prompt. See `unsupported`.",
        "template_drops_turn": "The chat template would lose a turn. See `unsupported`.",
        "template_drops_tool_call": "The chat template would lose a tool call. See `unsupported`.",
        "template_reorders_turns": "The chat template would move part of a turn. See `unsupported`.",
    },
    "The lane's rules": {
        "removed": "`shardmill remove` listed this record, or one with the same text.",
        "near_copy_of_removed": "The text is a near-duplicate of a removed record.",
        "<filter>_<rule>": "A filter's measure is beyond the bound that the rule sets.",
        "c4_nothing_left": "The `c4` filter removed every line.",
        "held_out_<name>": "The document shares a run of words with this held-out text.",
        "duplicate": "An earlier document has the same tokens. See `dedup`.",
        "near_duplicate": "An earlier document has nearly the same words. See `dedup`.",
        "over_cap": "The lane already has its `max_tokens`.",
    },
    "The set's rules": {
        "already_in_set": "The `rows` set has the same data under another name.",
        "validation_copy": "A validation document has the same tokens.",
        "validation_group": "A validation document has the same `group_by` value.",
        "validation_of_other_set": "The record is validation data of a set in `exclude_validation_of`.",
        "validation_near_copy": "The text is a near-duplicate of a validation document.",
        "longer_than_row": "The conversation does not fit a row. Raise `seq_len`, or see `long`.",
        "longer_than_window": "The conversation does not fit `seq_len`. Raise that, or see `long`.",
        "single_token": "The text is one token, so there is nothing to predict.",
        "partial_row": "The tokens are in a lane's last row, which is not full.",
        "end_of_set": "The set's last row ends within the text.",
        "not_needed": "The lane already has its share of the `mix`.",
        "not_read": "The lane or the set had enough before this part of the file.",
    },
}
REASONS = {reason: text for stage in STAGES.values() for reason, text in stage.items()}


def meaning(reason: str) -> str | None:
    """None for a reason that only the user's own function knows."""
    if reason in REASONS:
        return REASONS[reason]
    for pattern, name in (
        ("where_.+", "where_<column>"),
        ("held_out_.+", "held_out_<name>"),
        (".+_(min|max)(_.+)?", "<filter>_<rule>"),
    ):
        if re.fullmatch(pattern, reason):
            return REASONS[name]
    return None

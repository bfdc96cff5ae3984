"""Finds the column that holds a source's text. Where that is not plain, it stops and offers the likely choices."""

import re
from collections import Counter
from typing import Any

from shardmill.base.display import listed, nearest
from shardmill.base.errors import ShardmillError
from shardmill.lanes.columns import FirstRecords, is_prose, meanings, mostly, texts_in
from shardmill.lanes.questions import Answer, Question, Unanswered, as_columns, as_field
from shardmill.lanes.records import ABSENT, value_at
from shardmill.recipe.source import Reading
from shardmill.sources.formats.detection import format_by_name
from shardmill.tokenizing.chat.shapes import COLUMNS, TEXT_FIELDS
from shardmill.tokenizing.chat.shapes.nodes import folded, parsed
from shardmill.tokenizing.chat.shapes.turns import SPEAKERS

# Beside a `text`, these make it a prompt.
_REPLIES = (*COLUMNS["response"], "code", "sql", "target")
_PROMPTS = ("instruction", "prompt", "question", "input")  # beside a `content`, these may make it a reply
# Another version of a text, as in Markdown, has at least this share of its words from that text.
_SAME_WORDS = 0.7
_SPEAKER_FLAG = re.compile(f"is_?({'|'.join(SPEAKERS['user'] + SPEAKERS['assistant'])})")
USUAL_ROLES = {
    "user": ("customer", "client", "caller", "visitor", "patient", "student", "learner", "seeker"),
    "assistant": (
        "agent",
        "support",
        "operator",
        "doctor",
        "therapist",
        "counselor",
        "teacher",
        "tutor",
        "supporter",
    ),
}
MOST_SPEAKERS = 12  # that an offered line names


def text_column(first: FirstRecords, field: str | None, reading: Reading) -> str | None:
    records = first.records
    if not first.names or 2 * sum(isinstance(record, str) for record in records) > len(records):
        return field
    if not field and is_headerless(first):
        return _unnamed_text(first)
    found = [column for column in ([field] if field else TEXT_FIELDS) if _holds_text(first, column)]
    if not found:
        if field and (hint := nearest(field, first.names)):
            raise ask(first, f"has no text in a field `{field}`.{hint}")
        what = f"has no text in a field `{field}`." if field else "has no `text` field and no conversation."
        raise unreadable(first, what, reading)
    if len(found) > 1 and found[0] != "text":
        raise ask(first, f"has text in both `{found[0]}` and `{found[1]}`.", *map(as_field, found))
    for record in records:
        twins = [key for key in record if folded(key) == folded(found[0])] if isinstance(record, dict) else []
        if len(twins) > 1 and found[0] not in twins:
            raise ask(first, f"has both {twins[0]!r} and {twins[1]!r}.", *map(as_field, twins))
    if not field:
        _refuse_half_of_a_pair(first, found[0])
    return found[0]


def ask(first: FirstRecords, what: str, *answers: Answer) -> ShardmillError:
    """The answers are keys of the source."""
    cause, lines = f"{first.file} {what}", "".join(f"\n  `{a.line}` {a.effect}".rstrip() for a in answers)
    error = Unanswered(f"{cause} Choose for the source in the recipe:{lines}" if lines else cause)
    error.question = Question(cause, list(answers))
    return error


def quoted(columns: list[str]) -> str:
    return listed([f"`{column[:60]}`" for column in columns], 20)


def is_headerless(first: FirstRecords) -> bool:
    return all(re.fullmatch(r"column_\d+", column) for column in first.names)


def _holds_text(first: FirstRecords, field: str) -> bool:
    """A column that starts with nulls alone may hold text further on."""
    values = [value for record in first.records if (value := value_at(record, field, ABSENT)) is not ABSENT]
    if values and all(value is None for value in values):
        rivals = TEXT_FIELDS if field in TEXT_FIELDS else ()
        return not any(isinstance(value, str) for rival in rivals for value in first.values(rival))
    return any(isinstance(value, str) for value in values)


def _unnamed_text(first: FirstRecords) -> str:
    prose = [
        column for column in first.names if mostly(first.values(column), lambda x: is_prose(str(x or "")))
    ]
    if len(prose) == 1 or len(first.names) == 1:
        return (prose or first.names)[0]
    longest = sorted(prose or first.names, key=first.size, reverse=True)
    prompt, response = sorted(longest[:2], key=first.names.index)
    what = "has no header row. If it does have one, set `header_row`."
    raise ask(first, what, *map(as_field, longest[:3]), as_columns(prompt=prompt, response=response))


def _refuse_half_of_a_pair(first: FirstRecords, field: str) -> None:
    alone = as_field(field, "trains that text alone")
    for column in first.names:
        if field != "text" and folded(column) in _PROMPTS and _lies_beside(first, column, field):
            what = f"has `{column}` beside `{field}`, which may be its reply."
            raise ask(first, what, alone, as_columns("trains a conversation", prompt=column, response=field))
        is_reply = folded(column) in _REPLIES or (field != "text" and _outweighs(first, column, field))
        if is_reply and _lies_beside(first, column, field):
            what = f"has `{column}` beside `{field}`, and it would not be trained."
            pair = as_columns("trains a conversation", prompt=field, response=column)
            raise ask(first, what, alone, as_field(column, "trains the other alone"), pair)


def _outweighs(first: FirstRecords, column: str, field: str) -> bool:
    """Whether it has more prose than a `content` or `body`, which may then be only a prompt or a teaser."""
    own = list(map(str, first.values(field)))
    prose = sum(
        len(cell)
        for cell, text in zip(first.values(column), own, strict=True)
        if isinstance(cell, str) and is_prose(cell) and not cell.lstrip().startswith(("<", "{", "["))
        if len(cell) <= len(text) or not _is_version(cell, text)
    )
    return prose > sum(map(len, own))


def _is_version(marked_up: str, text: str) -> bool:
    """Links and tags do not count. Outside ASCII each character does, since some scripts have no spaces."""
    bare = re.sub(r"\w+://\S+|\]\([^()\s]*\)|<[^<>]*>", " ", marked_up[:20_000])
    words, known = (re.findall(r"[a-z0-9]+|[^\W_]", each.lower()) for each in (bare, text[:20_000]))
    return (Counter(words) & Counter(known)).total() >= _SAME_WORDS * len(words)


def _lies_beside(first: FirstRecords, column: str, field: str) -> bool:
    """Whether it is mostly a text of its own. One word under `code` or `target` is a class."""
    words = 1 if folded(column) in COLUMNS["response"] else 2

    def is_own(record: Any) -> bool:
        cell, text = value_at(record, column), str(value_at(record, field))
        return (
            isinstance(cell, str)
            and (len(cell.split()) >= words or is_prose(cell))
            and cell.strip() not in text
        )

    return mostly(first.records, is_own)


class Candidates:
    """What could be trained, in a file that has no usual column."""

    def __init__(self, first: FirstRecords) -> None:
        self._first, cells = first, first.cells
        self.texts = sorted(filter(first.size, first.usable), key=first.size, reverse=True)
        self.prose = [column for column in self.texts if len(cells) == 1 or first.has_prose(column)]
        self.as_json = [c for c in self.prose if mostly(cells[c], lambda cell: parsed(cell) is not cell)]
        # No `field` can name the texts in a list. A list of single words is tokens or tags.
        self.lists = [
            column
            for column in first.usable
            if isinstance(cells[column][0], list)
            if any(_is_talk(column) or is_prose(text, 2) for text in texts_in(column, cells[column][0]))
        ]

    def only_text(self) -> str | None:
        """The one column of prose, if nothing but a title lies beside it."""
        if not self.prose or self.as_json or any(map(_is_talk, self.lists)):
            return None
        first, (longest, *others) = self._first, self.prose
        in_lists = sum(len(text) for c in self.lists for cell in first.cells[c] for text in texts_in(c, cell))
        has_more = self.lists and ("heading" in meanings(longest) or in_lists > first.size(longest))
        has_rival = any("heading" not in meanings(column) for column in others)
        is_one_side = any(meanings(column) & {"prompt", "reply"} for column in first.usable)
        # In any language, a column of questions has its answers beside it.
        is_asked = not others and len(self.texts) > 1 and first.has_questions(longest)
        return None if has_more or has_rival or is_one_side or is_asked else longest

    def answers(self) -> list[Answer]:
        """The likeliest first."""
        if only := self.only_text():
            return [as_field(only)]
        (prompt, replies), cells = self._first.sides(), self._first.cells
        pairs = [as_columns(prompt=prompt, response=reply) for reply in replies[:3] if prompt]
        talks = [
            as_columns("if user and assistant take turns", messages=column)
            for column in self.lists
            if (_is_talk(column) or not self.prose) and len(cells[column][0]) > 1
            if any(isinstance(item, str) for item in cells[column][0])
        ]
        talks += filter(None, (turns_answer(self._first, column) for column in self.lists))
        return pairs + talks + list(map(as_field, (self.prose or ([] if self.lists else self.texts))[:3]))


def _is_talk(column: str) -> bool:
    return folded(column) in COLUMNS["messages"]


def turns_answer(first: FirstRecords, column: str) -> Answer | None:
    """All the keys that it takes to read a column as turns, if it may hold some under unknown keys."""
    lists = [cell for cell in map(parsed, first.cells[column]) if isinstance(cell, list) and cell]
    if not lists or len(lists[0]) < 2 or "reply" in meanings(column) or not (keys := _turn_keys(lists[0])):
        return None
    known = {name: role for role, names in SPEAKERS.items() for name in names}
    usual, roles = {name: role for role, names in USUAL_ROLES.items() for name in names}, dict[str, str]()
    for turns in lists:
        role = None
        for speaker in (value_at(turn, keys[0]) for turn in turns):
            # A speaker whose name says nothing is taken to answer the one before.
            name, other = folded(speaker), "assistant" if role == "user" else "user"
            if speaker is not None:
                role = known.get(name) or roles.setdefault(name, usual.get(name, other))
    effect = "with each of its speakers in `roles`" * (len(roles) > MOST_SPEAKERS)
    return as_columns(effect, messages=column, role=keys[0], content=keys[1], roles={} if effect else roles)


def _turn_keys(turns: list[Any]) -> tuple[str, str] | None:
    """The likely keys of the speaker and of the text."""
    sizes: Counter[str] = Counter()
    for turn in turns:
        if isinstance(turn, dict):
            sizes.update({key: len(value) for key, value in turn.items() if isinstance(value, str)})
    content, *others = [key for key, _ in sizes.most_common()] or [""]
    flags = (
        [key for key in turns[0] if _SPEAKER_FLAG.fullmatch(folded(key))]
        if isinstance(turns[0], dict)
        else []
    )
    if not content or not (others := flags or others):
        return None
    speakers = {key: {str(turn.get(key)) for turn in turns if isinstance(turn, dict)} for key in others}
    role = min(others, key=lambda key: (len(speakers[key]) < 2, len(speakers[key]), "mark" in meanings(key)))
    return role, content


def unreadable(first: FirstRecords, what: str, reading: Reading) -> ShardmillError:
    """Adds the columns that there are, and what would likely give the right ones."""
    found = Candidates(first)
    parts = [what, f"It has {quoted(first.names)}." * bool(first.names), _reading_hint(first, reading)]
    if found.lists:
        parts.append(
            f"To join or choose from the lists of texts in {quoted(found.lists)}, use a lane's `transform`."
        )
    if found.as_json:
        parts.append(f"The JSON in {quoted(found.as_json)} would be trained as it is written.")
    return ask(first, " ".join(filter(None, parts)), *found.answers())


def _reading_hint(first: FirstRecords, reading: Reading) -> str:
    if "messages" in first.names and reading.turns_by is not False:
        return "If the file has one turn in each record, `turns_by: false` takes each alone."
    if (reading.format or format_by_name(first.file)) in ("csv", "tsv"):
        return "If those are not its column names, set `header_row` (0 for none) or `delimiter`."
    if len(first.records) == 1 and isinstance(record := first.records[0], dict):
        for key, value in record.items():
            if isinstance(value, list) and value and isinstance(value[0], dict | list | str):
                return f"If its records are the list under {key[:60]!r}, set `records_at` to that."
        if all(isinstance(value, dict) for value in record.values()):
            return 'Save it as a list of records: in pandas, `to_json(orient="records")`.'
    return ""

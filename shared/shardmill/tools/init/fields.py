"""Which columns hold a source's conversation or text. Where that is not plain, `init` stops and offers the choices."""

import contextlib
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shardmill.base.display import listed
from shardmill.base.errors import Rejected, ShardmillError
from shardmill.lanes.detection import is_loose_turn
from shardmill.lanes.records import value_at
from shardmill.lanes.unread import METADATA_WORDS, PROSE_WORDS, is_prose, name_kind, texts_in
from shardmill.recipe.source import Columns
from shardmill.tokenizing.chat.shapes import COLUMNS, TEXT_FIELDS, ConversationReader
from shardmill.tokenizing.chat.shapes.nodes import folded, parsed
from shardmill.tokenizing.chat.shapes.turns import SPEAKERS, TurnReader

DEPTH = 3
_NEVER_TEXT = re.compile(r"(.*[._ ])?(rejected|negative|incorrect|wrong|label|labels|class)([._ ].*)?")
_ASKS = re.compile(r"(.*[._ ])?(prompt|question|instruction|query|problem|input|user|ask)s?([_ ].*)?|human")
_ANSWERS = re.compile(
    r"(.*[._ ])?(answer|response|completion|output|reply|solution|target|assistant)s?([._ \d].*)?"
)
_HEADING = re.compile(
    r"(.*[._ ])?(title|headline|heading|subject|name|titre|titel|titular|t[ií]tulo|titolo|tytuł|başlık|judul"
    r"|заголовок|название|标题|標題|タイトル|제목|العنوان|शीर्षक)"
)
_SETTING = re.compile(rf"(.*[._ ])?(system|context|passage|meta)(_.*)?|{_HEADING.pattern}")  # on neither side
_SPEAKER_FLAG = re.compile(f"is_?({'|'.join(SPEAKERS['user'] + SPEAKERS['assistant'])})")
_SERIALIZED = re.compile(r"""\s*(array\()?\[\s*\{\s*['"]""")


class Choice(NamedTuple):
    field: str | None = None
    columns: Columns = Columns()
    beside_text: bool = False  # the lane must ask for the conversation, since there is a `text` too
    guess: str = ""


def given_choice(arguments: Sequence[str]) -> Choice | None:
    """From each `--field`: a column, or a key of `columns` as in `prompt=ticket` and `roles.client=user`."""
    mapped: dict[str, Any] = {}
    plain = []
    for argument in arguments:
        part, _, name = argument.partition("=")
        if name and part.startswith("roles."):
            mapped.setdefault("roles", {})[part.removeprefix("roles.")] = name
        elif name and part == "context":
            mapped.setdefault(part, []).append(name)
        elif name and part in Columns.model_fields.keys() - {"roles"}:
            mapped[part] = name
        else:
            plain.append(argument)
    if len(plain) > 1:
        raise ShardmillError(
            "Give one column to --field, or say what each is: --field prompt=A --field response=B."
        )
    if "first_choice" in mapped:
        if mapped["first_choice"] not in ("0", "1"):
            raise ShardmillError("`first_choice` is 0 or 1.")
        mapped["first_choice"] = int(mapped["first_choice"])
    return Choice(plain[0] if plain else None, Columns.model_validate(mapped)) if arguments else None


def choose(file: str, records: list[Any], given: Choice | None) -> Choice:
    """A conversation comes before a text. An empty choice leaves it to the build's own detection."""
    if given:
        is_chat = given.field and not given.columns.model_fields_set and _is_chat(records, given.field)
        return _conversation_in(records, str(given.field)) if is_chat else given
    cells = _cells(records)
    if not cells or is_loose_turn(records[0]) or all(re.fullmatch(r"column_\d+", column) for column in cells):
        return Choice()
    has_text = any(isinstance(text := value_at(record, "text"), str) and text.strip() for record in records)
    if _mostly(records, ConversationReader(None, Columns(), directed=True).recognizes):
        if settled := _if_contested(file, records, cells):
            return settled
        if not has_text:
            return Choice()
        named = [
            column for column in cells if folded(column) in COLUMNS["messages"] and _is_chat(records, column)
        ]
        return _conversation_in(records, named[0]) if named else Choice(beside_text=True)
    usable = {column: values for column, values in cells.items() if not _NEVER_TEXT.fullmatch(folded(column))}
    usual = [column for column in usable if folded(column) in TEXT_FIELDS and _are_texts(usable[column])]
    chats = [column for column in usable if _is_chat(records, column)]
    chats = [column for column in chats if not (usual and _has_no_speakers(column, usable[column]))]
    if len(chats) > 1:
        raise _unsure(file, f"has conversations in {_named(chats)}", list(map(_option, chats)))
    if chats and len(records) == 1 and _are_pairs(cells[chats[0]][0]):
        what = f"has one list of pairs, in `{chats[0]}`. If each is a record, set `records_at: {chats[0]}`"
        raise _unsure(file, what, [f"{_option(chats[0])}, if they are one conversation"])
    if chats:
        return _conversation_in(records, chats[0])
    if not has_text and (chat := _unreadable_chat(file, usable, strict=not usual)):
        return chat
    return _text(file, usable, usual, list(cells))


def _has_no_speakers(column: str, values: list[Any]) -> bool:
    """Pairs of strings may be anything, such as RefinedWeb's image links and their captions."""
    first: Any = next(filter(None, map(parsed, values)), None)
    are_lists = isinstance(first, list) and isinstance(first[0], list)
    return (
        are_lists
        and folded(column) not in COLUMNS["messages"]
        and not _is_speaker(first[0][0] if first[0] else "")
    )


def _are_pairs(value: Any) -> bool:
    are_objects = isinstance(value, list) and len(value) > 1 and isinstance(value[0], dict)
    return are_objects and not TurnReader(Columns()).are_turns(value)


def _if_contested(file: str, records: list[Any], cells: dict[str, list[Any]]) -> Choice | None:
    """A build goes by the order of the usual names. That is a guess where another column has as good a claim."""
    reader = ConversationReader(None, Columns(), directed=True)
    first = next(record for record in records if isinstance(record, dict))
    places = {part: str(path[0]) for part, path in reader.parts_of(first).items()}
    prompt, response, chosen = map(places.get, ("prompt", "response", "chosen"))
    turns = places.get("messages") if _is_chat(records, places.get("messages", "messages")) else None

    def is_lost(column: str, but_for_copies_of: str | None = None) -> bool:
        def lost(record: Any) -> bool:
            texts, copied = list(texts_in(column, value_at(record, column))), record.get(but_for_copies_of)
            if isinstance(copied, str) and any(copied.strip() in text for text in texts):
                return False
            with contextlib.suppress(Rejected):
                whole = reader.read(record).as_text()
                return any(text.strip() not in whole for text in texts)
            return False

        return _mostly(records, lambda record: isinstance(record, dict) and lost(record))

    pair = [_option(prompt=prompt, response=response)] if prompt and response else []
    if (
        chosen
        and (turns or pair)
        and "rejected" in places
        and is_lost(chosen)
        and _is_passed_over(reader, first, chosen)
    ):
        options = [_option(prompt=prompt, response=chosen)] if prompt else []
        options = [_option(chosen)] if _is_chat(records, chosen) else options
        what = f"has a reply in `{chosen}`, and another in `{turns or response}`"
        raise _unsure(file, what, options + ([_option(turns)] if turns else pair))
    if turns or not prompt or not response:
        return None
    is_handle = folded(prompt) == "user" and not _is_prose(prompt, cells)
    for rival in cells:
        if rival != prompt and folded(rival) in COLUMNS["prompt"] and _is_prose(rival, cells):
            options = [_option(prompt=rival, response=response), *pair]
            if is_handle:
                guess = f"has names in `{prompt}`, so the recipe takes `{rival}` as the prompt."
                return Choice(columns=Columns(prompt=rival, response=response), guess=guess)
            if folded(rival) != "user" and is_lost(rival, prompt):
                both = _option(system=prompt, prompt=rival, response=response)
                raise _unsure(file, f"may have its prompt in `{prompt}` or in `{rival}`", [both, *options])
    return None


def _is_passed_over(reader: ConversationReader, record: Any, column: str) -> bool:
    with contextlib.suppress(Rejected):
        reader.read(record)
    return any(column in left for prefix, left, _ in reader.leftovers if not prefix)


def _cells(records: list[Any]) -> dict[str, list[Any]]:
    """Each column's values that are not null, with nested records as dotted columns too."""

    def walk(record: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
        for key, value in record.items() if isinstance(record, dict) and depth else ():
            if value is not None:
                yield f"{prefix}{key}", value
                yield from walk(value, f"{prefix}{key}.", depth - 1)

    cells = defaultdict(list)
    for record in records:
        for column, value in walk(record, "", DEPTH):
            cells[column].append(value)
    return {column: values for column, values in cells.items() if 10 * len(values) >= len(records)}


def _mostly(values: list[Any], test: Any) -> bool:
    return 2 * sum(bool(test(value)) for value in values) >= len(values)


def _is_chat(records: list[Any], column: str) -> bool:
    reader = ConversationReader(column, Columns(), directed=True)

    def has_reply(record: Any) -> bool:
        # A nested record's turns are found under their own dotted name.
        with contextlib.suppress(Rejected):
            found = not isinstance(value_at(record, column), dict) and reader.read_if_known(record)
            said = found.messages if found else []
            return {"user", "assistant"} <= {
                turn["role"] for turn in said if turn["content"] or len(turn) > 2
            }
        return False

    return _mostly(records, has_reply)


def _conversation_in(records: list[Any], column: str) -> Choice:
    if _mostly(records, ConversationReader(column, Columns()).recognizes):
        return Choice(column)
    return Choice(columns=Columns(messages=column))  # `field` would read a transcript as text


def _unreadable_chat(file: str, cells: dict[str, list[Any]], strict: bool) -> Choice | None:
    """What looks like a conversation is never passed over for some text beside it."""
    is_turn = TurnReader(Columns()).is_turn
    for column, values in cells.items():
        first = next((value for value in map(parsed, values) if value), None)
        if isinstance(first, str) and _SERIALIZED.match(first):
            raise ShardmillError(
                f"{file}: `{column}` holds a printed Python list that cannot be read back. Save the data as JSON Lines "
                f"or Parquet, or give --field to take a column as text."
            )
        if not strict:
            continue
        if isinstance(first, dict) and _is_tree(first):
            raise ShardmillError(
                f"{file}: `{column}` holds a tree of turns. Write each path through it as a list of `messages`, "
                "beforehand or in a lane's `transform`."
            )
        if isinstance(first, list) and is_turn(first[0]):
            if _has_no_reply(first) and (replies := _sides(cells, column)[1]):
                options = [_option(prompt=column, response=reply) for reply in replies[:3]]
                raise _unsure(file, f"has turns with no reply in `{column}`", options)
            return Choice(column)  # reading it gives the line, the turn and the cause
        are_replies = _ANSWERS.fullmatch(folded(column))
        if isinstance(first, list) and len(first) > 1 and not are_replies and (keys := _turn_keys(first)):
            option = _option(messages=column, **keys)
            raise _unsure(file, f"may have turns in `{column}`, under unknown keys", [option])
    return None


def _has_no_reply(turns: list[Any]) -> bool:
    with contextlib.suppress(Rejected):
        return all(
            turn["role"] != "assistant" for turn in ConversationReader(None, Columns()).read(turns).messages
        )
    return False


def _is_speaker(value: Any) -> bool:
    return isinstance(value, str) and folded(value) in (*SPEAKERS["user"], *SPEAKERS["assistant"])


def _values(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []


def _is_tree(value: dict[Any, Any]) -> bool:
    """Whether it has turns inside turns, as OpenAssistant's, or turns that name their `children`, as ChatGPT's."""
    if _is_speaker(value.get("role")):
        return any(
            _is_speaker(inner) for each in value.values() for turn in _values(each) for inner in _values(turn)
        )
    return any(isinstance(node, dict) and {"message", "children"} <= node.keys() for node in value.values())


def _turn_keys(turns: list[Any]) -> dict[str, str] | None:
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
    role = min(others, key=lambda key: (len(speakers[key]) < 2, len(speakers[key]), name_kind(key) == "mark"))
    return {"role": role, "content": content}


def _are_texts(values: list[Any]) -> bool:
    return any(isinstance(value, str) for value in values)


def _text(file: str, cells: dict[str, list[Any]], usual: list[str], columns: list[str]) -> Choice:
    if len(usual) == 1 or any(folded(column) == "text" for column in usual):
        return Choice()
    sizes = {
        column: sum(len(value) for value in values if isinstance(value, str))
        for column, values in cells.items()
    }
    prose = [column for column in cells if sizes[column] and (len(columns) == 1 or _is_prose(column, cells))]
    # Texts that no `field` can name, since they stand in lists.
    lists = [
        column
        for column, values in cells.items()
        if isinstance(values[0], list) and any(texts_in(column.rpartition(".")[2], values[0]))
    ]
    if not any(sizes.values()) and not lists:
        return Choice()
    longest = sorted(prose or filter(sizes.get, cells), key=lambda column: -sizes[column])
    rivals = [column for column in longest[1:] if not _HEADING.fullmatch(folded(column))]
    is_one_side = any(side.fullmatch(folded(column)) for column in cells for side in (_ASKS, _ANSWERS))
    # In any language, a column of questions has its answers beside it.
    is_one_side |= len(longest) == 1 < sum(map(bool, sizes.values())) and _mostly(
        cells[longest[0]], lambda cell: str(cell).rstrip().endswith(("?", "？", "؟"))
    )
    as_json = [column for column in prose if _mostly(cells[column], lambda cell: parsed(cell) is not cell)]
    talks = [column for column in lists if folded(column) in COLUMNS["messages"]]
    in_lists = sum(len(text) for column in lists for cell in cells[column] for text in texts_in(column, cell))
    has_more = (
        as_json
        or talks
        or (prose and lists and (_HEADING.fullmatch(folded(longest[0])) or in_lists > sizes[longest[0]]))
    )
    if prose and not rivals and not is_one_side and not has_more:
        return Choice(
            longest[0], guess=f"has no usual text field, so the recipe takes its longest, `{longest[0]}`."
        )
    prompt, replies = _sides(cells)
    options = [_option(prompt=prompt, response=reply) for reply in replies[:3] if prompt]
    what = f"has no usual text field and no conversation. It has {_named(columns)}"
    if lists:
        what += f". To join or choose from the lists of texts in {_named(lists)}, use a lane's `transform`"
    if as_json:
        what += f". The JSON in {_named(as_json)} would be trained as it is written"
    options += [
        f"{_option(messages=column)}, if user and assistant take turns"
        for column in (talks if prose else lists)
        if len(cells[column][0]) > 1 and _are_texts(cells[column][0])
    ]
    raise _unsure(file, what, options + list(map(_option, longest[:3] if prose or not lists else ())))


def _is_prose(column: str, cells: dict[str, list[Any]]) -> bool:
    texts, kind = [value for value in cells[column] if isinstance(value, str)], name_kind(column)
    words = METADATA_WORDS if kind == "metadata" else PROSE_WORDS
    return bool(texts) and (
        kind == "content" or (kind != "mark" and _mostly(texts, lambda text: is_prose(text, words)))
    )


def _sides(cells: dict[str, list[Any]], prompt: str | None = None) -> tuple[str | None, list[str]]:
    """The likely prompt, and the likely responses. By their names, or else by their order."""
    texts = [c for c in cells if _are_texts(cells[c]) and name_kind(c) not in ("mark", "verdict")]
    prose = [
        column for column in texts if _is_prose(column, cells) and not _SETTING.fullmatch(folded(column))
    ]
    asking = [column for column in texts if _ASKS.fullmatch(folded(column))]
    others = [column for column in prose + texts if not _ANSWERS.fullmatch(folded(column))]
    others = [column for column in others if _is_prose(column, cells)]
    prompt = prompt or next(iter([c for c in asking if c in prose] + asking + others + prose), None)
    named = [column for column in texts if column != prompt and _ANSWERS.fullmatch(folded(column))]
    return prompt, named or [column for column in prose if column != prompt] or [
        column for column in texts if column != prompt and name_kind(column) == "unknown"
    ]


def _option(field: str | None = None, **columns: str) -> str:
    if field:
        return f"--field {shlex.quote(field)}   (field: {field})"
    flags = " ".join(f"--field {shlex.quote(f'{part}={name}')}" for part, name in columns.items())
    return f"{flags}   (columns: {{{', '.join(f'{part}: {name}' for part, name in columns.items())}}})"


def _named(columns: list[str]) -> str:
    return listed([f"`{column[:60]}`" for column in columns], 20)


def _unsure(file: str, what: str, options: list[str]) -> ShardmillError:
    lines = "".join(f"\n  {option}" for option in options)
    ask = " Say what to train on, with these flags or this line of a recipe:" if options else ""
    return ShardmillError(f"{file} {what}.{ask}{lines}")

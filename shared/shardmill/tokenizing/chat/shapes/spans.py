"""A question, and the span of a passage that answers it, as in SQuAD."""

from shardmill.base.errors import Rejected
from shardmill.tokenizing.chat.conversation import Message
from shardmill.tokenizing.chat.shapes.nodes import parsed
from shardmill.tokenizing.chat.shapes.pairs import prompt_of
from shardmill.tokenizing.chat.shapes.row import Row

COLUMNS: dict[str, tuple[str, ...]] = {}
NEEDS = ("prompt", "calls")  # `answers` is found under that part


def from_row(row: Row) -> list[Message] | None:
    """Spans that overlap are versions of one answer, and the first is trained. Others may be its parts."""
    answers = parsed(row.peek("calls"))
    if answers and isinstance(answers, list) and all(isinstance(each, dict) for each in answers):
        answers = {key: [each.get(key) for each in answers] for key in answers[0]}
    if answers == [] and "context" in row.places:  # the passage does not answer it
        raise Rejected("empty_reply", broken=False)
    if not isinstance(answers, dict) or "answer_start" not in answers:
        return None
    texts, cell = answers.get("text"), row.take("calls")
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise Rejected("bad_turn", f"`{cell.path}` has no list of texts")
    if not all(_overlap(texts[0], text) for text in texts[1:]):
        raise Rejected("bad_turn", f"`{cell.path}` holds several answers; choose one in a `transform`")
    return [*prompt_of(row), {"role": "assistant", "content": texts[0] if texts else ""}]


def _overlap(one: str, other: str) -> bool:
    return one in other or other in one or not set(one.split()).isdisjoint(other.split())

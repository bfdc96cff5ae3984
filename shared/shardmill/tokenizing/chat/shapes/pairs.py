"""A prompt and a response in columns of their own: Alpaca, question and answer, and Responses' `input` and `output`."""

from typing import Any

from shardmill.base.errors import Rejected
from shardmill.base.patterns import lazy_pattern
from shardmill.tokenizing.chat.conversation import Message
from shardmill.tokenizing.chat.shapes import markers, transcripts
from shardmill.tokenizing.chat.shapes.content import passages_of, text_of
from shardmill.tokenizing.chat.shapes.context import context_columns, with_context
from shardmill.tokenizing.chat.shapes.exchanges import from_pairs
from shardmill.tokenizing.chat.shapes.lists import is_pair
from shardmill.tokenizing.chat.shapes.nodes import Node, folded, parsed
from shardmill.tokenizing.chat.shapes.row import Row
from shardmill.tokenizing.chat.shapes.turns import untrained

COLUMNS = {
    "prompt": ("instruction", "prompt", "question", "query", "problem", "user", "input", "request"),
    "context": ("input", "context"),
    "more_context": ("context",),
    "question": ("question", "query", "problem"),
    "history": ("history",),
    "response": (
        *("output", "response", "completion", "solution", "answer", "reply", "assistant"),
        *("answerkey", "answer_key", "correct_answer"),
    ),
}
# These have other uses too, so they count only as a pair, in a record with nothing else to train on.
PAIRED = (
    ("inputs_pretokenized", "targets_pretokenized"),  # beside these, `inputs` and `targets` are token ids
    *(
        ("src", "tgt"),
        ("source", "target"),
        ("input", "target"),
        ("inputs", "targets"),
        ("inputs", "outputs"),
    ),
    *(("input_text", "target_text"), ("input_text", "output_text"), ("source_text", "target_text")),
    *(("q", "a"), ("human", "assistant"), ("human", "bot"), ("human", "gpt"), ("user", "bot")),
    *(("questions", "answers"),),
    *(("frage", "antwort"), ("pregunta", "respuesta"), ("pergunta", "resposta"), ("question", "réponse")),
    *(
        ("question", "reponse"),
        ("domanda", "risposta"),
        ("вопрос", "ответ"),
        ("问题", "答案"),
        ("问题", "回答"),
    ),
    *(("質問", "回答"), ("질문", "답변"), ("سؤال", "جواب"), ("السؤال", "الجواب"), ("प्रश्न", "उत्तर")),
    *(
        ("السؤال", "الإجابة"),
        ("سؤال", "إجابة"),
        ("سوال", "جواب"),
        ("سوال", "پاسخ"),
        ("提问", "回答"),
        ("질문", "대답"),
    ),
    *(("soru", "cevap"), ("vraag", "antwoord"), ("pytanie", "odpowiedź"), ("otázka", "odpověď")),
    *(("fråga", "svar"), ("pertanyaan", "jawaban"), ("câu hỏi", "trả lời"), ("คำถาม", "คำตอบ")),
    *(
        ("питання", "відповідь"),
        ("ερώτηση", "απάντηση"),
        ("שאלה", "תשובה"),
        ("問題", "答案"),
        ("問題", "回答"),
    ),
    *(("context", "response"), ("customer", "agent")),
    *(("patient", "doctor"), ("student", "tutor"), ("user_prompt", "response")),
)
# So do these, if no other column is named like either side.
ASKS = lazy_pattern(
    r"((user|human|customer)[_ ]?)?(question|prompt|query|input|instruction)([_ ]?text)?"
    r"|(user|human|customer)([_ ]?(message|text|utterance))?|message"
)
ANSWERS = lazy_pattern(
    r"((bot|chatbot|assistant|ai|agent|model|gpt|llm|expected|ideal|desired|target|gold|reference)[_ ]?)?"
    r"(response|reply|answer|output|completion|generation|generated)([_ ]?text)?"
    r"|(bot|assistant|ai|agent)[_ ]?(message|text|utterance)"
)
LIKE_A_SIDE = lazy_pattern(r"question|prompt|query|input|instruction|response|reply|answer|output|completion")
NEEDS = ("prompt", "response")
# A prompt that the recipe names is the whole prompt, so these are not looked for.
BESIDE_PROMPT = ("context", "more_context", "question", "history")


def plain(prompt: object, response: object, context: object = "") -> list[Message] | None:
    """What `from_row` gives for ordinary texts, at a fraction of the cost."""
    if (
        type(prompt) is str
        and type(response) is str
        and type(context) is str
        and prompt.lstrip()[:1] not in ("", "[", "{")
        and "Assistant:" not in prompt[-12:]
        and response[:1] != "{"
        and not markers.family_of(prompt)
    ):
        asked = f"{prompt}\n\n{context}" if context.strip() else prompt
        return [{"role": "user", "content": asked}, {"role": "assistant", "content": response}]
    return None


def from_row(row: Row) -> list[Message]:
    if opened := continued_transcript(row, "response") or _from_variables(row):
        return opened
    if _are_parallel(parsed(row.peek("prompt")), parsed(row.peek("response"))) and (
        isinstance(row.peek("prompt"), list) or folded(row.places["prompt"][0]) in ("src", "questions")
    ):
        asked, answered = row.take("prompt").parsed(), row.take("response").parsed()
        messages = from_pairs(
            asked.item([list(pair) for pair in zip(asked.value, answered.value, strict=True)])
        )
        messages[0]["content"] = with_context(row, "", messages[0]["content"])
        return messages
    prompt, response = prompt_of(row), row.take("response")
    if _is_prompt_as_json(row) and row.reader.are_turns(parsed(response.value)):
        return prompt + row.side("assistant", response.parsed())
    return prompt + row.reply()


def _are_parallel(prompts: Any, replies: Any) -> bool:
    """A list of the user's turns, and a list of the replies to them."""
    return (
        isinstance(prompts, list)
        and isinstance(replies, list)
        and len(prompts) == len(replies) > 0
        and all(isinstance(text, str) for text in prompts + replies)
    )


def continued_transcript(row: Row, part: str) -> list[Message] | None:
    """A prompt that is a transcript up to its last `Assistant:` or marker, and the text in `part` that follows it."""
    prompt, reply = row.peek("prompt"), row.peek(part)
    if not (row.is_rendered and isinstance(reply, str) and isinstance(prompt, str)):
        return None
    if markers.family_of(prompt) and (whole := markers.from_text(prompt + reply, row.reader)):
        before = markers.from_text(prompt, row.reader) or []
        given = len(before)
        if whole[-1]["role"] == "assistant":
            row.take("prompt"), row.take(part)
            return untrained(whole[: given - 1]) + whole[given - 1 :]
        row.take("prompt")  # it stops short of the reply's marker
        return untrained(before) + row.side("assistant", row.take(part).item(markers.bare(reply)))
    opened = transcripts.from_text(prompt) if prompt.lstrip().startswith("Human:") else None
    if not opened or opened[-1] != {"role": "assistant", "content": ""}:
        return None
    row.take("prompt")
    return untrained(opened[:-1]) + row.side("assistant", row.take(part).item(reply.strip()))


def prompt_of(row: Row) -> list[Message]:
    """Replies in `history` are trained. Those inside the prompt are not."""
    history = _history(row, row.take("history").parsed()) if "history" in row.places else []
    cell = row.take("prompt").parsed() if _is_prompt_as_json(row) else row.take("prompt")
    if (
        isinstance(cell.value, dict) and {"stem", "choices"} <= cell.value.keys()
    ):  # as AI2's own files have it
        row.context = (*row.context, (*row.places["prompt"], "choices"))
        cell = cell.at("stem")
    messages = untrained(row.side("user", cell))
    text = messages[-1]["content"]
    if (
        "context" in row.places
        and not _are_ids(row)
        and (context := passages_of(row.take("context"))).strip()
    ):
        text = _joined(text, context)
    # These often repeat what the prompt says already.
    if _adds_to(text, row.peek("more_context")):
        text = _joined(text, text_of(row.take("more_context")))
    is_instruction = folded(row.places["prompt"][0]) == "instruction"
    question = is_instruction and _adds_to(text, row.peek("question")) and text_of(row.take("question"))
    if row.context:
        text = with_context(row, text, question or "") if is_instruction else with_context(row, "", text)
    elif question:
        text = _joined(text, question)
    if not text.strip():
        raise Rejected("empty", f"no prompt in `{cell.path}`", broken=False)
    messages[-1]["content"] = text
    return history + messages


def _are_ids(row: Row) -> bool:
    """Ollama's `context` is the exchange itself, as token ids."""
    value = row.peek("context")
    is_numbers = isinstance(value, list) and all(type(each) is int for each in value)
    return is_numbers and folded(row.places["context"][0]) == "context"


def _from_variables(row: Row) -> list[Message] | None:
    """A chain's named inputs and its one named output, as LangSmith and its like export them."""
    given, made = row.peek("prompt"), row.peek("response")
    if not (isinstance(given, dict) and isinstance(made, dict) and len(made) == 1) or row.context:
        return None
    asked = next((name for name in COLUMNS["prompt"] if isinstance(given.get(name), str)), None)
    [(name, said)] = made.items()
    if not isinstance(said, str) or name not in (*COLUMNS["response"], "result"):
        return None
    if row.reader.are_turns(given.get("messages")):
        prompt = prompt_of(row)
    elif asked and "context" not in row.places:
        cell = row.take("prompt")
        texts = [passages_of(cell.at(key)) for key in (asked, *context_columns(given))]
        prompt = [{"role": "user", "content": _joined(*texts)}]
    else:
        return None
    return prompt + row.side("assistant", row.take("response").at(name))


def _is_prompt_as_json(row: Row) -> bool:
    """As a table holds turns. A whole conversation there is a text that the prompt quotes."""
    value = row.peek("prompt")
    if not isinstance(value, str) or not value.startswith(("[", "{")):
        return False
    if isinstance(given := parsed(value), dict):  # a logged request
        return row.reader.are_turns(given.get("messages") or given.get("contents")) and (
            folded(row.places["prompt"][0]) == "request" or "chosen" in row.places
        )
    turns = row.reader.plain(given)
    return turns is not None and turns[-1]["role"] != "assistant"


def _history(row: Row, cell: Node) -> list[Message]:
    if not cell.value:
        return []
    if isinstance(cell.value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in cell.value):
        are_turns = all(is_pair(pair) and folded(pair[0]) in row.reader.roles for pair in cell.value)
        return (are_turns and row.turns(cell)) or from_pairs(cell)
    if messages := row.turns(cell):
        return messages
    raise Rejected(
        "bad_turn",
        f"`{cell.path}` is not a list of prompt and response pairs; to leave it out, name the prompt in `columns`",
    )


def _adds_to(prompt: str, value: object) -> bool:
    return isinstance(value, str) and value.strip() not in prompt


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))

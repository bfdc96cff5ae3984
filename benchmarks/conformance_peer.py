"""The judge of `benchmarks.conformance`. It runs beside transformers and imports nothing of Shardmill.

For each template it finds the tokens to add, and for each conversation transformers' ids and the right mask.
The mask is found the slow way: a reply starts where the generation prompt of the turns before it stops
agreeing with the whole rendering, and ends at its model family's first stop token after its last word.
A document ends at a reply that has more of its words as the last turn than it has before the next reply.
"""

import contextlib
import json
import re
import sys
from pathlib import Path

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

BOS, EOS = sys.argv[1:]
# By a pattern in the template's name; the first match holds. EOS stops every model.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek|spark2": ["<｜end▁of▁sentence｜>"],
    "diffusion_gemma|gemma-?4": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gpt-?oss|llm-jp": ["<|end|>", "<|return|>", "<|call|>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "apertus": ["<|assistant_end|>", "<|tools_suffix|>"],
    "unsloth-apriel": [],
    "apriel": ["<|end|>"],
    "bytedance": ["<seed:eos>"],
    "gigachat": ["<|message_sep|>"],
    "kimi-k3": ["<|end_of_msg|>"],
    "minimax-m1": ["<end_of_sentence>"],
    "minimax": ["[e~["],
    "nemotron-nano-v2": ["<SPECIAL_12>"],
    "reka": ["<sep>"],
    "granite": ["<|end_of_text|>"],
    "ling-3": ["<|role_end|>"],
    "rwkv": ["\n\n(?=User:)"],
    "hy3": ["<｜hy_eos:opensource｜>"],
    "solar": ["<|end|>", "<|calls|>"],
    "^llama|meta-llama|functionary": ["<|eot_id|>", "<|eom_id|>"],
    "muse": ["<|eot|>"],
    "phi": ["<|end|>", "<|im_end|>"],
    "smolvlm": ["<end_of_utterance>"],
    "": ["<|im_end|>"],
}
# These leave the last reply open. It ends in EOS, or in the token that follows a call elsewhere.
OPEN = {"glm": "<|observation|>", "apertus": "", "apriel-1.6|rwkv|hy3": EOS}
# The reply's header, where no generation prompt shows it.
HEADERS = {"inkling-2": "<|message_model|>"}
# These write the text beside a call as a turn of its own.
TWO_TURNS = {"distill-qwen": "<｜Assistant｜>"}
# These models reason between tags, but their templates may write none of it, even for the last reply.
NEVER_SHOWN = {
    "kimi-k2-thinking": "<think>{}</think>",
    "deepseek|rwkv|reka|nemotron-nano-v2": "<think>\n{}\n</think>\n\n",
}
SPECIAL = (
    r"</?[|｜][^<>\n]{1,40}>|<\w+\|>|<\w+_of_\w+>|<sop>|<sep>|\[/?(?:[A-Z_]{4,}|gMASK)\]"
    r"|<SPECIAL_\d+>|<seed:[be]os>|\[e~\[|\]~b\]|\]~!b\["
)
MARKUP = r"</?[a-z_:]{4,}>"
WORD = r"(?:Ask|Rule|Think|Say|Arg|Got)\d+"


def words(value):
    return re.findall(WORD, json.dumps(value))


def of_family(table, name):
    return next((value for pattern, value in table.items() if re.search(pattern, name.lower())), None)


def agreeing(one, other):
    return next(
        (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other))
    )


def render(tokenizer, messages, tools, options, prompt=False):
    return tokenizer.apply_chat_template(
        messages, tools=tools, tokenize=False, add_generation_prompt=prompt, **options
    )


def spoken(tokenizer, case):
    """The messages in a form that the template renders whole and in order, or None."""
    as_strings = json.loads(json.dumps(case["messages"]))
    for call in (call for message in as_strings for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    for messages in (case["messages"], as_strings):
        try:
            text = render(tokenizer, messages, case.get("tools"), case["options"])
        except Exception:
            continue
        whole = all(
            word in text
            for m in messages
            for word in words(m.get("tool_calls") or m["content"])
            if "Think" not in word
        )
        owner = {word: at for at, m in enumerate(messages) if m["role"] != "system" for word in words(m)}
        order = [owner[word] for word in re.findall(WORD, text) if word in owner]
        if whole and order == sorted(order):
            return messages
    return None


def with_reasoning(message, in_tags):
    """The turn with its reasoning in one of the two forms that templates take."""
    *thought, answer = message["content"].split("</think>")
    thought = message.get("reasoning_content") or "".join(thought).replace("<think>", "").strip()
    if not thought:
        return message
    plain = {key: value for key, value in message.items() if key != "reasoning_content"}
    if in_tags:
        return plain | {"content": f"<think>\n{thought}\n</think>\n\n{answer.lstrip()}"}
    return plain | {"content": answer.lstrip(), "reasoning_content": thought, "thinking": thought}


def in_its_form(tokenizer, case):
    """The case with its reasoning in the form in which a last reply shows it, in one block. Its own comes first."""
    has_tags = "</think>" in json.dumps(case["messages"])
    knows_tags = "<think>" in tokenizer.chat_template or "</think>" in tokenizer.chat_template
    for in_tags in (has_tags, not has_tags) if knows_tags else ():
        last = {"role": "assistant", "content": "Say1", "reasoning_content": "Think1"}
        probe = case | {"messages": [{"role": "user", "content": "Ask1"}, with_reasoning(last, in_tags)]}
        if messages := spoken(tokenizer, probe):
            reply = render(tokenizer, messages, case.get("tools"), case["options"]).partition("Ask1")[2]
            if "Think1" in reply and max(reply.count("<think>"), reply.count("</think>")) <= 1:
                break
    else:
        in_tags = False
    if in_tags and has_tags and "<think>" not in json.dumps(case["messages"]):
        lone, both = (
            render(tokenizer, [probe["messages"][0], {"role": "assistant", "content": text}], None, {})
            for text in ("Think1</think>Say1", "<think>Think1</think>Say1")
        )
        if lone == both:
            return case
    return case | {"messages": [with_reasoning(message, in_tags) for message in case["messages"]]}


def written(tokenizer, name, messages, tools, options):
    """transformers' text, and the same with the last reply's reasoning, if only the model would write that."""
    text, thought = render(tokenizer, messages, tools, options), messages[-1].get("reasoning_content")
    if not thought or thought in text or not (block := of_family(NEVER_SHOWN, name)):
        return text, text
    if "think>" not in tokenizer.chat_template:
        return text, text  # a model of that family which does not reason
    if (
        "</think>"
        in render(
            tokenizer, messages[:1] if messages[0]["role"] == "user" else messages[:2], tools, options, True
        )[-40:]
    ):
        return text, text  # thinking is off
    before = words(messages[-2])[-1]
    prompt = render(tokenizer, messages[:-1], tools, options, prompt=True).rpartition(before)[2]
    at = text.rindex(before) + len(before)
    at += len(re.sub(r"<[^<>\s]*$", "", text[at : at + agreeing(prompt, text[at:])]))
    if text[:at].endswith("<think>\n"):
        block = block.removeprefix("<think>\n")
    rest = text[at:].lstrip()
    return text, text[: len(text) - len(rest)] + block.format(thought) + rest.removeprefix("<think></think>")


def judge(tokenizer, name, case):
    """The ids, mask and length of each document, end to end."""
    case = in_its_form(tokenizer, case)
    messages, tools, options = spoken(tokenizer, case), case.get("tools"), case["options"]
    if messages is None:
        return None
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    texts = {at: written(tokenizer, name, messages[: at + 1], tools, options)[1] for at in replies[-1:]}
    for at in replies[:-1]:
        with contextlib.suppress(Exception):  # a template may refuse to end there
            texts[at] = written(tokenizer, name, messages[: at + 1], tools, options)[1]
    documents = [[]]
    for at in replies:
        kept = [word for own in documents[-1] for word in words(messages[own]) if word in texts.get(own, "")]
        if at in texts and not all(word in texts[at] for word in kept):
            documents.append([])
        documents[-1].append(at)
    found = [document(tokenizer, name, messages[: own[-1] + 1], tools, options, own) for own in documents]
    return {
        "ids": [token for ids, _ in found for token in ids],
        "mask": [bit for _, mask in found for bit in mask],
        "lengths": [len(ids) for ids, _ in found],
    }


def document(tokenizer, name, messages, tools, options, trained):
    rendered, text = written(tokenizer, name, messages, tools, options)
    ids = tokenizer.apply_chat_template(messages, tools=tools, return_dict=False, **options)
    if (after_call := of_family(OPEN, name)) is not None:
        text += after_call if "tool_calls" in messages[-1] else EOS
    if text != rendered:
        ids = tokenizer.encode(text, add_special_tokens=False)
    stops = [stop if "(?=" in stop else re.escape(stop) for stop in [*of_family(STOPS, name), EOS]]
    stop, spans = re.compile("|".join(stops)), []
    asked, prompted = (
        render(tokenizer, [{"role": "user", "content": "Hi"}], tools, options, on) for on in (False, True)
    )
    header = of_family(HEADERS, name) or prompted[agreeing(asked, prompted) :]
    for at, message in enumerate(messages):
        if at in trained:
            before = words(messages[at - 1])[-1]
            prompt = render(tokenizer, messages[:at], tools, options, prompt=True).rpartition(before)[2]
            after = text.rindex(before) + len(before)
            last = max(text.rfind(word) for word in words(message))
            first = min(found for word in words(message) if (found := text.find(word)) >= 0)
            start = after + len(
                re.sub(r"<[^<>\s]*$", "", text[after : after + agreeing(prompt, text[after:])])
            )
            # A generation prompt after a tool's result may lack the header that the rendering has, or close
            # the result in another way.
            if header and (
                found := re.compile(rf"\s*(<\|im_end\|>\s*)?{re.escape(header)}").match(text, start, first)
            ):
                start = found.end()
            if (inner := of_family(TWO_TURNS, name)) and inner in text[first:last]:
                spans.append((start, text.index(inner, first)))
                start = spans[-1][1] + len(inner)
            spans.append((start, stop.search(text, last).end()))
    offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    return ids, [int(any(a < end and start < b for start, end in spans)) for a, b in offsets]


def wrapped(backend, template):
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, bos_token=BOS, eos_token=EOS
    )


def main():
    import transformers.utils.chat_template_utils as rendering

    work, expected = json.loads(Path("work.json").read_text()), {}
    # Shardmill's fixed date, so that templates that print the date can be compared.
    today = rendering.datetime(2025, 1, 1)
    rendering.datetime = type("Clock", (), {"now": staticmethod(lambda: today)})
    bases = {kind: json.dumps(base) for kind, base in work["bases"].items()}
    plain = wrapped(Tokenizer.from_str(bases["bytes"]), "")
    for name, path in work["templates"].items():
        plain.chat_template = template = Path(path).read_text()
        cases = work["cases"]
        if not (spoken(plain, cases["one exchange"]) or spoken(plain, cases["tools unused"])):
            continue  # it is for images or speech, or needs variables or keys of its own
        shows_reasoning = (messages := spoken(plain, in_its_form(plain, cases["reasoning"]))) and (
            "Think1" in render(plain, messages, None, {})
        )
        if not (shows_reasoning or "</think>" in template):  # the tags are then text, as in any other case
            cases = {title: case for title, case in cases.items() if "tag" not in title}
        seen = template + "".join(
            render(plain, messages, case.get("tools"), case["options"])
            for case in cases.values()
            if (messages := spoken(plain, case))
        )
        special = dict.fromkeys([BOS, EOS, *sorted(re.findall(SPECIAL, seen))], True)
        seen += "<think></think>" * ("think>" in template)
        added = dict.fromkeys(sorted(re.findall(MARKUP, seen)), False) | special
        expected[name] = {"added": added}
        for kind, base in bases.items():
            backend = Tokenizer.from_str(base)
            backend.add_tokens(
                [AddedToken(text, special=flag, normalized=False) for text, flag in added.items()]
            )
            tokenizer = wrapped(backend, template)
            expected[name][kind] = {title: judge(tokenizer, name, case) for title, case in cases.items()}
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main()

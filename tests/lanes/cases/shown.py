"""A tokenizer with tools and reasoning, and what a build under it trains, as text."""

import numpy as np

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *TAGS]
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'user' and enable_thinking is false %}/no_think {% endif %}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def decoded(project, lane):
    """With «trained text», and `[role]` for a turn's markers. A token's id is spelled in its own way: ‹think›."""
    ids, path = project.ids(lane), project.out / f"{lane}.mask.u8"
    mask = np.fromfile(path, bool) if path.exists() else np.zeros(len(ids), bool)
    spelled = [bytes([byte]) for byte in range(256)] + [name.encode() for name in ["¶", "[", "§"]]
    spelled += [f"‹{tag[1:-1]}›".encode() for tag in TAGS]
    runs = np.split(ids, np.flatnonzero(np.diff(mask, prepend=False)))
    texts = [b"".join(spelled[token] for token in run).decode() for run in runs]
    text = "".join(f"«{text}»" if at % 2 else text for at, text in enumerate(texts))
    for role in ("system", "user", "assistant", "tool"):
        text = text.replace(f"[{role}\n", f"[{role}]")
    return text.replace("§»\n", "»").replace("§\n", "")


def notes_of(outcome):
    return {notice.kind: notice.text for notice in outcome.index.notes}

"""Conversations masked per CPU second, against transformers' `return_assistant_tokens_mask`.

The conversations are paragraphs of Debian's python3.11-doc, none used twice. Both sides start from
parsed records and a loaded tokenizer, and get the same template. Shardmill ignores its `generation` tags.
"""

import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.conformance_cases import templates
from benchmarks.harness import (
    debian_files,
    empty_folder,
    hardware,
    peers_python,
    sized,
    timed,
    tokenizer_folder,
)
from shardmill.lanes.piece import collector_paused
from shardmill.recipe.lane import Tokenizing
from shardmill.recipe.source import Columns
from shardmill.recipe.tokenizer import TokenizerSpec
from shardmill.tokenizing.chat.conversation import for_training
from shardmill.tokenizing.chat.encoder import ChatEncoder
from shardmill.tokenizing.chat.shapes import ConversationReader
from shardmill.tokenizing.files import find_tokenizer
from shardmill.tokenizing.hugging_face import HuggingFaceTokenizer

CONVERSATIONS, RUNS = sized(2500, 30), sized(3, 1)
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def corpus() -> list[dict[str, Any]]:
    """One to three exchanges, each a paragraph and a reply of four."""
    pages = sorted(debian_files("python3.11-doc").rglob("*.rst.txt"))
    found = (text.strip() for page in pages for text in page.read_text().split("\n\n"))
    paragraphs, records = iter(dict.fromkeys(text for text in found if len(text) > 60)), []
    for number in range(CONVERSATIONS):
        messages = []
        for _ in range(1 + number % 3):
            messages.append({"role": "user", "content": next(paragraphs)})
            messages.append({"role": "assistant", "content": "\n\n".join(itertools.islice(paragraphs, 4))})
        records.append({"messages": messages})
    return records


def ours(template: Path, records: list[dict[str, Any]]) -> tuple[float, np.ndarray, np.ndarray | None]:
    files = find_tokenizer(TokenizerSpec(path=str(tokenizer_folder()), chat_template=str(template)))
    # A new tokenizer each time, so that its cache of words starts empty.
    options, reader = Tokenizing(), ConversationReader(None, Columns())
    encoder = ChatEncoder(HuggingFaceTokenizer(files), options)
    started = time.process_time()
    with collector_paused():  # as in a build
        encoded = encoder.encode([for_training(reader.read(record), options) for record in records])
    return time.process_time() - started, encoded.ids, encoded.mask


def main() -> None:
    folder, records = empty_folder("masks"), corpus()
    (folder / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "chatml.jinja").write_text(CHATML)
    peer = [peers_python(), Path(__file__).with_name("masks_peer.py"), tokenizer_folder() / "tokenizer.json"]
    rows = []
    for name, template in (
        ("ChatML", folder / "chatml.jinja"),
        ("Qwen3", templates() / "qwen3_training.jinja"),
    ):
        times = []
        for _ in range(RUNS):
            run = timed([*peer, template, "chats.jsonl", "peer.npz"], folder, TOKENIZERS_PARALLELISM="false")
            seconds, ids, mask = ours(template, records)
            times.append((seconds, float(run.output)))
        (seconds, theirs), expected = np.median(times, axis=0), np.load(folder / "peer.npz")
        # trl's tags for Qwen3 also take in the newline after a reply, so only ChatML's masks can be equal.
        if not np.array_equal(ids, expected["ids"]) or (
            name == "ChatML" and not np.array_equal(mask, expected["mask"])
        ):
            sys.exit(f"{name}: the ids or masks differ from transformers'.")
        rows.append(
            f"| {name} | {len(records) / seconds:,.0f} | {len(records) / theirs:,.0f} | {theirs / seconds:.1f}x |"
        )
    print(
        f"Conversations per CPU second (median of {RUNS}), {len(ids) // len(records)} tokens each, on {hardware()}\n"
    )
    print("| Template | Shardmill | transformers | Ratio |", "|---|---:|---:|---:|", *rows, sep="\n")


if __name__ == "__main__":
    main()

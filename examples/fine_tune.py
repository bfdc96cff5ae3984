"""Fine-tunes SmolLM2 on the CPU for a few steps, and fails unless packed conversations are kept apart.

pip install torch transformers accelerate
python examples/fine_tune.py
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, Trainer, TrainingArguments

import shardmill
from shardmill.reader import OpenSet

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 0.01  # float32 sums in another order differ by far less; a leak is tens


def build_sample(workspace: str) -> Path:
    tickets = [{"prompt": f"Where is order {n}?", "response": f"Order {n} ships today."} for n in range(60)]
    recipe = {
        "name": "orders",
        "tokenizer": MODEL,
        "sources": {"tickets": tickets},
        "sets": {"sft": {"layout": "packed", "seq_len": 128, "mix": {"tickets": 1}}},
    }
    return shardmill.build(recipe, workspace=workspace, workers=1).folder


@torch.no_grad()
def largest_difference(model: PreTrainedModel, inputs: dict) -> float:
    """Between the logits of each document in a packed row, and its logits alone."""
    ids, packed = inputs["input_ids"][0], model(**inputs).logits[0]
    bounds = [*(inputs["position_ids"][0] == 0).nonzero().ravel().tolist(), len(ids)]
    return max(
        (packed[a:b] - model(ids[None, a:b]).logits[0]).abs().max().item()
        for a, b in itertools.pairwise(bounds)
    )


def fine_tune(data: OpenSet, steps: int, scratch: str) -> bool:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    first = next(iter(data.batches(1).for_transformers()))
    with torch.no_grad():
        before = model(**first).loss.item()

    dataset = data.batches(1).for_transformers(model=model)
    settings = TrainingArguments(
        scratch,
        max_steps=steps,
        per_device_train_batch_size=1,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
    )
    Trainer(model, settings, train_dataset=dataset, data_collator=dataset.collate).train()

    with torch.no_grad():
        after = model.eval()(**first).loss.item()
    apart = largest_difference(model, first)
    leaking = largest_difference(model, first | {"attention_mask": torch.ones_like(first["input_ids"])})
    print(f"The first row has {(first['position_ids'] == 0).sum()} documents.")
    print(f"Its loss went from {before:.3f} to {after:.3f}.")
    print(
        f"Their logits differ from their own alone by {apart:.2g}. With an attention_mask, by {leaking:.3g}."
    )
    return after < before and apart < TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "folder",
        nargs="?",
        help="the folder or URL of a `packed` set with SmolLM2's tokenizer; default: a sample",
    )
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = shardmill.open_set(options.folder or build_sample(scratch))
        return 0 if fine_tune(data, options.steps, scratch) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except shardmill.ShardmillError as error:
        sys.exit(f"error: {error}")

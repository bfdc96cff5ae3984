"""Trains a tiny model on the CPU from any set, and fails unless the loss falls.

pip install torch
python examples/train.py out/sample/fruit/sft
"""

import argparse
import itertools
import statistics
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

from shardmill import ShardmillError, open_set

WIDTH, HEADS, POSITIONS = 32, 2, 512
LEAST_FALL = 0.05  # of the loss; less could be the luck of the batches


class TinyModel(nn.Module):
    """One block of attention. A token sees only the earlier tokens of its own document."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.attention, self.norm = nn.Linear(WIDTH, 3 * WIDTH), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, vocab_size)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """The mean loss of the trained targets."""
        positions, trained = batch["position_ids"], batch["loss_mask"]
        documents = (positions == 0).cumsum(1)
        visible = (documents[:, :, None] == documents[:, None, :]).tril()
        x = self.tokens(batch["input_ids"]) + self.positions(positions.clamp(max=POSITIONS - 1))
        query, key, value = self.attention(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(query, key, value, visible[:, None])
        x = self.norm(x + seen.transpose(1, 2).flatten(2))
        return nn.functional.cross_entropy(self.head(x[trained]), batch["target_ids"][trained])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="a set's folder, or a release's URL")
    parser.add_argument("--name", help="the set, where the folder holds several")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--seq-len", type=int, default=256, help="the window of a flat set")
    parser.add_argument("--workers", type=int, default=2, help="the DataLoader's processes")
    parser.add_argument("--learning-rate", type=float, default=0.01)
    parser.add_argument("--vocab-size", type=int, help="for a folder with no shardmill.json")
    options = parser.parse_args()

    data = open_set(options.folder, options.name)
    if not (vocab_size := options.vocab_size or data.vocab_size):
        parser.error("the folder has no index, so give --vocab-size")
    batches = data.batches(options.batch_size, seq_len=options.seq_len if data.layout == "flat" else None)
    loader = DataLoader(batches, batch_size=None, num_workers=options.workers)

    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is too small to gain from more
    model, losses = TinyModel(vocab_size), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
    for step, batch in enumerate(itertools.islice(loader, options.steps)):
        loss = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step % 10 == 0:
            print(f"step {step:4}  loss {losses[-1]:.3f}")

    fifth = max(1, len(losses) // 5)
    first, last = statistics.mean(losses[:fifth]), statistics.mean(losses[-fifth:])
    fell = last < first * (1 - LEAST_FALL)
    print(
        f"{data.layout}: the loss went from {first:.3f} to {last:.3f}"
        + ("" if fell else ", which is no fall")
    )
    return 0 if fell else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ShardmillError as error:
        sys.exit(f"error: {error}")

"""The part of `benchmarks.exports` that runs among the trainers' libraries, in the folder of the exports."""

import contextlib
import json
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
from datasets import load_dataset
from datatrove.pipeline.tokens.merger import get_data_reader, load_doc_ends
from datatrove.utils.dataset import DatatroveFolderDataset
from megatron.core.datasets.indexed_dataset import IndexedDataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

SPAN = np.dtype([("start", "<u8"), ("length", "<u4"), ("lane", "<u2"), ("flags", "<u2"), ("rest", "V12")])
LAYOUTS = ("flat", "packed", "rows")
Documents = list[tuple[list[int], list[int]]]


def stored(release: Path, layout: str, split: str) -> dict[str, Documents]:
    """The ids and mask of each sequence, by export stream, read with numpy alone."""
    streams: dict[str, Documents] = {}
    is_full = False
    for shard in json.loads((release / "shardmill.json").read_text())["sets"][layout]["shards"]:
        if shard["split"] == split:
            files = {role: release / name for role, name in shard["files"].items()}
            if layout == "packed":
                ids, mask = (np.load(files["ids"])[name].ravel() for name in ("ids", "mask"))
            else:
                ids = np.fromfile(files["ids"], "<u4") if layout == "flat" else np.load(files["ids"]).ravel()
                mask = np.fromfile(files["mask"], "u1") if "mask" in files else np.ones(len(ids), int)
            spans = np.fromfile(files["documents"], SPAN)[shard["first_span"] :][: shard["spans"]]
            own = streams.setdefault(shard["lanes"][0] if layout == "flat" else "all", [])
            for at, n, _, flags, _ in spans.tolist():
                goes_on = layout == "rows" and is_full and at == 0 and flags & 1
                before = own.pop() if goes_on else ([], [])
                own.append((before[0] + ids[at : at + n].tolist(), before[1] + mask[at : at + n].tolist()))
                is_full = at + n == len(ids)
    return dict(sorted(streams.items()))


def require(condition: object, fault: str) -> None:
    if not condition:
        sys.exit(fault)


def with_megatron(release: Path, layout: str) -> str:
    count = 0
    for split in ("train", "validation"):
        for name, documents in stored(release, layout, split).items():
            prefix = f"megatron/{layout}/{split}/{name}"
            ids = IndexedDataset(prefix)
            masks = IndexedDataset(f"{prefix}.mask") if IndexedDataset.exists(f"{prefix}.mask") else None
            found = [
                (ids[n].tolist(), masks[n].tolist() if masks else [1] * len(ids[n])) for n in range(len(ids))
            ]
            require(found == documents, f"{prefix} differs")
            require(
                ids.document_indices.tolist() == list(range(len(ids) + 1)), f"{prefix} has wrong documents"
            )
            count += len(found)
    return f"{count:,} sequences equal"


def with_datatrove(release: Path, layout: str) -> str:
    """Its merger reads the documents and masks, and the dataset that nanotron trains from reads the windows."""
    count, width = 0, 64
    for split in ("train", "validation"):
        for name, documents in stored(release, layout, split).items():
            path = Path(f"nanotron/{layout}/{split}/{name}/{name}.ds")
            ends, loss = load_doc_ends(path.with_suffix(".ds.index").open("rb")), path.with_suffix(".ds.loss")
            tokenizer, id_bytes = path.with_suffix(".ds.metadata").read_text().splitlines()[0].split("|")
            size, known = int(id_bytes), len(AutoTokenizer.from_pretrained(tokenizer).get_vocab())
            require(np.fromfile(path, f"<u{size}").max() < known, f"{tokenizer} lacks ids of {path}")
            ids = [
                np.frombuffer(each, f"<u{size}").tolist()
                for each in get_data_reader(path.open("rb"), ends, size)
            ]
            masks = (
                get_data_reader(loss.open("rb"), ends) if loss.exists() else ([1] * len(each) for each in ids)
            )
            require(list(zip(ids, map(list, masks), strict=True)) == documents, f"{path} differs")
            windows = DatatroveFolderDataset(str(path.parent), width - 1, "*.ds", token_size=size)
            found = [token for n in range(len(windows)) for token in windows[n]["input_ids"].tolist()]
            wanted = [token for each, _ in documents for token in each]
            require(found == wanted[: len(wanted) // width * width], f"{path} has other windows")
            count += len(ids)
    return f"{count:,} documents and their windows equal"


def with_datasets(release: Path, layout: str) -> str:
    splits = load_dataset("./parquet", layout)
    for split in ("train", "validation"):
        documents = [document for stream in stored(release, layout, split).values() for document in stream]
        wanted = [(ids, np.where(mask, ids, -100).tolist()) for ids, mask in documents]
        require(
            [(row["input_ids"], row["labels"]) for row in splits[split]] == wanted,
            f"{layout} {split} differs",
        )
    return f"{sum(splits.num_rows.values()):,} rows equal"


def with_trl(release: Path, layout: str) -> str:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(release / "tokenizer")
    rows = load_dataset("parquet", data_dir=f"parquet/{layout}")["train"].filter(
        lambda row: len(row["labels"]) < 200
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    settings = SFTConfig(
        "trained",
        max_steps=3,
        per_device_train_batch_size=2,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to=[],
    )
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    with contextlib.redirect_stdout(sys.stderr):
        trainer = SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)
        loss = trainer.train().training_loss
    given, seen = {tuple(row["input_ids"]): row["labels"] for row in rows}, 0
    for batch in trainer.get_train_dataloader():
        for ids, labels, real in zip(
            batch["input_ids"], batch["labels"], batch["attention_mask"].bool(), strict=True
        ):
            require(
                given[tuple(ids[real].tolist())] == labels[real].tolist(), f"{layout} has other labels in TRL"
            )
            seen += 1
    require(seen == len(rows) and np.isfinite(loss), f"TRL did not train on all of {layout}")
    return f"trained; {seen:,} rows keep their labels"


def main() -> None:
    readers = {
        f"megatron-core {version('megatron-core')}, IndexedDataset": with_megatron,
        f"datatrove {version('datatrove')}": with_datatrove,
        f"datasets {version('datasets')}": with_datasets,
        f"trl {version('trl')}, SFTTrainer": with_trl,
    }
    print(f"| Read by | {' | '.join(LAYOUTS)} |\n|---|---|---|---|")
    for name, read in readers.items():
        print(f"| {name} | {' | '.join(read(Path(sys.argv[1]), layout) for layout in LAYOUTS)} |")


if __name__ == "__main__":
    main()

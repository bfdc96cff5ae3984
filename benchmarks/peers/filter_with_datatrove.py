"""usage: filter_with_datatrove.py TOKENIZER_FOLDER INPUT_FOLDER WORKERS. FineWeb's filters, MinHash, then tokens."""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup, filters
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter


def fineweb_filters() -> list:
    return [
        filters.GopherRepetitionFilter(),
        filters.GopherQualityFilter(),
        filters.C4QualityFilter(filter_no_terminal_punct=False),
        filters.FineWebQualityFilter(),
    ]


def to_tokens(filtering: list, finishing: list, tokenizer: str, workers: int) -> None:
    """MinHash runs between the two lists of steps."""
    config = dedup.MinhashConfig()
    # Signatures are made as the filters' output is written, and nothing is compressed, to spare it work.
    signing = [
        *filtering,
        JsonlWriter("filtered", compression=None),
        dedup.MinhashDedupSignature("signatures", config=config),
    ]
    tokenizing = [
        JsonlReader("filtered"),
        dedup.MinhashDedupFilter("clusters"),
        *finishing,
        DocumentTokenizer(
            "tokens", f"{tokenizer}/tokenizer.json", eos_token="<|endoftext|>", shuffle_documents=False
        ),
    ]
    stages = [
        (signing, workers, workers),
        ([dedup.MinhashDedupBuckets("signatures", "buckets", config=config)], config.num_buckets, 1),
        ([dedup.MinhashDedupCluster("buckets", "clusters", config=config)], 1, 1),
        (tokenizing, workers, workers),
    ]
    for number, (steps, tasks, processes) in enumerate(stages):
        # A fork saves its workers their imports, and their CPU time is counted with this process's.
        LocalPipelineExecutor(steps, tasks, processes, f"logs/{number}", start_method="fork").run()


if __name__ == "__main__":
    to_tokens([JsonlReader(sys.argv[2]), *fineweb_filters()], [], sys.argv[1], int(sys.argv[3]))

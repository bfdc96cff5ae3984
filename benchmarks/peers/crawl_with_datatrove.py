"""usage: crawl_with_datatrove.py TOKENIZER_FOLDER INPUT_FOLDER WORKERS BLOCKED_DOMAIN. FineWeb's pipeline."""

import sys

import py3langid
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup, filters
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.formatters import PIIFormatter
from datatrove.pipeline.readers import JsonlReader, WarcReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter
from filter_with_datatrove import fineweb_filters
from tldextract import TLDExtract


def is_english(document: object) -> bool:
    """FineWeb's fastText model is not on the Hub, so Shardmill's model judges as many characters as it does there."""
    middle = len(text := document.text) // 2  # type: ignore[attr-defined]
    return py3langid.classify(text[max(0, middle - 450) : middle + 450])[0] == "en"


if __name__ == "__main__":
    tokenizer, folder, workers, blocked = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]
    urls, config = (
        filters.URLFilter(extra_domains=[blocked], use_integrated_lists=False),
        dedup.MinhashConfig(),
    )
    urls.tldextractor = TLDExtract(suffix_list_urls=(), cache_dir=None)  # else it downloads a list
    signing = [
        WarcReader(folder),
        urls,
        Trafilatura(favour_precision=True),
        filters.LambdaFilter(is_english),
        *fineweb_filters(),
        JsonlWriter("filtered", compression=None),
        dedup.MinhashDedupSignature("signatures", config=config),
    ]
    tokenizing = [
        JsonlReader("filtered"),
        dedup.MinhashDedupFilter("clusters"),
        PIIFormatter(),
        JsonlWriter("kept", compression=None),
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
        LocalPipelineExecutor(steps, tasks, processes, f"logs/{number}", start_method="fork").run()

"""usage: crawl_with_datatrove.py TOKENIZER_FOLDER INPUT_FOLDER WORKERS BLOCKED_DOMAIN. FineWeb's pipeline."""

import sys

import py3langid
from datatrove.pipeline import filters
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.formatters import PIIFormatter
from datatrove.pipeline.readers import WarcReader
from datatrove.pipeline.writers import JsonlWriter
from filter_with_datatrove import fineweb_filters, to_tokens
from tldextract import TLDExtract


def is_english(document: object) -> bool:
    """FineWeb's fastText model is not on the Hub, so Shardmill's model judges as many characters as it does there."""
    middle = len(text := document.text) // 2  # type: ignore[attr-defined]
    return py3langid.classify(text[max(0, middle - 450) : middle + 450])[0] == "en"


if __name__ == "__main__":
    tokenizer, folder, workers, blocked = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]
    urls = filters.URLFilter(extra_domains=[blocked], use_integrated_lists=False)
    urls.tldextractor = TLDExtract(suffix_list_urls=(), cache_dir=None)  # else it downloads a list
    reading = [WarcReader(folder), urls, Trafilatura(favour_precision=True), filters.LambdaFilter(is_english)]
    finishing = [PIIFormatter(), JsonlWriter("kept", compression=None)]
    to_tokens([*reading, *fineweb_filters()], finishing, tokenizer, workers)

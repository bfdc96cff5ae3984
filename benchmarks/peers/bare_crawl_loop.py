"""The least that a crawl can cost: FastWARC, Resiliparse and bare_loop.py's encoder, with the same arguments."""

import hashlib
import multiprocessing
import sys
from pathlib import Path

from bare_loop import EOS, encode, np
from fastwarc.warc import ArchiveIterator, WarcRecordType
from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.encoding import bytes_to_str, detect_encoding


def tokenize(path: Path) -> int:
    total, count = hashlib.sha256(), 0
    with path.open("rb") as source, open(f"{path.stem}.u32", "wb") as target:
        for record in ArchiveIterator(source, WarcRecordType.response, auto_decode="all"):
            body = record.reader.read()
            html = bytes_to_str(
                body, fallback_encodings=(detect_encoding(each, from_html_meta=True) for each in [body])
            )
            if text := extract_plain_text(html, main_content=True, alt_texts=False).strip():
                ids = np.concatenate([*encode([text]), EOS], dtype="<u4", casting="unsafe")
                total.update(ids)
                target.write(ids)
                count += len(ids)
    return count


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(int(sys.argv[3])) as pool:
        print(sum(pool.map(tokenize, sorted(Path(sys.argv[2]).glob("*.warc.gz")), 1)))

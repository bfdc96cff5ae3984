"""The Khmer segmenter against khmer-nltk, alone and in the whole pipeline, on Debian's libreoffice-help-km.

python -m benchmarks.khmer                     the speeds, after checking that the outputs are equal
python -m benchmarks.khmer --equal [FILE ...]  every line of the help pages and of the files, against khmer-nltk
"""

import argparse
import logging
import sys
import time
from collections.abc import Callable
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import sentencepiece

from benchmarks.harness import debian_files, empty_folder, hardware, timed
from khmer_assets.segmenter import clean, segment

WORKERS, WIDTH, COPIES = 2, 512, 30
PARTS = 5
RECIPE = f"""\
name: bench
tokenizer: sp.model
sources: {{text: {{path: corpus.txt, format: text, piece_bytes: 262144}}}}
lanes: {{text: {{clean: "khmer_assets.segmenter:clean"}}}}
sets: {{main: {{layout: rows, lanes: [text], seq_len: {WIDTH}}}}}
"""
# The usual way: a pool of processes, each running khmer-nltk and then SentencePiece on a line at a time.
USUAL = f"""\
import multiprocessing, re, unicodedata
import khmernltk, numpy, sentencepiece

model = sentencepiece.SentencePieceProcessor(model_file="sp.model")

def encode(line):
    line = " ".join(re.sub("[\\u200b-\\u200d\\u2060\\ufeff]", "", unicodedata.normalize("NFC", line)).split())
    if len(line) < 5:
        return []
    return model.encode(" ".join(" ".join(khmernltk.word_tokenize(line)).split())) + [model.eos_id()]

if __name__ == "__main__":
    with multiprocessing.Pool({WORKERS}) as pool, open("corpus.txt", encoding="utf-8") as lines:
        ids = [token for line in pool.imap(encode, lines, 256) for token in line]
    numpy.save("usual.npy", numpy.array(ids[: len(ids) // {WIDTH} * {WIDTH}], "<u2").reshape(-1, {WIDTH}))
"""


class _Paragraphs(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []

    def handle_data(self, data: str) -> None:
        self.parts.append(data)

    def handle_endtag(self, tag: str) -> None:
        if tag not in ("span", "a", "b", "i", "em", "strong", "sub", "sup"):
            self.parts.append("\n")


def help_lines() -> list[str]:
    """The distinct lines of text in the help pages. Many are untranslated."""
    parser = _Paragraphs()
    for page in sorted(debian_files("libreoffice-help-km").rglob("*.html")):
        parser.feed(page.read_text("utf-8"))
    return [line for line in dict.fromkeys("".join(parser.parts).split("\n")) if line.strip()]


def oracle(lines: list[str]) -> list[list[str]]:
    from khmernltk import word_tokenize

    return [[word for word in word_tokenize(line) if word.strip()] for line in lines]


def compare(files: list[Path]) -> int:
    corpora = {file.name: file.read_text("utf-8").splitlines() for file in files}
    print("| Text | Lines | Characters | Lines that differ |\n| --- | ---: | ---: | ---: |")
    total = 0
    for name, lines in (corpora | {"libreoffice-help-km": help_lines()}).items():
        wrong = sum(ours != theirs for ours, theirs in zip(segment(lines), oracle(lines), strict=True))
        print(f"| {name} | {len(lines):,} | {sum(map(len, lines)):,} | {wrong:,} |", flush=True)
        total += wrong
    return total


def _rate(function: Callable[[list[str]], list], lines: list[str]) -> tuple[float, list]:
    function(lines[:1])  # loads the model
    started = time.process_time()
    words = function(lines)
    return sum(map(len, lines)) / (time.process_time() - started), words


def segmenters(lines: list[str]) -> None:
    """The segmenters take turns on parts of the text, so that a slow second hits them all."""
    rates = []
    for part in (lines[at::PARTS] for at in range(PARTS)):
        (theirs, expected), (ours, words) = _rate(oracle, part), _rate(segment, part)
        if words != expected:
            sys.exit("The segmenters' words differ.")
        rates.append((theirs, ours, _rate(clean, part)[0]))
    size, medians = sum(map(len, lines)), np.median(rates, axis=0)
    print(f"Segmenting {size:,} characters (median of {PARTS} parts), models loaded. The words are equal.\n")
    print("| Segmenter | Characters per CPU second | Ratio |\n| --- | ---: | ---: |")
    for name, rate in zip(["khmer-nltk", "`segment`", "`clean`"], medians, strict=True):
        print(f"| {name} | {rate:,.0f} | {rate / medians[0]:.0f} |")


def pipelines(lines: list[str]) -> None:
    folder = empty_folder("khmer")
    (folder / "corpus.txt").write_text("".join(f"{line}\n" for line in lines), "utf-8")
    (folder / "recipe.yaml").write_text(RECIPE)
    (folder / "usual.py").write_text(USUAL)
    with (folder / "sp.model").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=filter(None, clean(lines)), model_writer=model, vocab_size=8000, minloglevel=2,
            hard_vocab_limit=False, pad_id=0, unk_id=1, bos_id=2, eos_id=3, user_defined_symbols=["<MASK>"],
        )  # fmt: skip
    build = [sys.executable, "-m", "shardmill", "build", "recipe.yaml", "--workers", WORKERS]
    usual, ours = timed([sys.executable, "usual.py"], folder), timed(build, folder)
    if not np.array_equal(np.load(folder / "usual.npy"), np.load(folder / "out/bench/train_0000.npy")):
        sys.exit("The pipelines' rows differ.")
    size = sum(map(len, lines))
    runs = [("khmer-nltk and SentencePiece", size, usual), ("Shardmill", size, ours)]
    # Start-up is most of so short a build. A number on each line keeps the copies from being skipped as repeats.
    larger = [f"{copy} {line}" for copy in range(COPIES) for line in lines]
    big = empty_folder("khmer-larger")
    (big / "corpus.txt").write_text("".join(f"{line}\n" for line in larger), "utf-8")
    (big / "recipe.yaml").write_text(RECIPE.replace(", piece_bytes: 262144", ""))
    (big / "sp.model").write_bytes((folder / "sp.model").read_bytes())
    runs.append((f"Shardmill, the text {COPIES} times", sum(map(len, larger)), timed(build, big)))
    print(f"\nRaw text to rows with {WORKERS} workers, start-up included. The first two give equal rows.\n")
    print("| Pipeline | Characters | Seconds | CPU seconds | Ratio of characters per second |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, characters, run in runs:
        ratio = characters / run.seconds / (size / usual.seconds)
        print(f"| {name} | {characters:,} | {run.seconds:.1f} | {run.cpu_seconds:.1f} | {ratio:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--equal", nargs="*", type=Path, metavar="FILE")
    files = parser.parse_args().equal
    logging.disable(logging.INFO)
    if files is not None:
        sys.exit(bool(compare(files)))
    lines = [line for line in help_lines() if any("\u1780" <= character <= "\u17ff" for character in line)]
    print(f"{hardware()}\n")
    segmenters(lines)
    pipelines(lines)


if __name__ == "__main__":
    main()

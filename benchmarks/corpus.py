"""Real, unrepeated text from Debian's packages: a dictionary, documentation, code, Chinese and Khmer."""

import gzip
import html
import random
import re
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import orjson

from benchmarks.harness import HOME, debian_files, tokenizer_folder

PACKAGES = {
    "dict-gcide": "*.dict.dz",
    "linux-doc-6.1": "*.rst.txt",
    "python3.11-doc": "*.rst.txt",
    "libpython3.11-stdlib": "*.py",
    "manpages-zh": "*.gz",
    "libreoffice-help-km": "*.html",
}
DOCUMENT_CHARACTERS = 4000
FILES = 8
KERNEL_SUFFIXES = (".c", ".rst", ".txt", ".py", ".sh", ".yaml")


def text_files() -> list[Path]:
    """Over 90 MB of JSON Lines, in documents of about 4 kB."""
    folder = HOME / "corpus" / "text"
    if not folder.exists():
        # The peers turn a literal `<filename>` into that control token. Shardmill does not, so ids would differ.
        added = orjson.loads((tokenizer_folder() / "tokenizer.json").read_bytes())["added_tokens"]
        controls = re.compile("|".join(re.escape(token["content"]) for token in added))
        documents = [text for text in dict.fromkeys(_documents()) if not controls.search(text)]
        random.Random(0).shuffle(documents)
        write_files(folder, [{"text": text} for text in documents])
    return sorted(folder.glob("*.jsonl"))


def chat_files() -> list[Path]:
    """The same text, cut into conversations of one to three exchanges and about 1.4 kB."""
    folder = HOME / "corpus" / "chat"
    if not folder.exists():
        rng, rows, text, at = random.Random(0), [], "\n".join(texts()), 0
        while at < len(text):
            messages = []
            for role, low, high in [("user", 60, 300), ("assistant", 200, 700)] * rng.randint(1, 3):
                start, at = at, at + rng.randint(low, high)
                messages.append({"role": role, "content": text[start:at].strip() or "."})
            rows.append({"messages": messages})
        write_files(folder, rows)
    return sorted(folder.glob("*.jsonl"))


def kernel_files() -> list[Path]:
    """688 MB that repeats nothing: the kernel's sources and documentation, a document for each file."""
    folder = HOME / "corpus" / "kernel"
    if not folder.exists():
        with tarfile.open(next(debian_files("linux-source-6.1").rglob("*.tar.xz")), "r|xz") as archive:
            records = [
                {"text": archive.extractfile(entry).read().decode(errors="ignore")}
                for entry in archive
                if entry.isfile() and 0 < entry.size < 300_000 and entry.name.endswith(KERNEL_SUFFIXES)
            ]
        random.Random(0).shuffle(records)
        write_files(folder, [record for record in records if record["text"].strip()], 2 * FILES)
    return sorted(folder.glob("*.jsonl"))


def tenfold_folder() -> Path:
    """The text ten times, with a number before each document so that none repeats. It takes a gigabyte."""
    folder = HOME / "corpus" / "tenfold"
    if not (folder / "9.jsonl").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for copy in range(10):
            write_lines(folder / "partial", ({"text": f"{copy}. {text}"} for text in texts()))
            (folder / "partial").rename(folder / f"{copy}.jsonl")
    for added in folder.glob("more*.jsonl"):
        added.unlink()
    return folder


def texts() -> Iterator[str]:
    for path in text_files():
        with path.open("rb") as file:
            yield from (orjson.loads(line)["text"] for line in file)


def write_files(folder: Path, records: list[dict], files: int = FILES) -> None:
    scratch = folder.with_suffix(".partial")
    scratch.mkdir(parents=True, exist_ok=True)
    step = -(-len(records) // files)
    for number in range(files):
        write_lines(scratch / f"{number:02}.jsonl", records[number * step : (number + 1) * step])
    scratch.rename(folder)


def write_lines(path: Path, records: Iterable[dict]) -> None:
    with path.open("wb") as file:
        file.writelines(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE) for record in records)


def _documents() -> Iterator[str]:
    for package, pattern in PACKAGES.items():
        for path in sorted(debian_files(package).rglob(pattern)):
            if path.is_file() and not path.is_symlink():
                data = (
                    gzip.decompress(path.read_bytes()) if path.suffix in (".gz", ".dz") else path.read_bytes()
                )
                text = data.decode(errors="ignore")
                yield from _cut(
                    html.unescape(re.sub(r"<[^>]*>", "", text)) if path.suffix == ".html" else text
                )


def _cut(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        stop = text.find("\n", start + DOCUMENT_CHARACTERS) + 1 or len(text)
        if document := text[start:stop].strip():
            yield document
        start = stop

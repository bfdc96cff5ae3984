"""Tiny stand-ins for Debian's packages, so that every benchmark can run without them. The text is random words."""

import gzip
import html
import io
import random
import re
import tarfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
ENGLISH = re.findall(r"\b[a-z]+\b", (ROOT / "LICENSE").read_text())
KHMER = "ប្រទេស កម្ពុជា មាន រាជធានី ឈ្មោះ ភ្នំពេញ ប្រជាជន ភាគច្រើន ធ្វើ ស្រែ និង ទៅ សាលា រៀន ភាសា ខ្មែរ".split()  # noqa: SIM905
# A sixteenth of the kernel's stand-in must be over 64 kB, or its files would share a task as small ones do.
PAGES, KERNEL_PAGES = 40, 400


def write_package(package: str, folder: Path) -> None:
    """Files of each kind that a benchmark takes from such a package."""
    rng = random.Random(package)
    folder.mkdir(parents=True)
    if package.startswith("linux-source"):
        with tarfile.open(folder / "linux.tar.xz", "w:xz", preset=0) as archive:
            for number in range(KERNEL_PAGES):
                entry, data = tarfile.TarInfo(f"{number}.rst"), "\n\n".join(_paragraphs(rng)).encode()
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
        return
    for number in range(PAGES):
        paragraphs = _khmer(rng) if package.endswith("-km") else _paragraphs(rng)
        body = "\n".join(f"<p>{html.escape(paragraph)}</p>" for paragraph in paragraphs)
        (folder / f"{number}.html").write_text(f"<html><body><main>{body}</main></body></html>", "utf-8")
        (folder / f"{number}.rst.txt").write_text("\n\n".join(paragraphs), "utf-8")
    (folder / "page.gz").write_bytes(gzip.compress("\n\n".join(_paragraphs(rng)).encode()))


def _paragraphs(rng: random.Random) -> list[str]:
    def word() -> str:
        """Some are made up, which gives about as many tokens for each character as real manuals have."""
        return rng.choice(ENGLISH) if rng.random() < 0.75 else "".join(rng.choices("aeioutnsrhldc", k=7))

    def sentence() -> str:
        return " ".join(word() for _ in range(rng.randint(8, 20))).capitalize() + "."

    return [" ".join(sentence() for _ in range(3)) for _ in range(14)]


def _khmer(rng: random.Random) -> list[str]:
    return [f"{rng.randrange(100)} {''.join(rng.choices(KHMER, k=12))}។" for _ in range(5)]

"""One interface over tokenizers 1.0, and the 0.22 and 0.23 that transformers needs."""

import os
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from shardmill.base.digests import stamp

IS_COMPILED = hasattr(tokenizers, "CompiledTokenizer")

_SHOWN = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level vocabularies spell the other bytes with the characters from U+0100 on.
HIDDEN_BYTES = dict(enumerate((byte for byte in range(256) if byte not in _SHOWN), 256))
BYTE_CHARACTERS = "".join(map(chr, [*_SHOWN, *HIDDEN_BYTES]))


class Compiled:
    """tokenizers 1.0. Truncation and padding saved in the file are turned off."""

    def __init__(self, path: Path) -> None:
        tokenizers.set_max_threads(1)
        editable = tokenizers.Tokenizer.from_file(path)
        editable.truncation = editable.padding = None
        self.inner: Any = editable.compile()
        self.added: dict[int, Any] = self.inner.added_tokens

    def encode(self, texts: Sequence[str], specials: bool) -> list[np.ndarray]:
        """With `specials`, a special token's text becomes its id."""
        batch = self.inner.encode_batch(texts, add_special_tokens=False, encode_special_tokens=not specials)
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in batch]


class Legacy:
    def __init__(self, path: Path) -> None:
        # Workers are processes, one a core, and threads would not survive their fork.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        library: Any = tokenizers  # the installed stubs may be those of 1.0
        self.inner = library.Tokenizer.from_file(str(path))
        if getattr(self.inner.model, "dropout", None):
            raise ValueError("BPE dropout gives other tokens on every run")
        self.inner.no_truncation()
        self.inner.no_padding()
        self.added: dict[int, Any] = self.inner.get_added_tokens_decoder()
        self._guard = threading.Lock()

    def encode(self, texts: Sequence[str], specials: bool) -> list[np.ndarray]:
        with self._guard:  # another thread may want the other setting
            self.inner.encode_special_tokens = not specials
            batch = self.inner.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int64) for encoding in batch]


Library = Compiled | Legacy


_opening: list[tuple[str, ThreadPoolExecutor, Future[Compiled]]] = []  # each with its file's stamp


def open_ahead(path: Path) -> None:
    """tokenizers 1.0 compiles without the GIL, so the caller can go on until it calls `open_file`."""
    if IS_COMPILED:
        version, thread = stamp(path.stat()), ThreadPoolExecutor(1)
        _opening.append((version, thread, thread.submit(Compiled, path)))
        thread.shutdown(wait=False)


def open_file(path: Path) -> Library:
    while _opening:
        version, thread, opened = _opening.pop()
        thread.shutdown()  # even for another file, since workers are forked only while there is no thread
        if version == stamp(path.stat()):
            return opened.result()
    return Compiled(path) if IS_COMPILED else Legacy(path)


def open_json(data: bytes) -> Library:
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        file.write(data)
        file.flush()
        return open_file(Path(file.name))

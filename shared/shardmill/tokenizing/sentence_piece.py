"""A SentencePiece `.model`, run by the sentencepiece library on one thread."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from sentencepiece import SentencePieceProcessor

from shardmill.base.errors import ShardmillError
from shardmill.tokenizing.files import TokenizerFiles
from shardmill.tokenizing.tokenizer import Tokenizer

# The format has no field for MASK, and models often add PAD as a symbol of their own.
_ROLE = re.compile(r"[<\[](mask|pad|sep|cls|bos|eos)[>\]]", re.IGNORECASE)
_BRACKETED = re.compile(r"<.+>|\[.+\]")
# From the model's protobuf schema: the keys of a piece and of a piece's type, and two of the types.
_PIECE_KEY, _TYPE_KEY = 0x0A, 0x18
_CONTROL, _USER_DEFINED = 3, 4


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, files: TokenizerFiles) -> None:
        self.files = files
        model = files.model.read_bytes()
        try:
            self._processor = processor = _processor(model)
            self.vocab_size = len(processor)
            pieces = processor.id_to_piece(list(range(self.vocab_size)))
            fields = list(_fields(model))
        except (RuntimeError, OSError, ValueError, IndexError):
            raise ShardmillError(
                f"{files.model.name} is neither a tokenizer.json nor a SentencePiece model. "
                "Name the tokenizer's file in `tokenizer.file`."
            ) from None
        places = [at for at, (key, _) in enumerate(fields) if key == _PIECE_KEY]
        symbols = {
            at: piece
            for at, piece in enumerate(pieces)
            if _BRACKETED.fullmatch(piece) and _type(fields[places[at]][1]) in (_CONTROL, _USER_DEFINED)
        }
        roles = {match[1].lower(): at for at in reversed(symbols) if (match := _ROLE.fullmatch(symbols[at]))}
        declared = {name: getattr(processor, f"{name}_id")() for name in ("bos", "eos", "pad", "unk")}
        self.special = roles | {name: at for name, at in declared.items() if at >= 0} | self.named_ids()
        self.prefix = [self.special["bos"]] if files.adds_bos and "bos" in self.special else []
        self.controls = {symbol: at for at, symbol in symbols.items() if self._controls(at, symbol)}
        # The library finds a user-defined symbol in any text, but never a control symbol.
        if exposed := [at for at in self.controls.values() if not processor.is_control(at)]:
            for at in exposed:  # of two values for one field, the last holds
                fields[places[at]] = _PIECE_KEY, fields[places[at]][1] + bytes([_TYPE_KEY, _CONTROL])
            self._processor = _processor(b"".join(_field(key, value) for key, value in fields))

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        if hasattr(self._processor, "encode_as_numpy"):  # older versions return only lists
            return self._processor.encode_as_numpy(list(texts))
        return [np.array(ids, np.int32) for ids in self._processor.encode_as_ids(list(texts))]

    def decode(self, ids: np.ndarray) -> str:
        processor, values, parts, start = self._processor, ids.tolist(), [], 0
        for at, value in enumerate(values):
            if processor.is_control(value) or processor.is_unknown(value):
                parts += [self._text(values[start:at]), processor.id_to_piece(value)]
                start = at + 1
        return "".join([*parts, self._text(values[start:])])

    def token_id(self, token: str) -> int | None:
        found = self._processor.piece_to_id(token)
        return found if self._processor.id_to_piece(found) == token else None

    def _text(self, ids: list[int]) -> str:
        return self._processor.decode(ids) if ids else ""

    def _controls(self, at: int, symbol: str) -> bool:
        """False for a symbol such as `<table>`, which is text with an id of its own."""
        marks_turns = symbol.startswith("<|") or symbol in (self.files.template or "")
        return marks_turns or at in self.special.values() or bool(_ROLE.fullmatch(symbol))


def _processor(model: bytes) -> SentencePieceProcessor:
    processor = SentencePieceProcessor(num_threads=1)
    processor.LoadFromSerializedProto(model)
    return processor


# The library's own protobuf classes need a newer runtime than Dagster allows, so the wire format is read here.
def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if key & 7 == 2:
            size, at = _varint(message, at)
        else:
            size = {1: 8, 5: 4}.get(key & 7) or _varint(message, at)[1] - at
        yield key, message[at : at + size]
        at += size


def _type(piece: bytes) -> int:
    return dict(_fields(piece)).get(_TYPE_KEY, b"\1")[0]


def _field(key: int, value: bytes) -> bytes:
    return _as_varint(key) + (_as_varint(len(value)) if key & 7 == 2 else b"") + value


def _varint(data: bytes, at: int) -> tuple[int, int]:
    if data[at] < 0x80:
        return data[at], at + 1
    high, end = _varint(data, at + 1)
    return high << 7 | data[at] & 0x7F, end


def _as_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _as_varint(value >> 7)

"""The one interface that the engine tokenizes through."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from shardmill.base.errors import Rejected, ShardmillError
from shardmill.tokenizing.controls import Strings, template_tokens
from shardmill.tokenizing.files import TokenizerFiles

# The flag of a document that spells one of the template's control tokens, which stayed text.
SPELLS_CONTROL_TOKENS = "spells_control_tokens"


class Tokenizer:
    files: TokenizerFiles
    vocab_size: int  # one more than the highest id
    prefix: list[int]  # what it puts before a text, such as BOS, or GLM's `[gMASK]<sop>`
    special: dict[str, int]  # "bos", "eos", "pad", "unk", "mask" -> id, for those it has
    controls: dict[str, int]  # the tokens that users' text never becomes

    @property
    def adds_bos(self) -> bool:
        return bool(self.prefix)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<u2" if self.vocab_size <= 1 << 16 else "<u4")

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Users' text: no BOS or EOS is added, and nothing in it becomes a control token."""
        raise NotImplementedError

    def decode(self, ids: np.ndarray) -> str:
        """Control tokens are spelled out."""
        raise NotImplementedError

    def round_trip(self, texts: Sequence[str]) -> list[str]:
        """What is left of users' texts once they are tokens."""
        return [self.decode(ids) for ids in self.encode(texts)]

    def token_id(self, token: str) -> int | None:
        raise NotImplementedError

    def encode_joined(
        self, texts: Sequence[str], before: Sequence[int] = (), after: Sequence[int] = ()
    ) -> tuple[np.ndarray, np.ndarray, Sequence[int]]:
        """What `joined` makes of `encode`, and which texts may spell a control token."""
        return *joined(self.encode(texts), self.dtype, before, after), range(len(texts))

    @cached_property
    def template_tokens(self) -> Strings:
        """The control tokens that the chat template writes."""
        return Strings(template_tokens(self.controls, self.files.tokens, self.files.all_templates))

    def count_within(self, lead: list[int], ids: Sequence[int]) -> tuple[int, bool]:
        """How many of `ids` lie wholly in the text that `lead` encodes, and whether the rest of it is blank.

        A token that holds both the lead's end and the start of what follows belongs to what follows.
        """
        same = next(
            (at for at, (a, b) in enumerate(zip(lead, ids, strict=False)) if a != b), min(len(lead), len(ids))
        )
        rest = b"".join(map(self.bytes_of, lead[same:]))
        blank = not rest.strip()
        for token in ids[same:] if rest else ():
            piece = self.bytes_of(token)
            if not rest.startswith(piece) or self.is_added(token):
                break
            same, rest = same + 1, rest[len(piece) :]
        return same, blank

    def is_added(self, token: int) -> bool:
        return token in self.controls.values()

    def bytes_of(self, token: int) -> bytes:
        return self._token_bytes[token]

    @cached_property
    def _token_bytes(self) -> list[bytes]:
        return self.token_bytes()

    def token_bytes(self) -> list[bytes]:
        """Each id's text as UTF-8. A word-start marker is a space, and so is a control token."""
        # A decoder drops the space that starts a text, so each id is decoded after another.
        lead = self.encode(["a"])[0].tolist()
        skip, controls = len(self.decode(np.array(lead))), set(self.special.values())
        table = [
            b" " if token in controls else self.decode(np.array([*lead, token]))[skip:].encode()
            for token in range(self.vocab_size)
        ]
        for byte in range(256):
            if (token := self.token_id(f"<0x{byte:02X}>")) is not None:
                table[token] = bytes([byte])
        return table

    def slowness(self) -> str | None:
        """What to tell the user, if another environment would run this tokenizer much faster."""
        return None

    def named_ids(self) -> dict[str, int]:
        ids = {}
        for name, token in self.files.tokens.items():
            if (found := self.token_id(token)) is None:
                raise ShardmillError(f"The tokenizer has no token {token!r}, which is named as its `{name}`.")
            ids[name] = found
        return ids


def joined(
    arrays: Sequence[np.ndarray], dtype: np.dtype, before: Sequence[int] = (), after: Sequence[int] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """The arrays end to end, and their lengths. Each that is not empty stands between `before` and `after`."""
    lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
    parts = [np.zeros(0, dtype), *arrays]
    if (before or after) and lengths.any():
        parts = [np.array([*after, *before], dtype)] * (2 * np.count_nonzero(lengths) + 1)
        parts[1::2] = filter(len, arrays)
        parts[0], parts[-1] = np.array(before, dtype), np.array(after, dtype)
        lengths[lengths > 0] += len(before) + len(after)
    return np.concatenate(parts, dtype=dtype, casting="unsafe"), lengths


def mask_of(edges: list[int], length: int) -> np.ndarray:
    """`edges` holds the first position of each run of ones, and the one after its last."""
    runs = np.diff(np.array([0, *edges, length]))
    return np.repeat((np.arange(len(runs)) % 2).astype(np.uint8), runs)


@dataclass(frozen=True)
class Encoded:
    """The accepted inputs, in order. In a mask, each trained reply is one unbroken run of ones."""

    ids: np.ndarray  # of the tokenizer's dtype
    mask: np.ndarray | None
    lengths: np.ndarray
    rejected: dict[int, Rejected]  # by position among the inputs
    flagged: dict[str, int] = field(default_factory=dict)  # accepted inputs that deserve a look, by reason
    parts: dict[int, int] = field(
        default_factory=dict
    )  # by position, the documents of an input that became several

"""Trains a `tokenizer.json` on a sample of text.

tokenizers 1.0 has no trainers. BPE is trained by gigatoken, which gives the merges of tokenizers 0.22, and Unigram
by sentencepiece. The file is written here, so its bytes do not depend on the installed tokenizers.
"""

import contextlib
import hashlib
import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import orjson

from shardmill.base.disk import write_whole
from shardmill.base.errors import ShardmillError
from shardmill.base.patterns import lazy_pattern
from shardmill.recipe.tokenizer import END_OF_TEXT, UNKNOWN, TokenizerSpec, Training
from shardmill.tokenizing.files import WHOLE_TOKEN, TokenizerFiles, recipes_template
from shardmill.tokenizing.libraries import HIDDEN_BYTES

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SEPARATOR = b"\xff"  # between the texts of a sample. UTF-8 never has it
# Both trainers slow down on very long words, so texts are cut, before a space where there is one.
LONGEST_PART = 1000  # characters
UNIGRAM_THREADS = 4  # sums are made for each thread, so another count would give other scores
SCORE_STEP = 1 / 256  # sums of such scores are exact, so every library breaks ties alike

_PART = lazy_pattern(
    rf".{{1,{LONGEST_PART}}}\Z|.{{1,{LONGEST_PART - 1}}}\S(?= )|.{{{LONGEST_PART}}}", re.DOTALL
)
_SPELLING = {byte: point for point, byte in HIDDEN_BYTES.items()}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}


def train(sample: Path, options: Training, specials: Sequence[str]) -> tuple[bytes, int]:
    """Returns the file, and how many tokens it has. `sample` holds UTF-8 texts with `SEPARATOR` between them."""
    trainer = _train_bpe if options.model == "bpe" else _train_unigram
    saved = trainer(_parts(sample, specials), options.vocab_size, specials)
    return orjson.dumps(saved), len(saved["model"]["vocab"])


def untrained(spec: TokenizerSpec, folder: Path, full_size: bool = False) -> TokenizerFiles:
    """Has the special tokens and template of the one to be trained. After those, each byte is a token.

    With `full_size`, unused tokens fill it up to `vocab_size`.
    """
    assert spec.train
    saved = _bpe(spec.special_tokens, [], spec.train.vocab_size)
    vocab = saved["model"]["vocab"]
    vocab |= {f"unused{at}": at for at in range(len(vocab), spec.train.vocab_size * full_size)}
    return saved_in(folder, orjson.dumps(saved), spec)


def saved_in(folder: Path, contents: bytes, spec: TokenizerSpec) -> TokenizerFiles:
    """Writes a `tokenizer.json` where workers can read it, and gives it the recipe's tokens and template."""
    assert spec.train
    sha256 = hashlib.sha256(contents).hexdigest()
    if not (path := folder / f"{sha256}.json").is_file() or path.read_bytes() != contents:
        write_whole(path, [contents])
    tokens = {"bos": spec.bos, "eos": spec.eos or END_OF_TEXT, "pad": spec.pad}
    chosen, fallback = (recipes_template(spec, name) for name in (spec.chat_template, spec.fallback_template))
    return TokenizerFiles(
        name=f"trained-{spec.train.model}",
        revision=None,
        model=path,
        sha256=sha256,
        tokens={key: text for key, text in tokens.items() if text},
        template=chosen or (CHATML if spec.train.chatml else fallback),
        template_options=dict(spec.template_options),
        is_trained=True,
    )


def _parts(sample: Path, specials: Sequence[str]) -> Iterator[str]:
    """A special token's spelling is left out, so that no ordinary token is spelled the same."""
    spelled = re.compile("|".join(map(re.escape, specials)))
    for text in sample.read_bytes().split(SEPARATOR):
        for between in spelled.split(
            text.decode(errors="ignore")
        ):  # the last text may end within a character
            yield from _PART.findall(between)


def _train_bpe(parts: Iterator[str], size: int, specials: Sequence[str]) -> dict[str, Any]:
    import gigatoken

    data = SEPARATOR.join(part.encode() for part in parts)
    with _silenced():
        # Two merges may give one token, so there are some to spare.
        _, merges = gigatoken.train_bpe(data, size + size // 10, [], separator=SEPARATOR)
    return _bpe(specials, merges, size)


def _bpe(specials: Sequence[str], merges: Sequence[tuple[bytes, bytes]], size: int) -> dict[str, Any]:
    def spelled(token: bytes) -> str:
        return token.decode("latin-1").translate(_SPELLING)

    vocab = {token: at for at, token in enumerate([*specials, *spelled(bytes(range(256)))])}
    pairs: dict[tuple[str, str], None] = {}
    for first, second in merges:
        if len(vocab) < size:
            vocab.setdefault(spelled(first + second), len(vocab))
            pairs[spelled(first), spelled(second)] = None
    return _saved(specials, {"type": "BPE", "vocab": vocab, "merges": list(pairs)}, _BYTE_LEVEL, _BYTE_LEVEL)


def _train_unigram(parts: Iterator[str], size: int, specials: Sequence[str]) -> dict[str, Any]:
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=iter(dict.fromkeys(parts)),  # repeats make its search for pieces very slow
            model_writer=model,
            model_type="unigram",
            vocab_size=size - len(specials) + 1,  # it counts UNK
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            split_digits=True,
            bos_id=-1,
            eos_id=-1,
            num_threads=UNIGRAM_THREADS,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if "required_chars" in str(error):
            raise ShardmillError(
                f"The text has more common characters than `tokenizer.train.vocab_size: {size}` can hold. Raise "
                "it, or use `model: bpe`."
            ) from None
        raise ShardmillError(f"sentencepiece could not train the tokenizer: {error}") from None
    trained = SentencePieceProcessor(model_proto=model.getvalue())
    # Spaces stay spaces, so a text's own `▁` comes back too.
    pieces = [
        (trained.id_to_piece(at).replace("▁", " "), round(trained.get_score(at) / SCORE_STEP) * SCORE_STEP)
        for at in range(len(trained))
        if not trained.is_unknown(at)
    ]
    vocab = [*((token, 0.0) for token in specials), *pieces]
    splits = [
        {"type": "Split", "pattern": {"Regex": " +"}, "behavior": "MergedWithNext", "invert": False},
        # Or the text `<0x41>` would be taken for the token of that byte.
        {"type": "Split", "pattern": {"String": "<0x"}, "behavior": "Isolated", "invert": False},
    ]
    return _saved(
        specials,
        {"type": "Unigram", "unk_id": specials.index(UNKNOWN), "vocab": vocab, "byte_fallback": True},
        {"type": "Sequence", "pretokenizers": splits},
        {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    )


def _saved(specials: Sequence[str], model: Any, pre_tokenizer: Any, decoder: Any) -> dict[str, Any]:
    return {
        "version": "1.0",
        "added_tokens": [{"id": at, "content": text, **WHOLE_TOKEN} for at, text in enumerate(specials)],
        "normalizer": None,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": None,
        "decoder": decoder,
        "model": model,
    }


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """gigatoken prints its progress, which would land in the output of `--json`."""
    kept = {stream: os.dup(stream) for stream in (1, 2)}
    try:
        with open(os.devnull, "wb") as nowhere:
            for stream in kept:
                os.dup2(nowhere.fileno(), stream)
        yield
    finally:
        for stream, copy in kept.items():
            os.dup2(copy, stream)
            os.close(copy)

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from khmernltk import word_tokenize
from khmernltk.utils.constants import mistokenized_dict

from khmer_assets.segmenter import clean, segment, tables
from shardmill.base.errors import ShardmillError
from tests.support import OUTSIDE, ROOT, needs_outside_data

SENTENCE = "ខ្ញុំចង់ទៅសាលារៀននៅថ្ងៃនេះ។"
WORDS = ["ខ្ញុំ", "ចង់", "ទៅ", "សាលារៀន", "នៅ", "ថ្ងៃ", "នេះ", "។"]
fragments = st.one_of(
    st.sampled_from([*WORDS, "ប្រទេស", "កម្ពុជា", "ស្ត្រី", "Linux", "F-16", " . com ", "១២៣", "2024", "x" * 50]),
    st.sampled_from(
        [*" \u200b\u200b\u200c\u200d\ufeff\u200a\u2028\u00a0\t\n\r\0", "  ", "\u17d2", "\u17d2\u17d2"]
    ),
    st.characters(min_codepoint=0x1780, max_codepoint=0x17FF),
    st.sampled_from("aZ09.,?-:(«é中😀\u19e0\u19ff"),
    st.sampled_from(list(mistokenized_dict)).map(lambda phrase: phrase.replace("\u200b \u200b", " ")),
)
lines = st.lists(fragments, max_size=25).map("".join)


def oracle(line):
    return [word for word in word_tokenize(line) if word.strip()]


@settings(max_examples=200)
@given(st.lists(lines, max_size=4))
@example(["", " ", "\u200b", "ាក", "ក្", "ក្ ក", "ក្a", "a\0b ក\0", "x . com . com y"])
def test_the_words_are_khmer_nltks(texts):
    assert segment(texts) == [oracle(text) for text in texts]


def test_every_phrase_that_khmer_nltk_respells():
    phrases = [*mistokenized_dict, *mistokenized_dict.values()]
    phrases += [phrase.replace("\u200b \u200b", " ") for phrase in phrases if " " in phrase]
    texts = [text for phrase in phrases for text in (phrase, f"ក្{phrase}ា", f"a{phrase} 1")]
    assert segment(texts) == [oracle(text) for text in texts]


@needs_outside_data
def test_wikipedia():
    texts = (OUTSIDE / "khmer" / "wiki_5k.txt").read_text("utf-8").splitlines()
    assert segment(texts)[::12] == [oracle(text) for text in texts[::12]]


def test_a_line_longer_than_a_batch():
    assert segment([f"{SENTENCE} " * 5000, SENTENCE]) == [WORDS * 5000, WORDS]


@given(lines)
def test_cleaning_joins_the_words_of_the_tidied_line_with_single_spaces(line):
    tidy = " ".join("".join(c for c in line if c not in "\u200b\u200c\u200d\ufeff").split())
    if "\u17dd" not in line:  # NFC reorders it and the coeng
        assert clean([line]) == [" ".join(" ".join(oracle(tidy)).split()) if len(tidy) >= 5 else None]


def test_cleaning_normalizes_and_drops_what_is_short():
    texts = ["cafe\u0301 \n\t bar", "ក\u200bខ\u2060គ  \ufeff", "ខ្ញុំ"]
    assert clean(texts) == ["café bar", None, "ខ្ញុំ"]
    assert clean(texts, min_characters=6) == ["café bar", None, None]


@pytest.mark.parametrize(
    ("keep", "words"),
    [
        (["ចង់ទៅ"], "ខ្ញុំ ចង់ទៅ សាលារៀន នៅ ថ្ងៃ នេះ ។"),
        (["ចង់ទៅ", "ចង់ទៅសាលារៀន", "នេះ។"], "ខ្ញុំ ចង់ទៅសាលារៀន នៅ ថ្ងៃ នេះ។"),
        (["រៀន\u200bនៅ"], "ខ្ញុំ ចង់ ទៅ សាលា រៀននៅ ថ្ងៃ នេះ ។"),
        (["សាលា", "ចង់ទ", "", "ចង់ទៅផ្សារ"], " ".join(WORDS)),  # whole already; ends in a cluster; empty; absent
    ],
)
def test_terms_stay_whole(keep, words):
    assert segment([SENTENCE], keep) == [words.split()]
    assert clean([SENTENCE], keep) == [words]


@pytest.mark.parametrize("options", [{"keep": "ចង់ទៅ"}, {"keep": [1]}, {"min_characters": "5"}])
def test_wrong_options_are_refused(options):
    with pytest.raises(ShardmillError, match=next(iter(options))):
        clean([SENTENCE], **options)


def test_the_tables_are_cached_and_a_damaged_or_unwritable_cache_costs_only_time(tmp_path, monkeypatch):
    right, load, made = tables.load_tables(), tables.load_tables.__wrapped__, []
    monkeypatch.setattr(tables, "_laid_out", lambda model: made.append(len(model)) or right)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    loaded = [load(), load()]
    assert len(made) == 1
    (file,) = (tmp_path / "shardmill").iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    loaded.append(load())
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    loaded.append(load())
    assert len(made) == 3
    assert all(np.array_equal(a, b) for each in loaded for a, b in zip(each, right, strict=True))


def test_another_model_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tables, "MODEL_SHA256", "0" * 64)
    with pytest.raises(ShardmillError, match="pip install khmercut"):
        tables.load_tables.__wrapped__()


@pytest.mark.parametrize("user_cache", [True, False])
def test_compiling_beside_a_folder_that_cannot_be_written(tmp_path, user_cache):
    # A file in a folder's place stops root too, which permissions would not.
    (tmp_path / "__pycache__").touch()
    (tmp_path / "one.py").write_text(
        "from khmer_assets.segmenter.compiling import compiled\n@compiled\ndef one():\n    return 1\nprint(one())"
    )
    home = str(tmp_path / ("home" if user_cache else "__pycache__"))
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"HOME": home, "XDG_CACHE_HOME": home, "PYTHONPATH": str(ROOT)}
    assert subprocess.check_output([sys.executable, tmp_path / "one.py"], env=environment) == b"1\n"
    assert bool(list(tmp_path.rglob("*.nbc"))) == user_cache

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.base.documents import bounds_of
from shardmill.filters.ngrams import Alphabet, HeldOutTexts, NgramIndex

CHINESE = "清晨的港口很安静，渔民把昨晚补好的网搬上小船，然后等着潮水慢慢涨起来再出发去远处的海湾。"
KHMER = "ព្រឹក នេះ កសិករ បាន ទៅ ស្រែ ដើម្បី ដក សំណាប ហើយ កូន របស់ គាត់ បាន ជួយ ដឹក ទឹក ពី ស្រះ មក ស្រោច បន្លែ នៅ ក្រោយ ផ្ទះ ជា រៀងរាល់ ថ្ងៃ"


def matching(held, documents, words=13, token_size=1):
    """Tokens are `token_size` bytes each, so they split words and characters anywhere."""
    cut = [
        [data[at : at + token_size] for at in range(0, len(data), token_size)]
        for data in map(str.encode, documents)
    ]
    vocabulary = {
        token: number for number, token in enumerate({b"": 0} | {t: 0 for tokens in cut for t in tokens})
    }
    sieve = NgramIndex.from_bytes(
        b"".join(HeldOutTexts([held], words).index(Alphabet.of(list(vocabulary))).chunks())
    )
    bounds = bounds_of(np.array([len(tokens) for tokens in cut]))
    ids = np.array([vocabulary[token] for tokens in cut for token in tokens], np.uint16)
    return sieve.matches(ids, bounds[:-1], bounds[1:]).tolist()


@pytest.mark.parametrize("token_size", [1, 2, 7, 30])
def test_scripts_without_spaces_match_however_they_are_spaced(token_size):
    documents = [
        "他写道：" + CHINESE[3:33].replace("，", ", "),
        "他写道：" + CHINESE[3:20],
        KHMER.replace(" ", "\u200b"),
        KHMER.replace(" ", "")[:60],
    ]
    assert matching([CHINESE, KHMER], documents, token_size=token_size) == [0, 2]


def test_a_run_does_not_cross_texts_or_documents():
    words = [f"word{number}" for number in range(40)]
    held = [" ".join(words[:20]), " ".join(words[20:])]
    assert matching(held, [" ".join(words[10:30]), " ".join(words[:7]), " ".join(words[7:14])]) == []


WORD = st.sampled_from(
    ["a", "of", "Élan", "élan", "river", "RIVER", "Straße", "7", "непонятно", "internationalization"]
)
GAP = st.sampled_from([" ", ", ", "\n", " — ", "’", "\t😀 "])


@given(st.data(), st.lists(WORD, min_size=35, max_size=45), st.integers(3, 13), st.integers(1, 25))
def test_the_sieve_agrees_with_a_plain_search(data, held, words, token_size):
    def letters(text):
        return re.sub(r"[\W_]", "", text.lower()).encode()

    least = 31 if words >= 10 else 23 if words >= 6 else 15
    ends = [(a, b) for a in range(len(held)) for b in range(a + words, len(held) + 1)]
    runs = [run for a, b in ends if len(run := letters("".join(held[a:b]))) >= least]
    documents = []
    for _ in range(4):
        start, size = data.draw(st.integers(0, 30)), data.draw(st.integers(0, 16))
        chosen = [data.draw(WORD), *held[start : start + size], data.draw(WORD)]
        documents.append(data.draw(GAP).join(chosen))
    wanted = [at for at, text in enumerate(documents) if any(run in letters(text) for run in runs)]
    assert matching([" ".join(held)], documents, words, token_size) == wanted


@given(st.binary(max_size=200))
def test_fuzz_other_bytes_are_not_a_sieve(data):
    with pytest.raises(ValueError):
        NgramIndex.from_bytes(data)

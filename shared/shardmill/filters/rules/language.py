"""A text's language, by py3langid and the model that it ships."""

import functools

import numpy as np
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from shardmill.base.display import nearest
from shardmill.base.errors import ShardmillError
from shardmill.filters.texts import Texts
from shardmill.recipe.filters import Language

ON_DEMAND = True
STRETCHES, CHARACTERS = 3, 300
# The model splits a clean text's score with these neighbours, so theirs counts too, unless it is all theirs.
NEIGHBOURS = {
    "ar": ("ary", "arz"),
    "bs": ("hr", "sr"),
    "hr": ("bs", "sr"),
    "id": ("ms",),
    "ms": ("id",),
    "no": ("nn",),
    "sr": ("bs", "hr"),
    "zh": ("wuu", "yue"),
}
LEAST_OWN_SCORE = 0.01


@functools.cache
def _identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def check(options: Language) -> None:
    known = sorted(_identifier().labels)
    for code in options.keep:
        if code not in known:
            raise ShardmillError(
                f"`language` knows no {code[:40]!r}.{nearest(code, known)} It knows: {', '.join(known)}."
            )


def measure(texts: Texts, options: Language) -> dict[str, np.ndarray]:
    scores, labels = [], []
    for text in texts.strings:
        # The model knows few words in capitals.
        words = (word.lower() if word.isupper() else word for word in _excerpt(text).split(" "))
        ranking = dict(_identifier().rank(" ".join(words)))
        near = (NEIGHBOURS.get(code, ()) for code in options.keep if ranking[code] >= LEAST_OWN_SCORE)
        scores.append(sum(ranking[code] for code in sorted(set(options.keep).union(*near))))
        labels.append(next(iter(ranking)))
    return {"score": np.array(scores), "label": np.array(labels)}


def _excerpt(text: str) -> str:
    """Stretches from all over the text, since a page often opens with a menu in another language."""
    step = len(text) // STRETCHES
    if step <= CHARACTERS:
        return text
    starts = (at * step + (step - CHARACTERS) // 2 for at in range(STRETCHES))
    return " ".join(text[start : start + CHARACTERS] for start in starts)

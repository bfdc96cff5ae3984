"""FineWeb's own rules: Penedo et al. 2024, "The FineWeb Datasets", section 3.6."""

import numpy as np

from shardmill.filters.texts import Texts, share
from shardmill.filters.words import TERMINAL, character_kinds
from shardmill.recipe.filters import FineWebQuality

ENGLISH = True


def measure(texts: Texts, options: FineWebQuality) -> dict[str, np.ndarray]:
    lines, (count, _, repeated) = texts.lines, texts.lines.repeats()
    filled = lines["stop"] > lines["start"]
    punctuated = character_kinds()[texts.points[lines["stop"] - 1]] & TERMINAL != 0
    return {
        "punctuated_lines": share(lines.sum(filled & punctuated), count),
        "short_lines": share(lines.sum(filled & (lines["length"] <= options.short_line)), count),
        "repeated_line_chars": share(repeated, lines.sum(lines["length"])),
        "line_breaks": share(np.array([text.count("\n") for text in texts.strings]), texts.words.counts),
    }

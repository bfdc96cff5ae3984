"""Compiles the segmenter's loops with numba."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Any:
    """numba caches in NUMBA_CACHE_DIR, the module's `__pycache__`, or the user's cache folder."""
    try:
        return numba.njit(cache=True)(function)
    except RuntimeError:  # none of them is writable
        return numba.njit(function)

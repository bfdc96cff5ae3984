"""Shardmill turns text and chat sources into checked training shards. Importing it needs only numpy."""

import importlib
from typing import TYPE_CHECKING, Any

from shardmill.base.errors import ShardmillError

if TYPE_CHECKING:
    from shardmill.api import build, log, publish, rollback, verify
    from shardmill.reader import open_set

__all__ = ["ShardmillError", "build", "log", "open_set", "publish", "rollback", "verify"]
__version__ = "0.3.0"

# Loaded on first use, since start-up is much of a small build.
_HOMES = {"open_set": "shardmill.reader"} | dict.fromkeys(
    ["build", "log", "publish", "rollback", "verify"], "shardmill.api"
)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardmill' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

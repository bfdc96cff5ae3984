"""Has moved to `shardmill.migrate.reader_state`."""

from shardmill.migrate.reader_state import EarlierCursor, ranks_of

__all__ = ["EarlierCursor", "ranks_of"]

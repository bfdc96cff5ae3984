"""How a command ends when it does not succeed."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

from shardmill.base.display import printable
from shardmill.base.errors import ShardmillError


@contextlib.contextmanager
def exiting_on_errors() -> Iterator[None]:
    """A user's mistake becomes a message, and a signal the shell's usual status."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except ShardmillError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # as after `| head`. The last flush would fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)

"""Reads numbers. For each, publishes in a fork that kills itself at that step, and prints how it ended.

A step is a write, rename or deletion of a file, or a send on a socket. Forks spare each round the imports.
"""

import importlib
import itertools
import os
import signal
import socket
import sys

from shardmill.building.context import Settings
from shardmill.hub import limits
from shardmill.recipe.load import load_recipe
from shardmill.tools.publish import publish


def publish_until(last, recipe):
    """Returns the number of steps, if it lives."""
    from fsspec.implementations.local import LocalFileOpener

    steps = itertools.count()

    def step():
        if next(steps) == last:
            os.kill(os.getpid(), signal.SIGKILL)

    def counted(method):
        return lambda *arguments: step() or method(*arguments)

    socket.socket.send, LocalFileOpener.write = counted(socket.socket.send), counted(LocalFileOpener.write)
    sys.addaudithook(
        lambda event, _: event in ("os.rename", "os.remove", "os.link") and not is_local_copy(_) and step()
    )
    publish(recipe, Settings(workers=1))
    return next(steps)


def is_local_copy(arguments):
    """Laying out and deleting the public copy would be most of the steps, so only its card counts."""
    path = str(arguments[0])
    return (".public" in path or "/out/demo/" in path or "/" not in path) and "README" not in path


if __name__ == "__main__":
    for module in sys.argv[1:]:
        importlib.import_module(module)
    limits.ADVISED_FILES = int(os.environ.get("ADVISED_FILES", limits.ADVISED_FILES))
    recipe = load_recipe("recipe.yaml")
    for line in sys.stdin:
        if not (child := os.fork()):
            try:
                print(publish_until(int(line), recipe), flush=True)
            except BaseException as error:
                print(repr(error), flush=True)
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            print("killed", flush=True)

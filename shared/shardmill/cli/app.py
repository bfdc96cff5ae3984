"""Finds the command, and turns the user's mistakes into messages."""

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from shardmill import __version__
from shardmill.base.errors import ShardmillError
from shardmill.base.exiting import exiting_on_errors
from shardmill.cli import was_url
from shardmill.cli.help import Command

# In the order of the help. Each is a module beside this one.
COMMANDS = (
    *("init", "plan", "build", "verify", "inspect", "why", "remove", "diff", "log", "rollback"),
    *("trace", "export", "publish", "fetch", "gc"),
)


def _version(asked: bool) -> None:
    if asked:
        print(f"shardmill {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
) -> None:
    """Turn text and chat sources into checked, pre-tokenized training shards."""


def _refusing_urls(command: Callable[..., None]) -> Callable[..., None]:
    """As a path, `s3://bucket/x` would become a local folder named `s3:`."""

    @functools.wraps(command)
    def checked(**arguments: object) -> None:
        for name, value in arguments.items():
            if isinstance(value, Path) and was_url(value):
                raise ShardmillError(f"`{name}` must be a local path, and cannot be a URL.")
        command(**arguments)

    return checked


def make_app(first_argument: str | None = None) -> typer.Typer:
    """Imports only the command that is asked for, since start-up is much of a small build."""
    # The help is plain, since typer's boxes show every flag as taking a `<bool>`.
    app = typer.Typer(
        add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback()(_root)
    for name in [first_argument] if first_argument in COMMANDS else COMMANDS:
        command = getattr(importlib.import_module(f"shardmill.cli.{name}"), name)
        app.command(name, cls=Command, short_help=command.__doc__)(_refusing_urls(command))
    return app


def run() -> None:
    with exiting_on_errors():
        make_app(sys.argv[1] if len(sys.argv) > 1 else None)(prog_name="shardmill")

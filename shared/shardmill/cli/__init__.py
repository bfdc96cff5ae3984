"""The command line. Each command is a module with a function of the same name. These are their common arguments."""

import re
from pathlib import Path
from typing import Annotated

import typer

from shardmill.base.errors import ShardmillError


def was_url(path: Path) -> bool:
    """A path keeps only one slash of `s3://`."""
    return bool(re.match(r"[\w+.:-]{2,}:/", str(path)))


def local_folder(path: Path) -> Path:
    if was_url(path):
        raise ShardmillError("Name a local folder, not a URL. `shardmill fetch` downloads a release.")
    if not path.exists():
        # A recipe's name stands for its release.
        for release in (Path("out") / path, Path("out/sample") / path) if len(path.parts) == 1 else ():
            if release.is_dir():
                return release
        raise typer.BadParameter(f"{str(path)!r} does not exist.")
    return path


RecipeArgument = Annotated[
    str, typer.Argument(help="A YAML file, a recipe in recipes/, or a built-in recipe's name.")
]
FolderArgument = Annotated[
    Path,
    typer.Argument(help="A release's folder, or its name in out/.", callback=local_folder, file_okay=False),
]
WorkersOption = Annotated[
    int | None, typer.Option(min=1, help="Worker processes.", show_default="one a core")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]

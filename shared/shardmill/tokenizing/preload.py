"""Starts to compile a build's tokenizer before the engine is imported, since each takes a third of a small build."""

import contextlib
from pathlib import Path

from shardmill.base.errors import ShardmillError
from shardmill.recipe.yaml_file import read_yaml
from shardmill.tokenizing.libraries import open_ahead


def preload_tokenizer(arguments: list[str]) -> None:
    """This is a guess from the plain YAML. The build finds its tokenizer by itself, and reports any fault."""
    for argument in arguments:
        for recipe in (Path(argument), Path("recipes", f"{argument}.yaml")):
            with contextlib.suppress(ShardmillError, OSError, KeyError, TypeError, ValueError, RuntimeError):
                if recipe.is_file():
                    named = read_yaml(recipe)["tokenizer"]
                    path = (
                        recipe.parent / Path(named if isinstance(named, str) else named["path"]).expanduser()
                    )
                    open_ahead(path if path.suffix == ".json" else path / "tokenizer.json")
                    return

"""A generator's pieces are pinned by its function's key, which formats 1 and 2 made in another way."""

import importlib.util
from dataclasses import replace
from pathlib import Path

from shardmill.base.digests import code_sha256, digest, file_sha256
from shardmill.base.lock import PinnedFile
from shardmill.recipe.functions import Function
from shardmill.recipe.modules import module_file


def with_pinned_key(function: Function, seed: int, pin: PinnedFile) -> Function:
    """The function under its former key, if that gives the pinned pieces."""
    if pin.pieces and (key := _former_key(function)):
        first = pin.pieces[0]
        if first.digest == digest(key, seed, first.start, first.start + first.rows):
            return replace(function, key=key)
    return function


def _former_key(function: Function) -> str | None:
    """It was from the bytes of a lone module, or of the folder of a package's module."""
    name = function.name.split(":")[0]
    if function.folder:
        file, in_package = module_file(function.folder, name), "." in name
    elif function.given is None and (spec := importlib.util.find_spec(name)):
        file, in_package = Path(spec.origin or ""), bool(spec.parent)
    else:
        return None
    if not (file and file.is_file()):
        return None
    code = code_sha256(file.parent) if in_package else file_sha256(file)
    return digest(function.name, function.options, code)

"""A user's Python files: which of them a function depends on, and running them apart from other recipes'."""

import ast
import builtins
import functools
import importlib
import importlib.util
import io
import sys
import tokenize
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from shardmill.base.digests import bytes_digest, digest

PREFIX = "_recipe_"
RECIPE_FOLDERS: set[Path] = set()  # those that were added to `sys.path`
MOST_STRIPPED = 1 << 20  # bytes of code. Finding the comments of a large library would slow every build


def module_file(root: Path, name: str) -> Path | None:
    path = root.joinpath(*name.split("."))
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)


def code_digest(root: Path, name: str, installed: bool = False) -> str:
    """Covers a module, its package's folder, and what they import from under `root`, but not their comments."""
    first = module_file(root, name)
    assert first
    waiting, found = (
        [first, *(first.parent.rglob("*.py") if first.parent != root else ())],
        dict[Path, bytes](),
    )
    # Among installed packages, the neighbours are other people's libraries.
    alone = installed and (first.parent != root or root.name.endswith("-packages"))
    only = name.partition(".")[0] if alone else None
    while waiting:
        if (file := waiting.pop()) not in found:
            found[file] = file.read_bytes()
            names = _imports(found[file], file.relative_to(root).parent.parts)
            waiting += filter(
                None, (module_file(root, each) for each in names if only in (None, each.partition(".")[0]))
            )
    large = sum(map(len, found.values())) > MOST_STRIPPED
    codes = {file: code if large else _without_comments(code) for file, code in found.items()}
    return digest({file.relative_to(root).as_posix(): bytes_digest(code) for file, code in codes.items()})


@functools.lru_cache(maxsize=256)
def _imports(code: bytes, package: tuple[str, ...]) -> set[str]:
    """All modules that the code may import, inside functions too, with the packages above them."""
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError):  # loading it will say so
        nodes = []
    names = [list(package)]
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            names += [
                [*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names
            ]
    return {".".join(parts[:count]) for parts in names for count in range(1, len(parts) + 1)}


@functools.lru_cache(maxsize=256)
def _without_comments(code: bytes) -> bytes:
    try:
        text = importlib.util.decode_source(code)
        lines, tokens = text.split("\n"), list(tokenize.generate_tokens(io.StringIO(text).readline))
    except (SyntaxError, ValueError, tokenize.TokenError):
        return code
    for token in reversed(tokens):
        if token.type == tokenize.COMMENT:
            lines[token.start[0] - 1] = lines[token.start[0] - 1][: token.start[1]].rstrip()
    breaks = {token.start[0] for token in tokens if token.type == tokenize.NL}
    return (
        "\n".join(line for at, line in enumerate(lines, 1) if line.strip() or at not in breaks)
        .rstrip()
        .encode()
    )


def import_beside(root: Path, name: str, key: str) -> ModuleType:
    """Imports it within a package of its own, since two recipes may each have a `util.py`."""
    package = PREFIX + digest(str(root), key)
    if package not in sys.modules:
        sys.modules[package] = module = ModuleType(package)
        module.__path__ = [str(root)]
        importlib.invalidate_caches()
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
        if str(root) not in sys.path:  # for `import_module`, and for pickles that name a module
            sys.path.append(str(root))
            RECIPE_FOLDERS.add(root)
    return importlib.import_module(f"{package}.{name}")


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(PREFIX) else None
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """From the source: cached bytecode misses an edit of the same size within a second."""
        module.__dict__["__builtins__"] = vars(builtins) | {"__import__": self._import}
        exec(compile(self.get_data(self.path), Path(self.path).name, "exec"), module.__dict__)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        (package, _, own), top = self.name.partition("."), name.partition(".")[0]
        # A `ftfy.py` that imports `ftfy` means the library.
        is_itself = top == own and not self.is_package(self.name)
        if level or is_itself or not _is_beside(package, top):
            return __import__(name, globals, locals, fromlist, level)
        found = __import__(f"{package}.{name}", globals, locals, fromlist)
        return found if fromlist else sys.modules[f"{package}.{top}"]


@functools.lru_cache(maxsize=1024)
def _is_beside(package: str, name: str) -> bool:
    root = Path(sys.modules[package].__path__[0])
    if name in sys.stdlib_module_names:
        return False
    if module_file(root, name):
        return True
    # A folder without `__init__.py` may be data, with a library's name.
    return (root / name).is_dir() and not getattr(importlib.util.find_spec(name), "origin", None)

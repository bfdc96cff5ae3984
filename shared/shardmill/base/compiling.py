"""Compiles loops with numba, and keeps their machine code, so that later processes need not import numba.

Importing numba and loading from its own cache takes 0.3 s and 50 MB in each process, which is longer than filtering a
small corpus. A kernel allocates nothing, so its code needs no runtime, and llvmlite alone can load it.

Only changes to a kernel's own file are noticed, so a kernel uses no function or constant of another.
"""

import contextlib
import ctypes
import functools
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from shardmill.base.digests import bytes_digest, digest
from shardmill.base.disk import write_whole

_BARE: dict[str, Any] = {
    "_nrt": False,  # no reference counts, and so no allocation
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
# numba's calling convention: pointers to the result and to an exception, then the arguments. A status
# above 0 is an exception.
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_DIGEST = 32  # characters
_helpers: dict[Callable[..., Any], str] = {}  # each with numba's `inline` option


def inlined(function: Callable[..., Any]) -> Any:
    """For a small function that only kernels call."""
    _helpers[function] = "always"
    return function


def helper(function: Callable[..., Any]) -> Any:
    """For what only kernels call. It compiles faster than `inlined`, and LLVM may still inline it."""
    _helpers[function] = "never"
    return function


def kernel(function: Callable[..., Any]) -> Any:
    """For a loop over arrays, integers and tuples of them. Its annotation says what it returns."""
    result_type = ctypes.c_double if function.__annotations__["return"] is float else ctypes.c_int64

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        words: list[int] = []
        entry = _load(function, _flatten(arguments, words))[0]
        result, exception = result_type(), ctypes.c_void_p()
        if entry(ctypes.byref(result), ctypes.byref(exception), (ctypes.c_int64 * len(words))(*words)) > 0:
            raise RuntimeError(f"{function.__name__} raised an exception.")
        return result.value

    return call


def _flatten(value: Any, words: list[int]) -> tuple[Any, ...]:
    """Appends the value to `words` as numba lays it out in memory, and returns a description of its type."""
    if isinstance(value, np.ndarray):
        words += 0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides
        return "array", value.dtype, value.ndim, "C" if value.flags.c_contiguous else "A", value.flags.aligned
    if isinstance(value, tuple):
        return "tuple", *(_flatten(item, words) for item in value)
    words.append(int(value))
    return ("uint64",) if isinstance(value, np.uint64) else ("int64",)


@functools.cache
def _load(function: FunctionType, types: tuple[Any, ...]) -> tuple[Any, Any]:
    """The kernel's entry point, and the engine that owns its memory."""
    from llvmlite import binding

    source = Path(function.__code__.co_filename)
    sources = bytes_digest(source.read_bytes() + Path(__file__).read_bytes())
    name = f"{function.__name__}.{digest(sources, repr(types), _processor())}"
    code = cached_bytes(source, name, lambda: _machine().emit_object(_compile(function, types)))
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return _ENTRY(engine.get_function_address("entry")), engine


@functools.cache
def _processor() -> tuple[str, str, str]:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return (
        binding.get_process_triple(),
        binding.get_host_cpu_name(),
        binding.get_host_cpu_features().flatten(),
    )


def _machine() -> Any:
    """This processor, set up as numba does it."""
    from llvmlite import binding

    triple, name, features = _processor()
    target = binding.Target.from_triple(triple)
    reloc = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(name, features, opt=3, reloc=reloc, jit=True)


def cached_bytes(source: Path, name: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returns, kept for the module at `source` in the first of these folders that can be written."""
    user = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shardmill")
    folders = filter(None, [os.environ.get("NUMBA_CACHE_DIR"), source.parent / "__pycache__", user])
    paths = [Path(folder, f"{source.stem}.{name}.bin") for folder in folders]
    for path in paths:
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            if stored[:_DIGEST] == bytes_digest(stored[_DIGEST:]).encode():
                return stored[_DIGEST:]
    data = make()
    for path in paths:
        with contextlib.suppress(OSError):
            write_whole(path, [bytes_digest(data).encode(), data])
            break
    return data


def _compile(function: FunctionType, types: tuple[Any, ...]) -> Any:
    """An LLVM module whose function `entry` takes a pointer to the flattened arguments."""
    from llvmlite import binding

    numba: Any = importlib.import_module("numba")  # its annotations lack what is used here

    def numba_type(kind: str, *rest: Any) -> Any:
        if kind == "array":
            return numba.types.Array(numba.from_dtype(rest[0]), rest[1], rest[2], aligned=rest[3])
        return (
            numba.types.Tuple([numba_type(*item) for item in rest])
            if kind == "tuple"
            else getattr(numba, kind)
        )

    @numba.extending.intrinsic
    def unflatten(_: Any, pointer: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            layout = context.get_value_type(signature.return_type)
            return builder.load(builder.bitcast(values[0], layout.as_pointer()), typ=layout)

        return numba_type(*types)(pointer), generate

    # The module's own names stay plain functions, so its helpers are compiled in a copy of its namespace.
    names = dict(function.__globals__)
    for name, value in function.__globals__.items():
        if isinstance(value, FunctionType) and value in _helpers:
            names[name] = numba.njit(inline=_helpers[value], **_BARE)(FunctionType(value.__code__, names))
    body = numba.njit(**_BARE)(FunctionType(function.__code__, names))
    result = {float: numba.float64, int: numba.int64, None: numba.none}[function.__annotations__["return"]]
    entry = numba.njit(result(numba.types.voidptr), **_BARE)(lambda pointer: body(*unflatten(pointer)))
    (overload,) = entry.overloads.values()
    module = binding.parse_assembly(overload.library.get_llvm_str())
    module.get_function(overload.fndesc.mangled_name).name = "entry"
    external = [each.name for each in module.functions if each.is_declaration]
    if overload.library.has_dynamic_globals or not all(name.startswith("llvm.") for name in external):
        raise TypeError(f"{function.__name__} needs numba's runtime or a large constant: {external}")
    return module

import runpy

import numpy as np
import pytest

from shardmill.base import compiling

MODULE = """
import numpy as np
from shardmill.base.compiling import helper, kernel

@helper
def scaled(value):
    return {factor} * value

@kernel
def total(rows, more) -> float:
    return scaled(rows[0, 0] + rows[1, 1]) + more[0] + more[1][0].b

LARGE = np.arange(1_000_000)

@kernel
def look_up(at) -> int:
    return LARGE[at]
"""
ARGUMENTS = np.arange(12.0).reshape(3, 4)[::-1, 1::2], (-3, np.array([(1, 100)], [("a", "u1"), ("b", "<u4")]))


def load(folder, factor):
    (folder / "loops.py").write_text(MODULE.format(factor=factor))
    return runpy.run_path(str(folder / "loops.py"))


def test_machine_code_is_kept_until_it_is_damaged_or_its_file_changes(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    assert load(tmp_path, 2)["total"](*ARGUMENTS) == 2 * (9 + 7) - 3 + 100
    with monkeypatch.context() as patch:
        patch.setattr(compiling, "_compile", None)
        assert load(tmp_path, 2)["total"](*ARGUMENTS) == 129
    (code,) = (tmp_path / "__pycache__").iterdir()
    code.write_bytes(code.read_bytes()[:-100])
    assert load(tmp_path, 2)["total"](*ARGUMENTS) == 129
    assert load(tmp_path, 3)["total"](*ARGUMENTS) == 145


@pytest.mark.parametrize("user_cache", [True, False])
def test_a_module_in_a_folder_that_cannot_be_written(tmp_path, monkeypatch, user_cache):
    (tmp_path / "__pycache__").touch()  # a file in a folder's place stops root too
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ("home" if user_cache else "__pycache__")))
    answers = [compiling.cached_bytes(tmp_path / "a.py", "b", lambda own=own: own) for own in (b"1", b"2")]
    assert answers == [b"1", b"1" if user_cache else b"2"]


def test_code_that_would_hold_an_address_of_this_process_is_refused(tmp_path):
    with pytest.raises(TypeError, match="large constant"):
        load(tmp_path, 1)["look_up"](3)

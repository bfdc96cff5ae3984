import subprocess
import sys

import numpy as np
import pytest

from khmer_assets.verify import faults
from tests.support import ROOT


@pytest.fixture
def folder(tmp_path):
    np.save(tmp_path / "train_0000.npy", np.array([[5, 3, 6], [7, 0, 0]], np.uint16))
    np.save(tmp_path / "val_0000.npy", np.array([[5, 6, 3]], np.uint16))
    return tmp_path


@pytest.mark.parametrize(
    ("file", "row", "message"),
    [
        ("train_0000.npy", [5, 4, 3], "has MASK (id 4) in row 1"),
        ("train_0000.npy", [5, 0, 3], "has a token after PAD (id 0) in row 1"),
        ("train_0000.npy", [0, 0, 0], "has only padding in row 1"),
        ("val_0000.npy", [7, 0, 0], "has padding, which only training rows may have, in row 1"),
    ],
)
def test_a_broken_rule_is_found(folder, file, row, message):
    assert not list(faults(folder))
    np.save(folder / file, np.array([[5, 6, 7], row], np.uint16))
    assert list(faults(folder)) == [f"{file} {message}"]


def test_the_command_fails_on_a_file_that_is_no_table(folder):
    (folder / "val_0000.npy").write_text("text")
    done = subprocess.run(
        [sys.executable, "-m", "khmer_assets.verify", folder], cwd=ROOT, capture_output=True
    )
    assert (done.returncode, b"val_0000.npy is not a table" in done.stderr) == (1, True)

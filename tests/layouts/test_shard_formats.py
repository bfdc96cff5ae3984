"""Each format's writer against numpy's own reader, and numpy's writer against each way of reading."""

import io
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from shardmill.shard_formats import Malformed, packed, rows

SHAPES = array_shapes(min_dims=2, max_dims=2, max_side=9)


@given(arrays("<u2", SHAPES))
def test_rows_are_numpy_s_format(ids):
    assert np.array_equal(np.load(io.BytesIO(b"".join(map(bytes, rows.encode(ids))))), ids)
    np.save(file := io.BytesIO(), ids)
    assert np.array_equal(rows.decode(file.getbuffer()), ids)


@given(arrays(st.sampled_from(["<i4", "<u2"]), SHAPES), st.booleans())
def test_packed_is_numpy_s_format(ids, quickly):
    mask = (ids % 2).astype(np.uint8)
    with np.load(io.BytesIO(b"".join(packed.encode(ids, mask, zlib)))) as found:
        assert np.array_equal(found["ids"], ids) and np.array_equal(found["mask"], mask)
    for save in (np.savez, np.savez_compressed):
        save(file := io.BytesIO(), ids=ids, mask=mask)
        found = packed.decode(file.getbuffer(), ids.shape, quickly=quickly)
        assert [each.tolist() for each in found] == [ids.ravel().tolist(), mask.ravel().tolist()]


@pytest.mark.parametrize("quickly", [False, True])
def test_a_changed_byte_past_the_header_is_refused(quickly):
    ids = np.random.default_rng(0).integers(0, 50_000, (40, 500), dtype=np.int32)
    file = bytearray(b"".join(packed.encode(ids, np.ones(ids.shape, np.uint8), zlib)))
    file[len(file) // 2] ^= 1
    with pytest.raises(Malformed, match="not a whole"):
        packed.decode(memoryview(file), ids.shape, quickly=quickly)

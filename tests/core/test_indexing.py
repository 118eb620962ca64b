import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import uqff
from tests.support import REAL, f32, pack

VALUES = np.random.default_rng(0).normal(size=(3, 5, 256)).astype(np.float32)
TYPES = ["q4k", "q8_0", "hqq4", "hqq8", "fp8", "afq3", "f8q8", "mxfp4"]


@pytest.fixture(params=[1 << 20, 256], ids=["one-unit", "many-units"], autouse=True)
def unit(request, monkeypatch):
    for module in ("view", "indexing"):
        monkeypatch.setattr(f"uqff.core.{module}.UNIT", request.param)


def assert_same(found, expected):
    assert type(found) is type(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert np.array_equal(found, expected)


@given(st.data(), array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=9))
def test_any_basic_index_equals_numpys(data, shape):
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    index = data.draw(basic_indices(shape, allow_newaxis=True))
    assert_same(uqff.open(pack({"t": f32(array)}))["t"][index], array[index])


@given(st.sampled_from(TYPES), basic_indices(VALUES.shape, allow_newaxis=True))
def test_an_index_of_a_quantized_tensor_equals_that_of_its_values(type, index):
    tensor = uqff.encode(VALUES, type)
    assert_same(tensor[index], tensor.numpy()[index])


@pytest.mark.parametrize(
    "index", [3, (0, 0, 0, 0), [0, 1], True, "a", 1.0, np.array([0]), (..., ...)]
)
def test_other_indexes_are_index_errors(index):
    with pytest.raises(IndexError):
        uqff.open(pack({"t": f32(VALUES)}))["t"][index]


class Counted(io.BytesIO):
    taken = 0

    def read(self, size):
        self.taken += size
        return super().read(size)


@pytest.mark.parametrize(
    ("index", "rows"), [(7, 1), (slice(10, 20), 10), (slice(None, None, -64), 4), ((5, 3), 1)]
)
def test_only_the_rows_needed_are_read(index, rows):
    stream = Counted((REAL / "mistralrs-0.9.5/q4k/q4k-0.uqff").read_bytes())
    tensor = uqff.open(stream)["model.layers.0.mlp.up_proj.weight"]
    stream.taken = 0
    tensor[index]
    assert stream.taken == rows * 144

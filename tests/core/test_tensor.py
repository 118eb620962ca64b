import ml_dtypes
import numpy as np
import pytest

import uqff
from tests.support import relative_rmse
from uqff.quant.types import TYPES

VALUES = np.random.default_rng(0).normal(0, 0.05, size=(8, 512)).astype(np.float32)


@pytest.mark.parametrize("type", TYPES)
def test_the_bytes_do_not_depend_on_the_unit_of_work_or_the_strides(type, monkeypatch):
    whole = uqff.encode(VALUES, type)
    for module in ("view", "recode"):
        monkeypatch.setattr(f"uqff.core.{module}.UNIT", 768)
    pieces = uqff.encode(np.asfortranarray(VALUES.astype(">f4")), type)
    assert {name: part.tobytes() for name, part in pieces.parts.items()} == {
        name: part.tobytes() for name, part in whole.parts.items()
    }
    assert relative_rmse(pieces.numpy(), VALUES) < 0.4


@pytest.mark.parametrize("type", TYPES)
def test_from_parts_is_the_inverse_of_parts(type):
    tensor = uqff.encode(VALUES, type)
    again = uqff.Tensor.from_parts(tensor.type, tensor.shape, tensor.parts)
    assert (again.type, again.shape) == (type, (8, 512))
    assert again.nbytes == sum(part.nbytes for part in tensor.parts.values())
    assert (again.file, again.offset) == (None, None)
    assert np.array_equal(again, tensor)


@pytest.mark.parametrize("type", TYPES)
def test_an_empty_tensor_encodes(type):
    assert uqff.encode(VALUES[:0], type).numpy().shape == (0, 512)


def test_from_parts_reads_the_group_size_and_scale_dtype_off_the_arrays():
    half = np.ones((1, 1), np.float16)
    parts = {"blocks": np.full((1, 8), 0x03030303, np.uint32), "scales": 2 * half, "biases": half}
    assert uqff.Tensor.from_parts("afq8", (1, 32), parts).numpy().tolist() == [[7] * 32]


@pytest.mark.parametrize(
    ("type", "shape", "parts", "message"),
    [
        ("q8_0", (1, 32), {"blocks": np.zeros(33, np.uint8)}, "must be u8"),
        ("q8_0", (1, 31), {"blocks": np.zeros(34, np.uint8)}, "no multiple of 32"),
        ("q8_0", (1, 32), {"data": np.zeros(34, np.uint8)}, "has the parts blocks"),
        ("f16", (2,), {"data": np.zeros(2, np.int16)}, "must be f16"),
        ("q9", (2,), {}, "unknown type"),
    ],
)
def test_from_parts_checks_its_arrays(type, shape, parts, message):
    with pytest.raises(ValueError, match=message):
        uqff.Tensor.from_parts(type, shape, parts)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, "float64", "bf16"])
@pytest.mark.parametrize("type", ["q4k", "hqq4", "fp8"])
def test_decoding_to_another_dtype_rounds_the_float32_values(type, dtype):
    tensor = uqff.encode(VALUES, type)
    found = tensor.numpy(dtype)
    expected = tensor.numpy().astype(ml_dtypes.bfloat16 if dtype == "bf16" else dtype)
    assert found.tobytes() == expected.tobytes()
    assert found.ctypes.data % 64 == 0


def test_f8q8_pads_a_last_block():
    tensor = uqff.encode(VALUES[:3, :7], "f8q8")
    assert tensor.nbytes == 33
    assert relative_rmse(tensor.numpy(), VALUES[:3, :7]) < 0.01


@pytest.mark.parametrize("type", ["q4k", "q4_0", "afq4"])
def test_importance_lowers_the_error_of_the_columns_that_matter(type, monkeypatch):
    stack = np.random.default_rng(1).normal(size=(2, 32, 512)).astype(np.float32)
    importance = np.ones((2, 512), np.float32)
    importance[0, :256:16] = importance[1, 261::16] = 1000
    monkeypatch.setattr("uqff.core.view.UNIT", 768)  # units then start within rows
    plain, guided = (
        uqff.encode(stack, type, importance=weights).numpy() - stack
        for weights in (None, importance)
    )
    for expert, columns in enumerate(importance > 1):
        plain_error = np.linalg.norm(plain[expert][:, columns])
        assert np.linalg.norm(guided[expert][:, columns]) < 0.7 * plain_error


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: uqff.encode(VALUES[:, :100], "q4k"), ValueError, "row length 100"),
        (lambda: uqff.encode(VALUES, "Q4_K_M"), ValueError, "nearest is q4k"),
        (lambda: uqff.encode(np.ones((1, 32), int), "q8_0"), TypeError, "only floats"),
        (lambda: uqff.encode(VALUES, "q4k", importance=np.ones(3)), ValueError, "3 weights"),
        (lambda: uqff.encode(VALUES, "q4k", importance=-np.ones(512)), ValueError, "at least 0"),
        (
            lambda: uqff.encode(VALUES, "fp8", importance=np.ones(512)),
            ValueError,
            "takes no importance",
        ),
        (lambda: uqff.encode(VALUES * np.inf, "fp8"), uqff.InvalidError, "NaN or infinite"),
    ],
)
def test_encode_refuses(call, error, message):
    with pytest.raises(error, match=message):
        call()

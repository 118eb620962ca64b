import numpy as np
import pytest

import uqff
from uqff.core import arrange
from uqff.core.recode import recode
from uqff.core.tensor import make_view
from uqff.quant.dense import Dense
from uqff.quant.dtypes import F8_E4M3, F16

VALUES = np.random.default_rng(0).normal(size=(3, 32, 256)).astype(np.float32)


@pytest.fixture(params=[1 << 20, 768], ids=["one-unit", "many-units"], autouse=True)
def unit(request, monkeypatch):
    for module in ("view", "arrange"):
        monkeypatch.setattr(f"uqff.core.{module}.UNIT", request.param)


# Each with what numpy makes of it, and the types whose blocks it cannot move.
MOVES = {
    "item": (lambda view: arrange.take_item(view, 1), lambda array: array[1], {"hqq4"}),
    "half": (lambda view: arrange.take_half(view, 1), lambda array: array[:, 16:], {"hqq4"}),
    "stack": (
        lambda view: arrange.stack_views([view, view]),
        lambda array: np.stack([array, array]),
        {"hqq4", "fp8"},
    ),
    "to-adjacent": (
        lambda view: arrange.permute_rope(arrange.take_item(view, 2), 2, to_adjacent=True),
        lambda array: array[2].reshape(2, 2, 8, 256).swapaxes(1, 2).reshape(32, 256),
        {"hqq4"},
    ),
    "to-halves": (
        lambda view: arrange.permute_rope(arrange.take_item(view, 2), 2, to_adjacent=False),
        lambda array: array[2].reshape(2, 8, 2, 256).swapaxes(1, 2).reshape(32, 256),
        {"hqq4"},
    ),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("type", ["f32", "q4k", "afq3", "mxfp4", "f8q8", "fp8", "hqq4"])
def test_moves_keep_values_and_where_they_can_the_type(move, type):
    ours, numpys, decodes = MOVES[move]
    tensor = VALUES if type == "f32" else uqff.encode(VALUES, type)
    moved = uqff.Tensor(ours(make_view(tensor)))
    assert moved.type == ("f32" if type in decodes else type)
    assert np.array_equal(moved.numpy(), numpys(np.asarray(tensor)))
    assert np.array_equal(
        uqff.Tensor.from_parts(moved.type, moved.shape, moved.parts), numpys(np.asarray(tensor))
    )


@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 40, 300), (3, 9000), (2, 20, 5000)])
def test_transposed(shape):
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    assert np.array_equal(uqff.Tensor(arrange.Transposed(make_view(array))), array.swapaxes(-1, -2))


def test_transposed_views_that_are_read_in_turn_keep_their_own_values():
    arrays = [VALUES[0], VALUES[1], VALUES[2]]
    tensors = [uqff.Tensor(arrange.Transposed(make_view(array))) for array in arrays]
    for row in (0, 255, 7):
        assert all(
            np.array_equal(t[row], array[:, row]) for t, array in zip(tensors, arrays, strict=True)
        )


def test_origins_are_the_leaves_in_order_and_payloads_are_those_that_are_stored():
    stored, array = make_view(uqff.encode(VALUES[0], "afq4")), make_view(VALUES[1])
    stack = arrange.stack_views([arrange.take_half(array, 0), arrange.take_half(stored, 1)])
    view = recode(arrange.Transposed(stack), Dense(F16))
    assert list(array.origins()) == [array]
    assert list(view.origins()) == [array, stored]
    # The codes take half a byte each, and every 64 of them have an F32 scale and an F32 bias.
    assert [span.nbytes for span in view.payloads()] == [4096, 512, 512]


def test_a_cast_that_overflows_is_refused_and_one_of_infinity_is_not():
    halves = uqff.Tensor(recode(make_view(np.float32([1, np.inf])), Dense(F16)))
    assert halves.numpy().tolist() == [1, np.inf]
    message = r"'w'.*70000 is outside the range of f16"
    with pytest.raises(uqff.InvalidError, match=message) as caught:
        uqff.Tensor(recode(make_view(np.float32([np.inf, 7e4]), "w"), Dense(F16))).numpy()
    assert caught.value.rule == "values-in-range"


def test_infinity_does_not_become_nan_in_a_type_that_has_none():
    with pytest.raises(uqff.InvalidError, match="inf is outside the range of f8_e4m3"):
        uqff.Tensor(recode(make_view(np.float32([np.nan, np.inf])), Dense(F8_E4M3))).numpy()

"""Blocks packed by hand, for the layouts and parameters that no peer's file shows."""

import pickle
import struct

import ml_dtypes
import numpy as np
import pytest

from tests.quant.common import CODECS, decode, pack, unpack, weights
from uqff.errors import UnsupportedError
from uqff.quant.afq import Afq
from uqff.quant.codec import MAIN
from uqff.quant.dtypes import BF16, F16, F32
from uqff.quant.ggml import GGML_TYPES
from uqff.quant.hqq import Hqq
from uqff.quant.types import TYPES


def raw(data):
    return np.frombuffer(bytes(data), np.uint8)


@pytest.mark.parametrize(("group", "dtype"), [(32, F16), (64, F32), (128, BF16)])
@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
def test_afq_is_one_bit_stream(variant, bits, group, dtype):
    q = np.random.default_rng(0).integers(0, 1 << bits, (2, group))
    number = sum(int(code) << bits * index for index, code in enumerate(q.flat))
    stream = number.to_bytes(q.size * bits // 8, "little")
    parts = {MAIN: raw(stream), "scales": pack([0.5, -3], dtype), "biases": pack([-1, 0.25], dtype)}
    found = decode(Afq(bits, group, dtype), parts, q.size)
    assert found.tolist() == [*(q[0] * 0.5 - 1), *(q[1] * -3 + 0.25)]


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    ("bits", "slabs", "word"),
    [(8, 1, "u1"), (4, 2, "u1"), (2, 4, "u1"), (1, 8, "u1"), (3, 10, "<i4")],
)
def test_hqq_packs_the_first_slab_highest(variant, bits, slabs, word, dtype):
    codec, columns = Hqq(bits, 64, dtype), 11
    q = np.random.default_rng(0).integers(0, 1 << bits, (64, columns))
    padded = np.vstack([q, np.zeros((-64 % slabs, columns), int)])
    words = sum(
        slab << bits * (slabs - 1 - index) for index, slab in enumerate(np.vsplit(padded, slabs))
    ).astype(word)
    scales, zeros = np.arange(1, 12) / 4, np.arange(11) / 2
    parts = {MAIN: raw(words.tobytes()), "scales": pack(scales, dtype), "zeros": pack(zeros, dtype)}
    expected = (q - zeros) * scales
    assert codec.parts((columns, 64))[MAIN].shape == words.shape
    assert np.array_equal(decode(codec, parts, q.size).reshape(q.shape), expected)
    for row in (0, 9, 33, 63):
        out = np.empty(4 * columns, np.uint8)
        codec.decode_row(row, {**parts, MAIN: raw(words[codec.find_lane(row)].tobytes())}, out, F32)
        assert np.array_equal(unpack(out), expected[row])


def test_hqq_along_axis_1_has_shapes_but_no_values():
    codec = Hqq(4, axis=1)
    layout = codec.parts((8, 128))
    assert [part.shape for part in layout.values()] == [(8, 64), (16, 1), (16, 1)]
    with pytest.raises(UnsupportedError) as caught:
        decode(
            codec, {name: np.zeros(part.nbytes, np.uint8) for name, part in layout.items()}, 1024
        )
    assert caught.value.rule == "hqq-axis"


def test_mxfp4_takes_the_scale_as_an_exponent_field(variant):
    nibbles = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 4
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6] * 2)
    found = decode(TYPES["mxfp4"], {MAIN: raw(nibbles), "scales": raw([125, 0])}, 64)
    assert pack(found).tobytes() == pack([values / 4, values * 0]).tobytes()


def test_f8q8_divides_its_scale_by_416(variant):
    block = struct.pack("B32b", 0x7D, *range(-16, 16))  # 0x7D is 416
    assert decode(TYPES["f8q8"], {MAIN: raw(block)}, 32).tolist() == list(range(-16, 16))


def test_fp8_multiplies_by_the_weight_scale(variant):
    codes = np.arange(127, dtype=np.uint8)
    parts = {
        MAIN: codes,
        "dequant_w_scale": pack([0.25]),
        "dequant_x_scale": pack([7]),
        "quant_scale": pack([9]),
    }
    assert np.array_equal(
        decode(TYPES["fp8"], parts, 127), codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32) / 4
    )


def test_q8_1_and_q8k_ignore_their_sums(variant):
    q8_1 = struct.pack("<ee32b", 0.5, 999, *range(-16, 16))
    q8k = struct.pack("<f256b16h", -2, *range(-128, 128), *range(16))
    assert decode(TYPES["q8_1"], {MAIN: raw(q8_1)}, 32).tolist() == [q / 2 for q in range(-16, 16)]
    found = decode(TYPES["q8k"], {MAIN: raw(q8k)}, 256)
    assert found.tolist() == [q * -2 for q in range(-128, 128)]


def test_ggml_blocks_have_their_sizes():
    sizes = {
        2: 18,
        3: 20,
        6: 22,
        7: 24,
        8: 34,
        9: 36,
        10: 84,
        11: 110,
        12: 144,
        13: 176,
        14: 210,
        15: 292,
    }
    assert {code: codec.block_nbytes for code, codec in GGML_TYPES.items()} == sizes


@pytest.mark.parametrize(
    ("name", "shape", "fits"),
    [
        ("q4k", (4, 576), False),
        ("q4k", (3, 0, 512), True),
        ("q8_0", (), False),
        ("afq4", (64,), False),
        ("afq4", (2, 96), False),
        ("mxfp4", (2, 48), False),
        ("hqq4", (3, 7), False),
        ("hqq4", (16, 4), True),
        ("f8q8", (3, 7), True),
        ("fp8", (), True),
    ],
)
def test_which_shapes_fit(name, shape, fits):
    assert (TYPES[name].find_misfit(shape) is None) == fits


@pytest.mark.parametrize("name", CODECS)
def test_a_codec_survives_pickling_after_use(name):
    CODECS[name].encode(pack(weights(512)), F32)
    assert {CODECS[name]: name}[pickle.loads(pickle.dumps(CODECS[name]))] == name

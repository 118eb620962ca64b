import itertools

import numpy as np
import pytest

from tests.quant.common import misaligned
from uqff.quant.dtypes import BF16, DTYPES, F8_E4M3, F16, F32, to_array, to_bytes
from uqff.quant.floats import cast, find_peak

pytestmark = pytest.mark.usefixtures("variant")

F64, E5M2 = DTYPES["f64"], DTYPES["f8_e5m2"]


def patterns(dtype):
    """Return every bit pattern, or for F32 the ties of narrower types and their neighbours."""
    if dtype != F32:
        return np.arange(1 << dtype.bits).astype(f"<u{dtype.word_nbytes}").view(np.uint8)
    high = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    low = np.array([0, 1, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001], np.uint32)
    return (high | low).astype("<u4").view(np.uint8).ravel()


@pytest.mark.parametrize(
    ("source", "target"),
    list(itertools.permutations([F32, F16, BF16, F8_E4M3, E5M2], 2)),
    ids=lambda dtype: dtype.name,
)
def test_casts_round_as_numpy_and_ml_dtypes_do(source, target):
    data = misaligned(patterns(source)[source.nbytes(3) :])
    with np.errstate(all="ignore"):
        expected = to_array(data, source).astype(np.float32).astype(target.numpy).astype(np.float32)
        found = to_array(cast(data, source, target), target).astype(np.float32)
    nan = np.isnan(expected)
    assert np.array_equal(np.isnan(found), nan)
    assert found[~nan].tobytes() == expected[~nan].tobytes()


def test_a_signalling_nan_becomes_the_same_quiet_nan_everywhere():
    half = to_bytes(np.array([0xFC01], np.uint16))
    assert cast(half, F16, F32).view("<u4").tolist() == [0xFFC02000]
    single = to_bytes(np.array([0x7F800001], np.uint32))
    assert [cast(single, F32, dtype).view("<u2")[0] for dtype in (F16, BF16)] == [0x7E00, 0x7FC0]


@pytest.mark.parametrize(
    ("target", "ulp"), [(F16, 2**-10), (BF16, 2**-7), (F8_E4M3, 2**-3), (F32, 2**-23)]
)
def test_f64_is_rounded_once(target, ulp):
    tie = 1 + ulp / 2
    data = to_bytes(np.array([tie, tie + 2**-40, -tie - ulp + 2**-40, 1e-300]))
    rounded = cast(cast(data, F64, target), target, F64)
    assert rounded.view("<f8").tolist() == [1, 1 + ulp, -1 - ulp, 0]


def test_a_cast_fills_the_given_buffer_and_checks_its_size():
    data, out = to_bytes(np.array([1, -2], np.float32)), np.zeros(4, np.uint8)
    assert cast(data, F32, BF16, out) is out
    assert out.tolist() == [0x80, 0x3F, 0x00, 0xC0]
    with pytest.raises(ValueError, match="do not take 4 bytes"):
        cast(data, F32, F32, out)


@pytest.mark.parametrize("name", ["f64", "f32", "f16", "bf16", "f8_e4m3", "f8_e5m2", "f8_e4m3fnuz"])
def test_the_peak_is_the_largest_magnitude(name):
    dtype = DTYPES[name]

    def peak_of(*values):
        data = to_bytes(np.array(values, np.float32).astype(dtype.numpy))
        return find_peak(misaligned(data), dtype)

    assert peak_of() == 0
    assert peak_of(*[1] * 100, -6) == peak_of(6, *[-1] * 100) == 6
    assert np.isnan(peak_of(1, -np.nan, 2, np.inf))
    if "e4m3" not in name:
        assert peak_of(1, -np.inf, 2) == np.inf

"""What every encoder promises: for edge blocks, bad values, divided work and importance."""

import numpy as np
import pytest

from tests.quant.common import (
    CODECS,
    WEIGHTED,
    decode,
    joined,
    pack,
    relative_error,
    round_trip,
    weights,
)
from uqff.errors import ArgumentError, InvalidError
from uqff.quant.codec import MAIN
from uqff.quant.dtypes import BF16, F32
from uqff.quant.types import ENCODED_TYPES

pytestmark = pytest.mark.usefixtures("variant")

# The largest relative error of a value that has a scale to itself. The two small float types have
# few digits. The IQ4 types have no level for zero, and IQ4_XS rounds a group's scale to 6 bits.
TOLERANCE = {"fp8": 1 / 16, "mxfp4": 1 / 5, "iq4_nl": 1 / 100, "iq4_xs": 1 / 50}


def each_weighting(name):
    yield {}
    if name in WEIGHTED:
        yield {"importance": np.linspace(1, 9, 256, dtype=np.float32)}


@pytest.mark.parametrize("name", ENCODED_TYPES)
def test_zeros_stay_zero_and_constants_stay_close(name):
    for options in each_weighting(name):
        assert not round_trip(ENCODED_TYPES[name], np.zeros(256), **options).any()
        for constant in (0.37, -0.37, 50, -0.004):
            found = round_trip(ENCODED_TYPES[name], np.full(256, constant), **options)
            assert found == pytest.approx(constant, rel=TOLERANCE.get(name, 0.005))


@pytest.mark.parametrize("name", ["q2k", "q4k", "q5k"])
@pytest.mark.parametrize("constant", [0.05, -0.05])
def test_a_constant_group_among_others_is_kept(name, constant):
    values = weights(256)
    values[32:64] = constant
    assert round_trip(ENCODED_TYPES[name], values)[32:64] == pytest.approx(constant, rel=0.1)


@pytest.mark.parametrize("name", ENCODED_TYPES)
@pytest.mark.parametrize("outlier", [100, -100])
def test_one_outlier_is_kept_and_harms_little(name, outlier):
    values = weights(256)
    values[77] = outlier
    for options in each_weighting(name):
        errors = np.abs(round_trip(ENCODED_TYPES[name], values, **options) - values)
        assert errors.max() < 100 * TOLERANCE.get(name, 0.005)


@pytest.mark.parametrize("name", ENCODED_TYPES)
def test_values_below_the_smallest_scale_decode_to_zero(name):
    wide = name.startswith(("afq", "hqq", "q8k", "mxfp4"))
    values = np.resize([1, -1, 0.5, 0], 256) * (1e-44 if wide else 1e-10)
    for options in each_weighting(name):
        assert not round_trip(ENCODED_TYPES[name], values, **options).any()


@pytest.mark.parametrize(
    "name", ["q2k", "q3k", "q4k", "q5k", "q6k", "q8k", "afq4", "hqq4", "mxfp4", "iq4_xs"]
)
def test_small_weights_keep_their_precision(name):
    values = weights(4096)
    small = values / 1024
    usual = relative_error(round_trip(ENCODED_TYPES[name], values), values)
    assert relative_error(round_trip(ENCODED_TYPES[name], small), small) < 1.2 * usual


@pytest.mark.parametrize("name", CODECS)
def test_every_magnitude_is_kept_or_refused(name):
    shape = np.resize([1, -1, 0.25, 0, -0.5, 0.75, 0.125], 512)
    verdicts = []
    for peak in (1, 130, 1e3, 1e5, 1e7, 1e9, 1e19, 1e30, 1e38, 2e38, 3.4028e38):
        for options in each_weighting(name):
            values = (shape * peak).astype(np.float32)
            try:
                close = relative_error(round_trip(CODECS[name], values, **options), values) < 0.65
                verdicts.append("kept" if close else f"wrong at {peak}")
            except InvalidError as error:
                verdicts.append(error.rule)
    assert verdicts[0] == "kept"
    assert set(verdicts) <= {"kept", "scale-in-range"}


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("q4_0", 6e5),
        ("q4_1", 1e6),
        ("q8_0", 1e7),
        ("q4k", 1e8),
        ("q6k", 1e9),
        ("f8q8", 140),
        ("iq4_nl", 1e7),
        ("iq4_xs", 1e9),
    ],
)
def test_a_scale_that_would_overflow_is_refused(name, peak):
    values = weights(256 * 9)
    values[-1] = peak
    for options in each_weighting(name):
        with pytest.raises(InvalidError, match=name) as caught:
            round_trip(ENCODED_TYPES[name], values, **options)
        assert caught.value.rule == "scale-in-range"


@pytest.mark.parametrize("name", ENCODED_TYPES)
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_values_that_are_not_finite_are_refused(name, value, word):
    for place in (0, 1000, -1):
        values = weights(256 * 9)
        values[place] = value
        with pytest.raises(InvalidError, match=word) as caught:
            ENCODED_TYPES[name].encode(pack(values, BF16), BF16, peak=1.0)
        assert caught.value.rule == "values-finite"


@pytest.mark.parametrize("name", CODECS)
def test_the_bytes_do_not_depend_on_how_the_work_is_divided(name):
    codec = CODECS[name]
    values = weights(19 * codec.block_size)
    blocks = values.reshape(-1, 19).T if codec.interleaved else values.reshape(19, -1)
    peak, layout = float(np.abs(values).max()), codec.parts(blocks.shape)
    whole = codec.encode(pack(values), F32, peak=peak)
    for start, stop in ((0, 0), (0, 1), (1, 10), (10, 19)):
        unit = blocks[start:stop].T if codec.interleaved else blocks[start:stop]
        parts = codec.encode(pack(unit), F32, peak=peak)
        for key, part in layout.items():
            runs = [whole[key][at : at + nbytes] for at, nbytes in part.locate_blocks(start, stop)]
            assert parts[key].tobytes() == b"".join(run.tobytes() for run in runs)
        assert decode(codec, parts, unit.size).size == unit.size


@pytest.mark.parametrize("name", WEIGHTED)
@pytest.mark.parametrize("spread", [1, 4])
def test_importance_lowers_the_weighted_error(name, spread):
    values = weights(16 * 512).reshape(16, 512)
    importance = np.exp(np.random.default_rng(1).normal(0, spread, 512)).astype(np.float32)
    plain = relative_error(round_trip(ENCODED_TYPES[name], values), values, importance)
    assert ENCODED_TYPES[name].takes_importance
    guided = round_trip(ENCODED_TYPES[name], values, importance=importance)
    assert relative_error(guided, values, importance) < plain


@pytest.mark.parametrize("name", WEIGHTED)
def test_blocks_without_importance_are_coded_plainly(name):
    codec, data = ENCODED_TYPES[name], pack(weights(3 * 512))
    importance = np.linspace(1, 99, 512, dtype=np.float32) ** 4
    plain, weighted = codec.encode(data, F32), codec.encode(data, F32, importance=importance)
    assert joined(codec.encode(data, F32, importance=importance * 0)) == joined(plain)
    importance[256:] = 0
    for key, part in codec.encode(data, F32, importance=importance).items():
        assert np.array_equal(part.reshape(3, 2, -1)[:, 0], weighted[key].reshape(3, 2, -1)[:, 0])
        assert np.array_equal(part.reshape(3, 2, -1)[:, 1], plain[key].reshape(3, 2, -1)[:, 1])


@pytest.mark.parametrize("importance", [[1] * 33, [], [-1] * 32, [np.nan] * 32, [np.inf] * 32])
def test_a_codec_refuses_bad_importance(importance):
    with pytest.raises(ValueError, match="importance"):
        ENCODED_TYPES["q4_0"].encode(
            pack(weights(64)), F32, importance=np.array(importance, np.float32)
        )


@pytest.mark.parametrize("name", ENCODED_TYPES)
def test_a_part_of_the_wrong_size_is_a_bug_and_no_wrong_call(name):
    parts = ENCODED_TYPES[name].encode(pack(weights(256)), F32)
    with pytest.raises(ValueError, match="bytes of blocks") as caught:
        decode(ENCODED_TYPES[name], {**parts, MAIN: parts[MAIN][:-1]}, 256)
    assert not isinstance(caught.value, ArgumentError)


def test_fp8_takes_its_scalars_from_the_peak_alone():
    parts = ENCODED_TYPES["fp8"].encode(np.empty(0, np.uint8), BF16, peak=4.0)
    assert joined(parts) == pack([1 / 104, 1 / 104, 104]).tobytes()
    with pytest.raises(ValueError, match="above the stated peak"):
        ENCODED_TYPES["fp8"].encode(pack([5]), F32, peak=4.0)

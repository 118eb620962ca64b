"""What the codecs say of themselves, held against what they do."""

import numpy as np
import pytest

from tests.quant.common import decode, pack, weights
from uqff.quant.codec import MAIN
from uqff.quant.dtypes import F32
from uqff.quant.types import ALL_TYPES, ENCODED_TYPES

HAVE_SCALES_IN_BLOCKS = [
    name for name, codec in ENCODED_TYPES.items() if codec.scale_layout.in_blocks
]


@pytest.mark.parametrize("name", ALL_TYPES)
def test_the_vital_parts_are_parts_and_include_the_main_payload(name):
    codec = ALL_TYPES[name]
    main, *others = codec.parts((64, 256))
    assert {main} <= set(codec.vital_parts) <= {main, *others}


@pytest.mark.parametrize("name", HAVE_SCALES_IN_BLOCKS)
def test_only_the_stated_bytes_of_a_block_can_make_it_decode_to_nan(name):
    codec = ENCODED_TYPES[name]
    block = codec.encode(pack(weights(codec.block_size)), F32)[MAIN]
    is_scale = np.zeros(block.size, bool)

    def decode_with_ones_at(where):
        damaged = block.copy()
        damaged[where] = 0xFF  # A float whose bits are all set is a NaN.
        return decode(codec, {MAIN: damaged}, codec.block_size)

    for offset, dtype in codec.scale_layout.in_blocks:
        scale = slice(offset, offset + dtype.nbytes(1))
        is_scale[scale] = True
        assert np.isnan(decode_with_ones_at(scale)).all()
    assert np.isfinite(decode_with_ones_at(~is_scale)).all()


@pytest.mark.parametrize(
    ("name", "width", "can_move"),
    [
        ("q4k", 512, True),
        ("q4k", 576, False),
        ("f8q8", 48, False),
        ("fp8", 7, True),
        ("hqq4", 64, False),
        ("iq4_nl", 32, True),
        ("bf16", 7, True),
        ("f4", 7, False),
    ],
)
def test_rows_can_move_if_they_are_whole_blocks_of_their_own(name, width, can_move):
    assert ALL_TYPES[name].can_move_rows(width) == can_move

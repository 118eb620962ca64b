"""The codecs against what mistral.rs 0.9.5 wrote, and what the gguf package read from that."""

import hashlib
import json

import pytest

from tests.quant.common import (
    FIXTURES,
    MISTRALRS_EXACT,
    decode,
    joined,
    load_mistralrs_sample,
    pack,
    relative_error,
    unpack,
)
from uqff.quant.dtypes import BF16
from uqff.quant.types import TYPES

pytestmark = pytest.mark.usefixtures("variant")

# The relative RMSE of mistral.rs on the source, which is Student's t with 5 degrees of freedom.
MISTRALRS_ERROR = {
    "q4_0": 0.108,
    "q4_1": 0.0899,
    "q5_0": 0.0537,
    "q5_1": 0.0435,
    "q8_0": 0.00676,
    "q8_1": 0.00676,
    "q2k": 0.315,
    "q3k": 0.177,
    "q4k": 0.086,
    "q5k": 0.0428,
    "q6k": 0.0219,
    "q8k": 0.011,
    "hqq4": 0.106,
    "hqq8": 0.00622,
    "fp8": 0.0268,
    "afq2": 0.553,
    "afq3": 0.236,
    "afq4": 0.11,
    "afq6": 0.0262,
    "afq8": 0.00649,
    "f8q8": 0.0271,
    "mxfp4": 0.209,
}
SAVING = {"mxfp4": 0.3, "f8q8": 0.7} | {f"afq{bits}": 0.05 for bits in (2, 3, 4, 6, 8)}
DIGESTS = json.loads((FIXTURES / "decoded-by-gguf.json").read_text())


def error_of(name, parts, source):
    values = unpack(source, BF16)
    return relative_error(decode(TYPES[name], parts, values.size), values)


def test_the_types_are_those_of_mistralrs_in_its_order():
    assert [(name, codec.name) for name, codec in TYPES.items()] == [
        (name, name) for name in MISTRALRS_ERROR
    ]


@pytest.mark.parametrize("name", TYPES)
def test_the_bytes_of_mistralrs_decode_close_to_their_source(name):
    source, parts = load_mistralrs_sample("k_proj", name)
    sizes = {key: part.nbytes for key, part in TYPES[name].parts((64, 256)).items()}
    assert sizes == {key: part.size for key, part in parts.items()}
    assert error_of(name, parts, source) == pytest.approx(MISTRALRS_ERROR[name], rel=0.06)


@pytest.mark.parametrize("name", TYPES)
def test_the_stated_error_leaves_room_for_that_of_mistralrs(name):
    source, parts = load_mistralrs_sample("k_proj", name)
    assert 1.5 < TYPES[name].max_relative_error / error_of(name, parts, source) < 5


@pytest.mark.parametrize("name", DIGESTS)
def test_ggml_types_decode_to_the_bits_of_the_gguf_package(name):
    values = decode(TYPES[name], load_mistralrs_sample("k_proj", name)[1], 64 * 256)
    assert hashlib.sha256(pack(values)).hexdigest() == DIGESTS[name]


@pytest.mark.parametrize("file", ["k_proj", "edges"])
@pytest.mark.parametrize("name", MISTRALRS_EXACT)
def test_simple_types_give_the_bytes_of_mistralrs(name, file):
    source, parts = load_mistralrs_sample(file, name)
    assert joined(TYPES[name].encode(source, BF16)) == joined(parts)


@pytest.mark.parametrize("name", [name for name in TYPES if name not in MISTRALRS_EXACT])
def test_searched_types_come_closer_than_mistralrs(name):
    source, parts = load_mistralrs_sample("k_proj", name)
    ours = error_of(name, TYPES[name].encode(source, BF16), source)
    assert ours < (1 - SAVING.get(name, 0.01)) * error_of(name, parts, source)

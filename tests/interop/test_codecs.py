"""The codecs beside ggml and the gguf package, on a real model's weights."""

import numpy as np
import pytest

from benchmarks._ggml import CODES, Library
from tests.peers import need, program, smollm2
from tests.quant.common import decode, pack, relative_error, round_trip, unpack
from uqff.quant import kernels
from uqff.quant.codec import MAIN
from uqff.quant.dtypes import BF16, F32
from uqff.quant.types import ENCODED_TYPES, TYPES

pytestmark = pytest.mark.peer

SIMPLE = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
K_TYPES = ["q2k", "q3k", "q4k", "q5k", "q6k"]


@pytest.fixture(scope="module")
def weight():
    entries = dict(need("safetensors").deserialize((smollm2() / "model.safetensors").read_bytes()))
    entry = entries["model.layers.15.mlp.down_proj.weight"]
    return unpack(np.frombuffer(entry["data"], np.uint8), BF16).reshape(entry["shape"])[:192]


@pytest.fixture(scope="module")
def ggml():
    program("llama-quantize")
    return Library()


@pytest.mark.parametrize("variant", kernels.list_variants())
@pytest.mark.parametrize("name", SIMPLE + K_TYPES)
def test_any_bytes_decode_as_in_the_gguf_package(name, variant, monkeypatch):
    monkeypatch.setenv("UQFF_KERNELS", variant)
    gguf, codec = need("gguf"), TYPES[name]
    blocks = np.random.default_rng(0).integers(0, 256, 500 * codec.block_nbytes, np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType(codec.code))
    found, nan = decode(codec, {MAIN: blocks}, expected.size), np.isnan(expected)
    assert np.array_equal(np.isnan(found), nan)
    assert found[~nan].tobytes() == expected[~nan].tobytes()


@pytest.mark.parametrize("name", SIMPLE)
def test_simple_types_give_ggmls_bytes(name, weight, ggml):
    assert np.array_equal(TYPES[name].encode(pack(weight), F32)[MAIN], ggml.quantize(name, weight))


@pytest.mark.parametrize("name", K_TYPES)
def test_ggml_reads_our_k_blocks_closer_to_the_source_than_its_own(name, weight, ggml):
    ours, theirs = TYPES[name].encode(pack(weight), F32)[MAIN], ggml.quantize(name, weight)
    errors = [
        relative_error(ggml.dequantize(name, blocks, weight.shape), weight)
        for blocks in (ours, theirs)
    ]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("name", CODES)
def test_with_importance_we_come_closer_than_ggml(name, weight, ggml):
    importance = np.exp(np.random.default_rng(0).normal(0, 1.5, weight.shape[1])).astype(np.float32)
    ours = round_trip(ENCODED_TYPES[name], weight, importance=importance)
    theirs = ggml.dequantize(name, ggml.quantize(name, weight, importance), weight.shape)
    assert relative_error(ours, weight, importance) < relative_error(theirs, weight, importance)


def test_ggml_reads_the_same_numbers_from_our_mxfp4(weight, ggml):
    parts = TYPES["mxfp4"].encode(pack(weight), F32)
    codes = np.stack([parts[MAIN] & 15, parts[MAIN] >> 4], axis=1).reshape(-1, 32)
    blocks = np.hstack([parts["scales"][:, None], codes[:, :16] | codes[:, 16:] << 4])
    assert np.array_equal(
        ggml.dequantize("mxfp4", blocks, (weight.size,)), decode(TYPES["mxfp4"], parts, weight.size)
    )

"""Helpers that the tests of the codecs share.

They convert floats through ml_dtypes, so that they do not lean on the code under test.
"""

from pathlib import Path

import ml_dtypes
import numpy as np

from uqff.quant.afq import Afq
from uqff.quant.dtypes import BF16, F16, F32
from uqff.quant.hqq import Hqq
from uqff.quant.types import ENCODED_TYPES

FIXTURES = Path(__file__).parents[2] / "fixtures" / "codecs"
NUMPY = {F32: np.float32, F16: np.float16, BF16: ml_dtypes.bfloat16}

MISTRALRS_EXACT = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q8_1", "q8k", "fp8")
WEIGHTED = [name for name in ENCODED_TYPES if name not in ("hqq4", "hqq8", "fp8")]
CODECS = ENCODED_TYPES | {
    "afq3-32-bf16": Afq(3, 32, BF16),
    "afq6-128-f16": Afq(6, 128, F16),
    "hqq1": Hqq(1),
    "hqq2-16-bf16": Hqq(2, 16, BF16),
    "hqq3": Hqq(3),
    "hqq4-32-f16": Hqq(4, 32, F16),
    "hqq4-512": Hqq(4, 512),
}


def pack(values, dtype=F32):
    """Return the values as little-endian bytes of `dtype`."""
    array = np.ascontiguousarray(values, np.float32).astype(NUMPY[dtype])
    words = array.reshape(-1).view(f"u{dtype.word_nbytes}")
    return words.astype(f"<u{dtype.word_nbytes}").view(np.uint8)


def unpack(data, dtype=F32):
    """Return little-endian bytes of `dtype` as float32 values."""
    words = data.view(f"<u{dtype.word_nbytes}").astype(f"u{dtype.word_nbytes}")
    return words.view(NUMPY[dtype]).astype(np.float32)


def decode(codec, parts, count, dtype=F32):
    out = np.empty(dtype.nbytes(count), np.uint8)
    codec.decode(parts, out, dtype)
    return unpack(out, dtype)


def round_trip(codec, values, **options):
    parts = codec.encode(pack(values), F32, **options)
    return decode(codec, parts, values.size).reshape(values.shape)


def joined(parts):
    return b"".join(part.tobytes() for part in parts.values())


def relative_error(found, source, importance=1.0):
    found, source = found.astype(np.float64), source.astype(np.float64)
    return np.sqrt((importance * (found - source) ** 2).sum() / (importance * source**2).sum())


def load_mistralrs_sample(file, name):
    """Return BF16 source bytes, and the parts that mistral.rs made of them."""
    with np.load(FIXTURES / f"{file}.npz") as arrays:
        parts = {key.partition(".")[2]: arrays[key] for key in arrays if key.startswith(f"{name}.")}
        return arrays["source"], parts


def weights(count, seed=0):
    return (np.random.default_rng(seed).standard_t(5, count) / 50).astype(np.float32)


def misaligned(data):
    spare = np.empty(data.size + 1, np.uint8)
    spare[1:] = data
    return spare[1:]

"""The C kernels against numpy, and their own guards."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.quant import digests
from tests.quant.common import CODECS, joined, misaligned, pack, weights
from uqff.errors import InvalidError
from uqff.quant import floats, kernels, searches
from uqff.quant.dtypes import BF16, F16, F32
from uqff.quant.kernels import make_format
from uqff.quant.revision import ENCODER_REVISION
from uqff.quant.types import ENCODED_TYPES

NATIVE = kernels.list_variants()[:-1]
needs_native = pytest.mark.skipif(not NATIVE, reason="the C kernels are not built")


def in_each_variant(monkeypatch, function):
    results = {}
    for variant in kernels.list_variants():
        monkeypatch.setenv("UQFF_KERNELS", variant)
        try:
            results[variant] = function()
        except InvalidError as error:
            results[variant] = error.rule
    return results


def awkward_values():
    """Runs of 256: ordinary, tiny, one-sided, sparse, constant, and full of ties."""
    rng = np.random.default_rng(0)
    x = weights(22 * 256).reshape(22, 256)
    x[:6] *= np.array([1e-2, 1e-4, 1e-6, 1e-18, 1e-36, 1e-41], np.float32)[:, None]
    x[6], x[7], x[8], x[9] = np.abs(x[6]), -np.abs(x[7]), x[8] + 3, x[9] - 3
    x[10] *= rng.random(256) < 0.1
    x[11] *= 0
    x[12] = np.repeat(x[12, :16], 16)
    x[13], x[14] = rng.integers(-2, 3, 256) / 2, rng.integers(-255, 256, 256) / 128
    x[15, ::37] = 90
    x[16] *= np.repeat(10 ** rng.uniform(-4, 1, 16), 16)
    return x


def test_ci_has_the_kernels():
    if not os.environ.get("CI") or os.environ.get("UQFF_KERNELS") == "numpy":
        pytest.skip("the kernels are optional for users")
    assert "baseline" in NATIVE


@needs_native
@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=lambda dtype: dtype.name)
def test_every_variant_encodes_to_the_same_bytes(name, dtype, monkeypatch):
    codec = CODECS[name]
    # One block is left out, so that the last vector is not full.
    values = awkward_values().reshape(-1, codec.block_size)[1:]
    data = misaligned(pack(values.T if codec.interleaved else values, dtype))
    importance = np.exp(np.random.default_rng(1).normal(0, 4, 768)).astype(np.float32)
    importance[::5] = importance[32:64] = 0
    for options in ({}, {"importance": importance})[: 1 + codec.takes_importance]:
        found = in_each_variant(
            monkeypatch, lambda options=options: joined(codec.encode(data, dtype, **options))
        )
        assert isinstance(found["numpy"], bytes)
        assert [variant for variant in found if found[variant] != found["numpy"]] == []


@needs_native
@pytest.mark.parametrize("name", CODECS)
def test_every_variant_decodes_any_bytes_alike(name, monkeypatch):
    codec, rng = CODECS[name], np.random.default_rng(0)
    layout = codec.parts((43, codec.block_size))
    parts = {
        key: misaligned(rng.integers(0, 256, part.nbytes, np.uint8)) for key, part in layout.items()
    }

    def decoded(dtype):
        out = misaligned(np.zeros(dtype.nbytes(43 * codec.block_size), np.uint8))
        codec.decode(parts, out, dtype)
        values = floats.widen(out, dtype)
        # Processors differ in the bits of a new NaN.
        return np.where(np.isnan(values), np.float32("nan"), values).tobytes()

    found = in_each_variant(monkeypatch, lambda: [decoded(dtype) for dtype in (F32, F16, BF16)])
    assert [variant for variant in found if found[variant] != found["numpy"]] == []


@pytest.mark.parametrize("name", ["q4_1", "q6k", "afq3", "hqq4", "fp8"])
def test_numpys_own_chunks_do_not_change_the_bytes(name, monkeypatch):
    codec, data = CODECS[name], pack(weights(floats.CHUNK + 256))
    importance = np.linspace(1, 9, 768, dtype=np.float32) if name == "q6k" else None

    def both_ways():
        parts, out = codec.encode(data, F32, importance=importance), np.empty_like(data)
        codec.decode(parts, out, F32)
        return joined(parts), out.tobytes()

    found = in_each_variant(monkeypatch, both_ways)
    monkeypatch.setattr(floats, "split_range", lambda count, step=0: [(0, count)])
    assert set(found.values()) == {both_ways()}


def test_the_variable_forces_a_variant_and_refuses_an_unknown_one(monkeypatch):
    assert in_each_variant(monkeypatch, kernels.choose_variant) == {
        name: name for name in kernels.list_variants()
    }
    monkeypatch.setenv("UQFF_KERNELS", "avx9")
    with pytest.raises(ValueError, match=r"runs only .*numpy"):
        kernels.choose_variant()


def test_without_the_extension_numpy_takes_over_and_ml_dtypes_stays_unloaded():
    script = """
import sys
sys.modules["uqff.quant.kernels._native"] = None
import numpy as np
from uqff.quant import dtypes, floats, kernels, types
parts = types.ENCODED_TYPES["fp8"].encode(np.zeros(64, np.uint8), dtypes.BF16)
floats.cast(parts["blocks"], dtypes.F8_E4M3, dtypes.BF16)
print(kernels.choose_variant(), "ml_dtypes" in sys.modules)
"""
    env = os.environ | {"UQFF_KERNELS": ""}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert printed.split() == ["numpy", "False"]


def zeros(nbytes):
    return np.zeros(nbytes, np.uint8)


Q8_0, NONE = make_format("q8_0", 8, 32), searches.NO_WEIGHTS


@needs_native
@pytest.mark.parametrize(
    "call",
    [
        ("cast", zeros(8), 0, zeros(2), 1),
        ("cast", zeros(8), 4, zeros(4), 1),
        ("peak", zeros(7), 0),
        ("decode", Q8_0, zeros(128), 0, zeros(33)),
        ("decode", Q8_0, zeros(130), 0, zeros(34)),
        ("decode", Q8_0._replace(block_size=16), zeros(64), 0, zeros(34)),
        ("decode", make_format("mxfp4", 4, 32), zeros(128), 0, zeros(16)),
        ("decode", make_format("afq", 5, 32), zeros(128), 0, zeros(20), zeros(4), zeros(4)),
        ("decode", make_format("q9", 8, 32), zeros(128), 0, zeros(34)),
        ("encode", Q8_0, zeros(128), 0, NONE, NONE, NONE, NONE, zeros(33)),
        ("encode", Q8_0, zeros(128), 0, zeros(64), NONE, NONE, NONE, zeros(34)),
        ("encode", Q8_0, zeros(128), 0, NONE, zeros(8 * 65), NONE, NONE, zeros(34)),
        (
            "encode",
            make_format("hqq", 8, 512),
            zeros(2048),
            0,
            NONE,
            NONE,
            NONE,
            NONE,
            zeros(512),
            zeros(4),
            zeros(4),
        ),
        ("decode_hqq", 3, 0, zeros(8), 0, zeros(2), zeros(8), zeros(8)),
        ("decode_hqq", 4, 32, zeros(8), 0, zeros(2), zeros(8), zeros(8)),
    ],
)
def test_the_extension_checks_sizes_and_formats_itself(call, monkeypatch):
    monkeypatch.setenv("UQFF_KERNELS", NATIVE[0])
    with pytest.raises(ValueError, match=r"wrong size|no such|too many"):
        kernels.run(*call)


RECORD = json.loads(digests.RECORD.read_text("utf-8"))


@pytest.mark.parametrize("name", ENCODED_TYPES)
def test_every_machine_writes_the_same_bytes(name, variant):
    assert digests.hash_encodings(name) == RECORD["digests"][name]


def test_other_bytes_are_not_recorded_under_the_same_revision(tmp_path):
    assert RECORD["revision"] == ENCODER_REVISION
    record = tmp_path / "record.json"
    record.write_text(json.dumps({**RECORD, "digests": {"q4k": "00000000"}}), "utf-8")
    with pytest.raises(SystemExit, match="q4k have changed; raise ENCODER_REVISION"):
        digests.update_record(record)

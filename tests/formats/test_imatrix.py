"""Importance matrices, from the file to the layer."""

import struct

import numpy as np
import pytest

import uqff
from tests.support import REAL, TINY, weights
from uqff.architectures.classifier import Classifier
from uqff.conformance.cases.imatrix import pack_cimatrix, pack_legacy
from uqff.formats.imatrix import read_imatrix
from uqff.jobs.importance import ImportanceMatrix
from uqff.storage.buffers import as_bytes
from uqff.storage.source import MemorySource

FOLDER = REAL / "llama.cpp-9222"
DOWN = "model.layers.1.mlp.down_proj"


def entries(content):
    return read_imatrix(MemorySource(as_bytes(content)))


def real_weights(name):
    """Found by searching the legacy file."""
    content = (FOLDER / "imatrix.dat").read_bytes()
    at = content.index(name.encode()) + len(name)
    calls, count = struct.unpack_from("<ii", content, at)
    return np.frombuffer(content, "<f4", count, at + 8) / calls


@pytest.mark.parametrize("form", ["dat", "gguf"])
def test_both_real_forms_give_the_same_weights(form):
    found = entries((FOLDER / f"imatrix.{form}").read_bytes())
    assert len(found) == 14
    for name, read in found.items():
        np.testing.assert_allclose(read(), real_weights(name), rtol=1e-6)


@pytest.mark.parametrize("to", ["uqff", "gguf"])
@pytest.mark.parametrize("type", ["q4k", "q4_0", "mxfp4"])
def test_a_real_matrix_lowers_the_weighted_error(type, to, tmp_path):
    result = uqff.quantize(TINY, tmp_path / "guided", type, to=to, imatrix=FOLDER / "imatrix.gguf")
    assert {layer.name for layer in result.layers if not layer.importance} == {
        "lm_head",
        "model.embed_tokens",
    }
    uqff.quantize(TINY, tmp_path / "plain", type, to=to)
    name, importance = f"{DOWN}.weight", real_weights("blk.1.ffn_down.weight")
    guided, plain = (
        (uqff.load(tmp_path / at)[name] - weights()[name]) ** 2 @ importance
        for at in ("guided", "plain")
    )
    assert guided.sum() < plain.sum()


def find_entry(matrix, key):
    return matrix.read_entry(key, Classifier().find_place(key))


@pytest.mark.parametrize(
    ("key", "name"),
    [
        (DOWN, DOWN),
        ("lm_head", "output.weight"),
        ("language_model.lm_head", "output.weight"),
        ("language_model.model.layers.3.self_attn.o_proj", "blk.3.attn_output.weight"),
        ("layers.3.self_attn.v_proj", "blk.3.attn_qkv.weight"),
        ("model.layers.3.mlp.gate_up_proj", "blk.3.ffn_gate.weight"),
        ("model.layers.3.mlp.experts.up_proj", "blk.3.ffn_up_exps.weight"),
        ("model.layers.3.block_sparse_moe.experts.gate_proj", "blk.3.ffn_gate_up_exps.weight"),
        ("model.layers.3.block_sparse_moe.gate", "blk.3.ffn_gate_inp.weight"),
        ("model.layers.3.mlp.shared_experts.down_proj", "blk.3.ffn_down_shexp.weight"),
        ("model.layers.3.self_attn.kv_a_proj_with_mqa", "blk.3.attn_kv_a_mqa.weight"),
    ],
)
def test_a_layer_finds_its_entry_and_no_other_does(key, name):
    matrix = ImportanceMatrix("m", entries(pack_cimatrix(name, [2.0])))
    assert find_entry(matrix, key).tolist() == [2.0]
    assert (
        find_entry(matrix, f"vision_tower.vision_model.encoder.{key.removeprefix('model.')}")
        is None
    )
    assert find_entry(matrix, "model.layers.4.self_attn.v_proj") is None


@pytest.mark.parametrize("values", [[1.0] * 128, [1.0] * 255 + [-1.0], [float("nan")] * 256])
def test_an_entry_that_does_not_fit_is_refused(values, tmp_path):
    with pytest.raises(uqff.InvalidError, match=DOWN) as caught:
        uqff.quantize(
            TINY,
            tmp_path / "out",
            "q4k",
            imatrix=pack_legacy([("blk.1.ffn_down.weight", 1, values)]),
        )
    assert caught.value.rule == "imatrix-fits"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (bytes(1 << 20), "zeros"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS"),
        (b"Some calibration text, given by mistake.", "no importance matrix"),
        ((TINY / "model.safetensors").read_bytes(), "no importance matrix"),
    ],
    ids=["empty", "zeros", "pointer", "text", "safetensors"],
)
def test_other_files_are_told_for_what_they_are(content, cause):
    with pytest.raises(uqff.MalformedError, match=cause):
        entries(content)

"""The container and importance matrices, against gguf-py and llama.cpp's tools."""

import numpy as np
import pytest

import uqff
from tests.interop import llama_cpp
from tests.peers import need
from tests.support import TINY, relative_rmse, weights

pytestmark = pytest.mark.peer

DECODED_BY_GGUF = [
    "IQ2_XXS",
    "IQ2_XS",
    "IQ2_S",
    "IQ3_XXS",
    "IQ3_S",
    "IQ1_S",
    "IQ1_M",
    "IQ4_NL",
    "IQ4_XS",
]
DECODED_BY_GGUF += ["TQ1_0", "TQ2_0", "NVFP4"]


def written_by_gguf_py(path, tensors, **options):
    gguf = need("gguf")
    writer = gguf.GGUFWriter(path, "other", **options)
    writer.add_array("numbers", [3, -4, 70000])
    writer.add_array("texts", ["a", "", "é"])
    writer.add_float64("real", 0.1)
    for name, (data, type) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", [*DECODED_BY_GGUF, "MXFP4"])
def test_types_that_uqff_lacks_decode_as_in_gguf_py_and_are_copied(name, tmp_path):
    gguf = need("gguf")
    type = gguf.GGMLQuantizationType[name]
    blocks = np.random.default_rng(0).integers(
        2, 120, (3, 2 * gguf.GGML_QUANT_SIZES[type][1]), np.uint8
    )
    path = written_by_gguf_py(tmp_path / "in.gguf", {"blk.0.attn_q.weight": (blocks, type)})
    with uqff.open(path) as model:
        tensor = model["blk.0.attn_q.weight"]
        assert tensor.type == name.lower()
        np.testing.assert_array_equal(tensor.numpy(), gguf.dequantize(blocks, type))
        np.testing.assert_array_equal(tensor[1:, 5:40], gguf.dequantize(blocks, type)[1:, 5:40])
    uqff.convert(path, tmp_path / "out.gguf")
    (copied,) = gguf.GGUFReader(tmp_path / "out.gguf").tensors
    assert (copied.tensor_type, copied.data.tobytes()) == (type, blocks.tobytes())


def test_a_type_that_gguf_py_cannot_decode_is_unsupported(tmp_path):
    blocks = np.zeros((1, 18), np.uint8), need("gguf").GGMLQuantizationType.Q1_0
    with uqff.open(written_by_gguf_py(tmp_path / "in.gguf", {"a": blocks})) as model:
        assert model["a"].shape == (1, 128)
        with pytest.raises(uqff.UnsupportedError, match="cannot decode q1_0"):
            model["a"].numpy()


def test_a_file_that_gguf_py_made_big_endian_comes_back_to_the_same_bytes(tmp_path, monkeypatch):
    uqff.quantize(
        TINY, little := tmp_path / "little.gguf", "q4k", pin={"q_proj": "q8_0", "o_proj": "q4_0"}
    )
    (big := tmp_path / "big.gguf").write_bytes(little.read_bytes())
    monkeypatch.setattr("sys.argv", ["", str(big), "big"])
    monkeypatch.setattr("builtins.input", lambda *_: "YES")
    need("gguf.scripts.gguf_convert_endian").main()
    assert big.read_bytes()[4:8] == b"\0\0\0\3"
    uqff.convert(big, tmp_path / "again.gguf")
    assert (tmp_path / "again.gguf").read_bytes() == little.read_bytes()


def test_keys_are_those_that_gguf_py_wrote(tmp_path):
    with uqff.open(written_by_gguf_py(tmp_path / "keys.gguf", {})) as model:
        expected = {"numbers": [3, -4, 70000], "texts": ["a", "", "é"], "real": 0.1}
        assert model.metadata == {"general.architecture": "other", **expected}


def test_llama_cpp_merges_our_parts_and_we_read_the_result(tmp_path):
    uqff.convert(TINY, tmp_path / "model.gguf", max_shard_size="600kB")
    llama_cpp.run(
        "llama-gguf-split", "--merge", min(tmp_path.glob("model-*")), tmp_path / "merged.gguf"
    )
    found = uqff.load(tmp_path / "merged.gguf", dtype="f32")
    np.testing.assert_equal(found, weights())


@pytest.mark.parametrize("name", ["llama", "phi3", "qwen3_moe", "mixtral"])
def test_a_matrix_from_llama_imatrix_guides_every_layer(name, tmp_path):
    uqff.make_model(source := tmp_path / "source", name, intermediate_size=256)
    uqff.convert(source, model := tmp_path / "model.gguf")
    (text := tmp_path / "text.txt").write_text(llama_cpp.MIXED_TEXT * 3, encoding="utf-8")
    common = (
        "-m",
        model,
        "-f",
        text,
        "-c",
        128,
        "-b",
        128,
        "--chunks",
        4,
        "--no-ppl",
        "-t",
        1,
        "--process-output",
    )
    for form in ("gguf", "dat"):
        llama_cpp.run(
            "llama-imatrix", *common, "--output-format", form, "-o", tmp_path / f"imatrix.{form}"
        )
        layers = uqff.quantize(
            source, tmp_path / f"{form}.gguf", "q3k", imatrix=tmp_path / f"imatrix.{form}"
        ).layers
        assert [layer.name for layer in layers if not layer.importance] == ["model.embed_tokens"]
    uqff.quantize(source, tmp_path / "plain.gguf", "q3k")
    exact = llama_cpp.logits(model, llama_cpp.MIXED_TEXT)[1]
    if name == "llama":  # elsewhere a flipped choice of experts would drown the difference
        guided, plain = (
            llama_cpp.logits(tmp_path / f, llama_cpp.MIXED_TEXT)[1]
            for f in ("gguf.gguf", "plain.gguf")
        )
        assert relative_rmse(guided, exact) < relative_rmse(plain, exact)

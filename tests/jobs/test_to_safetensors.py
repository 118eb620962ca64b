import hashlib
import json
import os

import numpy as np
import pytest

import uqff
from tests.support import (
    REAL,
    TINY,
    checkpoint,
    copy,
    f32,
    floats,
    hashes,
    pack,
    relative_rmse,
    unpack,
    weights,
)

THREE = ("F32", [1], f32([3])[2])


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_resharding_and_merging_keep_bytes_metadata_and_assets(tmp_path):
    source, out = copy(TINY, tmp_path / "source"), tmp_path / "out"
    entries = unpack(TINY / "model.safetensors")[0]
    (source / "model.safetensors").write_bytes(pack(entries, {"k": "v", "uqff.digests": "stale"}))
    uqff.convert(source, out, "safetensors", max_shard_size="500KB")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": sum(len(entry[2]) for entry in entries.values())}
    assert {
        name: unpack(out / shard)[0][name] for name, shard in index["weight_map"].items()
    } == entries

    index["metadata"]["from the index"] = "yes"
    (out / "model.safetensors.index.json").write_text(json.dumps(index))
    (out / "notes.txt").write_text("not ours")
    with pytest.raises(FileExistsError):
        uqff.convert(out, out, "safetensors")
    uqff.convert(out, out, "safetensors", force=True)
    assert set(os.listdir(out)) == {*os.listdir(TINY), "notes.txt"}
    merged, metadata = unpack(out / "model.safetensors")
    assert merged == entries
    assert json.loads(metadata.pop("uqff.digests")) == {
        n: hashlib.sha256(e[2]).hexdigest() for n, e in entries.items()
    }
    assert metadata.pop("uqff.producer").startswith("uqff ")
    assert metadata == {"format": "pt", "k": "v", "from the index": "yes"}
    assert config_of(out) == config_of(TINY)
    assert hashes(out)["tokenizer.json"] == hashes(TINY)["tokenizer.json"]


def test_a_misaligned_file_is_realigned(tmp_path):
    uqff.convert(REAL / "safetensors-0.2.8/misaligned.safetensors", tmp_path / "m.safetensors")
    assert (
        unpack(tmp_path / "m.safetensors")[0]
        == unpack(REAL / "safetensors-0.2.8/expected.safetensors")[0]
    )
    assert all(
        t.offset % t.numpy().itemsize == 0 for t in uqff.open(tmp_path / "m.safetensors").values()
    )


def test_only_floats_are_cast_and_the_config_follows(tmp_path):
    entries = {"w": f32([1.5, -2]), "n": ("I32", [1], b"\1\2\3\4")}
    source = checkpoint(tmp_path / "source", entries, text_config={"dtype": "float32"})
    uqff.convert(source, tmp_path / "out", "safetensors", dtype="f16")
    assert unpack(tmp_path / "out/model.safetensors")[0] == entries | {
        "w": ("F16", [2], b"\x00\x3e\x00\xc0")
    }
    assert config_of(tmp_path / "out") == config_of(TINY) | {
        "torch_dtype": "float16",
        "text_config": {"dtype": "float16"},
    }


def test_a_cast_that_overflows_writes_nothing(tmp_path):
    with pytest.raises(uqff.InvalidError, match="outside the range"):
        uqff.convert(pack({"w": f32([1e6])}), tmp_path / "m.safetensors", dtype="f16")
    assert os.listdir(tmp_path) == []


def test_fp8_with_scales_is_kept_or_decoded(tmp_path):
    entries = {"a.weight": ("F8_E4M3", [1, 2], b"\x38\xc0"), "a.weight_scale": THREE}
    source = checkpoint(tmp_path / "source", entries, quantization_config={"quant_method": "fp8"})
    uqff.convert(source, tmp_path / "kept", "safetensors")
    assert (unpack(tmp_path / "kept/model.safetensors")[0], config_of(tmp_path / "kept")) == (
        entries,
        config_of(source),
    )
    result = uqff.convert(source, tmp_path / "decoded", "safetensors", dtype="f32")
    assert {name: w.tolist() for name, w in weights(tmp_path / "decoded").items()} == {
        "a.weight": [[3, -6]]
    }
    assert [entry.name for entry in result.dropped] == ["a.weight_scale"]
    assert "quantization_config" not in config_of(tmp_path / "decoded")


def test_other_methods_are_resharded_but_not_cast(tmp_path):
    entries = {"a.qweight": ("I32", [1], b"\1\2\3\4"), "a.scales": THREE}
    source = checkpoint(tmp_path / "source", entries, quantization_config={"quant_method": "gptq"})
    uqff.convert(source, tmp_path / "m.safetensors")
    assert unpack(tmp_path / "m.safetensors")[0] == entries
    with pytest.raises(uqff.UnsupportedError, match="gptq"):
        uqff.convert(source, tmp_path / "cast.safetensors", dtype="f16")


@pytest.mark.parametrize("export", ["mistralrs-0.3.2/mixed", "mistralrs-0.9.5/q4k"])
def test_uqff_decodes_to_bf16_near_the_source(export, tmp_path):
    uqff.convert(REAL / export, tmp_path, "safetensors")
    entries, original = unpack(tmp_path / "model.safetensors")[0], weights()
    assert {name: entry[0] for name, entry in entries.items()} == dict.fromkeys(original, "BF16")
    assert (
        np.max([relative_rmse(floats(entries[name]), original[name]) for name in original]) < 0.15
    )
    assert config_of(tmp_path)["torch_dtype"] == "bfloat16"


def test_an_export_is_not_displaced(tmp_path):
    export = copy(REAL / "mistralrs-0.9.5/q4k", tmp_path / "export")
    with pytest.raises(FileExistsError, match="UQFF export"):
        uqff.convert(export, export, "safetensors", force=True)


def test_an_indexs_numbers_and_sentencepiece_models_carry_over(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    source.mkdir()
    (source / "part.safetensors").write_bytes(pack({"a": THREE, "b": THREE}))
    index = {
        "metadata": {"total_parameters": 2, "total_size": 0},
        "weight_map": dict.fromkeys("ab", "part.safetensors"),
    }
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    (source / "spiece.model").write_bytes(b"\xff\0")
    uqff.convert(source, out, "safetensors", max_shard_size=4)
    written = json.loads((out / "model.safetensors.index.json").read_text())
    assert written["metadata"] == {"total_parameters": 2, "total_size": 8}
    assert (out / "spiece.model").read_bytes() == b"\xff\0"


def test_a_mistral_rs_export_of_a_gguf_leaves_transformers_nothing_to_assume(tmp_path):
    source = copy(REAL / "mistralrs-0.9.5" / "q4k", tmp_path / "source")
    (source / "config.json").write_text(
        json.dumps(config_of(source) | {"_mistralrs_qk_rope_layout": "half_split"})
    )
    (source / "tokenizer_config.json").write_text(
        '{"tokenizer_class": null, "truncation_size": null}'
    )
    uqff.convert(source, out := tmp_path / "out", "safetensors")
    assert config_of(out)["pad_token_id"] is None
    assert json.loads((out / "tokenizer_config.json").read_text()) == {
        "tokenizer_class": "PreTrainedTokenizerFast"
    }

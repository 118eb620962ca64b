"""Named mixes: their names, pins on top, and the encoding that variants share.

tests/interop/test_mixes.py holds their types to those of llama-quantize.
"""

import io
from collections import Counter

import numpy as np
import pytest

import uqff
from tests.support import REAL, TINY, checkpoint, copy, f32, hashes, relative_rmse, weights
from uqff.jobs.naming import derive_name
from uqff.quant.blockwise import Blockwise

SAMPLES = REAL / "llama.cpp-9222"
IMATRIX = SAMPLES / "imatrix.gguf"


def read_types(source, **options):
    with uqff.open(source, **options) as model:
        return {name: tensor.type for name, tensor in model.items()}


def plan_types(source, output, **options):
    layers = uqff.quantize(source, output, dry_run=True, **options).layers
    return {layer.name.removeprefix("model.layers."): layer.type for layer in layers}


def test_q4_k_m_is_typed_and_labelled_as_the_file_that_llama_quantize_wrote(tmp_path):
    theirs = next(SAMPLES.glob("*00001-of*"))
    uqff.quantize(TINY, tmp_path, mix="q4_k_m", to="gguf")
    assert read_types(tmp_path / "tiny-llama-Q4_K_M.gguf") == read_types(theirs)
    assert uqff.inspect(tmp_path).metadata["general.file_type"] == 15


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"type": "Q4_K,Q3_K_m,fp16"}, ["model-q4k", "tiny-llama-Q3_K_M", "tiny-llama-F16"]),
        ({"mix": ["q4_k", "Q4_K_M, q8_0"]}, ["tiny-llama-Q4_K_M", "tiny-llama-Q8_0"]),
        ({"type": "iq4_xs,Q5_K_S", "name": "My Model"}, ["My Model-iq4_xs", "My Model-Q5_K_S"]),
    ],
)
def test_the_names_of_gguf_files(options, names, tmp_path):
    result = uqff.quantize(TINY, tmp_path, to="gguf", dry_run=True, **options)
    assert [file.name for file in result.files] == [f"{name}.gguf" for name in names]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("hf://org/Name-1.5B@main/sub", "Name-1.5B"),
        ("cache/models--org--Name--x/snapshots/0123/", "Name--x"),
        ("tuned/model-00001-of-00002.safetensors", "tuned"),
        ("tuned/model-bf16.gguf", "tuned"),
        ("tuned/F16.gguf", "tuned"),
        ("downloads/Qwen3-4B-BF16-00001-of-00002.gguf", "Qwen3-4B"),
        ("downloads/Name.Q4_K_M.GGUF", "Name"),
        ("https://example.org/a%2F..%3Fb/model.safetensors?key=1", "a-..-b"),
        (".hidden", "hidden"),
        ("/", "model"),
        (io.BytesIO(), "model"),
    ],
)
def test_the_default_name_is_that_of_the_source(source, name):
    assert derive_name(source) == name


def test_a_name_lets_a_weighted_export_stand_beside_a_plain_one(tmp_path):
    uqff.quantize(TINY, tmp_path, "q6k")
    uqff.quantize(TINY, tmp_path, "q6k", imatrix=IMATRIX, name="Weighted")
    uqff.quantize(TINY, tmp_path, mix="Q6_K")
    uqff.quantize(TINY, tmp_path, mix="Q2_K,BF16", name="two")
    uqff.convert(TINY, tmp_path, "uqff", name="dense")
    stems = {"q6k", "Weighted", "q6_k", "two-q2_k", "two-bf16", "dense"}
    assert {path.name for path in tmp_path.glob("*.uqff")} == {f"{stem}-0.uqff" for stem in stems}
    assert {variant.name for variant in uqff.inspect(tmp_path).variants} == stems
    assert read_types(tmp_path, variant="Q6_K")["lm_head.weight"] == "q6k"
    assert read_types(tmp_path, variant="q6k")["lm_head.weight"] == "q8_0"
    assert uqff.verify(tmp_path).findings == ()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a type"),
        ({"type": "q4k", "mix": "Q4_K_M"}, "only one of these"),
        ({"mix": "Q4_K_X"}, "unknown mix 'Q4_K_X'; choose from Q2_K"),
        ({"type": "iq4_xs"}, "only GGUF"),
        *(({"type": 8, "name": name}, "the name") for name in ("", "a/b", "..", "a\n", "é" * 101)),
    ],
)
def test_a_wrong_call_is_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        uqff.quantize(TINY, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_uqff_takes_the_nearest_types_for_the_rows(tmp_path):
    widths = {"up_proj": 256, "gate_proj": 96, "down_proj": 40}
    entries = {f"model.layers.0.mlp.{k}.weight": f32(np.ones((2, n))) for k, n in widths.items()}
    source = checkpoint(tmp_path / "source", entries)
    found = plan_types(source, tmp_path / "out", mix="IQ4_XS")
    assert found == {"0.mlp.up_proj": "q4k", "0.mlp.gate_proj": "q4_0", "0.mlp.down_proj": "f16"}


@pytest.mark.parametrize("type", ["q4_0", "q4_1", "q5_0", "q5_1"])
def test_a_mix_searches_for_scales_where_the_plain_type_follows_a_formula(type, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    uqff.quantize(TINY, tmp_path / "type.gguf", type)
    result = uqff.quantize(TINY, tmp_path / "mix.gguf", mix=type)
    by_formula, searched = (
        relative_rmse(uqff.load(tmp_path / file)[name], weights()[name])
        for file in ("type.gguf", "mix.gguf")
    )
    assert searched < 0.98 * by_formula
    assert {layer.importance for layer in result.layers} == {None}


@pytest.mark.parametrize("output", ["out", "out.gguf"])
def test_pins_apply_on_top_by_either_kind_of_name(output, tmp_path):
    plain = plan_types(TINY, tmp_path / output, mix="Q4_K_M")
    pins = {r"blk\.1\.attn_[qk]\.weight": "q8_0", "token_embd": "q3k", r"0\.mlp\.up": "bf16"}
    assert plan_types(TINY, tmp_path / output, mix="Q4_K_M", pin=pins) == plain | {
        "1.self_attn.q_proj": "q8_0",
        "1.self_attn.k_proj": "q8_0",
        "model.embed_tokens": "q3k",
        "0.mlp.up_proj": "bf16",
    }
    all_but_head = plan_types(TINY, tmp_path / output, mix="Q4_K_M", pin={"^(?!lm_head)": "q2k"})
    assert all_but_head == dict.fromkeys(plain, "q2k") | {"lm_head": "q6k"}


@pytest.mark.parametrize("imatrix", [None, IMATRIX])
@pytest.mark.parametrize("to", ["gguf", "uqff"])
def test_variants_encode_a_layer_once_and_equal_those_made_alone(
    to, imatrix, tmp_path, monkeypatch
):
    mixes, options = ["Q4_K_S", "Q4_K_M", "Q3_K_M"], {"to": to, "imatrix": imatrix}
    options["max_shard_size"] = "200kB"
    for mix in mixes:
        uqff.quantize(TINY, tmp_path / "alone", mix=mix, **options)

    encode, encoded_types = Blockwise.encode, []

    def count_and_encode(self, *arguments, **keywords):
        encoded_types.append(self.name)
        return encode(self, *arguments, **keywords)

    monkeypatch.setattr(Blockwise, "encode", count_and_encode)
    layers = uqff.quantize(TINY, tmp_path / "together", mix=mixes, **options).layers
    distinct = {(layer.name, layer.type) for layer in layers}
    assert len(distinct) < len(layers)
    assert Counter(encoded_types) == Counter(type for _, type in distinct)
    assert hashes(tmp_path / "together") == hashes(tmp_path / "alone")


def test_a_resumed_job_copies_from_the_files_that_were_finished(tmp_path, monkeypatch):
    options = {"mix": "Q5_K_M,Q5_K_S", "to": "gguf", "pin": {"v_proj|down_proj": "q5k"}}
    first_nbytes = uqff.quantize(TINY, tmp_path / "whole", **options).files[0].nbytes

    def interrupt(done, total):
        if done >= first_nbytes:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        uqff.quantize(TINY, tmp_path / "resumed", progress=interrupt, **options)
    monkeypatch.setattr(Blockwise, "encode", None)  # the two mixes are alike with this pin
    uqff.quantize(TINY, tmp_path / "resumed", **options)
    assert hashes(tmp_path / "resumed") == hashes(tmp_path / "whole")


def test_inspect_leaves_out_an_importance_matrix_and_takes_a_variant(tmp_path):
    folder = copy(SAMPLES, tmp_path / "folder")
    uqff.quantize(TINY, folder, mix="Q8_0", to="gguf")
    summary = uqff.inspect(folder)
    assert isinstance(summary, uqff.FolderSummary)
    assert [variant.types[0].name for variant in summary.variants] == ["q4k", "q8_0"]
    chosen = uqff.inspect(folder, variant="q8_0")
    assert chosen.nbytes == (folder / "tiny-llama-Q8_0.gguf").stat().st_size
    with pytest.raises(uqff.InvalidError, match="no model 'q5k'"):
        uqff.inspect(folder, variant="q5k")


def test_results_are_short_and_of_exported_classes_and_a_failed_verify_is_false(tmp_path):
    out = tmp_path / "out"
    results = [
        uqff.quantize(TINY, out, "q4k"),
        uqff.convert(TINY, tmp_path / "a.gguf"),
        uqff.diff(TINY, out),
        uqff.inspect(out),
        uqff.verify(out),
    ]
    for result in results:
        assert type(result) is getattr(uqff, type(result).__name__)
        text = repr(result).replace("\\\\", "\\")  # A repr doubles the separators of Windows.
        assert len(text.replace(str(tmp_path), "").replace(str(TINY), "")) < 300
    assert "layers=<16>" in repr(results[0])
    assert results[-1]
    (out / "q4k-0.uqff").write_bytes(b"cut")
    assert not uqff.verify(out)

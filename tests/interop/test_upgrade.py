"""Upgraded 0.x files in mistral.rs."""

import numpy as np
import pytest

import uqff
from tests.interop import mistral_rs
from tests.interop.closeness import NOISE, usual_distance
from tests.jobs.old_files import OLD, SMALL, entries, lose, sample_id
from tests.peers import need
from tests.support import REAL, TINY, f32, pack

pytestmark = pytest.mark.peer


def run(folder, **options):
    return mistral_rs.log_probabilities(mistral_rs.load(folder, **options))


@pytest.mark.parametrize("old", OLD, ids=sample_id)
def test_a_sample_upgrades_and_generates_from_its_own_weights(old, tmp_path):
    uqff.convert(old, tmp_path / "new", "uqff")
    uqff.convert(old, tmp_path / "dense", "safetensors", dtype="f32")
    model = mistral_rs.load(tmp_path / "new")
    assert mistral_rs.complete(model, mistral_rs.PROMPT)
    assert usual_distance(model, mistral_rs.runner(tmp_path / "dense")) < NOISE


def test_upgraded_ggml_blocks_are_those_of_mistral_rs(tmp_path):
    uqff.convert(REAL / "mistralrs-0.3.2/mixed", tmp_path / "new", "uqff")
    ours, theirs = (
        {
            name: entry
            for name, entry in entries(folder).items()
            if name.startswith("model.layers.0.")
        }
        for folder in (tmp_path / "new", mistral_rs.export(TINY, tmp_path / "theirs", "q4k"))
    )
    assert ours == theirs != {}


@pytest.mark.parametrize(
    "name", ["llama", "gemma", "gemma2", "gemma3_text", "starcoder2", "smollm3"]
)
def test_a_tied_model_keeps_its_dense_embedding_and_its_quantized_head(name, tmp_path):
    options = {"multimodal": name == "gemma3_text"}
    uqff.make_model(
        tmp_path / "old", name, "uqff-0", "afq2", config={"tie_word_embeddings": True}, **SMALL
    )
    uqff.convert(tmp_path / "old", tmp_path / "new", "uqff")
    uqff.make_model(tmp_path / "both", name, config={"tie_word_embeddings": False}, **SMALL)
    with uqff.open(tmp_path / "old") as old:
        (tmp_path / "both/model.safetensors").write_bytes(
            pack({key: f32(t.numpy("f32")) for key, t in old.items()})
        )
    expected = mistral_rs.log_probabilities(mistral_rs.runner(tmp_path / "both", **options))
    assert np.abs(run(tmp_path / "new", **options) - expected).max() < 0.02


@pytest.mark.parametrize(
    ("name", "lost"), [("phimoe", ".gate."), ("deepseek_v3", "e_score"), ("qwen3", "_norm")]
)
def test_a_broken_residual_runs_again_with_the_original(name, lost, tmp_path):
    uqff.make_model(tmp_path / "source", name, **SMALL)
    uqff.make_model(tmp_path / "old", name, "uqff-0", **SMALL)
    uqff.convert(tmp_path / "old", tmp_path / "whole", "uqff")
    lose(tmp_path / "old", lost)
    uqff.convert(tmp_path / "old", tmp_path / "mended", "uqff", original=tmp_path / "source")
    assert np.array_equal(run(tmp_path / "mended"), run(tmp_path / "whole"))


@pytest.mark.parametrize("type", ["hqq8", "fp8", "f8q8", "mxfp4", "afq8", "q8_1"])
@pytest.mark.filterwarnings("ignore:mistral.rs cannot load q8_1")
def test_experts_that_fall_back_run(type, tmp_path):
    uqff.make_model(tmp_path / "old", "mixtral", "uqff-0", type, experts=2, **SMALL)
    uqff.convert(tmp_path / "old", tmp_path / "new", "uqff", fallback="q8_0")
    uqff.convert(tmp_path / "old", tmp_path / "dense", "safetensors", dtype="f32")
    assert (
        usual_distance(mistral_rs.load(tmp_path / "new"), mistral_rs.runner(tmp_path / "dense"))
        < NOISE
    )


def test_the_dtype_option_lets_biases_run_in_16_bits(tmp_path):
    uqff.make_model(tmp_path / "old", "qwen2", "uqff-0", **SMALL)
    uqff.convert(tmp_path / "old", tmp_path / "wide", "uqff")
    with pytest.warns(uqff.UqffWarning, match="does not cast its f16 bias"):
        uqff.convert(tmp_path / "old", tmp_path / "narrow", "uqff", dtype="f16")
    found = run(tmp_path / "narrow", dtype=need("mistralrs").ModelDType.F16)
    assert np.abs(found - run(tmp_path / "wide")).max() < 0.1

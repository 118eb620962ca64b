"""Our exports and generated models of every architecture, in mistral.rs and in transformers."""

import numpy as np
import pytest

import uqff
from tests.interop import mistral_rs
from tests.interop.closeness import NOISE, usual_distance
from tests.peers import need
from tests.support import REAL, is_run_faithfully, unpack
from uqff.architectures.record_order import HISTORIES
from uqff.architectures.registry import list_examples
from uqff.quant.types import TYPES
from uqff.targets.mistralrs.types import UNLOADABLE

pytestmark = pytest.mark.peer

SMALL = {"hidden_size": 128, "intermediate_size": 192, "heads": 2}
# mistral.rs cannot load a dense checkpoint of GPT-OSS to compare with. See test_loaders.py.
RUNNABLE = [name for name in list_examples() if is_run_faithfully(name) and name != "gpt_oss"]
BROKEN_EXPORTS = ("glm4", "phi")


def options(name):
    return {"multimodal": name.startswith("gemma3")}


def run(folder, name="llama", **more):
    return mistral_rs.log_probabilities(mistral_rs.load(folder, **options(name), **more))


def run_dense(folder, name="llama"):
    return mistral_rs.log_probabilities(mistral_rs.runner(folder, **options(name)))


def in_transformers(folder):
    """Return the first token's distribution. No tensor may be missing or unexpected."""
    torch, transformers = need("torch"), need("transformers")
    model, notes = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(notes.values()), notes
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(folder)(
        mistral_rs.PROMPT, return_tensors="pt"
    ).input_ids
    with torch.no_grad():
        return model(ids).logits[0, -1].log_softmax(-1).numpy()


def distance(found, expected):
    return np.abs(found - expected).max()


@pytest.mark.parametrize("name", [name for name in RUNNABLE if name not in BROKEN_EXPORTS])
def test_our_export_is_that_of_mistral_rs(name, tmp_path):
    uqff.make_model(tmp_path / "source", name, **SMALL)
    uqff.quantize(tmp_path / "source", tmp_path / "ours", "q8_0")
    theirs = mistral_rs.export(tmp_path / "source", tmp_path / "theirs", "q8_0", **options(name))
    assert unpack(tmp_path / "ours/q8_0-0.uqff")[0] == unpack(theirs / "q8_0-0.uqff")[0]
    assert distance(run(tmp_path / "ours", name), run(theirs, name)) < 1e-5


def test_glm4_which_mistral_rs_cannot_export_runs_as_its_source(tmp_path):
    uqff.make_model(tmp_path / "source", "glm4", **SMALL)
    uqff.quantize(tmp_path / "source", tmp_path / "ours", "q8_0")
    assert distance(run(tmp_path / "ours"), run_dense(tmp_path / "source")) < NOISE


@pytest.mark.parametrize(
    ("type", "hidden", "stored"),
    [("hqq8", 128, "q8_0"), ("fp8", 128, "q8_0"), ("f8q8", 80, "bf16")],
)
def test_glm4_falls_back_where_mistral_rs_cannot_cut_its_fused_layer(
    type, hidden, stored, tmp_path
):
    uqff.make_model(tmp_path / "source", "glm4", **SMALL | {"hidden_size": hidden}, layers=1)
    result = uqff.quantize(tmp_path / "source", tmp_path / "ours", type)
    assert {layer.name: layer.type for layer in result.layers if layer.reason} == {
        "model.layers.0.mlp.gate_up_proj": stored
    }
    uqff.convert(tmp_path / "ours", tmp_path / "dense", "safetensors", dtype="f32")
    assert distance(run(tmp_path / "ours"), run_dense(tmp_path / "dense")) < NOISE


def test_phi_keeps_the_bias_that_mistral_rs_ignores_in_a_checkpoint(tmp_path):
    source = tmp_path / "source"
    uqff.make_model(source, "phi", **SMALL)
    uqff.quantize(source, tmp_path / "ours", "q8_0")
    assert (
        distance(run(tmp_path / "ours"), in_transformers(source))
        < NOISE / 2
        < distance(run_dense(source), in_transformers(source))
    )


def test_converting_mends_a_mistral_rs_export_of_phi(tmp_path):
    source = tmp_path / "source"
    uqff.make_model(source, "phi", **SMALL)
    uqff.quantize(source, tmp_path / "ours", "q8_0")
    uqff.convert(
        mistral_rs.export(source, tmp_path / "theirs", "q8_0"),
        tmp_path / "mended",
        "uqff",
        original=source,
    )
    assert distance(run(tmp_path / "mended"), run(tmp_path / "ours")) < 1e-5


@pytest.mark.parametrize("name", [name for name in RUNNABLE if name in HISTORIES])
def test_a_generated_export_runs_and_so_does_an_upgraded_one(name, tmp_path):
    for format in ("safetensors", "uqff", "uqff-0"):
        uqff.make_model(tmp_path / format, name, format, **SMALL)
    uqff.convert(tmp_path / "uqff-0", tmp_path / "upgraded", "uqff")
    generated, upgraded = (
        mistral_rs.load(tmp_path / folder, **options(name)) for folder in ("uqff", "upgraded")
    )
    assert usual_distance(upgraded, generated) < NOISE
    if name != "phi":  # whose checkpoint mistral.rs runs without the head's bias
        assert (
            usual_distance(generated, mistral_rs.runner(tmp_path / "safetensors", **options(name)))
            < NOISE
        )


@pytest.mark.parametrize(
    ("name", "type"),
    [("qwen2", type) for type in (*TYPES, "bf16", "f16", "f32") if type not in UNLOADABLE]
    + [("mixtral", type) for type in ("q4k", "afq4", "hqq8", "fp8", "f8q8", "mxfp4", "bf16")],
)
def test_a_generated_export_of_each_type_runs_as_its_own_values(name, type, tmp_path):
    uqff.make_model(
        tmp_path / "export", name, "uqff", type, layers=1, intermediate_size=256, experts=2
    )
    uqff.convert(tmp_path / "export", tmp_path / "dense", "safetensors", dtype="f32")
    assert (
        usual_distance(mistral_rs.load(tmp_path / "export"), mistral_rs.runner(tmp_path / "dense"))
        < NOISE
    )


@pytest.mark.filterwarnings("ignore:mistral.rs has no loader", "ignore:in any .* mistral.rs")
@pytest.mark.parametrize(
    ("name", "format"),
    [(name, "uqff") for name in list_examples()] + [(name, "uqff-0") for name in HISTORIES],
)
def test_transformers_loads_what_comes_back(name, format, tmp_path):
    uqff.make_model(tmp_path / "source", name, **SMALL)
    uqff.make_model(tmp_path / "export", name, format, "bf16", **SMALL)
    uqff.convert(tmp_path / "export", tmp_path / "back", "safetensors")
    assert (
        unpack(tmp_path / "back/model.safetensors")[0]
        == unpack(tmp_path / "source/model.safetensors")[0]
    )
    assert np.isfinite(in_transformers(tmp_path / "back")).all()


def test_a_gemma_config_written_for_mistral_rs_serves_both(tmp_path):
    config = {"hidden_act": None, "hidden_activation": "gelu_pytorch_tanh"}
    uqff.make_model(tmp_path / "old", "gemma", "uqff-0", config=config, **SMALL)
    uqff.convert(tmp_path / "old", tmp_path / "dense", "safetensors")
    assert distance(in_transformers(tmp_path / "dense"), run_dense(tmp_path / "dense")) < 1e-4


@pytest.mark.parametrize(
    "folder",
    sorted({path.parent for path in REAL.rglob("*.uqff")}),
    ids=lambda path: f"{path.parent.name}-{path.name}",
)
def test_transformers_loads_mistral_rs_files(folder, tmp_path):
    uqff.convert(folder, tmp_path / "dense", "safetensors")
    assert distance(in_transformers(tmp_path / "dense"), run_dense(tmp_path / "dense")) < 1e-4

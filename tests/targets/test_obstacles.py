"""A job warns of exactly what `verify` then finds in the way of running its output."""

import json
import logging
import re
import warnings

import pytest

import uqff
from tests.support import TINY, checkpoint, copy, f32, unpack, weights
from uqff.architectures.mlx_forms import MLX_FORMS
from uqff.architectures.record_order import HISTORIES
from uqff.architectures.registry import list_examples
from uqff.gguf_mapping.forms import GGUF_ARCHITECTURES

EXAMPLES = list_examples()
FOR_MLX = [name for name, form in MLX_FORMS.items() if form.config and name in EXAMPLES]
SMALL = {"hidden_size": 64, "intermediate_size": 256, "heads": 2, "experts": 2}

# The verb, its keywords, and the architectures that the target can hold.
JOBS = {
    **{
        f"uqff-{type}": (uqff.quantize, {"type": type}, EXAMPLES)
        for type in ("q4k", "q8k", "afq4", "hqq4", "fp8", "f8q8", "mxfp4")
    },
    "uqff-pinned": (uqff.quantize, {"type": "q8_0", "pin": {"proj|linear": "afq8"}}, EXAMPLES),
    "uqff-dense": (uqff.convert, {"to": "uqff"}, EXAMPLES),
    "uqff-f16": (uqff.convert, {"to": "uqff", "dtype": "f16"}, EXAMPLES),
    "uqff-0": (uqff.convert, {"to": "uqff-0"}, HISTORIES),
    "gguf-q4k": (uqff.quantize, {"type": "q4k", "to": "gguf"}, GGUF_ARCHITECTURES),
    "gguf-mxfp4": (uqff.quantize, {"type": "mxfp4", "to": "gguf"}, GGUF_ARCHITECTURES),
    "gguf-dense": (uqff.convert, {"to": "gguf"}, GGUF_ARCHITECTURES),
    "mlx": (uqff.quantize, {"type": "afq4", "to": "mlx"}, FOR_MLX),
    "safetensors": (uqff.convert, {"to": "safetensors", "dtype": "f16"}, EXAMPLES),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for name in EXAMPLES:
        uqff.make_model(folder / name, name, **SMALL)
    return folder


@pytest.fixture
def agreed(tmp_path, caplog):
    """Run a job and verify its output. Return the causes, which both must give alike."""

    def drop_tensors(message):
        return re.sub(r" \((in|likewise) .*\)$", "", message.removeprefix("note: "))

    def run(verb, source, **options):
        with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.INFO, "uqff"):
            warnings.simplefilter("always")
            caplog.clear()
            verb(source, tmp_path / "out", **options)
        told = [drop_tensors(str(warning.message)) for warning in caught]
        told += map(drop_tensors, caplog.messages)
        findings = uqff.verify(tmp_path / "out", quick=True).findings
        assert sorted(told) == sorted(drop_tensors(finding.message) for finding in findings)
        return " | ".join(told)

    return run


@pytest.mark.parametrize(
    ("job", "architecture"), [(job, name) for job, row in JOBS.items() for name in row[2]]
)
def test_warnings_and_findings_are_one_list(job, architecture, sources, agreed):
    verb, options, _ = JOBS[job]
    agreed(verb, sources / architecture, **options)


@pytest.mark.parametrize(
    ("job", "architecture", "cause"),
    [
        ("uqff-q4k", "llama", "^$"),
        ("uqff-q8k", "llama", "cannot load q8k"),
        ("uqff-pinned", "mixtral", "afq8 experts on a CPU"),
        ("uqff-f16", "qwen2", "does not cast its f16 bias"),
        ("uqff-0", "llama", "refuse UQFF 0.x"),
    ],
)
def test_the_list_names_the_cause(job, architecture, cause, sources, agreed):
    verb, options, _ = JOBS[job]
    assert re.search(cause, agreed(verb, sources / architecture, **options))


@pytest.mark.parametrize("lost", ["tokenizer.json", "config.json"])
def test_a_missing_side_file_is_on_both_lists(lost, tmp_path, agreed):
    (copy(TINY, tmp_path / "source") / lost).unlink()
    assert f"no {lost}" in agreed(uqff.quantize, tmp_path / "source", type="q8_0")


def test_an_unknown_architecture_is_on_both_lists(tmp_path, agreed):
    source = checkpoint(
        tmp_path / "source", unpack(TINY / "model.safetensors")[0], model_type="new"
    )
    assert "'new' is unknown" in agreed(uqff.quantize, source, type="q8_0")


@pytest.mark.parametrize(
    ("architecture", "key", "type", "cause"),
    [
        ("glm4", "model.layers.0.mlp.gate_up_proj", "fp8", "cuts this layer in two"),
        ("qwen3_moe", "model.layers.0.mlp.experts.up_proj", "mxfp4", "cannot run mxfp4 experts"),
    ],
)
def test_verify_finds_the_layers_that_convert_refuses(architecture, key, type, cause, tmp_path):
    uqff.make_model(export := tmp_path / "export", architecture, "uqff", layers=1)
    with uqff.open(export) as model:
        layers = {name: tensor for name, tensor in model.items() if tensor.file.endswith(".uqff")}
        layers[f"{key}.weight"] = uqff.encode(layers[f"{key}.weight"].numpy(), type)
        uqff.save(export / "other-0.uqff", layers)
    for name in ("q8_0-0.uqff", "uqff_report.json"):
        (export / name).unlink()
    (finding,) = uqff.verify(export).findings
    assert (finding.tensor, cause in finding.message) == (f"{key}.weight", True)
    with pytest.raises(uqff.UnsupportedError, match=cause):
        uqff.convert(export, tmp_path / "again", "uqff")


def test_a_gemma_that_names_only_its_class_may_have_norms_of_zero(tmp_path):
    uqff.make_model(source := tmp_path / "source", "gemma2", **SMALL)
    config = json.loads((source / "config.json").read_text())
    del config["model_type"]
    values = weights(source)
    values["model.norm.weight"] *= 0
    folder = checkpoint(tmp_path / "zeroed", {name: f32(array) for name, array in values.items()})
    (folder / "config.json").write_text(json.dumps(config))
    assert uqff.verify(folder).ok


def test_a_head_of_its_own_reaches_a_gguf_unless_the_config_is_plain_about_tying(tmp_path):
    uqff.make_model(tmp_path / "source", "smollm3", config={"tie_word_embeddings": False}, **SMALL)
    config = json.loads((tmp_path / "source/config.json").read_text())
    del config["tie_word_embeddings"]
    (tmp_path / "source/config.json").write_text(json.dumps(config))
    uqff.convert(tmp_path / "source", tmp_path / "model.gguf")
    with uqff.open(tmp_path / "model.gguf") as model:
        head = model["output.weight"].numpy("f32")
    assert (head == weights(tmp_path / "source")["lm_head.weight"]).all()

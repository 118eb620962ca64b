"""Granite without Mamba blocks, which mistral.rs does not run, so that we must say so."""

import pytest

import uqff
from tests.interop import mistral_rs
from tests.peers import need
from tests.support import TINY, unpack

pytestmark = pytest.mark.peer

SIZES = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
ATTENTION_ONLY = {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 96,
    "position_embedding_type": "rope",
}
MODELS = {
    "granite": ({}, "has no loader", "GraniteForCausalLM"),
    "granitemoehybrid": (ATTENTION_ONLY, "blocks are all attention", "recurrent state pool"),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_that_transformers_saved_is_known_to_the_last_tensor(name, tmp_path):
    transformers, (settings, warning, _) = need("transformers"), MODELS[name]
    config = transformers.AutoConfig.for_model(name, **SIZES, **settings)
    source, export = tmp_path / "source", tmp_path / "export"
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(source)
    (source / "tokenizer.json").write_bytes((TINY / "tokenizer.json").read_bytes())
    assert uqff.verify(source).findings == ()

    with pytest.warns(uqff.UqffWarning, match=warning):
        result = uqff.quantize(source, export, "q8_0")
    entries = unpack(source / "model.safetensors")[0]
    matrices = {name for name, (_, shape, _) in entries.items() if len(shape) == 2}
    assert {f"{layer.name}.weight" for layer in result.layers} == matrices
    (finding,) = uqff.verify(export, original=source).findings
    assert warning in finding.message


@pytest.mark.parametrize("name", MODELS)
def test_mistralrs_does_fail_as_we_warn(name, tmp_path):
    settings, warning, failure = MODELS[name]
    with pytest.warns(uqff.UqffWarning, match=warning):
        uqff.make_model(tmp_path, name, "uqff", config=settings, hidden_size=64)
    with pytest.raises(Exception, match=failure):
        mistral_rs.log_probabilities(mistral_rs.load(tmp_path))

"""Models that we write to GGUF in llama.cpp, and read back for transformers and mistral.rs."""

import json

import numpy as np
import pytest

import uqff
from tests.interop import llama_cpp, mistral_rs
from tests.peers import need, smollm2
from tests.support import REAL, TINY, relative_rmse
from uqff.gguf_mapping.forms import GGUF_ARCHITECTURES

pytestmark = pytest.mark.peer

SAMPLE = REAL / "llama.cpp-9222" / "tiny-llama-Q4_K_M-00001-of-00002.gguf"
TEXT = "the rain in the north is on the shore, and so he sat there to listen to it"
SMALL = {"hidden_size": 64, "layers": 4}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
YARN = {
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.5, "high_freq_factor": 6.0}
LONG = {
    "type": "longrope",
    "short_factor": [1 + n / 4 for n in range(8)],
    "long_factor": [*map(float, range(1, 9))],
}
NEEDED = {
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": {"sliding_window": 8, "rope_local_base_freq": 300.0},
}
VARIANTS = {
    **{name: (name, {}) for name in GGUF_ARCHITECTURES},
    **{
        f"{name}-linear": (name, LINEAR)
        for name, row in GGUF_ARCHITECTURES.items()
        if "linear" in row.form.rope_scalings
    },
    **{
        f"{name}-yarn": (name, YARN | {"head_dim": 16})
        for name, row in GGUF_ARCHITECTURES.items()
        if "yarn" in row.form.rope_scalings
    },
    "llama-biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "granite-biases": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "granite-4": (
        "granitemoehybrid",
        {
            "layer_types": ["attention"] * 4,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 96,
            "residual_multiplier": 0.3,
        },
    ),
    "hunyuan-alpha": (
        "hunyuan_v1_dense",
        {"rope_scaling": {"rope_type": "dynamic", "alpha": 1000.0, "factor": 1.0}, "head_dim": 32},
    ),
    "gemma-head": ("gemma", {"head_dim": 32}),
    "glm4-whole-rope": ("glm4", {"partial_rotary_factor": 1.0, "attention_bias": False}),
    "phi-whole-rope": ("phi", {"partial_rotary_factor": 1.0}),
    "llama-head": ("llama", {"head_dim": 32, "rope_theta": 500.0}),
    "llama-llama3": ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 256}}),
    "mistral-wide-window": ("mistral", {"sliding_window": 4096, "head_dim": 32}),
    "smollm3-untied": ("smollm3", {"tie_word_embeddings": False, "head_dim": 32}),
    "qwen3-head": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3_moe-head": (
        "qwen3_moe",
        {"head_dim": 32, "moe_intermediate_size": 96, "tie_word_embeddings": True},
    ),
    "gemma2-head": ("gemma2", {"head_dim": 32, "query_pre_attn_scalar": 32}),
    "gemma3-capped": (
        "gemma3_text",
        {"final_logit_softcapping": 4.0, "tie_word_embeddings": False},
    ),
    "gemma3-listed": (
        "gemma3_text",
        {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
    ),
    "phi3-partial": ("phi3", {"partial_rotary_factor": 0.75, "tie_word_embeddings": True}),
    "phi3-longrope": ("phi3", {"rope_scaling": LONG, "original_max_position_embeddings": 1024}),
}


def transformers_logits(folder, ids):
    torch, transformers = need("torch"), need("transformers")
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_gives_the_logits_of_transformers_and_so_does_the_way_back(variant, tmp_path):
    name, changes = VARIANTS[variant]
    uqff.make_model(
        tmp_path / "source", name, type="f32", config=NEEDED.get(name, {}) | changes, **SMALL
    )
    uqff.convert(tmp_path / "source", tmp_path / "model.gguf")
    assert uqff.verify(tmp_path / "model.gguf", original=tmp_path / "source").findings == ()
    ids, found = llama_cpp.logits(tmp_path / "model.gguf", TEXT)
    expected = transformers_logits(tmp_path / "source", ids)
    # llama.cpp takes GELU from a table of 16-bit floats.
    has_gelu = name.startswith("gemma") or name in ("phi", "starcoder2")
    assert relative_rmse(found, expected) < (2e-3 if has_gelu else 2e-5)
    uqff.convert(tmp_path / "model.gguf", tmp_path / "back", "safetensors", dtype="f32")
    assert relative_rmse(transformers_logits(tmp_path / "back", ids), expected) < 2e-5
    assert (
        need("transformers").AutoTokenizer.from_pretrained(tmp_path / "back")(TEXT).input_ids == ids
    )


def test_the_text_model_of_a_gemma3_with_vision(tmp_path):
    uqff.make_model(tmp_path / "source", "gemma3", type="f32", **SMALL)
    dropped = uqff.convert(tmp_path / "source", tmp_path / "model.gguf").dropped
    assert {entry.name.partition(".")[0] for entry in dropped} == {
        "vision_tower",
        "multi_modal_projector",
    }
    ids, found = llama_cpp.logits(tmp_path / "model.gguf", TEXT)
    assert relative_rmse(found, transformers_logits(tmp_path / "source", ids)) < 2e-3


@pytest.mark.parametrize("name", GGUF_ARCHITECTURES)
def test_defaults_are_those_of_transformers(name):
    config = need("transformers").AutoConfig.for_model(name)
    rope = config.rope_parameters
    actual = config.to_dict() | rope.get("full_attention", rope)
    if "sliding_attention" in rope:
        actual["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        actual["sliding_window_pattern"] = config.layer_types.index("full_attention") + 1
    if "qwen" in name:
        actual["sliding_window"] = type(config)(use_sliding_window=True).sliding_window
    assumed = GGUF_ARCHITECTURES[name].architecture.defaults
    assert assumed == {key: actual[key] for key in assumed}


@pytest.mark.filterwarnings("ignore:.*mistral.rs routes as Tencent")
@pytest.mark.parametrize(
    "name", [name for name, row in GGUF_ARCHITECTURES.items() if row.architecture.mistralrs]
)
def test_mistral_rs_runs_a_gguf_as_it_runs_the_checkpoint(name, tmp_path):
    uqff.make_model(tmp_path / "source", name, config=NEEDED.get(name, {}), **SMALL)
    uqff.quantize(tmp_path / "source", tmp_path / "direct", "q8_0")
    uqff.quantize(tmp_path / "source", tmp_path / "model.gguf", "q8_0")
    uqff.convert(tmp_path / "model.gguf", tmp_path / "through", "uqff")
    models = (
        mistral_rs.load(tmp_path / at, multimodal=name == "gemma3_text")
        for at in ("direct", "through")
    )
    direct, through = map(mistral_rs.log_probabilities, models)
    # A router that is q8_0 in the direct export is F32 in the GGUF.
    has_other_router = GGUF_ARCHITECTURES[name].architecture.mistralrs.quantizes_routers
    np.testing.assert_allclose(through, direct, atol=0.1 if has_other_router else 1e-4)


@pytest.mark.parametrize(
    "type", ["q2k", "q3k", "q4k", "q5k", "q6k", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4"]
)
def test_llama_cpp_reads_each_type_as_we_do(type, tmp_path):
    uqff.quantize(TINY, tmp_path / "model.gguf", type, max_shard_size="200kB")
    first = min(tmp_path.glob("model-00001-of-*.gguf"))
    ids, found = llama_cpp.logits(first, TEXT)
    uqff.convert(first, tmp_path / "back", "safetensors", dtype="f32")
    assert (
        relative_rmse(found, transformers_logits(tmp_path / "back", ids)) < 0.03
    )  # it rounds activations to 8 bits


def test_smollm2_through_uqff_says_paris_and_tokenizes_as_the_original(tmp_path):
    uqff.quantize(smollm2(), tmp_path / "uqff", "q4k")
    uqff.convert(tmp_path / "uqff", model := tmp_path / "model.gguf")
    assert "Paris" in llama_cpp.complete(model, "The capital of France is")
    text = f"<|im_start|>user\n{llama_cpp.MIXED_TEXT}<|im_end|>"
    tokenizer = need("tokenizers").Tokenizer
    expected = tokenizer.from_file(str(smollm2() / "tokenizer.json")).encode(text).ids
    assert llama_cpp.token_ids(model, text) == expected
    uqff.convert(model, tmp_path / "back", "uqff")
    assert (
        tokenizer.from_file(str(tmp_path / "back" / "tokenizer.json")).encode(text).ids == expected
    )
    theirs, ours = (
        json.loads((at / "tokenizer_config.json").read_text())
        for at in (smollm2(), tmp_path / "back")
    )
    assert ours["chat_template"] == theirs["chat_template"]


def test_a_real_q4_k_m_runs_in_mistral_rs_as_in_llama_cpp(tmp_path):
    uqff.convert(SAMPLE, tmp_path / "uqff", "uqff")
    uqff.convert(SAMPLE, tmp_path / "whole.gguf")
    last = llama_cpp.logits(tmp_path / "whole.gguf", mistral_rs.PROMPT)[1][-1].astype(float)
    found = mistral_rs.log_probabilities(mistral_rs.load(tmp_path / "uqff"))
    assert np.corrcoef(found, last)[0, 1] > 0.999


def test_a_mistral_rs_export_of_a_gguf_converts_back(tmp_path):
    """It keeps llama.cpp's order of rows, and its spelling of the pre-tokenizer."""
    uqff.make_model(tmp_path / "source", **SMALL)
    uqff.quantize(tmp_path / "source", tmp_path / "model.gguf", "q8_0")
    mistralrs = need("mistralrs")
    (tmp_path / "export").mkdir()
    which = mistralrs.Which.GGUF(
        str(tmp_path), "model.gguf", write_uqff=str(tmp_path / "export" / "q8_0.uqff")
    )
    mistralrs.Runner(which=which, in_situ_quant="q8_0", token_source="none")
    uqff.convert(tmp_path / "export", tmp_path / "again.gguf")
    first, again = (
        llama_cpp.logits(tmp_path / name, TEXT)[1] for name in ("model.gguf", "again.gguf")
    )
    np.testing.assert_array_equal(again, first)

"""Blueprints against the checkpoints that transformers would save."""

import pytest

from tests.peers import need
from uqff.architectures.blueprint import draw_blueprint
from uqff.architectures.example import Dimensions
from uqff.architectures.registry import list_examples
from uqff.architectures.tying import is_tied
from uqff.testing.configs import make_config

pytestmark = pytest.mark.peer

# No two sizes are equal, so that a swapped pair shows.
SIZES = Dimensions(
    hidden_size=96, intermediate_size=40, layers=4, vocab_size=300, heads=6, kv_heads=2, experts=3
)
SWITCHES = (
    "attention_bias",
    "mlp_bias",
    "use_bias",
    "lm_head_bias",
    "qk_layernorm",
    "use_qk_norm",
    "mamba_proj_bias",
    "mamba_conv_bias",
    "tie_word_embeddings",
)
ODD_SIZES = {
    "moe_intermediate_size": 28,
    "shared_expert_intermediate_size": 44,
    "shared_intermediate_size": 52,
}
LATENT = {
    "q_lora_rank": 20,
    "kv_lora_rank": 36,
    "qk_nope_head_dim": 14,
    "v_head_dim": 22,
    "n_shared_experts": 2,
}


def saved_by_transformers(config):
    torch, transformers = need("torch"), need("transformers")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config)
        )
    state = model.state_dict()
    if model.lm_head.weight is model.get_input_embeddings().weight:
        del state["lm_head.weight"]
    state = need("transformers.core_model_loading").revert_weight_conversion(model, state)
    return {
        name: tuple(tensor.shape)
        for name, tensor in state.items()
        if "vision" not in name and ".mm_" not in name
    }


@pytest.mark.parametrize("switches", [True, False, None], ids=["on", "off", "absent"])
@pytest.mark.parametrize("name", list_examples())
def test_tensors_are_those_of_transformers(name, switches):
    config = make_config(name, SIZES, "float32", ODD_SIZES)
    text = config.get("text_config", config)
    if "kv_lora_rank" in text:
        text |= LATENT | ({} if switches else {"q_lora_rank": None})
    elif switches and name != "granitemoehybrid":
        text["head_dim"] = 24
    elif not name.startswith("hunyuan"):  # which transformers cannot build without it
        text.pop("head_dim", None)
    for level in (config, text):
        level |= dict.fromkeys(SWITCHES, switches)
        for key in SWITCHES if switches is None else ():
            del level[key]
    expected = saved_by_transformers(config)
    assert draw_blueprint(config).list_shapes() == expected
    assert is_tied(config) != any(key.endswith("lm_head.weight") for key in expected)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_next"])
def test_dense_blocks_among_sparse_ones(name):
    config = make_config(
        name, SIZES, "float32", ODD_SIZES | {"decoder_sparse_step": 2, "mlp_only_layers": [3]}
    )
    assert draw_blueprint(config).list_shapes() == saved_by_transformers(config)


@pytest.mark.parametrize("name", list_examples())
def test_a_config_that_transformers_saved_gives_the_same_tensors(name):
    config = make_config(name, SIZES, "float32", ODD_SIZES)
    saved = need("transformers").AutoConfig.for_model(**config).to_diff_dict()
    assert draw_blueprint(saved).list_shapes() == draw_blueprint(config).list_shapes()

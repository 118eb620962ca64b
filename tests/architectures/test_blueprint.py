import pytest

from uqff.architectures.blueprint import draw_blueprint
from uqff.architectures.record_order import list_record_orders
from uqff.architectures.registry import find_architecture, read_settings
from uqff.architectures.tying import is_tied
from uqff.errors import InvalidError

LLAMA = {
    "model_type": "llama",
    "vocab_size": 11,
    "hidden_size": 8,
    "intermediate_size": 5,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}
DEEPSEEK = LLAMA | {
    "model_type": "deepseek_v2",
    "n_routed_experts": 2,
    "n_shared_experts": 1,
    "moe_intermediate_size": 3,
    **dict.fromkeys(["kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 2),
}


def keys(order):
    return " ".join(key.removeprefix("model.layers.0.") for key, _ in order)


def test_a_tied_model_has_a_record_for_the_head_that_its_checkpoint_lacks():
    plan = draw_blueprint(LLAMA | {"tie_word_embeddings": True})
    assert "lm_head.weight" not in plan.list_shapes()
    assert list_record_orders(plan) == [
        [
            ("lm_head", (11, 8)),
            ("model.layers.0.self_attn.q_proj", (8, 8)),
            ("model.layers.0.self_attn.k_proj", (2, 8)),
            ("model.layers.0.self_attn.v_proj", (2, 8)),
            ("model.layers.0.self_attn.o_proj", (8, 8)),
            ("model.layers.0.mlp.gate_proj", (5, 8)),
            ("model.layers.0.mlp.up_proj", (5, 8)),
            ("model.layers.0.mlp.down_proj", (8, 5)),
        ]
    ]


def test_experts_come_separate_or_stacked_with_or_without_attention():
    attention = (
        "self_attn.q_proj self_attn.kv_a_proj_with_mqa self_attn.kv_b_proj self_attn.o_proj "
    )
    mlp = "{0}.gate_proj {0}.up_proj {0}.down_proj ".format
    separate, stacked = mlp("mlp.experts.0") + mlp("mlp.experts.1"), mlp("mlp.experts")
    orders = list_record_orders(draw_blueprint(DEEPSEEK))
    assert [keys(order) for order in orders] == [
        f"lm_head {middle}{mlp('mlp.shared_experts')}".strip()
        for middle in (attention + separate, attention + stacked, separate, stacked)
    ]
    assert [shape for _, shape in orders[3][1:4]] == [(2, 3, 8), (2, 3, 8), (2, 8, 3)]


def test_glm4_splits_what_phi3_keeps_fused():
    glm4, phi3 = (
        dict(list_record_orders(draw_blueprint(LLAMA | {"model_type": name}))[0])
        for name in ("glm4", "phi3")
    )
    assert glm4["model.layers.0.mlp.gate_proj"] == glm4["model.layers.0.mlp.up_proj"] == (5, 8)
    assert phi3["model.layers.0.mlp.gate_up_proj"] == (10, 8)


def test_gpt_oss_has_its_head_last_and_an_embedding_model_has_none():
    (order,) = list_record_orders(
        draw_blueprint(LLAMA | {"model_type": "gpt_oss", "num_local_experts": 2})
    )
    assert (
        keys(order) == "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj lm_head"
    )
    (order,) = list_record_orders(
        draw_blueprint(LLAMA | {"model_type": "gemma3_text", "architectures": ["Gemma3TextModel"]})
    )
    assert (len(order), order[0][0]) == (7, "layers.0.self_attn.q_proj")


def test_a_published_gemma3_config_leaves_out_its_defaults():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    config = {"model_type": "gemma3", "text_config": text}
    settings = read_settings(config)
    assert (settings.heads, settings.kv_heads, is_tied(config)) == (8, 4, True)
    assert draw_blueprint(config).list_shapes()[
        "language_model.model.layers.33.self_attn.k_proj.weight"
    ] == (
        1024,
        2560,
    )


@pytest.mark.parametrize(
    "config", [{}, {"model_type": "other"}, {"model_type": []}, {"architectures": [3]}]
)
def test_an_unknown_architecture_has_no_blueprint(config):
    assert (draw_blueprint(config), is_tied(config)) == (None, False)


def test_the_class_name_serves_only_without_a_model_type():
    assert find_architecture({"architectures": ["MixtralForCausalLM"]}).name == "mixtral"
    assert (
        find_architecture({"architectures": ["MixtralForCausalLM"], "model_type": "other"}) is None
    )


@pytest.mark.parametrize("value", [None, 0, -1, 2.0, "8", True, [8], 1 << 40])
@pytest.mark.parametrize(
    "key", ["hidden_size", "num_hidden_layers", "vocab_size", "num_attention_heads"]
)
def test_a_bad_size_is_named(key, value):
    with pytest.raises(InvalidError, match=key) as caught:
        draw_blueprint(LLAMA | {key: value})
    assert caught.value.rule == "config-sizes"


def test_the_number_of_tensors_is_capped():
    with pytest.raises(InvalidError, match="2,000,000 tensors"):
        draw_blueprint(DEEPSEEK | {"num_hidden_layers": 60000, "n_routed_experts": 60000})


def test_a_count_far_beyond_the_tensors_at_hand_sizes_no_loop():
    with pytest.raises(InvalidError, match="10,000 tensors"):
        draw_blueprint(LLAMA | {"num_hidden_layers": 65536}, {})

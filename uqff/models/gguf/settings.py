"""From a config.json to a GGUF's keys. What llama.cpp would load and then compute differently is refused by name."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from uqff.formats.gguf.schemas import Metadata
from uqff.models.gguf.dialects import Dialect, wrong_setting
from uqff.models.gguf.rope import Rope, parameters
from uqff.models.gguf.values import real
from uqff.models.sizes import MAX_COUNT, Sizes

Settings: TypeAlias = Iterator[
    tuple[str, str, Any]
]  # the key without its prefix, its type and its value

SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
EPSILON = "attention.layer_norm_rms_epsilon"
WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
SOFTCAPS = ("attn_logit_softcapping", "final_logit_softcapping")
GELU = "gelu_pytorch_tanh"
NO_ROPE_INTERVAL = 4


def layer_types(blocks: int, pattern: int) -> list[str]:
    return [
        "sliding_attention" if (block + 1) % pattern else "full_attention"
        for block in range(blocks)
    ]


def rope_layers(blocks: int, interval: int = NO_ROPE_INTERVAL) -> list[int]:
    return [int((block + 1) % interval != 0) for block in range(blocks)]


def _common(dialect: Dialect, c: Sizes) -> Settings:
    key, allowed = ("hidden_activation", GELU) if dialect.is_gemma else ("hidden_act", "silu")
    if c.get(key) not in (None, allowed):
        raise wrong_setting(key, c.get(key), f"always uses {allowed} in a {dialect.name}")
    if not dialect.free_head_dim and c.head_dim * c.heads != c.hidden:
        raise wrong_setting(
            "head_dim", c.head_dim, f"takes hidden_size / num_attention_heads for a {dialect.name}"
        )
    yield from ((name, "u32", c.size(key)) for name, key in SIZES.items())
    yield "attention.head_count_kv", "u32", c.kv_heads
    yield "attention.key_length", "u32", c.head_dim
    yield "attention.value_length", "u32", c.head_dim
    yield EPSILON, "f32", real(c, "rms_norm_eps")
    yield "vocab_size", "u32", c.size("vocab_size")


def _no_window(dialect: Dialect, c: Sizes) -> Settings:
    """llama.cpp attends to everything in these architectures. That is right if the window holds the whole context."""
    used = "use_sliding_window" not in dialect.defaults or c.flag("use_sliding_window")
    if "max_window_layers" in dialect.defaults:
        kinds = c.items("layer_types")
        used &= (
            "sliding_attention" in kinds
            if kinds
            else c.size("max_window_layers", least=0) < c.blocks
        )
    window = c.size("sliding_window", 0, least=0) if used else 0
    if 0 < window < c.size("max_position_embeddings"):
        remedy = f"to accept a context of {window:,}, set max_position_embeddings to that in a copy of the config"
        raise wrong_setting(
            "sliding_window", window, f"ignores the window of a {dialect.name}; {remedy}"
        )
    if dialect.name == "phi3":
        yield WINDOW, "u32", window


def _experts(dialect: Dialect, c: Sizes) -> Settings:
    count = c.size(
        "num_local_experts" if c.get("num_experts") is None else "num_experts", most=MAX_COUNT
    )
    yield "expert_count", "u32", count
    yield "expert_used_count", "u32", c.size("num_experts_per_tok", most=count)


def _qwen_moe(dialect: Dialect, c: Sizes) -> Settings:
    if not c.flag("norm_topk_prob"):
        raise wrong_setting(
            "norm_topk_prob", False, "always normalizes the weights of the chosen experts"
        )
    for key, harmless in (("mlp_only_layers", []), ("decoder_sparse_step", 1)):
        if c.get(key) not in (None, harmless):
            raise wrong_setting(key, c.get(key), "has no dense blocks in a qwen3moe")
    yield "expert_feed_forward_length", "u32", c.size("moe_intermediate_size")


def _smollm3(dialect: Dialect, c: Sizes) -> Settings:
    key = "no_rope_layers" if c.items("no_rope_layers") else "no_rope_layer_interval"
    if (c.items("no_rope_layers")[: c.blocks] or rope_layers(c.blocks, c.size(key))) != rope_layers(
        c.blocks
    ):
        raise wrong_setting(key, c.get(key), "leaves rope out of every fourth block")
    yield from ()


def _gemma(dialect: Dialect, c: Sizes) -> Settings:
    if c.get("query_pre_attn_scalar") != (scalar := dialect.query_scalar(c)):
        raise wrong_setting(
            "query_pre_attn_scalar", c.get("query_pre_attn_scalar"), f"would use {scalar}"
        )
    if c.get("use_bidirectional_attention"):
        raise wrong_setting(
            "use_bidirectional_attention",
            True,
            f"attends to earlier tokens only in a {dialect.name}",
        )
    yield WINDOW, "u32", c.size("sliding_window")


def _gemma2(dialect: Dialect, c: Sizes) -> Settings:
    if c.items("layer_types") not in ([], layer_types(c.blocks, 2)):
        raise wrong_setting(
            "layer_types", c.get("layer_types"), "gives a gemma2 a window in every other block"
        )
    for key in SOFTCAPS:
        if c.get(key) is None:
            raise wrong_setting(key, None, "always caps a gemma2")
        yield key, "f32", real(c, key)


def _gemma3(dialect: Dialect, c: Sizes) -> Settings:
    key = "layer_types" if c.items("layer_types") else "sliding_window_pattern"
    kinds = c.items("layer_types") or layer_types(c.blocks, c.size(key))
    pattern = kinds.index("full_attention") + 1 if "full_attention" in kinds else 0
    if pattern < 2 or kinds != layer_types(c.blocks, pattern):
        raise wrong_setting(
            key, c.get(key), "needs blocks with a window, and one without at a fixed interval"
        )
    local = parameters(c, "sliding_attention")
    if local.get("rope_type") != "default":
        raise wrong_setting(
            "the rope_type of sliding_attention",
            local.get("rope_type"),
            "scales only global blocks",
        )
    if c.get(SOFTCAPS[0]) is not None:
        raise wrong_setting(
            SOFTCAPS[0], c.get(SOFTCAPS[0]), "does not cap the attention of a gemma3"
        )
    yield PATTERN, "u32", pattern
    yield "rope.freq_base_swa", "f32", real(local, "rope_theta")
    if c.get(SOFTCAPS[1]) is not None:
        yield SOFTCAPS[1], "f32", real(c, SOFTCAPS[1])


_PARTICULARS: dict[str, tuple[Callable[[Dialect, Sizes], Settings], ...]] = {
    "llama": (),
    "mistral": (_no_window,),
    "mixtral": (_no_window, _experts),
    "smollm3": (_no_window, _smollm3),
    "qwen2": (_no_window,),
    "qwen3": (_no_window,),
    "qwen3_moe": (_no_window, _experts, _qwen_moe),
    "gemma2": (_gemma, _gemma2),
    "gemma3_text": (_gemma, _gemma3),
    "phi3": (_no_window,),
}


def model_keys(dialect: Dialect, c: Sizes, rope: Rope) -> Metadata:
    metadata = Metadata()
    metadata.put("general.architecture", "str", dialect.name)
    metadata.put("general.type", "str", "model")
    settings = [
        setting
        for step in (_common, *_PARTICULARS[dialect.model_type])
        for setting in step(dialect, c)
    ]
    for key, type, value in (*settings, *((key, *typed) for key, typed in rope.keys.items())):
        metadata.put(f"{dialect.name}.{key}", type, value)
    return metadata

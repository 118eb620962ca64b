"""Qwen 2 and 3, the mixture Qwen3-MoE, and Qwen3-Next, which adds blocks of linear attention."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from uqff.architectures.config_reader import (
    ConfigReader,
    assume_even_heads,
    find_interval,
    list_layer_types,
    list_needed_keys,
)
from uqff.architectures.description import Architecture, MistralRsLoader
from uqff.architectures.example import Dimensions
from uqff.architectures.gguf_form import (
    GgufForm,
    GgufViews,
    TypedKey,
    check_window_unused,
    make_setting_error,
    read_attention_bias,
    read_expert_counts,
    write_expert_counts,
)
from uqff.architectures.gguf_keys import GgufKeys
from uqff.architectures.modules import Attention, GatedMlp, list_routed_experts, list_shared_expert
from uqff.architectures.parts import Linear, ModulePart, Parameter, list_norm
from uqff.architectures.roles import Role
from uqff.architectures.settings import Settings
from uqff.core.model import Config
from uqff.limits import MAX_BLOCKS_OR_EXPERTS

_DEFAULTS: Config = {
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "sliding_window": 4096,
    "use_sliding_window": False,
}
_QWEN3_ATTENTION = Attention(bias="attention_bias", head_norms=True)


def _state_no_window(blocks: int) -> Config:
    return {"sliding_window": None, "use_sliding_window": False, "max_window_layers": blocks}


def _read_no_window(keys: GgufKeys, settings: Settings, views: GgufViews) -> Config:
    return _state_no_window(settings.blocks)


def _state_heads(sizes: Dimensions) -> Config:
    return {"head_dim": sizes.head_dim, "attention_bias": False}


def _restate_window(settings: Settings) -> Config:
    """Qwen 2's loader has no default for the size of the window."""
    if not settings.get_flag("use_sliding_window"):
        return {}
    return {"sliding_window": settings.get("sliding_window")}


def _count_windowed_blocks(settings: Settings) -> int:
    if not settings.get_flag("use_sliding_window") or settings.get("sliding_window") is None:
        return 0
    if kinds := settings.get_list("layer_types"):
        return kinds.count("sliding_attention")
    return max(0, settings.blocks - settings.get_size("max_window_layers", least=0))


def _restate_shared_window(settings: Settings) -> Config:
    """Qwen 3's loader masks every block by `sliding_window`, even where that is switched off."""
    count = _count_windowed_blocks(settings)
    if not count:
        return {"sliding_window": None}
    return _restate_window(settings) | {"max_window_layers": settings.blocks - count}


def _explain_shared_window(settings: Settings) -> Iterator[str]:
    if 0 < _count_windowed_blocks(settings) < settings.blocks:
        yield (
            "mistral.rs gives the sliding_window to all blocks and transformers to some, "
            "so their results differ once a text is longer than that"
        )


_WINDOW_KEYS = ("max_window_layers", "use_sliding_window")
QWEN2_READER = ConfigReader(rope_scalings=(), restate=_restate_window, assume=assume_even_heads)
QWEN3_READER = ConfigReader(
    needed_keys=list_needed_keys("head_dim", *_WINDOW_KEYS),
    rope_scalings=(),
    restate=_restate_shared_window,
    explain=_explain_shared_window,
)

QWEN2 = Architecture(
    name="qwen2",
    class_name="Qwen2ForCausalLM",
    attention=Attention(bias=True, output_bias=False),
    mlp=GatedMlp(),
    defaults=_DEFAULTS | {"max_window_layers": 28},
    mistralrs=MistralRsLoader(config=QWEN2_READER),
    gguf=GgufForm(
        "qwen2",
        writers=(check_window_unused,),
        readers=(_read_no_window,),
        optional_tensors=r"output\.bias",
        has_free_head_dim=False,
    ),
    example=lambda sizes: _state_no_window(sizes.layers),
)

QWEN3 = Architecture(
    name="qwen3",
    class_name="Qwen3ForCausalLM",
    attention=_QWEN3_ATTENTION,
    mlp=GatedMlp(),
    defaults=_DEFAULTS | {"max_window_layers": 28, "head_dim": 128},
    mistralrs=MistralRsLoader(config=QWEN3_READER, embedding_class="Qwen3ForCausalLM"),
    gguf=GgufForm(
        "qwen3",
        writers=(check_window_unused,),
        readers=(read_attention_bias, _read_no_window),
        optional_tensors=r"cls\.output\.weight",  # a reranker's head
    ),
    example=lambda sizes: _state_no_window(sizes.layers) | _state_heads(sizes),
)


def _count_experts(settings: Settings, block: int) -> int:
    """Return the number of experts in a block, which is 0 in a dense one."""
    key = "num_experts"
    if settings.get(key) is None and settings.get("num_local_experts"):
        key = "num_local_experts"  # as transformers 5 saves it
    count = settings.get_size(key, least=0, most=MAX_BLOCKS_OR_EXPERTS)
    if not count or block in settings.get_list("mlp_only_layers"):
        return 0
    return 0 if (block + 1) % settings.get_size("decoder_sparse_step", 1) else count


def _list_moe(settings: Settings, block: int) -> Iterator[ModulePart]:
    count = _count_experts(settings, block)
    return list_routed_experts(settings, count) if count else GatedMlp()(settings, block)


def _write_moe_keys(form: GgufForm, settings: Settings) -> Iterator[TypedKey]:
    if not settings.get_flag("norm_topk_prob"):
        instead = "always normalizes the weights of the chosen experts"
        raise make_setting_error("norm_topk_prob", False, instead)
    for key, harmless in (("mlp_only_layers", []), ("decoder_sparse_step", 1)):
        if settings.get(key) not in (None, harmless):
            raise make_setting_error(key, settings.get(key), "has no dense blocks in a qwen3moe")
    yield "expert_feed_forward_length", "u32", settings.get_size("moe_intermediate_size")


def _read_moe_keys(keys: GgufKeys, settings: Settings, views: GgufViews) -> Config:
    count, used = read_expert_counts(keys, views)
    usual_width = settings.get_size("intermediate_size") // used
    return {
        "num_experts": count,
        "num_experts_per_tok": used,
        "moe_intermediate_size": keys.get_size("expert_feed_forward_length", usual_width),
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }


def _make_moe_example(sizes: Dimensions) -> dict[str, Any]:
    return _state_heads(sizes) | {
        "moe_intermediate_size": sizes.intermediate_size,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "num_experts": sizes.experts,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }


_MOE_KEYS = ("num_experts", "num_experts_per_tok", "norm_topk_prob")
_MOE_ALIASES = {"num_experts": "num_local_experts"}


def _restate_moe(settings: Settings) -> Config:
    """transformers gives every block the window, and so has no `max_window_layers` here."""
    keys: Config = {"mlp_only_layers": settings.get_list("mlp_only_layers")}
    if settings.get_flag("use_sliding_window"):
        return keys | {"sliding_window": settings.get("sliding_window"), "max_window_layers": 0}
    full_blocks = settings.get_size("max_window_layers", 0, least=0)
    return keys | {"sliding_window": None, "max_window_layers": full_blocks}


QWEN3_MOE = Architecture(
    name="qwen3_moe",
    class_name="Qwen3MoeForCausalLM",
    attention=_QWEN3_ATTENTION,
    mlp=_list_moe,
    defaults=_DEFAULTS
    | {
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "num_key_value_heads": 4,
        "decoder_sparse_step": 1,
    },
    aliases=_MOE_ALIASES,
    mistralrs=MistralRsLoader(
        config=ConfigReader(
            needed_keys=list_needed_keys(*_MOE_KEYS, "decoder_sparse_step", "use_sliding_window"),
            rope_scalings=(),
            restate=_restate_moe,
        )
    ),
    gguf=GgufForm(
        "qwen3moe",
        writers=(check_window_unused, write_expert_counts, _write_moe_keys),
        readers=(read_attention_bias, _read_no_window, _read_moe_keys),
        has_experts=True,
    ),
    example=lambda sizes: _state_no_window(sizes.layers) | _make_moe_example(sizes),
)


def _list_linear_attention(settings: Settings, has_fused_inputs: bool) -> Iterator[ModulePart]:
    """List a gated delta network, which keeps a state of fixed size in place of a cache."""
    hidden, role = settings.hidden, Role.RECURRENT
    heads = settings.get_size("linear_num_value_heads")
    head_dim = settings.get_size("linear_value_head_dim")
    keys = settings.get_size("linear_num_key_heads") * settings.get_size("linear_key_head_dim")
    values, kernel = heads * head_dim, settings.get_size("linear_conv_kernel_dim")
    if has_fused_inputs:
        inputs = {"qkvz": 2 * (keys + values), "ba": 2 * heads}
    else:
        inputs = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    for name, rows in inputs.items():
        yield Linear(f"linear_attn.in_proj_{name}", role, rows, hidden)
    yield Parameter("linear_attn.conv1d.weight", role, (2 * keys + values, 1, kernel))
    yield Parameter("linear_attn.A_log", role, (heads,))
    yield Parameter("linear_attn.dt_bias", role, (heads,))
    yield from list_norm("linear_attn.norm", Role.OTHER_NORM, head_dim)
    yield Linear("linear_attn.out_proj", role, hidden, values)


def has_full_attention(settings: Settings, block: int) -> bool:
    """Tell whether a block of a hybrid model attends to every token, and is not linear."""
    kind = settings.get_block_entry("layer_types", block)
    if kind is None:
        return (block + 1) % settings.get_size("full_attention_interval", 4) == 0
    return kind != "linear_attention"


@dataclass(frozen=True)
class HybridAttention:
    """Gated attention in some blocks, and linear attention in the others."""

    has_fused_inputs: bool  # linear attention has two input matrices, and not four

    def __call__(self, settings: Settings, block: int) -> Iterator[ModulePart]:
        if has_full_attention(settings, block):
            return replace(_QWEN3_ATTENTION, is_gated=True)(settings, block)
        return _list_linear_attention(settings, self.has_fused_inputs)


def list_next_moe(settings: Settings, block: int) -> Iterator[ModulePart]:
    """List routed experts and a shared one that has a gate of its own."""
    yield from _list_moe(settings, block)
    if _count_experts(settings, block):
        width = settings.get_size("shared_expert_intermediate_size")
        yield from list_shared_expert("mlp.shared_expert", settings, width)
        yield Linear("mlp.shared_expert_gate", Role.SHARED_ROUTER, 1, settings.hidden)


def make_next_example(sizes: Dimensions) -> dict[str, Any]:
    """Return the keys of a mixture in which linear and full attention take turns."""
    return _make_moe_example(sizes) | {
        "full_attention_interval": min(2, sizes.layers),
        "partial_rotary_factor": 0.25,
        "shared_expert_intermediate_size": sizes.intermediate_size,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": sizes.kv_heads,
        "linear_num_value_heads": sizes.heads,
        "linear_key_head_dim": sizes.head_dim,
        "linear_value_head_dim": sizes.head_dim,
    }


def restate_attention_interval(settings: Settings) -> Config:
    """transformers 5 saves `layer_types` in place of the interval that mistral.rs goes by."""
    kinds = settings.get_list("layer_types")
    interval = find_interval(kinds, "full_attention") if kinds else None
    if interval in (None, settings.get_size("full_attention_interval", 4)):
        return {}
    return {"full_attention_interval": interval}


def assume_attention_interval(settings: Settings) -> Config:
    """Return the only `layer_types` that a loader which goes by the interval can compute."""
    interval = find_interval(settings.get_list("layer_types"), "full_attention")
    interval = interval or settings.get_size("full_attention_interval", 4)
    return {"layer_types": list_layer_types(settings.blocks, interval, "linear_attention")}


QWEN3_NEXT = Architecture(
    name="qwen3_next",
    class_name="Qwen3NextForCausalLM",
    attention=HybridAttention(has_fused_inputs=True),
    mlp=list_next_moe,
    norms_add_one=True,
    defaults={
        "head_dim": 256,
        "hidden_act": "silu",
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "num_experts_per_tok": 10,
        "partial_rotary_factor": 0.25,
    },
    aliases=_MOE_ALIASES,
    mistralrs=MistralRsLoader(
        config=ConfigReader(
            needed_keys=list_needed_keys("head_dim", *_MOE_KEYS),
            rope_scalings=(),
            restate=restate_attention_interval,
            assume=assume_attention_interval,
        )
    ),
    example=make_next_example,
)

ARCHITECTURES = (QWEN2, QWEN3, QWEN3_MOE, QWEN3_NEXT)

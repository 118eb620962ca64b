"""Granite 3 (`granite`), a Llama with four scale factors, and Granite 4 (`granitemoehybrid`).

A block of Granite 4 may hold a Mamba module in place of attention, and experts beside its MLP. Its
smallest models, such as granite-4.0-350m, have neither.
"""

from collections.abc import Iterator
from typing import Any

from uqff.architectures.config_reader import ConfigReader, assume_even_heads, list_needed_keys
from uqff.architectures.description import Architecture, MistralRsLoader
from uqff.architectures.example import Dimensions
from uqff.architectures.modules import Attention, GatedMlp
from uqff.architectures.parts import Linear, ModulePart, Parameter, list_norm
from uqff.architectures.roles import Role
from uqff.architectures.settings import Settings
from uqff.core.model import Config

_ATTENTION = Attention(bias="attention_bias")

GRANITE = Architecture(
    name="granite",
    class_name="GraniteForCausalLM",
    attention=_ATTENTION,
    mlp=GatedMlp(bias="mlp_bias"),
    mistralrs=None,
    example=lambda _: {
        "attention_multiplier": 0.125,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
)


def _list_mamba(settings: Settings) -> Iterator[ModulePart]:
    hidden, role = settings.hidden, Role.RECURRENT
    heads, inner = settings.get_size("mamba_n_heads"), settings.get_size("mamba_expand") * hidden
    states = settings.get_size("mamba_n_groups") * settings.get_size("mamba_d_state")
    convolved, has_bias = inner + 2 * states, settings.get_flag("mamba_proj_bias")
    yield Linear("mamba.in_proj", role, inner + convolved + heads, hidden, has_bias)
    yield Parameter("mamba.conv1d.weight", role, (convolved, 1, settings.get_size("mamba_d_conv")))
    if settings.get_flag("mamba_conv_bias"):
        yield Parameter("mamba.conv1d.bias", role, (convolved,))
    for name in ("A_log", "D", "dt_bias"):
        yield Parameter(f"mamba.{name}", role, (heads,))
    yield from list_norm("mamba.norm", Role.OTHER_NORM, inner)
    yield Linear("mamba.out_proj", role, hidden, inner, has_bias)


def _list_attention_or_mamba(settings: Settings, block: int) -> Iterator[ModulePart]:
    if settings.get_block_entry("layer_types", block) in ("attention", "full_attention"):
        return _ATTENTION(settings, block)
    return _list_mamba(settings)


def _list_hybrid_mlp(settings: Settings, block: int) -> Iterator[ModulePart]:
    """List the shared MLP, which without experts is the only one, and the experts' fused stacks."""
    hidden, shared_width = settings.hidden, settings.get_size("shared_intermediate_size")
    count = settings.get_count("num_local_experts")
    gate_up, down = (Role.SHARED_GATE_UP, Role.SHARED_DOWN) if count else (Role.GATE_UP, Role.DOWN)
    yield Linear("shared_mlp.input_linear", gate_up, 2 * shared_width, hidden)
    yield Linear("shared_mlp.output_linear", down, hidden, shared_width)
    if count:
        moe, width = "block_sparse_moe", settings.get_size("intermediate_size")
        gate_up_shape, down_shape = (count, 2 * width, hidden), (count, hidden, width)
        yield Linear(f"{moe}.router.layer", Role.ROUTER, count, hidden)
        yield Parameter(f"{moe}.input_linear.weight", Role.EXPERT_GATE_UP, gate_up_shape)
        yield Parameter(f"{moe}.output_linear.weight", Role.EXPERT_DOWN, down_shape)


def _make_hybrid_example(sizes: Dimensions) -> dict[str, Any]:
    return {
        "num_local_experts": sizes.experts,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": sizes.intermediate_size,
        "layer_types": sizes.alternate("mamba", "attention"),
        "position_embedding_type": "rope",
        "attention_multiplier": 0.125,
        "mamba_expand": 2,
        "mamba_n_heads": 2 * sizes.heads,
        "mamba_d_head": sizes.head_dim,
        "mamba_n_groups": 1,
        "mamba_d_state": 16,
        "mamba_d_conv": 4,
        "mamba_chunk_size": 16,
    }


_OLDER_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}


def _restate_hybrid(settings: Settings) -> Config:
    """transformers uses rope only if it is asked for, and mistral.rs unless it is ruled out."""
    kinds = settings.get_list("layer_types") or ["mamba"] * settings.blocks
    has_rope = settings.get("position_embedding_type") == "rope"
    return {
        "layer_types": [_OLDER_LAYER_TYPES.get(str(kind), kind) for kind in kinds],
        "position_embedding_type": "rope" if has_rope else "nope",
    }


GRANITE_MOE_HYBRID = Architecture(
    name="granitemoehybrid",
    class_name="GraniteMoeHybridForCausalLM",
    attention=_list_attention_or_mamba,
    mlp=_list_hybrid_mlp,
    renames={
        r"(?<=block_sparse_moe\.)experts\.gate_up_proj$": "input_linear.weight",
        r"(?<=block_sparse_moe\.)experts\.down_proj$": "output_linear.weight",
        r"(?<=block_sparse_moe\.)router\.weight$": "router.layer.weight",
    },
    defaults={"mamba_conv_bias": True, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
    aliases={"layer_types": "layers_block_type"},
    mistralrs=MistralRsLoader(
        config=ConfigReader(
            needed_keys=list_needed_keys(without=("num_key_value_heads",)),
            rope_scalings=(),
            restate=_restate_hybrid,
            assume=assume_even_heads,
        ),
        quantizes_routers=True,
        needs_recurrent_block=True,
    ),
    example=_make_hybrid_example,
)

ARCHITECTURES = (GRANITE, GRANITE_MOE_HYBRID)

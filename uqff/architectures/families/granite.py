"""Granite 3 (`granite`), a Llama with four scale factors, and Granite 4 (`granitemoehybrid`).

A block of Granite 4 may hold a Mamba module in place of attention, and experts beside its MLP. Its
smallest models, such as granite-4.0-350m, have neither. mistral.rs runs only models with Mamba
blocks, so the others are written for it as Llamas.
"""

import math
from collections.abc import Iterator
from typing import Any

from uqff.architectures.config_reader import ConfigReader, assume_even_heads, list_needed_keys
from uqff.architectures.description import Architecture, MistralRsLoader
from uqff.architectures.example import Dimensions
from uqff.architectures.families.llama import LLAMA
from uqff.architectures.gguf_form import (
    QKV,
    GgufForm,
    GgufViews,
    TypedKey,
    read_attention_bias,
    read_mlp_bias,
)
from uqff.architectures.gguf_keys import GgufKeys
from uqff.architectures.modules import Attention, GatedMlp
from uqff.architectures.parts import Linear, ModulePart, Parameter, list_norm
from uqff.architectures.roles import Role
from uqff.architectures.settings import Settings
from uqff.architectures.stand_in import StandIn
from uqff.core.arrange import take_half
from uqff.core.model import Config
from uqff.core.view import View
from uqff.errors import UnsupportedError

_ATTENTION = Attention(bias="attention_bias")
_ATTENTION_KINDS = ("attention", "full_attention")


def _stand_in_as_llama(settings: Settings) -> StandIn:
    """Fold the four factors into the weights. All that lies between the blocks stays the same."""
    embedding = settings.get_real("embedding_multiplier")
    residual = settings.get_real("residual_multiplier")
    # The final norm takes the head's factor. A tied head has the embedding's too, unwanted.
    head = settings.get_real("logits_scaling")
    head *= embedding if settings.get_flag("tie_word_embeddings") else 1
    return StandIn(
        cause="mistral.rs has no loader for a Granite without Mamba blocks",
        change="as a Llama with the scale factors folded into its weights",
        config={"model_type": LLAMA.name, "architectures": [LLAMA.class_name]},
        factors={
            Role.EMBEDDING: embedding,
            Role.QUERY: settings.get_real("attention_multiplier") * math.sqrt(settings.head_dim),
            Role.ATTENTION_OUTPUT: residual,
            Role.DOWN: residual,
            Role.FINAL_NORM: 1 / head,
        },
    )


# From GGUF's keys to the config's.
_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_DEFAULTS = {
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    **dict.fromkeys(_SCALES.values(), 1.0),
}


def _write_scales(form: GgufForm, settings: Settings) -> list[TypedKey]:
    return [(gguf_key, "f32", settings.get_real(key)) for gguf_key, key in _SCALES.items()]


def _read_scales(keys: GgufKeys, settings: Settings, views: GgufViews) -> Config:
    """To llama.cpp a scale that is absent or 0 means what a Llama does, but for the logits'."""
    if not keys.get("rope.scaling.finetuned", True):  # In a Granite this key switches rope off.
        raise keys.make_unsupported_error("rope.scaling.finetuned")
    head_dim = keys.get_size("attention.key_length", settings.hidden // settings.heads)
    usual = {"attention.scale": head_dim**-0.5, "embedding_scale": 1.0, "residual_scale": 1.0}
    return {
        key: usual[name] if name in usual and not keys.get(name) else keys.get_real(name)
        for name, key in _SCALES.items()
    }


GRANITE = Architecture(
    name="granite",
    class_name="GraniteForCausalLM",
    attention=_ATTENTION,
    mlp=GatedMlp(bias="mlp_bias"),
    defaults=_DEFAULTS,
    mistralrs=None,
    gguf=GgufForm(
        "granite",
        writers=(_write_scales,),
        readers=(read_attention_bias, read_mlp_bias, _read_scales),
        biased_roles=QKV | {Role.ATTENTION_OUTPUT, Role.GATE, Role.UP, Role.DOWN},
        optional_tensors=r"rope_(freqs|factors_(long|short))\.weight",
        has_adjacent_rope=True,
        rope_scalings=("linear", "yarn", "llama3"),
    ),
    stand_in=_stand_in_as_llama,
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
    if settings.get_block_entry("layer_types", block) in _ATTENTION_KINDS:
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


def _make_dense_granite(views: dict[str, View], config: Config) -> None:
    """Turn a Granite 4 of attention and one MLP into the Granite 3 that computes the same."""
    settings = Settings(config, {"layer_types": config.get("layers_block_type")})
    restated = _restate_hybrid(settings)
    obstacles = {
        "Mamba blocks": any(kind != "attention" for kind in restated["layer_types"]),
        "experts": settings.get_count("num_local_experts") > 0,
        "attention without rope": restated["position_embedding_type"] != "rope",
    }
    if found := [what for what, is_found in obstacles.items() if is_found]:
        message = f"it has {' and '.join(found)}, and GGUF is written for a Granite without"
        raise UnsupportedError("gguf-architecture", message)

    for name, view in list(views.items()):
        block, _, key = name.partition(".shared_mlp.")
        if key == "output_linear.weight":
            views[f"{block}.mlp.down_proj.weight"] = views.pop(name)
        elif key == "input_linear.weight" and len(view.shape) == 2 and view.shape[0] % 2 == 0:
            del views[name]
            views[f"{block}.mlp.gate_proj.weight"] = take_half(view, 0)
            views[f"{block}.mlp.up_proj.weight"] = take_half(view, 1)
    class_name = str((settings.get_list("architectures") or [GRANITE.class_name])[0])
    config["architectures"] = [class_name.replace("MoeHybrid", "")]
    config["model_type"] = GRANITE.name
    config["intermediate_size"] = settings.get_size("shared_intermediate_size")


def _stand_in_for_hybrid(settings: Settings) -> StandIn | None:
    kinds = settings.get_list("layer_types")
    is_llama = (
        kinds
        and all(kind in _ATTENTION_KINDS for kind in kinds)
        and settings.get("position_embedding_type") == "rope"
        and not settings.get_count("num_local_experts")
    )
    if not is_llama:
        return None
    llama = _stand_in_as_llama(settings)
    return llama._replace(
        config=llama.config | {"intermediate_size": settings.get_size("shared_intermediate_size")},
        renames={".shared_mlp.output_linear.": ".mlp.down_proj."},
        splits={".shared_mlp.input_linear.": (".mlp.gate_proj.", ".mlp.up_proj.")},
    )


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
    defaults=_DEFAULTS
    | {"mamba_conv_bias": True, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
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
    simplify_for_gguf=_make_dense_granite,
    stand_in=_stand_in_for_hybrid,
    example=_make_hybrid_example,
)

ARCHITECTURES = (GRANITE, GRANITE_MOE_HYBRID)

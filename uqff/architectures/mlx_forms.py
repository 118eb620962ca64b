"""How mlx_lm holds and reads each architecture, where that differs from transformers.

The facts are those of the model classes in mlx_lm 0.32. An architecture without a row is neither
written for MLX nor read from a quantized checkpoint of MLX, because mlx_lm alters the tensors of
some in ways that no shape shows.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from uqff.architectures import mlx_edits as edits
from uqff.architectures import mlx_settings as keys
from uqff.architectures.config_reader import (
    ConfigReader,
    assume_even_heads,
)
from uqff.architectures.description import Edit
from uqff.architectures.registry import find_architecture

TEXT_PREFIX = "language_model."
"""What stands before the text model's names, in the classes that are made for several towers."""


class MlxForm(NamedTuple):
    """One architecture in mlx_lm. The experts of a plain model need no edit either way.

    Attributes:
        config: How it reads config.json, or None if the architecture is read but not written.
        to_mlx: Edits from a plain model's tensors to mlx_lm's.
        from_mlx: Edits that undo what mlx_lm has done.
        is_tied: Whether the head is the embedding, if mlx_lm does not ask the config.
        has_adjacent_rope: The value of `rope_traditional` with which it computes as transformers.
        ignores_window: Whether it attends to all tokens, although the config has a window.
        model_type: What it calls the architecture, if transformers has another name.
        prefix: What it puts before the name of every tensor.
        experts: What it has for `.experts.` in the name of a stack.
    """

    config: ConfigReader | None = None
    to_mlx: tuple[Edit, ...] = ()
    from_mlx: tuple[Edit, ...] = ()
    is_tied: bool | None = None
    has_adjacent_rope: bool = False
    ignores_window: bool = False
    model_type: str | None = None
    prefix: str = ""
    experts: str = ".switch_mlp."


_ALL_SCALINGS = ("linear", "llama3", "yarn", "dynamic")
_USUAL_KEYS = ("rms_norm_eps", "num_key_value_heads", "rope_theta")
_WITH_CONTEXT = (*_USUAL_KEYS, "max_position_embeddings")
_LLAMA = ConfigReader(
    ("rms_norm_eps", "rope_theta", "max_position_embeddings"),
    _ALL_SCALINGS,
    assume=keys.assume_silu,
)
_UNSCALED = ConfigReader(_WITH_CONTEXT, (), assume=keys.assume_silu_and_even_heads)
_GEMMA = ConfigReader((*_USUAL_KEYS, "head_dim"), (), assume=lambda _: {"attention_bias": False})
_GEMMA2_KEYS = ("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping")
_GEMMA3_KEYS = (
    *_WITH_CONTEXT,
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"),
    *("vocab_size", "query_pre_attn_scalar", "sliding_window"),
)
_GRANITE_KEYS = (
    *_WITH_CONTEXT,
    *("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"),
)
_QWEN3_MOE_KEYS = ("num_experts", "num_experts_per_tok", "decoder_sparse_step", "norm_topk_prob")
_LFM2_KEYS = ("num_key_value_heads", "max_position_embeddings", "norm_eps", "conv_L_cache")
_LFM2_WIDTH_KEYS = ("block_auto_adjust_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of")

_HYBRID_QWEN_KEYS = (
    *("head_dim", "max_position_embeddings", "num_key_value_heads", "rms_norm_eps"),
    *("linear_conv_kernel_dim", "num_experts", "num_experts_per_tok"),
)
_GLM4_MOE_KEYS = ("first_k_dense_replace", "n_routed_experts", "num_experts_per_tok")
_GEMMA4_KEYS = (
    *("head_dim", "hidden_size_per_layer_input", "max_position_embeddings", "num_key_value_heads"),
    *("rms_norm_eps", "sliding_window", "vocab_size_per_layer_input"),
)

_QWEN3_NEXT = MlxForm(
    ConfigReader(
        (*_HYBRID_QWEN_KEYS, "rope_theta", "partial_rotary_factor"),
        _ALL_SCALINGS,
        restate=keys.restate_qwen3_next,
        assume=keys.assume_hybrid_qwen,
    ),
    to_mlx=(edits.add_one_to_norms, edits.put_taps_first),
    from_mlx=(edits.take_one_from_norms, edits.put_taps_last),
)
_QWEN3_5 = _QWEN3_NEXT._replace(
    config=ConfigReader(
        _HYBRID_QWEN_KEYS,
        _ALL_SCALINGS,
        reads_rope_parameters=True,
        restate=keys.restate_qwen3_5,
        assume=keys.assume_hybrid_qwen,
    ),
    from_mlx=(*_QWEN3_NEXT.from_mlx, edits.restore_model_type),
    prefix=TEXT_PREFIX,
)
_GEMMA4 = MlxForm(
    ConfigReader(
        _GEMMA4_KEYS,
        ("proportional",),
        reads_rope_parameters=True,
        restate=keys.restate_gemma4,
        assume=keys.assume_gemma4,
    ),
    from_mlx=(edits.restore_model_type,),
    model_type="gemma4_text",
    experts=".experts.switch_glu.",
)
_LATENT = MlxForm(from_mlx=(edits.refuse_absorbed_attention,))

MLX_FORMS = {
    "llama": MlxForm(_LLAMA),
    "smollm3": MlxForm(
        _LLAMA._replace(needed_keys=(*_WITH_CONTEXT, "no_rope_layer_interval")), ignores_window=True
    ),
    "mistral": MlxForm(_LLAMA._replace(needed_keys=_WITH_CONTEXT), ignores_window=True),
    "ministral3": MlxForm(
        ConfigReader(
            ("head_dim", "max_position_embeddings", "num_key_value_heads", "rms_norm_eps"),
            _ALL_SCALINGS,
            reads_rope_parameters=True,
            restate=keys.restate_rope_parameters,
            assume=keys.assume_silu,
            explain=keys.explain_ministral3,
        ),
        ignores_window=True,
    ),
    "mixtral": MlxForm(
        _UNSCALED._replace(needed_keys=(*_USUAL_KEYS, "num_local_experts", "num_experts_per_tok")),
        ignores_window=True,
    ),
    "qwen2": MlxForm(_UNSCALED._replace(rope_scalings=_ALL_SCALINGS), ignores_window=True),
    "qwen3": MlxForm(
        ConfigReader((*_WITH_CONTEXT, "head_dim"), _ALL_SCALINGS, assume=keys.assume_plain_qwen3),
        ignores_window=True,
    ),
    "qwen3_moe": MlxForm(
        ConfigReader(
            (*_WITH_CONTEXT, "head_dim", *_QWEN3_MOE_KEYS),
            (),
            restate=keys.restate_qwen3_moe,
            assume=keys.assume_plain_qwen3,
        ),
        ignores_window=True,
    ),
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_5_text": _QWEN3_5._replace(model_type="qwen3_5"),
    "qwen3_5_moe_text": _QWEN3_5._replace(model_type="qwen3_5_moe"),
    "gemma": MlxForm(_GEMMA, is_tied=True),
    "gemma2": MlxForm(
        _GEMMA._replace(needed_keys=(*_GEMMA.needed_keys, *_GEMMA2_KEYS)),
        is_tied=True,
        ignores_window=True,
    ),
    "gemma3_text": MlxForm(
        ConfigReader(
            _GEMMA3_KEYS, _ALL_SCALINGS, restate=keys.restate_gemma3, assume=keys.assume_gemma3
        )
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "glm4_moe": MlxForm(
        ConfigReader(
            (*_WITH_CONTEXT, "head_dim", "partial_rotary_factor", *_GLM4_MOE_KEYS),
            (),
            restate=keys.restate_glm4_moe,
            assume=keys.assume_silu,
        ),
        is_tied=False,
    ),
    "glm4": MlxForm(
        ConfigReader(
            (*_USUAL_KEYS, "head_dim", "attention_bias", "partial_rotary_factor"),
            (),
            assume=keys.assume_silu,
        ),
        is_tied=False,
        has_adjacent_rope=True,
    ),
    "granite": MlxForm(
        _UNSCALED._replace(
            needed_keys=_GRANITE_KEYS,
            rope_scalings=_ALL_SCALINGS,
            restate=lambda settings: keys.state_flags(settings, "attention_bias", "mlp_bias"),
        )
    ),
    "granitemoehybrid": MlxForm(
        _UNSCALED._replace(needed_keys=_GRANITE_KEYS, restate=keys.restate_granite4),
        to_mlx=(edits.put_taps_first, edits.split_granite_mlps),
        from_mlx=(edits.put_taps_last, edits.fuse_granite_mlps),
    ),
    "hunyuan_v1_dense": MlxForm(
        ConfigReader(
            _USUAL_KEYS,
            ("dynamic",),
            rope_kind_key="type",
            restate=keys.restate_hunyuan,
            assume=lambda settings: keys.assume_silu(settings) | {"use_qk_norm": True},
            explain=keys.explain_hunyuan,
        )
    ),
    "lfm2": MlxForm(
        ConfigReader(
            (*_LFM2_KEYS, *_LFM2_WIDTH_KEYS),
            (),
            restate=keys.restate_dense_lfm2,
            assume=assume_even_heads,
        ),
        to_mlx=(edits.put_taps_first,),
        from_mlx=(edits.put_taps_last,),
        is_tied=True,
    ),
    "lfm2_moe": MlxForm(
        ConfigReader(
            (*_LFM2_KEYS, "num_dense_layers", "use_expert_bias", "num_experts_per_tok"),
            (),
            restate=keys.restate_lfm2_moe,
            assume=assume_even_heads,
        ),
        to_mlx=(edits.put_taps_first, edits.name_dense_mlps),
        from_mlx=(edits.put_taps_last, edits.number_dense_mlps),
        is_tied=True,
    ),
    "phi": MlxForm(
        ConfigReader(
            ("num_key_value_heads", "partial_rotary_factor"),
            (),
            assume=lambda settings: assume_even_heads(settings) | {"qk_layernorm": False},
        ),
        is_tied=False,
    ),
    "phi3": MlxForm(
        _UNSCALED._replace(
            rope_scalings=("longrope",), rope_kind_key="type", restate=keys.restate_phi3
        ),
        ignores_window=True,
    ),
    "starcoder2": MlxForm(
        ConfigReader(
            ("num_key_value_heads", "rope_theta"),
            (),
            assume=lambda settings: assume_even_heads(settings) | {"use_bias": True},
        ),
        ignores_window=True,
    ),
    # These are only read.
    **dict.fromkeys(("deepseek_v2", "gpt_oss", "phimoe"), MlxForm()),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), _LATENT),
}

# Architectures without a description, whose tensors mlx_lm saves as it has found them.
_SAVED_UNCHANGED = (
    *("cohere", "cohere2", "ernie4_5", "exaone", "exaone4", "glm", "gpt_bigcode", "helium"),
    *("internlm2", "internlm3", "mimo", "minicpm3", "nemotron", "olmo2", "olmo3", "seed_oss"),
    "stablelm",
)


def find_mlx_form(config: Mapping[str, Any] | None) -> MlxForm | None:
    """Return how mlx_lm has a config's architecture, or None if that is not known."""
    architecture = find_architecture(config)
    return None if architecture is None else MLX_FORMS.get(architecture.name)


def is_saved_unchanged(config: Mapping[str, Any]) -> bool:
    """Tell whether a config has no architecture, or one without a form that needs none."""
    return config.get("model_type") in (None, *_SAVED_UNCHANGED) and not find_architecture(config)

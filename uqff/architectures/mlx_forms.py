"""How mlx_lm holds and reads each architecture, where that differs from transformers.

The facts are those of the model classes in mlx_lm 0.32. An architecture without a row is neither
written for MLX nor read from a quantized checkpoint of MLX, because mlx_lm alters the tensors of
some in ways that no shape shows.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from uqff.architectures.config_reader import (
    ConfigReader,
    assume_even_heads,
    find_interval,
    list_layer_types,
)
from uqff.architectures.description import Edit
from uqff.architectures.registry import find_architecture
from uqff.architectures.rope import LOCAL_THETA, ORIGINAL_CONTEXT, read_rope
from uqff.architectures.settings import Settings
from uqff.core.arrange import Concat, Fused, take_half, transpose
from uqff.core.model import Config
from uqff.core.shifted import Shifted
from uqff.core.view import View
from uqff.errors import UnsupportedError


class MlxForm(NamedTuple):
    """One architecture in mlx_lm. The experts of a plain model need no edit either way.

    Attributes:
        config: How it reads config.json, or None if the architecture is read but not written.
        to_mlx: Edits from a plain model's tensors to mlx_lm's.
        from_mlx: Edits that undo what mlx_lm has done.
        is_tied: Whether the head is the embedding, if mlx_lm does not ask the config.
        has_adjacent_rope: The value of `rope_traditional` with which it computes as transformers.
        ignores_window: Whether it attends to all tokens, although the config has a window.
    """

    config: ConfigReader | None = None
    to_mlx: tuple[Edit, ...] = ()
    from_mlx: tuple[Edit, ...] = ()
    is_tied: bool | None = None
    has_adjacent_rope: bool = False
    ignores_window: bool = False


# Edits of tensors

_CONVOLUTION = re.compile(r"\.conv(1d)?\.weight$")
_NORM_PLUS_ONE = re.compile(
    r"(\.(input_layernorm|post_attention_layernorm|[qk]_norm)|^model\.norm)\.weight$"
)
_NUMBERED = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def _list_convolutions(views: Mapping[str, View], axis_of_one: int) -> list[str]:
    """transformers has [channels, 1, taps], and MLX [channels, taps, 1]."""
    return [
        name
        for name, view in views.items()
        if _CONVOLUTION.search(name) and len(view.shape) == 3 and view.shape[axis_of_one] == 1
    ]


def _put_taps_first(views: dict[str, View], config: Config) -> None:
    views |= {name: transpose(views[name]) for name in _list_convolutions(views, 1)}


def _put_taps_last(views: dict[str, View], config: Config) -> None:
    views |= {name: transpose(views[name]) for name in _list_convolutions(views, 2)}


def _take_one_from_norms(views: dict[str, View], config: Config) -> None:
    """mlx_lm adds the 1 when it turns the convolutions, so they show whether it has."""
    if _list_convolutions(views, 2):
        views |= {name: Shifted(views[name], -1) for name in filter(_NORM_PLUS_ONE.search, views)}


def _number_dense_mlps(views: dict[str, View], config: Config) -> None:
    for name in list(views):
        if match := re.fullmatch(
            r"(.+\.feed_forward)\.(gate_proj|down_proj|up_proj)\.weight", name
        ):
            views[f"{match[1]}.{_NUMBERED[match[2]]}.weight"] = views.pop(name)


def _name_dense_mlps(views: dict[str, View], config: Config) -> None:
    for stack, matrix in _NUMBERED.items():
        for name in [name for name in views if name.endswith(f".feed_forward.{matrix}.weight")]:
            views[name.replace(f".{matrix}.", f".{stack}.")] = views.pop(name)


# For Granite 4, from the module of `input_linear` and `output_linear` to that of MLX's three.
_GRANITE_MLPS = {".block_sparse_moe.": ".block_sparse_moe.switch_mlp.", ".shared_mlp.": ".mlp."}


def _split_granite_mlps(views: dict[str, View], config: Config) -> None:
    """Beside experts, the shared MLP stays fused."""
    module = ".block_sparse_moe." if config.get("num_local_experts") else ".shared_mlp."
    for name in list(views):
        block, _, rest = name.partition(module)
        start = block + _GRANITE_MLPS[module]
        if rest == "output_linear.weight":
            views[f"{start}down_proj.weight"] = views.pop(name)
        elif rest == "input_linear.weight" and len(views[name].shape) >= 2:
            fused = views.pop(name)
            views[f"{start}gate_proj.weight"] = take_half(fused, 0)
            views[f"{start}up_proj.weight"] = take_half(fused, 1)


def _fuse_granite_mlps(views: dict[str, View], config: Config) -> None:
    for module, mlx_module in _GRANITE_MLPS.items():
        for name in [name for name in views if name.endswith(f"{mlx_module}gate_proj.weight")]:
            block = name.partition(mlx_module)[0]
            names = [f"{block}{mlx_module}{matrix}.weight" for matrix in _NUMBERED]
            gate, down, up = map(views.get, names)
            if not (gate and down and up and gate.size and gate.shape == up.shape):
                continue  # the check against the config will tell of it
            for part in names:
                del views[part]
            views[f"{block}{module}output_linear.weight"] = down
            views[f"{block}{module}input_linear.weight"] = (
                Fused(gate, up)
                if len(gate.shape) == 3
                else Concat([gate, up], (2 * gate.shape[0], *gate.shape[1:]))
            )


def _refuse_absorbed_attention(views: dict[str, View], config: Config) -> None:
    for name in views:
        if ".embed_q." in name:
            message = (
                "mlx_lm has cut kv_b_proj into embed_q and unembed_out, which is not undone here; "
                "start from the model's original release"
            )
            raise UnsupportedError("source-method", message, file=views[name].file, tensor=name)


# Readers of configs

_ALL_SCALINGS = ("linear", "llama3", "yarn", "dynamic")
_USUAL_KEYS = ("rms_norm_eps", "num_key_value_heads", "rope_theta")
_WITH_CONTEXT = (*_USUAL_KEYS, "max_position_embeddings")


def _assume_silu(settings: Settings) -> Config:
    return {"hidden_act": "silu"}


def _assume_silu_and_even_heads(settings: Settings) -> Config:
    return _assume_silu(settings) | assume_even_heads(settings)


def _assume_plain_qwen3(settings: Settings) -> Config:
    return _assume_silu(settings) | {"attention_bias": False}


def _state_flags(settings: Settings, *keys: str) -> Config:
    """mlx_lm has no default for these, and to transformers an absent one is false."""
    return {key: settings.get_flag(key) for key in keys}


def _restate_qwen3_moe(settings: Settings) -> Config:
    return {"mlp_only_layers": settings.get_list("mlp_only_layers")}


def _find_gemma3_pattern(settings: Settings) -> int:
    kinds, stated = settings.get_list("layer_types"), settings.get("sliding_window_pattern")
    if not kinds:
        return settings.get_size("sliding_window_pattern")
    if type(stated) is int and stated > 0 and kinds == list_layer_types(settings.blocks, stated):
        return stated
    return find_interval(kinds, "full_attention") or 1


def _restate_gemma3(settings: Settings) -> Config:
    keys = {
        "sliding_window_pattern": _find_gemma3_pattern(settings),
        LOCAL_THETA: read_rope(settings, "sliding_attention").get("rope_theta"),
    }
    return {key: value for key, value in keys.items() if value != settings.get(key)}


def _assume_gemma3(settings: Settings) -> Config:
    return {
        "layer_types": list_layer_types(settings.blocks, _find_gemma3_pattern(settings)),
        "use_bidirectional_attention": False,
        "attention_bias": False,
        "final_logit_softcapping": None,
    }


def _restate_phi3(settings: Settings) -> Config:
    rope = read_rope(settings)
    is_long = rope.get("rope_type") != "default"
    return {ORIGINAL_CONTEXT: rope.get(ORIGINAL_CONTEXT)} if is_long else {}


def _restate_hunyuan(settings: Settings) -> Config:
    scaling = settings.get("rope_scaling")
    return {"rope_scaling": {"factor": 1.0, **scaling}} if isinstance(scaling, dict) else {}


def _explain_hunyuan(settings: Settings) -> list[str]:
    rope = read_rope(settings)
    if rope.get("rope_type") == "dynamic" and not rope.get("alpha"):
        return ["mlx_lm refuses a dynamic rope scaling without alpha for this architecture"]
    return []


def _restate_granite4(settings: Settings) -> Config:
    """transformers uses rope only if it is asked for, and mlx_lm unless it is ruled out."""
    older = {"linear_attention": "mamba", "full_attention": "attention"}
    kinds = settings.get_list("layer_types") or ["mamba"] * settings.blocks
    keys = _state_flags(settings, "attention_bias") | {
        "layer_types": [older.get(str(kind), kind) for kind in kinds],
        "position_embedding_type": (
            "rope" if settings.get("position_embedding_type") == "rope" else "nope"
        ),
    }
    if not settings.get_count("num_local_experts"):
        keys["intermediate_size"] = settings.get_size("shared_intermediate_size")
    return keys


def _restate_lfm2(settings: Settings) -> Config:
    keys = _state_flags(settings, "conv_bias")
    if not settings.get_list("layer_types") and settings.get("full_attn_idxs") is None:
        keys["full_attn_idxs"] = list(range(settings.blocks))
    return keys


def _restate_dense_lfm2(settings: Settings) -> Config:
    return _restate_lfm2(settings) | {"block_dim": settings.hidden}


def _restate_lfm2_moe(settings: Settings) -> Config:
    return _restate_lfm2(settings) | {"norm_topk_prob": settings.get("norm_topk_prob") is not False}


_LLAMA = ConfigReader(
    ("rms_norm_eps", "rope_theta", "max_position_embeddings"), _ALL_SCALINGS, assume=_assume_silu
)
_UNSCALED = ConfigReader(_WITH_CONTEXT, (), assume=_assume_silu_and_even_heads)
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

_HYBRID_QWEN = MlxForm(from_mlx=(_take_one_from_norms, _put_taps_last))
_LATENT = MlxForm(from_mlx=(_refuse_absorbed_attention,))

MLX_FORMS = {
    "llama": MlxForm(_LLAMA),
    "smollm3": MlxForm(
        _LLAMA._replace(needed_keys=(*_WITH_CONTEXT, "no_rope_layer_interval")), ignores_window=True
    ),
    "mistral": MlxForm(_LLAMA._replace(needed_keys=_WITH_CONTEXT), ignores_window=True),
    "mixtral": MlxForm(
        _UNSCALED._replace(needed_keys=(*_USUAL_KEYS, "num_local_experts", "num_experts_per_tok")),
        ignores_window=True,
    ),
    "qwen2": MlxForm(_UNSCALED._replace(rope_scalings=_ALL_SCALINGS), ignores_window=True),
    "qwen3": MlxForm(
        ConfigReader((*_WITH_CONTEXT, "head_dim"), _ALL_SCALINGS, assume=_assume_plain_qwen3),
        ignores_window=True,
    ),
    "qwen3_moe": MlxForm(
        ConfigReader(
            (*_WITH_CONTEXT, "head_dim", *_QWEN3_MOE_KEYS),
            (),
            restate=_restate_qwen3_moe,
            assume=_assume_plain_qwen3,
        ),
        ignores_window=True,
    ),
    "gemma": MlxForm(_GEMMA, is_tied=True),
    "gemma2": MlxForm(
        _GEMMA._replace(needed_keys=(*_GEMMA.needed_keys, *_GEMMA2_KEYS)),
        is_tied=True,
        ignores_window=True,
    ),
    "gemma3_text": MlxForm(
        ConfigReader(_GEMMA3_KEYS, _ALL_SCALINGS, restate=_restate_gemma3, assume=_assume_gemma3)
    ),
    "glm4": MlxForm(
        ConfigReader(
            (*_USUAL_KEYS, "head_dim", "attention_bias", "partial_rotary_factor"),
            (),
            assume=_assume_silu,
        ),
        is_tied=False,
        has_adjacent_rope=True,
    ),
    "granite": MlxForm(
        _UNSCALED._replace(
            needed_keys=_GRANITE_KEYS,
            rope_scalings=_ALL_SCALINGS,
            restate=lambda settings: _state_flags(settings, "attention_bias", "mlp_bias"),
        )
    ),
    "granitemoehybrid": MlxForm(
        _UNSCALED._replace(needed_keys=_GRANITE_KEYS, restate=_restate_granite4),
        to_mlx=(_put_taps_first, _split_granite_mlps),
        from_mlx=(_put_taps_last, _fuse_granite_mlps),
    ),
    "hunyuan_v1_dense": MlxForm(
        ConfigReader(
            _USUAL_KEYS,
            ("dynamic",),
            rope_kind_key="type",
            restate=_restate_hunyuan,
            assume=lambda settings: _assume_silu(settings) | {"use_qk_norm": True},
            explain=_explain_hunyuan,
        )
    ),
    "lfm2": MlxForm(
        ConfigReader(
            (*_LFM2_KEYS, *_LFM2_WIDTH_KEYS),
            (),
            restate=_restate_dense_lfm2,
            assume=assume_even_heads,
        ),
        to_mlx=(_put_taps_first,),
        from_mlx=(_put_taps_last,),
        is_tied=True,
    ),
    "lfm2_moe": MlxForm(
        ConfigReader(
            (*_LFM2_KEYS, "num_dense_layers", "use_expert_bias", "num_experts_per_tok"),
            (),
            restate=_restate_lfm2_moe,
            assume=assume_even_heads,
        ),
        to_mlx=(_put_taps_first, _name_dense_mlps),
        from_mlx=(_put_taps_last, _number_dense_mlps),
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
            rope_scalings=("longrope",), rope_kind_key="type", restate=_restate_phi3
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
    **dict.fromkeys(("deepseek_v2", "glm4_moe", "gpt_oss", "ministral3", "phimoe"), MlxForm()),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), _LATENT),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _HYBRID_QWEN),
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

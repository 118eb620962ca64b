"""The architectures that we know, one row each, and the questions that a config.json answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from uqff.errors import quote
from uqff.models import modules as m
from uqff.models.sizes import Config, Sizes

_TWO_NORMS = ("input_layernorm", "post_attention_layernorm")
_GEMMA_NORMS = (*_TWO_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
_BIASED = m.Attention("attention_bias")
_NORMED = m.Attention("attention_bias", head_norms=True)


@dataclass(frozen=True, slots=True)
class Architecture:
    name: str  # the config's `model_type`
    class_name: str  # the entry in the config's `architectures`
    attention: m.Module = _BIASED
    mlp: m.Module = field(default_factory=m.GatedMlp)
    defaults: Config = field(
        default_factory=dict
    )  # what transformers assumes for a key that configs leave out
    tied: bool = False  # the same, for `tie_word_embeddings`
    norms: tuple[str, ...] = _TWO_NORMS
    final_norm: str = "norm"
    norm_bias: bool = False
    head_bias: str | bool = False
    prefix: str = ""  # before the name of every tensor of the text model
    honours_adjacent_rope: bool = True  # whether the engine heeds `_mistralrs_qk_rope_layout`
    router_is_layer: bool = False
    sliced: tuple[
        str, ...
    ] = ()  # the ends of the keys of layers that the engine cuts in two as it loads them
    stacks_records: bool = (
        False  # whether 0.x files written on a GPU hold each projection of all experts as one
    )
    experts_only: bool = False  # whether 0.x files may leave attention to the residual
    head_record_last: bool = False
    embeds: bool = False  # whether the engine also runs it as an embedding model, which has no head


_GEMMA3 = Architecture(
    "gemma3_text",
    "Gemma3ForCausalLM",
    _NORMED,
    # Published configs with vision leave out every size that equals its default.
    defaults={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
    },
    tied=True,
    norms=_GEMMA_NORMS,
    embeds=True,
)
_DEEPSEEK = Architecture(
    "deepseek_v2",
    "DeepseekV2ForCausalLM",
    m.latent_attention,
    m.DeepseekMoe(corrected=False, bias="mlp_bias"),
    honours_adjacent_rope=False,
    stacks_records=True,
    experts_only=True,
)
_CORRECTED = replace(
    _DEEPSEEK, mlp=m.DeepseekMoe(corrected=True), defaults={"first_k_dense_replace": 1}
)

_ROWS = (
    Architecture("llama", "LlamaForCausalLM", mlp=m.GatedMlp("mlp_bias")),
    Architecture(
        "mistral", "MistralForCausalLM", m.Attention(), defaults={"num_key_value_heads": 8}
    ),
    Architecture("smollm3", "SmolLM3ForCausalLM", mlp=m.GatedMlp("mlp_bias"), tied=True),
    Architecture("qwen2", "Qwen2ForCausalLM", m.Attention(bias=True, output_bias=False)),
    Architecture("qwen3", "Qwen3ForCausalLM", _NORMED, defaults={"head_dim": 128}, embeds=True),
    Architecture("gemma", "GemmaForCausalLM", defaults={"head_dim": 256}, tied=True),
    Architecture(
        "gemma2", "Gemma2ForCausalLM", defaults={"head_dim": 256}, tied=True, norms=_GEMMA_NORMS
    ),
    _GEMMA3,
    replace(
        _GEMMA3,
        name="gemma3",
        class_name="Gemma3ForConditionalGeneration",
        prefix="language_model.",
        embeds=False,
    ),
    Architecture(
        "glm4",
        "Glm4ForCausalLM",
        m.Attention("attention_bias", output_bias=False),
        m.FusedMlp("halves"),
        defaults={"head_dim": 128, "attention_bias": True},
        norms=(*_TWO_NORMS, "post_self_attn_layernorm", "post_mlp_layernorm"),
        honours_adjacent_rope=False,
        sliced=(".mlp.gate_up_proj",),
    ),
    Architecture(
        "phi",
        "PhiForCausalLM",
        m.Attention(bias=True, output="dense", head_layernorms="qk_layernorm"),
        m.PlainMlp("fc1", "fc2", bias=True),
        norms=("input_layernorm",),
        final_norm="final_layernorm",
        norm_bias=True,
        head_bias=True,
    ),
    Architecture("phi3", "Phi3ForCausalLM", m.fused_attention, m.FusedMlp("one")),
    Architecture(
        "starcoder2",
        "Starcoder2ForCausalLM",
        m.Attention("use_bias"),
        m.PlainMlp("c_fc", "c_proj", "use_bias"),
        defaults={"use_bias": True},
        tied=True,
        norm_bias=True,
    ),
    Architecture(
        "mixtral", "MixtralForCausalLM", m.Attention(), m.NumberedMoe("one"), router_is_layer=True
    ),
    Architecture(
        "phimoe",
        "PhiMoEForCausalLM",
        mlp=m.NumberedMoe("none"),
        norm_bias=True,
        head_bias="lm_head_bias",
        experts_only=True,
    ),
    Architecture("qwen3_moe", "Qwen3MoeForCausalLM", _NORMED, m.QwenMoe(), stacks_records=True),
    _DEEPSEEK,
    replace(
        _CORRECTED,
        name="deepseek_v3",
        class_name="DeepseekV3ForCausalLM",
        defaults={"first_k_dense_replace": 3},
    ),
    replace(_CORRECTED, name="glm4_moe_lite", class_name="Glm4MoeLiteForCausalLM"),
    replace(
        _CORRECTED,
        name="glm4_moe",
        class_name="Glm4MoeForCausalLM",
        attention=m.Attention("attention_bias", output_bias=False, head_norms="use_qk_norm"),
        honours_adjacent_rope=True,
    ),
    Architecture(
        "qwen3_next",
        "Qwen3NextForCausalLM",
        m.qwen_next_mixer,
        m.QwenMoe(shared=True),
        defaults={"head_dim": 256},
        stacks_records=True,
    ),
    Architecture(
        "granitemoehybrid",
        "GraniteMoeHybridForCausalLM",
        m.granite_mixer,
        m.granite_mlp,
        defaults={"mamba_conv_bias": True},
        router_is_layer=True,
    ),
    Architecture(
        "gpt_oss",
        "GptOssForCausalLM",
        m.Attention("attention_bias", sinks=True),
        m.gpt_oss_moe,
        defaults={"head_dim": 64, "attention_bias": True},
        head_record_last=True,
    ),
)
ARCHITECTURES = {row.name: row for row in _ROWS}
_BY_CLASS = {row.class_name.lower(): row for row in _ROWS}


def named(config: Config) -> str:
    """What a config calls its architecture, for a message."""
    name = config.get("model_type") or class_name(config) or config.get("architecture")
    return quote(name) if name else "(unnamed)"


def class_name(config: Config) -> str:
    """The model class that the config names first, or an empty string."""
    names = config.get("architectures")
    return names[0] if isinstance(names, list) and names and isinstance(names[0], str) else ""


def architecture(config: Config) -> Architecture | None:
    name = config.get("model_type")
    if name is None:
        row = _BY_CLASS.get(class_name(config).lower())
    else:
        row = ARCHITECTURES.get(name) if isinstance(name, str) else None
    # A text model may carry the name of its multimodal family.
    return (
        _GEMMA3
        if row is not None and row.name == "gemma3" and text_config(config) is config
        else row
    )


def text_config(config: Config) -> Mapping[str, Any]:
    nested = config.get("text_config")
    return nested if isinstance(nested, Mapping) else config


def sizes(config: Config) -> Sizes:
    row = architecture(config)
    return Sizes(text_config(config), {} if row is None else row.defaults)


def adds_one(config: Config) -> bool:
    """Whether the model's norms add 1 to their weights."""
    return str(config.get("model_type")).startswith(("gemma", "qwen3_next"))


def is_tied(config: Config) -> bool:
    """Whether the head is the token embedding."""
    for level in (config, text_config(config)):
        if isinstance(tied := level.get("tie_word_embeddings"), bool):
            return tied
    row = architecture(config)
    return row is not None and row.tied


def head_counts(config: Config) -> tuple[int, int]:
    """The numbers of attention heads and of key-value heads."""
    found = sizes(config)
    return found.heads, found.kv_heads

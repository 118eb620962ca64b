"""Qwen3.5, dense or a mixture, and the experimental Qwen4. Most of their blocks are linear."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from uqff.architectures.config_reader import ConfigReader, list_needed_keys
from uqff.architectures.description import Architecture, MistralRsLoader, add_towers
from uqff.architectures.example import Dimensions
from uqff.architectures.families.qwen import (
    HybridAttention,
    has_full_attention,
    list_next_moe,
    make_next_example,
)
from uqff.architectures.families.qwen_vl import QWEN3_LOADER, QWEN3_TOWERS
from uqff.architectures.modules import GatedMlp
from uqff.architectures.parts import Linear, ModulePart, Parameter, list_norm
from uqff.architectures.roles import Role
from uqff.architectures.rope import read_rope
from uqff.architectures.settings import Settings
from uqff.architectures.towers import restate_nested
from uqff.core.model import Config

_ATTENTION = HybridAttention(has_fused_inputs=False)


def _make_example(sizes: Dimensions) -> dict[str, Any]:
    rotated_pairs = sizes.head_dim // 8
    rope = {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [(rotated_pairs + 2 - axis) // 3 for axis in range(3)],
    }
    return make_next_example(sizes) | {"rope_parameters": rope}


def _restate_rope(settings: Settings) -> Config:
    """mistral.rs reads all that concerns rope from `rope_parameters`."""
    rope = read_rope(settings)
    usual = {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    return {"rope_parameters": {"mrope_section": [11, 11, 10], **usual, **rope.config}}


_READER = ConfigReader(
    needed_keys=list_needed_keys("head_dim", without=("rope_theta",)),
    rope_scalings=("default",),
    reads_rope_parameters=True,
    restate=_restate_rope,
    # Its tower is Qwen3-VL's to mistral.rs, which by default feeds three more blocks from it.
    restate_towers=lambda whole: restate_nested(
        whole, "vision_config", {"deepstack_visual_indexes": []}
    ),
)

QWEN3_5_TEXT = Architecture(
    name="qwen3_5_text",
    class_name="Qwen3_5ForCausalLM",
    attention=_ATTENTION,
    mlp=GatedMlp(),
    norms_add_one=True,
    renames={r"^model\.language_model\.": "model."},
    defaults={
        "head_dim": 256,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
    },
    mistralrs=MistralRsLoader(config=_READER),
    example=_make_example,
)

QWEN3_5_MOE_TEXT = replace(
    QWEN3_5_TEXT,
    name="qwen3_5_moe_text",
    class_name="Qwen3_5MoeForCausalLM",
    mlp=list_next_moe,
    mistralrs=None,
)


def _add_vision(text_model: Architecture, name: str, class_name: str) -> Architecture:
    return add_towers(
        text_model,
        name=name,
        class_name=class_name,
        body="model.language_model.",
        renames={},
        towers=QWEN3_TOWERS,
        mistralrs=QWEN3_LOADER._replace(config=_READER),
    )


QWEN3_5 = _add_vision(QWEN3_5_TEXT, "qwen3_5", "Qwen3_5ForConditionalGeneration")
QWEN3_5_MOE = _add_vision(QWEN3_5_MOE_TEXT, "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration")


def _list_stream_mixer(key: str, settings: Settings, injects: bool = True) -> Iterator[ModulePart]:
    """List a hyper-connection, which mixes several residual streams into a module's input."""
    streams, rank = settings.get_size("hc_count"), settings.get_size("hc_lowrank")
    width = streams * settings.hidden
    yield from list_norm(f"{key}.hc_norm", Role.OTHER_NORM, width)
    yield Linear(f"{key}.input_mix_weight_down", Role.OTHER, rank, width)
    yield Linear(f"{key}.input_mix_weight_up", Role.OTHER, width, rank)
    if injects:
        yield Linear(f"{key}.block_inject_weight", Role.OTHER, streams, width)


def _list_ngram_input(settings: Settings) -> Iterator[ModulePart]:
    """List what adds embeddings of n-grams to a block. Their table has a size of its own."""
    width, embedded = (
        settings.get_size("hc_count") * settings.hidden,
        settings.get_size("ple_embed_dim"),
    )
    kernel = settings.get_size("ple_conv_kernel_size", 4)
    yield Linear("ple.key_proj", Role.OTHER, width, embedded)
    yield Linear("ple.value_proj", Role.OTHER, settings.hidden, embedded)
    yield Parameter("ple.conv1d.weight", Role.OTHER, (width, 1, kernel))
    for name in ("key", "query", "conv"):
        yield from list_norm(f"ple.norm_{name}", Role.OTHER_NORM, width)


def _list_qwen4_attention(settings: Settings, block: int) -> Iterator[ModulePart]:
    if block + 1 in settings.get_list("ple_layer_ids"):
        yield from _list_ngram_input(settings)
    yield from _list_stream_mixer("attn_hyper_connection", settings)
    yield from _ATTENTION(settings, block)
    if has_full_attention(settings, block):  # an indexer picks the tokens to attend to
        key, head_dim = "self_attn.indexer", settings.get_size("indexer_head_dim")
        heads = settings.get_size("indexer_n_heads") + settings.get_size("indexer_kv_heads")
        yield Linear(
            f"{key}.index_qk_proj", Role.OTHER_ATTENTION, heads * head_dim, settings.hidden
        )
        yield from list_norm(f"{key}.q_layernorm", Role.OTHER_NORM, head_dim)
        yield from list_norm(f"{key}.k_layernorm", Role.OTHER_NORM, head_dim)


def _list_qwen4_moe(settings: Settings, block: int) -> Iterator[ModulePart]:
    yield from _list_stream_mixer("mlp_hyper_connection", settings)
    yield from list_next_moe(settings, block)


QWEN4_EXP = replace(
    QWEN3_5_MOE,
    name="qwen4_exp",
    class_name="Qwen4ExpForConditionalGeneration",
    attention=_list_qwen4_attention,
    mlp=_list_qwen4_moe,
    norms={},
    other_parts=lambda settings: _list_stream_mixer("hyper_connection_mixer", settings, False),
    final_norm=None,
    defaults={**QWEN3_5_TEXT.defaults, "hc_count": 4, "hc_lowrank": 320},
    text_model=None,
    mistralrs=QWEN3_LOADER._replace(
        config=_READER, plain_keys=r"^model\.visual\.|\.ngram_embedding\."
    ),
)

ARCHITECTURES = (QWEN3_5_TEXT, QWEN3_5_MOE_TEXT, QWEN3_5, QWEN3_5_MOE, QWEN4_EXP)

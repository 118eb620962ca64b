"""GPT-OSS, whose experts are fused, have biases, and are published in MXFP4."""

from collections.abc import Iterator
from typing import Any

from uqff.architectures.config_reader import ConfigReader, list_layer_types, list_needed_keys
from uqff.architectures.description import Architecture, MistralRsLoader
from uqff.architectures.example import Dimensions
from uqff.architectures.families.mistral import make_mixtral_example
from uqff.architectures.modules import Attention
from uqff.architectures.parts import ExpertForm, FusedExperts, Linear, ModulePart, Parameter
from uqff.architectures.roles import Role
from uqff.architectures.settings import QUANTIZATION_KEY, Settings
from uqff.core.model import Config
from uqff.limits import MAX_BLOCKS_OR_EXPERTS

_MXFP4_BLOCK_SIZE, _MXFP4_BLOCK_NBYTES = 32, 16


def _list_moe(settings: Settings, block: int) -> Iterator[ModulePart]:
    count = settings.get_size("num_local_experts", most=MAX_BLOCKS_OR_EXPERTS)
    hidden, width = settings.hidden, settings.get_size("intermediate_size")
    quantization = settings.get(QUANTIZATION_KEY)
    is_packed = isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"

    yield Linear("mlp.router", Role.ROUTER, count, hidden, has_bias=True)
    if not is_packed:
        yield FusedExperts("mlp.experts", count, hidden, width, is_transposed=True)
    for matrix, role, rows, columns in (
        ("gate_up_proj", Role.EXPERT_GATE_UP, 2 * width, hidden),
        ("down_proj", Role.EXPERT_DOWN, hidden, width),
    ):
        name = f"mlp.experts.{matrix}"
        if is_packed:
            grid = (count, rows, columns // _MXFP4_BLOCK_SIZE)
            yield Parameter(f"{name}_blocks", role, (*grid, _MXFP4_BLOCK_NBYTES))
            yield Parameter(f"{name}_scales", role, grid)
        yield Parameter(f"{name}_bias", role, (count, rows))


def _make_example(sizes: Dimensions) -> dict[str, Any]:
    return make_mixtral_example(sizes) | {
        "head_dim": sizes.head_dim,
        "attention_bias": True,
        "sliding_window": 128,
        "layer_types": sizes.alternate("sliding_attention", "full_attention"),
    }


def _restate(settings: Settings) -> Config:
    """Unless told otherwise, transformers rounds the bounds of YaRN, and mistral.rs does not."""
    keys: Config = {
        "layer_types": settings.get_list("layer_types") or list_layer_types(settings.blocks, 2)
    }
    if scaling := settings.get("rope_scaling"):
        keys["rope_scaling"] = {"truncate": True} | scaling
    return keys


_NEEDED_KEYS = (
    "attention_bias",
    "head_dim",
    "num_experts_per_tok",
    "num_local_experts",
    "sliding_window",
)

GPT_OSS = Architecture(
    name="gpt_oss",
    class_name="GptOssForCausalLM",
    attention=Attention(bias="attention_bias", has_sinks=True),
    mlp=_list_moe,
    expert_form=ExpertForm.INTERLEAVED,
    defaults={
        "head_dim": 64,
        "attention_bias": True,
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 4,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "sliding_window": 128,
    },
    aliases={"num_local_experts": "num_experts"},
    mistralrs=MistralRsLoader(
        config=ConfigReader(
            needed_keys=list_needed_keys(*_NEEDED_KEYS), rope_scalings=("yarn",), restate=_restate
        ),
        runs_mxfp4_experts=True,
    ),
    example=_make_example,
)

ARCHITECTURES = (GPT_OSS,)

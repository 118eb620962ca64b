"""GPT-OSS, whose experts are fused, have biases, and are published in MXFP4."""

from collections.abc import Iterator
from typing import Any

from uqff.architectures.description import Architecture, MistralRsLoader
from uqff.architectures.example import Dimensions
from uqff.architectures.families.mistral import make_mixtral_example
from uqff.architectures.modules import Attention
from uqff.architectures.parts import Linear, ModulePart, Parameter
from uqff.architectures.roles import Role
from uqff.architectures.settings import QUANTIZATION_KEY, Settings
from uqff.limits import MAX_BLOCKS_OR_EXPERTS

_MXFP4_BLOCK_SIZE, _MXFP4_BLOCK_NBYTES = 32, 16


def _list_moe(settings: Settings, block: int) -> Iterator[ModulePart]:
    count = settings.get_size("num_local_experts", most=MAX_BLOCKS_OR_EXPERTS)
    hidden, width = settings.hidden, settings.get_size("intermediate_size")
    quantization = settings.get(QUANTIZATION_KEY)
    is_packed = isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"
    role = Role.OTHER_EXPERT

    yield Linear("mlp.router", Role.ROUTER, count, hidden, has_bias=True)
    for matrix, rows, columns in (
        ("gate_up_proj", 2 * width, hidden),
        ("down_proj", hidden, width),
    ):
        name = f"mlp.experts.{matrix}"
        if is_packed:
            grid = (count, rows, columns // _MXFP4_BLOCK_SIZE)
            yield Parameter(f"{name}_blocks", role, (*grid, _MXFP4_BLOCK_NBYTES))
            yield Parameter(f"{name}_scales", role, grid)
        else:
            yield Parameter(name, role, (count, columns, rows))  # each matrix is transposed
        yield Parameter(f"{name}_bias", role, (count, rows))


def _make_example(sizes: Dimensions) -> dict[str, Any]:
    return make_mixtral_example(sizes) | {
        "head_dim": sizes.head_dim,
        "attention_bias": True,
        "sliding_window": 128,
        "layer_types": sizes.alternate("sliding_attention", "full_attention"),
    }


GPT_OSS = Architecture(
    name="gpt_oss",
    class_name="GptOssForCausalLM",
    attention=Attention(bias="attention_bias", has_sinks=True),
    mlp=_list_moe,
    defaults={"head_dim": 64, "attention_bias": True},
    mistralrs=MistralRsLoader(runs_mxfp4_experts=True),
    example=_make_example,
)

ARCHITECTURES = (GPT_OSS,)

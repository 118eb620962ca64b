"""The engine's policy for UQFF 1.2: which tensors become layers, and which type each layer gets."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from uqff.core.model import Config, Model
from uqff.core.recode import decode_view, recode
from uqff.core.view import View
from uqff.formats.uqff1.writing import LayerViews
from uqff.models.architectures import architecture
from uqff.models.experts import STACKED, stack_experts
from uqff.models.prequantized import without_quantization
from uqff.models.tying import settle_tying
from uqff.quant.codec import Codec, Family
from uqff.quant.dense import Dense
from uqff.quant.dtypes import BF16, F16, F32
from uqff.quant.types import TYPES

# The engine reads these as plain tensors, and looks for those in the residual only.
_ROUTER = re.compile(r"(^|\.)(gate|router|router\.layer|router\.proj|shared_expert_gate)$")
_TABLE = re.compile(
    r"(^|\.)(position_embeddings?|pos_embed|pos_emb|embed_positions|wpe|token_type_embeddings)$"
)
_FUSED_STACK = re.compile(
    r"\.block_sparse_moe\.(in|out)put_linear$"
)  # Granite's experts, which stay fused

_PROMOTED = {
    **dict.fromkeys(("q2k", "q3k", "q4k", "q4_0", "q4_1"), "q6k"),
    **dict.fromkeys(("q5k", "q6k", "q8k", "q5_0", "q5_1", "q8_1"), "q8_0"),
    **dict.fromkeys(("afq2", "afq3", "afq4"), "afq6"),
    "afq6": "afq8",
}
_SHORTER_BLOCKS = {
    "q2k": "q4_0",
    "q3k": "q4_0",
    "q4k": "q4_1",
    "q5k": "q5_0",
    "q6k": "q5_1",
    "q8k": "q8_1",
}
_NEAREST_GGML = {
    "afq2": "q2k",
    "afq3": "q3k",
    **dict.fromkeys(("afq4", "hqq4", "mxfp4"), "q4k"),
    "afq6": "q6k",
    **dict.fromkeys(("afq8", "hqq8", "fp8", "f8q8"), "q8_0"),
}


@dataclass(frozen=True, slots=True)
class Arrangement:
    """Where each tensor of a model goes in an export. No weight has changed its type yet."""

    layers: dict[str, LayerViews]
    residual: dict[str, View]
    dropped: dict[str, str]  # with the reason
    config: Config | None


def _is_layer(name: str, view: View, router_is_layer: bool) -> bool:
    key = name.removesuffix(".weight")
    if key in (name, "") or not view.dtype.is_float or not view.size or _TABLE.search(key):
        return False
    if key.endswith(".weight"):  # its entries would read as those of another layer
        return False
    rank = 3 if STACKED.fullmatch(name) or _FUSED_STACK.search(key) else 2
    return len(view.shape) == rank and (router_is_layer or not _ROUTER.search(key))


def arrange(model: Model) -> Arrangement:
    """Divide a model in the Hugging Face layout into layers and a residual."""
    views = stack_experts(model.views)
    config = None if model.config is None else without_quantization(model.config)
    dropped = {} if config is None else settle_tying(views, config, model.name)
    known = architecture(config or {})
    router_is_layer = known is not None and known.router_is_layer
    layers = {}
    for name in [name for name, view in views.items() if _is_layer(name, view, router_is_layer)]:
        key, weight = name.removesuffix(".weight"), views.pop(name)
        # A bias left in the residual would be dropped without a word. As F32 it runs beside every type.
        fits = f"{key}.bias" in views and views[f"{key}.bias"].shape == weight.shape[:-1]
        layers[key] = LayerViews(
            weight, recode(views.pop(f"{key}.bias"), Dense(F32)) if fits else None
        )
    return Arrangement(
        layers, {name: decode_view(view) for name, view in views.items()}, dropped, config
    )


def promoted(key: str, default: Codec) -> Codec:
    """The embedding and the head get more bits than the rest."""
    if key.rpartition(".")[2] in ("embed_tokens", "lm_head"):
        return TYPES[_PROMOTED.get(default.name, default.name)]
    return default


def portable_dense(weight: View) -> Dense:
    """How to store a layer without loss so that the engine runs it whatever its own dtype is."""
    return Dense(weight.dtype if weight.dtype in (BF16, F16) else F32, Family.GGML)


Fit: TypeAlias = Callable[..., tuple[Codec, str | None]]
"""`fitted`, or its like for another engine."""


def is_sliced(key: str, config: Config | None) -> bool:
    """Whether the engine cuts the layer in two as it loads it."""
    known = architecture(config or {})
    return known is not None and key.endswith(known.sliced)


def fitted(
    weight: View, codec: Codec, *, pinned: bool = False, sliced: bool = False
) -> tuple[Codec, str | None]:
    """The nearest type that holds the layer and that the engine runs, with the reason if it is another."""
    reasons = []
    # AFQ experts run on Metal, so whoever asks for them by name gets them.
    if (
        len(weight.shape) == 3
        and codec.name in _NEAREST_GGML
        and not (pinned and codec.family == Family.AFQ)
    ):
        reasons.append(
            f"the engine cannot run {codec.name} experts"
            + " on a CPU" * (codec.family == Family.AFQ)
        )
        codec = TYPES[_NEAREST_GGML[codec.name]]
    # The blocks of F8Q8 run on across the ends of rows that they do not divide.
    straddles = codec.family == Family.F8Q8 and weight.shape[-1] % codec.block_size != 0
    if sliced and (straddles or codec.family in (Family.HQQ, Family.FP8)):
        reasons.append(f"the engine cuts this layer in two, which it cannot do in {codec.name}")
        codec = TYPES[_NEAREST_GGML[codec.name]]
    cause = None
    while misfit := codec.find_misfit(weight.shape):
        codec, cause = (
            TYPES.get(_SHORTER_BLOCKS.get(codec.name, "")) or portable_dense(weight),
            misfit,
        )
    return codec, ", and ".join([*reasons, *filter(None, [cause])]) or None

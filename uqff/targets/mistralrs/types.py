"""Which types mistral.rs runs in which layers, and what to use instead."""

from uqff.architectures.description import MistralRsLoader
from uqff.architectures.roles import Role
from uqff.quant.codec import Codec, Family
from uqff.quant.types import TYPES
from uqff.records.families import is_storable
from uqff.targets.target import Layer, TypeChoice
from uqff.targets.types import fit_shape, list_quantized_types

UNLOADABLE = frozenset({"q8_1", "q8k"})
"""Types that mistral.rs writes and then refuses to load."""

WRONG_ON_CPU = "mistral.rs computes mxfp4 experts wrongly on a CPU, without a word"

_FAILING_AS_EXPERTS = (Family.HQQ, Family.FP8, Family.F8Q8, Family.MXFP4)

# The GGML types run in every layer. These have about as many bits as the types that do not.
_NEAREST_GGML = {
    "afq2": "q2k",
    "afq3": "q3k",
    **dict.fromkeys(("afq4", "hqq4", "mxfp4"), "q4k"),
    "afq6": "q6k",
    **dict.fromkeys(("afq8", "hqq8", "fp8", "f8q8"), "q8_0"),
}


def explain_layer_misfit(loader: MistralRsLoader, layer: Layer, codec: Codec) -> str | None:
    """Say why mistral.rs cannot run this layer in a type that it runs elsewhere, if it cannot."""
    if len(layer.weight.shape) == 3:
        if codec.family == Family.AFQ:
            return f"mistral.rs cannot run {codec.name} experts on a CPU"
        if codec.family == Family.MXFP4 and loader.runs_mxfp4_experts:
            return WRONG_ON_CPU
        if codec.family in _FAILING_AS_EXPERTS:
            return f"mistral.rs cannot run {codec.name} experts"
    elif loader.cuts_gate_up and layer.place.role == Role.GATE_UP and not _can_cut(layer, codec):
        return f"mistral.rs cuts this layer in two, which it cannot do in {codec.name}"
    return None


def _can_cut(layer: Layer, codec: Codec) -> bool:
    if codec.family == Family.F8Q8:  # its blocks run on past the end of a row that they do not fill
        return bool(layer.weight.shape) and codec.can_move_rows(layer.weight.shape[-1])
    return codec.family not in (Family.HQQ, Family.FP8)


def runs_on_gpu_only(loader: MistralRsLoader, layer: Layer, codec: Codec) -> bool:
    """Tell whether the layer is experts in a type that only those who ask by name should get."""
    is_native = codec.family == Family.MXFP4 and loader.runs_mxfp4_experts
    return len(layer.weight.shape) == 3 and (codec.family == Family.AFQ or is_native)


def find_nearest_type(
    loader: MistralRsLoader, layer: Layer, codec: Codec, *, is_pinned: bool
) -> TypeChoice:
    """Return the type nearest to `codec` that holds the layer and that mistral.rs runs it in."""
    if not is_storable(codec):  # IQ4_NL or IQ4_XS, whose bits q4k and q4_0 both come nearest to
        nearest = TYPES["q4_0" if TYPES["q4k"].find_misfit(layer.weight.shape) else "q4k"]
        return TypeChoice(fit_shape(layer.weight, nearest).codec, f"UQFF has no type {codec.name}")
    misfit = None
    if not (is_pinned and runs_on_gpu_only(loader, layer, codec)):
        misfit = explain_layer_misfit(loader, layer, codec)
    choice = fit_shape(layer.weight, TYPES[_NEAREST_GGML[codec.name]] if misfit else codec)
    return TypeChoice(choice.codec, ", and ".join(filter(None, (misfit, choice.reason))) or None)


def explain_unstorable(layer: Layer) -> str | None:
    """Say why no version of UQFF can hand a layer's blocks to mistral.rs as they are, if so."""
    codec = layer.weight.codec
    decoded = list_quantized_types(layer.weight) if layer.weight.is_dense else []
    if len(decoded) > 1:
        return f"its pieces have different types, {' and '.join(decoded)}, and a layer has one"
    if decoded:
        return (
            f"{decoded[0]} must be decoded to be stacked, joined or reordered as mistral.rs needs"
        )
    if not is_storable(codec):
        return f"UQFF has no type {codec.name}"
    return f"mistral.rs cannot load {codec.name}" if codec.name in UNLOADABLE else None

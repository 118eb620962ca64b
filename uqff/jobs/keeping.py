"""Keeping stored bytes on the way into UQFF, and re-encoding only with the caller's consent."""

from collections import Counter
from collections.abc import Iterable

from uqff.core.arrange import Concat, Rows, Transposed
from uqff.core.model import Config, Model
from uqff.core.recode import Cast, decode_view, recode
from uqff.core.view import View
from uqff.errors import ArgumentError, UnsupportedError
from uqff.jobs.convert import Conversion, Recoded
from uqff.models.pins import layer_codec
from uqff.models.policy import Fit, fitted
from uqff.models.prequantized import without_quantization
from uqff.quant.codec import Codec
from uqff.quant.dense import GGML_DENSE, Dense
from uqff.quant.names import UNLOADABLE
from uqff.records.families import is_storable


def quantized_types(view: View) -> set[str]:
    """The quantized types behind a view. One that is dense and has any was decoded to be joined or reordered."""
    if not view.is_dense:
        return {view.codec.name}
    if isinstance(view, Concat):
        return set().union(*map(quantized_types, view.views))
    return quantized_types(view.base) if isinstance(view, Cast | Rows | Transposed) else set()


def obstacle(weight: View) -> str | None:
    """Why no version of UQFF can hold these very blocks for the engine, if none can."""
    if weight.is_dense and (types := quantized_types(weight)):
        if len(types) > 1:
            return f"its pieces have different types, {' and '.join(sorted(types))}, and a layer has one"
        return (
            f"{types.pop()} must be decoded to be stacked, joined or reordered as the engine needs"
        )
    if not is_storable(weight.codec):
        return f"UQFF has no type {weight.codec.name}"
    return (
        f"mistral.rs cannot load {weight.codec.name}" if weight.codec.name in UNLOADABLE else None
    )


def changed(work: Conversion, name: str, view: View, codec: Codec, reason: str) -> View:
    """`view` in another type, noted in the result unless only its container differs."""
    before = "+".join(sorted(quantized_types(view))) or view.codec.name
    if before != codec.name:
        work.recoded.append(Recoded(name, before, codec.name, reason))
    return recode(view, codec)


def fall_back(work: Conversion, name: str, weight: View, cause: str, fit: Fit = fitted) -> View:
    if work.recipe.fallback is None:
        remedy = "--fallback q8_0 (fallback=) re-encodes such layers, and --fallback f32 keeps their values"
        raise UnsupportedError("type-kept", f"{cause}; {remedy}", file=work.model.name, tensor=name)
    codec, also = fit(weight, layer_codec(work.recipe.fallback))
    return changed(work, name, weight, codec, cause if also is None else f"{cause}, and {also}")


def check_options(work: Conversion) -> None:
    if work.recipe.dtype not in (None, *GGML_DENSE.values()):
        raise ArgumentError(
            "the engine runs dense tensors in bf16, f16 and f32 only; choose one of those as the dtype"
        )
    if work.recipe.fallback in UNLOADABLE:
        raise ArgumentError(
            f"mistral.rs cannot load {work.recipe.fallback}; choose another fallback, such as q8_0"
        )


def residual_tensor(work: Conversion, name: str, view: View) -> View:
    if work.recipe.dtype is not None and view.dtype.is_float:
        return recode(view, Dense(work.recipe.dtype))
    if quantized_types(view):
        return changed(
            work, name, view, decode_view(view).codec, "the engine reads it as a plain tensor"
        )
    return view


def export_config(model: Model) -> Config | None:
    """Without the settings of a quantization that the tensors no longer have."""
    if model.config is None:
        return None
    packed = any(name.endswith("_proj_blocks") for name in model.views)
    return dict(model.config) if packed else without_quantization(model.config)


def set_name(model: Model, weights: Iterable[View]) -> str:
    """A UQFF source's own stem, else the quantized type that holds the most values."""
    if (
        model.format == "uqff"
        and model.variant
        and model.variant.replace(".", "_").replace("-", "_").isidentifier()
    ):
        return model.variant
    totals: Counter[tuple[bool, str]] = Counter()
    for weight in weights:
        totals[not weight.is_dense, weight.codec.name] += weight.size
    return max(totals, key=lambda kind: (kind[0], totals[kind], kind[1]))[1]

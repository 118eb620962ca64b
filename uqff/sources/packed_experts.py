"""Experts that are published in MXFP4, as those of GPT-OSS are.

Such a checkpoint holds the codes and the scales of a fused stack as two tensors of bytes, in the
very layout that UQFF has for the type. So they become one quantized view, and are never decoded
unless they must be.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from uqff.core.arrange import Transposed
from uqff.core.model import Model
from uqff.core.view import Stored, View
from uqff.errors import InvalidError
from uqff.quant.codec import MAIN
from uqff.quant.dense import DATA, Dense
from uqff.quant.dtypes import U8
from uqff.quant.types import TYPES
from uqff.sources.prequantized import drop_quantization_config

_MXFP4 = TYPES["mxfp4"]
_BLOCK_NBYTES = _MXFP4.block_size // 2
_CODES, _SCALES = "_blocks", "_scales"


def has_packed_experts(names: Iterable[str]) -> bool:
    """Tell whether a checkpoint's experts are MXFP4 blocks."""
    return any(_list_packed(names))


def unpack_experts(model: Model) -> Model:
    """Return the model with any packed experts as the tensors that transformers makes of them."""
    if not has_packed_experts(model.views):
        return model
    views = dict(model.views)
    for name in _list_packed(model.views):
        stack = _join_parts(views.pop(name + _CODES), views.pop(name + _SCALES, None))
        views[name] = Transposed(stack)
    config = None if model.config is None else drop_quantization_config(model.config)
    return replace(model, views=views, config=config)


def pack_experts(views: Mapping[str, View]) -> dict[str, View]:
    """Undo `unpack_experts`, for the tensors that are still those of a file in MXFP4."""
    result = dict(views)
    for name, view in views.items():
        stack = view.source if isinstance(view, Transposed) else None
        if isinstance(stack, Stored) and stack.codec == _MXFP4:
            grid = stack.parts["scales"].shape
            del result[name]
            codes, scales = ({DATA: stack.spans[part]} for part in (MAIN, "scales"))
            result[name + _CODES] = Stored((*grid, _BLOCK_NBYTES), Dense(U8), codes, stack.name)
            result[name + _SCALES] = Stored(grid, Dense(U8), scales, stack.name)
    return result


def _list_packed(names: Iterable[str]) -> Iterator[str]:
    return (name.removesuffix(_CODES) for name in names if name.endswith(f"_proj{_CODES}"))


def _join_parts(codes: View, scales: View | None) -> View:
    if not (
        isinstance(codes, Stored)
        and isinstance(scales, Stored)
        and codes.dtype == scales.dtype == U8
        and len(scales.shape) == 3
        and codes.shape == (*scales.shape, _BLOCK_NBYTES)
    ):
        message = (
            f"MXFP4 experts need a whole tensor of bytes named *{_SCALES} beside it, "
            f"with one for each {_BLOCK_NBYTES} of its own"
        )
        raise InvalidError("source-scales", message, file=codes.file, tensor=codes.name)
    experts, rows, blocks = scales.shape
    spans = {MAIN: codes.main, "scales": scales.main}
    return Stored((experts, rows, blocks * _MXFP4.block_size), _MXFP4, spans, codes.name)

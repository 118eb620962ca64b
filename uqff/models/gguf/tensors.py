"""The tensors of a model under either set of names, and the two ways in which GGUF changes their values."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from uqff.core.arrange import permute_rope
from uqff.core.view import Derived, View
from uqff.errors import InvalidError
from uqff.models.blueprint import blueprint
from uqff.models.gguf.dialects import Dialect
from uqff.models.sizes import Config, Sizes
from uqff.quant.codec import Shape
from uqff.quant.dense import DATA, Dense
from uqff.quant.dtypes import F32
from uqff.storage.buffers import Bytes

_QK = re.compile(r".*\.self_attn\.([qk])_proj\.(weight|bias)")


class Shifted(Derived):
    """Float32 values plus a constant."""

    __slots__ = ("shift",)

    def __init__(self, base: View, shift: int) -> None:
        super().__init__(base, base.shape, Dense(F32))
        self.shift = shift

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        with np.errstate(all="ignore"):
            values = self.base.read_values(start, stop, F32).view("<f4") + np.float32(self.shift)
        return {DATA: values.astype("<f4", copy=False).view(np.uint8)}


def translated(dialect: Dialect, c: Sizes, name: str, view: View, *, to_gguf: bool) -> View:
    """The values of the checkpoint's tensor `name` as the other side has them."""
    if dialect.is_gemma and name.endswith("norm.weight"):
        return Shifted(view, 1 if to_gguf else -1)
    if dialect.adjacent_rope and (match := _QK.fullmatch(name)):
        return permute_rope(view, c.heads if match[1] == "q" else c.kv_heads, to_adjacent=to_gguf)
    return view


def expected_shapes(config: Config, views: Mapping[str, View]) -> Mapping[str, Shape]:
    plan = blueprint(config, views)
    return {} if plan is None else plan.tensors


def misfits(
    views: Mapping[str, View], expected: Mapping[str, Shape], rule: str, says: str
) -> Iterator[InvalidError]:
    """Hold tensors with one for each expert to the shapes that the model's sizes call for."""
    for name, shape in expected.items():
        if (view := views.get(name)) is None:
            yield InvalidError(rule, f"it is missing, and {says} for it", tensor=name)
        elif view.shape != shape or not view.dtype.is_float:
            message = f"it is {view.codec.name} {list(view.shape)}, and {says} for floats of {list(shape)}"
            yield InvalidError(rule, message, file=view.file, tensor=view.name)

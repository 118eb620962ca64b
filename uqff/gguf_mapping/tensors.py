"""The two ways in which GGUF changes a tensor's values, and the check of a model's shapes."""

from collections.abc import Iterator, Mapping

import numpy as np

from uqff.architectures.roles import NORMS, Role
from uqff.architectures.settings import Settings
from uqff.core.arrange import permute_rope
from uqff.core.view import Elementwise, View
from uqff.errors import InvalidError
from uqff.gguf_mapping.forms import GgufArchitecture
from uqff.quant.codec import Shape
from uqff.quant.dense import DATA, Dense
from uqff.quant.dtypes import F32
from uqff.storage.buffers import Bytes


class Shifted(Elementwise):
    """Float32 values plus a constant."""

    __slots__ = ("shift",)

    def __init__(self, base: View, shift: int) -> None:
        super().__init__(base, base.shape, Dense(F32))
        self.shift = shift

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        with np.errstate(all="ignore"):
            values = self.base.read_values(start, stop, F32).view("<f4") + np.float32(self.shift)
        return {DATA: values.astype("<f4", copy=False).view(np.uint8)}


def translate_values(
    known: GgufArchitecture, settings: Settings, role: Role, view: View, *, to_gguf: bool
) -> View:
    """Return a tensor's values as GGUF has them, or as a checkpoint does.

    Where a norm adds 1 to its weight, GGUF stores the sum. And for some architectures llama.cpp
    rotates neighbouring rows of Q and K together, where transformers pairs the halves of a head.
    """
    if known.architecture.norms_add_one and role in NORMS:
        return Shifted(view, 1 if to_gguf else -1)
    if known.form.has_adjacent_rope and role in (Role.QUERY, Role.KEY):
        heads = settings.heads if role == Role.QUERY else settings.kv_heads
        return permute_rope(view, heads, to_adjacent=to_gguf)
    return view


def find_misfits(
    views: Mapping[str, View], shapes: Mapping[str, Shape], rule: str, who_calls: str
) -> Iterator[InvalidError]:
    """Yield an error for each tensor that is missing, of another shape, or not of floats."""
    for name, shape in shapes.items():
        view = views.get(name)
        if view is None:
            yield InvalidError(rule, f"it is missing, and {who_calls} for it", tensor=name)
        elif view.shape != shape or not view.dtype.is_float:
            found = f"{view.codec.name} {list(view.shape)}"
            message = f"it is {found}, and {who_calls} for floats of {list(shape)}"
            yield InvalidError(rule, message, file=view.file, tensor=view.name)

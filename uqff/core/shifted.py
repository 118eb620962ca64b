"""A view that adds a constant, for the formats that store a norm's weight with its 1 added."""

import numpy as np

from uqff.core.view import Elementwise, View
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

"""An FP8 weight together with its scales, as one view of the values that they stand for."""

from collections.abc import Iterator

import numpy as np

from uqff.core.view import Elementwise, View
from uqff.errors import InvalidError
from uqff.quant.dense import DATA, Dense
from uqff.quant.dtypes import F32
from uqff.quant.floats import divide_up
from uqff.storage.buffers import Array, Bytes


class Scaled(Elementwise):
    """FP8 values, each multiplied by the scale of the block that it lies in.

    Args:
        base: The FP8 matrix, or a stack of such matrices.
        scales: A grid with one scale for each block.
        block_shape: How many rows and columns share a scale.
    """

    __slots__ = ("block_shape", "scales")

    def __init__(self, base: View, scales: View, block_shape: tuple[int, int]) -> None:
        super().__init__(base, base.shape, Dense(F32))
        self.scales = scales
        self.block_shape = block_shape

    def origins(self) -> Iterator[View]:
        yield from self.base.origins()
        yield from self.scales.origins()

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        if start == stop:
            return {DATA: np.empty(0, np.uint8)}
        width = self.shape[-1]
        first_row, skipped = divmod(start, width)
        row_factors = self._read_factors(first_row, divide_up(stop, width))
        factors = row_factors.reshape(-1)[skipped : skipped + stop - start]
        with np.errstate(all="ignore"):
            values = self.base.read_values(start, stop, F32).view("<f4") * factors
        return {DATA: values.astype("<f4", copy=False).view(np.uint8)}

    def _read_factors(self, start_row: int, stop_row: int) -> Array:
        """Return the scale of each value in some rows, which are counted through a whole stack."""
        height, width = self.shape[-2:]
        block_height, block_width = self.block_shape
        grid_height, grid_width = divide_up(height, block_height), divide_up(width, block_width)

        matrices, rows = np.divmod(np.arange(start_row, stop_row), height)
        grid_rows = matrices * grid_height + rows // block_height
        grid_rows %= self.scales.size // grid_width  # All matrices of a stack may share one scale.

        low, high = int(grid_rows.min()), int(grid_rows.max()) + 1
        scales = self.scales.read_values(low * grid_width, high * grid_width, F32).view("<f4")
        scales_by_row = scales.reshape(-1, grid_width)[grid_rows - low]
        return np.repeat(scales_by_row, min(block_width, width), axis=1)[:, :width]


def scale_weight(weight: View, scales: View, declared_block: tuple[int, int]) -> Scaled:
    """Join a weight and its scales, whose shape tells what each of them covers.

    Args:
        weight: The FP8 matrix, or a stack of such matrices.
        scales: One scale for each matrix, for each block or for each row.
        declared_block: The rows and columns of a block, as the config gives them.

    Raises:
        InvalidError: The scales are not floats, or their shape fits none of the three.
    """
    if not scales.dtype.is_float:
        # MXFP8 keeps exponents in bytes, and nothing in the file says so.
        message = (
            f"its scales are {scales.dtype.name}, not floats; "
            "start from the model's unquantized release"
        )
        raise InvalidError("source-scales", message, file=weight.file, tensor=weight.name)

    *outer, height, width = weight.shape
    block_height, block_width = declared_block
    has_one_for_each_matrix = bool(outer) and scales.shape in (tuple(outer), (*outer, 1, 1))
    if scales.size == 1 or has_one_for_each_matrix:
        return Scaled(weight, scales, (height, width))
    if scales.shape == (*outer, divide_up(height, block_height), divide_up(width, block_width)):
        return Scaled(weight, scales, declared_block)
    if scales.shape in ((*outer, height), (*outer, height, 1)):
        return Scaled(weight, scales, (1, width))
    message = (
        f"its scales have the shape {list(scales.shape)}, which for {list(weight.shape)} is "
        f"neither one a tensor, one a row, nor one a block of {block_height} by {block_width} "
        "(weight_block_size in config.json)"
    )
    raise InvalidError("source-scales", message, file=weight.file, tensor=weight.name)

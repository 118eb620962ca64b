"""Adding the product of two thin matrices to a matrix, as merging a LoRA does.

A BLAS sums in an order that depends on the processor, so its results differ in their last bits.
Here each value of the product is a float32 sum that starts at zero and takes one rounded term after
the other, in the order of the rank. It is then added to the matrix's value. The twin in C,
kernels/low_rank.h, does the same, so the bytes are equal on any machine.
"""

import numpy as np

from uqff.quant import kernels
from uqff.quant.dense import convert
from uqff.quant.dtypes import F32, DType
from uqff.quant.floats import divide_up
from uqff.storage.buffers import Array, Bytes, allocate

_STRIP = 16  # It is `STRIP` in api.h.
_NUMPY_STEP = 1 << 15  # So many sums stay in the cache while numpy passes over them.


def cut_into_strips(right: Array) -> Array:
    """Lay out the right factor as the kernel reads it: [strips, rank, 16], padded with zeros."""
    rank, width = right.shape
    padded = np.zeros((rank, divide_up(width, _STRIP) * _STRIP), "<f4")
    padded[:, :width] = right
    return np.ascontiguousarray(padded.reshape(rank, -1, _STRIP).transpose(1, 0, 2))


def add_low_rank(data: Bytes, dtype: DType, left: Array, strips: Array) -> Array:
    """Return `matrix + left @ right`, as little-endian float32.

    Args:
        data: The matrix, which has at least one row and one column.
        dtype: Its dtype, which is F32, F16 or BF16.
        left: A factor of the shape [rows, rank].
        strips: A factor of the shape [rank, columns], from `cut_into_strips`.
    """
    left = np.ascontiguousarray(left, "<f4")
    height, rank = left.shape
    out = allocate(F32.nbytes(data.size // dtype.nbytes(1)))
    result = out.view("<f4").reshape(height, -1)
    if kernels.run("add_low_rank", data, kernels.DTYPE_CODES[dtype], left, strips, rank, out):
        return result

    width = result.shape[1]
    matrix = convert(data, dtype, F32).view("<f4").reshape(height, width)
    right = strips.transpose(1, 0, 2).reshape(rank, -1)[:, :width]
    step = divide_up(_NUMPY_STEP, width)
    with np.errstate(all="ignore"):
        for top in range(0, height, step):
            rows = slice(top, top + step)
            sums = np.zeros(matrix[rows].shape, np.float32)
            for index in range(rank):
                sums += left[rows, index, None] * right[index]
            result[rows] = matrix[rows] + sums
    return result

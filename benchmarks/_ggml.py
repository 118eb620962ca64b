"""ggml's own quantizers and decoders, from the `libggml-base` that comes with llama.cpp."""

import ctypes
import shutil
from pathlib import Path

import numpy as np

from uqff.storage.buffers import Array

CODES = {"q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "mxfp4": 39}
CODES |= {"q2k": 10, "q3k": 11, "q4k": 12, "q5k": 13, "q6k": 14, "iq4_nl": 20, "iq4_xs": 23}


class Library:
    def __init__(self) -> None:
        program = shutil.which("llama-quantize")
        if program is None:
            raise FileNotFoundError(
                "llama-quantize is not on the PATH; install conda-forge's llama.cpp"
            )
        folder = Path(program).resolve().parent
        found = [*folder.glob("libggml-base.*"), *folder.parent.glob("lib/libggml-base.*")]
        if not found:
            raise FileNotFoundError(f"there is no libggml-base beside {program}")
        self._dll = ctypes.CDLL(str(found[0]))
        self._dll.ggml_row_size.restype = self._dll.ggml_quantize_chunk.restype = ctypes.c_size_t

    def quantize(self, name: str, weight: Array, importance: Array | None = None) -> Array:
        """The blocks of a contiguous float32 matrix."""
        rows, length = map(ctypes.c_int64, weight.shape)
        blocks = np.empty(len(weight) * self._dll.ggml_row_size(CODES[name], length), np.uint8)
        weights = None if importance is None else importance.ctypes
        self._dll.ggml_quantize_chunk(
            CODES[name], weight.ctypes, blocks.ctypes, ctypes.c_int64(0), rows, length, weights
        )
        return blocks

    def dequantize(self, name: str, blocks: Array, shape: tuple[int, ...]) -> Array:
        values = np.empty(shape, np.float32)
        decode = getattr(self._dll, f"dequantize_row_{name.replace('k', '_K')}")
        decode(blocks.ctypes, values.ctypes, ctypes.c_int64(values.size))
        return values

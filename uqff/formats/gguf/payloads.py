"""GGUF's tensor types, and the views of its payloads.

Nearly always a payload holds exactly the bytes that our codec for its type expects. In two cases
it does not, and the blocks are translated on the way:

- A big-endian file has the bytes of every field swapped.
- An MXFP4 block in GGUF is a scale and 16 bytes, where byte `i` holds values `i` and `i + 16`. Our
  codec keeps the scales apart, and each of its bytes holds two neighbouring values.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from uqff.core.view import Derived, Stored, View
from uqff.errors import InvalidError, UnsupportedError
from uqff.quant.codec import MAIN, Codec, Shape
from uqff.quant.dense import GGML_DENSE, Dense
from uqff.quant.dtypes import DTYPES
from uqff.quant.ggml import GGML_TYPES, Ggml
from uqff.quant.ggml_only import GGML_ONLY, GgmlOnly
from uqff.quant.iq4 import IQ4_TYPES
from uqff.quant.mxfp4 import Mxfp4
from uqff.storage.buffers import Array, Bytes, allocate
from uqff.storage.source import Source, Span

GGUF_MXFP4 = GgmlOnly(39, "mxfp4", 32, 17)  # MXFP4 in the form that GGUF stores
_MXFP4_VALUES_NBYTES = 16  # of a block, without its scale
_GGUF_ONLY_DTYPES = {24: "i8", 25: "i16", 26: "i32", 27: "i64", 28: "f64"}
_TRANSLATION_NBYTES = 1 << 22  # how much of a file is translated at a time

_CODECS_BY_CODE: dict[int, Codec] = {
    **{code: Dense(dtype) for code, dtype in GGML_DENSE.items()},
    **{code: Dense(DTYPES[name]) for code, name in _GGUF_ONLY_DTYPES.items()},
    **GGML_TYPES,
    **IQ4_TYPES,
    **GGML_ONLY,
    GGUF_MXFP4.code: Mxfp4(),
}
_CODES_BY_NAME = {codec.name: code for code, codec in _CODECS_BY_CODE.items()}

_Translation: TypeAlias = Callable[[Array], Array]
"""Takes the bytes of stored blocks, one block in each row, and returns the translated blocks."""


def find_type_code(codec: Codec) -> int | None:
    """Return GGUF's code for a type, or None if GGUF cannot hold it."""
    return codec.code if isinstance(codec, GgmlOnly) else _CODES_BY_NAME.get(codec.name)


def find_stored_codec(type_code: int) -> Codec | None:
    """Return the type whose single part is laid out as a payload with this code is, if any."""
    return GGUF_MXFP4 if type_code == GGUF_MXFP4.code else _CODECS_BY_CODE.get(type_code)


class _TranslatedSource(Source):
    """One payload of a file, with each block translated as it is read.

    A block of `stored_nbytes` becomes one of `translated_nbytes`. The first block keeps the offset
    that it has in the file, so that a tensor can still say where it lies.
    """

    def __init__(
        self, span: Span, stored_nbytes: int, translated_nbytes: int, translate: _Translation
    ) -> None:
        self.name = span.source.name
        self.size = span.source.size
        self._span = span
        self._stored_nbytes = stored_nbytes
        self._translated_nbytes = translated_nbytes
        self._translate = translate

    def find_file_offset(self, offset: int) -> int:
        block = (offset - self._span.offset) // self._translated_nbytes
        if self._translated_nbytes == self._stored_nbytes:
            return offset
        return self._span.offset + block * self._stored_nbytes

    def _read_blocks(self, first: int, count: int) -> Array:
        file_offset = self._span.offset + first * self._stored_nbytes
        stored = self._span.source.read(file_offset, count * self._stored_nbytes)
        return self._translate(stored.reshape(count, -1)).reshape(-1)

    def read_into(self, offset: int, out: Bytes) -> None:
        block_nbytes = self._translated_nbytes
        chunk_nbytes = _TRANSLATION_NBYTES // self._stored_nbytes * block_nbytes
        for done in range(0, out.size, chunk_nbytes):
            chunk = out[done : done + chunk_nbytes]
            # The chunk may begin and end in the middle of a block.
            first_block, skipped = divmod(offset + done - self._span.offset, block_nbytes)
            block_count = math.ceil((skipped + chunk.size) / block_nbytes)
            blocks = self._read_blocks(first_block, block_count)
            chunk[:] = blocks[skipped : skipped + chunk.size]


def _translate_span(
    span: Span, stored_nbytes: int, translated_nbytes: int, translate: _Translation
) -> Span:
    source = _TranslatedSource(span, stored_nbytes, translated_nbytes, translate)
    block_count = span.nbytes // stored_nbytes
    return Span(source, span.offset, block_count * translated_nbytes)


def swap_bytes(codec: Codec, blocks: Array) -> Array:
    """Turn blocks, one in each row, from either byte order into the other."""
    if isinstance(codec, Dense):
        return blocks.view(f"u{codec.dtype.word_nbytes}").byteswap().view(np.uint8)
    if isinstance(codec, Ggml):
        return blocks.view(codec.block_dtype).byteswap().view(np.uint8)
    if codec.name == "nvfp4":  # it has no field wider than a byte
        return blocks
    message = f"{codec.name} has no agreed big-endian form; get a little-endian file"
    raise UnsupportedError("type-known", message)


def _extract_mxfp4_scales(blocks: Array) -> Array:
    return blocks[:, 0]


def _extract_mxfp4_values(blocks: Array) -> Array:
    even, odd = blocks[:, 1::2], blocks[:, 2::2]
    first_half = (even & 0x0F) | (odd << 4)
    second_half = (even >> 4) | (odd & 0xF0)
    return np.hstack([first_half, second_half])


def make_stored_view(
    name: str, shape: Shape, type_code: int, source: Source, offset: int, *, big_endian: bool
) -> Stored:
    """Make the view of the payload at `offset`, whose type is one that `find_stored_codec` knows.

    The caller checks that the payload lies within the file.
    """
    codec = _CODECS_BY_CODE[type_code]
    if cause := codec.find_misfit(shape):
        message = f"{codec.name} cannot hold the shape {list(shape)}: {cause}"
        raise InvalidError("layer-shape", message)

    block_nbytes = sum(part.step for part in codec.parts((codec.block_size,)).values())
    block_count = math.prod(shape) // codec.block_size
    span = Span(source, offset, block_count * block_nbytes)
    if isinstance(codec, Mxfp4):
        values = _translate_span(span, block_nbytes, _MXFP4_VALUES_NBYTES, _extract_mxfp4_values)
        scales = _translate_span(span, block_nbytes, 1, _extract_mxfp4_scales)
        return Stored(shape, codec, {MAIN: values, "scales": scales}, name)
    if big_endian:
        swap = functools.partial(swap_bytes, codec)
        span = _translate_span(span, block_nbytes, block_nbytes, swap)
    return Stored(shape, codec, dict.fromkeys(codec.parts(shape), span), name)


class _PackedMxfp4(Derived):
    """One of our MXFP4 tensors, in the blocks that GGUF stores."""

    __slots__ = ()

    def __init__(self, base: View) -> None:
        super().__init__(base, base.shape, GGUF_MXFP4)

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        parts = self.base.read_blocks(start, stop)
        first_half, second_half = np.hsplit(parts[MAIN].reshape(-1, _MXFP4_VALUES_NBYTES), 2)
        out = allocate((stop - start) * GGUF_MXFP4.block_nbytes)
        blocks = out.reshape(-1, GGUF_MXFP4.block_nbytes)
        blocks[:, 0] = parts["scales"]
        blocks[:, 1::2] = (first_half & 0x0F) | (second_half << 4)
        blocks[:, 2::2] = (first_half >> 4) | (second_half & 0xF0)
        return {MAIN: out}


def pack_for_gguf(view: View) -> View:
    """Return the same tensor as a view with a single part: the bytes that GGUF stores."""
    return _PackedMxfp4(view) if isinstance(view.codec, Mxfp4) else view

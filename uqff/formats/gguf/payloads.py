"""GGUF's tensor types, and the two cases in which its bytes are not ours: big-endian files, and MXFP4."""

import functools
import math
from collections.abc import Callable

import numpy as np

from uqff.core.view import Derived, Stored, View
from uqff.errors import InvalidError, UnsupportedError
from uqff.quant.codec import MAIN, Codec, Shape
from uqff.quant.dense import GGML_DENSE, Dense
from uqff.quant.dtypes import DTYPES
from uqff.quant.ggml import GGML_TYPES, Ggml
from uqff.quant.ggml_only import GGML_ONLY, GgmlOnly
from uqff.quant.mxfp4 import Mxfp4
from uqff.storage.buffers import Array, Bytes, allocate
from uqff.storage.source import Source, Span

_MXFP4 = GgmlOnly(
    39, "mxfp4", 32, 17
)  # as GGUF stores it: the scale, then values 0 to 15 below values 16 to 31
_OTHER_DENSE = {24: "i8", 25: "i16", 26: "i32", 27: "i64", 28: "f64"}

CODECS: dict[int, Codec] = {
    **{code: Dense(dtype) for code, dtype in GGML_DENSE.items()},
    **{code: Dense(DTYPES[name]) for code, name in _OTHER_DENSE.items()},
    **GGML_TYPES,
    **GGML_ONLY,
    _MXFP4.code: Mxfp4(),
}
_CODES = {codec.name: code for code, codec in CODECS.items()}


def type_code(codec: Codec) -> int | None:
    """None for a type that GGUF cannot hold."""
    return _CODES.get(codec.name)


def block_nbytes(codec: Codec) -> int:
    return sum(part.step for part in codec.parts((codec.block_size,)).values())


class _Translated(Source):
    """A tensor's bytes with each block rewritten as it is read. The first block stays at the offset `start`."""

    def __init__(
        self, span: Span, stored: int, shown: int, translate: Callable[[Array], Array]
    ) -> None:
        self.name, self.size = span.source.name, span.source.size
        self._source, self._start = span.source, span.offset
        self._stored, self._shown, self._translate = stored, shown, translate

    def read_into(self, offset: int, out: Bytes) -> None:
        step = (1 << 22) // self._stored * self._shown
        for done in range(0, out.size, step):
            target = out[done : done + step]
            first, skip = divmod(offset + done - self._start, self._shown)
            count = -(-(skip + target.size) // self._shown)
            blocks = self._source.read(self._start + first * self._stored, count * self._stored)
            target[:] = self._translate(blocks.reshape(count, -1)).reshape(-1)[
                skip : skip + target.size
            ]


def _translated(span: Span, stored: int, shown: int, translate: Callable[[Array], Array]) -> Span:
    return Span(
        _Translated(span, stored, shown, translate), span.offset, span.nbytes // stored * shown
    )


def _swapped(codec: Codec, blocks: Array) -> Array:
    if isinstance(codec, Dense):
        return blocks.view(f"u{codec.dtype.word_nbytes}").byteswap().view(np.uint8)
    if isinstance(codec, Ggml):
        return blocks.view(codec.block_dtype).byteswap().view(np.uint8)
    if codec.name == "nvfp4":  # it has no field wider than a byte
        return blocks
    raise UnsupportedError(
        "type-known", f"{codec.name} has no agreed big-endian form; get a little-endian file"
    )


def _adjacent_nibbles(blocks: Array) -> Array:
    even, odd = blocks[:, 1::2], blocks[:, 2::2]
    return np.hstack([even & 15 | odd << 4, even >> 4 | odd & 0xF0])


def stored_view(
    name: str, shape: Shape, code: int, source: Source, offset: int, *, big_endian: bool
) -> Stored:
    """The tensor that starts at `offset`. Whether the file is long enough is not checked here."""
    if (codec := CODECS.get(code)) is None:
        raise UnsupportedError(
            "type-known", f"its type code {code} is unknown or retired, and so is its size"
        )
    if cause := codec.find_misfit(shape):
        raise InvalidError(
            "layer-shape", f"{codec.name} cannot hold the shape {list(shape)}: {cause}"
        )
    size = block_nbytes(codec)
    span = Span(source, offset, math.prod(shape) // codec.block_size * size)
    if isinstance(codec, Mxfp4):
        scales = _translated(span, size, 1, lambda blocks: blocks[:, 0])
        return Stored(
            shape,
            codec,
            {MAIN: _translated(span, size, 16, _adjacent_nibbles), "scales": scales},
            name,
        )
    if big_endian:
        span = _translated(span, size, size, functools.partial(_swapped, codec))
    return Stored(shape, codec, dict.fromkeys(codec.parts(shape), span), name)


class _PackedMxfp4(Derived):
    __slots__ = ()

    def __init__(self, base: View) -> None:
        super().__init__(base, base.shape, _MXFP4)

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        parts, out = (
            self.base.read_blocks(start, stop),
            allocate((stop - start) * _MXFP4.block_nbytes),
        )
        blocks, (low, high) = (
            out.reshape(-1, _MXFP4.block_nbytes),
            np.hsplit(parts[MAIN].reshape(-1, 16), 2),
        )
        blocks[:, 0], blocks[:, 1::2], blocks[:, 2::2] = (
            parts["scales"],
            low & 15 | high << 4,
            low >> 4 | high & 0xF0,
        )
        return {MAIN: out}


def as_stored(view: View) -> View:
    """The same tensor with one part, which holds the bytes that GGUF stores."""
    return _PackedMxfp4(view) if isinstance(view.codec, Mxfp4) else view

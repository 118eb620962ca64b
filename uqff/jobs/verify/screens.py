"""Quick looks at stored bytes, which spare the decoding of sound tensors.

A screen gives a magnitude for some blocks of one part. It is 0 if they are blank, and it is NaN or at least `SUSPECT`
if they may decode to something that is not finite. Only decoding then says whether they do.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from uqff.quant.afq import Afq
from uqff.quant.codec import MAIN, Codec, Part
from uqff.quant.dense import Dense
from uqff.quant.dtypes import F8_E4M3, F16, F32, DType
from uqff.quant.f8q8 import F8q8
from uqff.quant.floats import find_peak
from uqff.quant.fp8 import Fp8
from uqff.quant.ggml import Ggml
from uqff.quant.hqq import Hqq
from uqff.quant.mxfp4 import Mxfp4
from uqff.storage.buffers import Bytes, allocate

Screen: TypeAlias = Callable[[Bytes], float]

SUSPECT = 2.0**50
"""No decoder multiplies more than two stored floats and a code, so below this none can overflow float32."""

VITAL = (MAIN, "data", "scales", "dequant_w_scale")
"""The parts that cannot be blank in a real matrix. Offsets and zero points can."""

_GLANCE = 8  # blocks


def _codes(data: Bytes, mask: int = 0xFF) -> float:
    return float((data[:256] & mask).any() or (data & mask).any())


def _exponents(data: Bytes) -> float:
    return 2.0 ** (largest - 127) if (largest := int(data.max())) else 0.0


def _scales_in_blocks(
    codec: Codec, step: int, fields: list[tuple[int, DType]], data: Bytes
) -> float:
    def decoded(blocks: Bytes) -> float:
        out = allocate(F32.nbytes(blocks.size // step * codec.block_size))
        codec.decode({MAIN: blocks}, out, F32)
        return find_peak(out, F32)

    if not (
        glance := decoded(data[: _GLANCE * step])
    ):  # scales alone do not show that the values are zero
        return decoded(data)
    columns = (
        (np.ndarray(data.size // step, f"<u{t.word_nbytes}", data, at, (step,)), t)
        for at, t in fields
    )
    return float(
        np.max(
            [glance, *(find_peak(column.copy().view(np.uint8), dtype) for column, dtype in columns)]
        )
    )


def _ggml(codec: Ggml, name: str, part: Part) -> Screen:
    fields: Mapping[str, Any] = codec.block_dtype.fields or {}
    scales = [
        (fields[f][1], F16 if fields[f][0].itemsize == 2 else F32)
        for f in ("d", "m", "dmin")
        if f in fields
    ]
    return functools.partial(_scales_in_blocks, codec, part.step, scales)


def _by_dtype(codec: Codec, name: str, part: Part) -> Screen:
    return functools.partial(find_peak, dtype=part.dtype) if part.dtype.is_float else _codes


def _mxfp4(codec: Codec, name: str, part: Part) -> Screen:
    return (
        functools.partial(_codes, mask=0x77) if name == MAIN else _exponents
    )  # without the sign bits


_SCREENS: dict[type[Codec], Callable[..., Screen]] = {
    Dense: _by_dtype,
    Afq: _by_dtype,
    Hqq: _by_dtype,
    Fp8: _by_dtype,
    Ggml: _ggml,
    F8q8: lambda codec, _, part: functools.partial(
        _scales_in_blocks, codec, part.step, [(0, F8_E4M3)]
    ),
    Mxfp4: _mxfp4,
}


def make_screens(codec: Codec, parts: dict[str, Part]) -> dict[str, Screen] | None:
    """A screen for each part, or None for a type that has to be decoded."""
    make = _SCREENS.get(type(codec))
    return None if make is None else {name: make(codec, name, part) for name, part in parts.items()}

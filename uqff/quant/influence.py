"""Finding which values of a block depend on one of its bytes.

The answer is measured and not stated: the byte is changed in some blocks of noise, and the codec
decodes them before and after. So it holds for every type, and cannot disagree with the decoder.
"""

import numpy as np

from uqff.quant.codec import Codec
from uqff.quant.dtypes import F32
from uqff.storage.buffers import Array, Bytes, allocate

# In one block a value may hide its dependence, as when its code is 0 and the byte is the scale.
# That happens to at most half of all values, so in this many blocks it does not happen to any.
_PROBE_BLOCKS = 64
_FLIPS = (0x01, 0x02, 0x04, 0x08, 0x10, 0x20, 0x40, 0x80)


def _decode_blocks(codec: Codec, parts: dict[str, Bytes]) -> Array:
    """Decode the probe, with a row for each block."""
    out = allocate(F32.nbytes(_PROBE_BLOCKS * codec.block_size))
    codec.decode(parts, out, F32)
    values = out.view("<f4")
    if codec.interleaved:
        return values.reshape(codec.block_size, _PROBE_BLOCKS).T
    return values.reshape(_PROBE_BLOCKS, codec.block_size)


def find_dependent_values(codec: Codec, part_name: str, lane: int, within: int) -> list[int]:
    """Return the positions within a block of the values that depend on one byte.

    Args:
        codec: The type.
        part_name: The part that holds the byte.
        lane: The lane of that part.
        within: The byte's offset among those that a block has in that lane, or within the whole
            part if that belongs to no block.

    Raises:
        UnsupportedError: The type cannot be decoded.
        ModuleNotFoundError: Decoding it needs a package that is not installed.
    """
    layout = codec.parts((_PROBE_BLOCKS, codec.block_size))
    generator = np.random.default_rng(0)
    parts = {
        name: generator.integers(0, 256, part.nbytes, np.uint8) for name, part in layout.items()
    }
    before = _decode_blocks(codec, parts)

    part = layout[part_name]
    by_block = parts[part_name].reshape(part.lanes, -1, part.step or part.nbytes)
    depends = np.zeros(codec.block_size, bool)
    for flip in _FLIPS:
        by_block[lane, :, within] ^= flip
        after = _decode_blocks(codec, parts)
        by_block[lane, :, within] ^= flip
        depends |= ((before != after) & ~(np.isnan(before) & np.isnan(after))).any(axis=0)
    positions: list[int] = np.flatnonzero(depends).tolist()
    return positions

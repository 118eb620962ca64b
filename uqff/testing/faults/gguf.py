"""Faults in the header of a GGUF file, in either byte order."""

import itertools

from uqff.formats.gguf.header import TENSOR_COUNT_OFFSET, VERSION_OFFSET, TensorInfo
from uqff.formats.gguf.schemas import ALIGNMENT, make_schemas
from uqff.testing.faults.fault import Change, Edit, FaultTable, NoPlaceError, Victim

TABLE = FaultTable()

_GGUF = ["gguf"]
_U64_NBYTES = 8  # of a dimension, and of the length before a name
_UNKNOWN_NUMBER = 999


def _set_number(victim: Victim, offset: int, value_type: str, number: int) -> Change:
    data = make_schemas(victim.gguf.order).scalars[value_type].build(number)
    return victim.edit(Edit(offset, len(data), data))


def _list_infos(victim: Victim, least: int = 1) -> list[TensorInfo]:
    """Return the infos of the tensors that have an axis and are not empty."""
    infos = [info for info in victim.gguf.tensors if info.shape and 0 not in info.shape]
    if len(infos) < least:
        raise NoPlaceError("a tensor" if least == 1 else f"{least} tensors")
    return infos


@TABLE.add("newer-gguf-version", "gguf-version", _GGUF)
def _raise_version(victim: Victim) -> Change:
    """The version is 4."""
    return _set_number(victim, VERSION_OFFSET, "u32", 4)


@TABLE.add("huge-tensor-count", "header-in-bounds", _GGUF)
def _overstate_count(victim: Victim) -> Change:
    """The header counts 2^60 tensors."""
    return _set_number(victim, TENSOR_COUNT_OFFSET, "u64", 1 << 60)


@TABLE.add("unknown-value-type", "gguf-fields", _GGUF)
def _change_value_type(victim: Victim) -> Change:
    """The first key has the value type 999."""
    for name, position in victim.gguf.key_positions.items():
        type_offset = position + _U64_NBYTES + len(name.encode())
        return _set_number(victim, type_offset, "u32", _UNKNOWN_NUMBER)
    raise NoPlaceError("a key")


@TABLE.add("unknown-tensor-type", "type-known", _GGUF)
def _change_tensor_type(victim: Victim) -> Change:
    """A tensor has the type 999."""
    return _set_number(victim, _list_infos(victim)[-1].locate_type(), "u32", _UNKNOWN_NUMBER)


@TABLE.add("misaligned-tensor", "gguf-alignment", _GGUF)
def _misalign_tensor(victim: Victim) -> Change:
    """A tensor's offset is one byte off the file's alignment."""
    if victim.gguf.metadata.get(ALIGNMENT) == 1:
        raise NoPlaceError("an alignment above 1")
    info = _list_infos(victim)[0]
    return _set_number(victim, info.locate_offset(), "u64", info.offset + 1)


@TABLE.add("overlapping-tensors", "payloads-tile", _GGUF)
def _overlap_tensors(victim: Victim) -> Change:
    """Two tensors start at the same offset."""
    first, second = _list_infos(victim, least=2)[:2]
    return _set_number(victim, second.locate_offset(), "u64", first.offset)


@TABLE.add("duplicate-tensor", "names-unique", _GGUF)
def _repeat_name(victim: Victim) -> Change:
    """Two tensors have the same name."""
    by_length = sorted(victim.gguf.tensors, key=lambda info: len(info.name.encode()))
    for first, second in itertools.pairwise(by_length):
        name = first.name.encode()
        if len(name) == len(second.name.encode()):  # so that nothing has to move
            return victim.edit(Edit(second.position + _U64_NBYTES, len(name), name))
    raise NoPlaceError("two tensors whose names have the same length")


@TABLE.add("empty-tensor", "gguf-portable", _GGUF)
def _empty_last_tensor(victim: Victim) -> Change:
    """The last tensor has no rows. The format allows that, and llama-gguf-split crashes on it."""
    outermost_dim_offset = _list_infos(victim)[-1].locate_type() - _U64_NBYTES
    return _set_number(victim, outermost_dim_offset, "u64", 0)

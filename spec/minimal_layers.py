"""The layers of UQFF, after layers.md, records.md and container.md. Part of minimal_reader.py."""

import re
from math import ceil, prod

import minimal_values as values
import numpy as np
from minimal_values import BITS, Array, Tensor, read_elements, require

GGML, UNQUANT, HQQ, FP8, AFQ, F8Q8, MXFP4 = KINDS = range(7)
GGML_DENSE_TYPES = {0: "F32", 1: "F16", 30: "BF16"}
RECORD_DTYPES = ["U8", "U32", "I32", "I64", "F16", "BF16", "F32", "F64", "I16", "F8_E4M3"]
VERSION_ENTRIES = ["uqff.version.major", "uqff.version.minor", "uqff.version.patch"]

Version = tuple[int, ...]
Tensors = dict[str, Tensor]


# layers.md: from the fields and arrays of a layer to its weight.


def check_array(array: Tensor, dtype: str, shape: list[int]) -> None:
    require(array.dtype == dtype and array.shape == shape, "layer-parts")


def check_payload(weight: Tensor, nbytes: int) -> None:
    """Check the weight of a GGML or F8Q8 layer, which is bytes in any shape."""
    require(weight.dtype == "U8", "layer-parts")
    require(len(weight.data) == nbytes, "payload-length")


def make_quantized(type: str, shape: list[int], numbers: Array) -> Tensor:
    """Make a weight from its decoded values. Adding 0 turns -0 into +0, as a listing needs."""
    return Tensor("F32", shape, (numbers + np.float32(0)).astype("<f4").tobytes(), type)


def make_ggml(weight: Tensor, type_code: int, shape: list[int]) -> Tensor:
    if dtype := GGML_DENSE_TYPES.get(type_code):
        check_payload(weight, prod(shape) * BITS[dtype] // 8)
        return Tensor(dtype, shape, weight.data)
    require(type_code in values.GGML_BLOCK_TYPES, "type-known")
    type, block_size, block_nbytes, decode = values.GGML_BLOCK_TYPES[type_code]
    require(shape and shape[-1] % block_size == 0, "layer-shape")
    check_payload(weight, prod(shape) // block_size * block_nbytes)
    return make_quantized(type, shape, decode(values.Blocks(weight.data, block_size, block_nbytes)))


def make_hqq(
    arrays: list[Tensor], shape: list[int], bits: int, group_size: int, axis: int
) -> Tensor:
    weight, scales, zeros = arrays
    require(bits in (1, 2, 3, 4, 8) and axis in (0, 1), "type-known")
    require(group_size and prod(shape) % group_size == 0, "layer-shape")
    require(bits == 3 or group_size * bits % 8 == 0, "layer-shape")
    require(axis == 0, "hqq-axis")
    group_count = prod(shape) // group_size
    if bits == 3:
        check_array(weight, "I32", [ceil(group_size / 10), group_count])
    else:
        check_array(weight, "U8", [group_size * bits // 8, group_count])
    require(scales.dtype in ("F32", "F16", "BF16"), "layer-parts")
    check_array(scales, scales.dtype, [1, group_count])
    check_array(zeros, scales.dtype, [1, group_count])
    numbers = values.decode_hqq(weight, scales, zeros, bits, group_size)
    return make_quantized(f"hqq{bits}", shape, numbers)


def make_fp8(weight: Tensor, scalars: list[Tensor], dtype_code: int) -> Tensor:
    """Make an FP8 weight. Of its three scalars only the first, `dequant_w_scale`, is used."""
    require(dtype_code == 9, "type-known")
    require(weight.dtype == "F8_E4M3", "layer-parts")
    for scalar in scalars:
        check_array(scalar, "F32", [])
    return make_quantized("fp8", weight.shape, values.decode_fp8(weight, scalars[0]))


def make_afq(arrays: list[Tensor], bits: int, group_size: int) -> Tensor:
    weight, scales, biases = arrays
    require(bits in (2, 3, 4, 6, 8) and group_size in (32, 64, 128), "type-known")
    require(len(scales.shape) >= 2, "layer-shape")
    *outer_shape, groups_per_row = scales.shape
    row_length = groups_per_row * group_size
    check_array(weight, "U32", [*outer_shape, row_length * bits // 32])
    require(scales.dtype in ("F32", "F16", "BF16"), "layer-parts")
    check_array(biases, scales.dtype, scales.shape)
    numbers = values.decode_afq(weight, scales, biases, bits, group_size)
    return make_quantized(f"afq{bits}", [*outer_shape, row_length], numbers)


def make_f8q8(weight: Tensor, block_count: int, shape: list[int]) -> Tensor:
    require(block_count == (prod(shape) + 31) // 32, "payload-length")
    check_payload(weight, 33 * block_count)
    return make_quantized("f8q8", shape, values.decode_f8q8(weight.data)[: prod(shape)])


def make_mxfp4(weight: Tensor, scales: Tensor) -> Tensor:
    require(weight.shape and weight.shape[-1] % 16 == 0, "layer-shape")
    require(weight.dtype == "U8", "layer-parts")
    *outer_shape, row_nbytes = weight.shape
    row_length = 2 * row_nbytes
    check_array(scales, "U8", [*outer_shape, row_length // 32])
    return make_quantized("mxfp4", [*outer_shape, row_length], values.decode_mxfp4(weight, scales))


def name_tensors(key: str, kind: int, weight: Tensor, bias: Tensor | None) -> Tensors:
    """Return the weight and any bias of a layer, under their names."""
    if bias is None:
        return {f"{key}.weight": weight}
    has_one_per_row = bias.shape == weight.shape[:-1]
    has_one_per_channel = kind == UNQUANT and bias.shape == weight.shape[:1]
    require(has_one_per_row or has_one_per_channel, "bias-shape")
    return {f"{key}.weight": weight, f"{key}.bias": bias}


# records.md: in 0.x, a layer is one binary record.


class Record:
    """The bytes of one entry, read from the front."""

    def __init__(self, data: bytes) -> None:
        self.rest = data

    def read_bytes(self, nbytes: int) -> bytes:
        require(nbytes <= len(self.rest), "record-complete")
        taken, self.rest = self.rest[:nbytes], self.rest[nbytes:]
        return taken

    def read_u8(self) -> int:
        return self.read_bytes(1)[0]

    def read_u16(self) -> int:
        return int.from_bytes(self.read_bytes(2), "little")

    def read_u32(self) -> int:
        return int.from_bytes(self.read_bytes(4), "little")

    def read_shape(self) -> list[int]:
        rank = self.read_u32()
        return [self.read_u32() for _ in range(rank)]

    def read_payload(self, nbytes: int) -> Tensor:
        return Tensor("U8", [nbytes], self.read_bytes(nbytes))

    def read_tensor(self) -> Tensor:
        """Read a tensor record."""
        nbytes = self.read_u32()
        dtype_code = self.read_u32()
        shape = self.read_shape()
        require(dtype_code < len(RECORD_DTYPES), "type-known")
        tensor = Tensor(RECORD_DTYPES[dtype_code], shape, self.read_bytes(nbytes))
        require(8 * nbytes == prod(shape) * BITS[tensor.dtype], "payload-length")
        return tensor


def read_record_weight(record: Record, kind: int, ggml_nbytes: int) -> Tensor:
    """Read the fields that lie between a record's flag `has_bias` and its bias."""
    if kind == GGML:
        type_code = record.read_u32()
        shape = record.read_shape()
        return make_ggml(record.read_payload(ggml_nbytes), type_code, shape)
    if kind == UNQUANT:
        return record.read_tensor()
    if kind == HQQ:
        arrays = [record.read_tensor() for _ in range(3)]
        shape = record.read_shape()
        bits = record.read_u8()
        group_size = record.read_u32()
        axis = record.read_u8()
        record.read_bytes(6)  # optimization_steps, round_zeros and channel_wise
        return make_hqq(arrays, shape, bits, group_size, axis)
    if kind == FP8:
        weight = record.read_tensor()
        scalars = [Tensor("F32", [], record.read_bytes(4)) for _ in range(3)]
        return make_fp8(weight, scalars, record.read_u32())
    if kind == AFQ:
        arrays = [record.read_tensor() for _ in range(3)]
        bits = record.read_u8()
        group_size = record.read_u8()
        return make_afq(arrays, bits, group_size)
    if kind == F8Q8:
        block_count = record.read_u32()
        shape = record.read_shape()
        return make_f8q8(record.read_payload(33 * block_count), block_count, shape)
    weight = record.read_tensor()
    scales = record.read_tensor()
    return make_mxfp4(weight, scales)


def read_record(key: str, data: bytes, warnings: set[str]) -> tuple[Version, Tensors]:
    """Return the version and the tensors of one layer record."""
    record = Record(data)
    patch = record.read_u8()
    minor = record.read_u8()
    major = record.read_u16()
    require(major == 0, "version-major")
    if minor > 2:
        warnings.add("record-minor")
    kind = record.read_u8()
    require(kind in KINDS, "type-known")
    ggml_nbytes = record.read_u32() if kind == GGML else 0
    has_bias = record.read_u8() > 0
    weight = read_record_weight(record, kind, ggml_nbytes)
    bias = record.read_tensor() if has_bias else None
    if record.rest:
        warnings.add("record-fills-entry")
    return (major, minor, patch), name_tensors(key, kind, weight, bias)


def read_records(entries: Tensors, warnings: set[str]) -> tuple[Version, Tensors]:
    """Return the version and the tensors of a 0.x shard set, given all its entries."""
    for name, entry in entries.items():
        require(name == str(int(name)), "record-entry")
        require(entry.dtype == "U8" and len(entry.shape) == 1, "record-entry")
    require(all(str(number) in entries for number in range(len(entries))), "records-contiguous")
    warnings.add("records-named")  # this reader does not name them from a config
    versions, tensors = [], {}
    for name, entry in entries.items():
        version, found = read_record(name, entry.data, warnings)
        versions.append(version)
        tensors.update(found)
    return max(versions), tensors


# container.md: in 1.x, each field and array of a layer is an entry.


def read_scalar(entry: Tensor, dtype: str, rule: str) -> int:
    require(entry.dtype == dtype and not entry.shape, rule)
    return int(read_elements(dtype, entry.data)[0])


class LayerEntries:
    """The entries of one layer that have not been read yet, by the name of the field or array."""

    def __init__(self) -> None:
        self.rest: Tensors = {}

    def read_array(self, name: str) -> Tensor:
        require(name in self.rest, "layer-entries")
        return self.rest.pop(name)

    def read_u8(self, name: str) -> int:
        return read_scalar(self.read_array(name), "U8", "layer-fields")

    def read_u32(self, name: str) -> int:
        return read_scalar(self.read_array(name), "U32", "layer-fields")

    def read_shape(self) -> list[int]:
        entry = self.read_array("shape")
        require(entry.dtype == "U32" and len(entry.shape) == 1, "layer-fields")
        return [int(size) for size in read_elements("U32", entry.data)]


def read_layer_weight(layer: LayerEntries, kind: int) -> Tensor:
    weight = layer.read_array("weight")
    if kind == GGML:
        return make_ggml(weight, layer.read_u32("dtype"), layer.read_shape())
    if kind == UNQUANT:
        return weight
    if kind == HQQ:
        arrays = [weight, layer.read_array("scales"), layer.read_array("zeros")]
        layer.read_u32("optimization_steps")  # these three must be there, and mean nothing
        layer.read_u8("round_zeros")
        layer.read_u8("channel_wise")
        bits, group_size = layer.read_u8("bits"), layer.read_u32("group_size")
        return make_hqq(arrays, layer.read_shape(), bits, group_size, layer.read_u8("axis"))
    if kind == FP8:
        names = ("dequant_w_scale", "dequant_x_scale", "quant_scale")
        return make_fp8(weight, [layer.read_array(name) for name in names], layer.read_u32("dtype"))
    if kind == AFQ:
        arrays = [weight, layer.read_array("scales"), layer.read_array("biases")]
        return make_afq(arrays, layer.read_u8("bits"), layer.read_u8("group_size"))
    if kind == F8Q8:
        return make_f8q8(weight, layer.read_u32("num_blocks"), layer.read_shape())
    return make_mxfp4(weight, layer.read_array("scales"))


def read_layers(entries: Tensors) -> tuple[Version, Tensors]:
    """Return the version and the tensors of a 1.x shard set, given all its entries."""
    require(all(name in entries for name in VERSION_ENTRIES), "version-entries")
    major, minor, patch = (
        read_scalar(entries[name], "U32", "version-entries") for name in VERSION_ENTRIES
    )
    require(major == 1, "version-major")
    require(minor <= 2, "version-minor")

    layers: dict[str, LayerEntries] = {}
    tensors = {}
    for name, entry in entries.items():
        if match := re.fullmatch(r"(.*)\.weight(?:\.([^.]*))?", name, re.DOTALL):
            key, part = match.groups(default="weight")
            layers.setdefault(key, LayerEntries()).rest[part] = entry
        elif name not in VERSION_ENTRIES:
            tensors[name] = entry

    for key, layer in layers.items():
        kind = layer.read_u8("format")
        require(kind in KINDS, "type-known")
        weight = read_layer_weight(layer, kind)
        require(not layer.rest, "layer-entries")
        tensors.update(name_tensors(key, kind, weight, tensors.get(f"{key}.bias")))
    return (major, minor, patch), tensors

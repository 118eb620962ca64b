"""Mistakes that implementers make and that no operator does, each as a replacement of text."""

from collections.abc import Iterator

from mutation.operators import Mutant

# For each module, the name of a mistake, the text that it replaces, and the text that has it.
_MISTAKES = {
    "minimal_reader": {
        "the header's length is a u16": ("content[:8]", "content[:2]"),
        "the header's length is a u32": ("content[:8]", "content[:4]"),
        "the header's length has 48 bits": ("content[:8]", "content[:6]"),
        "JSON numbers are cut to 32 bits": ("else int(digits)", "else int(digits) % 2**32"),
        "a product wraps at 64 bits": ('prod(entry["shape"])', 'prod(entry["shape"]) % 2**64'),
        "payloads are taken as aligned": ("content[header_end:]", "content[header_end // 2 * 2 :]"),
        "the header is Latin-1": ("text.decode()", 'text.decode("latin-1")'),
        "entries are sorted by their start alone": ('["data_offsets"]):', '["data_offsets"][0]):'),
        "the residual wins over a shard": ("residual | tensors", "tensors | residual"),
        "shards are taken in the order of text": (
            'f"{stem}{number}.uqff" for number in range(len(members))',
            'f"{stem}{number}.uqff" for number in range(min(len(members), 10))',
        ),
        "64-bit integers pass through a float64": (
            "    return describe_tensor(",
            "    if tensor.dtype in ('U64', 'I64'):\n"
            "        numbers = np.array([int(float(n)) for n in numbers], object)\n"
            "    return describe_tensor(",
        ),
        "dense subnormals are flushed": (
            "tensor.data, numbers)",
            "tensor.data, bugs.flush_subnormals(numbers, tensor.dtype))",
        ),
    },
    "minimal_layers": {
        "the sizes of a 1.x shape are u16": ("[int(size) for", "[int(size) % 2**16 for"),
        "the sizes of a 1.x shape are i32": ('read_elements("U32"', 'read_elements("I32"'),
        "a flag is true only if it is 1": ("record.read_u8() > 0", "record.read_u8() == 1"),
        "versions are compared as text": ("max(versions)", "max(versions, key=str)"),
        "the last record gives the version": ("max(versions)", "versions[-1]"),
        "a key ends at the first .weight": (
            r'"(.*)\.weight(?:\.([^.]*))?"',
            r'"(.*?)\.weight\.?(.+)?"',
        ),
        "fp8 divides by quant_scale": (
            "values.decode_fp8(weight, scalars[0])",
            "values.read_floats('F8_E4M3', weight.data) / read_elements('F32', scalars[2].data)",
        ),
        "a quantized layer's bias is dropped": ("if bias is None:", "if not bias or kind != 1:"),
        "an AFQ stack is flattened": (
            "*outer_shape, row_length], numbers",
            "prod(outer_shape), row_length], numbers",
        ),
    },
    "minimal_values": {
        "MXFP4 scales follow the OCP standard": (
            '    return np.ravel(read_floats("F4"',
            "    scales = read_floats('F8_E8M0', exponents.data)\n"
            '    return np.ravel(read_floats("F4"',
        ),
        "MXFP4 scales are signed": (
            '"U8", exponents.data).astype(np.uint32)',
            '"I8", exponents.data).astype(np.uint32)',
        ),
        "HQQ's zeros are rounded": ("- column_zeros)", "- np.rint(column_zeros))"),
        "F8Q8's scales have no sign": (
            'blocks.read_numbers("F8_E4M3", 0)',
            'abs(blocks.read_numbers("F8_E4M3", 0))',
        ),
        "F8Q8 divides by 448": ("np.float32(416)", "np.float32(448)"),
        "E4M3's highest exponent is infinity": (
            'if dtype == "F8_E5M2":\n        values[exponents == 31]',
            "if BITS[dtype] == 8:\n        values[exponents == exponents.max()]",
        ),
    },
    "minimal_writer": {
        "a quantized layer's bias is dropped": (
            "in tensors else None",
            "in tensors and layer.kind == UNQUANT else None",
        ),
        "a stack's bias is dropped": (
            "in tensors else None",
            "in tensors and len(tensors[key + '.bias']['shape']) == 1 else None",
        ),
        "a bias is widened to F32": (
            'make_dense(tensors[f"{key}.bias"])',
            'make_dense(tensors[f"{key}.bias"] | {"type": "f32"})',
        ),
        "a quantized stack is flattened": (
            "source.shape, type)",
            "[int(np.prod(source.shape[:-1])), source.shape[-1]], type)",
        ),
        "a dense stack is flattened": (
            '{"weight": make_dense(asked)}',
            '{"weight": make_dense(asked)._replace(shape=source.shape if len(source.shape) < 3 '
            "else [source.shape[0] * source.shape[1], source.shape[2]])}",
        ),
        "a key ends at the first .weight": (
            'name.removesuffix(".weight")',
            'name.split(".weight")[0]',
        ),
        "payloads keep the order of the request": ("-BITS[entries[name].dtype]", "0"),
        "payloads are sorted by name": ("-BITS[entries[name].dtype]", "name"),
        "payloads are sorted by size": ("-BITS[entries[name].dtype]", "-len(entries[name].data)"),
        "the header is padded to 4 bytes": ("-len(text) % 8", "-len(text) % 4"),
        "the header's length counts characters": ('"<Q", len(text))', '"<Q", len(text.decode()))'),
        "a tensor record's length is a u16": ("len(tensor.data))", "len(tensor.data) % 2**16)"),
        "BF16 is cut off": ("bits + 0x7FFF + is_odd", "bits"),
        "BF16 ties round up": ("0x7FFF + is_odd", "0x8000"),
        "narrowing flushes subnormals": (
            "source.shape, values)",
            "source.shape, bugs.flush_subnormals(values, dtype))",
        ),
        "widening flushes subnormals": (
            "source.shape, values)",
            "source.shape, bugs.flush_subnormals(values, source.dtype))",
        ),
        "NaNs lose their bits": (
            "        return source\n",
            "        return source if dtype != 'F32' else make_tensor(\n"
            "            dtype, source.shape, read_elements(dtype, source.data).astype(float))\n",
        ),
        "GGUF integers pass through a float64": (
            "else int(spelled)",
            "else min(int(float(spelled)), 2**63 - 1)",
        ),
        "GGUF strings count characters": ("pack_u64(len(data))", "pack_u64(len(text))"),
        "GGUF keys are widened": (
            "    head = pack_string(name)",
            "    key = key | {'type': 'u32'} if key['type'] == 'u16' else key\n"
            "    head = pack_string(name)",
        ),
        "GGUF is always padded": ("-len(data) % GGUF_ALIGNMENT", "32 - len(data) % 32"),
    },
    "minimal_quantizers": {
        "codes are cut off": ("np.rint(quotients)", "np.trunc(quotients)"),
        "codes are rounded down": ("np.rint(quotients)", "np.floor(quotients)"),
        "codes are not clipped": ("lowest, highest).astype", "-999, 999).astype"),
        "subnormal scales are flushed": (
            'scales.astype("<f2")',
            'bugs.flush_subnormals(scales, "F16").astype("<f2")',
        ),
        "a peak is taken to be positive": ("np.abs(values).argmax", "values.argmax"),
        "q8_1 has no sum": ("d * q.sum(axis=1, keepdims=True)", "d * 0"),
        "q8k has no sums": ('sums.astype("<i2")', 'sums.astype("<i2") * 0'),
        "FP8 is not scaled": ("float(np.abs(values).max()) / 448 or 1.0", "1.0"),
        "AFQ's scales are in another order": (
            "bits), scales, biases",
            "bits), scales[::-1], biases[::-1]",
        ),
        "HQQ's groups are rows": ("reshape(GROUP_SIZE, -1)", "reshape(-1, GROUP_SIZE).T"),
    },
}


def generate_planted_mutants(module: str, source: str) -> Iterator[Mutant]:
    """Yield a mutant for each mistake that is listed for this module."""
    for name, (old, new) in _MISTAKES[module].items():
        if source.count(old) != 1:
            raise ValueError(f"{module} has {old!r} {source.count(old)} times, and not once")
        first_line = source[: source.index(old)].count("\n") + 1
        lines = range(first_line, first_line + old.count("\n") + 1)
        yield Mutant(f"{module}: {name}", "planted", module, source.replace(old, new), lines)

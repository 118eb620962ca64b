"""PyTorch checkpoints that are packed by hand, instruction by instruction, without torch."""

import io
import math
import struct
import zipfile


def text(value):
    data = value.encode(errors="surrogatepass")
    return b"X" + struct.pack("<I", len(data)) + data


def number(value):
    return b"\x8a\x10" + value.to_bytes(16, "little", signed=True)


def name(dotted):
    module, _, attribute = dotted.rpartition(".")
    return f"c{module}\n{attribute}\n".encode()


def row(*values):
    return b"(" + b"".join(values) + b"t"


def call(function, *arguments):
    return name(function) + row(*arguments) + b"R"


def mapping(entries):
    return b"}(" + b"".join(text(key) + value for key, value in entries.items()) + b"u"


def tensor(shape, strides=None, offset=0, key="0", count=None, kind="Float"):
    """A tensor in the storage `key`, which has `count` elements. By default it fills that."""
    if strides is None:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    count = number(math.prod(shape) if count is None else count)
    storage = row(text("storage"), name(f"torch.{kind}Storage"), text(key), text("cpu"), count)
    layout = number(offset), row(*map(number, shape)), row(*map(number, strides))
    hooks = call("collections.OrderedDict")
    return call("torch._utils._rebuild_tensor_v2", storage + b"Q", *layout, b"\x89", hooks)


def archive(value, members=(), compression=zipfile.ZIP_STORED):
    """A checkpoint whose pickle makes `value`. Its members are not aligned."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as file:
        for member, content in {"data.pkl": b"\x80\2" + value + b".", **dict(members)}.items():
            file.writestr(zipfile.ZipInfo(f"archive/{member}"), content, compression)
    return stream.getvalue()


def state_dict(entries):
    """A checkpoint of the entries that `tests.support.unpack` returns."""
    kinds = {"F32": "Float", "F16": "Half", "BF16": "BFloat16", "I32": "Int", "U8": "Byte"}
    tensors = {
        key: tensor(shape, key=key, kind=kinds[dtype]) for key, (dtype, shape, _) in entries.items()
    }
    return archive(mapping(tensors), {f"data/{key}": entry[2] for key, entry in entries.items()})

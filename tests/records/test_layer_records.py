import io
import pydoc
import struct

import ml_dtypes
import numpy as np
import pytest

import uqff
from tests.records.test_tensor_records import Watched, record
from tests.support import REAL, unpack
from uqff import records


def shape(*dims):
    return struct.pack(f"<{len(dims) + 1}I", len(dims), *dims)


def f32(*values):
    return struct.pack(f"<{len(values)}f", *values)


def word(major, minor, patch):
    return struct.pack("<I", major << 16 | minor << 8 | patch)


RAMP = list(range(32))
# For each kind: its type, its lowest version, the fields before and after has_bias, and the one
# row that they mean.
KINDS = {
    0: (
        "q8_0",
        (0, 1, 2),
        struct.pack("<I", 34),
        struct.pack("<I", 8) + shape(1, 32) + struct.pack("<e32b", 0.5, *RAMP),
        [0.5 * q for q in RAMP],
    ),
    1: ("f32", (0, 1, 2), b"", record(6, [1, 2], f32(1, -2)), [1, -2]),
    2: (
        "hqq4",
        (0, 1, 2),
        b"",
        record(0, [1, 2], bytes([0x13, 0x24]))
        + record(6, [1, 2], f32(2, 10))
        + record(6, [1, 2], f32(1, 0))
        + shape(1, 4)
        + struct.pack("<BIBIBB", 4, 2, 0, 7, 1, 0),
        [0, 20, 4, 40],
    ),
    3: (
        "fp8",
        (0, 1, 2),
        b"",
        record(9, [1, 2], b"\x38\xc0") + f32(0.25, 0.5, 4) + struct.pack("<I", 9),
        [0.25, -0.5],
    ),
    4: (
        "afq8",
        (0, 1, 3),
        b"",
        record(1, [1, 8], bytes(RAMP))
        + record(4, [1, 1], b"\x00\x40")
        + record(4, [1, 1], b"\x00\xbc")
        + b"\x08\x20",
        [2 * q - 1 for q in RAMP],
    ),
    5: (
        "f8q8",
        (0, 2, 0),
        b"",
        struct.pack("<I", 1) + shape(1, 3) + b"\x7d" + bytes(RAMP),
        [0, 1, 2],
    ),
    6: (
        "mxfp4",
        (0, 2, 0),
        b"",
        record(0, [1, 16], b"\xf1" * 16) + record(0, [1, 1], b"\x80"),
        [1, -12] * 16,
    ),
}


def layer(kind, *, bias=False, version=None):
    _, lowest, before, after, _ = KINDS[kind]
    tail = record(6, [1], f32(3)) if bias else b""
    return word(*(version or lowest)) + bytes([kind]) + before + bytes([bias]) + after + tail


def written(*arguments):
    records.write_layer(stream := io.BytesIO(), *arguments)
    return stream.getvalue()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_decodes_at_every_offset_and_rebuilds(kind, bias):
    type, version, _, _, row = KINDS[kind]
    content = layer(kind, bias=bias)
    for offset in range(8):
        found = records.read_layer(memoryview(bytes(offset) + content)[offset:])
        assert (found.version, found.weight.type, found.weight.numpy().tolist()) == (
            version,
            type,
            [row],
        )
        assert found.bias.tolist() == [3] if bias else found.bias is None
        assert written(found.weight, found.bias) == content
    assert records.LayerRecord.build(records.LayerRecord.parse(content)) == content


@pytest.mark.parametrize("kind", KINDS)
def test_every_truncation_is_malformed(kind):
    content = layer(kind, bias=True)
    for size in range(len(content)):
        for take in (records.read_layer, records.skip_layer):
            with pytest.raises(uqff.MalformedError):
                take(io.BytesIO(content[:size]))


@pytest.mark.parametrize(
    "path", sorted(REAL.glob("mistralrs-0.[36].*/*/*.uqff")), ids=lambda path: path.parent.name
)
def test_records_of_mistralrs_rebuild_to_the_same_bytes(path):
    contents = [content for _, _, content in unpack(path)[0].values()]
    stream = Watched(b"".join(contents))
    for content in contents:
        start = stream.tell()
        header, found = records.skip_layer(stream), records.read_layer(content)
        assert written(found.weight, found.bias, found.version) == content
        assert (stream.tell() - start, header.type, header.shape) == (
            len(content),
            found.weight.type,
            found.weight.shape,
        )
    assert stream.taken < 128 * len(contents)


def test_a_layer_from_a_stream_outlives_it():
    with io.BytesIO(layer(4) + layer(1)) as stream:
        first, second = records.read_layer(stream), records.read_layer(stream)
    assert (first.weight[0, 2], second.weight[0, 1]) == (3, -2)


@pytest.mark.parametrize("version", [(1, 0, 0), (256, 1, 3)])
def test_another_major_is_refused_with_both_versions(version):
    with pytest.raises(uqff.UnsupportedError, match=rf"{'.'.join(map(str, version))}.*0\.2\.0"):
        records.read_layer(word(*version) + b"\xff")


def test_a_newer_minor_is_read_with_a_warning():
    with pytest.warns(uqff.UqffWarning, match=r"0\.3\.1.*0\.2\.0"):
        found = records.read_layer(layer(1, version=(0, 3, 1)))
    assert written(found.weight, None, found.version) == layer(1, version=(0, 3, 1))


@pytest.mark.parametrize(
    ("weight", "version"),
    [
        (np.zeros((1, 1), np.int16), (0, 1, 0)),
        (np.zeros((1, 1), ml_dtypes.float8_e4m3fn), (0, 1, 1)),
        (records.read_layer(layer(4)).weight, (0, 1, 2)),
        (records.read_layer(layer(6)).weight, (0, 1, 3)),
    ],
)
def test_what_a_version_lacks_is_refused(weight, version):
    with pytest.raises(uqff.UnsupportedError, match="lacks") as caught:
        written(weight, None, version)
    assert caught.value.rule == "version-holds"


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_building_needs_no_length_and_refuses_a_longer_payload(kind, bias):
    content = layer(kind, bias=bias)
    fields = records.LayerRecord.parse(content)
    body = fields.body
    for computed in ("data_length", "num_blocks", "has_bias", *(() if bias else ("bias",))):
        body.pop(computed, None)
    assert records.LayerRecord.build(fields) == content
    holder = body.get("weight", body)
    holder["data"] += bytes(33)
    with pytest.raises(uqff.InvalidError) as caught:
        records.LayerRecord.build(fields)
    assert caught.value.rule == "payload-length"


def test_building_refuses_a_bias_that_does_not_fit():
    body = records.LayerRecord.parse(layer(1)).body
    with pytest.raises(uqff.InvalidError, match="no bias is given"):
        records.UnquantLayer.build({"weight": body.weight, "has_bias": True})
    bias = {"dtype": "f32", "shape": [2], "data": bytes(8)}
    with pytest.raises(uqff.InvalidError, match="one for each row"):
        records.UnquantLayer.build({"weight": body.weight, "bias": bias})


def test_a_layer_at_an_offset_says_where_it_ends_or_is_cut():
    content = b"x" + layer(4, bias=True)
    found, end = records.read_layer_at(content + b"more", 1)
    assert (found.weight.type, end) == ("afq8", len(content))
    with pytest.raises(uqff.MalformedError, match=r"field bias\.data,") as caught:
        records.read_layer_at(content[:-1], 1)
    assert caught.value.offset == len(content) - 4


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ("TensorRecord", ["byte_length:", "dtype:", "shape:", "data:"]),
        ("AfqLayer", ["has_bias:", "weight:", "scales:", "biases:", "bits:", "group_size:"]),
        ("LayerRecord", ["version:", "kind:", "body:"]),
        ("DTypeCode", ["0: u8", "5: bf16", "9: f8_e4m3"]),
    ],
)
def test_help_lists_the_fields_in_order(schema, shown):
    text = pydoc.render_doc(getattr(records, schema))
    positions = [text.index(f" {field}") for field in shown]
    assert positions == sorted(positions)


def test_other_refusals():
    with pytest.raises(ValueError, match=r"not 1\.2\.0"):
        written(np.zeros((1, 1), np.float32), None, (1, 2, 0))
    with pytest.raises(uqff.InvalidError, match="bias"):
        written(np.zeros((2, 1), np.float32), np.zeros(3, np.float32))
    with pytest.raises(uqff.UnsupportedError, match="layer kind is 7"):
        records.read_layer(word(0, 2, 0) + b"\x07")
    with pytest.raises(uqff.UnsupportedError, match="GGML type code is 4"):
        records.read_layer(layer(0).replace(b"\x08\0\0\0\x02", b"\x04\0\0\0\x02"))
    with pytest.raises(uqff.InvalidError, match="needs 68"):
        records.read_layer(layer(0).replace(shape(1, 32), shape(2, 32)))

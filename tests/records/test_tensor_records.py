import io
import mmap
import struct

import ml_dtypes
import numpy as np
import pytest

import uqff
from uqff import records

# The dtype code, the array type, and two values with their bytes.
DTYPES = [
    (0, np.uint8, [1, 255], "01 ff"),
    (1, np.uint32, [1, 2**32 - 2], "01000000 feffffff"),
    (2, np.int32, [1, -2], "01000000 feffffff"),
    (3, np.int64, [1, -2], "0100000000000000 feffffffffffffff"),
    (4, np.float16, [1, -2], "003c 00c0"),
    (5, ml_dtypes.bfloat16, [1, -2], "803f 00c0"),
    (6, np.float32, [1, -2], "0000803f 000000c0"),
    (7, np.float64, [1, -2], "000000000000f03f 00000000000000c0"),
    (8, np.int16, [1, -2], "0100 feff"),
    (9, ml_dtypes.float8_e4m3fn, [1, -2], "38 c0"),
]


def record(code, shape, payload):
    return struct.pack(f"<III{len(shape)}I", len(payload), code, len(shape), *shape) + payload


def written(array):
    stream = io.BytesIO()
    records.write_tensor(stream, array)
    return stream.getvalue()


class Pipe(io.RawIOBase):
    """A stream that cannot seek and moves three bytes at a time."""

    def __init__(self, content=b""):
        self.content = io.BytesIO(content)

    def read(self, size):
        return self.content.read(min(size, 3))

    def write(self, data):
        return self.content.write(data[:3])


class Watched(io.BytesIO):
    taken = 0

    def read(self, size):
        data = super().read(size)
        self.taken += len(data)
        return data


@pytest.mark.parametrize(("code", "dtype", "values", "payload"), DTYPES)
def test_every_dtype_both_ways(code, dtype, values, payload):
    content = record(code, [1, 2], bytes.fromhex(payload))
    array = records.read_tensor(content)
    assert (array.dtype, array.tolist()) == (np.dtype(dtype), [values])
    assert written(np.array([values], dtype)) == content
    assert records.TensorRecord.build(records.TensorRecord.parse(content)) == content


@pytest.mark.parametrize(("code", "dtype", "values", "payload"), DTYPES)
def test_an_aligned_payload_is_a_view_and_any_other_an_aligned_copy(code, dtype, values, payload):
    content = np.frombuffer(record(code, [2], bytes.fromhex(payload)), np.uint8)
    backing, width = np.zeros(16, np.uint64).view(np.uint8), np.dtype(dtype).itemsize
    for offset in range(17):
        backing[offset : offset + content.size] = content
        array = records.read_tensor(backing[offset:])
        assert array.tolist() == values
        is_view = offset % width == 0 and (np.little_endian or width == 1)
        assert np.shares_memory(array, backing) == is_view
        assert is_view or array.ctypes.data % 64 == 0


def test_a_mapping_is_a_buffer(tmp_path):
    (tmp_path / "record").write_bytes(record(0, [3], b"abc"))
    with (tmp_path / "record").open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    assert np.shares_memory(records.read_tensor(mapping), np.frombuffer(mapping, np.uint8))


GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "array",
    [
        GRID.T,
        GRID[:, ::-2, 1::2],
        GRID.astype(">f4"),
        GRID.astype("<f4"),
        np.broadcast_to(GRID[0, 0], (3, 4)),
        np.float32(7),
        GRID[:, :0],
    ],
)
def test_any_array_is_written_row_major_and_little_endian(array):
    flat = np.ravel(array).tolist()
    assert written(array) == record(6, array.shape, struct.pack(f"<{len(flat)}f", *flat))
    assert np.array_equal(records.read_tensor(written(array)), array)


@pytest.mark.parametrize("wrap", [io.BytesIO, Pipe])
def test_a_stream_is_left_just_past_the_record(wrap):
    stream = wrap(record(0, [3], b"abc") + record(2, [], b"\x07\0\0\0") + b"end")
    assert records.read_tensor(stream).tobytes() == b"abc"
    assert records.read_tensor(stream) == 7
    assert stream.read(3) == b"end"


def test_short_writes_lose_nothing():
    records.write_tensor(pipe := Pipe(), np.frombuffer(b"0123456789", np.uint8))
    assert pipe.content.getvalue() == record(0, [10], b"0123456789")


def test_skipping_reads_no_payload():
    stream = Watched(b"xx" + record(6, [50, 100], bytes(20_000)) + b"end")
    stream.seek(2)
    assert records.skip_tensor(stream) == records.TensorHeader(
        np.dtype(np.float32), (50, 100), 22, 20_000
    )
    assert (stream.taken, stream.tell()) == (20, 20_022)


@pytest.mark.parametrize(
    "take",
    [
        records.read_tensor,
        lambda cut: records.read_tensor(io.BytesIO(cut)),
        lambda cut: records.read_tensor(Pipe(cut)),
        lambda cut: records.skip_tensor(io.BytesIO(cut)),
    ],
)
def test_every_truncation_is_malformed(take):
    content = record(6, [2, 2], bytes(16))
    for size in range(len(content)):
        with pytest.raises(uqff.MalformedError, match="cut short"):
            take(content[:size])


@pytest.mark.parametrize(
    ("content", "error", "rule"),
    [
        (record(6, [3], bytes(8)), uqff.InvalidError, "payload-length"),
        # The length of this payload has wrapped around to 0.
        (record(0, [2**16, 2**16], b""), uqff.InvalidError, "payload-length"),
        (record(12, [2], b"\0"), uqff.UnsupportedError, "type-known"),
        (record(99, [1], b"\0"), uqff.UnsupportedError, "type-known"),
        (struct.pack("<III", 0, 0, 2**32 - 1), uqff.LimitError, "limit-rank"),
        (record(0, [0, 2**31, 2**31, 2**31], b""), uqff.LimitError, "limit-elements"),
    ],
)
def test_bad_records_are_refused_and_the_stream_stays(content, error, rule):
    with pytest.raises(error) as caught:
        records.read_tensor(stream := io.BytesIO(content))
    assert (caught.value.rule, stream.tell()) == (rule, 0)


@pytest.mark.parametrize(
    ("array", "rule"),
    [
        (np.broadcast_to(np.uint8(0), (2**16, 2**16)), "fits-u32"),
        (np.empty((0, 2**32), np.uint8), "fits-u32"),
        (np.zeros(2, np.int8), "type-known"),
        (np.zeros(2, bool), "type-known"),
        (np.ones(2, ml_dtypes.float8_e8m0fnu), "type-known"),
    ],
)
def test_what_a_record_cannot_hold_is_refused_before_a_byte_is_written(array, rule):
    with pytest.raises(uqff.UqffError) as caught:
        records.write_tensor(stream := io.BytesIO(), array)
    assert (caught.value.rule, stream.getvalue()) == (rule, b"")


def test_a_fault_of_the_stream_is_not_blamed_on_the_record():
    class Broken(io.BytesIO):
        def read(self, size):
            raise OSError("the disk is on fire")

    with pytest.raises(OSError, match="on fire"):
        records.read_tensor(Broken(bytes(20)))


def test_records_follow_each_other_in_a_buffer():
    content = b"xyz" + record(0, [3], b"abc") + record(2, [], b"\x07\0\0\0")
    first, end = records.read_tensor_at(content, 3)
    assert (first.tobytes(), end) == (b"abc", 22)
    assert records.read_tensor_at(content, end) == (7, len(content))
    for offset in (-1, len(content) + 1):
        with pytest.raises(ValueError, match="outside the buffer"):
            records.read_tensor_at(content, offset)


@pytest.mark.parametrize(
    ("size", "field", "start"),
    [
        (2, "byte_length", 0),
        (7, "dtype", 4),
        (8, "shape.rank", 8),
        (17, "shape.dims", 12),
        (35, "data", 20),
    ],
)
def test_a_truncation_names_the_field_and_its_position(size, field, start):
    cut = record(6, [2, 2], bytes(16))[:size]
    with pytest.raises(uqff.MalformedError, match=f"field {field}, .* byte {start}:"):
        records.read_tensor(Pipe(cut))
    with pytest.raises(uqff.MalformedError, match=f"field {field}, .* byte {start + 5}:") as caught:
        records.read_tensor_at(bytes(5) + cut, 5)
    assert caught.value.offset == start + 5


@pytest.mark.parametrize("dtype", ["f32", 6])
def test_building_computes_the_length_and_refuses_a_misfit(dtype):
    fields = {"dtype": dtype, "shape": [2], "data": bytes(8)}
    assert records.TensorRecord.build(fields) == record(6, [2], bytes(8))
    assert records.TensorRecord.build(fields | {"byte_length": 3}) == record(6, [2], bytes(8))
    with pytest.raises(uqff.InvalidError, match=r"8 bytes, and f32 of shape \[3\] needs 12"):
        records.TensorRecord.build(fields | {"shape": [3], "byte_length": 8})


def test_wrong_kinds_of_stream_are_named():
    with pytest.raises(TypeError, match="text mode"):
        records.read_tensor(io.StringIO("abc"))
    with pytest.raises(io.UnsupportedOperation, match="seeks"):
        records.skip_tensor(Pipe(record(0, [3], b"abc")))

"""`inspect --bytes` and `--at`. Expected offsets come from bytes that the tests pack themselves."""

import json
import os
import random
import struct

import numpy as np
import pytest

import uqff
from tests.records.test_layer_records import KINDS, layer
from tests.support import FIXTURES, REAL, f32, pack
from uqff.jobs.bytemap import map_bytes
from uqff.storage.source import FileSource

SUFFIXES = (".safetensors", ".uqff", ".gguf")
GROUPS = sorted(path for path in (FIXTURES / "conformance").iterdir() if path.is_dir())


def assert_tiles(file, content):
    position = 0
    for span in file.spans:
        assert (span.offset, span.nbytes > 0) == (position, True), (file.name, span)
        assert bytes.fromhex(span.hex) == content[position : position + min(span.nbytes, 16)]
        position += span.nbytes
    assert position == len(content), file.name


def map_file(path, content=None):
    if content is not None:
        path.write_bytes(content)
    [file] = map_bytes(path).files
    assert_tiles(file, path.read_bytes())
    return file


def by_path(file):
    return {span.path: span for span in file.spans}


def marked(file):
    return {span.path: span.faults for span in file.spans if span.faults}


def gguf_string(text, order="<"):
    return struct.pack(f"{order}Q", len(text)) + text


def gguf(type_code, dims, payload, order="<", offset=0):
    """A file with one list of strings and one tensor, whose payload starts at byte 128."""
    header = b"GGUF" + struct.pack(f"{order}IQQ", 3, 1, 1)
    header += gguf_string(b"k", order) + struct.pack(f"{order}IIQ", 9, 8, 2)
    header += gguf_string(b"ab", order) + gguf_string(b"cde", order) + gguf_string(b"t", order)
    header += struct.pack(f"{order}I{len(dims)}QIQ", len(dims), *dims, type_code, offset)
    return header.ljust(128, b"\0") + payload


@pytest.mark.parametrize("folder", [REAL, FIXTURES / "tiny-llama", *GROUPS], ids=lambda p: p.name)
def test_the_spans_tile_every_sample_and_every_case(folder):
    paths = [path for path in folder.rglob("*") if path.suffix != ".json"]
    for path in filter(os.path.isfile, paths):
        file = map_file(path)
        is_sound = "valid" in path.parts or folder.parent.name != "conformance"
        if is_sound and not file.findings and path.suffix in SUFFIXES:
            assert not [span for span in file.spans if "unparsed" in span.path], path
    assert paths


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.safetensors", pack({"é": f32([1, 2]), "b": f32([[3]])}, {"k": "v"})),
        ("a.uqff", pack({"0": ("U8", [len(layer(2, bias=True))], layer(2, bias=True))})),
        ("a.gguf", gguf(8, [32], bytes(34))),
    ],
    ids=["safetensors", "uqff-0", "gguf"],
)
def test_a_file_that_is_cut_or_changed_anywhere_is_still_tiled(name, content, tmp_path):
    generator, path = random.Random(0), tmp_path / name
    for position in range(len(content)):
        cut = map_file(path, content[:position])
        assert cut.findings
        assert marked(cut) or not position
        changed = bytearray(content)
        changed[position] = generator.choice([0, 1, 0x22, 0x39, 0xFF])
        map_file(path, changed)
        map_bytes(path, at=generator.randrange(len(content)))


def test_a_safetensors_file_field_by_field(tmp_path):
    content = pack({"é": f32([1, np.nan]), "big": f32(np.ones((2, 3)))}, {"k": "v"})
    spans = by_path(map_file(tmp_path / "a.safetensors", content))
    start = len(content) - 32
    assert spans["header_length"].value == start - 8
    assert spans['header["__metadata__"]["k"]'].value == "v"
    entry = spans['header["big"]']
    assert (entry.offset, entry.value["shape"]) == (content.index(b'"big"'), [2, 3])
    small, big = spans['data["é"]'], spans['data["big"]']
    assert (small.offset, small.value) == (start, [1, "nan"])
    assert (big.offset, big.nbytes, big.value, big.holds) == (start + 8, 24, None, "f32 [2, 3]")


@pytest.mark.parametrize("kind", KINDS)
def test_a_record_is_divided_into_the_fields_of_its_schema(kind, tmp_path):
    record = layer(kind, bias=True)
    content = pack({"0": ("U8", [len(record)], record)})
    file = map_file(tmp_path / "a.uqff", content)
    spans, start = by_path(file), len(content) - len(record)
    assert (spans['data["0"].kind'].offset, spans['data["0"].kind'].value) == (start + 4, kind)
    assert spans['data["0"].has_bias'].value is True
    assert spans['data["0"].bias.dtype'].value == "f32"
    assert (file.spans[-1].path, file.spans[-1].value) == ('data["0"].bias.data', [3])


def test_the_fault_of_a_record_is_marked_and_the_next_record_is_still_mapped(tmp_path):
    unknown_type = layer(0).replace(b"\x08\0\0\0\x02", b"\x04\0\0\0\x02")
    records = [unknown_type, layer(1)[:-3], layer(1) + b"xy"]
    entries = {str(n): ("U8", [len(record)], record) for n, record in enumerate(records)}
    assert marked(map_file(tmp_path / "a.uqff", pack(entries))) == {
        'data["0"].dtype': ("type-known",),
        'data["1"].weight.data': ("record-complete",),
        'data["2"].trailing': ("record-fills-entry",),
    }


@pytest.mark.parametrize("order", "<>")
def test_a_gguf_field_by_field(order, tmp_path):
    path = tmp_path / "a.gguf"
    spans = by_path(map_file(path, gguf(0, [2, 1], struct.pack(f"{order}2f", 1, -2), order)))
    shown = {path: (span.offset, span.value) for path, span in spans.items()}
    assert shown["key_count"] == (16, 1)
    assert shown['metadata["k"].value.items'] == (49, ["ab", "cde"])
    assert shown['tensor_info["t"].dims'] == (83, [2, 1])
    assert (shown["padding"], shown['data["t"]']) == ((111, None), (128, [1, -2]))
    item, element = map_bytes(path, at=68).detail, map_bytes(path, at=134).detail
    assert (item.field, item.offset, item.value) == ("item[1]", 59, "cde")
    assert (element.offset, element.value, element.elements[0].first) == (132, -2, (0, 1))


@pytest.mark.parametrize(
    ("content", "faults"),
    [
        (gguf(999, [2], bytes(8)), {'tensor_info["t"].type': ("type-known",)}),
        (gguf(0, [2], bytes(9), offset=1), {'tensor_info["t"].offset': ("gguf-alignment",)}),
        (gguf(0, [2], bytes(7)), {'data["t"]': ("data-in-bounds",)}),
        (gguf(0, [0], b""), {'tensor_info["t"].name.length': ("gguf-portable",)}),
        (pack({"a": f32([1]), "b": ("F32", [2], bytes(4))}), {'header["b"]': ("entry-size",)}),
        (pack({"a": f32([1])}) + b"x", {"unclaimed": ("payloads-tile",)}),
        (
            pack({"a": f32([1]), "b": f32([1])}).replace(b'"b":', b'"b";'),
            {"header.unparsed": ("json-valid",)},
        ),
    ],
)
def test_the_fault_is_marked_where_it_lies(content, faults, tmp_path):
    assert marked(map_file(tmp_path / "model", content)) == faults


def list_elements(detail, shape):
    flat = [
        np.ravel_multi_index(end, shape) for run in detail.elements for end in (run.first, run.last)
    ]
    return [
        n for first, last in zip(flat[::2], flat[1::2], strict=True) for n in range(first, last + 1)
    ]


@pytest.mark.parametrize(
    ("type_code", "block_size", "block_nbytes", "within", "field", "members"),
    [
        (8, 32, 34, 1, "d", range(32)),
        (8, 32, 34, 9, "qs[7]", [7]),
        (2, 32, 18, 5, "qs[3]", [3, 19]),
        (6, 32, 22, 3, "qh[1]", range(8, 16)),
        (9, 32, 36, 2, "s", []),
        (12, 256, 144, 4, "scales[0]", [*range(32), *range(128, 160)]),
        (14, 256, 210, 193, "scales[1]", range(16, 32)),
        (20, 32, 18, 5, "byte[5]", [3, 19]),
        (39, 32, 17, 3, "qs[2]", [2, 18]),
    ],
)
def test_a_byte_of_a_block_names_its_field_and_elements(
    type_code, block_size, block_nbytes, within, field, members, tmp_path
):
    path = tmp_path / "a.gguf"
    path.write_bytes(gguf(type_code, [block_size, 3], bytes(3 * block_nbytes)))
    detail = map_bytes(path, at=128 + 2 * block_nbytes + within).detail
    assert (detail.block, detail.field, detail.element_count) == (2, field, len(members))
    assert list_elements(detail, (3, block_size)) == [2 * block_size + n for n in members]


@pytest.mark.filterwarnings("ignore::uqff.errors.UqffWarning")
@pytest.mark.parametrize("type", ["q5k", "afq3", "hqq4", "mxfp4", "fp8", "f8q8"])
def test_changing_a_byte_changes_only_the_elements_that_are_named(type, tmp_path):
    values = np.random.default_rng(0).standard_normal((4, 256), np.float32)
    path = tmp_path / "a.uqff"
    uqff.save(path, {"a.weight": uqff.encode(values, type)})
    content, before = path.read_bytes(), uqff.load(path, dtype="f32")["a.weight"].copy()
    payloads = [span for span in map_file(path).spans if type in (span.holds or "")]
    assert payloads
    for span in payloads:
        at = span.offset + span.nbytes * 2 // 3
        named = list_elements(map_bytes(path, at=at).detail, values.shape)
        changed = content[:at] + bytes([content[at] ^ 0x55]) + content[at + 1 :]
        differing = np.flatnonzero(uqff.load(changed, dtype="f32")["a.weight"] != before)
        assert set(differing) <= set(named)
        assert len(differing) >= len(named) * 3 // 4


@pytest.mark.parametrize("is_length_false", [False, True])
def test_the_payload_is_not_read(is_length_false, tmp_path, monkeypatch):
    nbytes = 1 << 32
    header = json.dumps({"a": {"dtype": "U8", "shape": [nbytes], "data_offsets": [0, nbytes]}})
    length = 1 << 40 if is_length_false else len(header)
    path = tmp_path / "a.safetensors"
    path.write_bytes(struct.pack("<Q", length) + header.encode())
    os.truncate(path, 8 + len(header) + nbytes)
    reads, read_into = [], FileSource.read_into
    monkeypatch.setattr(
        FileSource, "read_into", lambda *call: reads.append(call[2].size) or read_into(*call)
    )
    [file] = map_bytes(path).files
    assert sum(span.nbytes for span in file.spans) == path.stat().st_size
    assert sum(reads) < (2 << 20 if is_length_false else 1000)


def test_the_command_maps_a_folder_and_explains_a_file(cli, tmp_path):
    folder = REAL / "mistralrs-0.9.5" / "q4k"
    printed = cli("inspect", folder, "--bytes", "--json")
    files = {file["name"]: file["spans"] for file in json.loads(printed.out)["files"]}
    assert (printed.status, sorted(files)) == (0, ["q4k-0.uqff", "residual.safetensors"])
    spans = {span["path"]: span for span in files["q4k-0.uqff"]}
    assert spans['data["uqff.version.minor"]']["value"] == 2
    start = spans['data["model.layers.0.mlp.up_proj.weight"]']["offset"]
    for spelling in (f"{start + 146}", f"{start + 146:,}", f"{start + 146:#x}"):
        assert "dmin, 2 bytes" in cli("inspect", folder / "q4k-0.uqff", "--at", spelling).out
    assert "name one of" in cli("inspect", folder, "--bytes", "--at", 0).err
    assert cli("inspect", folder / "q4k-0.uqff", "--at", 1 << 30).status == 2
    assert cli("inspect", folder / "q4k-0.uqff", "--at", "ten").status == 2

    (tmp_path / "a.safetensors").write_bytes(pack({"\x1b[2J\x9b": f32([1, 2])})[:-1])
    broken = cli("inspect", tmp_path, "--bytes")
    assert (broken.status, "<-- data-in-bounds" in broken.out) == (1, True)
    assert not {"\x1b", "\x9b"} & set(broken.out)

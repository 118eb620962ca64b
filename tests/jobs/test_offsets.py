"""`verify` and `diff` lead to the byte. Each test changes a byte and expects to be told of it."""

import struct

import numpy as np
import pytest

import uqff
from tests.support import f32, pack
from uqff.core.arrange import Transposed
from uqff.core.view import UNIT
from uqff.jobs.bytemap import map_bytes
from uqff.opening.models import open_model

pytestmark = pytest.mark.filterwarnings("ignore::uqff.errors.UqffWarning")


def overwrite(path, offset, data):
    content = path.read_bytes()
    path.write_bytes(content[:offset] + data + content[offset + len(data) :])


def find_payload(folder, ending):
    """The file and the span of the last payload whose path ends so."""
    found = [
        (folder / file.name, span)
        for file in map_bytes(folder).files
        for span in file.spans
        if span.path.startswith("data") and span.path.endswith(ending)
    ]
    return found[-1]


def test_diff_counts_the_values_that_differ_across_units():
    a = np.ones((3, UNIT // 2), np.float32)
    b = a.copy()
    a[0, 0] = b[0, 0] = np.nan  # the same on both sides
    b[1, 7], b[2, 1], b[2, 2] = 2, np.inf, -0.0
    content = pack({"same": f32([1]), "w": f32(b)})
    w, same = uqff.diff(pack({"same": f32([1]), "w": f32(a)}), content).tensors
    assert (w.differing, w.first_index) == (3, (1, 7))
    assert struct.unpack_from("<f", content, w.offset_b) == (2,)
    assert (same.differing, same.first_index, same.offset_a) == (0, None, None)


@pytest.mark.parametrize(
    ("architecture", "format", "ending"),
    [
        ("llama", "gguf", 'attn_q.weight"]'),  # its rows are in another order
        ("mixtral", "uqff", 'experts.up_proj.weight"]'),  # its experts are stacked
        ("llama", "dcp", 'o_proj.weight"]'),  # it is spread over two files
    ],
)
def test_diff_finds_a_changed_value_in_any_layout(architecture, format, ending, tmp_path, cli):
    options = {"type": "f32", "hidden_size": 64, "layers": 1}
    uqff.make_model(tmp_path / "a", architecture, **options)
    uqff.make_model(tmp_path / "b", architecture, format, **options)
    path, span = find_payload(tmp_path / "b", ending)
    offset = span.offset + span.nbytes * 2 // 3 // 4 * 4
    overwrite(path, offset, struct.pack("<f", 99))
    worst = uqff.diff(tmp_path / "a", tmp_path / "b").tensors[0]
    assert (worst.file_b, worst.offset_b) == (str(path), offset)
    assert worst.differing == 1
    assert map_bytes(worst.file_a, at=worst.offset_a).detail.elements[0].first == worst.first_index
    assert f"B: byte {offset} of {path}" in cli("diff", tmp_path / "a", tmp_path / "b").out


def test_a_transposed_value_is_found_where_it_is_stored():
    values = np.arange(24).reshape(2, 3, 4)
    content = pack({"a": f32(values)})
    with open_model(content) as model:
        view = Transposed(model.views["a"])
        offsets = [view.locate_value(position).offset for position in range(24)]
    found = [struct.unpack_from("<f", content, offset)[0] for offset in offsets]
    assert found == values.transpose(0, 2, 1).ravel().tolist()


@pytest.mark.parametrize(
    ("format", "type", "ending", "within", "nan"),
    [
        ("safetensors", "f32", 'up_proj.weight"]', 4 * 300, b"\0\0\xc0\x7f"),
        ("dcp", "f16", 'up_proj.weight"]', 2 * 300, b"\0\x7e"),
        ("uqff", "q6k", 'up_proj.weight"]', 210 * 3 + 208, b"\0\x7e"),
        ("uqff", "afq4", 'up_proj.weight.biases"]', 4 * 5, b"\xff" * 4),
        ("uqff", "hqq4", 'up_proj.weight.zeros"]', 4 * 5, b"\xff" * 4),
        ("uqff", "fp8", 'up_proj.weight.quant_scale"]', 0, b"\xff" * 4),
        ("uqff-0", "q8_0", ".data", 34 * 9, b"\0\x7e"),
        ("gguf", "mxfp4", 'ffn_up.weight"]', 17 * 9, b"\xff"),
    ],
)
def test_verify_gives_the_offset_of_a_nan_or_its_scale(format, type, ending, within, nan, tmp_path):
    uqff.make_model(tmp_path, format=format, type=type, layers=1)
    path, span = find_payload(tmp_path, ending)
    overwrite(path, span.offset + within, nan)
    findings = {finding.rule: finding for finding in uqff.verify(tmp_path).findings}
    found = findings["values-finite"]
    assert (found.file, found.offset) == (str(path), span.offset + within)
    if "digests-match" in findings:
        assert findings["digests-match"].offset == span.offset


def test_the_command_prints_the_offset(cli, tmp_path):
    content = pack({"a.weight": f32([1, np.nan]), "blank": f32([[0, 0]])})
    (tmp_path / "a.safetensors").write_bytes(content)
    lines = cli("verify", tmp_path / "a.safetensors").out.splitlines()
    by_rule = {line.split()[1]: line for line in lines}
    assert by_rule["[values-finite]"].endswith(f"(at byte {len(content) - 12})")
    assert by_rule["[matrix-not-blank]"].endswith(f"(at byte {len(content) - 8})")

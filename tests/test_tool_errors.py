"""The errors of spec/tool-errors.md that no other test names."""

import os
import struct

import pytest

import uqff
from tests.support import f32, pack
from uqff.formats.safetensors.tiling import tile


def rule_of(call, *arguments, **keywords):
    with pytest.raises(uqff.UqffError) as caught:
        call(*arguments, **keywords)
    return caught.value.rule


def test_a_huge_config_is_refused_unread(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(pack({"a": f32([1])}))
    (tmp_path / "config.json").write_bytes(b"{}")
    os.truncate(tmp_path / "config.json", (256 << 20) + 1)
    assert rule_of(uqff.open, tmp_path) == "limit-side-file"


def test_a_stack_cannot_unfold_into_millions_of_tensors():
    version = {"major": 1, "minor": 2, "patch": 0}
    entries = {
        f"uqff.version.{name}": ("U32", (), struct.pack("<I", number))
        for name, number in version.items()
    }
    entries["mlp.experts.up_proj.weight"] = ("U8", (2_000_001, 1, 1), bytes(2_000_001))
    entries["mlp.experts.up_proj.weight.format"] = ("U8", (), b"\1")
    assert rule_of(uqff.open, pack(entries), layout="hf") == "limit-tensors"


def test_fitting_a_staircase_of_pieces_is_given_up():
    steps = [
        box for n in range(300) for box in (((n, n + 1), (n, 300)), ((n + 1, 301), (n, n + 1)))
    ]
    assert rule_of(tile, (301, 300), steps) == "limit-pieces"

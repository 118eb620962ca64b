"""A writer is judged by what it wrote."""

import json
import struct
from pathlib import Path

import pytest

from tests.conformance.adapters import CASES, call_library
from uqff.conformance.calling import Reply
from uqff.conformance.runner import run_case

QUERY = "model.layers.0.self_attn.q_proj"
STACK = "model.layers.0.mlp.experts.up_proj"


def judge(name, change_request=None, change_file=None):
    """Let this library write a changed request, change the file, and return why that fails."""

    def call(arguments):
        _, request_path, folder = map(Path, arguments)
        request = json.loads(request_path.read_bytes())
        if change_request:
            change_request(request)
        request_path.write_text(json.dumps(request))
        reply = call_library(arguments)
        if change_file:
            (path,) = folder.iterdir()
            path.write_bytes(change_file(path.read_bytes()))
        return reply

    result = run_case(call, name, CASES[f"encode/valid/{name}"])
    assert result.status == "failed"
    return result.reason


def change_tensor(name, **fields):
    return lambda request: request["tensors"][name].update(fields)


def flatten_stack(request):
    request["tensors"][f"{STACK}.weight"]["shape"] = ["6", "96"]
    request["tensors"][f"{STACK}.bias"]["shape"] = ["6"]


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        (
            "q8_0-in-1.x",
            change_tensor(f"{QUERY}.weight", data="0000" * 3 * 96),
            f"tensor '{QUERY}.weight' (q8_0 [3, 96]): it has a relative error of 1, above 0.00781",
        ),
        ("q8_0-in-1.x", change_tensor("lm_head.weight", type="q4_0"), "type is 'q4_0', not 'q8_0'"),
        ("q8_0-in-1.x", lambda r: r["tensors"].pop(f"{QUERY}.bias"), f"lacks '{QUERY}.bias'"),
        ("q8_0-in-1.x", flatten_stack, "shape is ['6'], not ['3', '2']"),
        ("q8_0-in-1.x", lambda r: r.update(version="1.1.0"), "version is '1.1.0', not '1.2.0'"),
        ("metadata-in-1.x", lambda r: r.update(metadata=None), "metadata lacks 'format'"),
        ("shapes-and-metadata", lambda r: r["metadata"].update(a="b"), "has the unexpected 'a'"),
        (
            "gguf-keys",
            lambda r: r["metadata"]["one.u16"].update(type="u32"),
            "the key 'one.u16' has the type u32, not u16",
        ),
        (
            "gguf-keys",
            lambda r: r["metadata"]["two.u16"].update(items="u32"),
            "the key 'two.u16' has items of u32, not u16",
        ),
        ("f32-in-gguf", lambda r: r.update(format="safetensors", metadata=None), "not gguf"),
    ],
)
def test_another_file_than_was_asked_for_fails(name, change, reason):
    assert reason in judge(name, change_request=change)


def lengthen_header(content):
    (length,) = struct.unpack_from("<Q", content)
    return struct.pack("<Q", length + 1) + content[8 : 8 + length] + b" " + content[8 + length :]


@pytest.mark.parametrize("name", ["dtype-f32", "q4k-in-1.x"])
def test_a_file_that_reads_back_and_is_misaligned_fails(name):
    assert judge(name, change_file=lengthen_header).startswith(
        "what it wrote breaks payload-aligned"
    )


def test_a_wrong_dense_value_is_named_even_past_those_that_a_listing_shows():
    reason = judge("dtype-u8", change_file=lambda content: content[:-1] + bytes([content[-1] ^ 1]))
    assert reason.startswith("tensor 'c' (u8 [99]): value 98 is ")


def test_a_file_that_is_cut_short_fails():
    reason = judge("dtype-u8", change_file=lambda content: content[:-1])
    assert reason.startswith("what it wrote cannot be read: it breaks data-in-bounds")


def test_a_writer_that_writes_nothing_fails():
    path = "encode/valid/mxfp4-in-1.x"
    result = run_case(lambda _: Reply(0, {"verdict": "valid"}), path, CASES[path])
    assert result.status == "failed"
    assert result.reason.startswith("what it wrote cannot be read")

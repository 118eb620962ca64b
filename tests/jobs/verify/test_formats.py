"""GGUF and DCP, which reach the checks by other roads than a plain safetensors container does."""

import struct

import pytest

import uqff
from tests.jobs.verify.damage import entries_of, found, overwrite
from tests.support import REAL, TINY, copy


@pytest.fixture
def parts(tmp_path):
    return sorted(copy(REAL / "llama.cpp-9222", tmp_path / "gguf").glob("tiny-llama-Q4_K_M-0*"))


def test_a_real_gguf_is_sound_and_matches_its_original(parts):
    result = uqff.verify(parts[0], original=TINY)
    assert (result.findings, result.tensors, len(result.files)) == ((), 21, 2)


@pytest.mark.parametrize(
    ("data", "rule"), [(b"\x00\x7e", "values-finite"), (None, "matrix-not-blank")]
)
def test_damage_to_a_gguf_is_found_once_under_its_own_name(parts, data, rule):
    with uqff.open(parts[0]) as model:
        tensor = model["blk.0.attn_q.weight"]
    with open(tensor.file, "r+b") as file:
        file.seek(tensor.offset)
        file.write(data or bytes(tensor.nbytes))
    assert found(parts[0], original=TINY) == [(rule, "blk.0.attn_q.weight")]


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_lost_or_short_part_of_a_gguf_is_one_finding(parts, kept):
    content = parts[1].read_bytes()
    parts[1].unlink()
    if kept:
        parts[1].write_bytes(content[: int(len(content) * kept)])
    assert [finding.file for finding in uqff.verify(parts[0], original=TINY).findings] == [
        str(parts[1])
    ]


def test_a_nan_in_one_ranks_piece_is_found(tmp_path):
    uqff.make_model(tmp_path, format="dcp", type="f32")
    assert uqff.verify(tmp_path).findings == ()
    with entries_of(max(tmp_path.glob("shard-*"))) as entries:
        overwrite(entries, name := min(entries), 0, struct.pack("<f", float("nan")))
    assert found(tmp_path) == [("values-finite", name)]


def test_a_lost_rank_is_one_finding(tmp_path):
    uqff.make_model(tmp_path, format="dcp")
    max(tmp_path.glob("shard-*")).unlink()
    assert len(found(tmp_path)) == 1


def test_every_tensor_that_a_gguf_lacks_is_listed(parts):
    for part in parts:
        part.write_bytes(part.read_bytes().replace(b".ffn_up.", b".ffn_uq."))
    wanted = [("gguf-model", f"model.layers.{block}.mlp.up_proj.weight") for block in range(2)]
    assert found(parts[0], original=TINY) == wanted


def test_the_gguf_of_a_model_with_vision_is_held_to_its_text_model(tmp_path):
    uqff.make_model(source := tmp_path / "source", "gemma3", hidden_size=64)
    uqff.make_model(other := tmp_path / "other", "gemma3", hidden_size=64, seed=1)
    uqff.quantize(source, gguf := tmp_path / "text.gguf", "q8_0")
    assert found(gguf, original=source) == []
    assert found(gguf, "warning", original=source) == [("original-matches", None)]
    assert found(gguf, original=other)[0][0] == "original-matches"
    for row in uqff.diff(source, gguf).tensors:
        assert (
            row.is_within(0.01)
            if row.name.startswith("language_model.")
            else row.status == "only_a"
        )


def test_a_type_that_cannot_be_decoded_is_a_warning_against_the_original_too(parts):
    info = b"blk.0.attn_q.weight" + struct.pack("<IQQ", 2, 256, 256)
    q4k, q1_0 = struct.pack("<I", 12), struct.pack("<I", 41)
    for part in parts:
        part.write_bytes(part.read_bytes().replace(info + q4k, info + q1_0))
    assert found(parts[0], original=TINY) == []
    assert ("type-known", "blk.0.attn_q.weight") in found(parts[0], "warning", original=TINY)

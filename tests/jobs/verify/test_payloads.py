import io
import struct

import numpy as np
import pytest

import uqff
from tests.jobs.verify.damage import (
    KEY,
    LAYER,
    aligned,
    entries_of,
    found,
    only_message,
    overwrite,
    zero,
)
from tests.support import REAL, TINY, checkpoint, f32, unpack
from uqff.quant.types import TYPES

NAN16, NAN32 = b"\x00\x7e", struct.pack("<f", np.nan)

# For each place where a type keeps a scale: the entry, the offset in a late block, and a value that
# is not finite.
SCALES = [
    *((type, "", 100 * size + at, NAN16) for type, size, at in [
        ("q4_0", 18, 0), ("q4_1", 20, 0), ("q4_1", 20, 2), ("q5_0", 22, 0), ("q5_1", 24, 2),
        ("q8_0", 34, 0), ("q8_1", 36, 0), ("q2k", 84, 80), ("q2k", 84, 82), ("q3k", 110, 108),
        ("q4k", 144, 2), ("q5k", 176, 0), ("q6k", 210, 208),
    ]),
    ("q8k", "", 100 * 292, NAN32),
    ("q8k", "", 100 * 292, struct.pack("<f", 3e38)),
    ("afq4", ".scales", 400, NAN32),
    ("afq4", ".scales", 400, struct.pack("<f", 3e38)),
    ("afq3", ".biases", 400, struct.pack("<f", -np.inf)),
    ("hqq4", ".scales", 400, NAN32),
    ("hqq8", ".zeros", 400, NAN32),
    ("fp8", ".dequant_w_scale", 0, NAN32),
    ("fp8", "", 9000, b"\xff"),
    ("f8q8", "", 100 * 33, b"\x7f"),
    ("mxfp4", ".scales", 100, b"\xff"),
    ("mxfp4", ".scales", 100, b"\xfe"),
]  # fmt: skip

pytestmark = pytest.mark.filterwarnings("ignore:mistral.rs cannot load")


def export(tmp_path, type):
    uqff.quantize(TINY, tmp_path, type)
    return tmp_path / f"{type}-0.uqff"


@pytest.mark.parametrize(
    "folder", [TINY, *sorted(path.parent for path in REAL.glob("mistralrs*/*/config.json"))]
)
def test_undamaged_real_files_have_no_error(folder):
    result = uqff.verify(folder)
    assert result.ok
    assert {finding.rule for finding in result.findings} <= {"engine-runs"}
    assert result.payload_nbytes > 0.95 * sum(
        f.stat().st_size for f in folder.glob("*.*") if f.suffix != ".json"
    )


@pytest.mark.parametrize("type", TYPES)
def test_each_type_is_sound_until_its_layer_is_zeroed(tmp_path, type):
    shard = export(tmp_path, type)
    assert found(shard, original=TINY) == []
    with entries_of(shard, digests=False) as entries:
        zero(entries, LAYER)
    assert found(shard, original=TINY) == [("matrix-not-blank", LAYER)]
    assert found(shard, quick=True) == []


@pytest.mark.parametrize(("type", "suffix", "at", "value"), SCALES)
def test_a_scale_that_spoils_values_is_found(tmp_path, type, suffix, at, value):
    with entries_of(shard := export(tmp_path, type), digests=False) as entries:
        overwrite(entries, LAYER + suffix, at, value)
    assert found(shard) == [("values-finite", LAYER)]


def test_a_huge_scale_that_decodes_to_finite_values_is_no_fault(tmp_path):
    with entries_of(shard := export(tmp_path, "afq4"), digests=False) as entries:
        overwrite(entries, f"{LAYER}.scales", 400, struct.pack("<f", 1e30))
    assert found(shard) == []


@pytest.mark.parametrize(
    ("type", "suffix"), [("afq4", "scales"), ("mxfp4", "scales"), ("fp8", "dequant_w_scale")]
)
def test_zeroed_scales_are_found(tmp_path, type, suffix):
    with entries_of(shard := export(tmp_path, type), digests=False) as entries:
        zero(entries, f"{LAYER}.{suffix}")
    assert "all its scales are zero" in only_message(shard)


def test_zeroed_codes_behind_sound_scales_are_found(tmp_path):
    with entries_of(shard := export(tmp_path, "q8_0"), digests=False) as entries:
        blocks = np.frombuffer(entries[LAYER][2], np.uint8).reshape(-1, 34).copy()
        blocks[:, 2:] = 0
        overwrite(entries, LAYER, 0, blocks.tobytes())
    assert found(shard) == [("matrix-not-blank", LAYER)]


def test_a_nan_scale_in_a_mistral_rs_file_is_counted_and_placed(real_export):
    with entries_of(real_export / "q4k-0.uqff") as entries:
        overwrite(entries, LAYER, 37 * 144, NAN16)  # rows hold one block each
    assert only_message(real_export).endswith(
        f"'{LAYER}': it decodes to 256 NaN values, the first at [37, 0]"
    )


def test_all_faults_of_a_mistral_rs_file_are_listed_in_one_run(real_export):
    names = [f"model.layers.0.self_attn.{letter}_proj.weight" for letter in "qkv"]
    with entries_of(real_export / "q4k-0.uqff") as entries:
        zero(entries, names[0])
        overwrite(entries, names[1], 0, NAN16)
        entries[names[2]] = "U8", [len(entries[names[2]][2]) - 144], entries[names[2]][2][:-144]
        for name in [name for name in entries if name.startswith(KEY)]:
            del entries[name]
    rules = ["matrix-not-blank", "values-finite", "payload-length", "report-matches"]
    assert sorted(found(real_export)) == sorted(zip(rules, [*names, LAYER], strict=True))


def test_a_zeroed_record_of_0x_is_named(tmp_path):
    uqff.make_model(tmp_path, format="uqff-0", type="q8_0")
    with entries_of(next(tmp_path.glob("*.uqff")), digests=False) as entries:
        overwrite(entries, "1", 26, bytes(len(entries["1"][2]) - 26))
    assert found(tmp_path) == [("matrix-not-blank", "model.layers.0.self_attn.q_proj.weight")]


def test_one_zeroed_expert_of_a_stack_is_found(tmp_path):
    uqff.make_model(tmp_path, architecture="mixtral", format="uqff", type="q8_0", experts=4)
    name = "model.layers.0.block_sparse_moe.experts.up_proj.weight"
    with entries_of(tmp_path / "q8_0-0.uqff", digests=False) as entries:
        each = len(entries[name][2]) // 4
        overwrite(entries, name, 2 * each, bytes(each))
    assert only_message(tmp_path).endswith("zero in 1 of its 4 experts, the first being expert 2")


@pytest.mark.parametrize(
    ("file", "entry", "tensor"),
    [
        ("afq4-0.uqff", LAYER, LAYER),
        ("afq4-0.uqff", f"{LAYER}.scales", LAYER),
        ("afq4-0.uqff", "uqff.version.patch", "uqff.version.patch"),
        ("residual.safetensors", "model.norm.weight", "model.norm.weight"),
    ],
)
def test_one_flipped_bit_in_our_file_names_its_tensor(tmp_path, file, entry, tensor):
    export(tmp_path, "afq4")
    with entries_of(tmp_path / file) as entries:
        at = len(entries[entry][2]) - 4
        overwrite(entries, entry, at, bytes([entries[entry][2][at] ^ 1]))
    assert found(tmp_path) == [("digests-match", tensor)]
    assert found(tmp_path, quick=True) == []


@pytest.mark.parametrize("threads", [1, 3])
def test_damage_far_into_a_large_tensor_is_found(threads):
    values = np.ones((9000, 1024), np.float32)  # several chunks, and two tasks
    values[8999, 1023] = np.inf
    message = only_message(aligned({"a.weight": f32(values)}), threads=threads)
    assert message.endswith("it holds 1 infinite value, the first at [8999, 1023]")


def test_a_long_hole_in_a_layer_is_a_warning(tmp_path):
    (tmp_path / "a.safetensors").write_bytes(aligned({LAYER: f32(np.ones((4096, 2048)))}))
    with pytest.warns(uqff.UqffWarning, match="no config.json"):
        uqff.quantize(tmp_path / "a.safetensors", tmp_path / "out", "q8_0")
    with entries_of(tmp_path / "out" / "q8_0-0.uqff", digests=False) as entries:
        overwrite(entries, LAYER, 1_000_000, bytes(5_000_000))
    assert ("matrix-not-blank", LAYER) in found(tmp_path / "out", "warning")


def test_severity_depends_on_what_a_tensor_is(tmp_path):
    blank, mask = f32(-np.zeros((4, 8))), f32([[0, -np.inf]])
    adapter = aligned(
        {
            "lora_B.weight": blank,
            "mask": mask,
            "norm.weight": f32([0, 0]),
            "ids": ("I8", [2, 2], bytes(4)),
        }
    )
    assert found(adapter) == []
    assert found(adapter, "warning") == [
        ("matrix-not-blank", "lora_B.weight"),
        ("values-finite", "mask"),
    ]
    assert found(aligned({"mask": f32([np.nan])})) == [("values-finite", "mask")]
    entries = unpack(TINY / "model.safetensors")[0]
    zero(entries, LAYER)
    assert found(checkpoint(tmp_path / "model", entries)) == [("matrix-not-blank", LAYER)]


def test_f64_beyond_float32_and_empty_tensors_are_sound():
    huge = ("F64", [1, 1], struct.pack("<d", 1e300))
    assert (
        uqff.verify(
            aligned({"a.weight": huge, "b.weight": ("F32", [0, 4], b""), "c": f32(1)})
        ).findings
        == ()
    )


class Counting(io.BytesIO):
    count = 0

    def read(self, size=-1):
        data = super().read(size)
        self.count += len(data)
        return data


def test_quick_reads_headers_only_and_deep_each_payload_once(ours):
    content = (ours / "q4k-0.uqff").read_bytes()
    header = struct.unpack_from("<Q", content)[0]
    stream = Counting(content)
    assert uqff.verify(stream, quick=True).payload_nbytes == 0
    quick = stream.count
    assert quick < 2 * header + 2000
    result = uqff.verify(stream := Counting(content))
    assert stream.count - quick == result.payload_nbytes == len(content) - 8 - header
    assert result.digests == len(unpack(ours / "q4k-0.uqff")[0])


def test_progress_ends_at_its_total(ours):
    calls = []
    result = uqff.verify(ours, original=TINY, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert calls[-1][0] == calls[-1][1] > result.payload_nbytes

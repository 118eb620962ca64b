import hashlib
import json
import tracemalloc

import numpy as np
import pytest

import uqff
from tests.support import hashes, relative_rmse, unpack, weights
from uqff.quant.dtypes import F32
from uqff.testing.noise import Noise

SMALL = {"hidden_size": 64, "heads": 2}
FORMATS = ["safetensors", "sharded", "dcp", "uqff-0", "uqff"]


def test_the_bytes_are_the_same_everywhere(tmp_path):
    """This is a promise to those whose tests rely on a seed.

    CI holds it on several machines and versions of numpy.
    """
    uqff.make_model(tmp_path)
    entries = unpack(tmp_path / "model.safetensors")[0]
    digest = hashlib.sha256(b"".join(entries[name][2] for name in sorted(entries))).hexdigest()
    assert digest == "98b6e908d0bc92173fe135dd5bbf6472415c39b85dc0291be6fd554e950180bc"


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_holds_the_same_model_and_only_the_seed_changes_it(format, tmp_path):
    uqff.make_model(tmp_path / "plain", "qwen3_moe", **SMALL)
    result = uqff.make_model(tmp_path / "a", "qwen3_moe", format, threads=1, **SMALL)
    uqff.make_model(tmp_path / "b", "qwen3_moe", format, threads=3, **SMALL)
    uqff.make_model(tmp_path / "c", "qwen3_moe", format, seed=1, **SMALL)
    assert hashes(tmp_path / "a") == hashes(tmp_path / "b") != hashes(tmp_path / "c")
    assert {file.name: file.nbytes for file in result.files} == {
        path.name: path.stat().st_size for path in (tmp_path / "a").iterdir()
    }
    found, expected = uqff.load(tmp_path / "a", dtype="f32"), weights(tmp_path / "plain")
    assert found.keys() == expected.keys()
    assert result.parameters == sum(array.size for array in expected.values())
    assert max(relative_rmse(found[name], expected[name]) for name in expected) <= 0.01 * (
        "uqff" in format
    )
    with uqff.open(tmp_path / "a") as model:
        assert model.format == {"sharded": "safetensors", "uqff-0": "uqff"}.get(format, format)
        assert (len(model.files) == 1) == (format == "safetensors")


def test_a_ranks_file_is_what_save_dcp_writes(tmp_path):
    uqff.make_model(tmp_path / "whole", type="f32", **SMALL)
    uqff.make_model(tmp_path / "dcp", format="dcp", type="f32", **SMALL)
    arrays = weights(tmp_path / "whole")
    pieces = {name: (a[len(a) // 2 :], [len(a) // 2, 0][: a.ndim]) for name, a in arrays.items()}
    uqff.save_dcp(tmp_path / "saved", pieces, rank=1)
    assert hashes(tmp_path / "saved").items() < hashes(tmp_path / "dcp").items()


def test_noise_is_normal_and_any_range_of_it_agrees_with_the_whole():
    noise = Noise("a", (100_001,), F32, 0, 3.0, 0.5)
    whole = noise.read_values(0, noise.size, F32).view("<f4")
    assert (whole.mean(), whole.std()) == pytest.approx((3.0, 0.5), abs=0.005)
    assert np.mean(np.abs(whole - 3) > 1) == pytest.approx(0.0455, abs=0.002)
    for start, stop in [(1, 2), (3, 9), (4, 4), (99_998, 100_001)]:
        assert np.array_equal(noise.read_values(start, stop, F32).view("<f4"), whole[start:stop])


def test_no_tensor_is_ever_whole_in_memory(tmp_path):
    tracemalloc.start()
    try:
        result = uqff.make_model(tmp_path, "phi", layers=1, intermediate_size=1 << 16, threads=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 24 << 20 < result.nbytes / 2


def test_tensors_and_tokenizer_follow_the_config(tmp_path):
    uqff.make_model(
        tmp_path, type="f32", vocab_size=500, config={"mlp_bias": True, "head_dim": 24}, **SMALL
    )
    entries = unpack(tmp_path / "model.safetensors")[0]
    assert entries["model.layers.1.mlp.up_proj.bias"][:2] == ("F32", [128])
    assert entries["model.layers.1.self_attn.q_proj.weight"][1] == [48, 64]
    vocabulary = json.loads((tmp_path / "tokenizer.json").read_bytes())["model"]["vocab"]
    assert sorted(vocabulary.values()) == list(range(500))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "bert"}, "choose from llama"),
        ({"format": "npz"}, "choose from safetensors"),
        ({"type": "q4k"}, "choose the format uqff"),
        ({"hidden_size": 100}, "multiple of 8"),
        ({"kv_heads": 3}, "multiple of kv_heads"),
        ({"vocab_size": 100}, "at least 262"),
        ({"layers": 0}, "at least 1"),
        ({"max_shard_size": 1000}, "sharded"),
    ],
)
def test_a_wrong_call_says_what_would_work(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        uqff.make_model(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("format", FORMATS)
def test_files_are_replaced_only_by_force(format, tmp_path):
    uqff.make_model(tmp_path, format=format, **SMALL)
    before = hashes(tmp_path)
    with pytest.raises(FileExistsError):
        uqff.make_model(tmp_path, format=format, seed=1, **SMALL)
    assert hashes(tmp_path) == before
    uqff.make_model(tmp_path, format=format, seed=1, force=True, **SMALL)
    assert hashes(tmp_path) != before


def test_the_command_is_the_function(cli, tmp_path):
    options = [
        "-a",
        "phi3",
        "--format",
        "uqff",
        "-t",
        "Q4_0",
        "--layers",
        1,
        "--seed",
        7,
        "--hidden-size",
        64,
    ]
    printed = cli("fixtures", "model", "-o", tmp_path / "a", *options, "--json")
    assert (printed.status, json.loads(printed.out)["type"]) == (0, "q4_0")
    uqff.make_model(tmp_path / "b", "phi3", "uqff", "q4_0", layers=1, seed=7, hidden_size=64)
    assert hashes(tmp_path / "a") == hashes(tmp_path / "b")
    assert cli("fixtures", "model", "-o", tmp_path / "c", "-a", "bert").status == 2


@pytest.mark.filterwarnings("ignore::uqff.errors.UqffWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_a_misaligned_model_has_the_same_entries_at_odd_bytes(format, tmp_path):
    uqff.make_model(tmp_path / "a", format=format, **SMALL)
    result = uqff.make_model(tmp_path / "b", format=format, misalign=True, **SMALL)
    names = [file.name for file in result.files if file.name.endswith((".uqff", ".safetensors"))]
    for name in names:
        assert unpack(tmp_path / "b" / name) == unpack(tmp_path / "a" / name)
        assert (tmp_path / "b" / name).read_bytes()[0] % 2 == 1  # the header's length
    verified = uqff.verify(tmp_path / "b")
    assert verified.ok
    assert "payload-aligned" in {finding.rule for finding in verified.findings}


@pytest.mark.parametrize("type", ["f16", "q8_0", "q4k", "mxfp4"])
def test_a_gguf_holds_the_same_model_in_either_byte_order(type, tmp_path):
    uqff.make_model(tmp_path / "little", format="gguf", type=type, layers=1)
    uqff.make_model(tmp_path / "big.gguf", format="gguf", type=type, layers=1, big_endian=True)
    assert (tmp_path / "big.gguf").read_bytes()[:8] == b"GGUF\0\0\0\3"
    assert uqff.diff(tmp_path / "little" / "model.gguf", tmp_path / "big.gguf").equal

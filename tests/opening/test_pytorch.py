"""Folders of PyTorch checkpoints, and the jobs that take them."""

import json

import numpy as np
import pytest

import uqff
from tests.pickles import archive, call, mapping, state_dict, tensor
from tests.support import TINY, copy, f32, hashes, unpack, weights

ENTRIES = unpack(TINY / "model.safetensors")[0]
SHARDS = ("pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin")
INDEX = "pytorch_model.bin.index.json"
LEFTOVERS = ("training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth", "scaler.pt")
OTHER = state_dict({"other": f32([1])})


@pytest.fixture
def folder(tmp_path):
    """tiny-llama's side files, with what a trainer leaves beside them."""
    (copy(TINY, tmp_path / "tiny-llama") / "model.safetensors").unlink()
    for name in LEFTOVERS:
        (tmp_path / "tiny-llama" / name).write_bytes(OTHER)
    return tmp_path / "tiny-llama"


@pytest.fixture
def sharded(folder):
    weight_map = {name: SHARDS[number % 2] for number, name in enumerate(ENTRIES)}
    for shard in SHARDS:
        held = {name: entry for name, entry in ENTRIES.items() if weight_map[name] == shard}
        (folder / shard).write_bytes(state_dict(held))
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder


def assert_is_tiny(source):
    np.testing.assert_equal(uqff.load(source, dtype="f32"), weights())


def list_errors(source):
    return [f.rule for f in uqff.verify(source).findings if f.severity == "error"]


@pytest.mark.parametrize("name", ["pytorch_model.bin", "adapter_model.bin", "a.PT", "last.ckpt"])
def test_a_folder_stands_for_its_one_file_of_weights(folder, name):
    with pytest.raises(FileNotFoundError, match="nor PyTorch's weights"):
        uqff.open(folder)
    (folder / name).write_bytes(state_dict(ENTRIES))
    assert_is_tiny(folder)
    assert list(uqff.load(folder / "optimizer.pt")) == ["other"]


def test_the_usual_name_wins_and_otherwise_the_caller_chooses(folder):
    (folder / "epoch1.pt").write_bytes(OTHER)
    (folder / "epoch2.pt").write_bytes(OTHER)
    with pytest.raises(uqff.InvalidError, match=r"several models.*'epoch1', 'epoch2'"):
        uqff.open(folder)
    assert list(uqff.load(folder, variant="epoch2")) == ["other"]
    (folder / "pytorch_model.bin").write_bytes(state_dict(ENTRIES))
    assert_is_tiny(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "any.safetensors"])
def test_safetensors_beside_them_win(folder, name):
    (folder / "pytorch_model.bin").write_bytes(OTHER)
    (folder / name).write_bytes((TINY / "model.safetensors").read_bytes())
    assert_is_tiny(folder)
    assert list(uqff.load(folder / "pytorch_model.bin")) == ["other"]


def test_the_content_decides_the_format(tmp_path):
    (tmp_path / "a.bin").write_bytes((TINY / "model.safetensors").read_bytes())
    (tmp_path / "b.pth.tar").write_bytes(state_dict(ENTRIES))
    assert_is_tiny(tmp_path / "a.bin")
    assert_is_tiny(tmp_path / "b.pth.tar")


def test_any_name_of_a_sharded_model_stands_for_all_of_it(sharded):
    for name in ("", INDEX, SHARDS[1], "pytorch_model.bin"):
        assert_is_tiny(sharded / name)
    (sharded / INDEX).unlink()
    for name in ("", SHARDS[1]):
        assert_is_tiny(sharded / name)


def test_faults_between_shards_are_found(sharded):
    (sharded / SHARDS[1]).write_bytes(state_dict(ENTRIES))
    assert "names-unique" in list_errors(sharded)
    (sharded / SHARDS[1]).write_bytes(OTHER)
    assert "index-matches" in list_errors(sharded)
    (sharded / SHARDS[1]).write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    assert list_errors(sharded) == ["file-is-model"]
    (sharded / SHARDS[1]).unlink()
    assert list_errors(sharded) == ["shards-complete"]


def test_an_index_may_list_what_is_skipped(tmp_path):
    value = mapping({"w": tensor((1,)), "w._extra_state": call("_io.BytesIO")})
    (tmp_path / "a.bin").write_bytes(archive(value, {"data/0": bytes(4)}))
    weight_map = {"w": "a.bin", "w._extra_state": "a.bin"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.warns(uqff.UqffWarning, match=r"_extra_state.*_io\.BytesIO"):
        assert list(uqff.load(tmp_path)) == ["w"]


@pytest.mark.parametrize("to", ["uqff", "gguf"])
def test_quantizing_gives_what_the_safetensors_give(sharded, tmp_path, to):
    uqff.quantize(TINY, tmp_path / "plain", "q8_0", to=to)
    uqff.quantize(sharded, tmp_path / "pickled", "q8_0", to=to)
    np.testing.assert_equal(uqff.load(tmp_path / "pickled"), uqff.load(tmp_path / "plain"))
    assert hashes(tmp_path / "pickled").keys() == hashes(tmp_path / "plain").keys()
    assert uqff.verify(tmp_path / "plain", original=sharded).findings == ()

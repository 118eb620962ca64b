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


def test_the_map_of_bytes_tiles_each_shard_and_names_its_tensors(sharded, cli):
    files = json.loads(cli("inspect", "--bytes", "--json", sharded).out)["files"]
    assert [(file["name"], file["format"]) for file in files] == [(n, "pytorch") for n in SHARDS]
    for file in files:
        assert sum(span["nbytes"] for span in file["spans"]) == file["nbytes"]
        assert all(span["path"].startswith(("member", "directory")) for span in file["spans"])
    name, (_, _, data) = next(iter(ENTRIES.items()))
    at = (sharded / SHARDS[0]).read_bytes().index(data)
    detail = json.loads(cli("inspect", "--at", at, "--json", sharded / SHARDS[0]).out)["detail"]
    assert (detail["tensor"], detail["value"]) == (name, weights()[name].flat[0])


def test_the_map_of_bytes_divides_a_storage_among_its_tensors(tmp_path, cli):
    places = {"b": (2, 1), "within b": (1, 2), "a": (1, 4)}  # a length and an offset
    tensors = {name: tensor((n,), offset=at, count=6) for name, (n, at) in places.items()}
    content = archive(mapping(tensors), {"data/0": np.arange(6, dtype="<f4").tobytes()})
    (tmp_path / "a.pt").write_bytes(content)
    [file] = json.loads(cli("inspect", "--bytes", "--json", tmp_path).out)["files"]
    member = 'member["data/0"]'
    assert [(span["path"], span["nbytes"], span.get("value")) for span in file["spans"][3:-1]] == [
        (member, 4, None),
        (f'{member}.tensor["b"]', 8, [1, 2]),
        (member, 4, None),
        (f'{member}.tensor["a"]', 4, [4]),
        (member, 4, None),
    ]


def test_tied_weights_count_once_and_are_quantized_once(folder, tmp_path):
    head, embedding = "lm_head.weight", "model.embed_tokens.weight"
    tensors = {
        name: tensor(shape, key=embedding if name == head else name, kind="BFloat16")
        for name, (_, shape, _) in ENTRIES.items()
    }
    storages = {f"data/{name}": entry[2] for name, entry in ENTRIES.items() if name != head}
    (folder / "pytorch_model.bin").write_bytes(archive(mapping(tensors), storages))
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))

    np.testing.assert_equal(uqff.load(folder, dtype="f32")[head], weights()[embedding])
    assert uqff.inspect(folder).parameters == sum(map(len, storages.values())) // 2
    assert uqff.verify(folder).findings == ()
    result = uqff.quantize(folder, tmp_path / "out", "q8_0", dry_run=True)
    assert [each.name for each in result.dropped] == [head]


def test_a_checkpoint_that_another_tool_quantized_is_still_refused(folder, tmp_path):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes"}
    (folder / "config.json").write_text(json.dumps(config))
    name = "model.layers.0.mlp.up_proj.weight"
    packed = {name: ("U8", (8, 1), bytes(8)), f"{name}.absmax": f32([1])}
    (folder / "pytorch_model.bin").write_bytes(state_dict(ENTRIES | packed))
    with pytest.raises(uqff.UnsupportedError, match="bitsandbytes"):
        uqff.quantize(folder, tmp_path / "out", "q8_0")

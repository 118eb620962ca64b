import io
import json
import struct

import numpy as np
import pytest

import uqff
from tests.support import REAL, TINY, copy, f32, pack, relative_rmse, unpack, weights

Q4K = REAL / "mistralrs-0.9.5/q4k"
OLD = REAL / "mistralrs-0.6.0/afq3"
UP = "model.layers.0.mlp.up_proj.weight"
# The relative error that each type has on tiny-llama's weights when mistral.rs quantizes them.
ERRORS = {"q4k": 0.086, "q6k": 0.0219, "hqq4": 0.106, "afq3": 0.236, "fp8": 0.0268}


def rule_of(call):
    with pytest.raises(uqff.UqffError) as caught:
        call()
    return caught.value.rule


def rewrite(path, change):
    entries, metadata = unpack(path)
    change(entries)
    path.write_bytes(pack(entries, metadata))


def u32(value):
    return "U32", [], struct.pack("<I", value)


@pytest.mark.parametrize(
    ("folder", "version"),
    [
        ("mistralrs-0.3.2/mixed", (0, 1, 2)),
        ("mistralrs-0.6.0/afq3", (0, 1, 3)),
        ("mistralrs-0.6.0/fp8", (0, 1, 3)),
        ("mistralrs-0.8.4/q4k", (1, 0, 0)),
        ("mistralrs-0.9.5/q4k", (1, 2, 0)),
    ],
)
def test_exports_of_mistralrs_open_under_the_checkpoints_names(folder, version):
    source = weights()
    with uqff.open(REAL / folder) as model:
        assert (model.format, model.version, model.config["model_type"]) == (
            "uqff",
            version,
            "llama",
        )
        assert set(model) == set(source)
        for name, tensor in model.items():
            error = relative_rmse(tensor.numpy(np.float32), source[name])
            assert error == pytest.approx(ERRORS.get(tensor.type, 0), rel=0.05, abs=1e-4), name


def test_a_tensor_says_where_it_lies():
    with uqff.open(Q4K) as model:
        tensor = model[UP]
        assert (tensor.type, tensor.shape, tensor.nbytes) == ("q4k", (256, 256), 256 * 144)
        content = (Q4K / "q4k-0.uqff").read_bytes()[tensor.offset :][: tensor.nbytes]
        assert content == unpack(tensor.file)[0][UP][2] == tensor.parts["blocks"].tobytes()
        assert [file.name for file in model.files] == ["q4k-0.uqff", "residual.safetensors"]
        assert model.metadata["uqff.producer"] == "mistral.rs"
        assert "21 tensors" in repr(model)


@pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview, io.BytesIO])
def test_bytes_and_file_objects_open(wrap):
    with uqff.open(wrap((TINY / "model.safetensors").read_bytes())) as model:
        assert np.array_equal(model[UP].numpy("f32"), weights()[UP])


def test_the_format_is_told_from_the_content(tmp_path):
    (tmp_path / "download").write_bytes((Q4K / "q4k-0.uqff").read_bytes())
    assert uqff.open(tmp_path / "download").version == (1, 2, 0)
    assert uqff.open(pack({"0": ("U8", [5], b"hello")})).format == "safetensors"


def test_views_outlive_the_checkpoint_and_copies_are_writable(tmp_path):
    (tmp_path / "m.safetensors").write_bytes(pack({"t": ("U8", [3], b"abc")}))
    with uqff.open(tmp_path) as mapped, uqff.open(tmp_path, mmap=False) as unmapped:
        view, own, tensor = mapped["t"].numpy(), unmapped["t"].numpy(), mapped["t"]
    assert (view.tobytes(), view.flags.writeable, own.flags.writeable) == (b"abc", False, True)
    assert uqff.load(tmp_path)["t"].flags.writeable
    with pytest.raises(ValueError, match="closed"):
        tensor.numpy()


@pytest.mark.parametrize("mmap", [True, False])
def test_a_file_that_shrinks_is_an_error(tmp_path, mmap):
    folder = copy(TINY, tmp_path / "m")
    with uqff.open(folder, mmap=mmap) as model:
        model["lm_head.weight"].numpy()
        with (folder / "model.safetensors").open("r+b") as file:
            file.truncate(5000)
        assert rule_of(model[UP].numpy) == "source-stable"


def test_load_casts_floats_only():
    loaded = uqff.load(
        pack({"w": f32([1.5]), "steps": ("I64", [], struct.pack("<q", 2**40 + 1))}), dtype="f16"
    )
    assert (loaded["w"].dtype, loaded["w"].tolist(), int(loaded["steps"])) == (
        np.float16,
        [1.5],
        2**40 + 1,
    )


@pytest.fixture
def sharded(tmp_path):
    names = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    for value, (name, shard) in enumerate(names.items()):
        (tmp_path / shard).write_bytes(pack({name: f32([value])}, {"same": "x", "own": name}))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    return tmp_path


@pytest.mark.parametrize(
    "name", ["", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]
)
def test_any_shard_opens_the_whole(sharded, name):
    with uqff.open(sharded / name) as model:
        assert {name: tensor[0] for name, tensor in model.items()} == {"a": 0, "b": 1}
        assert model.metadata == {"same": "x"}


@pytest.mark.parametrize("with_index", [True, False])
def test_a_lone_shard_names_the_missing_one(sharded, with_index):
    (sharded / "model-00001-of-00002.safetensors").unlink()
    if not with_index:
        (sharded / "model.safetensors.index.json").unlink()
    for source in (sharded, sharded / "model-00002-of-00002.safetensors"):
        with pytest.raises(uqff.InvalidError, match=r"00001-of-00002.*missing.*download"):
            uqff.open(source)


@pytest.mark.parametrize(
    "name", ["../x.safetensors", "/etc/x", "a\\..\\..\\x", "C:x", "", ".", "a\0b", 3]
)
def test_no_name_in_an_index_leaves_the_folder(sharded, name):
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    assert rule_of(lambda: uqff.open(sharded)) == "name-in-folder"


def test_a_single_file_beats_an_index_as_in_transformers(sharded):
    (sharded / "model.safetensors").write_bytes(pack({"c": f32([2])}))
    with pytest.warns(uqff.UqffWarning, match="ignored"):
        assert list(uqff.open(sharded)) == ["c"]


def test_a_folder_of_several_models_needs_a_variant(tmp_path):
    uqff.quantize(TINY, tmp_path, "q4k,q8_0")
    with pytest.raises(uqff.InvalidError, match=r"--variant.*q4k.*q8_0"):
        uqff.open(tmp_path)
    assert [uqff.open(tmp_path, variant=name)[UP].type for name in ("Q4_K", "8")] == ["q4k", "q8_0"]
    assert uqff.open(tmp_path / "q8_0-0.uqff")[UP].type == "q8_0"
    assert rule_of(lambda: uqff.open(tmp_path, variant="q5k")) == "folder-one-model"


@pytest.mark.parametrize("with_report", [True, False])
@pytest.mark.parametrize("lost", [0, 1, -1])
def test_a_lost_shard_of_an_export_is_named(tmp_path, lost, with_report):
    uqff.quantize(TINY, tmp_path, "q8_0", max_shard_size="300KB")
    shards = sorted(tmp_path.glob("*.uqff"))
    if not with_report:
        (tmp_path / "uqff_report.json").unlink()
    assert len(uqff.open(shards[1])) == 21
    shards.pop(lost).rename(tmp_path / "lost")
    for source in (tmp_path, shards[0], (tmp_path / "lost").read_bytes()):
        assert rule_of(lambda source=source: uqff.open(source)) in (
            "shards-complete",
            "version-entries",
        )


def test_a_layers_entries_may_lie_in_different_shards(tmp_path):
    folder = copy(Q4K, tmp_path / "m")
    (folder / "uqff_report.json").unlink()
    rewrite(
        folder / "q4k-0.uqff",
        lambda entries: (folder / "q4k-1.uqff").write_bytes(pack({UP: entries.pop(UP)})),
    )
    assert relative_rmse(uqff.open(folder / "q4k-1.uqff")[UP], weights()[UP]) < 0.09


def test_a_name_that_ends_in_a_number_need_not_be_a_later_shard(tmp_path):
    (tmp_path / "llama-2024.uqff").write_bytes((Q4K / "q4k-0.uqff").read_bytes())
    assert len(uqff.open(tmp_path)) == len(uqff.open(tmp_path / "llama-2024.uqff")) == 16


def test_versions_of_named_layers(tmp_path):
    shard = copy(Q4K, tmp_path / "m") / "q4k-0.uqff"
    rewrite(shard, lambda entries: entries.update({"uqff.version.minor": u32(3)}))
    with pytest.raises(uqff.UnsupportedError, match=r"1\.3\.0.*1\.2\.0.*--allow-newer"):
        uqff.open(shard)
    with pytest.warns(uqff.UqffWarning, match=r"1\.3\.0"):
        assert uqff.open(shard, allow_newer=True).version == (1, 3, 0)
    rewrite(shard, lambda entries: entries.update({"uqff.version.major": u32(2)}))
    assert rule_of(lambda: uqff.open(shard, allow_newer=True)) == "version-major"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "no config.json"),
        ({"model_type": "mamba", "architectures": []}, "order of 'mamba' is unknown"),
        ({"num_hidden_layers": 3}, "15 records, and config.json calls for 22"),
        ({"num_key_value_heads": 2}, r"record 2 has the shape \[64, 256\]"),
    ],
)
def test_records_keep_their_numbers_unless_the_config_fits(tmp_path, config, message):
    path = copy(OLD, tmp_path / "m") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config)) if config else path.unlink()
    with pytest.warns(uqff.UqffWarning, match=message):
        model = uqff.open(path.parent)
    assert relative_rmse(model["0.weight"], weights()["lm_head.weight"]) < 0.25
    with (
        pytest.warns(uqff.UqffWarning),
        pytest.raises(uqff.UnsupportedError, match="cannot be named"),
    ):
        uqff.quantize(path.parent, tmp_path / "out", "q8_0")


def test_a_missing_residual_is_a_warning(tmp_path):
    (copy(Q4K, tmp_path / "m") / "residual.safetensors").unlink()
    with pytest.warns(uqff.UqffWarning, match=r"residual\.safetensors: it is missing"):
        assert len(uqff.open(tmp_path / "m")) == 16


@pytest.mark.parametrize(
    ("name", "content", "cause", "remedy"),
    [
        (
            "m.safetensors",
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
            "Git LFS",
            "git lfs pull",
        ),
        ("m.uqff", b"\n<!DOCTYPE html><html>Not found</html>", "web page", "download"),
        ("m.gguf", b'{"error":"Entry not found"}', "error message", "download"),
        ("m.gguf", b"", "empty", "download"),
        ("m.safetensors", bytes(100), "zeros", "again"),
        ("m.safetensors", (TINY / "model.safetensors").read_bytes()[:100], "cut short", "download"),
        (
            "m.safetensors",
            (TINY / "model.safetensors").read_bytes()[:9000],
            "cut short",
            "download",
        ),
        ("pytorch_model.bin", b"PK\x03\x04" + bytes(60), "zip archive", "convert"),
        ("m.pt", b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.", "legacy format", "uqff.save"),
        ("__0_0.distcp", b"PK\x03\x04" + bytes(60), "PyTorch", "safetensors"),
        ("residual.safetensors", b"version https://git-lfs", "shards|LFS", "download"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_is_named_with_the_remedy(tmp_path, name, content, cause, remedy):
    (tmp_path / name).write_bytes(content)
    for source in (tmp_path, tmp_path / name):
        with pytest.raises(uqff.UqffError, match=f"({cause}).*{remedy}") as caught:
            uqff.open(source)
        assert str(tmp_path) in str(caught.value)


def test_wrong_calls(tmp_path):
    (tmp_path / "gone.uqff").symlink_to("nowhere")
    for source, message in (
        (tmp_path / "nothing", "no such file"),
        (tmp_path / "gone.uqff", "target is gone"),
    ):
        with pytest.raises(FileNotFoundError, match=message):
            uqff.open(source)
    with pytest.raises(TypeError, match="expected a path"):
        uqff.open(3)
    with pytest.raises(ValueError, match="layout"):
        uqff.open(TINY, layout="gguf")
    with pytest.raises(ValueError, match="framework"):
        uqff.load(TINY, framework="jax")

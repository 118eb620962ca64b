"""What `force` replaces and removes, what it leaves, and how an output is found again."""

import json
import os

import pytest

import uqff
from tests.support import TINY, copy, hashes, unpack

FOLDER_JOBS = {
    "uqff": lambda source, out, **more: uqff.quantize(source, out, "q4k", **more),
    "uqff-0": lambda source, out, **more: uqff.convert(source, out, "uqff-0", **more),
    "safetensors": lambda source, out, **more: uqff.convert(source, out, "safetensors", **more),
}
OWN_FILES = {"notes.txt": "mine", "README.md": "mine", "LICENSE": "mine", "train.py": "pass"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def old(tmp_path):
    """The same weights as TINY, with another config and more side files."""
    config = json.loads((TINY / "config.json").read_text()) | {"rope_theta": 123.0}
    files = {
        "config.json": json.dumps(config),
        "chat_template.jinja": "old",
        "additional_chat_templates/policy.jinja": "old",
        "modules.json": '[{"path": "1_Pooling"}]',
        "1_Pooling/config.json": "{}",
    }
    return write(copy(TINY, tmp_path / "old"), files)


@pytest.mark.parametrize("job", FOLDER_JOBS.values(), ids=FOLDER_JOBS)
def test_a_replaced_folder_is_as_a_new_one_but_for_the_users_own_files(job, old, tmp_path):
    job(old, tmp_path / "out", max_shard_size="300KB")
    job(TINY, tmp_path / "new")
    for name in ("out", "new"):
        write(tmp_path / name, OWN_FILES)
    before = hashes(tmp_path / "out")
    with pytest.raises(FileExistsError, match="--force"):
        job(TINY, tmp_path / "out")
    assert hashes(tmp_path / "out") == before
    job(TINY, tmp_path / "out", force=True)
    assert hashes(tmp_path / "out") == hashes(tmp_path / "new")


@pytest.mark.parametrize("job", FOLDER_JOBS.values(), ids=FOLDER_JOBS)
def test_a_side_file_that_belongs_to_no_model_is_named_and_kept(job, tmp_path):
    write(tmp_path, {"chat_template.jinja": "mine"})
    with pytest.warns(uqff.UqffWarning, match="chat_template.jinja.*which this model lacks"):
        job(TINY, tmp_path, force=True)
    assert (tmp_path / "chat_template.jinja").read_text() == "mine"


@pytest.mark.parametrize(("before", "after"), [("q4k,q8_0", "q4k"), ("q4k", "q8_0")])
def test_other_variants_stay_and_get_the_new_side_files(old, tmp_path, before, after):
    uqff.quantize(old, tmp_path / "out", before)
    uqff.quantize(TINY, tmp_path / "out", after, force=True)
    uqff.quantize(TINY, tmp_path / "new", "q4k,q8_0")
    found, expected = hashes(tmp_path / "out"), hashes(tmp_path / "new")
    del found["uqff_report.json"], expected["uqff_report.json"]  # The order of its outputs differs.
    assert found == expected
    assert uqff.verify(tmp_path / "out", original=TINY).findings == ()


def test_without_force_a_new_variant_says_which_old_side_files_stay(old, tmp_path):
    uqff.quantize(old, tmp_path / "out", "q4k")
    with pytest.warns(uqff.UqffWarning, match="keeps.*chat_template.jinja.*config.json.*--force"):
        uqff.quantize(TINY, tmp_path / "out", "q8_0")
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_theta"] == 123


def test_shards_that_another_tool_has_named_go_with_their_index(tmp_path):
    shard = "model.safetensors-00001-of-000001.safetensors"
    out = copy(TINY, tmp_path / "out")
    (out / "model.safetensors").rename(out / shard)
    index = {"weight_map": dict.fromkeys(unpack(out / shard)[0], shard)}
    write(out, {"model.safetensors.index.json": json.dumps(index)})
    uqff.convert(TINY, out, "safetensors", force=True)
    assert sorted(os.listdir(out)) == sorted(os.listdir(TINY))


@pytest.mark.parametrize("suffix", [".gguf", ".safetensors"])
@pytest.mark.parametrize(("before", "after"), [(None, "1MB"), ("1MB", None), ("500KB", "1MB")])
def test_a_file_replaces_itself_and_its_parts_and_nothing_else(tmp_path, suffix, before, after):
    neighbours = {
        "config.json": "{}",
        "chat_template.jinja": "mine",
        f"m2{suffix}": "other",
        f"m-q4k-00001-of-00002{suffix}": "other",
    }
    out, new = (write(tmp_path / name, neighbours) / f"m{suffix}" for name in ("out", "new"))
    uqff.convert(TINY, out, dtype="f16", max_shard_size=before)
    with pytest.raises(FileExistsError, match="--force"):
        uqff.convert(TINY, out, max_shard_size=after)
    for path in (out, new):
        uqff.convert(TINY, path, max_shard_size=after, force=True)
    assert hashes(out.parent) == hashes(new.parent)
    assert {name: (out.parent / name).read_text() for name in neighbours} == neighbours


def test_a_gguf_in_a_folder_replaces_only_its_own_variant(tmp_path):
    uqff.quantize(TINY, tmp_path, "q4k,q8_0", to="gguf", max_shard_size="700KB")
    assert len(os.listdir(tmp_path)) > 2
    uqff.quantize(TINY, tmp_path, "q8_0", to="gguf", force=True)
    assert sorted(os.listdir(tmp_path)) == ["model-q4k.gguf", "model-q8_0.gguf"]


def test_a_split_gguf_is_merged_beside_its_parts_without_force(tmp_path):
    uqff.quantize(TINY, tmp_path / "m.gguf", "q8_0", max_shard_size="500KB")
    parts = sorted(tmp_path.iterdir())
    uqff.convert(parts[0], tmp_path / "m.gguf")
    assert sorted(tmp_path.iterdir()) == [*parts, tmp_path / "m.gguf"]


@pytest.mark.parametrize("name", ["m.gguf", "m[1].gguf", "m.GGUF", "m.safetensors"])
def test_every_command_finds_a_split_output_by_the_name_that_it_was_given(tmp_path, cli, name):
    path = tmp_path / name
    assert cli("convert", TINY, "-o", path, "--max-shard-size", "1MB").status == 0
    assert not path.exists()
    for command in (
        ["inspect", path],
        ["verify", path],
        ["verify", path, "--original", path],
        ["diff", TINY, path],
        ["convert", path, "-o", tmp_path / "again", "--to", "safetensors"],
        ["quantize", path, "-t", "q8_0", "-o", tmp_path / "quantized"],
    ):
        assert cli(*command).status == 0, command


@pytest.mark.parametrize("name", ["m.safetensors", "m.gguf"])
def test_a_file_is_converted_in_place(tmp_path, name):
    for folder in ("out", "new"):
        uqff.convert(TINY, tmp_path / folder / name)
    uqff.convert(tmp_path / "out" / name, tmp_path / "out" / name, dtype="f16", force=True)
    uqff.convert(tmp_path / "new" / name, tmp_path / "copy" / name, dtype="f16")
    assert hashes(tmp_path / "out") == hashes(tmp_path / "copy")
    assert os.listdir(tmp_path / "out") == [name]


def test_force_keeps_the_parts_of_a_source_unless_the_output_holds_all_of_them(tmp_path):
    uqff.convert(TINY, tmp_path / "m.gguf", max_shard_size="1MB")
    parts = sorted(tmp_path.iterdir())
    for type in ("q8_0", "q4_0"):
        uqff.quantize(parts[0], tmp_path / "m.gguf", type, force=True)
        assert sorted(tmp_path.iterdir()) == [*parts, tmp_path / "m.gguf"]
    uqff.convert(parts[0], tmp_path / "m.gguf", force=True)
    assert os.listdir(tmp_path) == ["m.gguf"]


@pytest.mark.filterwarnings("ignore::uqff.errors.UqffWarning")
def test_another_programs_config_is_not_removed_and_makes_no_model_of_a_folder(tmp_path):
    out = write(copy(TINY, tmp_path / "out"), {"config.json": "[1]"})
    uqff.convert(out / "model.safetensors", out, "safetensors", dtype="f16", force=True)
    assert (out / "config.json").read_text() == "[1]"
    project = write(tmp_path / "project", {"config.json": '{"port": 80}', "vocab.txt": "mine"})
    uqff.quantize(TINY, project, "q8_0", force=True)
    assert (project / "vocab.txt").read_text() == "mine"


def test_an_adapter_in_the_folder_is_named_and_kept(tmp_path):
    write(tmp_path, {"adapter_config.json": "{}"})
    with pytest.warns(uqff.UqffWarning, match="adapter_config.json.*would load that adapter"):
        uqff.convert(TINY, tmp_path, "safetensors", force=True)
    assert (tmp_path / "adapter_config.json").exists()

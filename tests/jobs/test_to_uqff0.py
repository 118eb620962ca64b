import numpy as np
import pytest

import uqff
from tests.jobs.old_files import (
    OLD,
    SMALL,
    change_config,
    config_of,
    entries,
    payloads,
    rewrite,
    sample_id,
)
from tests.support import REAL, TINY, copy, floats, hashes, unpack
from uqff import InvalidError, UnsupportedError

CURRENT = REAL / "mistralrs-0.9.5/q4k"


def shard(folder):
    (path,) = folder.glob("*.uqff")
    return path.read_bytes()


@pytest.mark.parametrize("old", OLD, ids=sample_id)
def test_a_mistral_rs_file_is_rebuilt_byte_for_byte(old, tmp_path):
    uqff.convert(old, tmp_path, "uqff-0")
    assert shard(tmp_path) == shard(old)
    assert hashes(tmp_path)["residual.safetensors"] == hashes(old)["residual.safetensors"]


@pytest.mark.parametrize("old", OLD, ids=sample_id)
def test_the_way_back_changes_nothing_but_the_version(old, tmp_path):
    uqff.convert(old, tmp_path / "new", "uqff")
    uqff.convert(tmp_path / "new", tmp_path / "back", "uqff-0")
    before, after = (
        {name: entry[2][4:] for name, entry in entries(f).items()} for f in (old, tmp_path / "back")
    )
    assert after == before


@pytest.mark.parametrize(
    ("type", "word"), [("q8_0", b"\2\1\0\0"), ("afq4", b"\3\1\0\0"), ("mxfp4", b"\0\2\0\0")]
)
def test_the_version_is_the_lowest_that_holds_the_types(type, word, tmp_path):
    uqff.make_model(tmp_path, "llama", "uqff-0", type, **SMALL)
    assert {entry[2][:4] for entry in entries(tmp_path).values()} == {word}


def test_a_quantized_embedding_is_decoded_into_the_residual(tmp_path):
    (change,) = uqff.convert(CURRENT, tmp_path, "uqff-0").recoded
    assert (change.name, change.source_type, change.type) == (
        "model.embed_tokens.weight",
        "q6k",
        "f32",
    )
    assert payloads(tmp_path)[1] == entries(CURRENT)["model.layers.0.self_attn.q_proj.weight"][2]
    assert np.array_equal(
        floats(unpack(tmp_path / "residual.safetensors")[0][change.name]),
        uqff.load(CURRENT)[change.name],
    )


def test_a_tied_models_embedding_is_its_first_record(tmp_path):
    uqff.make_model(tmp_path / "new", "gemma", "uqff", **SMALL)
    uqff.convert(tmp_path / "new", tmp_path / "old", "uqff-0")
    assert (
        payloads(tmp_path / "old")[0] == entries(tmp_path / "new")["model.embed_tokens.weight"][2]
    )


def test_adjacent_rows_are_put_back_as_old_mistral_rs_knows_no_other_order(tmp_path):
    source = copy(CURRENT, tmp_path / "source")
    change_config(source, _mistralrs_qk_rope_layout="adjacent")
    uqff.convert(source, tmp_path / "old", "uqff-0")
    rows = np.frombuffer(entries(source)["model.layers.0.self_attn.q_proj.weight"][2], np.uint8)
    assert payloads(tmp_path / "old")[1] == rows.reshape(4, 32, 2, -1).swapaxes(1, 2).tobytes()
    assert "_mistralrs_qk_rope_layout" not in config_of(tmp_path / "old")


def test_numbers_run_on_across_shards_and_old_shards_go(tmp_path):
    uqff.convert(CURRENT, tmp_path, "uqff-0", max_shard_size="200KB")
    shards = [sorted(map(int, unpack(path)[0])) for path in sorted(tmp_path.glob("*.uqff"))]
    assert len(shards) == 3
    assert [number for numbers in shards for number in numbers] == list(range(15))
    uqff.convert(CURRENT, tmp_path, "uqff-0", force=True)
    assert [path.name for path in tmp_path.glob("*.uqff")] == ["q4k-0.uqff"]


def test_another_export_in_the_folder_is_left_alone(tmp_path):
    folder = copy(CURRENT, tmp_path / "out")
    with pytest.raises(FileExistsError, match="another export"):
        uqff.convert(TINY, folder, "uqff-0", force=True)
    assert hashes(folder) == hashes(CURRENT)


def test_an_unknown_order_or_a_missing_layer_is_refused(tmp_path):
    source = copy(TINY, tmp_path / "source")
    rewrite(
        source / "model.safetensors",
        lambda found: {name: e for name, e in found.items() if "1.mlp.up" not in name},
    )
    with pytest.raises(InvalidError, match=r"layers\.1\.mlp\.up_proj.*missing"):
        uqff.convert(source, tmp_path / "old", "uqff-0")
    change_config(source, model_type="other")
    with pytest.raises(UnsupportedError, match="--to uqff"):
        uqff.convert(source, tmp_path / "old", "uqff-0")

"""An open checkpoint, or tensors in memory, as the source of a job."""

import json
import logging

import ml_dtypes
import numpy as np
import pytest

import uqff
from tests.sources.lora import write_adapter
from tests.support import TINY, hashes, relative_rmse, weights

CONFIG = json.loads((TINY / "config.json").read_text())
ARRAYS = {name: values.astype(ml_dtypes.bfloat16) for name, values in weights().items()}


@pytest.mark.parametrize("to", ["uqff", "gguf"])
def test_an_open_checkpoint_gives_the_files_of_its_folder_and_stays_open(tmp_path, to):
    uqff.quantize(TINY, tmp_path / "expected", "q8_0", to=to)
    with uqff.open(TINY, mmap=False) as model:
        uqff.quantize(model, tmp_path / "out", "q8_0", to=to)
        assert np.array_equal(model["lm_head.weight"].numpy(), ARRAYS["lm_head.weight"])
    assert hashes(tmp_path / "out") == hashes(tmp_path / "expected")


@pytest.mark.parametrize("layout", ["stored", "hf"])
@pytest.mark.parametrize("to", ["uqff", "gguf", "safetensors"])
def test_an_open_gguf_is_converted_in_either_layout(tmp_path, layout, to):
    uqff.quantize(TINY, tmp_path / "model.gguf", "q8_0")
    with uqff.open(tmp_path / "model.gguf", layout=layout) as model:
        uqff.convert(model, tmp_path / "out", to)
    found = uqff.load(tmp_path / "out", dtype="f32")
    assert all(relative_rmse(found[name], values) < 0.01 for name, values in weights().items())


@pytest.mark.parametrize("config", [TINY, str(TINY / "config.json")])
def test_arrays_with_a_folder_of_side_files_give_the_files_of_a_saved_model(tmp_path, config):
    lora = write_adapter(tmp_path / "lora")
    arrays = {name: np.asfortranarray(ARRAYS[name]) for name in reversed(ARRAYS)}
    expected = uqff.quantize(TINY, tmp_path / "expected", "q8_0", lora=lora)
    result = uqff.quantize(arrays, tmp_path / "out", "q8_0", config=config, lora=lora)
    assert hashes(tmp_path / "out") == hashes(tmp_path / "expected")
    assert 0.99 < result.source_nbytes / expected.source_nbytes <= 1


def test_a_config_in_memory_is_written_and_left_unchanged(tmp_path):
    config = CONFIG | {"_name_or_path": "/home/me", "vocab_size": np.int64(288)}
    before = dict(config)
    uqff.convert(ARRAYS, tmp_path, "safetensors", config=config)
    assert (json.loads((tmp_path / "config.json").read_text()), config) == (CONFIG, before)
    assert all(np.array_equal(weights(tmp_path)[name], weights()[name]) for name in ARRAYS)


def test_tensors_without_a_tokenizer_draw_a_warning(tmp_path):
    with pytest.warns(uqff.UqffWarning, match="tokenizer"):
        uqff.quantize(ARRAYS, tmp_path, "q8_0", config=CONFIG)


def test_work_on_tensors_in_memory_is_never_resumed(tmp_path, caplog, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr("uqff.storage.staging.Staging.publish", interrupt)
        uqff.convert(ARRAYS, tmp_path, "safetensors", config=TINY)
    negated = {name: -values for name, values in ARRAYS.items()}
    with caplog.at_level(logging.INFO, "uqff"):
        uqff.convert(negated, tmp_path, "safetensors", config=TINY)
    assert "Resuming" not in caplog.text
    assert np.array_equal(weights(tmp_path)["lm_head.weight"], negated["lm_head.weight"])


@pytest.mark.parametrize(
    ("source", "options", "error", "cause"),
    [
        ({}, {}, ValueError, "no tensors"),
        ({"a": "text"}, {}, TypeError, "'a'"),
        ({1: np.ones(2)}, {}, TypeError, "tensor name 1"),
        (ARRAYS, {"config": 3}, TypeError, "config="),
        (ARRAYS, {"config": {"a": object()}}, TypeError, "JSON cannot store"),
        (TINY, {"config": CONFIG}, ValueError, "is for a mapping"),
        (TINY, {"lora": [3]}, TypeError, "lora="),
        (ARRAYS, {"config": TINY, "ray": "auto"}, ValueError, "give paths or URLs"),
    ],
)
def test_a_wrong_call_is_refused(tmp_path, source, options, error, cause):
    with pytest.raises(error, match=cause):
        uqff.convert(source, tmp_path, "safetensors", **options)

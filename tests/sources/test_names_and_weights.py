"""Checkpoints whose tensors a trainer has renamed, broken or left beside something else."""

import numpy as np
import pytest

import uqff
from tests.sources.published import EMBEDDING, ENTRIES, HEAD, edit, publish, read
from tests.support import TINY, f32, floats, hashes, pack, unpack

JOBS = {
    "uqff": lambda source, out, **more: uqff.quantize(source, out, "q8_0", **more),
    "gguf": lambda source, out, **more: uqff.quantize(source, out, "q8_0", to="gguf", **more),
    "safetensors": lambda source, out, **more: uqff.convert(source, out, "safetensors", **more),
}
RENAMES = {
    "compiled": lambda name: f"_orig_mod.{name}",
    "peft": lambda name: f"base_model.model.{name}".replace("q_proj.", "q_proj.base_layer."),
    "parallel": lambda name: f"module._orig_mod.{name}",
    "checkpointed": lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    "lightning": lambda name: f"model.{name}",
}
LORA = {
    f"base_model.model.model.layers.0.self_attn.q_proj.lora_{half}.weight": f32(np.ones((32, 32)))
    for half in "AB"
}


def rename(change, entries=ENTRIES):
    return {change(name): entry for name, entry in entries.items()}


def shapes_of(folder):
    with uqff.open(folder) as model:
        return {name: tensor.shape for name, tensor in model.items()}


@pytest.mark.parametrize("target", JOBS)
@pytest.mark.parametrize("wrapper", RENAMES)
def test_wrappers_are_cut_from_the_names(tmp_path, wrapper, target):
    source = publish(tmp_path, rename(RENAMES[wrapper]))
    result = JOBS[target](source, tmp_path / "out")
    JOBS[target](TINY, tmp_path / "clean")
    assert {repair.subject for repair in result.repairs} == {"tensors"}
    assert shapes_of(tmp_path / "out") == shapes_of(tmp_path / "clean")
    assert uqff.verify(tmp_path / "out", original=source).findings == ()


def test_verify_tells_of_a_wrapper_and_load_keeps_it(tmp_path):
    entries = rename(RENAMES["compiled"])
    source = publish(tmp_path, entries)
    (finding,) = [each for each in uqff.verify(source).findings if each.rule == "config-tensors"]
    assert "_orig_mod" in finding.message
    assert uqff.load(source).keys() == entries.keys()


@pytest.mark.parametrize("target", ["uqff", "gguf"])
def test_a_tied_model_that_was_saved_without_its_head_gets_the_usual_names(tmp_path, target):
    body = {name: entry for name, entry in ENTRIES.items() if name != HEAD}
    entries = rename(lambda name: name.removeprefix("model."), body)
    source = publish(tmp_path, entries, architectures=["LlamaModel"], tie_word_embeddings=True)
    JOBS[target](source, tmp_path / "out")
    with uqff.open(tmp_path / "out", layout="hf") as model:
        assert (set(model), model.config["architectures"]) == (set(body), ["LlamaForCausalLM"])
    assert uqff.verify(tmp_path / "out", original=source).findings == ()


@pytest.mark.parametrize("target", ["uqff", "gguf"])
def test_a_head_that_differs_in_one_value_is_kept(tmp_path, target):
    head = floats(ENTRIES[EMBEDDING]).copy()
    head[70, 3] += 1
    source = publish(tmp_path, ENTRIES | {HEAD: f32(head)}, tie_word_embeddings=True)
    result = JOBS[target](source, tmp_path / "out", pin={"lm_head": "f32"})
    assert "tie_word_embeddings to false" in result.repairs[0].change
    assert np.array_equal(uqff.load(tmp_path / "out")[HEAD], head)


UP = "model.layers.1.mlp.up_proj.weight"
MISFITS = {
    "empty": (ENTRIES | {UP: f32([])}, {}, "up_proj.*gathers"),
    "flat": (ENTRIES | {UP: f32(floats(ENTRIES[UP]).ravel())}, {}, "up_proj.*gathers"),
    "most are missing": ({UP: ENTRIES[UP]}, {}, "lacks 20 of the weights"),
    "another vocabulary": (ENTRIES, {"vocab_size": 300}, r"\[300, 256\], not \[288, 256\]"),
    "a block too many": (ENTRIES, {"num_hidden_layers": 1}, r"no place for 'model\.layers\.1\."),
    "no size": (ENTRIES, {"hidden_size": "wide"}, "hidden_size is 'wide'"),
}


@pytest.mark.parametrize("target", ["uqff", "safetensors"])
@pytest.mark.parametrize("kind", MISFITS)
def test_weights_at_odds_with_the_config_are_found_before_any_work(tmp_path, kind, target):
    entries, config, cause = MISFITS[kind]
    source = publish(tmp_path, entries, **config)
    with pytest.warns(uqff.UqffWarning, match=cause):
        JOBS[target](source, tmp_path / "out", dry_run=True)
    with pytest.raises(uqff.InvalidError, match=cause):
        JOBS[target](source, tmp_path / "out", strict=True)
    assert not hashes(tmp_path / "out")


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "model.safetensors"])
@pytest.mark.parametrize("target", ["uqff", "gguf"])
def test_an_adapter_is_not_taken_for_a_model(tmp_path, target, name):
    (tmp_path / name).write_bytes(pack(LORA))
    with pytest.raises(uqff.InvalidError, match="an adapter, not a model") as caught:
        JOBS[target](tmp_path, tmp_path / "out")
    assert caught.value.rule == "source-is-model"


def test_an_adapter_can_still_be_cast(tmp_path):
    (tmp_path / "adapter_model.safetensors").write_bytes(pack(LORA))
    uqff.convert(tmp_path, tmp_path / "half.safetensors", dtype="f16")
    assert unpack(tmp_path / "half.safetensors")[0].keys() == LORA.keys()


@pytest.mark.parametrize("target", JOBS)
def test_an_adapter_beside_the_model_is_named(tmp_path, target):
    source = publish(tmp_path)
    (source / "adapter_model.safetensors").write_bytes(pack(LORA))
    with pytest.warns(uqff.UqffWarning, match="adapter_model.*is not applied"):
        JOBS[target](source, tmp_path / "out")


@pytest.mark.parametrize("target", JOBS)
@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "fp8"])
def test_a_stale_quantization_config_is_cut(tmp_path, method, target):
    source = publish(tmp_path, quantization_config={"quant_method": method})
    (repair,) = JOBS[target](source, tmp_path / "out").repairs
    assert "quantization_config" in repair.change
    if target != "gguf":
        assert "quantization_config" not in read(tmp_path / "out/config.json")


def test_a_method_that_rounds_as_the_model_runs_is_never_stale(tmp_path):
    source = publish(tmp_path, quantization_config={"quant_method": "bitnet"})
    with pytest.raises(uqff.UnsupportedError, match="bitnet"):
        JOBS["uqff"](source, tmp_path / "out")


def write_shards(tmp_path, names):
    folder = publish(tmp_path)
    (folder / "model.safetensors").unlink()
    for number, name in enumerate(names):
        (folder / name).write_bytes(pack(dict(list(ENTRIES.items())[number :: len(names)])))
    return folder


@pytest.mark.parametrize(
    "names",
    [
        [f"model-{number:05}-of-00003.safetensors" for number in range(3)],
        [f"model-{number:05}-of-00002.safetensors" for number in range(3)],
        [f"model-{number}-of-11.safetensors" for number in range(1, 12)],
        [f"model-{number:02}-of-11.safetensors" for number in range(1, 12)],
    ],
)
def test_any_shard_stands_for_its_set_however_that_is_numbered(tmp_path, names):
    folder = write_shards(tmp_path, names)
    for source in (folder, folder / names[0], folder / names[-1]):
        assert shapes_of(source).keys() == ENTRIES.keys()
    (folder / names[1]).unlink()
    with pytest.raises(uqff.InvalidError, match=names[1]):
        uqff.open(folder)


def test_a_stale_index_gives_way_to_the_one_whole_set(tmp_path):
    folder = write_shards(tmp_path, [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)])
    stale = dict.fromkeys(ENTRIES, "model-00001-of-00013.safetensors")
    edit(folder / "model.safetensors.index.json", weight_map=stale)
    with pytest.warns(uqff.UqffWarning, match=r"index\.json: it is ignored"):
        assert shapes_of(folder).keys() == ENTRIES.keys()


def test_of_two_saves_without_an_index_neither_is_picked(tmp_path):
    folder = write_shards(tmp_path, [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)])
    (folder / "model-00001-of-00001.safetensors").write_bytes(pack(ENTRIES))
    with pytest.raises(uqff.InvalidError, match="several models"):
        uqff.open(folder)

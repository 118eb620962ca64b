"""Generated models in the programs that they are made for."""

import json
import subprocess

import numpy as np
import pytest

import uqff
from tests.interop import llama_cpp
from tests.peers import hub_config, need, program
from uqff.architectures.registry import ARCHITECTURES
from uqff.testing import damage

pytestmark = pytest.mark.peer


# The defaults of these config classes do not make a whole model.
NEEDED = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64, "moe_topk": [8] * 32},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
}
WITHOUT_TWIN = {
    "voxtral_consolidated",
    *("diffusion_gemma", "gemma3n", "minicpmo", "muse_glimmer", "phi3_v", "phi4mm", "qwen4_exp"),
}


def load_whole(folder):
    """Load a model in transformers, see that no weight is missing or unexpected, and run it."""
    transformers, torch = need("transformers"), need("torch")
    config = transformers.AutoConfig.from_pretrained(folder)
    loader = transformers.AutoModelForCausalLM
    if hasattr(config, "vision_config"):
        loader = transformers.AutoModelForImageTextToText
    model, report = loader.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not any(report.values()), report
    with torch.no_grad():
        assert model(torch.tensor([[1, 40, 50, 60]]), use_cache=False).logits.isfinite().all()


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"]
)
def test_the_twin_of_a_published_config_is_small_and_loads(name, cli, tmp_path):
    assert cli("fixtures", "model", "--like", hub_config(name), "-o", tmp_path).status == 0
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 20e6
    load_whole(tmp_path)
    real, twin = (
        json.loads(path.read_text()) for path in (hub_config(name), tmp_path / "config.json")
    )
    assert twin.keys() == real.keys()
    assert all(
        twin[key] == value for key, value in real.items() if type(value) in (bool, float, str)
    )


@pytest.mark.parametrize("name", sorted(ARCHITECTURES.keys() - WITHOUT_TWIN))
def test_the_twin_of_transformers_own_config_loads(name, tmp_path):
    """The defaults of a config class are those of a published model, at its full size."""
    need("transformers").AutoConfig.for_model(name, **NEEDED.get(name, {})).save_pretrained(
        tmp_path / "real"
    )
    result = uqff.make_model(tmp_path / "twin", like=tmp_path / "real")
    assert result.nbytes < 20e6
    load_whole(tmp_path / "twin")
    assert uqff.verify(tmp_path / "twin").ok


@pytest.mark.parametrize("name", sorted(WITHOUT_TWIN))
def test_an_architecture_whose_towers_are_not_listed_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match=f"only the text model of {name}"):
        uqff.make_model(tmp_path, like={"model_type": name, "text_config": {}, "vision_config": {}})


@pytest.mark.parametrize("type", ["bf16", "q4k"])
def test_a_gguf_twin_runs_in_llama_cpp_as_its_checkpoint_does_in_transformers(type, tmp_path):
    transformers, torch = need("transformers"), need("torch")
    like = hub_config("HuggingFaceTB/SmolLM2-135M-Instruct")
    uqff.make_model(tmp_path, like=like)
    uqff.make_model(tmp_path / "a.gguf", format="gguf", type=type, like=like)
    ids, found = llama_cpp.logits(tmp_path / "a.gguf", "the rain is in the hills")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = model(torch.tensor([ids])).logits[0].detach().numpy()
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert error < {"bf16": 0.03, "q4k": 0.3}[type]


@pytest.mark.parametrize("type", ["f16", "q8_0", "q4k"])
def test_a_big_endian_gguf_is_what_the_gguf_package_converts_to(type, tmp_path):
    need("gguf")
    theirs, ours = tmp_path / "theirs.gguf", tmp_path / "ours.gguf"
    uqff.make_model(theirs, format="gguf", type=type, layers=1)
    uqff.make_model(ours, format="gguf", type=type, layers=1, big_endian=True)
    call = [program("gguf-convert-endian"), theirs, "big"]
    subprocess.run(call, input=b"YES\n", capture_output=True, check=True)
    assert ours.read_bytes() == theirs.read_bytes()


def test_llama_gguf_split_does_die_on_an_empty_tensor(tmp_path):
    path = tmp_path / "a.gguf"
    uqff.make_model(path, format="gguf", hidden_size=64)
    llama_cpp.run("llama-gguf-split", path, tmp_path / "sound")
    damage(path, "empty-tensor")
    call = [program("llama-gguf-split"), path, tmp_path / "empty"]
    assert subprocess.run(call, capture_output=True, cwd=tmp_path).returncode != 0

"""`--size` and `--bits`, from a checkpoint that transformers saved to a model that runs."""

import json
import shutil
import sys

import numpy as np
import pytest

import uqff
from tests.interop import llama_cpp, saved_models
from tests.interop.closeness import NOISE
from tests.interop.saved_models import RECIPES
from tests.interop.test_loaders import predict, run
from tests.peers import need
from tests.support import TINY, hashes

pytestmark = pytest.mark.peer

BRIEFLY = {"tokens": 256, "threads": 1}
BRIEF_CALL = ("--tokens", 256, "--threads", 1)


@pytest.fixture(autouse=True)
def _need_the_extra():
    need("torch")
    need("transformers")


def compute_divergence(logits, expected):
    found, expected = (need("torch").tensor(each).log_softmax(-1) for each in (logits, expected))
    return float((expected.exp() * (expected - found)).sum(-1).mean())


def test_in_llama_cpp_a_budget_beats_the_mix_of_its_size_about_as_predicted(tmp_path):
    source = tmp_path / "source"
    wide = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    model = saved_models.save(saved_models.text("Llama", wide), source)
    imatrix = uqff.calibrate(source, tmp_path / "imatrix.gguf", tokens=512, threads=1).output
    uqff.convert(source, tmp_path / "dense.gguf")
    peer, ours = tmp_path / "peer.gguf", tmp_path / "ours.gguf"
    llama_cpp.run(
        "llama-quantize", "--imatrix", imatrix, tmp_path / "dense.gguf", peer, "Q4_K_M", 1
    )
    result = uqff.quantize(source, ours, size=peer.stat().st_size, imatrix=imatrix)
    assert 0.99 <= ours.stat().st_size / peer.stat().st_size <= 1

    def measure(path):
        ids, logits = llama_cpp.logits(path, llama_cpp.MIXED_TEXT, context=512)
        expected = model(need("torch").tensor([ids])).logits[0].detach().numpy()
        return compute_divergence(logits, expected)

    divergence = measure(ours)
    assert divergence < 0.85 * measure(peer)
    assert result.budgets[0].predicted_kl == pytest.approx(divergence, rel=0.4)


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma2", "idefics3"])
def test_mistral_rs_computes_what_the_chosen_types_hold(name, tmp_path):
    """These are a mixture of experts, a tied model and a vision model."""
    recipe = RECIPES[name]
    source, output, decoded = (tmp_path / each for each in ("source", "output", "decoded"))
    saved_models.save(recipe, source)
    result = uqff.quantize(source, output, bits=7.5, strict=True, **BRIEFLY)
    (budget,) = result.budgets
    assert 0.99 * budget.limit <= budget.nbytes <= budget.limit
    assert len({layer.type for layer in result.layers}) > 2
    uqff.convert(output, decoded, "safetensors", dtype="f32")
    expected = predict(saved_models.load(recipe, decoded))
    found = run(recipe.kind, output, from_uqff="7.5bpw-0.uqff")
    # On any one prompt, rounding can tip a router to another expert.
    assert np.median(np.abs(found - expected).max(1)) < NOISE


def test_layers_that_the_target_renames_are_guided(tmp_path):
    saved_models.save(RECIPES["gemma4_text"], tmp_path / "source")
    result = uqff.quantize(tmp_path / "source", tmp_path / "out", "q4_0", calibrate=True, **BRIEFLY)
    assert "model.language_model.layers.0.per_layer_input_gate" in {x.name for x in result.layers}
    assert [layer.name for layer in result.layers if layer.importance is False] == []


@pytest.mark.parametrize(
    ("output", "left"), [("out", "out/imatrix.gguf"), ("out/m.gguf", "out/m.imatrix.gguf")]
)
def test_the_calibration_is_left_and_gives_the_same_bytes(output, left, tmp_path, cli, monkeypatch):
    call = ("quantize", TINY, "--size", "600kB")
    status, out, _ = cli(*call, "-o", tmp_path / output, *BRIEF_CALL, "--json")
    assert (status, json.loads(out)["calibration"]) == (0, str(tmp_path / left))
    assert uqff.verify(tmp_path / output).ok
    monkeypatch.setitem(sys.modules, "torch", None)
    again = tmp_path / "again"
    assert cli(*call, "-o", again / output, "--imatrix", tmp_path / left).status == 0
    shutil.copy(tmp_path / left, again / left)
    assert hashes(again / "out") == hashes(tmp_path / "out")


def test_a_later_job_uses_the_calibration_only_if_it_would_make_the_same(tmp_path, monkeypatch):
    first = uqff.quantize(TINY, tmp_path, "q4k", calibrate=True, **BRIEFLY)
    assert all(layer.importance for layer in first.layers)
    with pytest.raises(FileExistsError, match="not known to come from this model and text"):
        uqff.quantize(TINY, tmp_path, bits=4, tokens=128)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert uqff.quantize(TINY, tmp_path, bits=4, **BRIEFLY).calibration == first.calibration
    assert [variant.name for variant in uqff.inspect(tmp_path).variants] == ["4bpw", "q4k"]


@pytest.mark.parametrize("to", ["gguf", "mlx"])
def test_the_calibration_in_a_folder_is_not_taken_for_a_model(to, tmp_path):
    result = uqff.quantize(TINY, tmp_path, bits=5, to=to, **BRIEFLY)
    assert uqff.inspect(tmp_path).bits_per_weight == result.variants[0].bits_per_weight
    assert uqff.verify(tmp_path).ok
    uqff.quantize(TINY, tmp_path, bits=5, to=to, force=True, **BRIEFLY)
    assert (tmp_path / "imatrix.gguf").exists()


def test_a_dry_run_calibrates_and_leaves_nothing(tmp_path):
    reports = []
    options = {"calibration_progress": lambda *counts: reports.append(counts), **BRIEFLY}
    result = uqff.quantize(TINY, tmp_path / "out", bits=4, dry_run=True, **options)
    assert np.isfinite(result.budgets[0].predicted_kl)
    assert (reports[-1], result.calibration, list(tmp_path.iterdir())) == ((256, 256), None, [])

"""`evaluate` against a plain computation in transformers, and against llama.cpp."""

import json
import math
import re
from xml.etree import ElementTree

import pytest

import uqff
from tests.interop import llama_cpp, saved_models
from tests.interop.saved_models import RECIPES
from tests.interop.server import serving
from tests.peers import need
from tests.support import REAL, TINY, copy

pytestmark = pytest.mark.peer

TEXT = llama_cpp.MIXED_TEXT.replace("\r", "") * 4
BRIEFLY = ("--tokens", 64, "--threads", 1)


@pytest.fixture(autouse=True)
def torch():
    need("transformers")
    return need("torch")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return tmp_path / "text.txt"


def save_noisy_copy(recipe, original, folder):
    torch, model = need("torch"), saved_models.load(recipe, original).requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.005 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def compute_figures(original, other, windows):
    """The figures by their definitions, with all the logits at once."""
    torch = need("torch")
    with torch.no_grad():
        outputs = [
            [model(input_ids=window[None], use_cache=False).logits[0] for window in windows]
            for model in (original, other)
        ]
    p, q = (torch.cat(logits).double().log_softmax(-1) for logits in outputs)
    divergences = (p.exp() * (p - q)).sum(-1)
    predictions = torch.cat([logits[:-1] for logits in outputs[1]])
    loss = torch.nn.functional.cross_entropy(predictions, torch.cat([w[1:] for w in windows]))
    return {
        "kl": float(divergences.mean()),
        "kl_error": float(divergences.std()) / math.sqrt(len(divergences)),
        "same_top": float((p.argmax(-1) == q.argmax(-1)).double().mean()),
        "perplexity": float(loss.exp()),
    }


@pytest.mark.parametrize(
    "name",
    ["llama", "gemma2", "mixtral", "gpt_oss", "granitemoehybrid", "gemma4", "llama4", "qwen3_vl"],
)
def test_the_figures_are_those_of_a_plain_computation(name, torch, text, tmp_path, monkeypatch):
    monkeypatch.setattr("uqff.running.network._LOGITS_SIZE", 10_000)
    source, noisy = tmp_path / "source", tmp_path / "noisy"
    original = saved_models.save(RECIPES[name], source)
    other = save_noisy_copy(RECIPES[name], source, noisy)
    ids = need("transformers").AutoTokenizer.from_pretrained(source)(TEXT).input_ids
    expected = compute_figures(original, other, torch.tensor(ids[:100]).split(40))
    result = uqff.evaluate([noisy, source], source, text=text, tokens=100, context=40, threads=1)
    found, same = result.models
    assert {key: getattr(found, key) for key in expected} == pytest.approx(expected, rel=1e-3)
    assert found.nbytes == (noisy / "model.safetensors").stat().st_size
    assert (same.kl, same.same_top, same.perplexity) == (0, 1, result.original_perplexity)


def test_a_model_that_begins_texts_with_a_token_gets_it_in_every_window(torch, text, tmp_path):
    source, noisy = tmp_path / "source", tmp_path / "noisy"
    original = saved_models.save(RECIPES["llama"], source)
    other = save_noisy_copy(RECIPES["llama"], source, noisy)
    auto = need("transformers").AutoTokenizer
    auto.from_pretrained(source, bos_token="<spare0>", add_bos_token=True).save_pretrained(source)
    windows = torch.tensor(auto.from_pretrained(source)(TEXT).input_ids[:32]).view(4, 8)
    windows[:, 0] = saved_models.FIRST_SPECIAL_ID
    [found] = uqff.evaluate(noisy, source, text=text, tokens=32, context=8).models
    assert found.kl == pytest.approx(compute_figures(original, other, windows)["kl"], rel=1e-3)


def test_llama_cpp_computes_about_the_same_from_a_file_of_llama_quantize(torch, text, tmp_path):
    dense, quantized = tmp_path / "dense.gguf", tmp_path / "quantized.gguf"
    uqff.convert(TINY, dense, dtype="f32")
    llama_cpp.run("llama-quantize", dense, quantized, "Q3_K_M", 1)
    text.write_text(TEXT[:150], "utf-8")
    p, q = (
        torch.tensor(llama_cpp.logits(model, TEXT[:150])[1]).log_softmax(-1)
        for model in (dense, quantized)
    )
    [found] = uqff.evaluate(quantized, TINY, text=text, threads=1).models
    assert found.kl == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=0.02)


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma2", "idefics3"])
def test_a_model_goes_through_all_three_commands(name, torch, cli, text, tmp_path):
    """These are a mixture of experts, a tied model and a vision model."""
    source, imatrix, output = tmp_path / "source", tmp_path / "imatrix.gguf", tmp_path / "out"
    saved_models.save(RECIPES[name], source)
    assert cli("calibrate", source, "-o", imatrix, "--tokens", 256, "--threads", 1).status == 0
    sizes = [int(share * (source / "model.safetensors").stat().st_size) for share in (0.5, 0.6)]
    call = ("--size", ",".join(map(str, sizes)), "--imatrix", imatrix, "--strict")
    assert cli("quantize", source, "-o", output, *call).status == 0
    printed = cli("evaluate", output, "--original", source, "--text", text, *BRIEFLY, "--json")
    small, large = json.loads(printed.out)["models"]
    assert small["nbytes"] <= sizes[0] < large["nbytes"] <= sizes[1]
    assert 0 < large["kl"] < small["kl"] < 0.05


def test_a_folder_stands_for_its_variants_and_max_kl_sets_the_status(cli, tmp_path):
    imatrix = uqff.calibrate(TINY, tmp_path / "out" / "imatrix.gguf", tokens=8).output
    uqff.quantize(TINY, tmp_path / "out", mix="Q8_0,Q2_K", to="gguf", name="$m$", imatrix=imatrix)
    export = REAL / "mistralrs-0.9.5" / "q4k"
    call = ("evaluate", tmp_path / "out", export, "--original", TINY, *BRIEFLY)
    printed = cli(*call, "--max-kl", 0.01, "--plot", tmp_path / "kl.svg")
    rows = printed.out.splitlines()[1:5]
    files = [tmp_path / "out" / f"$m$-{mix}.gguf" for mix in ("Q2_K", "Q8_0")]
    assert [row.split()[0] for row in rows] == list(map(str, [*files, export, TINY]))
    assert (printed.status, "3 models: 2 not within 0.01" in printed.out) == (1, True)
    labels = "".join(ElementTree.parse(tmp_path / "kl.svg").getroot().itertext())
    assert "$m$-Q2_K.gguf" in labels
    assert "mathdefault" not in labels
    assert cli(*call, "--max-kl", 5).status == 0
    one = cli("evaluate", tmp_path / "out", "--original", TINY, *BRIEFLY, "--variant", "Q8_0")
    assert (one.status, len(one.out.splitlines())) == (0, 4)


def test_the_card_gets_the_figures_and_never_mixes_two_texts(tmp_path):
    def read_rows():
        lines = (tmp_path / "README.md").read_text("utf-8").splitlines()
        return [[c.strip() for c in line.split("|")[1:-1]] for line in lines if line[:2] == "| "]

    uqff.quantize(TINY, tmp_path, "q4k,q8_0", card=True)
    with (tmp_path / "README.md").open("a") as card:
        card.write("\nMy own words.\n")
    q4k, q8_0 = uqff.evaluate(tmp_path, TINY, tokens=64, card=True).models
    titles, *rows = read_rows()
    assert titles[4:] == ["KL divergence", "Same top token", "Perplexity"]
    assert [float(row[4].split()[0]) for row in rows] == pytest.approx([q4k.kl, q8_0.kl], abs=1e-5)

    uqff.quantize(TINY, tmp_path, "q5k", card=True)
    uqff.quantize(TINY, tmp_path, "q6k")
    uqff.evaluate([tmp_path / "q5k-0.uqff", tmp_path / "q6k-0.uqff"], TINY, tokens=64, card=True)
    assert read_rows()[:3] == [titles, *rows]
    assert [(row[0], bool(row[6])) for row in read_rows()[3:]] == [("q5k", True), ("q6k", True)]

    with pytest.warns(uqff.UqffWarning, match="no card with a table"):
        uqff.evaluate([tmp_path / "q8_0-0.uqff", TINY], TINY, tokens=32, card=True)
    assert [bool(row[4]) for row in read_rows()[1:]] == [False, True, False, False]
    card = (tmp_path / "README.md").read_text("utf-8")
    assert re.findall(r"on (\d+) tokens", card) == ["32"]
    assert card.endswith("My own words.\n")


def test_a_model_that_computes_nan_fails_and_the_others_are_still_measured(cli, tmp_path):
    tensors = uqff.load(TINY, dtype="f32")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * math.nan
    broken = copy(TINY, tmp_path / "broken") / "model.safetensors"
    need("safetensors.numpy").save_file(tensors, broken)
    lone = tmp_path / "lone.safetensors"  # It has no config beside it.
    lone.write_bytes((TINY / "model.safetensors").read_bytes())
    call = ("evaluate", broken, lone, "--original", TINY, *BRIEFLY)
    printed = cli(*call, "--json", "--plot", tmp_path / "kl.png")
    assert (printed.status, [m["kl"] for m in json.loads(printed.out)["models"]]) == (1, [None, 0])
    assert "model.safetensors computes NaN" in cli(*call).out
    with pytest.raises(uqff.InvalidError, match="not finite"):
        uqff.evaluate(TINY, broken, tokens=8)


def test_a_remote_model_is_not_fetched_again_for_each_window(tmp_path, monkeypatch):
    need("requests")
    monkeypatch.setattr("uqff.storage.cache.CACHE_NBYTES", 1)  # as for a far larger model
    monkeypatch.setattr("uqff.running.network._ACTIVATIONS_SIZE", 1)
    uqff.quantize(TINY, tmp_path, "hqq4")  # It has several parts, which are not in rows.
    [near] = uqff.evaluate(tmp_path, TINY, tokens=40, context=8).models
    with serving() as server:
        urls = server.add("/q", tmp_path), server.add("/m", TINY)
        sent = []
        for tokens in (8, 40):
            server.log.clear()
            [far] = uqff.evaluate(*urls, tokens=tokens, context=8).models
            sent.append(sum(len(exchange.body) for exchange in server.log))
    assert sent[1] < 1.5 * sent[0]
    assert far.kl == near.kl


def test_another_vocabulary_is_refused(tmp_path):
    saved_models.save(RECIPES["llama"], tmp_path)
    with pytest.raises(uqff.InvalidError, match=r"has 320 tokens, and that of .* has 288"):
        uqff.evaluate(tmp_path, TINY)

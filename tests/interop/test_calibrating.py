"""`calibrate` against llama-imatrix, and against transformers with all the weights in memory."""

import json

import numpy as np
import pytest

import uqff
from tests.interop import llama_cpp, saved_models
from tests.interop.saved_models import RECIPES
from tests.peers import need
from tests.support import TINY, copy

pytestmark = pytest.mark.peer

TEXT = " ".join(f"{n} is a number, and {n * n} is its square." for n in range(400))


@pytest.fixture(autouse=True)
def torch():
    need("transformers")
    return need("torch")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def calibrate(source, output, **options):
    return uqff.calibrate(source, output, **{"context": 64, "threads": 1} | options)


def read_tensors(path):
    return {tensor.name: np.array(tensor.data) for tensor in need("gguf").GGUFReader(path).tensors}


def read_sensitivity(path, name):
    names = need("gguf").GGUFReader(path).fields["uqff.sensitivity.layers"].contents()
    tensors = read_tensors(path)
    return [tensors[f"uqff.sensitivity.{names.index(name)}.{key}"] for key in ("rows", "columns")]


def tokenize(folder, text):
    return need("transformers").AutoTokenizer.from_pretrained(folder)(text).input_ids


def write_tokens(path, count):
    """Write the start of the text that has so many tokens, and return them as windows."""
    tokenizer = need("transformers").AutoTokenizer.from_pretrained(TINY)
    ids = tokenizer(TEXT).input_ids[:count]
    path.write_text(tokenizer.decode(ids))
    return need("torch").tensor(ids).view(-1, 64)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_the_entries_are_llama_imatrixs_and_llama_quantize_takes_them(name, text, tmp_path):
    source, dense, ours, theirs = (tmp_path / n for n in ("m", "m.gguf", "a.gguf", "b.gguf"))
    wide = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
    config = RECIPES[name].config | wide | {"norm_topk_prob": True}
    saved_models.save(RECIPES[name]._replace(config=config), source)
    uqff.convert(source, dense, dtype="f32")
    write_tokens(text, 512)
    calibrate(source, ours, text=text, context=256)
    exact = ("-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", 1, "--process-output")
    llama_cpp.run("llama-imatrix", "-m", dense, "-f", text, "-o", theirs, "-c", 256, *exact)
    found, expected = read_tensors(ours), read_tensors(theirs)
    assert len(expected) >= 30
    for key, values in expected.items():
        np.testing.assert_allclose(found[key].ravel(), values.ravel(), rtol=2e-3, err_msg=key)
    # It refuses this mix for any layer that has no entry.
    llama_cpp.run("llama-quantize", "--imatrix", ours, dense, tmp_path / "q.gguf", "Q2_K_S", 1)
    assert llama_cpp.find_failure(tmp_path / "q.gguf") is None


def test_sensitivities_are_those_of_a_plain_backward_pass(torch, text, tmp_path):
    model = saved_models.save(RECIPES["llama"], tmp_path / "model")
    windows = write_tokens(text, 128)
    output = calibrate(tmp_path / "model", tmp_path / "imatrix.gguf", text=text).output
    passed = {}
    for name in ("model.layers.0.self_attn.v_proj", "model.layers.0.mlp.gate_proj"):
        model.get_submodule(name).register_forward_hook(
            lambda _, inputs, outputs, name=name: passed.update({name: (inputs[0], outputs)})
        )
    logits = model(windows).logits.flatten(0, 1)
    draws = torch.tensor(np.random.default_rng(0).random((128, 1), np.float32))  # the same seed
    labels = (logits.softmax(-1).cumsum(-1) < draws).sum(-1)
    loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    for name, (inputs, outputs) in passed.items():
        [gradients] = torch.autograd.grad(loss, outputs, retain_graph=True)
        x, g = (each.detach().flatten(0, 1).square().numpy() for each in (inputs, gradients))
        [rows], [columns] = read_sensitivity(output, f"{name}.weight")
        np.testing.assert_allclose(rows, g.mean(0), rtol=1e-3)
        np.testing.assert_allclose(columns, g.sum(1) @ x / g.sum(), rtol=1e-3)


def test_sensitivities_predict_what_noise_after_the_last_attention_costs(torch, text, tmp_path):
    model = saved_models.save(RECIPES["llama"], tmp_path / "model").requires_grad_(False)
    windows = write_tokens(text, 1024)
    output = calibrate(tmp_path / "model", tmp_path / "imatrix.gguf", text=text).output
    expected = model(windows).logits.log_softmax(-1)
    for name in ("model.layers.1.mlp.down_proj.weight", "lm_head.weight"):
        [rows], [columns] = read_sensitivity(output, name)
        weight, predicted, measured = model.get_parameter(name), 0, 0
        for _ in range(3):
            noise = 0.003 * torch.randn_like(weight)
            weight += noise
            found = model(windows).logits.log_softmax(-1)
            weight -= noise
            predicted += rows @ noise.square().numpy() @ columns / 2
            measured += float((expected.exp() * (expected - found)).sum(-1).mean())
        assert predicted == pytest.approx(measured, rel=0.3), name


def test_experts_that_saw_no_token_are_named(torch, cli, tmp_path):
    recipe = saved_models.text("Qwen3Moe", saved_models.MOE, num_experts=16)
    model = saved_models.save(recipe, tmp_path / "model")
    (tmp_path / "text.txt").write_text("abc")
    ids = torch.tensor([tokenize(tmp_path / "model", "abc")])
    chosen = model(ids, output_router_logits=True).router_logits[1].topk(2).indices.flatten()
    counts = torch.bincount(chosen, minlength=16).tolist()
    idle = [expert for expert, count in enumerate(counts) if not count]

    call = ("calibrate", tmp_path / "model", "--text", tmp_path / "text.txt", "--force")
    printed = cli(*call, "-o", tmp_path / "i.gguf")
    listed = ", ".join(map(str, idle))
    assert f"model.layers.1.mlp.experts: {len(idle)} of 16 ({listed})" in printed.out
    result = json.loads(cli(*call, "-o", tmp_path / "i.gguf", "--json").out)
    assert result["idle_experts"][1]["experts"] == idle
    stored = read_tensors(tmp_path / "i.gguf")["blk.1.ffn_down_exps.weight.counts"]
    assert stored.ravel().tolist() == counts


def test_batches_and_slabs_do_not_change_the_sums(text, tmp_path, monkeypatch):
    calibrate(TINY, tmp_path / "whole.gguf", text=text, tokens=150)
    monkeypatch.setattr("uqff.running.weights._SLAB_SIZE", 10_000)
    monkeypatch.setattr("uqff.running.network._ACTIVATIONS_SIZE", 1)
    monkeypatch.setattr("uqff.running.network._LOGITS_SIZE", 10_000)
    reports = []
    result = calibrate(
        TINY, tmp_path / "cut.gguf", text=text, tokens=150, progress=lambda *r: reports.append(r)
    )
    assert (result.tokens, result.windows) == (150, 3)
    assert reports == sorted(reports)
    assert (reports[0], reports[-1]) == ((0, 150), (150, 150))
    whole, cut = read_tensors(tmp_path / "whole.gguf"), read_tensors(tmp_path / "cut.gguf")
    for name, values in whole.items():
        np.testing.assert_allclose(cut[name], values, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("length", [500, 50_000])
def test_windows_come_from_all_over_the_text(length, tmp_path):
    (tmp_path / "a.txt").write_text("%" * length)
    (tmp_path / "b.txt").write_text("&" * length)
    texts = [tmp_path / "a.txt", tmp_path / "b.txt"]
    result = calibrate(TINY, tmp_path / "i.gguf", text=texts, tokens=192)
    [rows], _ = read_sensitivity(result.output, "model.embed_tokens.weight")
    assert result.tokens == 192
    assert set(np.argsort(rows)[-2:]) == set(tokenize(TINY, "%&"))


def test_a_text_saved_on_windows_gives_the_same_file(tmp_path):
    for name, content in (("unix", b"one\ntwo\n"), ("windows", b"\xef\xbb\xbfone\r\ntwo\r\n")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "text.txt").write_bytes(content)
        with pytest.warns(uqff.UqffWarning, match="the text has only [0-9] tokens"):
            calibrate(TINY, tmp_path / f"{name}.gguf", text=tmp_path / name / "text.txt", tokens=99)
    assert (tmp_path / "unix.gguf").read_bytes() == (tmp_path / "windows.gguf").read_bytes()


def test_a_checkpoints_own_code_is_never_run(tmp_path):
    source = copy(TINY, tmp_path / "model")
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"}
    tokenizers = {"AutoTokenizer": ["own.C", "own.C"]}

    def change(name, **keys):
        (source / name).write_text(json.dumps(json.loads((source / name).read_text()) | keys))

    change("config.json", auto_map=classes)
    change("tokenizer_config.json", auto_map=tokenizers)
    assert calibrate(source, tmp_path / "a.gguf", tokens=8).layers == 16
    change("config.json", model_type="own", architectures=["OwnForCausalLM"])
    with pytest.raises(uqff.UnsupportedError, match="own code is never run"):
        calibrate(source, tmp_path / "b.gguf", tokens=8)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("model.layers.1.mlp.up_proj.weight", None, r"up_proj\.weight.*is missing"),
        ("model.layers.1.mlp.extra.weight", np.ones((4, 4)), r"no place for .*extra"),
        ("model.norm.weight", np.ones(7), r"model\.norm\.weight.*its shape is \[7\]"),
        ("model.norm.weight", np.full(256, np.nan), "not finite"),
    ],
)
def test_a_damaged_model_is_refused(name, values, message, tmp_path):
    source = copy(TINY, tmp_path / "model")
    tensors = uqff.load(TINY, dtype="f32") | {name: values}
    tensors = {key: value.astype("f4") for key, value in tensors.items() if value is not None}
    need("safetensors.numpy").save_file(tensors, source / "model.safetensors")
    with pytest.raises(uqff.UqffError, match=message):
        calibrate(source, tmp_path / "i.gguf", tokens=8)
    assert not (tmp_path / "i.gguf").exists()


def test_one_token_that_outweighs_all_others_draws_a_warning(tmp_path):
    source, tensors = copy(TINY, tmp_path / "model"), uqff.load(TINY, dtype="f32")
    embedding = tensors["model.embed_tokens.weight"].copy()
    embedding[tokenize(TINY, "%")] = 0  # The first norm is steepest there.
    tensors["model.embed_tokens.weight"] = embedding
    need("safetensors.numpy").save_file(tensors, source / "model.safetensors")
    (tmp_path / "text.txt").write_text(f"%{TEXT}")
    with pytest.warns(uqff.UqffWarning, match=r"one token has \d+% of the whole gradient"):
        calibrate(source, tmp_path / "i.gguf", text=tmp_path / "text.txt", tokens=512)


def test_an_embedding_model_is_run_with_a_warning(tmp_path):
    saved_models.save(RECIPES["qwen3-embedding"], tmp_path / "model")
    with pytest.warns(uqff.UqffWarning, match="no head"):
        assert calibrate(tmp_path / "model", tmp_path / "i.gguf", tokens=8).layers == 16


def test_wrong_calls_are_refused_and_nothing_is_lost(cli, text, tmp_path):
    (tmp_path / "old.gguf").write_text("mine")
    (tmp_path / "short.txt").write_text("a")
    new = ("-o", tmp_path / "new.gguf")
    for arguments, status, message in [
        (("-o", tmp_path / "old.gguf"), 1, "--force"),
        (("-o", tmp_path), 1, "this is a folder"),
        (("-o", text, "--text", text, "--force"), 2, "is an input"),
        ((*new, "--device", "abacus"), 2, "cannot use the device 'abacus'"),
        ((*new, "--text", tmp_path / "short.txt"), 2, "too short"),
    ]:
        printed = cli("calibrate", TINY, *arguments)
        assert (printed.status, message in printed.err) == (status, True), printed.err
    assert ((tmp_path / "old.gguf").read_text(), text.read_text()) == ("mine", TEXT)
    assert not (tmp_path / "new.gguf").exists()

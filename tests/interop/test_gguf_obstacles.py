"""What `verify` says of a GGUF, beside what llama.cpp does with it. gguf-py writes the files."""

import numpy as np
import pytest

import uqff
from tests.interop import llama_cpp
from tests.peers import need
from tests.support import relative_rmse

pytestmark = pytest.mark.peer

WIDTH = 64
TOKENS, KINDS = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
TEXT = "the rain in the north"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A function that returns a sound GGUF of an architecture, in F32."""
    folder = tmp_path_factory.mktemp("sound")

    def make(name):
        if not (path := folder / f"{name}.gguf").exists():
            uqff.make_model(folder / name, name, type="f32", hidden_size=WIDTH)
            uqff.convert(folder / name, path)
        return path

    return make


def put(key, value, type):
    def change(keys, tensors):
        keys[key] = value, need("gguf").GGUFValueType[type]

    return change


def drop(key):
    return lambda keys, tensors: keys.pop(key)


def add(name, *shape):
    return lambda keys, tensors: tensors.update({name: np.ones(shape, "f4")})


def lengthen_vocabulary(keys, tensors):
    keys[TOKENS][0].append("<|more|>")
    keys[KINDS][0].append(3)


def shorten_vocabulary(keys, tensors):
    keys[TOKENS][0].pop()
    keys[KINDS][0].pop()


def repeat_token(keys, tensors):
    keys[TOKENS][0][-1] = keys[TOKENS][0][-2]


def narrow(name):
    return lambda keys, tensors: tensors.update({name: tensors[name].astype("f2")})


def add_head(keys, tensors):
    tensors["output.weight"] = tensors["token_embd.weight"]


def add_head_bias(keys, tensors):
    tensors["output.bias"] = np.ones(len(tensors["token_embd.weight"]), "f4")


def unstack(keys, tensors):
    for name in [name for name in tensors if "_exps" in name]:
        for number, expert in enumerate(tensors.pop(name)):
            tensors[name.replace("_exps", f".{number}")] = expert


def fuse(keys, tensors):
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{letter}")) for letter in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)


def cut_apart(keys, tensors):
    for name in [name for name in tensors if ".attn_qkv." in name]:
        fused = tensors.pop(name)
        parts = np.split(fused, [WIDTH, (WIDTH + len(fused)) // 2])
        for letter, part in zip("qkv", parts, strict=True):
            tensors[name.replace("qkv", letter)] = part


FAULTS = {
    "long-vocabulary": ("llama", lengthen_vocabulary, "one for each row"),
    "short-vocabulary": ("llama", shorten_vocabulary, "one for each row"),
    "no-tokens": ("llama", drop(TOKENS), "no list of tokens"),
    "no-tokenizer-model": ("llama", drop("tokenizer.ggml.model"), "tokenizer.ggml.model"),
    "no-merges": ("llama", drop("tokenizer.ggml.merges"), "tokenizer.ggml.merges"),
    "repeated-token": ("llama", repeat_token, "more than once"),
    "named-phi3": ("llama", put("general.name", "My Phi-3", "STRING"), "takes it for a Phi-3"),
    "wide-count": ("llama", put("llama.block_count", 2, "UINT64"), "type u64"),
    "wide-real": ("llama", put("llama.rope.freq_base", 1e4, "FLOAT64"), "type f64"),
    "rope-table": ("llama", add("blk.0.attn_rot_embd.weight", 8), "no such tensor"),
    "bare-name": ("llama", add("blk.0.attn_rot_embd", 8), "no such tensor"),
    "further-block": ("llama", add("blk.2.attn_norm.weight", WIDTH), "no such tensor"),
    "unused-bias": ("qwen3", add("blk.0.attn_output.bias", WIDTH), "no such tensor"),
    "unused-rope-factors": ("qwen3", add("rope_freqs.weight", 8), "no such tensor"),
    "unused-head": ("gemma2", add_head, "no such tensor"),
    "f16-norm": ("llama", narrow("blk.0.attn_norm.weight"), "not f32"),
    "f16-bias": ("qwen2", narrow("blk.0.attn_q.bias"), "not f32"),
    "old-experts": ("mixtral", unstack, "a tensor for each expert"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_llama_cpp_fails_on_each_fault_that_verify_reports(fault, sound, tmp_path):
    name, change, cause = FAULTS[fault]
    file = llama_cpp.rewrite(sound(name), tmp_path / "bad.gguf", change)
    (finding,) = uqff.verify(file).findings
    assert (finding.rule, cause in finding.message) == ("gguf-portable", True)
    assert llama_cpp.find_failure(file) is not None


def test_llama_cpp_cannot_chat_with_a_template_that_does_not_parse(sound, tmp_path):
    chat = ("llama-completion", "--jinja", "--single-turn")
    for template, is_broken in (("{{ messages[0].content }}", False), ("{% if %}", True)):
        change = put("tokenizer.chat_template", template, "STRING")
        file = llama_cpp.rewrite(sound("llama"), tmp_path / "model.gguf", change)
        assert len(uqff.verify(file).findings) == is_broken
        assert (llama_cpp.find_failure(file, *chat) is not None) == is_broken


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama", lambda keys, tensors: None),
        ("llama", add("rope_freqs.weight", 8)),
        ("llama", add("blk.0.attn_output.bias", WIDTH)),
        ("llama", add("blk.0.ffn_up.scale", 1)),
        ("qwen2", add_head_bias),
        ("phi3", add("blk.0.attn_qkv.bias", 2 * WIDTH)),
        ("qwen3", add("cls.output.weight", 1, WIDTH)),
        ("gemma3_text", add_head),
    ],
)
def test_what_llama_cpp_runs_draws_no_finding(name, change, sound, tmp_path):
    file = llama_cpp.rewrite(sound(name), tmp_path / "model.gguf", change)
    assert llama_cpp.find_failure(file) is None
    assert uqff.verify(file).findings == ()


@pytest.mark.parametrize(
    ("name", "change"), [("llama", fuse), ("qwen2", fuse), ("phi", fuse), ("phi3", cut_apart)]
)
def test_either_form_of_q_k_and_v_is_the_same_model(name, change, sound, tmp_path):
    file = llama_cpp.rewrite(sound(name), tmp_path / "model.gguf", change)
    found, expected = (llama_cpp.logits(path, TEXT)[1] for path in (file, sound(name)))
    assert relative_rmse(found, expected) < 1e-4
    assert uqff.verify(file, original=sound(name).with_suffix("")).findings == ()


def test_a_vocabulary_alone_is_sound(sound, tmp_path):
    file = llama_cpp.rewrite(
        sound("llama"), tmp_path / "v.gguf", lambda _, tensors: tensors.clear()
    )
    assert llama_cpp.token_ids(file, TEXT) == llama_cpp.token_ids(sound("llama"), TEXT)
    assert uqff.verify(file).findings == ()


def test_convert_stacks_the_experts_of_an_old_mixtral(sound, tmp_path):
    old = llama_cpp.rewrite(sound("mixtral"), tmp_path / "old.gguf", unstack)
    (repair,) = uqff.convert(old, new := tmp_path / "new.gguf").repairs
    assert "stacked" in repair.change
    found, expected = (llama_cpp.logits(path, TEXT)[1] for path in (new, sound("mixtral")))
    np.testing.assert_array_equal(found, expected)
    uqff.convert(old, tmp_path / "back", "safetensors")
    assert uqff.verify(tmp_path / "back", original=sound("mixtral").with_suffix("")).findings == ()


def test_a_job_warns_of_what_verify_will_report(sound, tmp_path):
    bad = llama_cpp.rewrite(sound("llama"), tmp_path / "bad.gguf", lengthen_vocabulary)
    with pytest.warns(uqff.UqffWarning, match="one for each row"):
        uqff.convert(bad, tmp_path / "copy.gguf")

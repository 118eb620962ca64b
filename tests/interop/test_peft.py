"""Adapters that PEFT saved, merged by us and by PEFT."""

import copy
import json
import warnings

import numpy as np
import pytest

import uqff
from tests.interop import llama_cpp, mistral_rs
from tests.peers import need, smollm2
from tests.support import TINY, hashes, weights

pytestmark = pytest.mark.peer

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "image_size": 16,
    "patch_size": 4,
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
MODELS = {
    "llama": ("llama", SIZES | {"tie_word_embeddings": False, "attention_bias": True}),
    "tied": ("llama", SIZES | {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"vocab_size": 96, "n_embd": 32, "n_layer": 2, "n_head": 4}),
    "gemma3": ("gemma3", {"text_config": SIZES, "vision_config": VISION, "mm_tokens_per_image": 4}),
    "qwen3_moe": ("qwen3_moe", SIZES | EXPERTS | {"moe_intermediate_size": 16}),
    "mixtral": ("mixtral", SIZES | EXPERTS),
    "granitemoe": (
        "granitemoehybrid",
        SIZES | EXPERTS | {"layer_types": ["attention"] * 2, "mamba_n_heads": 4},
    ),
    "gpt_oss": ("gpt_oss", SIZES | EXPERTS | {"intermediate_size": 32}),
}
STACKS = {
    "target_modules": ["q_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
ENDS = ["embed_tokens", "lm_head"]
VARIATIONS = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "patterns": (
        "llama",
        {
            "target_modules": "all-linear",
            "rank_pattern": {"q_proj": 2, r"^model.layers.1.mlp.(up|down)_proj": 7, "proj": 9},
            "alpha_pattern": {r"layers\.0\..*": 3, "v_proj": 40},
        },
    ),
    "rsLoRA": ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 9}}),
    "DoRA": ("llama", {"target_modules": "all-linear", "use_dora": True}),
    "embeddings": ("llama", {"target_modules": ENDS}),
    "DoRA on embeddings": ("llama", {"target_modules": ENDS, "use_dora": True}),
    "modules_to_save": ("llama", {"modules_to_save": [*ENDS, "input_layernorm", "mlp"]}),
    "trained biases": ("llama", {"bias": "all"}),
    "lora_bias": ("llama", {"lora_bias": True}),
    "trained tokens": ("tied", {"trainable_token_indices": [90, 3, 41]}),
    "saved and tied": ("tied", {"modules_to_save": ENDS, "ensure_weight_tying": True}),
    "saved head of a tied model": ("tied", {"modules_to_save": ["lm_head"]}),
    "saved embedding of a tied model": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "fan_in_fan_out": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "DoRA on Conv1D": ("gpt2", {"target_modules": ["c_fc", "c_proj"], "use_dora": True}),
    "vision": ("gemma3", {"target_modules": ["q_proj", "fc1", "patch_embedding"]}),
    "DoRA on a convolution": ("gemma3", {"target_modules": ["patch_embedding"], "use_dora": True}),
    "separate experts": ("qwen3_moe", STACKS),
    "experts named as modules": ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "gate"]}),
    "numbered experts": ("mixtral", STACKS),
    "renamed stacks": ("granitemoe", STACKS),
    "transposed stacks": ("gpt_oss", STACKS),
}


@pytest.fixture(autouse=True)
def _quiet_peft():
    warnings.filterwarnings("ignore", module="peft|transformers")
    warnings.filterwarnings("ignore", ".*no tokenizer")


def save_base(folder, kind):
    torch, transformers = need("torch"), need("transformers")
    torch.manual_seed(0)
    name, sizes = MODELS[kind]
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(sizes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 50)
    model.save_pretrained(folder)
    return load(folder)


def load(folder, **options):
    return need("transformers").AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def adapt(model, folder, saving=None, **options):
    """Give a model an adapter with noise in all that training would change, and save that."""
    torch, peft = need("torch"), need("peft")
    options = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]} | options
    adapted = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) / 20)
    adapted.save_pretrained(folder, **(saving or {}))
    return adapted


def check_same_weights(folder, expected):
    found, wanted = load(folder).state_dict(), expected.state_dict()
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], rtol=2e-6, atol=1e-6, err_msg=name)


def compute_logits(model):
    with need("torch").no_grad():
        return model(need("torch").tensor([[1, 5, 90, 17, 3, 41]])).logits.numpy()


@pytest.mark.parametrize("variation", VARIATIONS)
def test_the_weights_are_those_of_merge_and_unload(tmp_path, variation):
    kind, options = VARIATIONS[variation]
    adapted = adapt(save_base(tmp_path / "base", kind), tmp_path / "lora", **options)
    uqff.convert(tmp_path / "base", tmp_path / "out", "safetensors", lora=tmp_path / "lora")
    check_same_weights(tmp_path / "out", adapted.merge_and_unload())


@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ENDS}, False),
        ({"target_modules": ENDS, "ensure_weight_tying": True}, True),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"trainable_token_indices": [90, 3]}, True),
        ({}, True),
    ],
    ids=str,
)
@pytest.mark.parametrize("vocabulary", [96, 101])
def test_a_tied_model_computes_what_it_did_in_training(tmp_path, options, stays_tied, vocabulary):
    """`merge_and_unload` is no guide here: it adds one side's change to the shared matrix."""
    base = save_base(tmp_path / "base", "tied")
    base.resize_token_embeddings(vocabulary, mean_resizing=False)
    adapted = adapt(base, tmp_path / "lora", **options)
    uqff.convert(tmp_path / "lora", tmp_path / "out", "safetensors")
    merged = load(tmp_path / "out")
    np.testing.assert_allclose(compute_logits(merged), compute_logits(adapted), atol=1e-5)
    assert (merged.config.tie_word_embeddings, merged.config.vocab_size) == (stays_tied, vocabulary)


def test_a_square_conv1d_is_known_whatever_the_config_says(tmp_path):
    base, config = save_base(tmp_path / "base", "gpt2"), tmp_path / "lora/adapter_config.json"
    adapted = adapt(base, tmp_path / "lora", target_modules=["attn.c_proj"])
    config.write_text(json.dumps(json.loads(config.read_text()) | {"fan_in_fan_out": False}))
    uqff.convert(tmp_path / "lora", tmp_path / "out", "safetensors")
    check_same_weights(tmp_path / "out", adapted.merge_and_unload())


def test_square_experts_of_an_older_peft_are_refused(tmp_path):
    base, config = save_base(tmp_path / "base", "qwen3_moe"), tmp_path / "lora/adapter_config.json"
    adapt(base, tmp_path / "lora", **STACKS)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"peft_version": "0.18.1"}))
    with pytest.raises(uqff.UnsupportedError, match="the other way round"):
        uqff.convert(tmp_path / "lora", tmp_path / "out", "safetensors")


def test_weighted_adapters_are_merged_in_turn(tmp_path):
    model, given = save_base(tmp_path / "base", "llama"), []
    for name, weight, options in [("a", 0.5, {}), ("b", -2, {"use_dora": True}), ("c", 1, {})]:
        adapted = adapt(model, tmp_path / name, **options)
        for module in adapted.modules():
            if hasattr(module, "set_scale"):
                module.set_scale("default", weight)
        model = adapted.merge_and_unload()
        given.append(f"{tmp_path / name}:{weight}")
    uqff.convert(tmp_path / "base", tmp_path / "out", "safetensors", lora=given)
    check_same_weights(tmp_path / "out", model)


def test_an_adapter_may_be_a_pickle(tmp_path):
    base = save_base(tmp_path / "base", "llama")
    adapted = adapt(base, tmp_path / "lora", {"safe_serialization": False}, target_modules=ENDS)
    assert (tmp_path / "lora/adapter_model.bin").exists()
    uqff.convert(tmp_path / "lora", tmp_path / "out", "safetensors")
    check_same_weights(tmp_path / "out", adapted.merge_and_unload())


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("IA3Config", {}, "peft_type is 'IA3'"),
        ("LoHaConfig", {"target_modules": ["q_proj"]}, "peft_type is 'LOHA'"),
        ("LoraConfig", {"init_lora_weights": "pissa"}, "trained on changed base weights"),
        ("LoraConfig", {"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
    ],
)
def test_other_kinds_are_refused_by_name(tmp_path, kind, options, cause):
    peft, base = need("peft"), save_base(tmp_path / "base", "llama")
    peft.get_peft_model(base, getattr(peft, kind)(**options)).save_pretrained(tmp_path / "lora")
    for source, lora in [("lora", []), ("base", [tmp_path / "lora"])]:
        with pytest.raises(uqff.UnsupportedError, match=cause):
            uqff.quantize(tmp_path / source, tmp_path / "out", "q8_0", lora=lora)


def test_a_model_in_memory_gives_the_files_of_a_saved_one(tmp_path):
    model = load(TINY, dtype="bfloat16")
    model.save_pretrained(tmp_path / "saved")
    uqff.convert(tmp_path / "saved", tmp_path / "from files", "safetensors")
    uqff.convert(model.state_dict(), tmp_path / "out", "safetensors", config=model.config)
    found, wanted = hashes(tmp_path / "out"), hashes(tmp_path / "from files")
    assert found == {name: wanted[name] for name in ("config.json", "model.safetensors")}
    assert weights(tmp_path / "out").keys() == weights().keys()


def test_both_runtimes_show_what_a_lora_has_learned(tmp_path, cli):
    torch, peft = need("torch"), need("peft")
    prompt, answer = "The capital of France is", " Zanzibar"
    tokenizer = need("transformers").AutoTokenizer.from_pretrained(smollm2())
    ids = tokenizer(prompt + answer + ".", return_tensors="pt").input_ids
    labels = ids.clone()
    labels[0, : len(tokenizer(prompt).input_ids)] = -100
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(load(smollm2(), dtype="float32"), config)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for _ in range(8):
        optimizer.zero_grad()
        model(ids, labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path / "lora")

    done = cli("quantize", tmp_path / "lora", "-t", "q8_0", "-o", tmp_path / "uqff", "--strict")
    assert (done.status, f"its base model, {smollm2()}" in done.err) == (0, True), done.err
    assert mistral_rs.complete(mistral_rs.load(tmp_path / "uqff"), prompt).startswith(answer)

    file = tmp_path / "model.gguf"
    done = cli("quantize", smollm2(), "--lora", tmp_path / "lora", "-t", "q8_0", "-o", file)
    assert done.status == 0, done.err
    assert llama_cpp.complete(file, prompt).startswith(answer)

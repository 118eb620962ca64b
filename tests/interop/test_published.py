"""Checkpoints as people publish them: mistral.rs must compute from our export what transformers
computes from the source, or differ just where we warn that it will."""

import contextlib
import json
import math

import numpy as np
import pytest

import uqff
from tests.interop import mistral_rs, saved_models
from tests.interop.saved_models import VOCABULARY, rope, text
from tests.peers import need, smollm2
from tests.sources.published import ROWS, edit, publish_with_spare_rows, read
from uqff.architectures.registry import ARCHITECTURES

pytestmark = pytest.mark.peer

PROMPT = "the quick brown fox jumps over the lazy dog"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 16, "long_factor": [3.0] * 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 8}
LATENT = saved_models.ROUTED_MOE | {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
}
OLD = ["rope_parameters", "hidden_act", "architectures", "num_key_value_heads", "head_dim"]

# A recipe, the keys to take out of its config, and those to put in.
REPAIRED = {
    "old llama": (
        text("Llama", num_key_value_heads=4),
        OLD,
        {"rope_scaling": {"type": "linear", "factor": 4}, "limit": [0, math.inf]},
    ),
    "dynamic rope": (text("Llama", rope(rope_type="dynamic", factor=2.0)), [], {}),
    "old yarn": (text("Mistral"), ["rope_parameters"], {"rope_theta": 300, "rope_scaling": YARN}),
    "long rope": (text("Phi3", rope(**LONG_ROPE), original_max_position_embeddings=512), [], {}),
    "first gemma": (text("Gemma"), [], {"hidden_act": "gelu", "hidden_activation": "gelu_new"}),
    "unused window": (text("Qwen3"), [], {"sliding_window": 8}),
    "latent yarn": (text("DeepseekV3", LATENT, rope(**YARN)), [], {}),
    "trained head": (text("Gemma2", tie_word_embeddings=False), ["tie_word_embeddings"], {}),
}
LOST = {
    "no rope scaling 'yarn'": text("Qwen3", rope(**YARN)),
    "ignores that head_dim": text("Llama", head_dim=64),
    "sliding_window to all blocks": text("Qwen3", WINDOW, max_window_layers=1),
    "unless v_head_dim": text("DeepseekV3", LATENT, v_head_dim=32),
}


def measure_gap(recipe, source, export):
    """Return 1 less the correlation of the two programs' scores for the next token."""
    torch, transformers = need("torch"), need("transformers")
    ids = transformers.PreTrainedTokenizerFast(tokenizer_file=str(source / "tokenizer.json"))(
        PROMPT
    )
    with torch.no_grad():
        logits = saved_models.load(recipe, source)(torch.tensor([ids.input_ids])).logits[0, -1]
    model = mistral_rs.load(export, dtype=need("mistralrs").ModelDType.F32)
    found = mistral_rs.log_probabilities(model, VOCABULARY, PROMPT)
    return 1 - np.corrcoef(found, logits.numpy())[0, 1]


def export_exactly(source, output):
    return uqff.quantize(source, output, "q8_0", pin={".": "f32"})


@pytest.mark.parametrize("name", REPAIRED)
def test_a_repaired_config_gives_the_results_of_transformers(name, tmp_path):
    (recipe, without, keys), source = REPAIRED[name], tmp_path / "source"
    saved_models.save(recipe, source)
    edit(source / "config.json", without, **keys)
    assert export_exactly(source, tmp_path / "out").repairs
    assert measure_gap(recipe, source, tmp_path / "out") < 1e-5


@pytest.mark.parametrize("cause", LOST)
def test_mistralrs_does_go_wrong_where_we_warn(cause, tmp_path):
    saved_models.save(LOST[cause], tmp_path / "source")
    with pytest.warns(uqff.UqffWarning, match=cause):
        export_exactly(tmp_path / "source", tmp_path / "out")
    gap = math.inf
    with contextlib.suppress(ValueError):  # mistral.rs fails at the first token
        gap = measure_gap(LOST[cause], tmp_path / "source", tmp_path / "out")
    assert gap > 1e-3


@pytest.mark.parametrize(
    "name", [name for name, known in ARCHITECTURES.items() if not known.towers]
)
def test_our_defaults_are_those_of_transformers(name):
    transformers = need("transformers")
    theirs = transformers.AutoConfig.for_model(name).to_dict()
    theirs |= theirs.get("rope_parameters") or {}
    # transformers sets the window to null where it is switched off, as it is by default.
    shared = [key for key in ARCHITECTURES[name].defaults if theirs.get(key) is not None]
    assert {key: ARCHITECTURES[name].defaults[key] for key in shared} == {
        key: theirs[key] for key in shared
    }


ODD_SETTINGS = {
    "eos_token": {"__type": "AddedToken", "content": "<|end|>"},
    "additional_special_tokens": [{"__type": "AddedToken", "content": "<|start|>"}],
    "added_tokens_decoder": {str(ROWS + 5): {"content": "<|start|>", "rstrip": True}},
    "sp_model_kwargs": {"alpha": 0.1},
    "model_max_length": math.inf,
}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("tokenizer_config.json", ODD_SETTINGS),
        ("added_tokens.json", {"<|start|>": ROWS, "<|end|>": ROWS + 1}),
        ("special_tokens_map.json", {"eos_token": "<|end|>", "pad_token": "<|start|>"}),
    ],
)
def test_a_prompt_has_the_tokens_that_transformers_gives_it(name, keys, tmp_path):
    source, prompt = publish_with_spare_rows(tmp_path), f"<|start|> {PROMPT}<|end|>"
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit(source / "tokenizer.json", truncation=truncation)
    edit(source / "generation_config.json", eos_token_id=[2, 9999])
    edit(source / name, **keys)
    uqff.quantize(source, tmp_path / "out", "q8_0")

    expected = need("transformers").AutoTokenizer.from_pretrained(source)(prompt).input_ids
    tokenizer = need("tokenizers").Tokenizer.from_str(
        json.dumps(read(tmp_path / "out/tokenizer.json"))
    )
    assert tokenizer.encode(prompt).ids == expected
    request = need("mistralrs").ChatCompletionRequest(
        model="default", messages=prompt, max_tokens=1, top_k=1
    )
    answer = mistral_rs.load(tmp_path / "out").send_chat_completion_request(request)
    assert answer.usage.prompt_tokens == len(expected)


def test_smollm2_saved_again_by_transformers_says_paris(tmp_path):
    transformers, source = need("transformers"), tmp_path / "source"
    transformers.AutoModelForCausalLM.from_pretrained(smollm2()).save_pretrained(source)
    transformers.AutoTokenizer.from_pretrained(smollm2()).save_pretrained(source)
    assert "rope_theta" not in read(source / "config.json")
    uqff.quantize(source, tmp_path / "out", "q4k", strict=True)
    assert uqff.verify(tmp_path / "out", quick=True).findings == ()
    assert "Paris" in mistral_rs.complete(
        mistral_rs.load(tmp_path / "out"), "The capital of France is"
    )

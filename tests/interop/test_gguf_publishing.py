"""The settings and the stop tokens of a GGUF, as llama.cpp and transformers see them."""

import json
import re
import subprocess

import pytest

import uqff
from tests.interop import llama_cpp
from tests.peers import granite, need, program
from tests.support import TINY, copy, tiny_with_tokens
from uqff.gguf_mapping import stop_tokens

pytestmark = pytest.mark.peer


def search_log(pattern, name, *arguments):
    """llama.cpp's logger may lose lines as the program ends, so it gets several tries."""
    found = set()
    for _ in range(3):
        call = [program(name), *map(str, arguments)]
        done = subprocess.run(call, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        found.update(re.findall(pattern, (done.stderr + done.stdout).decode(errors="replace")))
    return found


def list_stops(model):
    logged = search_log(r"EOG token += (\d+)", "llama-tokenize", "-m", model, "-p", "a")
    return set(map(int, logged))


def test_llama_cpp_samples_as_the_publisher_says_until_an_edit(tmp_path):
    def read_sampler():
        pattern = (
            r"(?s)repeat_penalty = ([\d.]+).*?top_k = (\d+), top_p = ([\d.]+).*? temp = ([\d.]+)"
        )
        options = ("-p", "hi", "-n", 32, "-no-cnv", "-c", 256, "-t", 1)
        (found,) = search_log(pattern, "llama-completion", "-m", model, *options)
        return list(map(float, found))

    source, model = copy(TINY, tmp_path / "source"), tmp_path / "model.gguf"
    settings = {"repetition_penalty": 1.25, "top_k": 17, "top_p": 0.6, "temperature": 0.35}
    (source / "generation_config.json").write_text(json.dumps(settings | {"do_sample": True}))
    uqff.convert(source, model)
    assert read_sampler() == [1.25, 17, 0.6, 0.35]
    uqff.edit(model, set=["general.sampling.top_k=3", "general.sampling.temp=1"])
    assert read_sampler() == [1.25, 3, 0.6, 1]


ALL_STOPS = sorted(stop_tokens._STOP_TEXTS - {"</s>"})
EXEMPTING = ("<|return|>", "<|flush|>", "<|tool_response>")


@pytest.mark.parametrize(
    "texts",
    [
        ALL_STOPS,
        [text for text in ALL_STOPS if text not in EXEMPTING],
        ["<|end|>", "<|calls|>", "<|flush|>"],
        ["<|end|>", "<|call|>", "<|flush|>"],
        ["<|end|>", "<|calls|>", "<|return|>"],
    ],
)
def test_a_checkpoint_from_a_gguf_stops_where_llama_cpp_does(texts, tmp_path):
    source = tiny_with_tokens(tmp_path / "source", "<|own_end|>", *texts)
    (source / "tokenizer_config.json").write_text('{"eos_token": "<|own_end|>"}')
    for name in ("config.json", "generation_config.json"):
        settings = json.loads((source / name).read_text())
        (source / name).write_text(json.dumps(settings | {"eos_token_id": 259}))
    uqff.convert(source, model := tmp_path / "model.gguf")
    uqff.convert(model, tmp_path / "back", "safetensors")
    config = need("transformers").GenerationConfig.from_pretrained(tmp_path / "back")
    assert set(config.eos_token_id) == list_stops(model)


def test_llama_cpp_stops_at_every_one_of_five_stop_tokens(tmp_path):
    source = tiny_with_tokens(tmp_path / "source", "<|im_end|>", "<|eot_id|>", "<|a|>", "<|b|>")
    (source / "generation_config.json").write_text('{"eos_token_id": [2, 259, 260, 261, 262]}')
    uqff.convert(source, tmp_path / "model.gguf")
    assert list_stops(tmp_path / "model.gguf") == {2, 259, 260, 261, 262}


def test_the_hub_reads_the_card(tmp_path):
    source = copy(TINY, tmp_path / "source")
    (source / "README.md").write_text("---\nlicense: mit\nlanguage: [no]\nbase_model: a/b\n---\n")
    uqff.quantize(source, tmp_path / "out", mix="Q8_0", to="gguf", card=True)
    card = need("huggingface_hub").ModelCard.load(tmp_path / "out" / "README.md").data
    assert (card.license, card.language, card.base_model) == ("mit", ["no"], ["a/b"])


def test_granite_4_in_q4_k_m_says_paris_and_tokenizes_as_the_original(tmp_path):
    uqff.quantize(granite(), model := tmp_path / "model.gguf", mix="Q4_K_M", strict=True)
    assert "Paris" in llama_cpp.complete(model, "The capital of France is")
    tokenizer = need("tokenizers").Tokenizer.from_file(str(granite() / "tokenizer.json"))
    expected = tokenizer.encode(llama_cpp.MIXED_TEXT).ids
    assert llama_cpp.token_ids(model, llama_cpp.MIXED_TEXT) == expected

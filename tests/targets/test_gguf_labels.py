"""What a GGUF carries beside its weights, and what of that survives the way through UQFF."""

import json

import pytest

import uqff
from tests.support import REAL, TINY, checkpoint, copy, f32, tiny_with_tokens, unpack

SAMPLES = REAL / "llama.cpp-9222"
CARD = """---
license: other
license_name: my-licence
language: [en, no]
base_model:
- org/Base-1B
- /home/me/run-3
---
# A model
"""


def read_keys(path, prefix=""):
    with uqff.open(path) as model:
        keys = model.metadata.items()
        return {key.removeprefix(prefix): value for key, value in keys if key.startswith(prefix)}


def convert_with(tmp_path, files, name="Tuned"):
    source = copy(TINY, tmp_path / name)
    for file, content in files.items():
        (source / file).parent.mkdir(exist_ok=True)
        (source / file).write_bytes(content if isinstance(content, bytes) else content.encode())
    uqff.convert(source, tmp_path / "model.gguf")
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("card", [CARD.encode(), CARD.replace("\n", "\r\n").encode("utf-8-sig")])
def test_the_name_the_size_and_the_card_become_keys(card, tmp_path):
    assert read_keys(convert_with(tmp_path, {"README.md": card}), "general.") == {
        "architecture": "llama",
        "type": "model",
        "name": "Tuned",
        "size_label": "870K",
        "license": "other",
        "license.name": "my-licence",
        "languages": ["en", "no"],
        "base_model.count": 1,
        "base_model.0.name": "Base-1B",
        "base_model.0.organization": "org",
        "base_model.0.repo_url": "https://huggingface.co/org/Base-1B",
        "file_type": 32,
        "quantization_version": 2,
    }


def test_a_broken_card_draws_a_warning_and_stops_nothing(tmp_path):
    with pytest.warns(uqff.UqffWarning, match=r"README\.md: its licence"):
        model = convert_with(tmp_path, {"README.md": "---\nlicense: [mit\n---\n"})
    assert "general.license" not in read_keys(model)


def test_a_name_does_not_make_llama_cpp_take_a_model_for_phi3(tmp_path):
    assert read_keys(convert_with(tmp_path, {}, "Delphi-3B"))["general.name"] == "Delphi 3B"


@pytest.mark.parametrize("imatrix", ["imatrix.gguf", "imatrix.dat"])
def test_every_key_survives_the_way_through_uqff(imatrix, tmp_path):
    source = tiny_with_tokens(tmp_path / "Tuned", "<|end|>")
    (source / "README.md").write_text(CARD)
    (source / "generation_config.json").write_text('{"temperature": 0.7, "top_k": -1}')
    first, second = tmp_path / "first.gguf", tmp_path / "second.gguf"
    uqff.quantize(source, first, mix="Q4_K_M", imatrix=SAMPLES / imatrix)
    assert read_keys(first, "quantize.imatrix.") == {
        "file": imatrix,
        "dataset": "calibration.txt",
        "entries_count": 14,
        "chunks_count": 4,
    }
    uqff.convert(first, tmp_path / "uqff", "uqff")
    uqff.convert(tmp_path / "uqff", second)
    assert second.read_bytes() == first.read_bytes()


@pytest.mark.filterwarnings("ignore:.*is quantized already")
def test_the_keys_of_an_encoding_end_with_it_and_the_others_stay(tmp_path):
    first = tmp_path / "first.gguf"
    uqff.quantize(TINY, first, mix="Q4_K_M", imatrix=SAMPLES / "imatrix.gguf", name="Mine")
    uqff.convert(first, tmp_path / "dense", "safetensors")
    uqff.convert(tmp_path / "dense", tmp_path / "decoded.gguf")
    uqff.quantize(first, tmp_path / "uqff", "q8_0")
    uqff.convert(tmp_path / "uqff", tmp_path / "through.gguf")
    uqff.quantize(first, tmp_path / "direct.gguf", "q8_0")
    for name, file_type in (("decoded", 32), ("through", 7), ("direct", 7)):
        keys = read_keys(tmp_path / f"{name}.gguf")
        assert (keys["general.name"], keys["general.file_type"]) == ("Mine", file_type)
        assert not [key for key in keys if key.startswith("quantize.")]


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        (
            {"do_sample": True, "temperature": 0.5, "top_k": 20, "repetition_penalty": 1.25},
            {"temp": 0.5, "top_k": 20, "penalty_repeat": 1.25},
        ),
        ({"do_sample": False}, {"temp": 0}),
        ({}, {}),
    ],
)
def test_sampling_settings_go_there_and_back(settings, keys, tmp_path):
    model = convert_with(tmp_path, {"generation_config.json": json.dumps(settings)})
    assert read_keys(model, "general.sampling.") == keys
    uqff.convert(model, tmp_path / "back", "safetensors")
    back = json.loads((tmp_path / "back" / "generation_config.json").read_text())
    assert {key: value for key, value in back.items() if "token" not in key} == settings


def test_a_setting_without_a_key_is_named(tmp_path):
    settings = {"num_beams": 1, "no_repeat_ngram_size": 3, "top_p": "high"}
    with pytest.warns(uqff.UqffWarning, match=r"for \['no_repeat_ngram_size', 'top_p'\]"):
        convert_with(tmp_path, {"generation_config.json": json.dumps(settings)})


def test_a_fourth_stop_token_is_named(tmp_path):
    with pytest.warns(uqff.UqffWarning, match=r"will not stop at \['<x2>'\]"):
        convert_with(tmp_path, {"generation_config.json": '{"eos_token_id": [2, 259, 260, 261]}'})


def test_templates_in_files_of_their_own_get_keys(tmp_path):
    files = {"chat_template.jinja": "{{ a }}", "additional_chat_templates/rag.jinja": "{{ b }}"}
    keys = read_keys(convert_with(tmp_path, files), "tokenizer.chat_template")
    assert keys == {"": "{{ a }}", ".rag": "{{ b }}", "s": ["rag"]}


def test_a_classifier_is_never_silently_a_text_generator(tmp_path):
    entries = unpack(TINY / "model.safetensors")[0] | {"score.weight": f32([[1] * 256])}
    named = checkpoint(tmp_path / "a", entries, architectures=["LlamaForSequenceClassification"])
    with pytest.raises(uqff.UnsupportedError, match="as a text generator"):
        uqff.convert(named, tmp_path / "a.gguf")
    with pytest.warns(uqff.UqffWarning, match=r"score\.weight.*gives no scores"):
        uqff.convert(checkpoint(tmp_path / "b", entries), tmp_path / "b.gguf")


def test_a_vision_model_is_said_to_lose_its_tower(cli, tmp_path):
    uqff.make_model(tmp_path / "source", "gemma3", hidden_size=64)
    _, out, err = cli("convert", tmp_path / "source", "-o", tmp_path / "model.gguf")
    assert "holds the text model alone" in err + out


def test_gemma3s_window_pattern_may_be_a_list(tmp_path):
    uqff.make_model(source := tmp_path / "source", "gemma3_text", hidden_size=64, layers=6)
    config = json.loads((source / "config.json").read_text())
    config["sliding_window_pattern"] = [True, True, False] * 2
    (source / "config.json").write_text(json.dumps(config))
    uqff.convert(source, tmp_path / "model.gguf")
    assert read_keys(tmp_path / "model.gguf")["gemma3.attention.sliding_window_pattern"] == 3
    uqff.quantize(source, tmp_path / "uqff", "q8_0")
    assert json.loads((tmp_path / "uqff/config.json").read_text())["sliding_window_pattern"] == 3


def test_verify_takes_every_gguf_of_a_folder(tmp_path):
    uqff.quantize(TINY, tmp_path, mix="Q4_K_M,Q8_0", to="gguf", max_shard_size="1MB")
    (tmp_path / "imatrix.gguf").write_bytes((SAMPLES / "imatrix.gguf").read_bytes())
    result = uqff.verify(tmp_path, original=TINY)
    assert (result.findings, set(result.files)) == ((), set(map(str, tmp_path.iterdir())))
    last = max(tmp_path.iterdir())
    last.write_bytes(last.read_bytes()[:-100])
    assert [finding.file for finding in uqff.verify(tmp_path).findings] == [str(last)]

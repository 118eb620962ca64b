"""Tokenizers, templates and other side files as people publish them, and in others' exports."""

import json
import math

import numpy as np
import pytest

import uqff
from tests.sources.published import (
    EMBEDDING,
    ENTRIES,
    HEAD,
    ROWS,
    edit,
    publish,
    publish_with_spare_rows,
    read,
)
from tests.support import TINY, floats, hashes

FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
TRUNCATION = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
BROKEN_TEMPLATE = "{% for message in messages %}\n{{ message.content }}{% endif %}"


def export(source, output, **options):
    return uqff.quantize(source, output, "q8_0", **options)


def list_added(folder):
    return {t["content"]: t["id"] for t in read(folder / "tokenizer.json")["added_tokens"]}


def test_clean_side_files_keep_their_bytes(tmp_path):
    assert export(TINY, tmp_path).repairs == ()
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert hashes(tmp_path)[name] == hashes(TINY)[name]


def test_truncation_and_padding_are_switched_off_and_listed(tmp_path, cli):
    source = publish(tmp_path)
    edit(source / "tokenizer.json", truncation=TRUNCATION, padding={"strategy": {"Fixed": 9}})
    status, out, _ = cli("quantize", source, "-t", "q8_0", "-o", tmp_path / "out", "--strict")
    assert status == 0
    assert "Repaired tokenizer.json: set truncation to null" in out
    assert read(tmp_path / "out/tokenizer.json") == read(TINY / "tokenizer.json")

    printed = cli("quantize", source, "-t", "q8_0", "-o", tmp_path / "more", "--json").out
    assert [repair["subject"] for repair in json.loads(printed)["repairs"]] == 2 * [
        "tokenizer.json"
    ]


DECLARATIONS = {
    "added_tokens.json": {"<|b|>": str(ROWS + 1), "<|a|>": float(ROWS)},
    "special_tokens_map.json": {"additional_special_tokens": ["<|a|>", "<|b|>"]},
    "tokenizer_config.json": {
        "added_tokens_decoder": {
            str(ROWS + 1): {"content": "<|b|>", "special": True, **FLAGS},
            str(ROWS): {"content": "<|a|>", "special": True, **FLAGS},
        }
    },
}


@pytest.mark.parametrize("name", DECLARATIONS)
def test_tokens_of_side_files_reach_both_runtimes(tmp_path, name):
    source = publish_with_spare_rows(tmp_path)
    edit(source / name, **DECLARATIONS[name])
    export(source, tmp_path / "out")
    assert list_added(tmp_path / "out") == list_added(TINY) | {"<|a|>": ROWS, "<|b|>": ROWS + 1}
    export(source, tmp_path / "out.gguf")
    with uqff.open(tmp_path / "out.gguf") as model:
        assert list(model.metadata["tokenizer.ggml.tokens"][ROWS:][:2]) == ["<|a|>", "<|b|>"]


@pytest.mark.parametrize("output", ["out", "out.gguf"])
@pytest.mark.parametrize("name", [*DECLARATIONS, "tokenizer.json"])
def test_tokens_without_a_row_are_named(tmp_path, name, output):
    source = publish(tmp_path)
    added = [*read(TINY / "tokenizer.json")["added_tokens"], {"id": ROWS, "content": "<|a|>"}]
    edit(source / name, **DECLARATIONS.get(name, {"added_tokens": added}))
    with pytest.raises(uqff.InvalidError, match=r"no rows for .*<\|a\|>"):
        export(source, tmp_path / output, strict=True)


def test_a_padding_token_without_a_row_does_no_harm(tmp_path):
    source = publish(tmp_path)
    edit(source / "tokenizer_config.json", pad_token="[PAD]")
    assert export(source, tmp_path / "out", strict=True).repairs == ()


def test_end_tokens_go_where_mistralrs_looks_for_them(tmp_path):
    source = publish(tmp_path, eos_token_id=[2, 7, 9999])
    (source / "generation_config.json").unlink()
    edit(source / "tokenizer_config.json", without=["eos_token"])
    edit(source / "special_tokens_map.json", eos_token={"content": "</s>", **FLAGS})
    export(source, tmp_path / "out")
    assert read(tmp_path / "out/generation_config.json") == {"eos_token_id": [2, 7]}
    assert read(tmp_path / "out/tokenizer_config.json")["eos_token"] == "</s>"


def repeat_key(path, key):
    value = json.dumps(read(path)[key])
    path.write_text(f'{path.read_text().rstrip()[:-1]}, "{key}": {value}}}')


@pytest.mark.parametrize("to", ["uqff", "safetensors"])
def test_the_output_is_strict_json(tmp_path, to):
    source = publish(tmp_path)
    repeat_key(source / "config.json", "hidden_size")
    edit(source / "tokenizer_config.json", model_max_length=math.inf)
    repeat_key(source / "generation_config.json", "eos_token_id")
    text = (source / "config.json").read_text()
    (source / "config.json").write_text(f'{text[:-1]}, "limit": [0.0, Infinity], "a": "Infinity"}}')
    uqff.convert(source, tmp_path / "out", to)

    config, settings = (read(tmp_path / f"out/{n}.json") for n in ("config", "tokenizer_config"))
    expected = {"uqff": ({"__float__": "Infinity"}, 10**30), "safetensors": (math.inf, math.inf)}
    assert (config["limit"][1], settings["model_max_length"]) == expected[to]
    assert config["a"] == "Infinity"
    assert read(tmp_path / "out/generation_config.json") == read(TINY / "generation_config.json")


def test_a_key_with_two_values_is_still_refused(tmp_path):
    source = publish(tmp_path)
    text = (source / "config.json").read_text()
    (source / "config.json").write_text(f'{text[:-1]}, "hidden_size": 1}}')
    with pytest.raises(uqff.MalformedError, match=r"hidden_size.*different values"):
        uqff.open(source)


@pytest.mark.parametrize("to", ["uqff", "safetensors"])
def test_templates_licences_and_named_code_come_along(tmp_path, to):
    source = publish(tmp_path, auto_map={"AutoConfig": "mine.Config", "AutoModel": "o/r--far.M"})
    edit(source / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "splitter.Fast"]})
    (source / "additional_chat_templates").mkdir()
    carried = {
        "additional_chat_templates/summary.jinja": b"{% generation %}x{% endgeneration %}",
        "LICENSE.txt": b"\xa9 in Latin-1",
        "mine.py": b"from .helper import thing\nraise SystemExit",
        "helper.py": b"from . import mine",
        "splitter.py": b"",
    }
    for name, content in (carried | {"train.py": b"", "far.py": b""}).items():
        (source / name).write_bytes(content)
    uqff.convert(source, tmp_path / "out", to, strict=True)
    assert {name: (tmp_path / "out" / name).read_bytes() for name in carried} == carried
    assert hashes(tmp_path / "out").keys().isdisjoint({"train.py", "far.py"})


@pytest.mark.parametrize("output", ["out", "out.gguf"])
def test_a_template_that_does_not_parse_is_named_by_the_job_and_by_verify(tmp_path, output):
    source = publish(tmp_path)
    (source / "chat_template.jinja").write_text(BROKEN_TEMPLATE)
    with pytest.warns(uqff.UqffWarning, match="does not parse.*line 2"):
        export(source, tmp_path / output)
    (finding,) = uqff.verify(tmp_path / output).findings
    assert "does not parse" in finding.message


def test_a_template_is_never_rendered(tmp_path):
    source = publish(tmp_path)
    (source / "chat_template.jinja").write_text("{{ 1 / 0 }}{{ x | no_such_filter }}")
    export(source, tmp_path / "out", strict=True)
    assert uqff.verify(tmp_path / "out").findings == ()


SPOILED = {
    "rope_theta": ("config.json", ["rope_theta"], {"rope_parameters": {"rope_theta": 5.0}}),
    "architectures": ("config.json", [], {"architectures": ["FSDPLlamaForCausalLM"]}),
    "Infinity": ("config.json", [], {"limit": math.inf}),
    "truncation": ("tokenizer.json", [], {"truncation": TRUNCATION}),
    "top_k": ("generation_config.json", [], {"top_k": -1}),
    "sp_model_kwargs": ("tokenizer_config.json", [], {"sp_model_kwargs": {"alpha": 0.1}}),
}


@pytest.mark.parametrize("fault", SPOILED)
def test_verify_finds_in_an_export_what_convert_then_repairs(tmp_path, fault):
    name, without, keys = SPOILED[fault]
    uqff.quantize(TINY, tmp_path / "theirs", "q4k,q8_0")
    edit(tmp_path / "theirs" / name, without, **keys)
    (finding,) = uqff.verify(tmp_path / "theirs").findings
    assert (finding.rule, finding.file) == ("engine-runs", str(tmp_path / "theirs" / name))
    assert fault in finding.message
    (repair,) = uqff.convert(tmp_path / "theirs", tmp_path / "out", "uqff", variant="q4k").repairs
    assert fault in repair.change
    assert uqff.verify(tmp_path / "out").findings == ()


def test_a_lost_template_is_found_and_restored_from_the_original(tmp_path):
    export(TINY, tmp_path / "theirs")
    edit(tmp_path / "theirs/tokenizer_config.json", without=["chat_template"])
    (finding,) = uqff.verify(tmp_path / "theirs", original=TINY).findings
    assert "chat templates ['default']" in finding.message
    uqff.convert(tmp_path / "theirs", tmp_path / "out", "uqff", original=TINY)
    assert read(tmp_path / "out/tokenizer_config.json") == read(TINY / "tokenizer_config.json")


def test_a_trained_head_that_an_export_dropped_is_restored_from_the_original(tmp_path):
    body = {name: entry for name, entry in ENTRIES.items() if name != HEAD}
    export(publish(tmp_path / "a", body, tie_word_embeddings=True), tmp_path / "theirs")
    original = publish(tmp_path / "b", tie_word_embeddings=True)
    assert not uqff.verify(tmp_path / "theirs", original=original).ok
    result = uqff.convert(tmp_path / "theirs", tmp_path / "out", "uqff", original=original)
    assert result.restored == (HEAD,)
    loaded = uqff.load(tmp_path / "out", dtype="f32")
    assert np.array_equal(loaded[HEAD], floats(ENTRIES[HEAD]))
    assert EMBEDDING in loaded

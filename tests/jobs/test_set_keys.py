"""Typed keys and chat templates, set by `edit` and by the jobs."""

import json
import struct

import pytest

import uqff
from tests.support import REAL, TINY, copy, hashes, unpack

TEMPLATE = "{% for m in messages %}\n{{ m.content }}{% endfor %}"


@pytest.fixture
def model(tmp_path):
    uqff.quantize(TINY, tmp_path / "model.gguf", "q8_0")
    return tmp_path / "model.gguf"


@pytest.fixture
def template(tmp_path):
    (tmp_path / "new.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    return tmp_path / "new.jinja"


def pack_text(text):
    return struct.pack("<Q", len(text)) + text.encode()


def list_payloads(path):
    with uqff.open(path) as opened:
        return {name: [part.tobytes() for part in t.parts.values()] for name, t in opened.items()}


@pytest.mark.parametrize(
    ("key", "value", "packed"),
    [
        ("llama.context_length", "99", struct.pack("<II", 4, 99)),
        ("llama.context_length", 99, struct.pack("<II", 4, 99)),
        ("llama.rope.scaling.factor", "2", struct.pack("<If", 6, 2)),
        ("general.sampling.top_k", "int:5", struct.pack("<Ii", 5, 5)),
        ("tokenizer.ggml.add_bos_token", "True", struct.pack("<I?", 7, True)),
        ("general.version", "2", struct.pack("<I", 8) + pack_text("2")),
        ("general.tags", '["a"]', struct.pack("<IIQ", 9, 8, 1) + pack_text("a")),
        ("general.file_type", "15", struct.pack("<II", 4, 15)),
        ("my.steps", "u64:7", struct.pack("<IQ", 10, 7)),
        ("my.note", "str:u64:7", struct.pack("<I", 8) + pack_text("u64:7")),
        ("my.rates", [0.5], struct.pack("<IIQf", 9, 6, 1, 0.5)),
    ],
)
def test_a_key_gets_its_type_from_an_edit_and_from_a_job(key, value, packed, model, tmp_path):
    before = list_payloads(model)
    assert uqff.edit(model, set={key: value}).changed
    assert not uqff.edit(model, set={key: value}).changed
    uqff.quantize(TINY, tmp_path / "set.gguf", "q8_0", set={key: value})
    for path in (model, tmp_path / "set.gguf"):
        assert pack_text(key) + packed in path.read_bytes()
        assert list_payloads(path) == before


@pytest.mark.parametrize(
    "setting",
    [
        "llama.context_length=-1",
        "llama.context_length=1.5",
        "llama.rope.freq_base=1e99",
        "llama.rope.freq_base=nan",
        "tokenizer.ggml.add_bos_token=maybe",
        "general.tags=a",
        "llama.something_new=3",
        "general.alignment=64",
        "split.count=2",
        "uqff.producer=me",
    ],
)
def test_a_wrong_setting_changes_nothing(setting, model, cli, tmp_path):
    before = hashes(tmp_path)
    assert cli("edit", model, "--set", setting).status == 2
    assert cli("convert", TINY, "-o", tmp_path / "new.gguf", "--set", setting).status == 2
    assert hashes(tmp_path) == before


def test_an_edit_and_its_undoing_give_a_real_file_back(template, tmp_path):
    folder = copy(REAL / "llama.cpp-9222", tmp_path / "parts")
    before, last_part = hashes(folder), folder / "tiny-llama-Q4_K_M-00002-of-00002.gguf"
    keys = uqff.edit(last_part, set=["tokenizer.chat_template.rag={{ a }}"]).metadata
    assert keys["tokenizer.chat_templates"] == ["rag"]
    changed = [name for name, digest in hashes(folder).items() if digest != before[name]]
    assert changed == ["tiny-llama-Q4_K_M-00001-of-00002.gguf"]
    uqff.edit(last_part, unset="tokenizer.chat_template.rag")
    assert hashes(folder) == before


def test_an_edit_warns_of_what_llama_cpp_will_refuse(model):
    with pytest.warns(uqff.UqffWarning, match="merges"):
        uqff.edit(model, unset=["tokenizer.ggml.merges"])


def test_a_ggufs_template_comes_from_a_file_that_parses(model, template, cli):
    assert cli("edit", model, "--chat-template", template).status == 0
    template.write_text("{% if %}")
    assert cli("edit", model, "--chat-template", template).status == 2
    with uqff.open(model) as opened:
        assert opened.metadata["tokenizer.chat_template"] == TEMPLATE


@pytest.mark.parametrize("given", [".", "q4k-0.uqff"])
def test_an_exports_template_is_replaced_wherever_it_stands(given, template, tmp_path):
    uqff.quantize(TINY, export := tmp_path / "export", "q4k,q8_0")
    named = [{"name": "default", "template": "old"}, {"name": "rag", "template": "kept"}]
    (export / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    (export / "chat_template.jinja").write_text("old")
    assert uqff.edit(export / given, chat_template=template).changed
    assert not uqff.edit(export / given, chat_template=template).changed
    assert (export / "chat_template.jinja").read_bytes() == TEMPLATE.encode()
    named[0]["template"] = TEMPLATE
    assert json.loads((export / "tokenizer_config.json").read_text()) == {"chat_template": named}


def test_a_key_of_an_export_is_text_and_reaches_its_gguf(tmp_path):
    uqff.quantize(TINY, tmp_path / "export", "q8_0", set=["general.license=mit"])
    assert unpack(tmp_path / "export" / "q8_0-0.uqff")[1]["general.license"] == "mit"
    uqff.convert(tmp_path / "export", tmp_path / "model.gguf")
    with uqff.open(tmp_path / "model.gguf") as opened:
        assert opened.metadata["general.license"] == "mit"
    with pytest.raises(TypeError, match="must be a string"):
        uqff.quantize(TINY, tmp_path / "other", "q8_0", set={"steps": 3})

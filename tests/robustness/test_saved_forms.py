"""Files as people really save them give the clean result."""

import codecs
import json
import os

import pytest

import uqff
from tests.support import TINY, copy, hashes

INDEX = "model.safetensors.index.json"
FORMS = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "no-final-newline": lambda text: text.rstrip().encode(),
}
JSON_FORMS = FORMS | {
    "tabs": lambda text: json.dumps(json.loads(text), indent="\t").encode(),
    "one-line": lambda text: json.dumps(json.loads(text), separators=(",", ":")).encode(),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    uqff.convert(TINY, folder / "source", "safetensors", max_shard_size="1MB")
    uqff.quantize(folder / "source", folder / "export", "q8_0")
    return folder


def resave(path, form):
    path.write_bytes(form(path.read_text("utf-8")))


@pytest.mark.parametrize("form", JSON_FORMS)
def test_config_index_and_tokenizer(clean, tmp_path, form):
    source = copy(clean / "source", tmp_path / "source")
    assert (source / INDEX).exists()
    for path in source.glob("*.json"):
        resave(path, JSON_FORMS[form])
    uqff.quantize(source, tmp_path / "export", "q8_0")
    for name, digest in hashes(clean / "export").items():
        if name.startswith(("tokenizer", "generation")):  # copied, as UTF-8 without a mark
            found, expected = (
                json.loads((f / "export" / name).read_bytes().decode()) for f in (tmp_path, clean)
            )
            assert found == expected
        else:
            assert hashes(tmp_path / "export")[name] == digest


@pytest.mark.parametrize("form", JSON_FORMS)
def test_report(clean, tmp_path, form):
    export = copy(clean / "export", tmp_path / "export")
    resave(export / "uqff_report.json", JSON_FORMS[form])
    assert uqff.verify(export, quick=True).ok


@pytest.mark.parametrize("form", FORMS)
def test_topology(tmp_path, form):
    (tmp_path / "t.yml").write_bytes(FORMS[form]("# größer\n1:\n      isq: Q8_0\n"))
    result = uqff.quantize(TINY, tmp_path / "out", "q4k", topology=tmp_path / "t.yml", dry_run=True)
    assert {layer.type for layer in result.layers if ".1." in layer.name} == {"q8_0"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b'{"name": "caf\xe9"}', "save it as UTF-8"),
        ("config.json", b'{"a": 1,}', "not valid JSON.*line 1"),
        ("config.json", b'{"a": 1, "a": 2}', "'a' appears more than once"),
        ("config.json", b"[]", "not a JSON object"),
        ("config.json", b'{"a":' * 70 + b"1" + b"}" * 70, "nested"),
        ("config.json", b"[" * 100_000, "nested"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.json", b'{"model": {"voc', "not valid JSON"),
        ("tokenizer_config.json", b"<html>", "web page"),
        ("chat_template.jinja", b"caf\xe9 ", "save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_form_that_cannot_be_read_is_named(tmp_path, name, content, message):
    (copy(TINY, tmp_path / "source") / name).write_bytes(content)
    with pytest.raises(uqff.UqffError, match=f"{name}: .*{message}"):
        uqff.quantize(tmp_path / "source", tmp_path / "out", "q8_0")


def test_a_read_only_hub_cache_of_links_under_an_odd_path(clean, tmp_path):
    cache = tmp_path / "мои модели [1] 模型 %20#?"
    blobs, snapshot = copy(clean / "source", cache / "blobs"), cache / "snapshots/main"
    snapshot.mkdir(parents=True)
    for number, path in enumerate(list(blobs.iterdir())):
        path.rename(blobs / str(number)).chmod(0o444)
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    (snapshot / "._model.safetensors").write_bytes(b"what macOS leaves on other file systems")
    snapshot.chmod(0o555)
    before = os.stat(snapshot).st_mtime_ns
    for number, source in enumerate([snapshot, next(snapshot.glob("model-00002*"))]):
        uqff.quantize(source, cache / f"out {number}", "q8_0")
        assert hashes(cache / f"out {number}") == hashes(clean / "export")
    assert os.stat(snapshot).st_mtime_ns == before
    snapshot.chmod(0o755)


def test_a_chat_template_is_copied_and_never_rendered(tmp_path):
    template = "{{ 6 * 7 }} {% for x in range(10**12) %}{% endfor %}\r\n"
    (copy(TINY, tmp_path / "source") / "chat_template.jinja").write_bytes(template.encode())
    uqff.quantize(tmp_path / "source", tmp_path / "out", "q8_0")
    assert (tmp_path / "out/chat_template.jinja").read_bytes() == template.encode()

"""What the command line takes a source for. Nothing here reaches a network."""

import subprocess
import sys

import pytest

from tests.support import TINY
from uqff.cli.options import resolve_source


@pytest.mark.parametrize("name", ["org/name", "Org-1/name.v2@refs/pr/3"])
def test_a_bare_name_is_on_the_hub_unless_its_folder_exists(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    assert resolve_source(name) == f"hf://{name}"
    assert "Hugging Face Hub" in capsys.readouterr().err
    (tmp_path / name.partition("/")[0]).mkdir()
    assert resolve_source(name) == name
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "path", ["models/foo.safetensors", "models/a.GGUF", "./org/name", "a/b/c", "name", "org/name/"]
)
def test_a_mistyped_path_is_one_line(tmp_path, monkeypatch, cli, path):
    monkeypatch.chdir(tmp_path)
    assert cli("inspect", path) == (1, "", f"error: {path}: no such file or folder\n")


def test_a_file_url_is_a_local_path(cli):
    assert cli("inspect", TINY.as_uri(), "--json") == cli("inspect", TINY, "--json")


def test_a_url_is_no_output(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    status, _, err = cli("quantize", TINY, "-t", "q8_0", "-o", "memory://bucket/out")
    assert (status, "not a URL" in err, list(tmp_path.iterdir())) == (2, True, [])


def test_a_missing_extra_is_named(monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "fsspec.core", None)
    status, _, err = cli("inspect", "memory://model")
    assert (status, "'.[remote]'" in err) == (1, True)


def test_a_local_path_opens_no_socket(tmp_path):
    script = """
import sys
events = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and events.append(event))
from uqff.cli import run
assert run(["quantize", sys.argv[1], "-t", "q8_0", "-o", sys.argv[2]]) == 0
assert run(["inspect", sys.argv[2]]) == 0
assert not events, events
assert not {"fsspec", "huggingface_hub", "requests", "ray"} & set(sys.modules)
import socket
socket.socket().close()
assert events
"""
    subprocess.run(
        [sys.executable, "-c", script, TINY, tmp_path / "out"], check=True, capture_output=True
    )

"""What is refused before Ray is touched. The real cluster is in tests/interop/test_ray.py."""

import io
import sys
from types import SimpleNamespace

import pytest

import uqff
from tests.support import TINY


@pytest.fixture(autouse=True)
def _no_ray(monkeypatch):
    # Then not even a broken guard can start a cluster.
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.mark.parametrize(
    "address", ["local", "", "local://", "local://x:1", "head", "head:99999", "auto"]
)
def test_an_address_that_names_no_cluster_is_a_wrong_call(tmp_path, monkeypatch, cli, address):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    status, _, err = cli("quantize", TINY, "-t", "q8_0", "-o", tmp_path / "out", "--ray", address)
    assert (status, "takes a running cluster" in err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize("wrap", [bytes, io.BytesIO])
def test_bytes_and_file_objects_cannot_go_to_ray(tmp_path, wrap):
    source = wrap((TINY / "model.safetensors").read_bytes())
    with pytest.raises(ValueError, match="not bytes or file objects"):
        uqff.convert(source, tmp_path / "out.safetensors", ray="auto")
    assert not list(tmp_path.iterdir())


def test_the_missing_extra_is_named(tmp_path, cli):
    status, _, err = cli("quantize", TINY, "-t", "q8_0", "-o", tmp_path / "out", "--ray", "auto")
    assert (status, "'.[ray]'" in err, list(tmp_path.iterdir())) == (1, True, [])


def test_a_host_name_that_cannot_be_encoded_is_one_line(tmp_path, monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: False))
    # Python refuses the empty label between the dots before it looks anything up.
    status, _, err = cli("quantize", TINY, "-t", "q8_0", "-o", tmp_path / "out", "--ray", "a..b:1")
    assert status == 1
    assert "error: a..b:1: no Ray cluster can be joined here" in err

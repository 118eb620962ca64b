"""What a job's checks of its source cost over a network."""

import pytest

import uqff
from tests.interop.server import serving
from tests.peers import need
from tests.support import TINY, flip, hashes
from uqff.storage import cache

pytestmark = pytest.mark.peer


@pytest.fixture
def server():
    need("requests")
    with serving() as running:
        yield running


def test_the_fingerprint_costs_at_most_one_small_request_for_each_tensor(
    server, tmp_path, monkeypatch
):
    monkeypatch.setattr(cache, "CACHE_NBYTES", 1)  # as for a model that is far larger than it
    url, tensor_count = server.add("/m", TINY), 21
    uqff.quantize(url, tmp_path / "far", "q4k,q8_0", dry_run=True)
    assert not [exchange for exchange in server.log if len(exchange.body) == 128]
    uqff.quantize(url, tmp_path / "far", "q4k,q8_0")
    assert 0 < sum(len(exchange.body) == 128 for exchange in server.log) <= tensor_count
    uqff.quantize(TINY, tmp_path / "near", "q4k,q8_0")
    assert hashes(tmp_path / "far") == hashes(tmp_path / "near")


def test_a_strict_job_checks_the_digests_of_a_remote_source(server, tmp_path):
    uqff.convert(TINY, tmp_path / "source", "safetensors")
    flip(tmp_path / "source", "lm_head.weight")
    url = server.add("/m", tmp_path / "source")
    with pytest.raises(uqff.InvalidError, match=r"lm_head\.weight.*differ from their digests"):
        uqff.quantize(url, tmp_path / "out", "q8_0", strict=True)

"""The digests that a job puts into its output, whichever way each of them is computed."""

import hashlib
import json

import pytest

import uqff
from tests.support import TINY
from uqff.execution import fill


@pytest.mark.parametrize("type", ["q4k", "afq4", "hqq4"])
@pytest.mark.parametrize("unit", [1 << 20, 8192])
def test_every_digest_is_that_of_the_bytes_in_the_file(tmp_path, monkeypatch, type, unit):
    """Constants are hashed from the plan, entries of one unit from memory, and others read back."""
    read_back, real = [], fill.hash_staged_range
    monkeypatch.setattr("uqff.core.view.UNIT", unit)
    monkeypatch.setattr(
        fill, "hash_staged_range", lambda *place: read_back.append(place) or real(*place)
    )
    uqff.quantize(TINY, tmp_path, type, threads=2)

    content = (tmp_path / f"{type}-0.uqff").read_bytes()
    payload_offset = 8 + int.from_bytes(content[:8], "little")
    header, payloads = json.loads(content[8:payload_offset]), content[payload_offset:]
    digests = json.loads(header.pop("__metadata__")["uqff.digests"])
    assert digests == {
        name: hashlib.sha256(payloads[slice(*entry["data_offsets"])]).hexdigest()
        for name, entry in header.items()
    }
    if type != "hqq4":  # Its units write each lane apart.
        assert bool(read_back) == (unit == 8192)

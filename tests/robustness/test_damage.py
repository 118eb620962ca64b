"""A quick, seeded part of what `fuzz/` does at length.

A target raises if damaged input ends in anything but a result or a `UqffError`.
"""

import random

import pytest

from fuzz.damage import damaged, small_files
from fuzz.mutate import mutate_json
from fuzz.targets import targets


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return small_files(tmp_path_factory.mktemp("small"))


@pytest.mark.parametrize(
    "format", ["safetensors", "dcp", "uqff-0", "uqff-1", "gguf", "records", "imatrix"]
)
def test_every_truncation_and_every_changed_byte(files, format):
    target, content = files[format]
    assert target.attempt(content)
    accepted = [data for data in damaged(content, [0x01, 0x80]) if target.attempt(data)]
    # Only GGUF ends in padding, which may be cut without loss.
    assert min(map(len, accepted)) > len(content) - (32 if format == "gguf" else 1)


@pytest.mark.parametrize(
    "name",
    ["records", "safetensors", "gguf", "pytorch", "pickle", "imatrix", "indexes", "decoders"],
)
def test_seeded_changes(name, tmp_path):
    target, chance = targets(tmp_path)[name], random.Random(0)
    seeds, outcomes = target.seeds(), []
    for _ in range({"indexes": 60, "pytorch": 40, "pickle": 80}.get(name, 300)):
        data = chance.choice(seeds) or b"\0"
        at = chance.randrange(len(data))
        changed = mutate_json(data, chance) or data[:at] + chance.randbytes(1) + data[at + 1 :]
        outcomes.append(target.attempt(changed))
    assert any(outcomes)

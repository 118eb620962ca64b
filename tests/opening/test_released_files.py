"""Every format that a released version of this package wrote still opens whole.

The files are never regenerated (see fixtures/README.md). The expected values are read by hand from
the checkpoint that they were made from, so nothing here depends on today's writers or generator.
"""

import json
from typing import NamedTuple

import pytest

import uqff
from tests.support import FIXTURES, relative_rmse, unpack, weights

RELEASED = FIXTURES / "released/f783166"
SOURCE = RELEASED / "source"

PRODUCER = {"uqff.producer": "uqff 0.1.0"}
# Rounding to 8 bits, in steps of 1/127 of a block's peak, moves normal values by about 0.6%.
EIGHT_BIT_ERROR = 0.007


class Written(NamedTuple):
    """What the released version was asked to write, and the metadata that it added."""

    format: str
    version: tuple[int, int, int] | None
    type: str
    metadata: dict[str, str]


WRITTEN = {
    "single": Written("safetensors", None, "bf16", PRODUCER | {"format": "pt"}),
    "sharded": Written("safetensors", None, "bf16", PRODUCER | {"format": "pt"}),
    "distributed": Written("dcp", None, "bf16", {"DCP_VERSION": "1.0", "format": "pt"}),
    "uqff-0.1.2": Written("uqff", (0, 1, 2), "q8_0", {}),
    "uqff-0.1.3": Written("uqff", (0, 1, 3), "afq8", {}),
    "uqff-0.2.0": Written("uqff", (0, 2, 0), "f8q8", {}),
    "uqff-1.2": Written(
        "uqff", (1, 2, 0), "q8_0", PRODUCER | {"uqff.version": "1.2.0", "uqff.shard_count": "1"}
    ),
    "gguf-3": Written("gguf", None, "q8_0", PRODUCER | {"general.architecture": "llama"}),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_every_tensor_has_the_values_of_the_source(name):
    expected = weights(SOURCE)
    with uqff.open(RELEASED / name, layout="hf") as model:
        assert sorted(model) == sorted(expected)
        assert model["model.layers.0.mlp.down_proj.weight"].type == WRITTEN[name].type
        for key, tensor in model.items():
            was_quantized = WRITTEN[name].type != "bf16" and len(tensor.shape) == 2
            allowed = EIGHT_BIT_ERROR if was_quantized else 0
            assert relative_rmse(tensor.numpy("f32"), expected[key]) <= allowed, key


@pytest.mark.parametrize("name", WRITTEN)
def test_the_format_and_the_metadata_are_there(name):
    written = WRITTEN[name]
    with uqff.open(RELEASED / name) as model:
        assert (model.format, model.version) == (written.format, written.version)
        assert {key: model.metadata.get(key) for key in written.metadata} == written.metadata


@pytest.mark.parametrize("name", WRITTEN)
def test_the_config_is_the_sources(name):
    expected = json.loads((SOURCE / "config.json").read_text())
    if WRITTEN[name].format == "gguf":
        del expected["torch_dtype"]  # GGUF has no key for it.
    with uqff.open(RELEASED / name, layout="hf") as model:
        assert {key: model.config.get(key) for key in expected} == expected


@pytest.mark.parametrize("name", WRITTEN)
def test_verify_finds_no_error(name):
    result = uqff.verify(RELEASED / name, original=SOURCE)
    assert [finding for finding in result.findings if finding.severity == "error"] == []
    assert result.tensors == len(weights(SOURCE))


@pytest.mark.parametrize("name", ["single", "sharded", "uqff-1.2"])
def test_verify_still_checks_the_digest_of_every_entry(name):
    folder = RELEASED / name
    files = [*folder.glob("*.safetensors"), *folder.glob("*.uqff")]
    assert uqff.verify(folder).digests == sum(len(unpack(file)[0]) for file in files) > 0

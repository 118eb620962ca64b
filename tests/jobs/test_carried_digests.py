import pytest

import uqff
from tests.support import TINY

NAME = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("format", ["uqff", "safetensors"])
def test_a_conversion_does_not_pass_over_a_flipped_bit(tmp_path, format):
    source = tmp_path / "source"
    uqff.quantize(TINY, source, "q4k") if format == "uqff" else uqff.convert(TINY, source, format)
    uqff.convert(source, tmp_path / "sound", format, max_shard_size="300KB")
    with uqff.open(source) as model, open(model[NAME].file, "r+b") as file:
        file.seek(model[NAME].offset + 100)
        flipped = bytes([file.read(1)[0] ^ 1])
        file.seek(-1, 1)
        file.write(flipped)
    with pytest.warns(uqff.UqffWarning, match=rf"\['{NAME}'\] differ from their digests"):
        uqff.convert(source, tmp_path / "damaged", format, max_shard_size="300KB")

"""Writes files of every kind and prints their hashes.

scripts/big-endian.sh compares those between two machines.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import uqff
from tests.support import REAL, TINY, hashes
from uqff.quant.dtypes import DTYPES
from uqff.quant.types import TYPES
from uqff.safetensors.numpy import save_file


def write_everything(folder):
    ramp = np.arange(1, 25, dtype=np.float32).reshape(4, 6) / 4
    arrays = {name: ramp.astype(dtype.numpy).T for name, dtype in DTYPES.items()}
    save_file(arrays, folder / "drop-in.safetensors", {"b": "1", "a": "2"})
    uqff.edit(folder / "drop-in.safetensors", set={"c": "3"})
    with uqff.Writer(folder / "streamed.safetensors", max_shard_size=500) as writer:
        for name, array in arrays.items():
            writer.add_chunks(name, array.shape, array.dtype, [array[:2], array[2:]])

    weight = uqff.open(TINY)["model.layers.0.self_attn.k_proj.weight"].numpy("f32")
    layers = {f"{name}.weight": uqff.encode(weight, name) for name in TYPES}
    uqff.save(folder / "encoded.uqff", layers)
    for dtype in ("f32", "f16", "bf16"):
        uqff.convert(folder / "encoded.uqff", folder / f"decoded-{dtype}.safetensors", dtype=dtype)
    with (folder / "records").open("wb") as stream:
        uqff.records.write_tensor(stream, arrays["bf16"])
        for name in ("q4k", "hqq4", "fp8", "afq4"):
            uqff.records.write_layer(stream, layers[f"{name}.weight"], weight[:, 0])

    for rank in range(2):
        uqff.save_dcp(
            folder / "ranks",
            {"w": (arrays["bf16"][:, 2 * rank :][:, :2], (0, 2 * rank))},
            rank=rank,
        )
    uqff.convert(folder / "ranks", folder / "joined.safetensors", dtype="f32")
    uqff.quantize(TINY, folder / "quantized", "q8_0")
    uqff.convert(folder / "quantized", folder / "converted.gguf")
    uqff.convert(folder / "converted.gguf", folder / "from-gguf", "safetensors")
    uqff.convert(REAL / "mistralrs-0.6.0/afq3", folder / "upgraded", "uqff")


if __name__ == "__main__":
    warnings.simplefilter("ignore", uqff.UqffWarning)
    with tempfile.TemporaryDirectory() as name:
        write_everything(Path(name))
        sys.stdout.writelines(f"{digest}  {file}\n" for file, digest in hashes(name).items())

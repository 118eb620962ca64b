"""Measure the encoders' speed and error with an importance matrix, on one thread, beside ggml's.

    python -m benchmarks.weighted --work DIR [TYPE]...

The weights are four `down_proj` matrices of SmolLM2, as float32. Both sides get the same importance
matrix, which `llama-imatrix` makes and the work folder keeps. ggml decodes the blocks of both. The
exit status is 1 if a goal is missed.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import GGUFReader

import uqff
from benchmarks import _ggml
from benchmarks.common import make_once, race, run_program, smollm2
from benchmarks.texts import make_calibration_text
from uqff.quant import kernels
from uqff.quant.codec import MAIN
from uqff.quant.dtypes import F32, to_bytes
from uqff.quant.types import ENCODED_TYPES
from uqff.storage.buffers import Array

LAYERS = (2, 10, 19, 28)
GOALS = {"q2k": 35, "q3k": 14, "q4k": 30, "q5k": 30, "q6k": 12}
GOALS |= {"q4_0": 10, "q4_1": 30, "q5_0": 10, "q5_1": 30, "iq4_nl": 10, "iq4_xs": 10}
"""How many times as fast as ggml each encoder should be, with an error that is no larger."""


class Matrix(NamedTuple):
    weight: Array
    importance: Array


def _make_imatrix(path: Path) -> None:
    model, text = path.with_name("dense.gguf"), path.with_name("calibration.txt")
    uqff.convert(smollm2(), model, to="gguf", force=True)
    text.write_text(make_calibration_text(), "utf-8")
    options = "-c", 512, "--chunks", 8, "--no-ppl"
    run_program("llama-imatrix", "-m", model, "-f", text, "-o", path, *options)
    model.unlink()


def load_matrices(work: Path) -> list[Matrix]:
    imatrix = GGUFReader(make_once(work / "imatrix-4096.gguf", _make_imatrix))
    entries = {tensor.name: tensor.data.reshape(-1) for tensor in imatrix.tensors}
    matrices = []
    with uqff.open(smollm2()) as model:
        for layer in LAYERS:
            weight = model[f"model.layers.{layer}.mlp.down_proj.weight"].numpy("f32")
            name = f"blk.{layer}.ffn_down.weight"
            matrices.append(Matrix(weight, entries[f"{name}.in_sum2"] / entries[f"{name}.counts"]))
    return matrices


def _encode(name: str, matrices: list[Matrix]) -> list[Array]:
    codec = ENCODED_TYPES[name]
    return [
        codec.encode(to_bytes(weight), F32, importance=importance)[MAIN]
        for weight, importance in matrices
    ]


def _encode_with_ggml(ggml: _ggml.Library, name: str, matrices: list[Matrix]) -> list[Array]:
    return [ggml.quantize(name, *matrix) for matrix in matrices]


def _measure_errors(
    ggml: _ggml.Library, name: str, matrices: list[Matrix], encoded: list[Array]
) -> Array:
    """Return each matrix's RMSE, with its columns weighted by their importance."""
    errors = []
    for (weight, importance), blocks in zip(matrices, encoded, strict=True):
        misses = ggml.dequantize(name, blocks, weight.shape).astype(np.float64) - weight
        errors.append(np.sqrt(np.mean(misses**2 * importance)))
    return np.array(errors)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="*", default=list(GOALS), help="by default all")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=5, help="the best of so many times counts")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    ggml, matrices = _ggml.Library(), load_matrices(arguments.work)
    millions = sum(matrix.weight.size for matrix in matrices) / 1e6

    print(f"Kernels: {kernels.choose_variant()}. Speeds in million weights a second.\n")
    print("| Type | uqff | ggml | Times (goal) | Error against ggml's: mean | worst matrix |")
    print("|---" * 6 + "|")
    missed = []
    for name in arguments.types:
        encoders = (
            partial(_encode, name, matrices),
            partial(_encode_with_ggml, ggml, name, matrices),
        )
        ours, theirs = (millions / seconds for seconds in race(arguments.rounds, *encoders))
        errors = np.divide(*(_measure_errors(ggml, name, matrices, run()) for run in encoders))
        print(
            f"| {name} | {ours:.0f} | {theirs:.1f} | {ours / theirs:.1f} ({GOALS[name]}) "
            f"| {errors.mean():.3f} | {errors.max():.3f} |",
            flush=True,
        )
        if ours / theirs < GOALS[name] or errors.mean() > 1:
            missed.append(name)
    print("\nMissed:", ", ".join(missed) or "nothing")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())

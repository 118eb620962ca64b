"""Deep `verify` beside `hashlib.file_digest` with SHA-256, on files in the page cache.

    python -m benchmarks.verify [--gigabytes 1] [--types bf16,q4k] [--folder DIR]

Both sides are whole processes, run in turns, and each time is the best of the repeats. The UQFF
exports carry digests, so `verify` hashes every byte as well as checking it. Peak memory is shown at
a quarter of the size too.
"""

import argparse
import math
import shutil
import sys
import tempfile
from pathlib import Path

import uqff
from benchmarks.common import measure
from uqff.quant.types import TYPES

_HIDDEN, _INNER = 2048, 8192
_BLOCK_VALUES = 3 * _HIDDEN * (_HIDDEN + _INNER)
_HASH = """
import hashlib, sys
for name in sys.argv[1:]:
    with open(name, "rb") as file:
        hashlib.file_digest(file, "sha256")
"""


def make(folder: Path, type: str, nbytes: float) -> list[Path]:
    """Write a model of at least this size, and return the files that hold its tensors."""
    parts = (
        TYPES[type].parts((_BLOCK_VALUES // _HIDDEN, _HIDDEN)).values() if type in TYPES else None
    )
    layers = math.ceil(
        nbytes / (sum(part.nbytes for part in parts) if parts else 2 * _BLOCK_VALUES)
    )
    uqff.make_model(
        folder,
        format="uqff" if type in TYPES else "safetensors",
        type=type,
        hidden_size=_HIDDEN,
        intermediate_size=_INNER,
        layers=layers,
    )
    return [path for path in folder.iterdir() if path.suffix in (".uqff", ".safetensors")]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument(
        "--types", default="bf16,q8_0,q4k,afq4", help="bf16 or f16 stands for safetensors"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where to put the models")
    options = parser.parse_args()
    print(
        "| Type | GB | SHA-256 s | verify s | Ratio | One thread s | Ratio "
        "| Peak MiB | At a quarter the size |"
    )
    print("|---|" + "--:|" * 8)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        model = Path(scratch) / "model"
        verify = [sys.executable, "-m", "uqff", "verify", model]
        for type in options.types.split(","):
            make(model, type, options.gigabytes * 1e9 / 4)
            small = measure(verify)
            shutil.rmtree(model)
            files = make(model, type, options.gigabytes * 1e9)
            commands = [[sys.executable, "-c", _HASH, *files], verify, [*verify, "--threads", 1]]
            rounds = [[measure(command) for command in commands] for _ in range(options.repeats)]
            hashing, ours, alone = (
                min(run.seconds for run in runs) for runs in zip(*rounds, strict=True)
            )
            figures = [
                sum(file.stat().st_size for file in files) / 1e9,
                hashing,
                ours,
                ours / hashing,
            ]
            cells = [f"{figure:.2f}" for figure in (*figures, alone, alone / hashing)]
            peaks = f"{max(runs[1].peak_mib for runs in rounds):.0f} | {small.peak_mib:.0f}"
            print(f"| {type} | {' | '.join(cells)} | {peaks} |", flush=True)
            shutil.rmtree(model)


if __name__ == "__main__":
    main()

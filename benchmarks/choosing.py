"""Time the choice of types for a size, and the whole job beside llama-quantize's Q4_K_M.

    python -m benchmarks.choosing [--gigabytes 1] [--threads 2] [--folder DIR]

The model is a generated BF16 Llama. Both sides get the same importance matrix. It is made from a
few tokens, since their number does not bear on these times. A dry run does all the choosing.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import uqff
from benchmarks.common import measure

_HIDDEN_SIZE = 1024
_BLOCK_NBYTES = 2 * 15 * _HIDDEN_SIZE**2


def _compare(scratch: Path, gigabytes: float, threads: int) -> None:
    source, dense, imatrix = scratch / "source", scratch / "bf16.gguf", scratch / "imatrix.gguf"
    layers = math.ceil(gigabytes * 1e9 / _BLOCK_NBYTES)
    uqff.make_model(
        source, hidden_size=_HIDDEN_SIZE, intermediate_size=4 * _HIDDEN_SIZE, layers=layers
    )
    uqff.convert(source, dense)
    uqff.calibrate(source, imatrix, tokens=32, threads=threads)

    peer = scratch / "peer.gguf"
    runs = {
        "llama-quantize": measure(
            ["llama-quantize", "--imatrix", imatrix, dense, peer, "Q4_K_M", threads]
        )
    }
    job = [sys.executable, "-m", "uqff", "quantize", source, "-o", scratch / "ours.gguf"]
    job += ["--size", peer.stat().st_size, "--imatrix", imatrix, "--threads", threads]
    runs |= {"choosing": measure([*job, "--dry-run"]), "choosing and writing": measure(job)}
    print(f"{dense.stat().st_size / 1e9:.2f} GB of BF16 on {threads} threads")
    for name, run in runs.items():
        print(
            f"{name}: {run.seconds:.1f} s, {run.cpu_seconds:.1f} s of CPU time, "
            f"{run.peak_mib:.0f} MiB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--folder", type=Path, help="where to put the temporary files")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        _compare(Path(scratch), options.gigabytes, options.threads)


if __name__ == "__main__":
    main()

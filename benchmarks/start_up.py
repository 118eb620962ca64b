"""Time short commands as whole processes, beside one that only imports numpy.

    python -m benchmarks.start_up

The commands run in turns, and the best of 15 runs counts.
"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import TINY_LLAMA, compile_package, run_program, smollm2

ROUNDS = 15
BASELINE = "import numpy"


def list_commands(output: Path) -> dict[str, tuple[object, ...]]:
    uqff, quantize = ("-m", "uqff"), ("quantize", TINY_LLAMA, "-t", "q4k", "-o", output)
    return {
        BASELINE: ("-c", BASELINE),
        "uqff --help": (*uqff, "--help"),
        "uqff inspect of the tiny Llama": (*uqff, "inspect", TINY_LLAMA),
        "uqff inspect of SmolLM2": (*uqff, "inspect", smollm2()),
        "uqff quantize of the tiny Llama": (*uqff, *quantize),
    }


def main() -> None:
    compile_package()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as our command sets it, which speeds numpy up
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output")
        commands = list_commands(output)
        best = dict.fromkeys(commands, float("inf"))
        for _ in range(ROUNDS):
            for label, arguments in commands.items():
                start = time.perf_counter()
                run_program(sys.executable, *arguments)
                best[label] = min(best[label], time.perf_counter() - start)
            shutil.rmtree(output)
    for label, seconds in best.items():
        print(f"{label}: {seconds:.3f} s, {seconds / best[BASELINE]:.2f} times")


if __name__ == "__main__":
    main()

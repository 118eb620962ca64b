"""What the benchmarks share: a real model, and a way to time a whole process."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


def smollm2() -> Path:
    """The folder that the variable SMOLLM2 names, else the Hub's copy of SmolLM2-135M-Instruct."""
    if folder := os.environ.get("SMOLLM2"):
        return Path(folder)
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mib: float


# A child inherits its parent's peak RSS as a floor, so the measured command is started by a small
# process of its own.
_LAUNCHER = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def measure(command: Sequence[object], env: Mapping[str, str] | None = None) -> Run:
    """Run a command to its end, and return its wall time and peak RSS."""
    start = time.perf_counter()
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    done = subprocess.run(
        launch, env={**os.environ, **(env or {})}, capture_output=True, text=True, check=False
    )
    seconds = time.perf_counter() - start
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
    return Run(seconds, int(done.stdout) / 1024)

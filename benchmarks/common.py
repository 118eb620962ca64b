"""What the benchmarks share: real models, and ways to run and time a whole process."""

import compileall
import functools
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_PROJECT = Path(__file__).parents[1]
TINY_LLAMA = _PROJECT / "fixtures" / "tiny-llama"


def smollm2() -> Path:
    """The folder that the variable SMOLLM2 names, else the Hub's copy of SmolLM2-135M-Instruct."""
    return _find_model("SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")


def granite() -> Path:
    """The folder that the variable GRANITE names, else the Hub's copy of granite-4.0-350m."""
    return _find_model("GRANITE", "ibm-granite/granite-4.0-350m")


def _find_model(variable: str, repository: str) -> Path:
    if folder := os.environ.get(variable):
        return Path(folder)
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(repository, allow_patterns=patterns))


def run_program(*command: object) -> str:
    """Run a command to its end, and return what it printed to standard output."""
    done = subprocess.run(
        list(map(str, command)),
        env={"RUST_LOG": "off", "HF_HUB_OFFLINE": "1", **os.environ},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def make_once(path: Path, make: Callable[[Path], object]) -> Path:
    """Have `make` write a file or folder, unless an earlier run finished it."""
    if not path.exists():
        print(f"making {path.name}", file=sys.stderr)
        make(partial := path.with_stem(f"{path.stem}-partial"))
        partial.rename(path)
    return path


def race(rounds: int, *runners: Callable[[], object]) -> list[float]:
    """Run the functions in turns, and return the least CPU time of each."""
    best = [float("inf")] * len(runners)
    for _ in range(rounds):
        for index, run in enumerate(runners):
            start = time.thread_time()
            run()
            best[index] = min(best[index], time.thread_time() - start)
    return best


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mib: float
    cpu_seconds: float = math.nan  # unknown for figures that are put together from several runs


# A child inherits its parent's peak RSS as a floor, so the measured command is started by a small
# process of its own.
_LAUNCHER = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(usage.ru_maxrss, usage.ru_utime + usage.ru_stime)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@functools.cache
def compile_package() -> None:
    """Give a checkout the bytecode that an installed package has, whatever the environment says."""
    compileall.compile_dir(_PROJECT / "uqff", quiet=1)


def measure(command: Sequence[object], env: Mapping[str, str] | None = None) -> Run:
    """Run a command to its end, and return its wall time, peak RSS and CPU time."""
    compile_package()
    start = time.perf_counter()
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    done = subprocess.run(
        launch, env={**os.environ, **(env or {})}, capture_output=True, text=True, check=False
    )
    seconds = time.perf_counter() - start
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
    peak_kib, cpu_seconds = map(float, done.stdout.split())
    return Run(seconds, peak_kib / 1024, cpu_seconds)

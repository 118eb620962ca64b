"""Quantize a Llama that torch.save wrote, beside the same weights as safetensors.

torch makes the file. It cannot be imported in the processes that are measured.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import uqff
from benchmarks.common import Run, measure, run_program

_HIDDEN_SIZE, _INTERMEDIATE_SIZE, _VOCABULARY = 2048, 8192, 32_000
_BLOCK_NBYTES = 2 * _HIDDEN_SIZE * (3 * _HIDDEN_SIZE + 3 * _INTERMEDIATE_SIZE)

_SAVE_SCRIPT = """
import sys, torch
from safetensors.torch import load_file
torch.save({name: tensor.clone() for name, tensor in load_file(sys.argv[1]).items()}, sys.argv[2])
"""
_UQFF_SCRIPT = """
import runpy, sys
sys.modules["torch"] = None
runpy.run_module("uqff", run_name="__main__")
"""


def _make_sources(plain: Path, pickled: Path, nbytes: float) -> None:
    uqff.make_model(
        plain,
        hidden_size=_HIDDEN_SIZE,
        intermediate_size=_INTERMEDIATE_SIZE,
        layers=max(1, round(nbytes / _BLOCK_NBYTES) - 2),  # The head and embedding make two more.
        vocab_size=_VOCABULARY,
        heads=16,
    )
    shutil.copytree(plain, pickled, ignore=shutil.ignore_patterns("*.safetensors"))
    files = plain / "model.safetensors", pickled / "pytorch_model.bin"
    run_program(sys.executable, "-c", _SAVE_SCRIPT, *files)


def _quantize(source: Path, type: str) -> Run:
    output = source.with_suffix(".out")
    shutil.rmtree(output, ignore_errors=True)
    return measure(
        [sys.executable, "-c", _UQFF_SCRIPT, "quantize", source, "-t", type, "-o", output]
    )


def _list_digests(source: Path) -> list[str]:
    """Return what the output's files record of their tensors' SHA-256."""
    with uqff.open(source.with_suffix(".out")) as output:
        return [file.metadata["uqff.digests"] for file in output.files]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1, help="the size of the model")
    parser.add_argument("--type", default="q4k")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        plain, pickled = Path(work, "safetensors"), Path(work, "pickle")
        _make_sources(plain, pickled, arguments.gigabytes * 1e9)
        nbytes = (pickled / "pytorch_model.bin").stat().st_size
        print(f"source: {nbytes / 1e9:.2f} GB; {arguments.type}; best of {arguments.repeats}")

        runs: dict[Path, list[Run]] = {plain: [], pickled: []}
        for _ in range(arguments.repeats):
            for source, done in runs.items():
                done.append(_quantize(source, arguments.type))
        seconds = {source: min(run.seconds for run in done) for source, done in runs.items()}
        cpu = {source: min(run.cpu_seconds for run in done) for source, done in runs.items()}
        for source, done in runs.items():
            peak = max(run.peak_mib for run in done)
            times = f"{seconds[source]:.2f} s, {cpu[source]:.2f} s of CPU"
            print(f"{source.name}: {times}, {peak:.0f} MiB")
        print(
            f"the pickle takes {seconds[pickled] / seconds[plain]:.2f} times the time, "
            f"and {cpu[pickled] / cpu[plain]:.2f} times the CPU"
        )
        if _list_digests(plain) != _list_digests(pickled):
            raise SystemExit("the two outputs differ")


if __name__ == "__main__":
    main()

"""Quantize a BF16 Llama with and without a LoRA on all its matrices, in a process without torch.

    python -m benchmarks.adapters [--gigabytes 5] [--rank 16] [--dora] [--type q4k] [--folder DIR]

It needs 1.4 times the model's size on disk. The exit status is 1 if a target is missed.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import uqff
from benchmarks.common import Run, measure
from benchmarks.large import GB, _llama, _warm

_MOST_MIB, _MOST_RATIO = 150, 1.5
_WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from uqff.cli import main; main()"


def _write_adapter(base: Path, folder: Path, rank: int, dora: bool) -> int:
    """Write an adapter as PEFT lays it out, and return its size."""
    random, file = np.random.default_rng(0), folder / "adapter_model.safetensors"
    with uqff.open(base) as model, uqff.Writer(file) as writer:
        for name, tensor in model.items():
            if not name.endswith("_proj.weight"):
                continue
            outputs, inputs = tensor.shape
            module = f"base_model.model.{name.removesuffix('.weight')}"
            for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                factor = random.standard_normal(shape, np.float32) / 100
                writer.add(f"{module}.lora_{half}.weight", factor)
            if dora:
                writer.add(f"{module}.lora_magnitude_vector", np.ones(outputs, np.float32))
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "use_dora": dora}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return file.stat().st_size


def _quantize(work: Path, type: str, *more: object) -> Run:
    _warm(work / "base")
    arguments = ["quantize", work / "base", "-t", type, "-o", work / "out", *more]
    run = measure([sys.executable, "-c", _WITHOUT_TORCH, *arguments])
    shutil.rmtree(work / "out")
    return run


def _summarize(runs: list[Run]) -> Run:
    seconds, cpu_seconds = min(run.seconds for run in runs), min(run.cpu_seconds for run in runs)
    return Run(seconds, max(run.peak_mib for run in runs), cpu_seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=5)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--dora", action="store_true")
    parser.add_argument("--type", default="q4k")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--folder", help="where to put the models")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        work = Path(folder)
        nbytes = _llama(work / "base", options.gigabytes * GB)
        lora_nbytes = _write_adapter(work / "base", work / "lora", options.rank, options.dora)
        plain_runs, merged_runs = [], []
        for _ in range(options.repeats):
            plain_runs.append(_quantize(work, options.type))
            merged_runs.append(_quantize(work, options.type, "--lora", work / "lora"))

    plain, merged = _summarize(plain_runs), _summarize(merged_runs)
    print(f"{nbytes / GB:.2f} GB and an adapter of {lora_nbytes / 1e6:.0f} MB to {options.type}")
    for label, run in (("plain", plain), ("merged", merged)):
        cpu = f"{run.cpu_seconds:5.1f} s of CPU"
        print(f"{label:6} {run.seconds:5.1f} s, {cpu}, {run.peak_mib:4.0f} MiB")
    ratio, cpu_ratio = merged.seconds / plain.seconds, merged.cpu_seconds / plain.cpu_seconds
    print(f"ratio {ratio:.2f}, in CPU time {cpu_ratio:.2f}")
    print(f"targets: {_MOST_RATIO} times as long, {_MOST_MIB} MiB")
    return int(ratio > _MOST_RATIO or merged.peak_mib >= _MOST_MIB)


if __name__ == "__main__":
    sys.exit(main())

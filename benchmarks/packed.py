"""Time `quantize` from GPTQ, AWQ and MLX beside BF16, and `--to mlx` beside `mlx_lm.convert -q`.

    python -m benchmarks.packed [--gigabytes 1] [--repeats 2] [--folder DIR]

The model is a random Llama. Its GPTQ has reordered groups, which is the slowest form to decode.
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
from benchmarks.large import GB, UQFF, _llama, _warm

_GROUP_SIZE, _CODES_PER_WORD = 128, 8


def _pack(base: Path, folder: Path, method: str) -> None:
    """Write a checkpoint with the base's shapes, and random codes of 4 bits."""
    random = np.random.default_rng(0)
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    with uqff.open(base) as model, uqff.Writer(folder / "model.safetensors") as writer:
        for name, tensor in model.items():
            if not name.endswith("_proj.weight"):
                writer.add(name, tensor)
                continue
            (rows, columns), key = tensor.shape, name.removesuffix(".weight")
            groups, row_words = columns // _GROUP_SIZE, rows // _CODES_PER_WORD
            shape = (columns, row_words) if method == "awq" else (columns // _CODES_PER_WORD, rows)
            for leaf, words in (("qweight", shape), ("qzeros", (groups, row_words))):
                writer.add(f"{key}.{leaf}", random.integers(-(2**31), 2**31, words, np.int32))
            writer.add(f"{key}.scales", random.uniform(1e-3, 1e-2, (groups, rows)).astype("f2"))
            if method == "gptq":
                g_idx = random.permutation(columns) // _GROUP_SIZE
                writer.add(f"{key}.g_idx", g_idx.astype(np.int32))
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, "bits": 4, "group_size": _GROUP_SIZE}
    (folder / "config.json").write_text(json.dumps(config))


def _time(source: Path, command: list[object], output: Path, repeats: int) -> Run:
    runs = []
    for _ in range(repeats):
        _warm(source)
        runs.append(measure([*command, output]))
        shutil.rmtree(output)
    return min(runs, key=lambda run: run.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--folder", help="where to put the models")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        base, work = Path(folder, "bf16"), Path(folder)
        _llama(base, options.gigabytes * GB)
        for method in ("gptq", "awq"):
            _pack(base, work / method, method)
        uqff.quantize(base, work / "mlx", "afq4", to="mlx")

        def report(label: str, source: Path, command: list[object], other: Run | None) -> Run:
            run = _time(source, command, work / "out", options.repeats)
            figures = (
                f"{run.seconds:5.1f} s, {run.cpu_seconds:5.1f} s of CPU, {run.peak_mib:5.0f} MiB"
            )
            ratio = "" if other is None else f", {run.seconds / other.seconds:.2f} times as long"
            print(f"{label:18} {figures}{ratio}", flush=True)
            return other or run

        first = None
        for name in ("bf16", "gptq", "awq", "mlx"):
            command: list[object] = [*UQFF, "quantize", work / name, "-t", "q4k", "-o"]
            first = report(f"{name} to q4k", work / name, command, first)
        command = [*UQFF, "quantize", base, "-t", "afq4", "--to", "mlx", "-o"]
        ours = report("bf16 --to mlx", base, command, None)
        command = [sys.executable, "-m", "mlx_lm", "convert", "-q", "--hf-path", base, "--mlx-path"]
        report("mlx_lm.convert -q", base, command, ours)


if __name__ == "__main__":
    main()

"""Measure start-up, and how time and memory grow with the tensors and the size of a header."""

import gc
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors

import uqff
from benchmarks.common import Run, measure, smollm2

_OPEN = """
import sys, uqff
model = uqff.open(sys.argv[1])
sum(tensor.nbytes for tensor in model.values())
"""
_FORMATS = ("safetensors", "dcp", "uqff-0", "uqff", "gguf")


def _best(*arguments: object, repeats: int = 3) -> Run:
    runs = [measure([sys.executable, *arguments]) for _ in range(repeats)]
    return Run(min(run.seconds for run in runs), min(run.peak_mib for run in runs))


def _model(folder: Path, format: str, blocks: int) -> Path:
    """A Llama of narrow blocks, each with nine tensors."""
    stored = "safetensors" if format == "gguf" else format
    uqff.make_model(
        folder, "llama", stored, hidden_size=32, intermediate_size=32, heads=2, layers=blocks
    )
    if format != "gguf":
        return folder
    uqff.convert(folder, folder / "model.gguf")
    return folder / "model.gguf"


def _seconds(call: Callable[[Path], object], path: Path) -> float:
    """Timed within this process, as starting one varies by more than the smaller files take."""
    return min(
        timeit.repeat(lambda: call(path), "gc.enable()", repeat=3, number=1, globals={"gc": gc})
    )


def _list(path: Path) -> int:
    with uqff.open(path) as model:
        return sum(tensor.nbytes for tensor in model.values())


def _peer_metadata(path: Path) -> object:
    return safetensors.safe_open(path, "numpy").metadata()


def _opening(path: Path) -> Run:
    return Run(_seconds(_list, path), _best("-c", _OPEN, path, repeats=1).peak_mib)


def _growth(label: str, paths: list[Path]) -> None:
    floor, usual, tenfold = map(_opening, paths)
    seconds, mib = (
        [getattr(r, key) - getattr(floor, key) for r in (usual, tenfold)]
        for key in ("seconds", "peak_mib")
    )
    print(
        f"{label}: {seconds[0]:.2f} to {seconds[1]:.2f} s ({seconds[1] / seconds[0]:.1f} times), "
        f"{mib[0]:.0f} to {mib[1]:.0f} MiB ({mib[1] / mib[0]:.1f} times)",
        flush=True,
    )


def main() -> None:
    print(f"uqff --help: {_best('-m', 'uqff', '--help', repeats=7).seconds:.2f} s")
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        uqff.quantize(smollm2(), work / "export", "q4k")
        for label, source in (("SmolLM2", smollm2()), ("its q4k export", work / "export")):
            seconds = _best("-m", "uqff", "inspect", source, repeats=7).seconds
            print(f"uqff inspect of {label}: {seconds:.2f} s")
        print("Opening, beyond what the smallest file takes:")
        for format in _FORMATS:
            paths = [
                _model(work / f"{format}-{blocks}", format, blocks) for blocks in (1, 1000, 10_000)
            ]
            _growth(f"{format}, 9,000 to 90,000 tensors", paths)
        paths = [work / f"{keys}.safetensors" for keys in (1, 80_000, 800_000)]
        for path in paths:
            metadata = {f"{number:08}": "x" * 86 for number in range(int(path.stem))}
            uqff.save(path, {"t": np.zeros(1)}, metadata=metadata)
        _growth("a header of 8 to 80 MB", paths)
        usual, tenfold = (_seconds(_peer_metadata, path) for path in paths[1:])
        print(
            f"the same in safetensors: {usual:.2f} to {tenfold:.2f} s ({tenfold / usual:.1f} times)"
        )


if __name__ == "__main__":
    main()

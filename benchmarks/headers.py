"""Measure how time and memory grow with the number of tensors and the size of a header.

python -m benchmarks.headers [FORMAT | metadata]...
"""

import argparse
import gc
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors

import uqff
from benchmarks.common import Run, measure

_OPEN = """
import sys, uqff
model = uqff.open(sys.argv[1])
sum(tensor.nbytes for tensor in model.values())
"""
_FORMATS = ("safetensors", "dcp", "uqff-0", "uqff", "gguf")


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
        timeit.repeat(lambda: call(path), "gc.enable()", repeat=5, number=1, globals={"gc": gc})
    )


def _list(path: Path) -> int:
    with uqff.open(path) as model:
        return sum(tensor.nbytes for tensor in model.values())


def _peer_metadata(path: Path) -> object:
    return safetensors.safe_open(path, "numpy").metadata()


def _opening(path: Path) -> Run:
    return Run(_seconds(_list, path), measure([sys.executable, "-c", _OPEN, path]).peak_mib)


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


def _grow_tensors(work: Path, format: str) -> None:
    paths = [_model(work / f"{format}-{blocks}", format, blocks) for blocks in (1, 1000, 10_000)]
    _growth(f"{format}, 9,000 to 90,000 tensors", paths)


def _grow_metadata(work: Path) -> None:
    paths = [work / f"{keys}.safetensors" for keys in (1, 80_000, 800_000)]
    for path in paths:
        metadata = {f"{number:08}": "x" * 86 for number in range(int(path.stem))}
        uqff.save(path, {"t": np.zeros(1)}, metadata=metadata)
    _growth("metadata of 8 to 80 MB", paths)
    usual, tenfold = (_seconds(_peer_metadata, path) for path in paths[1:])
    print(f"the same in safetensors: {usual:.2f} to {tenfold:.2f} s ({tenfold / usual:.1f} times)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*_FORMATS, "metadata"])
    names = parser.parse_args().names
    print("Opening, beyond what the smallest file takes:")
    for name in names:
        with tempfile.TemporaryDirectory() as work:
            if name == "metadata":
                _grow_metadata(Path(work))
            else:
                _grow_tensors(Path(work), name)


if __name__ == "__main__":
    main()

"""Time reading and writing safetensors files, beside the `safetensors` package with numpy.

    python -m benchmarks.containers [FOLDER]

The two take turns, with the file in the page cache, and each time is the best of several. FOLDER
needs room for 9 GB.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy as reference
from numpy.typing import NDArray

import uqff
import uqff.safetensors.numpy as ours
from benchmarks.common import measure

MIB = 1 << 20
CHUNK_MIB = 64

_LOAD = "import sys, {0}.numpy as module; tensors = module.load_file(sys.argv[1])"
_STREAM = """
import sys, numpy as np, uqff
count, values = int(sys.argv[2]), int(sys.argv[3]) // 4
with uqff.Writer(sys.argv[1], max_shard_size="2GB") as writer:
    half = count // 2
    rows = (np.full((1, values), n, "f4") for n in range(half))
    writer.add_chunks("huge", (half, values), "f32", rows)
    for number in range(half, count):
        writer.add(f"weight.{number}", np.full(values, number, "f4"))
        writer.add(f"flag.{number}", np.ones(3, "u1"))
"""


def race(
    theirs: Callable[[], object],
    mine: Callable[[], object],
    turns: int,
    reset: Callable[[], object] = lambda: None,
) -> tuple[float, float]:
    best = [float("inf")] * 2
    for _ in range(turns):
        for side, run in enumerate((theirs, mine)):
            reset()
            start = time.perf_counter()
            result = run()
            best[side] = min(best[side], time.perf_counter() - start)
            del result
    return best[0], best[1]


def show(what: str, seconds: tuple[float, float]) -> None:
    theirs, mine = seconds
    print(
        f"{what:<34} safetensors {theirs * 1000:8.1f} ms   uqff {mine * 1000:8.1f} ms   "
        f"{theirs / mine:6.2f}x as fast"
    )


def _theirs(path: Path) -> Iterator[NDArray[Any]]:
    with safetensors.safe_open(path, "numpy") as file:
        yield from map(file.get_tensor, file.keys())


def _ours(path: Path) -> Iterator[NDArray[Any]]:
    with uqff.open(path) as model:
        yield from (tensor.numpy() for tensor in model.values())


def touch(arrays: Iterable[NDArray[Any]]) -> float:
    """Read a value in every page."""
    return sum(float(array.reshape(-1)[::1024].sum()) for array in arrays)


def large_file(folder: Path, mib: int, turns: int) -> None:
    path, rng = folder / "large.safetensors", np.random.default_rng(0)
    tensors = {
        f"layers.{number}.weight": rng.random((1024, 1024), np.float32)
        for number in range(mib // 4)
    }
    saves = (lambda: reference.save_file(tensors, path), lambda: ours.save_file(tensors, path))
    show("save_file, neither syncing", race(*saves, turns, lambda: path.unlink(missing_ok=True)))
    tensors.clear()
    if touch(_theirs(path)) != touch(_ours(path)):
        raise RuntimeError("the two readers disagree")
    show(
        "open, hold and touch every tensor",
        race(lambda: touch([*_theirs(path)]), lambda: touch([*_ours(path)]), turns),
    )
    # The package's best case: each copy reuses the memory of the one before, which is still in
    # the cache.
    show(
        "open, touch and drop each in turn",
        race(lambda: touch(_theirs(path)), lambda: touch(_ours(path)), turns),
    )
    show("load_file", race(lambda: reference.load_file(path), lambda: ours.load_file(path), turns))
    for module in ("safetensors", "uqff.safetensors"):
        peak = measure([sys.executable, "-c", _LOAD.format(module), path]).peak_mib
        print(
            f"load_file, peak of the process     {module} {peak:,.0f} MiB, "
            f"{peak / mib:.2f}x the payload"
        )
    path.unlink()


def many_tensors(folder: Path, turns: int) -> None:
    path = folder / "many.safetensors"
    reference.save_file(
        {f"layers.{n}.weight": np.zeros((1 + n % 7, 4), np.float32) for n in range(100_000)}, path
    )
    show(
        "open 100,000 tensors",
        race(lambda: safetensors.safe_open(path, "numpy"), lambda: uqff.open(path), turns),
    )
    names = (lambda: safetensors.safe_open(path, "numpy").keys(), lambda: list(uqff.open(path)))
    show("open 100,000 tensors, and list", race(*names, turns))


def streaming(folder: Path, mib: int) -> None:
    run = measure(
        [
            sys.executable,
            "-c",
            _STREAM,
            folder / "stream.safetensors",
            mib // CHUNK_MIB,
            CHUNK_MIB * MIB,
        ]
    )
    beyond = run.peak_mib - CHUNK_MIB
    print(
        f"Writer, {mib:,} MiB in {run.seconds:.1f} s: "
        f"the process peaks {beyond:.0f} MiB beyond the chunk in hand"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="where to write; by default the temporary folder")
    parser.add_argument("--mib", type=int, default=1024, help="the size of the large file")
    parser.add_argument("--stream-mib", type=int, default=8192, help="how much to stream")
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        large_file(Path(name), arguments.mib, arguments.turns)
        many_tensors(Path(name), arguments.turns)
        streaming(Path(name), arguments.stream_mib)


if __name__ == "__main__":
    main()

"""Try every truncation and every change of one byte on a small file of each format.

python -m fuzz.damage [FORMAT ...]
"""

import argparse
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

import uqff
from fuzz.targets import SAVED_BY_TORCH, Target, read_model, targets
from uqff.conformance.cases import generate_all_cases


def small_files(scratch: Path) -> dict[str, tuple[Target, bytes]]:
    """A valid file of each format, with the target that reads it."""
    row, parsers = np.linspace(-1, 1, 64, dtype=np.float32)[None], targets(scratch)
    uqff.save(scratch / "a.safetensors", {"a": row[:, :3], "b": np.int8(1)}, metadata={"k": "v"})
    uqff.save_dcp(scratch / "dcp", {"a": (row[:, :3], (0, 0))}, rank=0)
    written = {"safetensors": scratch / "a.safetensors", "dcp": next((scratch / "dcp").iterdir())}
    files = {name: path.read_bytes() for name, path in written.items()}
    files["pytorch"] = (SAVED_BY_TORCH / "small.pt").read_bytes()
    cases = generate_all_cases()
    for format, case in (("uqff-0", "ggml-q8_0"), ("uqff-1", "lone-file"), ("gguf", "version-3")):
        (files[format],) = cases[f"{format}/valid/{case}"].files.values()
    found = {name: (Target(read_model, list), data) for name, data in files.items()}
    return found | {
        name: (parsers[name], parsers[name].seeds()[0]) for name in ("records", "imatrix")
    }


def damaged(content: bytes, masks: Iterable[int]) -> Iterator[bytes]:
    """Yield every truncation, and every byte of header or payload changed by each mask."""
    yield from (content[:size] for size in range(len(content)))
    for mask in masks:
        yield from (
            content[:at] + bytes([content[at] ^ mask]) + content[at + 1 :]
            for at in range(len(content))
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*")
    chosen = parser.parse_args().formats
    import resource  # Windows has none, and can still run the tests that use this module.

    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    with tempfile.TemporaryDirectory() as scratch:
        for name, (target, content) in small_files(Path(scratch)).items():
            if chosen and name not in chosen:
                continue
            assert target.attempt(content)
            outcomes, slowest = [], 0.0
            for data in damaged(content, range(1, 256)):
                start = time.perf_counter()
                outcomes.append(target.attempt(data))
                slowest = max(slowest, time.perf_counter() - start)
            counts = f"{len(outcomes):,} inputs, {sum(outcomes):,} consistent, the rest refused"
            print(
                f"{name}: {len(content):,} bytes, {counts}; the slowest took {slowest:.3f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()

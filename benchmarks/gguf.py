"""Time GGUF jobs beside their peers.

    python -m benchmarks.gguf [open] [quantize] [mixes] [convert]
                              [--threads 2] [--gigabytes 1] [--folder DIR]

Opening is compared with gguf-py, quantizing with llama-quantize, and converting with cp. The sides
run in turns on files in the page cache, and each time is the best of the repeats. Opening is timed
within this process, and the rest as whole processes. Our jobs sync their output, and
llama-quantize does not.
"""

import argparse
import math
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import uqff
from benchmarks.common import Run, measure

_UQFF = (sys.executable, "-m", "uqff")
_VOCABULARY = 150_000
_USUAL_MIXES = ("Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def opening(scratch: Path, options: Any) -> None:
    import gguf

    writer = gguf.GGUFWriter(path := scratch / "vocabulary.gguf", "llama")
    writer.add_token_list([f"token{number}" for number in range(_VOCABULARY)])
    writer.add_token_types([1] * _VOCABULARY)
    writer.add_token_merges([f"token {number}" for number in range(_VOCABULARY)])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()

    def ours() -> None:
        with uqff.open(path) as model:
            assert len(model.metadata["tokenizer.ggml.tokens"]) == _VOCABULARY

    rounds = [
        (_seconds(ours), _seconds(lambda: gguf.GGUFReader(path))) for _ in range(options.repeats)
    ]
    mine, theirs = map(min, zip(*rounds, strict=True))
    print(
        f"open, {_VOCABULARY:,} tokens and as many merges: {mine:.3f} s, "
        f"gguf-py {theirs:.1f} s, {theirs / mine:.0f} times faster"
    )


def _best(commands: Sequence[Sequence[object]], output: Path, repeats: int) -> list[Run]:
    """Each command writes into the folder `output`, which is empty when it starts."""

    def run(command: Sequence[object]) -> Run:
        output.mkdir()
        try:
            return measure(command)
        finally:
            shutil.rmtree(output)

    rounds = [[run(command) for command in commands] for _ in range(repeats)]
    return [min(runs, key=lambda found: found.seconds) for runs in zip(*rounds, strict=True)]


def _layers(nbytes: float, hidden: int, bits: float) -> int:
    return math.ceil(nbytes * 8 / bits / (15 * hidden**2))


def _make_dense_model(scratch: Path, gigabytes: float) -> tuple[Path, Path]:
    """Write a BF16 Llama as a checkpoint for us, and as the GGUF that llama-quantize needs."""
    source, dense = scratch / "source", scratch / "bf16.gguf"
    layers = _layers(gigabytes * 1e9, 1024, 16)
    uqff.make_model(source, hidden_size=1024, intermediate_size=4096, layers=layers)
    uqff.convert(source, dense)
    return source, dense


def quantizing(scratch: Path, options: Any) -> None:
    source, dense = _make_dense_model(scratch, options.gigabytes)
    out = scratch / "out"
    # The same types on both sides, and llama-quantize is spared the conversion that it needs first.
    types = ("--pure", "--token-embedding-type", "q6_K", "--output-tensor-type", "q6_K")
    commands = [
        [
            *_UQFF,
            "quantize",
            source,
            "-t",
            "q4k",
            "-o",
            out / "q4k.gguf",
            "--threads",
            options.threads,
        ],
        ["llama-quantize", *types, dense, out / "q4k.gguf", "Q4_K_S", options.threads],
    ]
    ours, theirs = _best(commands, out, options.repeats)
    print(
        f"quantize, {dense.stat().st_size / 1e9:.2f} GB of BF16 to q4k "
        f"on {options.threads} threads: "
        f"{ours.seconds:.2f} s in {ours.peak_mib:.0f} MiB, "
        f"llama-quantize {theirs.seconds:.1f} s in "
        f"{theirs.peak_mib:.0f} MiB, {theirs.seconds / ours.seconds:.1f} times faster"
    )


def mixing(scratch: Path, options: Any) -> None:
    source, dense = _make_dense_model(scratch, options.gigabytes)
    out, threads, mixes = scratch / "out", options.threads, ",".join(_USUAL_MIXES)
    commands = [
        [
            *_UQFF,
            "quantize",
            source,
            "--mix",
            mixes,
            "--to",
            "gguf",
            "-o",
            out,
            "--threads",
            threads,
        ],
        *(["llama-quantize", dense, out / "mix.gguf", mix, threads] for mix in _USUAL_MIXES),
    ]
    ours, *theirs = _best(commands, out, options.repeats)
    seconds = sum(run.seconds for run in theirs)
    cpu_seconds = sum(run.cpu_seconds for run in theirs)
    print(
        f"mixes, {dense.stat().st_size / 1e9:.2f} GB of BF16 to {mixes} on {threads} threads: "
        f"{ours.seconds:.1f} s ({ours.cpu_seconds:.1f} s of CPU) in {ours.peak_mib:.0f} MiB, "
        f"six runs of llama-quantize {seconds:.1f} s ({cpu_seconds:.1f} s of CPU) "
        f"in {max(run.peak_mib for run in theirs):.0f} MiB, "
        f"{seconds / ours.seconds:.1f} times faster ({cpu_seconds / ours.cpu_seconds:.1f} by CPU)"
    )


def converting(scratch: Path, options: Any) -> None:
    export, file, out = scratch / "export", scratch / "q4k.gguf", scratch / "out"
    layers = _layers(options.gigabytes * 1e9, 2048, 4.5)
    uqff.make_model(
        export, format="uqff", type="q4k", hidden_size=2048, intermediate_size=8192, layers=layers
    )
    uqff.convert(export, file)
    ways = {
        "UQFF to GGUF": (export, "gguf"),
        "GGUF to UQFF": (file, "uqff"),
        "GGUF to GGUF": (file, "gguf"),
    }
    commands = [
        ["sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"', file, out / "copy"],
        *(
            [*_UQFF, "convert", a, "-o", out, "--to", to, "--threads", options.threads]
            for a, to in ways.values()
        ),
    ]
    copying, *runs = _best(commands, out, options.repeats)
    for way, run in zip(ways, runs, strict=True):
        print(
            f"convert, {file.stat().st_size / 1e9:.2f} GB of q4k, {way}: {run.seconds:.2f} s in "
            f"{run.peak_mib:.0f} MiB, cp and sync {copying.seconds:.2f} s, "
            f"{run.seconds / copying.seconds:.2f} times as long"
        )


def main() -> None:
    benchmarks = {"open": opening, "quantize": quantizing, "mixes": mixing, "convert": converting}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"of {', '.join(benchmarks)}; by default all")
    parser.add_argument("--gigabytes", type=float, default=1, help="of the source")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where to put the models")
    options = parser.parse_args()
    if unknown := set(options.names) - set(benchmarks):
        parser.error(f"there is no benchmark {unknown.pop()}")
    for name in options.names or benchmarks:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            benchmarks[name](Path(scratch), options)


if __name__ == "__main__":
    main()

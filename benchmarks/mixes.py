"""Measure the KL divergence of our mixes beside that of llama-quantize's, with llama-perplexity.

    python -m benchmarks.mixes --work DIR [--models smollm2,granite] [--mixes Q4_K_M,IQ4_XS]
                               [--windows 20] [--threads 1]

Both sides start from the same BF16 GGUF, and get the same importance matrix or none. The matrix
comes from `llama-imatrix` on docstrings of the standard library. The divergence from the BF16 model
is measured on shuffled paragraphs of Python's language reference, in windows of 128 tokens whose
second halves count. The noise is the standard error of the paired differences over the windows. It
covers the choice of text, and not the luck of one rounding of one model.

The work folder keeps the peer's files and every result. Our files are made anew on every run, and
are run again only if their bytes have changed.
"""

import argparse
import hashlib
import re
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

import uqff
from benchmarks.common import granite, make_once, run_program, smollm2
from benchmarks.paired import describe_change
from benchmarks.texts import make_calibration_text, make_test_text, shuffle_paragraphs
from uqff.storage.buffers import Array

MODELS = {"smollm2": smollm2, "granite": granite}
_TEXT_LENGTH_PER_TOKEN = 12  # ample characters; the programs tokenize all that they get

# A row of the table that llama-perplexity prints has the window's number, and then four figures,
# each with its error. The third is the mean divergence of all windows so far.
_ROW = re.compile(r"^ *\d+ +(?:\S+ +± +\S+ +){2}(\S+) +±", re.M)


class Windows(NamedTuple):
    """The start of a text, in windows of equal length."""

    text: str
    number: int
    tokens: int  # in each

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(tuple(self)).encode()).hexdigest()[:8]


class Bench:
    """One model, with the files that all its mixes are made from and judged against."""

    def __init__(self, source: Path, work: Path, calibration: Windows, threads: int) -> None:
        work.mkdir(parents=True, exist_ok=True)
        self.source, self.work, self.calibration, self.threads = source, work, calibration, threads
        self.dense = make_once(work / "bf16.gguf", lambda path: uqff.convert(source, path))

    @cached_property
    def imatrix(self) -> Path:
        def calibrate(path: Path) -> None:
            self._run("llama-imatrix", self.dense, self.calibration, "--no-ppl", "-o", path)

        return make_once(self.work / f"imatrix-{self.calibration.digest}.gguf", calibrate)

    def quantize_with_uqff(self, mix: str, is_guided: bool) -> Path:
        path, imatrix = self.work / "ours.gguf", self.imatrix if is_guided else None
        uqff.quantize(self.dense, path, mix=mix, imatrix=imatrix, threads=self.threads, force=True)
        return path

    def quantize_with_peer(self, mix: str, is_guided: bool) -> Path:
        options = ["--imatrix", self.imatrix] if is_guided else []
        return make_once(
            self.work / f"peer-{mix}-{self.calibration.digest if is_guided else 'unguided'}.gguf",
            lambda path: run_program(
                "llama-quantize", *options, self.dense, path, mix, self.threads
            ),
        )

    def record_logits(self, test: Windows) -> Path:
        """Return the file with the BF16 model's predictions on a text."""

        def record(path: Path) -> None:
            self._run("llama-perplexity", self.dense, test, "--kl-divergence-base", path)

        return make_once(self.work / f"reference-{test.digest}.kld", record)

    def measure(self, model: Path, test: Windows) -> Array:
        """Return a model's mean divergence in each window."""

        def record(path: Path) -> None:
            options = ("--kl-divergence-base", self.record_logits(test), "--kl-divergence")
            path.write_text(self._run("llama-perplexity", model, test, *options), "utf-8")

        with model.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        table = make_once(self.work / f"{digest}-{test.digest}.txt", record).read_text("utf-8")
        running_means = np.array(_ROW.findall(table), float)
        if len(running_means) != test.number:
            raise RuntimeError(f"expected a row for each of {test.number} windows in:\n{table}")
        means: Array = np.diff(running_means * np.arange(1, test.number + 1), prepend=0)
        return means

    def _run(self, program: str, model: Path, windows: Windows, *options: object) -> str:
        text, number, tokens = windows
        path = self.work / f"text-{windows.digest}.txt"
        path.write_text(text[: number * tokens * _TEXT_LENGTH_PER_TOKEN], "utf-8")
        selection = ("-f", path, "--chunks", number, "-c", tokens, "-b", tokens)
        return run_program(program, "-m", model, *selection, "-t", self.threads, *options)


def _compare(ours: Array, theirs: Array) -> str:
    return f"{theirs.mean():.4f} | {ours.mean():.4f} | {describe_change(ours, theirs)}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--work", type=Path, required=True, help="a folder to keep files in")
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--mixes", default="Q4_K_M,Q3_K_M,IQ4_XS")
    parser.add_argument("--windows", type=int, default=20)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()

    calibration = Windows(make_calibration_text(), 32, 128)
    test = Windows(shuffle_paragraphs(make_test_text()), options.windows, 128)
    print("| Model | Mix | Importance matrix | llama-quantize | uqff | Difference |")
    print("|---|---|---|--:|--:|--:|")
    for name in options.models.split(","):
        bench = Bench(MODELS[name](), options.work / name, calibration, options.threads)
        for mix in options.mixes.split(","):
            for is_guided in (False, True):
                ours = bench.measure(bench.quantize_with_uqff(mix, is_guided), test)
                theirs = bench.measure(bench.quantize_with_peer(mix, is_guided), test)
                guided = "yes" if is_guided else "no"
                print(f"| {name} | {mix} | {guided} | {_compare(ours, theirs)} |", flush=True)


if __name__ == "__main__":
    main()

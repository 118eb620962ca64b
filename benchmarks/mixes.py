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
from pathlib import Path

import numpy as np

import uqff
from benchmarks.common import granite, make_once, run_program, smollm2
from benchmarks.texts import make_calibration_text, make_test_text, shuffle_paragraphs
from uqff.storage.buffers import Array

_MODELS = {"smollm2": smollm2, "granite": granite}
_WINDOW_TOKENS = 128
_CALIBRATION_WINDOWS = 32
_TEXT_LENGTH_PER_WINDOW = 1500  # ample characters; the programs tokenize all that they get

# A row of the table that llama-perplexity prints has the window's number, and then four figures,
# each with its error. The third is the mean divergence of all windows so far.
_ROW = re.compile(r"^ *\d+ +(?:\S+ +± +\S+ +){2}(\S+) +±", re.M)


class Bench:
    """One model, with the files that all its mixes are made from and judged against."""

    def __init__(self, source: Path, work: Path, windows: int, threads: int) -> None:
        work.mkdir(parents=True, exist_ok=True)
        self.work, self.windows, self.threads = work, windows, threads
        self.dense = make_once(work / "bf16.gguf", lambda path: uqff.convert(source, path))
        self.imatrix = make_once(work / "imatrix.gguf", self._calibrate)
        self.reference = make_once(work / f"reference-{windows}.kld", self._record_reference)

    def quantize_with_uqff(self, mix: str, is_guided: bool) -> Path:
        path, imatrix = self.work / "ours.gguf", self.imatrix if is_guided else None
        uqff.quantize(self.dense, path, mix=mix, imatrix=imatrix, threads=self.threads, force=True)
        return path

    def quantize_with_peer(self, mix: str, is_guided: bool) -> Path:
        options = ["--imatrix", self.imatrix] if is_guided else []
        return make_once(
            self.work / f"peer-{mix}{'-guided' if is_guided else ''}.gguf",
            lambda path: run_program(
                "llama-quantize", *options, self.dense, path, mix, self.threads
            ),
        )

    def measure(self, model: Path) -> Array:
        """Return a model's mean divergence in each window."""

        def record(path: Path) -> None:
            options = ("--kl-divergence-base", self.reference, "--kl-divergence")
            path.write_text(self._run("llama-perplexity", model, *options), "utf-8")

        with model.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        table = make_once(self.work / f"{digest}-{self.windows}.txt", record).read_text("utf-8")
        running_means = np.array(_ROW.findall(table), float)
        if len(running_means) != self.windows:
            raise RuntimeError(f"expected a row for each of {self.windows} windows in:\n{table}")
        means: Array = np.diff(running_means * np.arange(1, self.windows + 1), prepend=0)
        return means

    def _calibrate(self, path: Path) -> None:
        text = self._select_text("calibration", make_calibration_text(), _CALIBRATION_WINDOWS)
        self._run("llama-imatrix", self.dense, *text, "--no-ppl", "-o", path)

    def _record_reference(self, path: Path) -> None:
        text = self._select_text("test", shuffle_paragraphs(make_test_text()), self.windows)
        self._run("llama-perplexity", self.dense, *text, "--kl-divergence-base", path)

    def _select_text(self, name: str, text: str, windows: int) -> list[object]:
        """Write the start of a text to a file, and return the options that select it."""
        path = self.work / f"{name}.txt"
        path.write_text(text[: windows * _TEXT_LENGTH_PER_WINDOW], "utf-8")
        return ["-f", path, "--chunks", windows]

    def _run(self, program: str, model: Path, *options: object) -> str:
        window = ("-c", _WINDOW_TOKENS, "-b", _WINDOW_TOKENS)
        return run_program(program, "-m", model, *window, "-t", self.threads, *options)


def _compare(ours: Array, theirs: Array) -> str:
    differences = (ours - theirs) / theirs.mean()
    noise = differences.std(ddof=1) / np.sqrt(len(differences))
    return f"{theirs.mean():.4f} | {ours.mean():.4f} | {differences.mean():+.1%} ± {noise:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--work", type=Path, required=True, help="a folder to keep files in")
    parser.add_argument("--models", default=",".join(_MODELS))
    parser.add_argument("--mixes", default="Q4_K_M,Q3_K_M,IQ4_XS")
    parser.add_argument("--windows", type=int, default=20)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()

    print("| Model | Mix | Importance matrix | llama-quantize | uqff | Difference |")
    print("|---|---|---|--:|--:|--:|")
    for name in options.models.split(","):
        bench = Bench(_MODELS[name](), options.work / name, options.windows, options.threads)
        for mix in options.mixes.split(","):
            for is_guided in (False, True):
                ours = bench.measure(bench.quantize_with_uqff(mix, is_guided))
                theirs = bench.measure(bench.quantize_with_peer(mix, is_guided))
                guided = "yes" if is_guided else "no"
                print(f"| {name} | {mix} | {guided} | {_compare(ours, theirs)} |", flush=True)


if __name__ == "__main__":
    main()

"""Measure what a size budget gains over llama-quantize and mistral.rs, with llama-perplexity.

    python -m benchmarks.budget --work DIR --peer-text FILE [--text FILE]... [--plot FILE]
                                [--models smollm2,granite] [--mixes Q4_K_M,Q3_K_M] [--windows 8]

Each mix is made by `llama-quantize`, with an importance matrix from `llama-imatrix` on pieces from
all over `--peer-text`. Our file gets the size of that one as its budget, and `uqff calibrate` runs
with its defaults. For SmolLM2 the same is done in UQFF with mistral.rs's own q4k export. Both
exports are converted to GGUF, which keeps their blocks, so one program judges every file.

The divergence from the BF16 model is measured on code of the standard library and on each `--text`,
in windows of 256 tokens whose second halves count. The noise of a ratio is its standard error over
the paired windows. `--plot` also measures SmolLM2 at more sizes, and draws them all.

The work folder keeps both calibrations, the peers' files and every result. Our files are made anew
on every run, and are run again only if their bytes have changed.
"""

import argparse
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import uqff
from benchmarks.common import make_once
from benchmarks.exports import export_with_mistralrs
from benchmarks.mixes import MODELS, Bench, Windows
from benchmarks.texts import make_code_text, shuffle_pieces
from uqff.storage.buffers import Array

_PIECE_LENGTH = 1000
_PLOTTED_MIXES = ("Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K")
_PLOTTED_TYPES = ("q4k", "q5k", "q6k")


class Point(NamedTuple):
    """One quantized model."""

    nbytes: int
    divergences: dict[str, Array]  # for each text, the mean in each window
    predicted_kl: float | None = None

    @property
    def all_divergences(self) -> Array:
        return np.concatenate(list(self.divergences.values()))


class Contest:
    """Makes one model's files in each way, and measures them on the same texts."""

    def __init__(self, bench: Bench, tests: Mapping[str, Windows]) -> None:
        self.bench, self.tests = bench, tests
        self.imatrix = make_once(
            bench.work / "calibration.gguf",
            lambda path: uqff.calibrate(bench.source, path, threads=bench.threads),
        )

    def measure_llama_quantize(self, mix: str) -> Point:
        path = self.bench.quantize_with_peer(mix, is_guided=True)
        return Point(path.stat().st_size, self._measure(path))

    def measure_mistralrs(self, type: str) -> Point:
        folder = export_with_mistralrs(self.bench.source, self.bench.work, type)
        weight_files = [*folder.glob("*.uqff"), folder / "residual.safetensors"]
        return Point(sum(path.stat().st_size for path in weight_files), self._measure(folder))

    def measure_ours(self, output: str, **options: Any) -> Point:
        """Quantize to a GGUF file or a UQFF folder of this name."""
        bench = self.bench
        path = bench.work / output
        options |= {"imatrix": self.imatrix, "threads": bench.threads, "force": True}
        result = uqff.quantize(bench.source, path, name="ours", **options)
        predicted_kl = result.budgets[0].predicted_kl if result.budgets else None
        return Point(result.variants[0].nbytes, self._measure(path), predicted_kl)

    def _measure(self, model: Path) -> dict[str, Array]:
        if model.is_dir():
            folder, model = model, self.bench.work / "export.gguf"
            uqff.convert(folder, model, force=True)
        return {name: self.bench.measure(model, test) for name, test in self.tests.items()}


def _format_ratio(ours: Array, theirs: Array) -> str:
    ratio = ours.mean() / theirs.mean()
    noise = (ours - ratio * theirs).std(ddof=1) / np.sqrt(len(ours)) / theirs.mean()
    return f"{ratio:.2f} ± {noise:.2f}"


def _print_row(model: str, peer: str, ours: Point, theirs: Point) -> None:
    cells = [
        model,
        peer,
        f"{theirs.nbytes / 1e6:.1f}",
        f"{ours.nbytes / theirs.nbytes:.2%}",
        f"{theirs.all_divergences.mean():.4f}",
        f"{ours.all_divergences.mean():.4f}",
        f"{ours.predicted_kl:.4f}",
        _format_ratio(ours.all_divergences, theirs.all_divergences),
        *(_format_ratio(means, theirs.divergences[t]) for t, means in ours.divergences.items()),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def _print_rows(model: str, contest: Contest, mixes: Iterable[str]) -> None:
    for mix in mixes:
        theirs = contest.measure_llama_quantize(mix)
        ours = contest.measure_ours("ours.gguf", size=theirs.nbytes)
        _print_row(model, f"llama-quantize {mix}", ours, theirs)
    if model == "smollm2":
        theirs = contest.measure_mistralrs("q4k")
        ours = contest.measure_ours("ours", size=theirs.nbytes)
        _print_row(model, "mistral.rs q4k", ours, theirs)


def _measure_curves(contest: Contest) -> dict[str, dict[str, Point]]:
    """Return each curve's points, by their labels."""
    peer = {mix: contest.measure_llama_quantize(mix) for mix in _PLOTTED_MIXES}
    sizes = [point.nbytes for point in peer.values()]
    return {
        "mistral.rs": {type: contest.measure_mistralrs(type) for type in _PLOTTED_TYPES},
        "llama-quantize --imatrix": peer,
        "uqff --mix --calibrate": {
            mix: contest.measure_ours("ours.gguf", mix=mix) for mix in _PLOTTED_MIXES
        },
        "uqff --size": {str(size): contest.measure_ours("ours.gguf", size=size) for size in sizes},
    }


def _draw(curves: Mapping[str, Mapping[str, Point]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    for (name, points), marker in zip(curves.items(), "^sDo", strict=True):
        places = [(p.nbytes / 1e6, float(p.all_divergences.mean())) for p in points.values()]
        axes.plot(*zip(*places, strict=True), marker=marker, markersize=5, label=name)
        print(f"{name}: " + ", ".join(f"{kl:.4f} at {size:.1f} MB" for size, kl in places))
        if not name.startswith("uqff"):
            for label, place in zip(points, places, strict=True):
                axes.annotate(label, place, (4, 4), textcoords="offset points", fontsize=8)
    axes.set(title="SmolLM2-135M-Instruct", xlabel="Size of the weight files (MB)", yscale="log")
    axes.set_ylabel("KL divergence (lower is better)")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.1)
    axes.grid(which="both", alpha=0.25)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--work", type=Path, required=True, help="a folder to keep files in")
    parser.add_argument("--peer-text", type=Path, required=True, help="for llama-imatrix")
    parser.add_argument("--peer-windows", type=int, default=32, help="of 512 tokens")
    parser.add_argument("--text", type=Path, action="append", default=[], help="to measure on")
    parser.add_argument("--plot", type=Path, help="a picture to write")
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--mixes", default="Q4_K_M,Q3_K_M")
    parser.add_argument("--windows", type=int, default=8, help="of each text")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()

    peer_text = shuffle_pieces(options.peer_text.read_text("utf-8"), _PIECE_LENGTH)
    calibration = Windows(peer_text, options.peer_windows, 512)
    texts = {path.stem: path.read_text("utf-8") for path in options.text}
    tests = {
        name: Windows(shuffle_pieces(text, _PIECE_LENGTH), options.windows, 256)
        for name, text in (texts | {"code": make_code_text()}).items()
    }

    def make_contest(model: str) -> Contest:
        bench = Bench(MODELS[model](), options.work / model, calibration, options.threads)
        return Contest(bench, tests)

    figures = ["MB", "Used", "Peer's KL", "Our KL", "Predicted", "Ratio", *tests]
    print(f"| Model | Peer | {' | '.join(figures)} |\n|---|---|{'--:|' * len(figures)}")
    for model in options.models.split(","):
        _print_rows(model, make_contest(model), options.mixes.split(","))
    if options.plot:
        _draw(_measure_curves(make_contest("smollm2")), options.plot)


if __name__ == "__main__":
    main()

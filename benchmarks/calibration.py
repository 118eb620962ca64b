"""Measure `uqff calibrate` and `uqff evaluate`.

    python -m benchmarks.calibration texts --work DIR --peer-text FILE [--text FILE]...
    python -m benchmarks.calibration agreement --work DIR
    python -m benchmarks.calibration cost --work DIR

`texts` calibrates SmolLM2 on the built-in text, on text that the model samples itself, and on
`--peer-text`, with equally many tokens. It fits the model into one size with each, and gives the KL
divergence on Python's language reference, on code of the standard library and on each `--text`.

`agreement` measures SmolLM2 in Q4_K_M with `evaluate`, with transformers alone, and with
llama-perplexity. That program counts only the second half of each window.

`cost` gives the time and the peak memory of both commands, for SmolLM2 and a generated 6 GB model.
"""

import argparse
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import transformers

import uqff
from benchmarks.common import make_once, measure, run_program, smollm2
from benchmarks.texts import make_test_text, shuffle_paragraphs
from uqff.jobs.texts import DEFAULT_CONTEXT

_SIZE = "93MB"  # that of llama.cpp's Q3_K_M
_CALIBRATION_TOKENS = 9 * DEFAULT_CONTEXT  # the whole windows of the built-in text
_TEST_TOKENS = 4 * DEFAULT_CONTEXT
_LARGE: dict[str, Any] = {  # nine blocks of Llama 3 8B
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "layers": 9,
    "vocab_size": 128256,
    "heads": 32,
    "kv_heads": 8,
}


def _load(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def _write(path: Path, text: str) -> Path:
    path.write_text(text, "utf-8")
    return path


def _sample_text(path: Path) -> None:
    """Let the model go on from its first token, at temperature 1, in many short runs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2())
    length = 128
    starts = torch.full((_CALIBRATION_TOKENS // length + 2, 1), tokenizer.bos_token_id)
    torch.manual_seed(0)
    runs = _load(smollm2()).generate(
        starts, do_sample=True, top_k=0, min_new_tokens=length, max_new_tokens=length
    )
    _write(path, "\n\n".join(tokenizer.batch_decode(runs)))


def compare_texts(work: Path, peer_text: Path, test_files: list[Path]) -> None:
    def fit(text: list[Path], path: Path) -> None:
        imatrix = path.with_suffix(".imatrix")
        uqff.calibrate(smollm2(), imatrix, text=text, tokens=_CALIBRATION_TOKENS, force=True)
        uqff.quantize(smollm2(), path, size=_SIZE, imatrix=imatrix, force=True)

    sampled = make_once(work / "sampled.txt", _sample_text)
    texts = {"built-in": [], "sampled": [sampled], peer_text.stem: [peer_text]}
    models = [make_once(work / f"{name}.gguf", partial(fit, text)) for name, text in texts.items()]
    code = "\n\n".join(Path(module.__file__ or "").read_text("utf-8") for module in (argparse, re))
    tests = {"reference": make_test_text(), "code": code}
    tests |= {path.stem: path.read_text("utf-8") for path in test_files}
    print(f"| Measured on | {' | '.join(texts)} |\n|---|" + "--:|" * len(texts))
    for name, text in tests.items():
        file = _write(work / "test.txt", shuffle_paragraphs(text))
        result = uqff.evaluate(models, smollm2(), text=file, tokens=_TEST_TOKENS)
        cells = [f"{model.kl:.4f} ± {model.kl_error:.4f}" for model in result.models]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _compute_divergences(folder: Path, text: str) -> Any:
    """Return the divergence at each position of each window, with nothing but transformers."""
    tokens = transformers.AutoTokenizer.from_pretrained(smollm2())(text).input_ids
    models, rows = (_load(smollm2()), _load(folder)), []
    for window in torch.tensor(tokens[:_TEST_TOKENS]).split(DEFAULT_CONTEXT):
        with torch.no_grad():
            p, q = (model(window[None]).logits[0].log_softmax(-1) for model in models)
        rows.append((p.exp() * (p - q)).sum(-1))
    return torch.stack(rows)


def compare_programs(work: Path) -> None:
    def decode(source: Path, name: str, to: Literal["gguf", "safetensors"]) -> Path:
        return make_once(work / name, lambda path: uqff.convert(source, path, to=to, dtype="f32"))

    def run_llama_cpp(model: Path, *more: object) -> str:
        windows = "-c", DEFAULT_CONTEXT, "-b", DEFAULT_CONTEXT, "--chunks", 4
        options = "-f", file, "--kl-divergence-base", work / "logits", "-t", torch.get_num_threads()
        return run_program("llama-perplexity", "-m", model, *windows, *options, *more)

    text = shuffle_paragraphs(make_test_text())[:50_000]
    file = _write(work / "agreement.txt", text)
    mix = make_once(work / "mix.gguf", lambda path: uqff.quantize(smollm2(), path, mix="Q4_K_M"))
    folder = decode(mix, "decoded", "safetensors")
    divergences = _compute_divergences(folder, text)
    [ours] = uqff.evaluate(mix, smollm2(), text=file, tokens=_TEST_TOKENS).models
    figures = {
        "`uqff evaluate`": ours.kl,
        "transformers": divergences.mean(),
        "transformers, on second halves": divergences[:, DEFAULT_CONTEXT // 2 : -1].mean(),
    }
    run_llama_cpp(decode(smollm2(), "original.gguf", "gguf"))
    mean = re.search(r"Mean +KLD: +(\S+)", run_llama_cpp(mix, "--kl-divergence"))
    if mean is None:
        raise SystemExit("llama-perplexity cut its output short, as it may on a busy machine")
    figures["llama-perplexity"] = float(mean[1])
    print("| Computed by | KL divergence |\n|---|--:|")
    for name, figure in figures.items():
        print(f"| {name} | {figure:.5f} |")


def measure_costs(work: Path) -> None:
    large = make_once(work / "large", lambda path: uqff.make_model(path, **_LARGE))
    print("| Model | Command | Seconds | CPU seconds | Peak MiB |\n|---|---|--:|--:|--:|")
    for name, source, options in (("SmolLM2", smollm2(), ()), ("6 GB", large, ("--tokens", 1024))):
        export = make_once(work / f"{name}-q4_0", partial(uqff.quantize, source, type="q4_0"))
        for command, *arguments in (
            ("calibrate", source, "-o", work / "imatrix.gguf", "--force"),
            ("evaluate", export, "--original", source),
        ):
            run = measure([sys.executable, "-m", "uqff", command, *arguments, *options])
            figures = f"{run.seconds:.0f} | {run.cpu_seconds:.0f} | {run.peak_mib:.0f}"
            print(f"| {name} | {command} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["texts", "agreement", "cost"])
    parser.add_argument("--work", type=Path, required=True, help="a folder for the models")
    parser.add_argument("--peer-text", type=Path, help="a text that others calibrate on")
    parser.add_argument("--text", type=Path, action="append", default=[], help="to measure on")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    transformers.logging.disable_progress_bar()
    if options.part == "agreement":
        compare_programs(options.work)
    elif options.part == "cost":
        measure_costs(options.work)
    elif options.peer_text is None:
        parser.error("texts needs --peer-text")
    else:
        compare_texts(options.work, options.peer_text, options.text)


if __name__ == "__main__":
    main()

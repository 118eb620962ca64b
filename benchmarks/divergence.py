"""Measure the KL divergence of exports from the unquantized SmolLM2.

    python -m benchmarks.divergence --work DIR [--types q2k,q4k] [--tokens 8192] [--no-imatrix]

The exports are ours, with and without an importance matrix, and those of mistral.rs. Each is
decoded by `uqff.load` and run in float32 by transformers, so only the weights differ. The text is
Python's language reference, in separate windows. The importance matrix comes from `llama-imatrix`,
run on docstrings of the standard library. Neighbouring tokens are not independent, so the noise is
the standard error of the paired differences over windows. It covers the choice of text, and not
the luck of one rounding of one model.

The work folder keeps the exports of mistral.rs, the importance matrix, the reference and each
export's divergences. Our exports are made anew on every run, and are run again only if their bytes
have changed.
"""

import argparse
import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import uqff
from benchmarks.common import make_once, run_program, smollm2
from benchmarks.exports import export_with_mistralrs
from benchmarks.paired import describe_change
from benchmarks.texts import make_calibration_text, make_test_text
from uqff.storage.buffers import Array


class Bench:
    def __init__(self, work: Path, tokens: int, window: int, calibration_tokens: int) -> None:
        self.work, self.source, self.calibration_tokens = work, smollm2(), calibration_tokens
        text = make_test_text()
        ids = transformers.AutoTokenizer.from_pretrained(self.source)(text, verbose=False).input_ids
        if not window < tokens <= len(ids):
            raise SystemExit(f"choose more than {window} tokens, and at most {len(ids)}")
        starts = np.linspace(0, len(ids) - window, -(-tokens // window)).astype(int)
        self.windows = torch.tensor([ids[start : start + window] for start in starts])
        self.key = hashlib.sha256(repr(self.windows.tolist()).encode()).hexdigest()[:12]

    @cached_property
    def model(self) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(
            self.source, dtype=torch.float32
        ).eval()

    @cached_property
    def reference(self) -> tuple[Any, Any]:
        """Return the last hidden states and the head, which take less room than their logits."""

        def make(path: Path) -> None:
            np.save(
                path,
                torch.cat(
                    [self.model.model(ids[None]).last_hidden_state for ids in self.windows]
                ).numpy(),
            )

        hidden = np.load(make_once(self.work / f"reference-{self.key}.npy", make))
        return torch.from_numpy(hidden), self.model.lm_head.weight.clone()

    @cached_property
    def imatrix(self) -> Path:
        def make(path: Path) -> None:
            model, text = self.work / "dense.gguf", self.work / "calibration.txt"
            uqff.convert(self.source, model, to="gguf", force=True)
            text.write_text(make_calibration_text(), "utf-8")
            chunks = max(1, self.calibration_tokens // 512)
            run_program(
                "llama-imatrix",
                "-m",
                model,
                "-f",
                text,
                "-o",
                path,
                "-c",
                512,
                "--chunks",
                chunks,
                "--no-ppl",
            )
            model.unlink()

        return make_once(self.work / f"imatrix-{self.calibration_tokens}.gguf", make)

    def ours(self, type: str, imatrix: Path | None) -> Path:
        folder = self.work / f"ours-{type}{'-imatrix' * bool(imatrix)}"
        uqff.quantize(self.source, folder, type, imatrix=imatrix, force=True)
        return folder

    def divergence(self, export: Path) -> Array:
        """The mean of KL(reference, export) over each window's tokens, in nats."""

        def make(path: Path) -> None:
            hidden, head = self.reference  # before the model's weights are replaced
            weights = uqff.load(export, dtype="f32", framework="torch")
            if self.model.config.tie_word_embeddings:
                weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
            self.model.load_state_dict(weights)
            means = []
            for ids, states in zip(self.windows, hidden, strict=True):
                p, q = (
                    logits.log_softmax(-1)
                    for logits in (states @ head.T, self.model(ids[None]).logits[0])
                )
                means.append(float((p.exp() * (p - q)).sum(-1).mean()))
            np.save(path, means)

        digest = hashlib.sha256()
        for file in [*sorted(export.glob("*.uqff")), export / "residual.safetensors"]:
            digest.update(file.read_bytes())
        name = f"kl-{export.name}-{digest.hexdigest()[:12]}-{self.key}.npy"
        means: Array = np.load(make_once(self.work / name, make))
        return means


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--work", type=Path, required=True, help="a folder to keep results in between runs"
    )
    parser.add_argument("--types", default="q2k,q4k,q6k,afq4,mxfp4")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--window", type=int, default=256, help="tokens that are run together")
    parser.add_argument("--calibration-tokens", type=int, default=4096)
    parser.add_argument("--no-imatrix", action="store_true", help="leave out what needs llama.cpp")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    bench = Bench(options.work, options.tokens, options.window, options.calibration_tokens)
    print(
        f"{bench.windows.numel():,} tokens in {len(bench.windows)} windows; "
        "± is one paired standard error\n"
    )
    print(
        "| Type | mistral.rs | Ours | Against mistral.rs | With an imatrix | Against ours |\n|---|"
        + "--:|" * 5
    )
    for type in options.types.split(","):
        reference, ours = (
            bench.divergence(export_with_mistralrs(bench.source, bench.work, type)),
            bench.divergence(bench.ours(type, None)),
        )
        cells = [
            type,
            f"{reference.mean():#.3g}",
            f"{ours.mean():#.3g}",
            describe_change(ours, reference),
            "",
            "",
        ]
        if not options.no_imatrix:
            guided = bench.divergence(bench.ours(type, bench.imatrix))
            cells[-2:] = f"{guided.mean():#.3g}", describe_change(guided, ours)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

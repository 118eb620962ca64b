"""Measure the KL divergence of `--to mlx` beside that of `mlx_lm.convert -q`.

    python -m benchmarks.mlx --work DIR [--bits 3,4] [--windows 32]

mlx_lm loads and decodes each folder of SmolLM2, and transformers runs those weights in float32, as
MLX is too slow on a CPU. So no code of ours has a part in the measuring.

The text is Python's language reference, in separate windows. The importance matrix comes from
`uqff.calibrate` on docstrings of the standard library. The noise is the standard error of the
paired differences over the windows. It covers the choice of text, and not the luck of one rounding.

The work folder keeps the importance matrix and the peer's folders.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.utils
import mlx_lm.utils
import numpy as np
import torch
import transformers

import uqff
from benchmarks.common import make_once, run_program, smollm2
from benchmarks.paired import describe_change
from benchmarks.texts import make_calibration_text, make_test_text
from uqff.storage.buffers import Array

_EMBEDDING = "model.embed_tokens.weight"
_WINDOW_TOKENS = 256
_CALIBRATION_TOKENS = 4096


class Bench:
    """SmolLM2, with the text and the predictions that its folders are judged by."""

    def __init__(self, work: Path, window_count: int) -> None:
        work.mkdir(parents=True, exist_ok=True)
        self.source, self.work = smollm2(), work
        self.imatrix = make_once(work / "imatrix.gguf", self._calibrate)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.source)
        ids = torch.tensor([tokenizer(make_test_text(), verbose=False).input_ids])
        starts = np.linspace(0, ids.numel() - _WINDOW_TOKENS, window_count).astype(int)
        self.windows = [ids[:, start : start + _WINDOW_TOKENS] for start in starts]
        self.model = transformers.LlamaForCausalLM.from_pretrained(self.source, dtype=torch.float32)
        self.reference = list(map(self._predict, self.windows))

    def quantize_with_uqff(self, bits: int, is_guided: bool) -> Path:
        folder, imatrix = self.work / "ours", self.imatrix if is_guided else None
        uqff.quantize(self.source, folder, f"afq{bits}", to="mlx", imatrix=imatrix, force=True)
        return folder

    def quantize_with_peer(self, bits: int) -> Path:
        command = [sys.executable, "-m", "mlx_lm", "convert", "-q", "--q-bits", bits]
        return make_once(
            self.work / f"peer-{bits}",
            lambda path: run_program(*command, "--hf-path", self.source, "--mlx-path", path),
        )

    def measure(self, folder: Path) -> tuple[int, Array]:
        """Return the size of a folder's weights, and the mean divergence in each window."""
        weights = _decode_with_mlx(folder)
        self.model.load_state_dict(weights | {"lm_head.weight": weights[_EMBEDDING]})
        means = [
            float((expected.exp() * (expected - self._predict(window))).sum(-1).mean())
            for window, expected in zip(self.windows, self.reference, strict=True)
        ]
        return sum(file.stat().st_size for file in folder.glob("*.safetensors")), np.array(means)

    def _predict(self, window: Any) -> Any:
        with torch.no_grad():
            return self.model(window).logits[0].log_softmax(-1)

    def _calibrate(self, path: Path) -> None:
        (text := self.work / "calibration.txt").write_text(make_calibration_text(), "utf-8")
        uqff.calibrate(self.source, path, text=[text], tokens=_CALIBRATION_TOKENS)


def _decode_with_mlx(folder: Path) -> dict[str, Any]:
    model, _ = mlx_lm.utils.load_model(folder)
    model.set_dtype(mx.float32)
    weights = mlx.utils.tree_flatten(mlx_lm.utils.dequantize_model(model).parameters())
    return {name: torch.from_numpy(np.array(weight)) for name, weight in weights}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--work", type=Path, required=True, help="a folder to keep files in")
    parser.add_argument("--bits", default="4")
    parser.add_argument("--windows", type=int, default=32)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    bench = Bench(options.work, options.windows)
    print("| Bits | Made by | Bytes | KL divergence | Difference |\n|--:|---|--:|--:|--:|")
    for bits in map(int, options.bits.split(",")):
        nbytes, peer = bench.measure(bench.quantize_with_peer(bits))
        print(f"| {bits} | `mlx_lm.convert -q` | {nbytes:,} | {peer.mean():#.3g} | |")
        for maker, is_guided in (("uqff", False), ("uqff with an importance matrix", True)):
            nbytes, ours = bench.measure(bench.quantize_with_uqff(bits, is_guided))
            figures = f"{nbytes:,} | {ours.mean():#.3g} | {describe_change(ours, peer)}"
            print(f"| | {maker} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

"""Measure every type's speed and error on one thread, beside those of ggml and mistral.rs.

    python -m benchmarks.kernels

The weights are SmolLM2's `down_proj` matrices, as float32. Each time is the best of several runs,
taken in turns with the peer's. The exit status is 1 if a goal is missed.
"""

import argparse
import contextlib
import json
import mmap
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from benchmarks import _ggml
from benchmarks.common import TINY_LLAMA, race, smollm2
from uqff.quant import floats, kernels
from uqff.quant.codec import MAIN, Codec
from uqff.quant.dtypes import BF16, F32, to_array, to_bytes
from uqff.quant.types import ENCODED_TYPES, TYPES
from uqff.storage.buffers import Array, Bytes, allocate, as_bytes

LAYERS = (2, 15, 28)
DECODING_GOAL = 1.25


@dataclass(frozen=True)
class Goal:
    # The ggml type whose encoder sets the pace, or "mistralrs" for the whole job of mistral.rs.
    peer: str | None = None
    speedup: float = 0
    saving: float | None = 0  # of the peers' lowest RMSE; None asks for mistral.rs's very bytes
    fast_decoding: bool = True


GOALS = {
    **{name: Goal(name, 1.5, None) for name in ("q4_0", "q4_1", "q5_0", "q5_1")},
    "q8_0": Goal("q8_0", 4, None),
    **{name: Goal(saving=None) for name in ("q8_1", "q8k")},
    **{
        name: Goal(name, times)
        for name, times in {"q2k": 15, "q3k": 4, "q4k": 15, "q5k": 15, "q6k": 8}.items()
    },
    **{f"afq{bits}": Goal("q4k", 10, 0.05) for bits in (2, 3, 4, 6, 8)},
    **{name: Goal(name, 10, fast_decoding=False) for name in ("iq4_nl", "iq4_xs")},
    "mxfp4": Goal("mxfp4", 2, 0.3),
    "f8q8": Goal("mxfp4", 2, 0.7, fast_decoding=False),
    **{name: Goal("mistralrs", 5, fast_decoding=False) for name in ("hqq4", "hqq8")},
    "fp8": Goal(saving=None, fast_decoding=False),
}


def read_tensors(path: Path) -> dict[str, tuple[list[int], Bytes]]:
    entries = safetensors.deserialize(path.read_bytes())
    return {name: (entry["shape"], as_bytes(entry["data"])) for name, entry in entries}


def write_excerpt(source: Path, folder: Path) -> tuple[dict[str, Array], int]:
    """Write three layers of the model with a small vocabulary, which are exported in seconds.

    The result is their tensors and their number of weights.
    """
    tensors = {
        name: floats.widen(data, BF16).reshape(shape)
        for name, (shape, data) in read_tensors(source / "model.safetensors").items()
    }
    small = json.loads((TINY_LLAMA / "config.json").read_text())
    excerpt = {"model.norm.weight": tensors["model.norm.weight"]}
    excerpt["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][
        : small["vocab_size"]
    ]
    for new, old in enumerate(LAYERS):
        prefix = f"model.layers.{old}."
        excerpt |= {
            name.replace(prefix, f"model.layers.{new}."): t
            for name, t in tensors.items()
            if prefix in name
        }
    folder.mkdir()
    safetensors.numpy.save_file(excerpt, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config |= {
        "num_hidden_layers": len(LAYERS),
        "vocab_size": small["vocab_size"],
        "torch_dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config))
    for path in TINY_LLAMA.glob("tokenizer*.json"):
        shutil.copy(path, folder)
    return {name: t for name, t in tensors.items() if "down_proj" in name}, sum(
        t.size for t in excerpt.values()
    )


def export_with_mistralrs(
    source: Path, codec: Codec, shape: tuple[int, ...]
) -> tuple[list[dict[str, Bytes]], float]:
    """Return mistral.rs's parts for each `down_proj`, and the seconds that its whole job took."""
    os.environ.update(
        RUST_LOG="off", RAYON_NUM_THREADS="1", CANDLE_NUM_THREADS="1"
    )  # read on import
    import mistralrs

    with tempfile.TemporaryDirectory() as folder:
        which: Any = mistralrs.Which.Plain(model_id=str(source), write_uqff=f"{folder}/model.uqff")
        start = time.perf_counter()
        mistralrs.Runner(which=which, in_situ_quant=codec.name, token_source="none")
        seconds = time.perf_counter() - start
        entries = read_tensors(Path(folder, "model-0.uqff"))
    keys = [f"model.layers.{index}.mlp.down_proj.weight" for index in range(len(LAYERS))]
    return [
        {p: entries[key if p == MAIN else f"{key}.{p}"][1] for p in codec.parts(shape)}
        for key in keys
    ], seconds


def fresh(nbytes: int) -> Bytes:
    """Map untouched pages as numpy does. `np.empty` would hand back memory that was freed."""
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return as_bytes(pages)


def decoded(codec: Codec, parts: dict[str, Bytes], count: int) -> Array:
    out = allocate(F32.nbytes(count))
    codec.decode(parts, out, F32)
    return to_array(out, F32)


def rmse(found: list[Array], sources: list[Array]) -> float:
    source = np.concatenate(sources, axis=None).astype(np.float64)
    return float(np.linalg.norm(np.concatenate(found, axis=None) - source) / np.linalg.norm(source))


class Bench:
    def __init__(self, excerpt: Path) -> None:
        self.ggml, self.excerpt = _ggml.Library(), excerpt
        matrices, self.excerpt_size = write_excerpt(smollm2(), excerpt)
        self.weights = [matrices[f"model.layers.{layer}.mlp.down_proj.weight"] for layer in LAYERS]
        self.size = sum(weight.size for weight in self.weights)
        self.everything = np.concatenate(list(matrices.values()))
        self.missed: list[str] = []

    def judge(self, name: str, text: str, met: bool) -> str:
        if not met:
            self.missed.append(f"{name}: {text}")
        return text if met else f"**{text}**"

    def encode(self, codec: Codec) -> list[dict[str, Bytes]]:
        return [codec.encode(to_bytes(weight), F32) for weight in self.weights]

    def speed(self, codec: Codec, goal: Goal, their_seconds: float) -> list[str]:
        runners: list[Callable[[], object]] = [lambda: self.encode(codec)]
        if peer := goal.peer if goal.peer in _ggml.CODES else None:
            runners.append(lambda: [self.ggml.quantize(peer, weight) for weight in self.weights])
        ours, *others = (
            self.size / seconds / 1e6 for seconds in race(7 if goal.speedup > 4 else 40, *runners)
        )
        if goal.peer is None:
            return [f"{ours:.0f}", "", ""]
        theirs = others[0] if others else self.excerpt_size / their_seconds / 1e6
        ratio = self.judge(
            codec.name, f"{ours / theirs:.1f} ({goal.speedup})", ours / theirs >= goal.speedup
        )
        return [f"{ours:.0f}", f"{theirs:.1f} {goal.peer}", ratio]

    def error(self, codec: Codec, goal: Goal, their_parts: list[dict[str, Bytes]]) -> list[str]:
        name, our_parts = codec.name, self.encode(codec)
        ours, reference = (
            rmse([decoded(codec, parts, self.weights[0].size) for parts in layers], self.weights)
            for layers in (our_parts, their_parts)
        )
        ggml = self.ggml_error(name) if name in _ggml.CODES else None
        if goal.saving is None:
            same = all(
                np.array_equal(a[key], b[key])
                for a, b in zip(our_parts, their_parts, strict=True)
                for key in b
            )
            verdict = self.judge(name, "same bytes" if same else "other bytes", same)
        else:
            # A goal above zero is measured from mistral.rs alone.
            saving = 1 - ours / (min(reference, ggml) if ggml and not goal.saving else reference)
            verdict = self.judge(name, f"{saving:.1%} ({goal.saving:.0%})", saving >= goal.saving)
        return [f"{ours:.5f}", f"{reference:.5f}", f"{ggml:.5f}" if ggml else "", verdict]

    def ggml_error(self, name: str) -> float:
        blocks = [self.ggml.quantize(name, weight) for weight in self.weights]
        shape = self.weights[0].shape
        return rmse([self.ggml.dequantize(name, data, shape) for data in blocks], self.weights)

    def error_against_ggml(self, codec: Codec) -> list[str]:
        """Do as `error` does, for a type that mistral.rs lacks."""
        values = [decoded(codec, parts, self.weights[0].size) for parts in self.encode(codec)]
        ours, ggml = rmse(values, self.weights), self.ggml_error(codec.name)
        verdict = self.judge(codec.name, f"{1 - ours / ggml:.1%} (0%)", ours <= ggml)
        return [f"{ours:.5f}", "", f"{ggml:.5f}", verdict]

    def decoding(self, codec: Codec, goal: Goal) -> list[str]:
        """Time decoding all 30 matrices against filling as much memory, fresh and used before."""
        parts, nbytes = codec.encode(to_bytes(self.everything), F32), self.everything.nbytes
        used = fresh(nbytes)
        ours, fill, ours_used, fill_used = race(
            15,
            lambda: codec.decode(parts, fresh(nbytes), F32),
            lambda: fresh(nbytes).view(np.float32).fill(1),
            lambda: codec.decode(parts, used, F32),
            lambda: used.view(np.float32).fill(1),
        )
        text = f"{ours / fill:.2f}"
        if goal.fast_decoding:
            text = self.judge(codec.name, f"{text} ({DECODING_GOAL})", ours / fill <= DECODING_GOAL)
        return [text, f"{ours_used / fill_used:.2f}"]

    def row(self, name: str) -> list[str]:
        codec, goal = ENCODED_TYPES[name], GOALS[name]
        if name in TYPES:
            parts, seconds = export_with_mistralrs(self.excerpt, codec, self.weights[0].shape)
            errors = self.error(codec, goal, parts)
        else:
            seconds, errors = 0, self.error_against_ggml(codec)
        return [name, *self.speed(codec, goal, seconds), *errors, *self.decoding(codec, goal)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="by default all")
    names = parser.parse_args().types
    print(
        f"Kernels: {kernels.choose_variant()}. "
        "Speeds in million weights a second; relative RMSE; goals in brackets.\n"
    )
    head = [
        "Type",
        "Encode",
        "Peer",
        "Times",
        "RMSE",
        "mistral.rs",
        "ggml",
        "Saved",
        "Decode / fill",
        "In used memory",
    ]
    print("|", " | ".join(head), "|\n" + "|---" * len(head) + "|")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder, "excerpt"))
        for name in names or GOALS:
            print("|", " | ".join(bench.row(name)), "|", flush=True)
    print("\nMissed:", "; ".join(bench.missed) or "nothing")
    return 1 if bench.missed else 0


if __name__ == "__main__":
    sys.exit(main())

"""Measure large jobs: planning, resuming, growth of time and memory, and remote requests.

    python -m benchmarks.large [plan] [resume] [scaling] [remote] [--scale 0.1] [--folder DIR]

`scaling` needs 16 GB of disk at full scale. The exit status is 1 if a target is missed.
"""

import argparse
import hashlib
import json
import math
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np

import uqff
from benchmarks.common import measure, smollm2
from uqff.architectures.blueprint import draw_blueprint
from uqff.formats.shard_sizes import split_by_size

Shapes = Mapping[str, tuple[int, ...]]
Line = tuple[str, bool]  # a result, and whether it meets its target

GB = 10**9
UQFF = [sys.executable, "-m", "uqff"]
TYPES = ("q4k", "hqq4", "fp8")


def _nbytes(shape: tuple[int, ...]) -> int:
    return 2 * math.prod(shape)


def _write(folder: Path, shapes: Shapes, *, sparse: bool = False) -> int:
    """Write BF16 shards of 5 GB, of repeated noise or of holes, and return the weights' size."""
    noise = (np.random.default_rng(0).standard_normal(4_000_037, np.float32) / 50).view(
        np.uint32
    ) >> 16
    block = noise.astype("<u2").tobytes()
    shards, index = split_by_size(shapes, lambda name: _nbytes(shapes[name]), 5 * GB), {}
    for number, names in enumerate(shards, 1):
        file_name, header, end = f"model-{number:05}-of-{len(shards):05}.safetensors", {}, 0
        for name in names:
            header[name] = {
                "dtype": "BF16",
                "shape": shapes[name],
                "data_offsets": [end, end + _nbytes(shapes[name])],
            }
            index[name], end = file_name, end + _nbytes(shapes[name])
        text = json.dumps(header).encode()
        with open(folder / file_name, "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for at in () if sparse else range(0, end, len(block)):
                file.write(block[: end - at])
            file.truncate(8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )
    return sum(map(_nbytes, shapes.values()))


def _describe(folder: Path, architecture: str, **changes: int) -> Shapes:
    """Write a model's side files, and return the shapes of its tensors."""
    uqff.make_model(folder, architecture)
    (folder / "model.safetensors").unlink()
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    plan = draw_blueprint(config)
    assert plan is not None
    return plan.list_shapes()


def _llama(folder: Path, nbytes: float) -> int:
    layers = max(1, round(nbytes / 94e6))
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    }
    return _write(folder, _describe(folder, "llama", num_hidden_layers=layers, **sizes))


def _one_tensor(folder: Path, nbytes: float) -> int:
    folder.mkdir()
    return _write(folder, {"layer.weight": (max(64, round(nbytes / 2 / 16384)), 16384)})


def _quantize(source: object, type: str, output: Path) -> list[str]:
    return [*UQFF, "quantize", str(source), "-t", type, "-o", str(output)]


def _hashes(folder: Path) -> dict[str, str]:
    def digest(path: Path) -> str:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return {path.name: digest(path) for path in folder.iterdir()}


def plan(work: Path, scale: float) -> Iterator[Line]:
    sizes = {
        "hidden_size": 3584,
        "moe_intermediate_size": 1536,
        "num_experts": 256,
        "vocab_size": 151_936,
    }
    heads = {"num_attention_heads": 28, "num_key_value_heads": 4, "head_dim": 128}
    shapes = _describe(
        work / "in", "qwen3_moe", num_hidden_layers=max(1, round(118 * scale)), **sizes, **heads
    )
    nbytes = _write(work / "in", shapes, sparse=True)
    run = measure([*_quantize(work / "in", "q4k", work / "out"), "--dry-run"])
    text = f"{nbytes / GB:,.0f} GB in {len(shapes):,} tensors: "
    text += f"{run.seconds:.1f} s, {run.peak_mib:.0f} MiB"
    yield f"{text} (targets: 30 s, 500 MiB)", run.seconds < 30 and run.peak_mib < 500


_JOB_THAT_DIES = """
import os, sys, uqff
def die_near_the_end(done, total):
    if done > 0.9 * total:
        os._exit(0)
uqff.quantize(sys.argv[1], sys.argv[2], "q4k", progress=die_near_the_end)
"""


def resume(work: Path, scale: float) -> Iterator[Line]:
    nbytes = _llama(work / "in", 4 * GB * scale)
    full = measure(_quantize(work / "in", "q4k", work / "whole")).seconds
    measure([sys.executable, "-c", _JOB_THAT_DIES, work / "in", work / "out"])
    command = _quantize(work / "in", "q4k", work / "out")
    rest, same = measure(command).seconds, _hashes(work / "out") == _hashes(work / "whole")
    text = f"{nbytes / GB:.1f} GB to one q4k shard: "
    text += f"{full:.1f} s whole, {rest:.1f} s after a kill at 90%"
    yield (
        f"{text}, ratio {rest / full:.2f} (target: 0.33); same bytes: {same}",
        same and rest < full / 3,
    )


def _warm(folder: Path) -> None:
    """Bring a model into the page cache, where a small one would be anyway."""
    buffer = bytearray(1 << 22)
    for path in folder.iterdir():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def scaling(work: Path, scale: float) -> Iterator[Line]:
    first: dict[str, float] = {}
    for label, make, gigabytes in (
        ("checkpoint", _llama, 1),
        ("checkpoint", _llama, 10),
        ("tensor", _one_tensor, 2),
    ):
        size = make(work / "in", gigabytes * GB * scale) / GB
        for type in TYPES:
            _warm(work / "in")
            run = measure(_quantize(work / "in", type, work / "out"))
            shutil.rmtree(work / "out")
            growth = run.seconds / size / first.setdefault(type, run.seconds / size)
            text = f"{type:4} {size:5.2f} GB {label:10} {run.seconds:6.1f} s"
            text += f" {size / run.seconds * 1000:5.0f} MB/s {run.peak_mib:4.0f} MiB,"
            text += f" time per GB {growth:.2f} of the first (targets: 300 MiB, 1.25)"
            yield text, run.peak_mib < 300 and (growth < 1.25 or label == "tensor")
        shutil.rmtree(work / "in")


class _Ranges(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    root: Path
    sent: list[int]

    def do_GET(self) -> None:
        path, count = self.root / self.path.lstrip("/"), 0
        self.send_response(206 if path.is_file() else 404)
        if path.is_file():
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            count = min(last + 1, size := path.stat().st_size) - start
            self.send_header("Content-Range", f"bytes {start}-{start + count - 1}/{size}")
            self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(count))
        self.end_headers()
        self.sent.append(count)
        if count:
            with open(path, "rb") as file:
                self.connection.sendfile(file, start, count)

    def log_message(self, *_: Any) -> None:
        pass


def remote(work: Path, scale: float) -> Iterator[Line]:
    sizes = {"smollm2": uqff.quantize(smollm2(), work / "smollm2", "q4k").nbytes}
    sizes |= {
        "checkpoint": _llama(work / "checkpoint", GB * scale),
        "tensor": _one_tensor(work / "tensor", GB * scale),
    }
    _Ranges.root = work
    with ThreadingHTTPServer(("127.0.0.1", 0), _Ranges) as server:
        server.socket.listen(64)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, type in [
            ("smollm2", ""),
            *((name, type) for name in ("checkpoint", "tensor") for type in TYPES),
        ]:
            url, _Ranges.sent = f"http://127.0.0.1:{server.server_port}/{name}/", []
            run = measure(_quantize(url, type, work / "out") if type else [*UQFF, "inspect", url])
            shutil.rmtree(work / "out", ignore_errors=True)
            share = sum(_Ranges.sent) / sizes[name]
            text = f"{type or 'inspect':7} {sizes[name] / GB:.2f} GB {name:10}"
            text += f" {len(_Ranges.sent):5} requests"
            yield (
                f"{text}, {share:7.2%} of its bytes, {run.peak_mib:.0f} MiB",
                bool(type) or share < 0.02,
            )
        server.shutdown()


PARTS: dict[str, Callable[[Path, float], Iterator[Line]]] = {
    f.__name__: f for f in (plan, resume, scaling, remote)
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--folder", help="where to put the files, which are removed afterwards")
    options, missed = parser.parse_args(), False
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    for name in options.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=options.folder) as work:
            for text, met in PARTS[name](Path(work), options.scale):
                print(f"{name}: {text}{'' if met else '  MISSED'}", flush=True)
                missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

"""Other programs confirm the cases, and have the scores that the docs give them."""

import hashlib
import json
import math
import sys

import numpy as np
import pytest

from benchmarks import _ggml
from tests.conformance.adapters import CASES, find_documented_failures, find_documented_score
from tests.peers import need, node_package, program
from tests.support import FIXTURES, ROOT, relative_rmse, unpack
from uqff.conformance.calling import Program
from uqff.conformance.cases.gguf import PORTABLE_BLOCK_TYPES
from uqff.conformance.runner import Selection, run_case, run_suite

pytestmark = pytest.mark.peer

SUITE = FIXTURES / "conformance"
HANGING = {"gguf-py": ["gguf/malformed/array-huge", "gguf/malformed/array-length-wide"]}


def expected(folder):
    return json.loads((folder / "case.json").read_bytes())["expected"]


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize(
    ("package", "needed", "adapter"),
    [
        ("`safetensors`", "safetensors", "safetensors_adapter.py"),
        ("gguf-py", "gguf", "gguf_adapter.py"),
        ("`ztensor`", "ztensor", "ztensor_adapter.py"),
        ("`@huggingface/gguf`", "@huggingface/gguf", "huggingface_gguf_adapter.cjs"),
    ],
)
def test_a_package_has_the_documented_score_and_failures(package, needed, adapter):
    if adapter.endswith(".py"):
        need(needed)
        command = [sys.executable, "-B", str(ROOT / "spec" / adapter)]
    else:
        command = [str(node_package(needed)), str(ROOT / "spec" / adapter)]
    hanging = HANGING.get(package, [])
    with Program(command) as implementation:
        report = run_suite(implementation, CASES, Selection(skip=hanging))
    results = [result for result in report.results if result.status != "skipped"]
    for path in hanging:
        results.append(run_case(Program(command, timeout=3), path, CASES[path]))
        assert results[-1].reason.startswith("no answer")

    failed = {result.case for result in results if result.status == "failed"}
    assert failed == find_documented_failures(package)
    assert (len(results) - len(failed), len(results)) == find_documented_score(package)
    assert report.warnings == ()
    path = next(result.case for result in results if result.status == "base")  # a refusal
    assert run_case(Program(command), path, CASES[path]).status == "base"


@pytest.mark.parametrize("type", [*PORTABLE_BLOCK_TYPES, "mxfp4"])
def test_ggmls_own_quantizers_stay_within_the_bounds_for_writers(type):
    program("llama-quantize")
    ggml, tensors = _ggml.Library(), CASES[f"encode/valid/{type}-in-gguf"].tensors
    weights = [tensor for name, tensor in tensors.items() if name.endswith(".weight")]
    assert len(weights) >= 6
    for weight in weights:
        numbers = weight.source.read_numbers(math.prod(weight.source.shape))
        rows = np.array(numbers, np.float32).reshape(-1, weight.source.shape[-1])
        decoded = ggml.dequantize(type, ggml.quantize(type, rows), rows.shape)
        assert relative_rmse(decoded, rows) <= weight.describe()["max_error"]


def test_the_safetensors_package_reads_every_file_of_every_valid_case():
    safetensors = need("safetensors")
    paths = [
        path
        for suffix in ("safetensors", "uqff")
        for path in SUITE.glob(f"*/valid/**/[!.]*.{suffix}")
    ]
    assert len(paths) > 150
    for path in paths:
        entries = dict(safetensors.deserialize(path.read_bytes()))
        if path.parts[-4] == "safetensors":
            found = {
                k: (e["dtype"].lower(), list(map(str, e["shape"])), sha256(e["data"]))
                for k, e in entries.items()
            }
            assert found == {
                k: (t["type"], t["shape"], t["sha256"])
                for k, t in expected(path.parent)["tensors"].items()
            }


@pytest.mark.parametrize(
    "type", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2k", "q3k", "q4k", "q5k", "q6k"]
)
def test_the_gguf_package_decodes_the_expected_values(type):
    """It has no decoder for q8_1 and q8k."""
    gguf, folder = need("gguf"), SUITE / f"uqff-1/valid/ggml-{type}"
    entries, _ = unpack(folder / "model-0.uqff")
    code = gguf.GGMLQuantizationType(int.from_bytes(entries["layers.0.weight.dtype"][2], "little"))
    assert code.name == type.upper().replace("K", "_K")
    values = gguf.quants.dequantize(np.frombuffer(entries["layers.0.weight"][2], np.uint8), code)
    assert (
        sha256((values + np.float32(0)).astype("<f4"))
        == expected(folder)["tensors"]["layers.0.weight"]["sha256"]
    )


@pytest.mark.parametrize("name", ["rows", "columns", "grid", "replicas", "cube-and-scalar"])
def test_torch_joins_the_expected_tensors(name):
    torch, dcp, folder = (
        need("torch"),
        need("torch.distributed.checkpoint"),
        SUITE / "dcp/valid" / name,
    )
    wanted, dtypes = (
        expected(folder)["tensors"],
        {"f32": torch.float32, "bf16": torch.bfloat16, "i64": torch.int64},
    )
    state = {
        key: torch.zeros(list(map(int, t["shape"])), dtype=dtypes[t["type"]])
        for key, t in wanted.items()
    }
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    found = {
        key: sha256(tensor.reshape(-1).view(torch.uint8).numpy()) for key, tensor in state.items()
    }
    assert found == {key: tensor["sha256"] for key, tensor in wanted.items()}

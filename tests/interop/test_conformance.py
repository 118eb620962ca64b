"""Other programs confirm the cases, and the safetensors package scores as the docs say."""

import hashlib
import json
import re
import runpy
import sys

import numpy as np
import pytest

from tests.peers import need
from tests.support import FIXTURES, ROOT, unpack
from uqff.conformance.cases import generate_all_cases
from uqff.conformance.runner import process_door, run_case, run_suite

pytestmark = pytest.mark.peer

SUITE = FIXTURES / "conformance"
ADAPTER = ROOT / "spec/safetensors_adapter.py"


def expected(folder):
    return json.loads((folder / "case.json").read_bytes())["expected"]


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def test_the_safetensors_package_has_the_documented_score():
    assert need("safetensors").__version__.startswith("0.8.")
    cases, page = generate_all_cases(), (ROOT / "docs/conformance.md").read_text("utf-8")
    report = run_suite(runpy.run_path(str(ADAPTER))["answer"], cases)
    ran = report.total.cases - report.total.skipped
    assert f"passes {report.total.passed} of the {ran} cases" in page
    failed = {result.case for result in report.results if result.status == "failed"}
    assert failed == set(re.findall(r"(?m)^\| `(safetensors/\S+)` \|", page))
    path = "safetensors/valid/dtype-bf16"
    assert (
        run_case(process_door([sys.executable, str(ADAPTER)]), path, cases[path]).status == "strict"
    )


def test_the_safetensors_package_reads_every_file_of_every_valid_case():
    safetensors = need("safetensors")
    paths = [
        path for suffix in ("safetensors", "uqff") for path in SUITE.glob(f"*/valid/**/*.{suffix}")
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

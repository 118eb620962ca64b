"""mistral.rs loads what we write, and we read what it writes."""

import json

import numpy as np
import pytest

import uqff
from tests.interop import mistral_rs
from tests.peers import need, smollm2
from tests.support import TINY, checkpoint, f32, relative_rmse, unpack, weights
from uqff.quant.types import TYPES

pytestmark = pytest.mark.peer

LOADABLE = [name for name in TYPES if name not in ("q8_1", "q8k")]


def dense_twin(export, folder, **config):
    """A plain checkpoint of the values that we read from an export."""
    return checkpoint(
        folder,
        {name: f32(array) for name, array in uqff.load(export, dtype="f32").items()},
        **config,
    )


def test_smollm2_in_q4k_says_paris(cli, tmp_path):
    need("mistralrs")
    status, out, _ = cli("quantize", smollm2(), "-t", "q4k", "-o", tmp_path)
    assert (status, "on the C kernels" in out, "59% q4_1, 21% q5_1, 20% q4k" in out) == (
        0,
        True,
        True,
    )
    assert "Paris" in mistral_rs.complete(mistral_rs.load(tmp_path), "The capital of France is")
    with uqff.open(tmp_path) as model:
        source = weights(smollm2())
        assert model.keys() == source.keys()
        assert all(
            relative_rmse(model[name].numpy("f32"), values) < 0.12
            for name, values in source.items()
        )


@pytest.mark.parametrize("type", LOADABLE)
def test_mistral_rs_runs_every_type_with_the_values_that_we_read(tmp_path, type):
    uqff.quantize(TINY, tmp_path / "export", type, max_shard_size="300KB")
    found = mistral_rs.log_probabilities(mistral_rs.load(tmp_path / "export"))
    expected = mistral_rs.log_probabilities(
        mistral_rs.runner(dense_twin(tmp_path / "export", tmp_path / "dense"))
    )
    # For GGML types mistral.rs also rounds its activations to 8 bits.
    assert np.abs(found - expected).max() < 0.2


@pytest.mark.parametrize("type", ["q4k", "afq4", "hqq4", "fp8", "f8q8", "mxfp4"])
def test_our_entries_and_report_are_those_of_mistral_rs(tmp_path, type):
    theirs = mistral_rs.export(TINY, tmp_path / "theirs", type)
    uqff.quantize(TINY, ours := tmp_path / "ours", type)
    entries = [unpack(folder / f"{type}-0.uqff")[0] for folder in (ours, theirs)]
    described = [
        {name: e if len(e[2]) <= 8 else e[:2] for name, e in found.items()} for found in entries
    ]
    assert described[0] == described[1]
    outputs = [
        json.loads((folder / "uqff_report.json").read_text())["outputs"]
        for folder in (ours, theirs)
    ]
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("dense", ["bf16", "f16", "f32"])
def test_mistral_rs_runs_dense_layers_beside_quantized_ones(tmp_path, dense):
    uqff.quantize(TINY, tmp_path, "afq8", pin={"mlp|embed|lm_head": dense})
    expected = mistral_rs.log_probabilities(mistral_rs.runner(TINY))
    assert np.abs(mistral_rs.log_probabilities(mistral_rs.load(tmp_path)) - expected).max() < 0.1


def test_mistral_rs_picks_one_of_several_types_by_name(tmp_path):
    uqff.quantize(TINY, tmp_path, "q2k,q8_0")
    expected = mistral_rs.log_probabilities(mistral_rs.runner(TINY))
    coarse, fine = (
        mistral_rs.log_probabilities(mistral_rs.runner(tmp_path, from_uqff=name))
        for name in ("q2k", "q8_0")
    )
    assert np.abs(fine - expected).max() < 0.15 < np.abs(coarse - expected).max()


def test_a_topology_gives_the_types_that_mistral_rs_gives(tmp_path):
    topology = tmp_path / "topology.yml"
    topology.write_text(
        "0-2:\n  isq: Q8_0\n0:\n  isq: Q5K\n'/1.*v_proj/':\n  isq: AFQ4\n'/lm_head/':\n  isq: Q3K\n"
    )
    theirs = mistral_rs.export(TINY, tmp_path / "theirs", "q4k", topology=str(topology))
    (report,) = json.loads((theirs / "uqff_report.json").read_text())["outputs"]
    result = uqff.quantize(TINY, tmp_path / "ours", "q4k", topology=topology, dry_run=True)
    assert {x.name: x.type for x in result.layers} == {
        x["module"]: x["stored"] for x in report["layer_details"]
    }

"""The named mixes, against llama-quantize itself and in both runtimes."""

import re
import subprocess

import numpy as np
import pytest

import uqff
from tests.interop import llama_cpp, mistral_rs
from tests.peers import need, program
from tests.support import TINY, relative_rmse

pytestmark = pytest.mark.peer

MIXES = ["Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K"]
MIXES += ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS", "F16", "BF16"]

TIED = {"tie_word_embeddings": True}


def narrow_heads(heads, kv_heads, **config):
    """Options for as few weights as still give rows of 256 to the output projection."""
    return {"heads": heads, "kv_heads": kv_heads, "config": {"head_dim": 256 // heads, **config}}


MODELS = {
    "deep": {"layers": 17, "intermediate_size": 256, **narrow_heads(8, 2)},
    "misfit": {"layers": 9, "hidden_size": 96, "intermediate_size": 256, "heads": 3},
    "experts": {"architecture": "mixtral", "layers": 8, "experts": 8, "intermediate_size": 32},
    "fused": {"architecture": "phi3", "layers": 8, "intermediate_size": 256, "kv_heads": 1},
    "like-70b": {"layers": 80, "intermediate_size": 32, **narrow_heads(8, 1, **TIED)},
}


def make_source(folder, name):
    """Write a model as a checkpoint and as a GGUF, with an importance matrix for one tensor."""
    uqff.make_model(folder / "source", **MODELS[name])
    uqff.convert(folder / "source", folder / "dense.gguf")
    writer = need("gguf").GGUFWriter(folder / "imatrix.gguf", "")
    writer.add_string("general.type", "imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    width = MODELS[name].get("hidden_size", 256)
    writer.add_tensor("blk.0.attn_output.weight.in_sum2", np.arange(1, width + 1, dtype="f4"))
    writer.add_tensor("blk.0.attn_output.weight.counts", np.ones(1, "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def ask_llama_quantize(folder, mix, *options):
    """Return the type of each tensor, from a dry run, which spares the slow encoding."""
    command = [program("llama-quantize"), "--dry-run", *options, folder / "dense.gguf", mix]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    log = done.stderr.decode(errors="replace")
    rows = re.findall(r"\] (\S+) +- \[.*type = +(\w+),.*?(?:\((\w+)\))?$", log, re.M)
    return {name: (new or old).lower().replace("_k", "k") for name, old, new in rows}


def read_types(path):
    with uqff.open(path) as model:
        return {name: tensor.type for name, tensor in model.items()}


@pytest.mark.parametrize("with_imatrix", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_every_tensor_has_the_type_that_llama_quantize_gives_it(name, with_imatrix, tmp_path):
    make_source(tmp_path, name)
    imatrix = tmp_path / "imatrix.gguf" if with_imatrix else None
    options = ["--imatrix", imatrix] if with_imatrix else []
    keywords = {"mix": MIXES, "to": "gguf", "imatrix": imatrix, "name": "m"}
    ours = uqff.quantize(tmp_path / "source", tmp_path / "out", **keywords)
    for mix in MIXES:
        found = read_types(tmp_path / "out" / f"m-{mix}.gguf")
        assert found == ask_llama_quantize(tmp_path, mix, *options), mix
    from_gguf = uqff.quantize(tmp_path / "dense.gguf", tmp_path / "x", dry_run=True, **keywords)
    assert from_gguf.layers == ours.layers


def test_each_file_has_the_file_type_and_the_types_of_a_real_run(tmp_path):
    def describe(path):
        reader = need("gguf").GGUFReader(path)
        types = {tensor.name: tensor.tensor_type for tensor in reader.tensors}
        return reader.fields["general.file_type"].contents(), types

    uqff.make_model(tmp_path / "source", layers=1, intermediate_size=256)
    uqff.convert(tmp_path / "source", tmp_path / "dense.gguf")
    uqff.quantize(tmp_path / "dense.gguf", tmp_path, mix=MIXES, to="gguf")
    for mix in MIXES:
        llama_cpp.run("llama-quantize", tmp_path / "dense.gguf", tmp_path / "theirs.gguf", mix, 1)
        assert describe(tmp_path / f"dense-{mix}.gguf") == describe(tmp_path / "theirs.gguf"), mix


@pytest.mark.parametrize("mix", ["IQ4_NL", "IQ4_XS"])
def test_llama_cpp_computes_about_as_well_from_our_iq4_as_from_its_own(mix, tmp_path):
    uqff.convert(TINY, dense := tmp_path / "dense.gguf")
    uqff.quantize(TINY, ours := tmp_path / "ours.gguf", mix=mix)
    llama_cpp.run("llama-quantize", dense, theirs := tmp_path / "theirs.gguf", mix, 1)
    text = llama_cpp.MIXED_TEXT[:150]
    exact, *found = (llama_cpp.logits(file, text)[1] for file in (dense, ours, theirs))
    our_error, their_error = (relative_rmse(logits, exact) for logits in found)
    assert our_error < 1.1 * their_error


@pytest.mark.parametrize(
    ("architecture", "mix"), [("llama", "IQ4_XS"), ("llama", "F16"), ("mixtral", "Q5_K_M")]
)
def test_mistral_rs_runs_a_mix(architecture, mix, tmp_path):
    uqff.make_model(source := tmp_path / "source", architecture, intermediate_size=288)
    uqff.quantize(source, tmp_path / "out", mix=mix, strict=True)
    exact = mistral_rs.log_probabilities(mistral_rs.runner(source))
    found = mistral_rs.log_probabilities(mistral_rs.load(tmp_path / "out"))
    assert relative_rmse(found - found.mean(), exact - exact.mean()) < 0.3

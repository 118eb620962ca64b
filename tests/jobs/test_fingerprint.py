"""An export knows its source from a fine-tune of it, in whatever form either is stored."""

import hashlib
import json

import numpy as np
import pytest

import uqff
from tests.support import REAL, TINY, checkpoint, copy, f32, hashes, pack, unpack, weights
from uqff.storage.source import FileSource

KEY = "uqff.source_fingerprint"
DOWN = "model.layers.1.mlp.down_proj.weight"


def save(folder, arrays, **config):
    return checkpoint(folder, {name: f32(array) for name, array in arrays.items()}, **config)


def tune(arrays, name):
    """Move one tensor by a hundredth of its values, which is far less than 4 bits do."""
    noise = np.random.default_rng(0).normal(1, 0.01, arrays[name].shape)
    return arrays | {name: arrays[name] * noise}


def list_errors(model, original):
    findings = uqff.verify(model, original=original).findings
    return [finding for finding in findings if finding.severity == "error"]


def read_fingerprint(export):
    return unpack(next(export.glob("*-0.uqff")))[1].get(KEY)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return save(tmp_path_factory.mktemp("tuned") / "tuned", tune(weights(), DOWN))


@pytest.fixture
def export(tmp_path):
    uqff.quantize(TINY, tmp_path / "export", "q4k", max_shard_size="300KB")
    return tmp_path / "export"


def test_the_text_is_what_the_specification_says(export):
    def digest(data):
        return hashlib.sha256(data).hexdigest()[:8]

    expected = "1:"
    for name, values in sorted(weights().items()):
        rows = np.atleast_2d(values)
        expected += digest(name.encode()) + digest(rows[len(rows) // 2, :64].astype("<f4").data)
    assert read_fingerprint(export) == expected


@pytest.mark.parametrize("name", [DOWN, "model.embed_tokens.weight", "lm_head.weight"])
def test_verify_names_the_tensor_that_a_fine_tune_has_moved(export, tmp_path, name):
    (error,) = list_errors(export, save(tmp_path / "tuned", tune(weights(), name)))
    assert error.rule == "original-matches"
    assert f"1 of 21 tensors, such as '{name}'" in error.message


@pytest.mark.parametrize("options", [{}, {"force": True}, {"dry_run": True}])
def test_a_variant_of_a_fine_tune_does_not_join(export, tuned, options):
    before = hashes(export)
    with pytest.raises(uqff.InvalidError, match=f"q4k-0.uqff.*other weights.*{DOWN}") as caught:
        uqff.quantize(tuned, export, "q5k", **options)
    assert (caught.value.rule, hashes(export)) == ("source-shared", before)


def test_a_fine_tune_may_replace_every_variant(export, tuned):
    uqff.quantize(tuned, export, "q4k,q5k", force=True)
    assert list_errors(export, tuned) == []
    assert len(list_errors(export, TINY)) == 2


@pytest.mark.parametrize("options", [{"dtype": "f32"}, {"max_shard_size": "400KB"}])
def test_widening_and_sharding_change_nothing(export, tmp_path, options):
    uqff.convert(TINY, tmp_path / "other", "safetensors", **options)
    assert list_errors(export, tmp_path / "other") == []
    uqff.quantize(tmp_path / "other", export, "q8_0")
    assert unpack(export / "q8_0-0.uqff")[1][KEY] == unpack(export / "q4k-0.uqff")[1][KEY]


def test_a_narrowed_original_gets_a_message_that_allows_for_it(tuned, tmp_path):
    uqff.quantize(tuned, tmp_path / "export", "q4k")
    uqff.convert(tuned, tmp_path / "narrow", "safetensors", dtype="bf16")
    (error,) = list_errors(tmp_path / "export", tmp_path / "narrow")
    assert "narrowed to a smaller dtype or merged with an adapter" in error.message


def test_a_tied_model_is_the_same_under_either_name_of_its_one_matrix(tmp_path):
    arrays = weights()
    arrays["lm_head.weight"] = arrays["model.embed_tokens.weight"]
    texts = set()
    for left_out in ("", "lm_head.weight", "model.embed_tokens.weight"):
        kept = {name: array for name, array in arrays.items() if name != left_out}
        source = save(tmp_path / f"source-{left_out}", kept, tie_word_embeddings=True)
        uqff.quantize(source, output := tmp_path / f"export-{len(left_out)}", "q8_0")
        texts.add(read_fingerprint(output))
    assert [len(text) for text in texts] == [2 + 20 * 16]


def make_expert_forms():
    gate, up = np.random.default_rng(0).normal(0, 0.05, (2, 3, 512, 1024)).astype("f4")
    down = gate.swapaxes(1, 2) * 2
    stacks = {"gate_proj": gate, "up_proj": up, "down_proj": down}
    gate_up = np.hstack([gate, up])
    forms = [
        {f"{n}.{name}.weight": stack[n] for name, stack in stacks.items() for n in range(3)},
        {"gate_up_proj": gate_up, "down_proj": down},
        {"gate_up_proj": gate_up.swapaxes(1, 2), "down_proj": down.swapaxes(1, 2)},
    ]
    prefix = "model.layers.0.mlp.experts."
    return [{prefix + name: array for name, array in form.items()} for form in forms]


@pytest.fixture
def read_nbytes(monkeypatch):
    """List the length of every read from a file."""
    lengths, real = [], FileSource.read_into

    def read_into(source, offset, out):
        lengths.append(out.size)
        real(source, offset, out)

    monkeypatch.setattr(FileSource, "read_into", read_into)
    return lengths


@pytest.mark.filterwarnings("ignore::uqff.errors.UqffWarning")
def test_every_expert_counts_in_every_form_and_none_is_read_twice(tmp_path, read_nbytes):
    forms, texts = make_expert_forms(), []
    forms.append(tune(forms[0], "model.layers.0.mlp.experts.2.up_proj.weight"))
    for number, arrays in enumerate(forms):
        source = save(tmp_path / f"source{number}", arrays)
        read_nbytes.clear()
        uqff.quantize(source, tmp_path / f"export{number}", "q8_0", threads=1)
        texts.append(read_fingerprint(tmp_path / f"export{number}"))
    assert texts[0] == texts[1] == texts[2] != texts[3]

    # Joining reads the samples alone, as the residual is empty.
    read_nbytes.clear()
    uqff.quantize(tmp_path / "source2", tmp_path / "export0", "q4_0", dry_run=True)
    assert sum(read_nbytes) < (tmp_path / "source2/model.safetensors").stat().st_size / 5


def test_a_dry_run_reads_no_sample(tmp_path, read_nbytes):
    uqff.quantize(TINY, tmp_path / "out", "q4k", dry_run=True)
    sample_nbytes = 64 * 2
    assert sample_nbytes not in read_nbytes
    uqff.quantize(TINY, tmp_path / "out", "q4k,q8_0")
    assert read_nbytes.count(sample_nbytes) == len(weights())


def test_conversions_pass_it_on(export, tuned, tmp_path):
    source = export
    for name, options in [
        ("repacked", {"to": "uqff"}),
        ("split.gguf", {"max_shard_size": "300KB"}),
        ("merged.gguf", {}),
        ("back", {"to": "uqff"}),
    ]:
        uqff.convert(source, tmp_path / name, **options)
        source = tmp_path / name
        assert list_errors(source, TINY) == list_errors(source, export) == []
        assert [error.rule for error in list_errors(source, tuned)] == ["original-matches"]
    assert read_fingerprint(source) == read_fingerprint(export)


@pytest.mark.parametrize("text", [None, "2:a later form", "1:"])
def test_an_export_without_one_verifies_and_takes_variants(export, tuned, tmp_path, text):
    entries, metadata = unpack(export / "q4k-0.uqff")
    del metadata[KEY]
    (export / "q4k-0.uqff").write_bytes(pack(entries, metadata | ({KEY: text} if text else {})))
    assert list_errors(export, tuned) == []
    uqff.convert(export, tmp_path / "converted.gguf")
    assert list_errors(tmp_path / "converted.gguf", TINY) == []
    uqff.quantize(TINY, export, "q8_0")
    assert list_errors(export, TINY) == []


def test_an_export_of_mistralrs_takes_variants(tmp_path):
    export = copy(REAL / "mistralrs-0.9.5/q4k", tmp_path / "export")
    uqff.quantize(TINY, export, "q8_0")
    report = json.loads((export / "uqff_report.json").read_text())
    assert [output["quant"] for output in report["outputs"]] == ["q4k", "q8_0"]
    assert list_errors(export, TINY) == []


@pytest.mark.filterwarnings("ignore::uqff.errors.UqffWarning")
@pytest.mark.parametrize(
    ("type", "formats"), [("q8_0", ["uqff-0", "uqff"]), ("hqq4", ["gguf", "uqff"])]
)
def test_the_error_of_an_earlier_type_is_not_called_damage(tmp_path, type, formats):
    other = save(tmp_path / "other", weights() | {DOWN: -weights()[DOWN]})
    uqff.quantize(TINY, source := tmp_path / "export", type)
    for format in formats:
        uqff.convert(source, source := tmp_path / format, format, fallback="q8_0")
        findings = uqff.verify(source, original=TINY).findings
        assert [finding for finding in findings if finding.severity == "error"] == []
        assert any(f"converted from {type}" in finding.message for finding in findings)
        assert [error.rule for error in list_errors(source, other)] == ["original-matches"]

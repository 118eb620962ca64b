import shutil

import numpy as np
import pytest

import uqff
from tests.jobs.verify.damage import (
    KEY,
    LAYER,
    aligned,
    entries_of,
    found,
    json_of,
    only_message,
    overwrite,
    take,
    zero,
)
from tests.support import REAL, TINY, checkpoint, f32, floats, is_run_faithfully, pack, unpack
from uqff.architectures.registry import list_examples


@pytest.mark.parametrize(
    "architecture", [name for name in list_examples() if is_run_faithfully(name)]
)
def test_every_architecture_is_sound_as_a_checkpoint_and_as_an_export(tmp_path, architecture):
    uqff.make_model(source := tmp_path / "source", architecture=architecture, hidden_size=64)
    assert uqff.verify(source).findings == ()
    uqff.quantize(source, tmp_path / "export", "q8_0")
    assert uqff.verify(tmp_path / "export", original=source).findings == ()


def test_a_removed_layer_is_named_once_by_whichever_file_knows_of_it(ours):
    for rule, then in [
        ("digests-listed", "digests"),
        ("report-matches", "report"),
        ("config-tensors", None),
    ]:
        with entries_of(ours / "q4k-0.uqff") as entries:
            take(entries, KEY)
        assert found(ours, quick=True, original=TINY) == [(rule, LAYER)]
        if then == "digests":
            with entries_of(ours / "q4k-0.uqff", digests=False):
                pass
        elif then == "report":
            (ours / "uqff_report.json").unlink()


def test_a_removed_stack_is_one_finding(tmp_path):
    uqff.make_model(tmp_path, architecture="mixtral", format="uqff")
    (tmp_path / "uqff_report.json").unlink()
    with entries_of(tmp_path / "q8_0-0.uqff", digests=False) as entries:
        take(entries, key := "model.layers.0.block_sparse_moe.experts.up_proj")
    assert found(tmp_path) == [("config-tensors", f"{key}.weight")]


def test_each_lost_shard_is_named_and_nothing_follows_from_it(tmp_path):
    uqff.quantize(TINY, tmp_path, "q8_0", max_shard_size="200KB")
    (tmp_path / "q8_0-0.uqff").unlink()
    whole = (tmp_path / "q8_0-2.uqff").read_bytes()
    (tmp_path / "q8_0-2.uqff").write_bytes(whole[:-1000])
    missing, short = uqff.verify(tmp_path, original=TINY).findings
    assert (missing.rule, missing.file) == ("shards-complete", str(tmp_path / "q8_0-0.uqff"))
    assert (short.rule, short.file) == ("data-in-bounds", str(tmp_path / "q8_0-2.uqff"))
    assert f"{len(whole) - 1000:,} bytes of {len(whole):,}" in short.message


def test_an_index_tells_the_bytes_of_a_missing_shard(tmp_path):
    uqff.make_model(tmp_path, format="sharded")
    shard = sorted(tmp_path.glob("model-*"))[1]
    nbytes = sum(len(data) for _, _, data in unpack(shard)[0].values())
    shard.unlink()
    message = only_message(tmp_path, quick=True)
    assert shard.name in message
    assert f"it holds {nbytes:,} bytes" in message


def test_a_wrong_total_size_is_a_warning(tmp_path):
    uqff.make_model(tmp_path, format="sharded")
    with json_of(tmp_path / "model.safetensors.index.json") as index:
        index["metadata"]["total_size"] += 1
    assert found(tmp_path, "warning") == [("index-matches", None)]


def test_every_shard_set_is_checked_and_what_they_share_only_once(tmp_path):
    uqff.quantize(TINY, tmp_path, "q4k,q8_0")
    with entries_of(tmp_path / "q8_0-0.uqff", digests=False) as entries:
        zero(entries, LAYER)
    with entries_of(tmp_path / "residual.safetensors") as entries:
        overwrite(entries, "model.norm.weight", 0, bytes(4))
    shared = ("digests-match", "model.norm.weight")
    assert found(tmp_path) == [shared, ("matrix-not-blank", LAYER)]
    assert found(tmp_path, variant="q4k") == found(tmp_path / "q4k-0.uqff") == [shared]


@pytest.mark.parametrize("variant", [None, "q4k"])
def test_a_shard_that_the_report_lists_for_another_type_is_needed(tmp_path, variant):
    uqff.quantize(TINY, tmp_path, "q4k,q8_0")
    (tmp_path / "q8_0-0.uqff").unlink()
    assert "q8_0-0.uqff: this shard" in only_message(tmp_path, variant=variant)


@pytest.mark.parametrize("change", [{"layers": 3}, {"actual_counts": {"q4k": 1}}])
def test_the_report_is_held_to_the_shards(real_export, change):
    with json_of(real_export / "uqff_report.json") as report:
        report["outputs"][0] |= change
    assert found(real_export, quick=True) == [("report-matches", None)]


def test_a_shard_set_that_the_report_does_not_list(real_export):
    shutil.copy(real_export / "q4k-0.uqff", real_export / "other-0.uqff")
    assert "does not list 'other-0.uqff'" in only_message(real_export)


def test_a_broken_report_hides_nothing_else(real_export):
    (real_export / "uqff_report.json").write_text("{")
    with entries_of(real_export / "q4k-0.uqff") as entries:
        zero(entries, LAYER)
    assert found(real_export) == [("json-valid", None), ("matrix-not-blank", LAYER)]


def test_a_missing_residual_is_one_finding(real_export):
    (real_export / "residual.safetensors").unlink()
    assert found(real_export, original=TINY) == [("residual-present", None)]


def test_stray_weights_displace_the_residual(real_export):
    shutil.copy(TINY / "model.safetensors", real_export)
    assert "model.safetensors: mistral.rs would load it instead" in only_message(
        real_export, quick=True
    )


def test_a_bias_in_the_residual_is_stranded(tmp_path):
    uqff.make_model(tmp_path, architecture="qwen2", format="uqff")
    name = "model.layers.0.self_attn.q_proj.bias"
    with entries_of(tmp_path / "q8_0-0.uqff", digests=False) as entries:
        bias = entries.pop(name)
    with entries_of(tmp_path / "residual.safetensors", digests=False) as entries:
        entries[name] = bias
    assert found(tmp_path, quick=True) == [("bias-with-layer", name)]


def test_phis_misnamed_norm_is_an_error(tmp_path):
    uqff.make_model(tmp_path, architecture="phi", format="uqff")
    with entries_of(tmp_path / "residual.safetensors", digests=False) as entries:
        entries["model.norm.weight"] = entries.pop("model.final_layernorm.weight")
    assert found(tmp_path) == [("config-tensors", "model.final_layernorm.weight")]


def test_another_models_config_is_two_findings_and_not_a_flood(real_export):
    with json_of(real_export / "config.json") as config:
        config |= {"hidden_size": 512, "num_hidden_layers": 30}
    missing, misshapen = uqff.verify(real_export).findings
    assert f"likewise {28 * 9 - 1} more" in missing.message
    assert (
        "its shape is [288, 256], and config.json calls for [288, 512] (likewise 20 more"
        in misshapen.message
    )


def test_blocks_beyond_the_config_are_a_warning(real_export):
    with json_of(real_export / "config.json") as config:
        config["num_hidden_layers"] = 1
    assert found(real_export, "warning") == [
        ("config-tensors", "model.layers.1.input_layernorm.weight")
    ]


def test_files_that_make_no_claim_to_be_the_whole_model_are_not_held_to_the_config(
    tmp_path, real_export
):
    adapter = checkpoint(tmp_path / "adapter", {"base.lora_A.weight": f32(np.ones((2, 2)))})
    entries = unpack(TINY / "model.safetensors")[0]
    del entries["lm_head.weight"]
    classifier = checkpoint(
        tmp_path / "classifier", entries, architectures=["LlamaForSequenceClassification"]
    )
    gptq = checkpoint(
        tmp_path / "gptq",
        entries | {"lm_head.qweight": ("I32", (1, 1), bytes(4))},
        quantization_config={"quant_method": "gptq"},
    )
    for source in (adapter, classifier, gptq, real_export / "residual.safetensors"):
        assert found(source) == []
    assert found(checkpoint(tmp_path / "headless", entries)) == [
        ("config-tensors", "lm_head.weight")
    ]


def test_what_mistral_rs_cannot_run_is_one_warning_for_each_cause(tmp_path):
    with pytest.warns(uqff.UqffWarning):
        uqff.quantize(TINY, tmp_path, "q8k")
    (tmp_path / "tokenizer.json").unlink()
    result = uqff.verify(tmp_path)
    assert result.ok
    assert [finding.rule for finding in result.findings] == ["engine-runs"] * 2
    assert "cannot load q8k" in result.findings[0].message
    assert "needs tokenizer.json" in result.findings[1].message
    assert "upgrades it" in only_message(REAL / "mistralrs-0.6.0" / "afq3")


def test_a_tied_gemma_must_say_so(tmp_path):
    uqff.make_model(
        tmp_path, architecture="gemma", format="uqff", config={"tie_word_embeddings": True}
    )
    with json_of(tmp_path / "config.json") as config:
        del config["tie_word_embeddings"]
    assert "will look for lm_head" in only_message(tmp_path)


def test_misalignment_is_one_warning_for_a_file():
    for shift in range(8):
        content = aligned({"a": f32([1]), "b": f32([2]), "c": ("U8", [1], b"c")}, shift=shift)
        assert found(content, "warning") == [("payload-aligned", "a")] * bool(shift % 4)


@pytest.mark.parametrize("digests", ["[]", "{", '{"a": "00"}', '{"a": 1}', "{}"])
def test_a_bad_list_of_digests_is_an_error(digests):
    assert [rule for rule, _ in found(pack({"a": f32([1])}, {"uqff.digests": digests}))] == [
        "digests-listed"
    ]


def test_what_stops_the_opening_is_a_finding_and_an_absent_file_is_not(tmp_path):
    assert found(b"not a model, whatever its name") == [("file-is-model", None)]
    with pytest.raises(FileNotFoundError):
        uqff.verify(tmp_path / "absent")


def test_swapped_layers_show_against_the_original_only(real_export):
    other = LAYER.replace("up_proj", "gate_proj")
    with entries_of(real_export / "q4k-0.uqff") as entries:
        entries[LAYER], entries[other] = entries[other], entries[LAYER]
    assert found(real_export) == found(real_export, original=TINY, quick=True) == []
    assert found(real_export, original=TINY) == [
        ("original-matches", other),
        ("original-matches", LAYER),
    ]


def test_the_error_must_suit_the_type(tmp_path):
    entries = unpack(TINY / "model.safetensors")[0]
    entries[LAYER] = f32(floats(entries[LAYER]) * 1.05)
    near = checkpoint(tmp_path / "near", entries)
    uqff.quantize(TINY, tmp_path / "export", "q4k,q8_0")
    assert found(tmp_path / "export", original=near, variant="q4k") == [("original-matches", None)]
    assert found(tmp_path / "export", original=near, variant="q8_0") == [
        ("original-matches", LAYER)
    ]


def test_every_tensor_of_the_original_is_accounted_for(tmp_path, real_export):
    entries = unpack(TINY / "model.safetensors")[0] | {
        "extra.weight": f32([1]),
        "rotary_emb.inv_freq": f32([1]),
    }
    entries["model.norm.weight"] = f32([1])
    expected = [("original-matches", "extra.weight"), ("original-matches", "model.norm.weight")]
    assert (
        found(real_export, original=checkpoint(tmp_path / "more", entries), quick=True) == expected
    )


@pytest.mark.parametrize(
    "name", ["0.3.2/mixed", "0.6.0/afq3", "0.6.0/fp8", "0.8.4/q4k", "0.9.5/q4k"]
)
def test_mistral_rs_exports_match_their_original(name):
    assert found(REAL / f"mistralrs-{name}", original=TINY) == []


@pytest.mark.parametrize("type", ["q4k", "hqq4", "fp8", "f8q8", "mxfp4", "afq3"])
@pytest.mark.parametrize("number", [0, 1])
def test_the_report_tells_the_bytes_of_a_missing_shard(tmp_path, type, number):
    uqff.quantize(TINY, tmp_path, type, max_shard_size="150KB")
    shard = tmp_path / f"{type}-{number}.uqff"
    entries = unpack(shard)[0]
    shard.unlink()
    # AFQ's scales count as 16 bits wide, since a report does not give their dtype.
    wide = [name for name, (dtype, _, _) in entries.items() if type == "afq3" and dtype == "F32"]
    nbytes = sum(len(data) // (1 + (name in wide)) for name, (_, _, data) in entries.items())
    assert f"it holds at least {nbytes:,} bytes" in only_message(tmp_path, quick=True)


def test_a_mistral_rs_report_tells_the_bytes_of_its_only_shard(real_export):
    nbytes = sum(len(data) for _, _, data in unpack(real_export / "q4k-0.uqff")[0].values())
    (real_export / "q4k-0.uqff").unlink()
    assert f"it holds at least {nbytes:,} bytes" in only_message(real_export)


@pytest.mark.parametrize(
    "details", [None, [1, {}], [{"module": "a", "stored": "q4k", "shape": [2**32, 256]}]]
)
def test_a_report_without_usable_details_gives_no_figure(real_export, details):
    (real_export / "q4k-0.uqff").unlink()
    with json_of(real_export / "uqff_report.json") as report:
        report["outputs"][0]["layer_details"] = details
    assert "bytes" not in only_message(real_export)


def test_a_cut_tokenizer_is_found(real_export):
    (file := real_export / "tokenizer.json").write_bytes(file.read_bytes()[:1000])
    assert [(finding.rule, finding.file) for finding in uqff.verify(real_export).findings] == [
        ("json-valid", str(file))
    ]


def test_the_bias_of_a_transposed_matrix_belongs_in_the_residual(tmp_path):
    arrays = {"c_fc.weight": np.ones((32, 64), np.float32), "c_fc.bias": np.ones(64, np.float32)}
    uqff.save(source := tmp_path / "gpt2.safetensors", arrays)
    with pytest.warns(uqff.UqffWarning, match="no config.json"):
        uqff.quantize(source, tmp_path / "export", "q8_0")
    assert found(tmp_path / "export", original=source) == []
    with pytest.warns(uqff.UqffWarning, match="no config.json"):
        uqff.convert(tmp_path / "export", tmp_path / "again", "uqff")
    assert list(unpack(tmp_path / "again" / "residual.safetensors")[0]) == ["c_fc.bias"]


def test_the_stored_head_of_a_tied_model_is_compared(tmp_path):
    uqff.make_model(source := tmp_path / "source", "gemma", hidden_size=64)
    for name in ("sound", "damaged"):
        uqff.make_model(tmp_path / name, "gemma", "uqff-0", hidden_size=64)
    with entries_of(tmp_path / "damaged" / "q8_0-0.uqff") as entries:
        overwrite(entries, "0", 26, entries["0"][2][-34 * 200 :])
    assert found(tmp_path / "sound", original=source) == []
    assert found(tmp_path / "damaged", original=source) == [("original-matches", "lm_head.weight")]
    rows = uqff.diff(tmp_path / "sound", tmp_path / "damaged").tensors
    assert [row.name for row in rows if row.status != "equal"] == ["lm_head.weight"]


@pytest.mark.parametrize(("architecture", "is_damage"), [("llama", True), ("gemma2", False)])
def test_a_blank_norm_is_damage_unless_one_is_added_to_it(tmp_path, architecture, is_damage):
    uqff.make_model(tmp_path, architecture, "uqff", hidden_size=64)
    with entries_of(tmp_path / "residual.safetensors", digests=False) as entries:
        zero(entries, "model.norm.weight")
    assert found(tmp_path) == [("matrix-not-blank", "model.norm.weight")] * is_damage


@pytest.mark.parametrize("scale", ["quant_scale", "dequant_x_scale"])
def test_a_nan_scale_that_decoding_does_not_use_is_found(tmp_path, scale):
    uqff.quantize(TINY, tmp_path, "fp8")
    with entries_of(tmp_path / "fp8-0.uqff", digests=False) as entries:
        overwrite(entries, f"{LAYER}.{scale}", 0, b"\xff" * 4)
    assert found(tmp_path) == [("values-finite", LAYER)]

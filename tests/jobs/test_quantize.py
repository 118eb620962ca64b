import contextlib
import hashlib
import json

import numpy as np
import pytest

import uqff
from tests.support import (
    REAL,
    TINY,
    checkpoint,
    f32,
    floats,
    hashes,
    relative_rmse,
    unpack,
    weights,
)
from uqff.quant.types import TYPES

REAL_EXPORT = REAL / "mistralrs-0.9.5/q4k"
UP = "model.layers.0.mlp.up_proj"
RNG = np.random.default_rng(0)


def noise(*shape):
    return RNG.normal(0, 0.05, shape).astype(np.float32)


def source(tmp_path, arrays, **config):
    return checkpoint(
        tmp_path / "source", {name: f32(array) for name, array in arrays.items()}, **config
    )


def types_of(result):
    return {layer.name: layer.type for layer in result.layers}


def test_the_export_has_the_entries_report_and_residual_of_mistral_rs(tmp_path):
    result = uqff.quantize(TINY, tmp_path, "q4k")
    (ours, metadata), (theirs, _) = (
        unpack(tmp_path / "q4k-0.uqff"),
        unpack(REAL_EXPORT / "q4k-0.uqff"),
    )
    assert {name: entry[:2] for name, entry in ours.items()} == {
        name: entry[:2] for name, entry in theirs.items()
    }
    assert all(ours[name] == theirs[name] for name in ours if not name.endswith(".weight"))
    assert json.loads(metadata["uqff.digests"]) == {
        name: hashlib.sha256(e[2]).hexdigest() for name, e in ours.items()
    }
    reports = [
        json.loads((folder / "uqff_report.json").read_text()) for folder in (tmp_path, REAL_EXPORT)
    ]
    assert reports[0] | {"generated_by": None} == reports[1] | {"generated_by": None}
    residuals = [unpack(folder / "residual.safetensors")[0] for folder in (tmp_path, REAL_EXPORT)]
    assert residuals[0].keys() == residuals[1].keys()
    assert all(
        np.array_equal(floats(entry), floats(residuals[1][name]))
        for name, entry in residuals[0].items()
    )
    assert {file.name: file.nbytes for file in result.files} == {
        p.name: p.stat().st_size for p in tmp_path.iterdir()
    }
    assert hashes(tmp_path).keys() == hashes(REAL_EXPORT).keys()
    assert hashes(tmp_path)["tokenizer.json"] == hashes(TINY)["tokenizer.json"]


@pytest.mark.filterwarnings("ignore:mistral.rs cannot load")
@pytest.mark.parametrize("type", TYPES)
def test_every_type_is_close_and_the_same_on_any_threads(tmp_path, type, monkeypatch):
    uqff.quantize(TINY, tmp_path / "one", type, threads=1)
    monkeypatch.setattr("uqff.core.view.UNIT", 3_200)
    uqff.quantize(TINY, tmp_path / "many", type, threads=3)
    assert hashes(tmp_path / "one") == hashes(tmp_path / "many")
    loaded, bits = (
        uqff.load(tmp_path / "many", dtype="f32"),
        5 if type == "fp8" else int(next(filter(str.isdigit, type))),
    )
    for name, values in weights().items():
        assert relative_rmse(loaded[name], values) < 3.1 / 2**bits, name


@pytest.mark.parametrize("type", ["q8_1", "q8k"])
def test_types_that_mistral_rs_cannot_load_get_a_warning(tmp_path, type):
    with pytest.warns(uqff.UqffWarning, match=f"cannot load {type}"):
        uqff.quantize(TINY, tmp_path, type, dry_run=True)


@pytest.mark.parametrize(
    ("type", "head", "by_row_length"),
    [
        ("q2k", "q6k", {256: "q2k", 96: "q4_0", 7: "f32"}),
        ("q4k", "q6k", {96: "q4_1"}),
        ("q5k", "q8_0", {96: "q5_0"}),
        ("q6k", "q8_0", {96: "q5_1"}),
        ("afq4", "afq6", {64: "afq4", 96: "f32"}),
        ("mxfp4", "mxfp4", {96: "mxfp4", 7: "f32"}),
        ("hqq4", "hqq4", {16: "hqq4", 7: "f32"}),
        ("f8q8", "f8q8", {7: "f8q8"}),
    ],
)
def test_promotion_and_fallbacks(tmp_path, type, head, by_row_length):
    arrays = {f"m{n}.weight": noise(4, n) for n in by_row_length} | {
        "lm_head.weight": noise(4, 256)
    }
    result = uqff.quantize(source(tmp_path, arrays), tmp_path / "out", type)
    assert types_of(result) == {f"m{n}": stored for n, stored in by_row_length.items()} | {
        "lm_head": head
    }
    assert all((layer.reason is None) == (layer.type == layer.requested) for layer in result.layers)
    (report,) = json.loads((tmp_path / "out/uqff_report.json").read_text())["outputs"]
    assert report["fallback_count"] == list(by_row_length.values()).count("f32")
    assert all(
        relative_rmse(array, arrays[name]) < 0.4
        for name, array in uqff.load(tmp_path / "out").items()
    )


@pytest.mark.parametrize(
    ("has_head", "flag", "tied"), [(True, True, True), (False, False, True), (True, False, False)]
)
def test_tying(tmp_path, has_head, flag, tied):
    arrays = dict.fromkeys(
        ["model.embed_tokens.weight", *["lm_head.weight"] * has_head], noise(4, 32)
    )
    with (
        contextlib.nullcontext() if has_head else pytest.warns(uqff.UqffWarning, match="no lm_head")
    ):
        result = uqff.quantize(
            source(tmp_path, arrays, tie_word_embeddings=flag), tmp_path / "out", "q8_0"
        )
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] is tied
    assert ("lm_head.weight" in unpack(tmp_path / "out/q8_0-0.uqff")[0]) is not tied
    assert [entry.name for entry in result.dropped] == ["lm_head.weight"] * (has_head and tied)


def test_biases_go_with_their_layers_as_f32_and_all_else_to_the_residual(tmp_path):
    half = ("F16", [4], np.arange(4, dtype="<f2").tobytes())
    plain = {
        "norm.weight": half,
        "norm.bias": half,
        "mlp.gate.weight": f32(noise(4, 32)),
        "ids": ("I64", [1], bytes(8)),
    }
    plain |= {"conv.weight": f32(noise(2, 2, 32)), "position_embedding.weight": f32(noise(4, 32))}
    plain["fc.weight.weight"] = f32(noise(4, 32))
    folder = checkpoint(
        tmp_path / "source", {"fc.weight": f32(noise(4, 32)), "fc.bias": half, **plain}
    )
    uqff.quantize(folder, tmp_path / "out", "q8_0")
    assert unpack(tmp_path / "out/q8_0-0.uqff")[0]["fc.bias"] == ("F32", [4], f32(range(4))[2])
    expected = {name: (dtype, list(shape), data) for name, (dtype, shape, data) in plain.items()}
    assert unpack(tmp_path / "out/residual.safetensors")[0] == expected


GATE, UPS, DOWN = noise(12, 32, 64), noise(12, 32, 64), noise(12, 64, 32)
STACKS = {"gate_proj": GATE, "up_proj": UPS, "down_proj": DOWN}
EXPERT_FORMS = {
    "separate": {
        f"{e}.{name}.weight": stack[e] for name, stack in STACKS.items() for e in range(12)
    },
    "numbered": {
        f"{e}.{name}.weight": s[e]
        for name, s in (("w1", GATE), ("w3", UPS), ("w2", DOWN))
        for e in range(12)
    },
    "fused": {"gate_up_proj": np.hstack([GATE, UPS]), "down_proj": DOWN},
    "transposed": {
        "gate_up_proj": np.hstack([GATE, UPS]).swapaxes(1, 2),
        "down_proj": DOWN.swapaxes(1, 2),
    },
}


def experts(form):
    return {
        f"model.layers.0.mlp.experts.{name}": array for name, array in EXPERT_FORMS[form].items()
    }


@pytest.mark.parametrize("form", EXPERT_FORMS)
def test_experts_are_stacked_from_every_form(tmp_path, form):
    result = uqff.quantize(source(tmp_path, experts(form)), tmp_path / "out", "hqq8")
    assert {(layer.type, layer.reason) for layer in result.layers} == {
        ("q8_0", "mistral.rs cannot run hqq8 experts")
    }
    with uqff.open(tmp_path / "out") as model:
        assert len(model) == 3
        for name, stack in STACKS.items():
            assert relative_rmse(model[f"model.layers.0.mlp.experts.{name}.weight"], stack) < 0.01
    loaded = uqff.load(tmp_path / "out")
    assert loaded.keys() == experts("separate").keys()
    assert all(
        relative_rmse(loaded[name], array) < 0.01 for name, array in experts("separate").items()
    )


@pytest.mark.parametrize("expert", [3, 11])
def test_a_missing_expert_is_an_error(tmp_path, expert):
    arrays = experts("separate")
    del arrays[f"model.layers.0.mlp.experts.{expert}.up_proj.weight"]
    with pytest.raises(
        uqff.InvalidError, match=f"up_proj.*expert {expert} of 12 is missing"
    ) as caught:
        uqff.quantize(source(tmp_path, arrays), tmp_path / "out", "q8_0")
    assert caught.value.rule == "experts-complete"


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["fc.weight", "fc.bias", "odd.weight", "norm.weight"])
def test_a_weight_that_is_not_finite_is_named_and_nothing_is_left(tmp_path, name, value):
    arrays = {
        "fc.weight": noise(4, 32),
        "fc.bias": noise(4),
        "odd.weight": noise(4, 7),
        "norm.weight": noise(4),
    }
    arrays[name].flat[-1] = value
    with pytest.raises(
        uqff.InvalidError, match=rf"model\.safetensors: tensor '{name}'.*(NaN|infinit)"
    ):
        uqff.quantize(source(tmp_path, arrays), tmp_path / "new/out", "q8_0")
    assert not (tmp_path / "new").exists()


def test_a_scale_that_would_overflow_names_its_tensor(tmp_path):
    with pytest.raises(uqff.InvalidError, match=r"'fc\.weight'") as caught:
        uqff.quantize(
            source(tmp_path, {"fc.weight": noise(4, 32) * 1e12}), tmp_path / "out", "q4_0"
        )
    assert caught.value.rule == "scale-in-range"


def test_a_dry_run_has_the_exact_sizes_and_writes_nothing(tmp_path):
    planned = uqff.quantize(
        TINY, tmp_path / "out", "afq3,hqq4", max_shard_size=200_000, dry_run=True
    )
    assert not list(tmp_path.iterdir())
    seen = []
    uqff.quantize(
        TINY,
        tmp_path / "out",
        ["AFQ3", "hqq4"],
        max_shard_size="200KB",
        progress=lambda *a: seen.append(a),
    )
    assert {f.name: f.nbytes for f in planned.files} == {
        p.name: p.stat().st_size for p in (tmp_path / "out").iterdir()
    }
    assert seen == sorted(seen)
    assert seen[-1] == (planned.nbytes, planned.nbytes)


def test_files_are_replaced_only_with_force_and_only_ours_are_removed(tmp_path):
    uqff.quantize(TINY, tmp_path, "q4k", max_shard_size="200KB")
    (tmp_path / "notes.txt").write_text("mine")
    before = hashes(tmp_path)
    with pytest.raises(FileExistsError, match="--force"):
        uqff.quantize(TINY, tmp_path, "q4k")
    assert hashes(tmp_path) == before
    uqff.quantize(TINY, tmp_path, "q4k", force=True)
    assert hashes(tmp_path).keys() == {*hashes(REAL_EXPORT), "notes.txt"}


def test_adding_a_type_gives_what_one_run_gives_and_needs_the_same_residual(tmp_path):
    uqff.quantize(TINY, tmp_path / "together", "q4k,q8_0")
    for type in (4, 8):
        uqff.quantize(TINY, tmp_path / "apart", type)
    other = source(tmp_path, weights() | {"model.norm.weight": noise(256)})
    with pytest.raises(uqff.InvalidError, match=r"model\.norm\.weight.*another folder") as caught:
        uqff.quantize(other, tmp_path / "apart", "q5k", force=True)
    assert caught.value.rule == "residual-shared"
    assert hashes(tmp_path / "apart") == hashes(tmp_path / "together")


@pytest.mark.parametrize(
    "change", [{"_mistralrs_qk_rope_layout": "adjacent"}, {"tie_word_embeddings": True}]
)
def test_a_type_is_not_added_under_a_config_that_would_misread_it(tmp_path, change):
    uqff.quantize(TINY, tmp_path, "q8_0")
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((TINY / "config.json").read_text()) | change)
    )
    with pytest.raises(uqff.InvalidError, match=f"its {next(iter(change))} differs") as caught:
        uqff.quantize(TINY, tmp_path, "q4k")
    assert caught.value.rule == "residual-shared"


def test_a_source_that_lacks_a_weight_gets_a_warning(tmp_path):
    folder = source(
        tmp_path, {name: values for name, values in weights().items() if name != f"{UP}.weight"}
    )
    with pytest.warns(uqff.UqffWarning, match=f"lacks 1 of the weights.*{UP}"):
        uqff.quantize(folder, tmp_path / "out", "q8_0", dry_run=True)


def test_a_folder_with_other_weights_is_refused_even_with_force(tmp_path):
    folder = source(tmp_path, {"fc.weight": noise(4, 32)})
    with pytest.raises(FileExistsError, match="would load these weights"):
        uqff.quantize(folder, folder, "q8_0", force=True)


def test_a_quantized_source_gets_a_warning_and_blocks_of_the_same_type_are_copied(tmp_path):
    with pytest.warns(uqff.UqffWarning, match="quantizing twice"):
        uqff.quantize(REAL_EXPORT, tmp_path, "q4k", pin={"down_proj": "q8_0"})
    assert (
        unpack(tmp_path / "q4k-0.uqff")[0][f"{UP}.weight"]
        == unpack(REAL_EXPORT / "q4k-0.uqff")[0][f"{UP}.weight"]
    )
    down = "model.layers.1.mlp.down_proj.weight"
    assert relative_rmse(uqff.load(tmp_path)[down], weights()[down]) < 0.09


def test_an_unknown_architecture_is_said(tmp_path):
    folder = source(
        tmp_path, {"fc.weight": noise(4, 32)}, model_type="novel", architectures=["Novel"]
    )
    with pytest.warns(uqff.UqffWarning, match="'novel' is unknown.*has no loader"):
        assert types_of(uqff.quantize(folder, tmp_path / "out", "q8_0")) == {"fc": "q8_0"}


def test_a_source_without_matrices_is_refused(tmp_path):
    with pytest.raises(uqff.InvalidError, match="nothing to quantize") as caught:
        uqff.quantize(source(tmp_path, {"norm.weight": noise(4)}), tmp_path / "out", "q8_0")
    assert caught.value.rule == "source-has-layers"


def test_the_folders_of_an_embedding_model_carry_over(tmp_path):
    folder = source(tmp_path, {"fc.weight": noise(4, 32)})
    (folder / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}]')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text("{}")
    uqff.quantize(folder, tmp_path / "out", "q8_0")
    assert (tmp_path / "out/1_Pooling/config.json").read_text() == "{}"
    (folder / "modules.json").write_text('[{"path": "../source"}]')
    with pytest.raises(uqff.InvalidError, match="no file inside"):
        uqff.quantize(folder, tmp_path / "other", "q8_0")

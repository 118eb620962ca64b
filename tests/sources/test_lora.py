"""Merging adapters that the tests pack. tests/interop/test_peft.py compares with PEFT itself."""

import json
import sys

import ml_dtypes
import numpy as np
import pytest

import uqff
from tests.interop.server import serving
from tests.peers import need
from tests.sources.lora import BASE, DOWN, QUERY, make_factors, merge, name_factors, write_adapter
from tests.sources.published import EMBEDDING, ENTRIES, HEAD, ROWS, WIDTH, edit, publish
from tests.support import TINY, f32, floats, hashes, pack, relative_rmse, unpack, weights
from uqff.core.view import ArrayView
from uqff.execution.recipe import Inputs, compute_fingerprint
from uqff.jobs import convert
from uqff.jobs.source import split_weight
from uqff.quant import kernels
from uqff.quant.dtypes import F32
from uqff.sources.lora.settings import LoraSettings
from uqff.sources.lora.views import Merged, Update
from uqff.storage.folder import LocalFolder

FACTORS = make_factors()
TENSORS = name_factors(FACTORS)
A, B = list(TENSORS)[:2]


def convert_exactly(source, output, **options):
    uqff.convert(source, output, "safetensors", dtype="f32", **options)
    return weights(output)


def check_close(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-6, atol=1e-7, err_msg=name)


def test_the_sum_is_rounded_once_to_the_dtype_of_the_base(tmp_path):
    lora = write_adapter(tmp_path / "lora")
    exact = convert_exactly(TINY, tmp_path / "exact", lora=lora)
    check_close(exact, merge(FACTORS))
    uqff.convert(TINY, tmp_path / "out", "safetensors", lora=lora)
    for name, entry in unpack(tmp_path / "out/model.safetensors")[0].items():
        assert entry[0] == "BF16"
        assert np.array_equal(floats(entry), exact[name].astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(("to", "type"), [("uqff", "q4k"), ("uqff", "hqq4"), ("gguf", "q8_0")])
def test_quantizing_gives_the_files_of_the_merged_model(tmp_path, to, type):
    lora, options = write_adapter(tmp_path / "lora"), {"to": to, "name": "m"}
    uqff.convert(TINY, tmp_path / "merged" / TINY.name, "safetensors", lora=lora)
    uqff.quantize(tmp_path / "merged" / TINY.name, tmp_path / "two steps", type, **options)
    uqff.quantize(TINY, tmp_path / "one step", type, lora=lora, **options)
    assert hashes(tmp_path / "one step") == hashes(tmp_path / "two steps")


@pytest.mark.parametrize("dora", [None, "rows", "columns"])
@pytest.mark.parametrize("dtype", ["f4", "f2", ml_dtypes.bfloat16])
@pytest.mark.parametrize(("height", "width", "rank"), [(1, 1, 1), (7, 37, 5), (6, 300, 130)])
def test_every_variant_and_every_range_give_the_same_bytes(
    monkeypatch, dora, dtype, height, width, rank
):
    random = np.random.default_rng(0)
    base = random.normal(size=(height, width)).astype(dtype)
    left, right = (
        random.normal(size=size).astype("f4") for size in [(height, rank), (rank, width)]
    )
    expected = base.astype("f8") + 0.25 * left.astype("f8") @ right
    magnitudes = None
    if dora:
        norms = np.linalg.norm(expected, axis=int(dora == "rows"), keepdims=True)
        lengths = random.uniform(1, 2, norms.shape).astype("f4")
        expected, magnitudes = expected * lengths / norms, ArrayView(lengths)
    update = Update(ArrayView(left), ArrayView(right), 0.25, magnitudes, dora == "columns")

    results = set()
    for variant in kernels.list_variants():
        monkeypatch.setenv("UQFF_KERNELS", variant)
        view, cut = Merged(ArrayView(base), update), base.size // 3
        results.add(view.read_values(0, base.size, F32).tobytes())
        pieces = [view.read_values(*bounds, F32) for bounds in [(0, cut), (cut, base.size)]]
        results.add(b"".join(map(bytes, pieces)))
    (result,) = results
    np.testing.assert_allclose(np.frombuffer(result, "<f4"), expected.ravel(), atol=2e-5)


def test_weights_scale_the_adapters(tmp_path, cli):
    other = make_factors([QUERY], seed=1)
    first, second = (
        write_adapter(tmp_path / "a"),
        write_adapter(tmp_path / "b", name_factors(other)),
    )
    expected = merge(other, -2, merge(FACTORS, 0.5))
    loras = ["--lora", f"{first}:0.5", "--lora", f"{second}:-2"]
    done = cli(
        "convert", TINY, "--to", "safetensors", "--dtype", "f32", "-o", tmp_path / "c", *loras
    )
    assert f"The adapter {first}, with the weight 0.5, changes 2 tensors." in done.err
    check_close(weights(tmp_path / "c"), expected)
    check_close(convert_exactly(TINY, tmp_path / "d", lora={first: 0.5, second: -2}), expected)


@pytest.mark.parametrize(
    ("text", "location", "weight"),
    [
        (r"C:\loras\mine", r"C:\loras\mine", 1),
        (r"C:\loras\mine:.5", r"C:\loras\mine", 0.5),
        ("hf://org/name", "hf://org/name", 1),
        ("hf://org/name@v2:2", "hf://org/name@v2", 2),
        ("http://host:8080", "http://host:8080", 1),
        ("http://host:8080/2", "http://host:8080/2", 1),
        ("http://host:8080/lora:1e-1", "http://host:8080/lora", 0.1),
    ],
)
def test_only_a_number_after_the_last_colon_is_a_weight(text, location, weight):
    assert split_weight(text) == (location, weight)


@pytest.mark.skipif(sys.platform == "win32", reason="no name holds a colon there")
def test_a_folder_whose_name_ends_like_a_weight_is_a_folder(tmp_path):
    lora = write_adapter(tmp_path / "run-12:30")
    check_close(convert_exactly(TINY, tmp_path / "out", lora=str(lora)), merge(FACTORS))


@pytest.mark.parametrize("weight", ["nan", "inf", "0,5", ""])
def test_a_bad_weight_is_a_wrong_call(tmp_path, cli, weight):
    lora = f"{write_adapter(tmp_path / 'lora')}:{weight}"
    done = cli("quantize", TINY, "-t", "q8_0", "-o", tmp_path / "out", "--lora", lora)
    assert (done.status, "weight" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", ""),
        (".model.model.", ".model."),
        ("model.layers", "model.language_model.layers"),
        (".model.model.", ".model.language_model.model."),
        ("base_model.", "_orig_mod.base_model."),
        (".self_attn", "._checkpoint_wrapped_module.self_attn"),
        (".weight", ".default.weight"),
    ],
)
def test_the_names_of_other_classes_and_trainers_are_matched(tmp_path, old, new):
    lora = write_adapter(tmp_path / "lora", {n.replace(old, new): t for n, t in TENSORS.items()})
    check_close(convert_exactly(TINY, tmp_path / "out", lora=lora), merge(FACTORS))


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "adapter_config.json"])
def test_an_adapter_may_be_named_by_a_file(tmp_path, file):
    lora = write_adapter(tmp_path / "lora")
    (lora / "adapter_config.json").write_bytes(
        b"\xef\xbb\xbf" + (lora / "adapter_config.json").read_bytes() + b"\r\n"
    )
    check_close(convert_exactly(TINY, tmp_path / "out", lora=lora / file), merge(FACTORS))


def test_an_adapter_beside_its_base_is_merged_without_a_warning(tmp_path):
    source = write_adapter(publish(tmp_path))
    check_close(convert_exactly(source, tmp_path / "out", lora=source), merge(FACTORS))


@pytest.mark.peer
def test_an_adapter_on_a_server_is_merged_but_leads_to_no_local_base(tmp_path):
    need("requests")
    with serving() as server:
        url = server.add("/lora", write_adapter(tmp_path / "lora"))
        found = convert_exactly(TINY, tmp_path / "out", lora=f"{url}:2")
        with pytest.raises(uqff.InvalidError, match="give the base model as the source"):
            uqff.quantize(f"{url}/adapter_model.safetensors", tmp_path / "other", "q8_0")
    check_close(found, merge(FACTORS, 2))


def test_an_adapter_as_the_source_brings_its_base(tmp_path, cli):
    publish(tmp_path)
    lora = write_adapter(tmp_path / "lora", base_model_name_or_path="../source")
    done = cli("convert", lora, "--to", "safetensors", "--dtype", "f32", "-o", tmp_path / "out")
    assert f"{lora} is an adapter, so it is merged into its base model, {lora}" in done.err
    check_close(weights(tmp_path / "out"), merge(FACTORS))
    assert "adapter_config.json" not in hashes(tmp_path / "out")


def test_an_adapter_that_goes_to_one_file_stays_an_adapter(tmp_path):
    uqff.convert(write_adapter(tmp_path / "lora"), tmp_path / "half.safetensors", dtype="f16")
    assert unpack(tmp_path / "half.safetensors")[0].keys() == TENSORS.keys()


@pytest.mark.parametrize(
    ("revision", "url"), [(None, "hf://org/base"), ("refs/pr/1", "hf://org/base@refs%2Fpr%2F1")]
)
def test_a_base_that_is_no_folder_is_sought_on_the_hub(tmp_path, revision, url):
    lora = write_adapter(tmp_path, base_model_name_or_path="org/base", revision=revision)
    folder = LocalFolder(str(lora))
    assert LoraSettings(folder).locate_base() == url
    folder.close()


@pytest.mark.parametrize("name", [None, "", "/no/such/model", "file:///no/such/model"])
def test_a_base_that_cannot_be_found_is_asked_for(tmp_path, name):
    lora = write_adapter(tmp_path / "lora", base_model_name_or_path=name)
    with pytest.raises(uqff.InvalidError, match="give the base model as the source"):
        uqff.quantize(lora, tmp_path / "out", "q8_0")


FAULTS = {
    "unknown module": ({n.replace(".0.", ".9."): t for n, t in TENSORS.items()}, {}, "fits"),
    "unknown saved module": (TENSORS | {"base_model.model.score.weight": np.ones(2)}, {}, "fits"),
    "saved module of another size": (TENSORS | {"model.norm.weight": np.ones(2)}, {}, "fits"),
    "other width": (TENSORS | {A: TENSORS[A][:, :9]}, {}, "fits"),
    "one module twice": (TENSORS | {n[17 + 6 :]: t for n, t in TENSORS.items()}, {}, "fits"),
    "only the embedding resized": (TENSORS | {EMBEDDING: np.ones((ROWS + 1, WIDTH))}, {}, "fits"),
    "half a pair": ({A: TENSORS[A]}, {}, "valid"),
    "nothing": ({}, {}, "valid"),
    "not gathered": (TENSORS | {A: np.ones(0)}, {}, "valid"),
    "two adapters": (TENSORS | {A.replace(".weight", ".other.weight"): TENSORS[A]}, {}, "valid"),
    "other rank": (TENSORS, {"r": 4}, "valid"),
    "rank as text": (TENSORS, {"r": "3"}, "valid"),
    "alpha as text": (TENSORS, {"lora_alpha": "6"}, "valid"),
    "switch as text": (TENSORS, {"use_rslora": "false"}, "valid"),
    "bad pattern": (TENSORS, {"alpha_pattern": {"(": 1}}, "valid"),
    "no magnitudes": (TENSORS, {"use_dora": True}, "valid"),
    "other method": (TENSORS, {"peft_type": "ADALORA"}, "kind"),
    "unknown variant": (TENSORS, {"use_future_lora": True}, "kind"),
    "activated LoRA": (TENSORS, {"alora_invocation_tokens": [1]}, "kind"),
    "mlx_lm": (TENSORS, {"peft_type": None, "lora_parameters": {}}, "kind"),
    "other names": ({f"{QUERY}.lora_down.weight": TENSORS[A]}, {}, "kind"),
}
RULES = {"fits": "adapter-fits", "valid": "adapter-valid", "kind": "adapter-kind"}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_cannot_be_merged_is_refused(tmp_path, fault):
    tensors, config, rule = FAULTS[fault]
    lora = write_adapter(tmp_path / "lora", tensors, **config)
    with pytest.raises(uqff.UqffError) as caught:
        uqff.quantize(TINY, tmp_path / "out", "q8_0", lora=lora)
    assert (caught.value.rule, str(lora) in str(caught.value)) == (RULES[rule], True)
    assert not hashes(tmp_path / "out")


def test_a_diverged_adapter_is_named(tmp_path):
    lora = write_adapter(tmp_path / "lora", TENSORS | {B: TENSORS[B] * np.nan})
    with pytest.raises(uqff.InvalidError, match=r"adapter_model.*lora_B.*NaN"):
        uqff.convert(TINY, tmp_path / "out", "safetensors", lora=lora)


def test_an_adapter_needs_its_config(tmp_path):
    (write_adapter(tmp_path / "lora") / "adapter_config.json").unlink()
    with pytest.raises(uqff.InvalidError, match=r"it has no adapter_config\.json"):
        uqff.quantize(TINY, tmp_path / "out", "q8_0", lora=tmp_path / "lora")


@pytest.mark.parametrize("to", ["uqff", "gguf", "safetensors"])
def test_a_head_with_a_lora_is_untied(tmp_path, to):
    entries = {name: entry for name, entry in ENTRIES.items() if name != HEAD}
    source, base = publish(tmp_path, entries, tie_word_embeddings=True), {HEAD: BASE[EMBEDDING]}
    factors = make_factors(["lm_head"])
    lora = write_adapter(tmp_path / "lora", name_factors(factors))
    result = uqff.convert(source, tmp_path / "out", to, dtype="f32", lora=lora)
    assert any("tie_word_embeddings to false" in repair.change for repair in result.repairs)
    found = uqff.load(tmp_path / "out")
    check_close({HEAD: found[HEAD]}, merge(factors, base=base))
    assert np.array_equal(found[EMBEDDING], BASE[EMBEDDING])


def test_a_later_adapter_keeps_or_replaces_what_an_earlier_one_did(tmp_path):
    factors = make_factors(["lm_head"])
    first = write_adapter(tmp_path / "a", name_factors(factors))
    same = write_adapter(tmp_path / "b", TENSORS | {"lm_head.base_layer.weight": BASE[HEAD]})
    found = convert_exactly(TINY, tmp_path / "kept", lora=[first, same])
    check_close(found, merge(factors | FACTORS))
    other = write_adapter(tmp_path / "c", TENSORS | {HEAD: -BASE[HEAD]})
    with pytest.warns(uqff.UqffWarning, match="what an earlier adapter did to it is lost"):
        found = convert_exactly(TINY, tmp_path / "lost", lora=[first, other])
    assert np.array_equal(found[HEAD], -BASE[HEAD])


@pytest.mark.parametrize("base_format", ["uqff", "gguf"])
@pytest.mark.parametrize("to", ["uqff", "gguf", "safetensors"])
def test_a_quantized_base_is_decoded_where_it_changes(tmp_path, base_format, to):
    uqff.quantize(TINY, tmp_path / "base", "q8_0", to=base_format)
    lora, fallback = write_adapter(tmp_path / "lora"), None if to == "safetensors" else "q8_0"
    with pytest.warns(uqff.UqffWarning, match="merged into weights that have lost precision"):
        uqff.convert(tmp_path / "base", tmp_path / "out", to, lora=lora, fallback=fallback)
    found = uqff.load(tmp_path / "out", dtype="f32")
    for name, values in merge(FACTORS).items():
        assert relative_rmse(found[name], values) < 0.01, name


@pytest.mark.parametrize("own", ["chat_template.jinja", "tokenizer_config.json", None])
@pytest.mark.parametrize("theirs", ["chat_template.jinja", "tokenizer_config.json"])
def test_the_tokenizer_and_template_of_the_adapter_win(tmp_path, own, theirs):
    source, lora = publish(tmp_path), write_adapter(tmp_path / "lora")
    edit(source / "special_tokens_map.json", eos_token="</s>")
    edit(lora / "tokenizer_config.json", bos_token="<s>", eos_token="<unk>")
    for folder, file in [(source, theirs), (lora, own)]:
        if file == "chat_template.jinja":
            (folder / file).write_text(f"of {folder.name}")
        elif file:
            edit(folder / file, chat_template=f"of {folder.name}")
    uqff.convert(source, tmp_path / "out.gguf", lora=lora)
    with uqff.open(tmp_path / "out.gguf") as model:
        assert model.metadata["tokenizer.chat_template"] == ("of lora" if own else "of source")
        assert model.metadata["tokenizer.ggml.eos_token_id"] == 0


def test_the_merged_model_has_a_source_fingerprint_of_its_own(tmp_path):
    lora = write_adapter(tmp_path / "lora")
    uqff.quantize(TINY, tmp_path / "out", "q8_0", lora=lora)
    uqff.quantize(lora, tmp_path / "out", "q4_0")
    with pytest.raises(uqff.InvalidError) as caught:
        uqff.quantize(TINY, tmp_path / "out", "q5_0")
    assert caught.value.rule == "source-shared"


def test_staged_work_is_taken_up_only_with_the_same_adapters(tmp_path, monkeypatch):
    def identify(recipe, _):
        with Inputs() as inputs:
            recipe.plan(inputs)
            return compute_fingerprint(recipe, inputs)

    def fingerprint(*lora):
        return uqff.convert(TINY, tmp_path / "out", "gguf", lora=lora)

    monkeypatch.setattr(convert, "execute", identify)
    a, b = write_adapter(tmp_path / "a"), write_adapter(tmp_path / "b")
    seen = [
        fingerprint(),
        fingerprint(a),
        fingerprint((a, 2)),
        fingerprint(a, b),
        fingerprint(b, a),
    ]
    assert fingerprint(a) == seen[1]
    edit(a / "adapter_config.json", lora_alpha=100)
    seen.append(fingerprint(a))
    (a / "adapter_model.safetensors").write_bytes(pack({A: f32(TENSORS[A]), B: f32(TENSORS[B])}))
    seen.append(fingerprint(a))
    assert len(set(seen) - {None}) == len(seen)


def test_a_resized_vocabulary_reaches_the_config(tmp_path):
    rows = np.random.default_rng(0).normal(0, 0.05, (2, ROWS + 32, WIDTH)).astype("f4")
    saved = dict(zip((EMBEDDING, HEAD), rows, strict=True))
    lora = write_adapter(tmp_path / "lora", name_factors(make_factors([DOWN])) | saved)
    found = convert_exactly(TINY, tmp_path / "out", lora=lora, strict=True)
    assert all(np.array_equal(found[name], saved[name]) for name in saved)
    assert json.loads((tmp_path / "out/config.json").read_text())["vocab_size"] == ROWS + 32

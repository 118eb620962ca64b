"""Cases for UQFF 1.0 to 1.2: the shards of named entries, and the folder around them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from uqff.conformance.cases import extremes, llama, variety
from uqff.conformance.cases.case import (
    Case,
    Files,
    Version,
    expect_refusal,
    expect_valid,
    format_version,
)
from uqff.conformance.cases.layers import (
    Layer,
    draw_f8q8,
    draw_fp8,
    draw_ggml,
    draw_hqq,
    draw_mxfp4,
    list_tensors,
    make_entries,
    make_unquant,
    make_version_entries,
)
from uqff.conformance.cases.packing import (
    Entry,
    draw_entry,
    dump_json,
    pack_entry,
    pack_safetensors,
    pack_scalar,
)
from uqff.conformance.cases.variety import FaultyLayer, SoundLayers

_Value = TypeVar("_Value")

EXAMPLE_KEY = "K"
_NEWEST = (1, 2, 0)
_RESIDUAL = "residual.safetensors"
_VERSION = make_version_entries()

# Most cases are made of two small layers with the keys "a" and "b", and a tensor of no layer.
_LAYER_A = draw_ggml("q8_0", (2, 32), "a").add_bias()
_LAYER_B = draw_ggml("q8_0", (3, 32), "b")
_ENTRIES_A, _ENTRIES_B = _LAYER_A.make_entries("a"), _LAYER_B.make_entries("b")
_TENSORS_A, _TENSORS_B = _LAYER_A.list_tensors("a"), _LAYER_B.list_tensors("b")
_NORM = draw_entry("F32", (32,))

_refuse_shards = partial(expect_refusal, features=["ggml"], details=["q8_0"])


def _pack_shards(
    *shards: Mapping[str, Entry], stem: str = "model", metadata: Any = None
) -> dict[str, bytes]:
    return {
        f"{stem}-{number}.uqff": pack_safetensors(entries, metadata)
        for number, entries in enumerate(shards)
    }


def _pack_layers(layers: Mapping[str, Layer], version: Version = _NEWEST) -> dict[str, bytes]:
    return _pack_shards(make_version_entries(version) | make_entries(layers))


def _change_entry(name: str, entry: Entry) -> Files:
    """Pack a shard of the layer "a", with one entry replaced or added."""
    return _pack_shards(_VERSION | _ENTRIES_A | {name: entry})


def _leave_out(items: Mapping[str, _Value], name: str) -> dict[str, _Value]:
    return {key: value for key, value in items.items() if key != name}


def _dump_report(*outputs: tuple[str, Sequence[str]]) -> dict[str, bytes]:
    """Make a report from the name and the shards of each of its outputs."""
    listed = [{"quant": quant, "shards": shards, "layers": 1} for quant, shards in outputs]
    report = {"schema": 1, "uqff_version": "1.2.0", "outputs": listed}
    return {"uqff_report.json": dump_json(report)}


def _expect_layers(sound: SoundLayers) -> Case:
    layers = {f"layers.{number}": layer for number, layer in enumerate(sound.layers)}
    return expect_valid(
        sound.name,
        sound.description,
        _pack_layers(layers),
        list_tensors(layers),
        [sound.rule],
        version=_NEWEST,
        features=sound.features,
        details=sound.details,
    )


def _generate_faulty_layers() -> Iterator[FaultyLayer]:
    """Yield the faults of a layer that a 0.x record has no way to hold."""
    f8q8, fp8, hqq = draw_f8q8((2, 32)), draw_fp8((2, 5)), draw_hqq(4, (2, 64))

    fault = partial(FaultyLayer, "invalid", "payload-length")
    layer = f8q8.change(num_blocks=pack_scalar("U32", 3))
    yield fault("f8q8-count", "num_blocks is one too high.", layer)
    layer = f8q8.change(num_blocks=pack_scalar("U32", 0x8100_0002))
    yield fault("f8q8-count-wide", "num_blocks is right but for its highest byte.", layer)
    layer = f8q8.change(weight=draw_f8q8((3, 32)).parts["weight"])
    yield fault("f8q8-payload-long", "Three blocks, where the fields say two.", layer)

    fault = partial(FaultyLayer, "invalid", "layer-parts")
    layer = fp8.change(dequant_w_scale=draw_entry("F32", (1,)))
    yield fault("fp8-scale-vector", "The scale has the shape [1].", layer)
    layer = fp8.change(quant_scale=pack_scalar("F16", 416))
    yield fault("fp8-scale-f16", "A scale that decoding ignores is F16.", layer)

    fault = partial(FaultyLayer, "unsupported", "type-known")
    layer = draw_mxfp4((2, 32)).change(format=pack_scalar("U8", 7))
    yield fault("kind-after-last", "Kind 7, with the entries of kind 6.", layer)

    fault = partial(FaultyLayer, "invalid", "layer-entries")
    layer = hqq.change(round_zeros=None)
    yield fault("hqq-field-absent", "A field that decoding ignores is missing.", layer)

    fault = partial(FaultyLayer, "invalid", "layer-fields")
    layer = _LAYER_A.change(shape=pack_entry("U32", (1, 2), [2, 32]))
    yield fault("shape-matrix", "The shape has the shape [1, 2].", layer)
    layer = draw_ggml("q8_0", (32,)).change(shape=pack_scalar("U32", 32))
    yield fault("shape-scalar", "The shape is a scalar.", layer)


def pack_example(layer: Layer) -> bytes:
    """Pack the shard in which spec/container.md shows a layer."""
    return pack_safetensors(_VERSION | layer.make_entries(EXAMPLE_KEY))


def _generate_example_cases() -> Iterator[Case]:
    for layer in variety.draw_examples():
        yield expect_valid(
            f"example-{layer.feature}",
            "An example of spec/container.md.",
            {"model-0.uqff": pack_example(layer)},
            layer.list_tensors(EXAMPLE_KEY),
            ["layer-entries"],
            version=_NEWEST,
            features=[layer.feature],
        )


def _generate_layer_cases() -> Iterator[Case]:
    plain = [make_unquant(draw_entry(dtype, (2, 3))) for dtype in ("F32", "F16", "BF16")]
    yield _expect_layers(SoundLayers("unquant", "Plain weights.", plain))
    for sound in (*variety.generate_sound_layers(), *extremes.generate_sound_layers()):
        yield _expect_layers(sound)
    for faulty in (*variety.generate_faulty_layers(), *_generate_faulty_layers()):
        yield faulty.make_case(_pack_layers({"a": faulty.layer}))


def _generate_misaligned_cases() -> Iterator[Case]:
    layers = {layer.feature: layer.add_bias() for layer in variety.draw_one_of_each_kind()}
    yield expect_valid(
        "misaligned",
        "No field or array is aligned.",
        {"model-0.uqff": pack_safetensors(_VERSION | make_entries(layers), shift=3)},
        list_tensors(layers),
        ["any-alignment"],
        features=list(layers),
    )
    for feature, layer in layers.items():
        for shift in (1, 2):
            shard = pack_safetensors(_VERSION | layer.make_entries("a"), shift=shift)
            yield expect_valid(
                f"misaligned-{feature}-{shift}",
                f"Payloads start {shift} past a multiple of 8.",
                {"model-0.uqff": shard},
                layer.list_tensors("a"),
                ["any-alignment"],
                features=[feature],
            )


def _generate_version_cases() -> Iterator[Case]:
    for version in ((1, 0, 0), (1, 1, 0), (1, 2, 0), (1, 2, 7), (1, 2, extremes.WIDE_SIZE)):
        yield expect_valid(
            f"version-{format_version(version)}",
            "A readable version.",
            _pack_layers({"a": _LAYER_A}, version),
            _TENSORS_A,
            ["version-minor"],
            version=version,
            features=["ggml"],
        )

    # The version is judged before any layer, so these cases need no particular type.
    refuse = partial(expect_refusal, "unsupported", features=["ggml"])
    stamp = partial(_pack_layers, {"a": _LAYER_A})
    yield refuse("version-major", "major-2", "Version 2.0.0.", stamp((2, 0, 0)))
    yield refuse("version-major", "major-0", "Named layers under version 0.2.0.", stamp((0, 2, 0)))
    yield refuse("version-minor", "minor-3", "Version 1.3.0.", stamp((1, 3, 0)))
    yield refuse("version-minor", "minor-10", "1.10.0 is lower only as text.", stamp((1, 10, 0)))
    description = "The number is right but for its highest byte."
    yield refuse("version-major", "major-wide", description, stamp((0x8100_0001, 2, 0)))
    yield refuse("version-minor", "minor-wide", description, stamp((1, 0x8100_0002, 0)))

    refuse = partial(expect_refusal, "invalid", "version-entries", features=["ggml"])
    minor = "uqff.version.minor"
    yield refuse("version-absent", "Layers without a version.", _pack_shards(_ENTRIES_A))
    files: Files = _pack_shards(_leave_out(_VERSION, minor) | _ENTRIES_A)
    yield refuse("minor-absent", "The minor is missing.", files)
    files = _change_entry(minor, pack_entry("U32", (1,), [2]))
    yield refuse("minor-vector", "The minor has the shape [1].", files)
    yield refuse("minor-u8", "The minor is a U8.", _change_entry(minor, pack_scalar("U8", 2)))
    files = _pack_shards(_VERSION | _ENTRIES_A, make_version_entries((1, 1, 0)))
    yield refuse("versions-differ", "1.2 in one shard, 1.1 in another.", files)
    files = _pack_shards(make_version_entries((1, 1, 0)) | _ENTRIES_A, _VERSION)
    yield refuse("versions-rise", "1.1 in the first shard, 1.2 in the second.", files)
    files = _pack_shards({"x": _NORM})
    yield refuse("renamed-safetensors", "Plain tensors under a shard's name.", files)
    files = {"model.safetensors": pack_safetensors(_ENTRIES_A)}
    yield refuse("layers-in-safetensors", "Layers without a version, under another suffix.", files)
    files = {"model.safetensors": pack_safetensors({minor: _VERSION[minor]})}
    yield refuse("minor-in-safetensors", "The minor alone, under another suffix.", files)


def _generate_entry_cases() -> Iterator[Case]:
    accept = partial(expect_valid, version=_NEWEST, features=["ggml"])
    payload = _ENTRIES_A["a.weight"]
    files, tensors = _change_entry("x", _NORM), _TENSORS_A | {"x": _NORM}
    yield accept("plain-entry", "An entry of no layer.", files, tensors, ["layer-entries"])
    files = _change_entry("a.weight", payload._replace(shape=(2, 34)))
    description = "A GGML payload may have any shape."
    yield accept("ggml-payload-matrix", description, files, _TENSORS_A, ["payload-length"])
    keys = ("a", "a.b", "indexer.weights_proj", "a.weight_g", "bias", "é\n")
    layers = {key: draw_ggml("q8_0", (1, 32), seed=key).add_bias() for key in keys}
    description = "Keys that start with another key, or have .weight in them."
    files, tensors = _pack_layers(layers), list_tensors(layers)
    yield accept("odd-keys", description, files, tensors, ["layer-entries"])
    files = {"model.safetensors": pack_safetensors(_VERSION | _ENTRIES_A)}
    description = "The version entries make a shard under any suffix."
    yield accept("safetensors-suffix", description, files, _TENSORS_A, ["version-entries"])
    files = _pack_shards(_VERSION)
    yield accept("no-layers", "A shard of the version alone.", files, {}, ["version-entries"])

    refuse = partial(_refuse_shards, "unsupported", "type-known")
    yield refuse("kind-7", "There is no kind 7.", _pack_layers({"a": replace(_LAYER_A, kind=7)}))
    files = _pack_layers({"a": replace(_LAYER_A, kind=128)})
    yield refuse("kind-128", "There is no kind 128, which is negative as an i8.", files)

    refuse = partial(_refuse_shards, "invalid", "layer-entries")
    files = _pack_shards(_VERSION | _leave_out(_ENTRIES_A, "a.weight.format"))
    yield refuse("format-absent", "A layer has no kind.", files)
    files = _pack_layers({"a": _LAYER_A.change(shape=None)})
    yield refuse("shape-absent", "A GGML layer has no shape.", files)
    files = _change_entry("a.weight.scales", _NORM)
    yield refuse("entry-unknown", "A GGML layer has scales.", files)

    refuse = partial(_refuse_shards, "invalid", "layer-fields")
    files = _change_entry("a.weight.format", pack_scalar("U32", 0))
    yield refuse("format-u32", "The kind is a U32.", files)
    files = _change_entry("a.weight.dtype", pack_entry("U32", (1,), [8]))
    yield refuse("dtype-vector", "The type code has the shape [1].", files)
    files = _change_entry("a.weight.shape", pack_entry("I64", (2,), [2, 32]))
    yield refuse("shape-i64", "The shape is I64.", files)
    files = _change_entry("a.weight.shape", pack_entry("I32", (2,), [2, 32]))
    yield refuse("shape-i32", "The shape is I32.", files)

    files = _change_entry("a.weight", payload._replace(dtype="I8"))
    yield _refuse_shards("invalid", "layer-parts", "ggml-i8", "The payload is I8.", files)


def _generate_shard_cases() -> Iterator[Case]:
    accept = partial(expect_valid, version=_NEWEST, features=["ggml"])
    first, both = _VERSION | _ENTRIES_A, _TENSORS_A | _TENSORS_B

    payload = {"a.weight": _ENTRIES_A["a.weight"]}
    files = _pack_shards(_leave_out(first, "a.weight"), payload, _ENTRIES_B)
    description = "A layer's entries lie in two of three shards."
    yield accept("layer-across-shards", description, files, both, ["layer-entries"])
    files = _pack_shards(first, _VERSION | _ENTRIES_B)
    yield accept("version-in-each-shard", "Equal copies.", files, both, ["names-unique"])
    counted = _pack_shards(first, _ENTRIES_B, metadata={"uqff.shard_count": "2"})
    description = "The metadata counts the shards."
    yield accept("shard-count", description, counted, both, ["shards-complete"])
    files = {"a.uqff": pack_safetensors(first)}
    yield accept("lone-file", "A name without a number.", files, _TENSORS_A, ["shards-complete"])
    residual = {"norm.weight": _NORM, "a.weight": draw_entry("F32", (2, 32))}
    yield accept(
        "residual",
        "The residual adds a tensor, and repeats one that the shard holds.",
        _pack_shards(first) | {_RESIDUAL: pack_safetensors(residual)},
        _TENSORS_A | {"norm.weight": _NORM},
        ["shard-wins"],
    )
    yield accept(
        "residual-metadata",
        "The residual's metadata is merged with that of the shards.",
        _pack_shards(first, metadata={"own": "1", "part": "shard"})
        | {_RESIDUAL: pack_safetensors({}, {"part": "residual", "other": "2"})},
        _TENSORS_A,
        ["metadata-strings"],
        metadata={"own": "1", "other": "2"},
    )

    layers = {f"layers.{n}": draw_ggml("q8_0", (1, 32), seed=str(n)) for n in range(10)}
    files = _pack_shards(_VERSION, *(layer.make_entries(key) for key, layer in layers.items()))
    description = "Shard 10 follows shard 9, though it sorts before shard 2."
    yield accept("eleven-shards", description, files, list_tensors(layers), ["shards-complete"])

    refuse = partial(_refuse_shards, "invalid", "names-unique")
    yield refuse("layer-twice", "Two shards hold one layer.", _pack_shards(first, _ENTRIES_A))

    refuse = partial(_refuse_shards, "invalid", "shards-complete")
    files = _leave_out(_pack_shards(first, {}, _ENTRIES_B), "model-1.uqff")
    yield refuse("middle-shard-missing", "Shards 0 and 2.", files)
    files = _leave_out(counted, "model-1.uqff")
    yield refuse("last-shard-missing", "The metadata counts two shards.", files)
    files = _pack_shards(first, _ENTRIES_B, metadata={"uqff.shard_count": "3"})
    yield refuse("third-shard-missing", "Two shards, whose metadata counts three.", files)
    files = _pack_shards(first) | {"config.json": b"{}"}
    description = "Shards alone are readable, but not beside a config."
    yield _refuse_shards("invalid", "residual-present", "config-alone", description, files)
    files = {_RESIDUAL: pack_safetensors({"x": _NORM})}
    yield refuse("only-residual", "There is no shard at all.", files)


def _generate_file_name_cases() -> Iterator[Case]:
    """Yield folders in which the names of the files do not tell at once which make up the set."""
    accept = partial(expect_valid, rules=["shards-complete"], version=_NEWEST, features=["ggml"])
    shard_a, shard_b = _VERSION | _ENTRIES_A, _VERSION | _ENTRIES_B

    files = {"model-2024.uqff": pack_safetensors(shard_a)}
    description = "A file that is alone with its stem and holds the version is the whole set."
    yield accept("year-in-name", description, files, _TENSORS_A)
    files = _pack_shards(shard_a, shard_b, stem="step", metadata={"uqff.shard_count": "1"})
    description = "A file that counts one shard is the whole set, whatever lies beside it."
    yield accept(
        "one-of-two-saves", description, files, _TENSORS_B, options={"file": "step-1.uqff"}
    )
    files = _pack_shards(shard_a, shard_b)
    description, options = "Any shard opens its set.", {"file": "model-1.uqff"}
    yield accept("from-last-shard", description, files, _TENSORS_A | _TENSORS_B, options=options)

    accept = partial(accept, tensors=_TENSORS_A, rules=["folder-one-model"])
    files = _pack_shards(shard_a) | {"._model-0.uqff": b"\0\5\26\7"}
    yield accept("hidden-file", "macOS has left a hidden file beside the shard.", files)
    files = _pack_shards(shard_a) | {"model.safetensors": pack_safetensors({"x": _NORM})}
    yield accept("beside-safetensors", "A UQFF set comes before any other.", files)

    refuse = partial(_refuse_shards, "invalid", "shards-complete")
    files = {"model-1.uqff": pack_safetensors(_ENTRIES_B)}
    yield refuse("first-shard-missing", "Only shard 1, which holds no version.", files)


def _generate_export_cases() -> Iterator[Case]:
    layers, residual = llama.draw_layers(), llama.draw_residual()
    features, details = ["ggml", "folders"], [layer.detail for layer in layers.values()]
    side_files = {_RESIDUAL: pack_safetensors(residual), "config.json": llama.dump_config()}
    export = _pack_layers(layers) | side_files
    yield expect_valid(
        "llama",
        "Shard, residual and config.",
        export,
        {**list_tensors(layers), **residual},
        ["residual-present"],
        features=features,
        details=details,
    )

    refuse = partial(expect_refusal, features=features, details=details)
    files, description = _leave_out(export, _RESIDUAL), "A config, and no residual."
    yield refuse("invalid", "residual-present", "residual-missing", description, files)
    files = export | {"config.json": b'{"a":'}
    yield refuse("malformed", "json-valid", "config-cut", "config.json is cut short.", files)


def _generate_folder_cases() -> Iterator[Case]:
    """Yield folders with several shard sets, a report, or a write that was interrupted."""
    features = ["ggml", "folders"]
    refuse = partial(_refuse_shards, features=features)
    shard = "q8_0-0.uqff"
    one_set = {shard: pack_safetensors(_VERSION | _ENTRIES_A)}
    two_sets = one_set | _pack_shards(_VERSION | _ENTRIES_B, stem="q4k")

    yield expect_valid(
        "variant",
        "One of two shard sets is asked for.",
        two_sets,
        _TENSORS_B,
        ["folder-one-model"],
        features=features,
        options={"variant": "q4k"},
    )
    description = "Two shard sets, and no choice."
    yield refuse("invalid", "folder-one-model", "two-variants", description, two_sets)

    unrelated_names = {"x.uqff": one_set[shard], "y.uqff": pack_safetensors(_ENTRIES_B)}
    yield expect_valid(
        "report",
        "Only the report joins the two shards.",
        unrelated_names | _dump_report(("q8_0", list(unrelated_names))),
        _TENSORS_A | _TENSORS_B,
        ["report-fields"],
        features=features,
    )
    files = one_set | _dump_report()
    yield refuse("malformed", "report-fields", "report-empty", "The report has no outputs.", files)
    files, description = one_set | _dump_report(("q8_0", [])), "An output has no shards."
    yield refuse("malformed", "report-fields", "report-no-shards", description, files)

    def report_beside_shard(name: str) -> Files:
        return one_set | _dump_report(("a", [shard, name]))

    refuse = partial(refuse, "invalid")
    listed = report_beside_shard(shard)
    yield refuse("report-unique", "report-repeats", "A shard is listed twice.", listed)
    listed = report_beside_shard("../x.uqff")
    yield refuse("name-in-folder", "report-leaves-folder", "The report names ../x.uqff.", listed)
    listed = report_beside_shard("q8_0-1.uqff")
    yield refuse("shards-complete", "report-shard-missing", "A listed shard is missing.", listed)

    commit = dump_json({"moves": {"0.part": shard}, "stale": [], "fingerprint": None})
    files = one_set | {".uqff-staging/commit.json": commit}
    yield refuse("publish-complete", "write-interrupted", "A list of renames is pending.", files)


def _generate_layout_cases() -> Iterator[Case]:
    """Yield models whose stored tensors differ from those of the Hugging Face layout."""
    features, options = ["unquant", "hf-layout"], {"layout": "hf"}
    accept = partial(expect_valid, features=features, options=options)
    refuse = partial(expect_refusal, features=features, options=options)

    stack = draw_entry("F16", (2, 3, 4))
    layers, experts = {}, {}
    for block, projection in (("layers.0.mlp", "up_proj"), ("layers.1.block_sparse_moe", "w3")):
        layers[f"{block}.experts.up_proj"] = make_unquant(stack)
        for number in range(2):
            expert = stack.take_rows([number])._replace(shape=(3, 4))
            experts[f"{block}.experts.{number}.{projection}.weight"] = expert
    description = "Each expert gets its own name."
    yield accept("experts-unstacked", description, _pack_layers(layers), experts, ["hf-layout"])

    key, query = "model.layers.0.self_attn.q_proj", draw_entry("F32", (8, 2))

    def pack_query(rope_layout: str, weight: Entry) -> Files:
        return _pack_layers({key: make_unquant(weight)}) | {
            _RESIDUAL: pack_safetensors({}),
            "config.json": llama.dump_config(_mistralrs_qk_rope_layout=rope_layout),
        }

    files = pack_query("adjacent", query.take_rows([0, 2, 1, 3, 4, 6, 5, 7]))
    description = "Q's rows are in GGUF's order."
    yield accept("rope-adjacent", description, files, {f"{key}.weight": query}, ["rope-layout"])
    files = pack_query("spiral", query)
    yield refuse("unsupported", "rope-layout", "rope-unknown", "An unknown row order.", files)
    files = pack_query("adjacent", draw_entry("F32", (6, 2)))
    yield refuse("invalid", "rope-layout", "rope-odd-head", "Two heads of three rows.", files)


def generate_cases() -> Iterator[Case]:
    """Yield the cases of the group `uqff-1`."""
    yield from _generate_example_cases()
    yield from _generate_layer_cases()
    yield from _generate_misaligned_cases()
    yield from _generate_version_cases()
    yield from _generate_entry_cases()
    yield from _generate_shard_cases()
    yield from _generate_file_name_cases()
    yield from _generate_export_cases()
    yield from _generate_folder_cases()
    yield from _generate_layout_cases()

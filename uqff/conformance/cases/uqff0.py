"""Cases for UQFF 0.1.0 to 0.2.0, which store each layer as one numbered binary record."""

import struct
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from uqff.conformance.cases import extremes, llama, variety
from uqff.conformance.cases.case import (
    Case,
    ExpectedTensor,
    Files,
    Refusal,
    Version,
    expect_refusal,
    expect_valid,
    format_version,
)
from uqff.conformance.cases.layers import (
    RECORD_DTYPES,
    Layer,
    draw_f8q8,
    draw_fp8,
    draw_ggml,
    draw_mxfp4,
    list_tensors,
    make_unquant,
    pack_records,
    wrap_bytes,
)
from uqff.conformance.cases.packing import (
    Entry,
    draw_entry,
    pack_safetensors,
    set_top_byte,
)
from uqff.conformance.cases.variety import SoundLayers


class _Extent(NamedTuple):
    """How many kinds of layer and how many dtypes a version has. Later versions only add."""

    kind_count: int
    dtype_count: int


_OLDEST_SEEN = (0, 1, 2)  # no real file has an older version
_NEWEST = (0, 2, 0)
_EXTENTS = {
    (0, 1, 0): _Extent(3, 8),
    (0, 1, 1): _Extent(3, 9),
    (0, 1, 2): _Extent(4, 10),
    (0, 1, 3): _Extent(5, 10),
    _NEWEST: _Extent(7, 10),
}
_PLAIN = make_unquant(draw_entry("F32", (2, 3)))


def choose_version(layers: Sequence[Layer]) -> Version:
    """Return the oldest version of real files that has the kinds of all these layers."""
    highest_kind = max(layer.kind for layer in layers)
    return min(
        version
        for version, extent in _EXTENTS.items()
        if version >= _OLDEST_SEEN and highest_kind < extent.kind_count
    )


def _pack_shard(*records: bytes) -> Files:
    return {"model-0.uqff": pack_records(*records)}


def _pack_shards(layers: Sequence[Layer], records_per_shard: int) -> dict[str, bytes]:
    records = [layer.pack_record(choose_version(layers)) for layer in layers]
    files = {}
    for number, first in enumerate(range(0, len(records), records_per_shard)):
        held = records[first : first + records_per_shard]
        files[f"model-{number}.uqff"] = pack_records(*held, first=first)
    return files


def _list_by_number(layers: Sequence[Layer]) -> dict[str, ExpectedTensor]:
    return list_tensors({str(number): layer for number, layer in enumerate(layers)})


def _expect_layers(sound: SoundLayers, version: Version | None = None) -> Case:
    version = version or choose_version(sound.layers)
    return expect_valid(
        sound.name,
        sound.description,
        _pack_shard(*(layer.pack_record(version) for layer in sound.layers)),
        _list_by_number(sound.layers),
        [sound.rule],
        version=version,
        features=sound.features,
        details=sound.details,
    )


def _generate_layer_cases() -> Iterator[Case]:
    for layer in variety.draw_examples():
        name, description = f"example-{layer.feature}", "An example of spec/records.md."
        yield _expect_layers(SoundLayers(name, description, [layer], "record-complete"))
    for sound in (*variety.generate_sound_layers(), *extremes.generate_sound_layers()):
        yield _expect_layers(sound)
    for dtype in RECORD_DTYPES:
        name, layer = f"dtype-{dtype.lower()}", make_unquant(draw_entry(dtype, (3, 5)))
        yield _expect_layers(SoundLayers(name, f"A record of {dtype}.", [layer], "type-known"))
    for faulty in variety.generate_faulty_layers():
        yield faulty.make_case(_pack_shard(faulty.layer.pack_record(_NEWEST)))

    # Each record has an odd length, so the payloads of eight take every position within a word.
    layers = [make_unquant(draw_entry("F64", (1, 2), str(n))).add_bias("U8") for n in range(8)]
    description = "Payloads at every remainder of 8."
    yield _expect_layers(SoundLayers("misaligned", description, layers, "any-alignment"))


def _generate_version_cases() -> Iterator[Case]:
    for version, extent in _EXTENTS.items():
        dtypes = RECORD_DTYPES[: extent.dtype_count]
        layers = [make_unquant(draw_entry(dtype, (2, 3))) for dtype in dtypes]
        layers += variety.draw_one_of_each_kind()[: extent.kind_count]
        name = f"version-{format_version(version)}"
        description = "Every dtype and kind of this version."
        yield _expect_layers(SoundLayers(name, description, layers, "version-major"), version)

    name, description = "kind-before-its-version", "Kinds are not tied to versions."
    sound = SoundLayers(name, description, [draw_fp8((2, 2))], "type-known")
    yield _expect_layers(sound, version=(0, 1, 0))


def _generate_lenient_cases() -> Iterator[Case]:
    """Yield odd files that a reader must take all the same."""
    layer = _PLAIN.add_bias()
    accept = partial(expect_valid, tensors=_list_by_number([layer]), features=["unquant"])
    yield accept(
        "newer-patch",
        "The patch number is no gate.",
        _pack_shard(layer.pack_record((0, 2, 9))),
        rules=["version-major"],
        version=(0, 2, 9),
    )
    yield accept(
        "newer-minor",
        "0.3.0 is read as 0.2.0.",
        _pack_shard(layer.pack_record((0, 3, 0))),
        rules=[],
        version=(0, 3, 0),
        warnings=["record-minor"],
    )
    yield accept(
        "spare-bytes",
        "Bytes follow the record.",
        _pack_shard(layer.pack_record(_NEWEST) + b"\0"),
        rules=[],
        version=_NEWEST,
        warnings=["record-fills-entry"],
    )
    yield accept(
        "flag-is-2",
        "Any flag but 0 is true.",
        _pack_shard(layer.pack_record(_NEWEST, {"has_bias": b"\2"})),
        rules=["bias-shape"],
        version=_NEWEST,
    )
    yield accept(
        "flag-is-128",
        "A flag is true even where it would be negative as an i8.",
        _pack_shard(layer.pack_record(_NEWEST, {"has_bias": b"\x80"})),
        rules=["bias-shape"],
        version=_NEWEST,
    )
    yield accept(
        "high-minor-and-patch",
        "The minor and the patch are unsigned bytes.",
        _pack_shard(layer.pack_record((0, 200, 130))),
        rules=[],
        version=(0, 200, 130),
        warnings=["record-minor"],
    )
    yield accept(
        "versions-as-numbers",
        "0.1.10 is higher than 0.1.9, though it is lower as text.",
        _pack_shard(layer.pack_record((0, 1, 9)), layer.pack_record((0, 1, 10))),
        tensors=_list_by_number([layer, layer]),
        rules=["version-major"],
        version=(0, 1, 10),
    )
    yield accept(
        "safetensors-suffix",
        "Numbers for names and a version word make records under any suffix.",
        {"model.safetensors": pack_records(layer.pack_record((0, 1, 2)))},
        rules=["record-entry"],
        version=(0, 1, 2),
    )
    entries = {"0": wrap_bytes(layer.pack_record(_NEWEST))}
    yield accept(
        "metadata-ignored",
        "Only in 1.x must uqff.shard_count be a number.",
        {"model-0.uqff": pack_safetensors(entries, {"uqff.shard_count": "many"})},
        rules=["shards-complete"],
    )
    yield accept(
        "year-in-name",
        "A file that is alone with its stem and holds record 0 is the whole set.",
        {"model-2024.uqff": pack_records(layer.pack_record((0, 1, 2)))},
        rules=["shards-complete"],
    )
    yield accept(
        "mixed-versions",
        "The model has the highest version among its records.",
        _pack_shard(layer.pack_record((0, 1, 3)), layer.pack_record((0, 1, 2))),
        tensors=_list_by_number([layer, layer]),
        rules=["version-major"],
        version=(0, 1, 3),
    )
    yield accept(
        "lone-file",
        "An early file: no shard number, and no config to name the record.",
        {"q4k.uqff": pack_records(layer.pack_record((0, 1, 2)))},
        rules=[],
        warnings=["records-named"],
    )


def _change_word(field: str, number: int) -> Files:
    """Pack the plain layer with another number in one of its u32 fields."""
    return _pack_shard(_PLAIN.pack_record(_NEWEST, {field: struct.pack("<I", number)}))


def _generate_record_faults() -> Iterator[Case]:
    record = _PLAIN.pack_record(_NEWEST)

    refuse = partial(expect_refusal, "unsupported", "version-major", features=["unquant"])
    yield refuse("major-1", "The record is stamped 1.0.0.", _change_word("version", 0x10000))
    files = _change_word("version", 0x1000103)
    yield refuse("top-byte-set", "The word's top byte is part of the major.", files)
    files = _change_word("version", 0x8000_0103)
    yield refuse("top-bit-set", "The major is 32,768, which is negative as an i16.", files)

    refuse = partial(expect_refusal, "unsupported", "type-known", features=["unquant"])
    files = _pack_shard(_PLAIN.pack_record(_NEWEST, {"kind": b"\7"}))
    yield refuse("kind-7", "There is no kind 7.", files)
    files = _pack_shard(_PLAIN.pack_record(_NEWEST, {"kind": b"\x81"}))
    yield refuse("kind-129", "There is no kind 129, which is negative as an i8.", files)
    files = _pack_shard(draw_mxfp4((2, 32)).pack_record(_NEWEST, {"kind": b"\7"}))
    yield refuse("kind-after-last", "Kind 7, with the fields of kind 6.", files, features=["mxfp4"])
    files = _change_word("weight.dtype", 10)
    yield refuse("dtype-first-reserved", "The dtype 10 is only reserved.", files)
    files = _change_word("weight.dtype", 13)
    yield refuse("dtype-reserved", "The dtype 13 is only reserved.", files)
    yield refuse("dtype-unknown", "There is no dtype 14.", _change_word("weight.dtype", 14))

    refuse = partial(expect_refusal, "malformed", "record-complete", features=["unquant"])
    yield refuse("cut-in-version", "The record has three bytes.", _pack_shard(record[:3]))
    yield refuse("cut-in-shape", "The record ends within a shape.", _pack_shard(record[:20]))
    files = _pack_shard(record[:-1], record)
    yield refuse("cut-in-payload", "The record lacks its last byte; the next one follows.", files)
    files = _pack_shard(_PLAIN.pack_record(_NEWEST, {"has_bias": b"\1"}))
    yield refuse("bias-absent", "has_bias is set, and no bias follows.", files)

    refuse = partial(expect_refusal, "invalid", "payload-length", features=["unquant"])
    files = _pack_shard(_PLAIN.change(weight=Entry("F32", (2, 3), bytes(20))).pack_record(_NEWEST))
    yield refuse("tensor-short", "Five elements for a shape of six.", files)
    files = _pack_shard(_PLAIN.change(weight=Entry("F32", (2, 3), bytes(28))).pack_record(_NEWEST))
    yield refuse("tensor-long", "Seven elements for a shape of six.", files)


def _generate_wide_field_faults() -> Iterator[Case]:
    """Yield records in which one u32 is right but for its highest byte."""
    q8_0, f8q8 = draw_ggml("q8_0", (2, 32)), draw_f8q8((2, 32))

    def refuse(
        verdict: Refusal, rule: str, name: str, layer: Layer, field: str, end: int = 4, **more: Any
    ) -> Case:
        damaged = set_top_byte(layer.pack_fields(_NEWEST)[field], end)
        files = _pack_shard(layer.pack_record(_NEWEST, {field: damaged}))
        description = f"A u32 of the field {field} is right but for its highest byte."
        more |= {"features": [layer.feature], "details": [layer.detail]}
        return expect_refusal(verdict, rule, name, description, files, **more)

    too_long = partial(refuse, "malformed", "record-complete", also={"payload-length": "invalid"})
    yield too_long("tensor-length-wide", _PLAIN, "weight.byte_length")
    yield too_long("bias-length-wide", _PLAIN.add_bias(), "bias.byte_length")
    yield too_long("ggml-length-wide", q8_0, "data_length")
    yield too_long("f8q8-count-wide", f8q8, "num_blocks")
    too_deep = partial(refuse, "malformed", "record-complete", also={"limit-rank": "limit"})
    yield too_deep("tensor-rank-wide", _PLAIN, "weight.shape")
    yield too_deep("ggml-rank-wide", q8_0, "shape")
    yield refuse("unsupported", "type-known", "tensor-dtype-wide", _PLAIN, "weight.dtype")
    yield refuse("invalid", "payload-length", "tensor-size-wide", _PLAIN, "weight.shape", end=8)


def _generate_entry_faults() -> Iterator[Case]:
    record = _PLAIN.pack_record(_NEWEST)

    def store_record(name: str, dtype: str, *outer_shape: int) -> Files:
        entry = Entry(dtype, (*outer_shape, len(record)), record)
        return {"model-0.uqff": pack_safetensors({name: entry})}

    refuse = partial(expect_refusal, "invalid", "record-entry", features=["unquant"])
    yield refuse("entry-i8", "The entry is I8.", store_record("0", "I8"))
    yield refuse("entry-matrix", "The entry has two dimensions.", store_record("0", "U8", 1))
    yield refuse("leading-zero", "The entry is named 00.", store_record("00", "U8"))
    files = {"model-0.uqff": pack_safetensors({"0": wrap_bytes(record), "01": wrap_bytes(record)})}
    yield refuse("leading-zero-later", "The second entry is named 01.", files)

    refuse = partial(expect_refusal, "invalid", features=["unquant"])
    files = {"model-0.uqff": pack_records(record, first=1)}
    yield refuse("records-contiguous", "first-record-missing", "The numbers start at 1.", files)
    files = {"model-0.uqff": pack_records(record), "model-1.uqff": pack_records(record, first=2)}
    yield refuse("records-contiguous", "middle-record-missing", "There is no record 1.", files)
    files = {"model-0.uqff": pack_records(record), "model-1.uqff": pack_records(record)}
    yield refuse("names-unique", "record-twice", "Two shards hold record 0.", files)
    files = _pack_shards([_PLAIN] * 3, records_per_shard=1)
    del files["model-1.uqff"]
    description = "Of three shards, the second is missing."
    yield refuse("shards-complete", "shard-missing", description, files)


def _generate_shard_cases() -> Iterator[Case]:
    layers = [draw_ggml("q8_0", (1, 32), str(number)) for number in range(12)]
    yield expect_valid(
        "shards",
        "Twelve records in three shards; 10 and 11 sort before 8.",
        _pack_shards(layers, records_per_shard=4),
        _list_by_number(layers),
        ["records-contiguous"],
        features=["ggml"],
    )


def _generate_naming_cases() -> Iterator[Case]:
    """Yield whole exports, in which config.json tells which record is which layer."""
    layers, residual = llama.draw_layers(), llama.draw_residual()
    records = list(layers.values())
    tensors = {**list_tensors(layers), **residual}
    features, details = ["ggml", "names"], [layer.detail for layer in records]

    def pack_export(**config_changes: object) -> Files:
        return _pack_shards(records, records_per_shard=8) | {
            "residual.safetensors": pack_safetensors(residual),
            "config.json": llama.dump_config(**config_changes),
        }

    accept = partial(expect_valid, features=features, details=details)
    rules = ["records-match-config", "residual-present"]
    yield accept("llama", "config.json names the records.", pack_export(), tensors, rules)
    yield accept(
        "unknown-architecture",
        "No order is known for this model_type, so the records keep their numbers.",
        pack_export(model_type="no-such-model"),
        {**_list_by_number(records), **residual},
        [],
        warnings=["records-named"],
    )
    yield accept(
        "tied-head",
        "In Hugging Face's layout, a tied model loses the quantized copy of its embedding.",
        pack_export(tie_word_embeddings=True),
        {name: tensor for name, tensor in tensors.items() if name != "lm_head.weight"},
        ["hf-layout"],
        features=[*features, "hf-layout"],
        options={"layout": "hf"},
    )

    refuse = partial(expect_refusal, "invalid", features=features, details=details)
    files = pack_export(num_hidden_layers=2)
    yield refuse("records-match-config", "too-few-records", "The config has a second block.", files)
    files = pack_export(vocab_size=4)
    yield refuse("records-match-config", "other-shape", "The config has another vocabulary.", files)
    files = pack_export(hidden_size="32")
    yield refuse("config-sizes", "size-is-text", "hidden_size is a string.", files)


def generate_cases() -> Iterator[Case]:
    """Yield the cases of the group `uqff-0`."""
    yield from _generate_layer_cases()
    yield from _generate_version_cases()
    yield from _generate_lenient_cases()
    yield from _generate_record_faults()
    yield from _generate_wide_field_faults()
    yield from _generate_entry_faults()
    yield from _generate_shard_cases()
    yield from _generate_naming_cases()

"""Cases for UQFF 0.1.0 to 0.2.0."""

import struct
from collections.abc import Iterator, Sequence

from uqff.conformance.cases import llama, variety
from uqff.conformance.cases.case import Case, Files, Listable, Refusal, Version, refused, valid
from uqff.conformance.cases.layers import (
    DTYPE_CODES,
    Layer,
    afq,
    f8q8,
    fp8,
    ggml,
    hqq,
    mxfp4,
    records_file,
    unquant,
)
from uqff.conformance.cases.packing import Entry, container, dense, entry

_NEWEST = (0, 2, 0)
# How many kinds, and how many dtypes, each version has.
_EXTENT = {
    (0, 1, 0): (3, 8),
    (0, 1, 1): (3, 9),
    (0, 1, 2): (4, 10),
    (0, 1, 3): (5, 10),
    _NEWEST: (7, 10),
}


def _lowest(layers: Sequence[Layer]) -> Version:
    kind = max(layer.kind for layer in layers)
    return next(
        version for version, (kinds, _) in _EXTENT.items() if version >= (0, 1, 2) and kind < kinds
    )


def examples() -> Iterator[tuple[Layer, Version]]:
    """The records that spec/records.md shows byte by byte."""
    plain = Layer(
        1, {"weight": (weight := entry("F16", (1, 2), [1, -2]))}, weight, entry("F32", (1,), [0.5])
    )
    layers = [
        ggml("q4_0", (1, 32)),
        plain,
        hqq(4, (2, 4), 4),
        fp8((1, 4)),
        afq(2, (1, 32), 32),
        f8q8((1, 32)),
    ]
    return ((layer, _lowest([layer])) for layer in (*layers, mxfp4((1, 32))))


def _file(*records: bytes) -> Files:
    return {"model-0.uqff": records_file(*records)}


def _numbered(layers: Sequence[Layer]) -> dict[str, Listable]:
    return llama.tensors({str(number): layer for number, layer in enumerate(layers)})


def _holding(
    name: str, description: str, layers: list[Layer], rule: str, version: Version | None = None
) -> Case:
    version = version or _lowest(layers)
    files, features = (
        _file(*(layer.record(version) for layer in layers)),
        variety.features_of(layers, rule),
    )
    return valid(
        name, description, files, _numbered(layers), [rule], version=version, features=features
    )


def _layers() -> Iterator[Case]:
    for layer, version in examples():
        yield _holding(
            f"example-{layer.feature}",
            "An example of spec/records.md.",
            [layer],
            "record-complete",
            version,
        )
    yield from (
        _holding(*sound) for sound in (*variety.sound_layers(), *variety.layers_at_limits())
    )
    for version, (kinds, dtypes) in _EXTENT.items():
        layers = [
            unquant(dense(dtype, (2, 3))) for dtype in DTYPE_CODES[:dtypes]
        ] + variety.one_of_each_kind()[:kinds]
        name = "version-{}.{}.{}".format(*version)
        yield _holding(
            name, "Every dtype and kind of this version.", layers, "version-major", version
        )
    for name, description, layer, verdict, rule in variety.faulty_layers():
        yield refused(
            name, description, _file(layer.record(_NEWEST)), verdict, rule, features=[layer.feature]
        )


def _leniencies() -> Iterator[Case]:
    layer = unquant(dense("F32", (2, 3))).biased()
    one, two, needs = _numbered([layer]), _numbered([layer, layer]), ["unquant"]
    for name, description, record, version, rule, warned in (
        (
            "newer-patch",
            "The patch number is no gate.",
            layer.record((0, 2, 9)),
            (0, 2, 9),
            "version-major",
            False,
        ),
        (
            "newer-minor",
            "0.3.0 is read as 0.2.0.",
            layer.record((0, 3, 0)),
            (0, 3, 0),
            "record-minor",
            True,
        ),
        (
            "spare-bytes",
            "Bytes follow the record.",
            layer.record(_NEWEST) + b"\0",
            _NEWEST,
            "record-fills-entry",
            True,
        ),
        (
            "flag-is-2",
            "Any flag but 0 is true.",
            layer.record(_NEWEST, has_bias=b"\2"),
            _NEWEST,
            "bias-shape",
            False,
        ),
    ):
        warnings = [rule] * warned
        yield valid(
            name,
            description,
            _file(record),
            one,
            [rule],
            version=version,
            warnings=warnings,
            features=needs,
        )
    files = _file(layer.record((0, 1, 3)), layer.record((0, 1, 2)))
    description = "The model has the highest version among its records."
    yield valid(
        "mixed-versions",
        description,
        files,
        two,
        ["version-major"],
        version=(0, 1, 3),
        features=needs,
    )
    files = {"q4k.uqff": records_file(layer.record((0, 1, 2)))}
    description = "An early file: no shard number, and no config to name the record."
    yield valid(
        "lone-file", description, files, one, [], warnings=["records-named"], features=needs
    )
    yield _holding(
        "kind-before-its-version",
        "Kinds are not tied to versions.",
        [fp8((2, 2))],
        "type-known",
        (0, 1, 0),
    )
    # Each record has an odd length, so the payloads of eight take every position within a word.
    shifted = [unquant(dense("F64", (1, 2), str(number))).biased("U8") for number in range(8)]
    yield _holding("misaligned", "Payloads at every remainder of 8.", shifted, "any-alignment")


def _faults() -> Iterator[Case]:
    layer = unquant(dense("F32", (2, 3)))
    record, whole = layer.record(_NEWEST), layer.biased().record(_NEWEST)

    def word(field: str, number: int) -> Files:
        return _file(layer.record(_NEWEST, **{field: struct.pack("<I", number)}))

    def entry_of(name: str, dtype: str, *shape: int) -> Files:
        return {"model-0.uqff": container({name: Entry(dtype, (*shape, len(record)), record)})}

    short = layer.but(weight=Entry("F32", (2, 3), bytes(20))).record(_NEWEST)
    faults: dict[tuple[Refusal, str], list[tuple[str, str, Files]]] = {
        ("unsupported", "version-major"): [
            ("major-1", "The record is stamped 1.0.0.", word("version", 0x10000)),
            (
                "top-byte-set",
                "The word's top byte is part of the major.",
                word("version", 0x1000103),
            ),
        ],
        ("unsupported", "type-known"): [
            ("kind-7", "There is no kind 7.", _file(layer.record(_NEWEST, kind=b"\7"))),
            ("dtype-reserved", "The dtype 13 is only reserved.", word("weight.dtype", 13)),
            ("dtype-unknown", "There is no dtype 14.", word("weight.dtype", 14)),
        ],
        ("malformed", "record-complete"): [
            ("cut-in-version", "The record has three bytes.", _file(record[:3])),
            ("cut-in-shape", "The record ends within a shape.", _file(record[:20])),
            (
                "cut-in-payload",
                "The record lacks its last byte; the next one follows.",
                _file(record[:-1], record),
            ),
            ("bias-absent", "has_bias is set, and no bias follows.", _file(whole[: len(record)])),
        ],
        ("invalid", "payload-length"): [
            ("tensor-short", "Five elements for a shape of six.", _file(short))
        ],
        ("invalid", "record-entry"): [
            ("entry-i8", "The entry is I8.", entry_of("0", "I8")),
            ("entry-matrix", "The entry has two dimensions.", entry_of("0", "U8", 1)),
            ("leading-zero", "The entry is named 00.", entry_of("00", "U8")),
        ],
        ("invalid", "records-contiguous"): [
            (
                "first-record-missing",
                "The numbers start at 1.",
                {"model-0.uqff": records_file(record, first=1)},
            ),
        ],
        ("invalid", "names-unique"): [
            (
                "record-twice",
                "Two shards hold record 0.",
                {f"model-{n}.uqff": records_file(record) for n in (0, 1)},
            ),
        ],
        ("invalid", "shards-complete"): [
            (
                "shard-missing",
                "Of three shards, the second is missing.",
                _shards([layer] * 3, 1, absent=1),
            ),
        ],
    }
    for (verdict, rule), rows in faults.items():
        yield from (refused(*row, verdict, rule, features=["unquant"]) for row in rows)


def _shards(layers: Sequence[Layer], each: int, absent: int | None = None) -> Files:
    records = [layer.record(_lowest(layers)) for layer in layers]
    starts = enumerate(range(0, len(records), each))
    return {
        f"model-{n}.uqff": records_file(*records[at : at + each], first=at)
        for n, at in starts
        if n != absent
    }


def _folders() -> Iterator[Case]:
    many = [ggml("q8_0", (1, 32), str(number)) for number in range(12)]
    description = "Twelve records in three shards; 10 and 11 sort before 8."
    yield valid(
        "shards",
        description,
        _shards(many, 4),
        _numbered(many),
        ["records-contiguous"],
        features=["ggml"],
    )

    layers, residual, needs = llama.layers(), llama.residual(), ["ggml", "names"]
    records = list(layers.values())
    files = {
        **_shards(records, 8),
        "residual.safetensors": container(residual),
        "config.json": llama.config(),
    }
    named = {**llama.tensors(layers), **residual}
    rules = ["records-match-config", "residual-present"]
    yield valid("llama", "config.json names the records.", files, named, rules, features=needs)
    yield valid(
        "unknown-architecture",
        "No order is known for this model_type, so the records keep their numbers.",
        files | {"config.json": llama.config(model_type="no-such-model")},
        {**_numbered(records), **residual},
        [],
        warnings=["records-named"],
        features=needs,
    )
    yield valid(
        "tied-head",
        "In Hugging Face's layout, a tied model loses the quantized copy of its embedding.",
        files | {"config.json": llama.config(tie_word_embeddings=True)},
        {name: tensor for name, tensor in named.items() if name != "lm_head.weight"},
        ["hf-layout"],
        features=[*needs, "hf-layout"],
        options={"layout": "hf"},
    )
    for name, description, changes, rule in (
        (
            "too-few-records",
            "The config has a second block.",
            {"num_hidden_layers": 2},
            "records-match-config",
        ),
        (
            "other-shape",
            "The config has another vocabulary.",
            {"vocab_size": 4},
            "records-match-config",
        ),
        ("size-is-text", "hidden_size is a string.", {"hidden_size": "32"}, "config-sizes"),
    ):
        changed = files | {"config.json": llama.config(**changes)}
        yield refused(name, description, changed, "invalid", rule, features=needs)


def cases() -> Iterator[Case]:
    yield from (*_layers(), *_leniencies(), *_faults(), *_folders())

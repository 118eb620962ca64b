"""Cases for safetensors checkpoints that consist of several files."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from uqff.conformance.cases.case import Case, expect_refusal, expect_valid
from uqff.conformance.cases.packing import draw_entry, dump_json, pack_safetensors

_TENSORS = {
    "a": draw_entry("F32", (2, 3)),
    "b": draw_entry("BF16", (4,)),
    "c": draw_entry("I64", ()),
}
_FIRST = "model-00001-of-00002.safetensors"
_SECOND = "model-00002-of-00002.safetensors"
_INDEX = "model.safetensors.index.json"
_WEIGHT_MAP = {"a": _FIRST, "b": _FIRST, "c": _SECOND}


def _pack_shard(*names: str, **metadata: str) -> bytes:
    return pack_safetensors({name: _TENSORS[name] for name in names}, {"format": "pt", **metadata})


def _dump_index(weight_map: Any) -> dict[str, bytes]:
    return {_INDEX: dump_json({"metadata": {"total_size": 40}, "weight_map": weight_map})}


_SHARDS = {_FIRST: _pack_shard("a", "b"), _SECOND: _pack_shard("c")}
_INDEXED = _SHARDS | _dump_index(_WEIGHT_MAP)


def _change_index(**places: Any) -> dict[str, bytes]:
    """Return both shards, with an index that gives other files for some tensors."""
    return _SHARDS | _dump_index(_WEIGHT_MAP | places)


def _generate_valid_cases() -> Iterator[Case]:
    yield expect_valid(
        "indexed",
        "Two shards and their index.",
        _INDEXED,
        _TENSORS,
        ["index-matches", "shards-complete"],
        metadata={"format": "pt"},
    )
    description = "The names alone make the set."
    yield expect_valid("no-index", description, _SHARDS, _TENSORS, ["shards-complete"])

    single_file = {"model.safetensors": _pack_shard("a")}
    yield expect_valid(
        "from-one-shard",
        "Any shard opens its own set.",
        {f"other-{name}": content for name, content in _SHARDS.items()} | single_file,
        _TENSORS,
        ["shards-complete"],
        options={"file": f"other-{_SECOND}"},
    )
    yield expect_valid(
        "residual-ignored",
        "A residual belongs to UQFF shards only.",
        single_file | {"residual.safetensors": _pack_shard("b")},
        {"a": _TENSORS["a"]},
        ["folder-one-model"],
        options={"file": "model.safetensors"},
    )
    yield expect_valid(
        "single-file-wins",
        "A single file beside an index.",
        _INDEXED | single_file,
        {"a": _TENSORS["a"]},
        [],
        warnings=["index-shadowed"],
    )

    files = {"x.safetensors": _SHARDS[_FIRST], "more/y.safetensors": _SHARDS[_SECOND]}
    files |= _dump_index({"a": "x.safetensors", "b": "x.safetensors", "c": "more/y.safetensors"})
    description = "An index may give any name inside its folder."
    yield expect_valid("free-names", description, files, _TENSORS, ["name-in-folder"])

    files = _SHARDS | {_INDEX: dump_json({"metadata": None, "weight_map": _WEIGHT_MAP})}
    description = "The index has null for its metadata."
    yield expect_valid("index-metadata-null", description, files, _TENSORS, ["index-fields"])
    files = {"model.safetensors": _pack_shard("a", "b", "c"), "other.safetensors": _pack_shard("a")}
    description = "The set with the stem model comes before any other."
    yield expect_valid("model-and-other", description, files, _TENSORS, ["folder-one-model"])

    yield expect_valid(
        "metadata-merged",
        "A key on which shards disagree is not the model's.",
        {_FIRST: _pack_shard("a", "b", part="1", own="x"), _SECOND: _pack_shard("c", part="2")},
        _TENSORS,
        ["metadata-strings"],
        metadata={"format": "pt", "own": "x"},
    )


def _generate_set_faults() -> Iterator[Case]:
    refuse = partial(expect_refusal, "invalid", "shards-complete")
    first_alone = {_FIRST: _SHARDS[_FIRST]}
    files = first_alone | _dump_index(_WEIGHT_MAP)
    yield refuse("listed-shard-missing", "The index names a file that is not there.", files)
    yield refuse("numbered-shard-missing", "Only shard 1 of 2.", first_alone)
    files = {"model-00001-of-99999.safetensors": _pack_shard("a")}
    yield refuse("at-limit-shards", "99,999 are allowed, but only one is there.", files)

    files = {"model-000001-of-100000.safetensors": _pack_shard("a")}
    yield expect_refusal("limit", "limit-shards", "over-limit-shards", "Shard 1 of 100,000.", files)
    files = _SHARDS | {_SECOND: _pack_shard("b", "c")}
    yield expect_refusal("invalid", "names-unique", "tensor-twice", "Both shards hold b.", files)
    files = {"x.safetensors": _pack_shard("a"), "y.safetensors": _pack_shard("b")}
    yield expect_refusal("invalid", "folder-one-model", "two-models", "Two unrelated files.", files)


def _generate_index_faults() -> Iterator[Case]:
    refuse = partial(expect_refusal, "invalid", "index-matches")
    files = _change_index(d=_FIRST)
    yield refuse("tensor-nowhere", "The index lists d, which no shard holds.", files)
    files = _change_index(b=_SECOND)
    yield refuse("tensor-elsewhere", "The index puts b in the wrong shard.", files)
    files = _SHARDS | _dump_index({"a": _FIRST, "c": _SECOND})
    yield refuse("tensor-unlisted", "The index leaves b out.", files)

    refuse = partial(expect_refusal, "malformed", "index-fields")
    yield refuse("map-is-list", "weight_map is a list.", _SHARDS | _dump_index(list(_SHARDS)))
    files = _SHARDS | {_INDEX: dump_json({"metadata": [], "weight_map": _WEIGHT_MAP})}
    yield refuse("index-metadata-list", "The index's metadata is a list.", files)

    refuse = partial(expect_refusal, "malformed", "json-valid")
    yield refuse("index-cut", "The index is cut short.", _SHARDS | {_INDEX: _INDEXED[_INDEX][:-1]})
    yield refuse("index-is-array", "The index is no object.", _SHARDS | {_INDEX: b"[]"})

    refuse = partial(expect_refusal, "invalid", "name-in-folder")
    files = _change_index(c=f"../{_SECOND}")
    yield refuse("parent-folder", "A shard's name starts with ../.", files)
    yield refuse("absolute-name", "A shard's name starts with /.", _change_index(c=f"/{_SECOND}"))
    files = _change_index(c=f"more\\..\\..\\{_SECOND}")
    yield refuse("parent-by-backslash", "A shard's name has .. between backslashes.", files)
    files = _change_index(c=f"more/../{_SECOND}") | {"more/notes.txt": b"more"}
    yield refuse("parent-leads-back", "A name has the part .., and leads to the right file.", files)
    files = _change_index(c=f"C:{_SECOND}")
    yield refuse("drive-letter", "A shard's name starts with C:.", files)
    files = _change_index(c=f"\x85{_SECOND}")
    yield refuse("control-character", "A shard's name has a control character.", files)
    yield refuse("empty-name", "A shard's name is empty.", _change_index(c=""))
    yield refuse("name-is-number", "A shard's name is the number 2.", _change_index(c=2))


def generate_cases() -> Iterator[Case]:
    """Yield the cases of the group `shards`."""
    yield from _generate_valid_cases()
    yield from _generate_set_faults()
    yield from _generate_index_faults()

"""Rewrite the generated parts of the specification from the library's schemas and tables: `python spec/tables.py`."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import construct as cs

from uqff import limits
from uqff.conformance.cases.uqff0 import choose_version, draw_examples
from uqff.quant.codec import Family
from uqff.quant.dense import GGML_DENSE
from uqff.quant.dtypes import DTYPES
from uqff.quant.ggml import GGML_TYPES
from uqff.records import schemas, versions
from uqff.records.families import LAYOUTS

_BLOCK = re.compile(r"^(<!-- table: ([a-z-]+) -->\n).*?^(<!-- end -->)", re.S | re.M)
_NAMED = {
    schemas.TensorRecord: "tensor record",
    schemas.Shape: "shape",
    schemas.DTypeCode: "u32",
    schemas.Fp8Layer.quant_scale.subcon: "f32",
    cs.Flag: "flag",
    cs.Int8ul: "u8",
    cs.Int16ul: "u16",
    cs.Int32ul: "u32",
}


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _kind(family: Family) -> str:
    return "Unquant" if family == Family.UNQUANT else family.name


def _form(field: Any) -> str:
    if field in _NAMED:
        return _NAMED[field]
    if isinstance(field, cs.Rebuild | cs.Default):
        return _form(field.subcon)
    if isinstance(field, cs.IfThenElse):
        return f"{_form(field.thensubcon)}, if {_expression(field.condfunc)}"
    return f"{_expression(field.length)} bytes"


def _expression(expression: Any) -> str:
    return re.sub(r"this\['(\w+)'\]", r"`\1`", str(expression)).strip("()").replace("*", "·")


def _fields(title: str, schema: Any) -> str:
    return _table(
        [title, "Form"], ([f"`{field.name}`", _form(field.subcon)] for field in schema.subcons)
    )


def _common_records() -> str:
    codes = schemas.DTypeCode.encmapping
    return "\n\n".join(
        [
            _fields("Version word", schemas.VersionWord),
            _fields("Tensor record", schemas.TensorRecord),
            _table(
                ["`dtype`", *map(str, codes.values())],
                [["Elements", *(name.upper() for name in codes)]],
            ),
        ]
    )


def _dump(fields: dict[str, bytes]) -> Iterator[str]:
    for name, data in fields.items():
        first, *rest = textwrap.wrap(data.hex(" "), 48)
        yield from (f"{first:<49}# {name}", *rest)


def _layer_records() -> str:
    sections = []
    for layer in draw_examples():
        version = choose_version([layer])
        weight, family = layer.weight.describe(), Family(layer.kind)
        what = f"`{weight['type']}` of shape `[{', '.join(weight['shape'])}]`{' with a bias' if layer.bias else ''}"
        sections += [
            f"### Kind {family.value}: {_kind(family)}",
            _fields("Field", schemas.LAYER_BODIES[family]),
            f"{what}, in {versions.format_version(version)}:",
            "\n".join(["```text", *_dump(layer.pack_fields(version)), "```"]),
        ]
    return "\n\n".join(sections)


def _versions() -> str:
    def row(version: tuple[int, int, int]) -> list[str]:
        kinds = [_kind(family) for family, since in versions.KIND_SINCE.items() if since == version]
        dtypes = [name.upper() for name, since in versions.DTYPE_SINCE.items() if since == version]
        return [versions.format_version(version), ", ".join(kinds), ", ".join(dtypes)]

    return _table(["Version", "New kinds", "New dtypes"], map(row, versions.VERSIONS))


def _entries() -> str:
    rows = (
        [
            f"{family.value}: {_kind(family)}",
            ", ".join(f"`{name}` {dtype.name.upper()}" for name, dtype in layout.fields.items()),
            ", ".join(f"`{name}`" for name in layout.arrays),
        ]
        for family, layout in LAYOUTS.items()
    )
    return _table(["Kind", "Fields", "Arrays"], rows)


def _ggml() -> str:
    rows = [(code, f"`{dtype.name}`", 1, dtype.nbytes(1)) for code, dtype in GGML_DENSE.items()]
    rows += [
        (code, f"`{codec.name}`", codec.block_size, codec.block_nbytes)
        for code, codec in GGML_TYPES.items()
    ]
    return _table(["GGML's `dtype`", "Type", "Block size", "Bytes of a block"], sorted(rows))


def _limits() -> str:
    caps = (cap for cap in vars(limits).values() if isinstance(cap, limits.Limit))
    return _table(
        ["Rule", "Caps", "Maximum"],
        ([f"`{cap.rule}`", cap.what, f"{cap.maximum:,}"] for cap in caps),
    )


def _dtypes() -> str:
    rows = ([rank, dtype.name.upper(), dtype.bits] for rank, dtype in enumerate(DTYPES.values()))
    return _table(["Rank", "Dtype", "Bits"], rows)


_TABLES: dict[str, Callable[[], str]] = {
    "common-records": _common_records,
    "dtypes": _dtypes,
    "entries": _entries,
    "ggml": _ggml,
    "layer-records": _layer_records,
    "limits": _limits,
    "versions": _versions,
}


def refreshed(page: str) -> str:
    return _BLOCK.sub(lambda block: f"{block[1]}{_TABLES[block[2]]()}\n{block[3]}", page)


if __name__ == "__main__":
    spec = Path(__file__).parent
    for path in (*spec.glob("*.md"), spec.parent / "docs/limits.md"):
        if (new := refreshed(old := path.read_text("utf-8"))) != old:
            path.write_text(new, "utf-8", newline="\n")

"""Rewrite the generated parts of the specification from the library's schemas and tables.

    python spec/tables.py

A generated part lies between `<!-- table: NAME -->` and `<!-- end -->` in a page.
"""

import json
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import construct as cs

from uqff import limits
from uqff.conformance.cases.layers import Layer
from uqff.conformance.cases.uqff0 import choose_version
from uqff.conformance.cases.uqff1 import EXAMPLE_KEY, pack_example
from uqff.conformance.cases.variety import draw_examples
from uqff.quant.codec import Family
from uqff.quant.dense import GGML_DENSE
from uqff.quant.dtypes import DTYPES
from uqff.quant.ggml import GGML_TYPES
from uqff.records import schemas, versions
from uqff.records.families import LAYOUTS

_GENERATED_PART = re.compile(
    r"^(?P<opening><!-- table: (?P<name>[a-z-]+) -->\n).*?^(?P<closing><!-- end -->)",
    re.DOTALL | re.MULTILINE,
)
# What the pages call the forms that a field of a record can have.
_FORM_NAMES = {
    schemas.TensorRecord: "tensor record",
    schemas.Shape: "shape",
    schemas.DTypeCode: "u32",
    schemas.Fp8Layer.quant_scale.subcon: "f32",
    cs.Flag: "flag",
    cs.Int8ul: "u8",
    cs.Int16ul: "u16",
    cs.Int32ul: "u32",
}
_HEX_COLUMNS = 48  # sixteen bytes


def _format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    first, *rest = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def _format_hex(fields: Mapping[str, bytes]) -> list[str]:
    """Show the bytes of each field on lines of their own, with its name beside the first."""
    lines = []
    for name, data in fields.items():
        first, *rest = textwrap.wrap(data.hex(" "), _HEX_COLUMNS)
        lines += [f"{first:<{_HEX_COLUMNS}} # {name}", *rest]
    return lines


def _fence(lines: Iterable[str]) -> str:
    return "\n".join(["```text", *lines, "```"])


def _name_kind(family: Family) -> str:
    return "Unquant" if family == Family.UNQUANT else family.name


def _describe_example(layer: Layer) -> str:
    weight = layer.weight.describe()
    description = f"`{weight['type']}` of shape `[{', '.join(weight['shape'])}]`"
    return description if layer.bias is None else f"{description} with a bias"


def _format_expression(expression: Any) -> str:
    """Turn one of construct's expressions, such as `(this['n'] * 33)`, into the pages' form."""
    with_names = re.sub(r"this\['(\w+)'\]", r"`\1`", str(expression))
    return with_names.strip("()").replace("*", "·")


def _name_form(field: Any) -> str:
    if field in _FORM_NAMES:
        return _FORM_NAMES[field]
    if isinstance(field, cs.Rebuild | cs.Default):
        return _name_form(field.subcon)
    if isinstance(field, cs.IfThenElse):
        return f"{_name_form(field.thensubcon)}, if {_format_expression(field.condfunc)}"
    return f"{_format_expression(field.length)} bytes"


def _tabulate_schema(title: str, schema: Any) -> str:
    rows = [(f"`{field.name}`", _name_form(field.subcon)) for field in schema.subcons]
    return _format_table([title, "Form"], rows)


def _tabulate_common_records() -> str:
    codes = schemas.DTypeCode.encmapping
    dtypes = ["Elements", *(name.upper() for name in codes)]
    tables = [
        _tabulate_schema("Version word", schemas.VersionWord),
        _tabulate_schema("Tensor record", schemas.TensorRecord),
        _format_table(["`dtype`", *map(str, codes.values())], [dtypes]),
    ]
    return "\n\n".join(tables)


def _show_layer_records() -> str:
    """Show each kind's record in 0.x: the table of its fields, and the bytes of an example."""
    paragraphs = []
    for layer in draw_examples():
        family, version = Family(layer.kind), choose_version([layer])
        paragraphs += [
            f"### Kind {family.value}: {_name_kind(family)}",
            _tabulate_schema("Field", schemas.LAYER_BODIES[family]),
            f"{_describe_example(layer)}, in {versions.format_version(version)}:",
            _fence(_format_hex(layer.pack_fields(version))),
        ]
    return "\n\n".join(paragraphs)


def _show_whole_shard() -> str:
    """Show every byte of the first example of 1.x, with the header as text."""
    content = pack_example(draw_examples()[0])
    header_end = 8 + int.from_bytes(content[:8], "little")
    header = content[8:header_end].decode()
    payloads = content[header_end:]
    fields = {
        name: payloads[slice(*entry["data_offsets"])] for name, entry in json.loads(header).items()
    }
    padding = content[8 + len(header.rstrip()) : header_end]
    lines = _format_hex({f"the header's length, {len(header)}": content[:8]})
    lines += header.rstrip().replace("},", "},\n").splitlines()
    lines += _format_hex({"spaces that end the header": padding} if padding else {})
    return _fence(lines + _format_hex(fields))


def _show_layer_entries() -> str:
    """Show the entries of an example of each kind in 1.x, with their payloads."""
    paragraphs = []
    for layer in draw_examples():
        family = Family(layer.kind)
        fields = {
            f"{name}: {entry.dtype} {list(entry.shape)}": entry.data
            for name, entry in layer.make_entries(EXAMPLE_KEY).items()
        }
        title = f"Kind {family.value}, {_name_kind(family)}: {_describe_example(layer)}."
        paragraphs += [title, _fence(_format_hex(fields))]
    return "\n\n".join(paragraphs)


def _tabulate_versions() -> str:
    rows = []
    for version in versions.VERSIONS:
        kinds = [
            _name_kind(kind) for kind, since in versions.KIND_SINCE.items() if since == version
        ]
        dtypes = [name.upper() for name, since in versions.DTYPE_SINCE.items() if since == version]
        rows.append([versions.format_version(version), ", ".join(kinds), ", ".join(dtypes)])
    return _format_table(["Version", "New kinds", "New dtypes"], rows)


def _tabulate_entries() -> str:
    rows = []
    for family, layout in LAYOUTS.items():
        fields = [f"`{name}` {dtype.name.upper()}" for name, dtype in layout.fields.items()]
        arrays = [f"`{name}`" for name in layout.arrays]
        rows.append([f"{family.value}: {_name_kind(family)}", ", ".join(fields), ", ".join(arrays)])
    return _format_table(["Kind", "Fields", "Arrays"], rows)


def _tabulate_ggml_types() -> str:
    rows = [(code, f"`{dtype.name}`", 1, dtype.nbytes(1)) for code, dtype in GGML_DENSE.items()]
    for code, codec in GGML_TYPES.items():
        rows.append((code, f"`{codec.name}`", codec.block_size, codec.block_nbytes))
    return _format_table(["GGML's `dtype`", "Type", "Block size", "Bytes of a block"], sorted(rows))


def _tabulate_limits() -> str:
    caps = [cap for cap in vars(limits).values() if isinstance(cap, limits.Limit)]
    rows = [(f"`{cap.rule}`", cap.what, f"{cap.maximum:,}") for cap in caps]
    return _format_table(["Rule", "Caps", "Maximum"], rows)


def _tabulate_dtypes() -> str:
    rows = [(rank, dtype.name.upper(), dtype.bits) for rank, dtype in enumerate(DTYPES.values())]
    return _format_table(["Rank", "Dtype", "Bits"], rows)


_GENERATORS: dict[str, Callable[[], str]] = {
    "common-records": _tabulate_common_records,
    "dtypes": _tabulate_dtypes,
    "entries": _tabulate_entries,
    "ggml": _tabulate_ggml_types,
    "layer-entries": _show_layer_entries,
    "layer-records": _show_layer_records,
    "limits": _tabulate_limits,
    "versions": _tabulate_versions,
    "whole-shard": _show_whole_shard,
}


def _generate_part(part: re.Match[str]) -> str:
    return f"{part['opening']}{_GENERATORS[part['name']]()}\n{part['closing']}"


def refresh_page(text: str) -> str:
    """Return the text of a page with each of its generated parts made anew."""
    return _GENERATED_PART.sub(_generate_part, text)


def main() -> None:
    spec = Path(__file__).parent
    for path in (*spec.glob("*.md"), spec.parent / "docs/limits.md"):
        text = path.read_text("utf-8")
        if (refreshed := refresh_page(text)) != text:
            path.write_text(refreshed, "utf-8", newline="\n")


if __name__ == "__main__":
    main()

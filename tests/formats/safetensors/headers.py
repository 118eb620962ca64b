"""Files at the edges of the format, packed by hand, with what safetensors 0.8 makes of each."""

import struct


def file(header, nbytes=0):
    text = header if isinstance(header, bytes) else header.encode()
    return (
        struct.pack("<Q", len(text)) + text + bytes(number % 256 for number in range(2, nbytes + 2))
    )


def entry(name="a", dtype="U8", shape="1", offsets="0,1", more=""):
    return f'"{name}":{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[{offsets}]{more}}}'


def of(*members, nbytes=1):
    return file("{" + ",".join(members) + "}", nbytes)


A = entry()
ONE = "{" + A + "}"
B = entry("b", offsets="1,2")


def empty(name, at):
    return entry(name, shape="0", offsets=f"{at},{at}")


ACCEPTED = {
    "no tensors": file("{}"),
    "unpadded": file(ONE, 1),
    "white space after": file(ONE + " \t\r\n", 1),
    "white space before": file(" \n" + ONE, 1),
    "white space inside": file(ONE.replace(":", " : ").replace(",", "\n,"), 1),
    "spaced as Python does": file(ONE.replace(":", ": ").replace(",", ", "), 1),
    "empty name": of(entry("")),
    "escaped NUL": of(entry("\\u0000")),
    "surrogate pair": of(entry("\\ud83d\\ude00")),
    "escaped backslash before u": of(entry("\\\\ud83d")),
    "escaped quote": of(entry('x\\"y')),
    "name like a number": of(entry("layer-0")),
    "null metadata": of('"__metadata__":null', A),
    "empty metadata": of('"__metadata__":{}', A),
    "metadata last": of(A, '"__metadata__":{"k":"v"}'),
    "metadata like an entry": of('"__metadata__":{"k":"' + A.replace('"', '\\"') + ',"}', A),
    "unknown field": of(entry(more=',"x":[1.5,{"y":null}]')),
    "entry within an unknown field": of(entry(more=',"x":{' + entry("b") + "}")),
    "keys out of order": of(B, A, nbytes=2),
    "misaligned": of(A, entry("b", "F32", "1", "1,5"), nbytes=5),
    "empty tensors on boundaries": of(
        empty("x", 0), A, empty("y", 1), empty("z", 1), B, empty("w", 2), nbytes=2
    ),
    "scalar": of(entry(shape="")),
    "F4 pair": of(entry(dtype="F4", shape="2")),
    "F4 odd rows": of(entry(dtype="F4", shape="2,3", offsets="0,3"), nbytes=3),
    "F6": of(entry(dtype="F6_E2M3", shape="4", offsets="0,3"), nbytes=3),
    "BOOL of 2": of(entry(dtype="BOOL")),
}

REFUSED = {
    "seven bytes": (b"\2\0\0\0\0\0\0", "header-in-bounds"),
    "length 0": (file(""), "json-valid"),
    "length above the cap": (struct.pack("<Q", 100_000_001) + b"{}", "limit-header"),
    "length past the end": (struct.pack("<Q", 3) + b"{}", "header-in-bounds"),
    "NUL after": (file(ONE + "\0", 1), "json-valid"),
    "form feed after": (file(ONE + "\f", 1), "json-valid"),
    "text after": (file(ONE + "x", 1), "json-valid"),
    "brace after": (file(ONE + "}", 1), "json-valid"),
    "no closing brace": (file("{" + A + ",", 1), "json-valid"),
    "no opening brace": (file(A + "}", 1), "file-is-model"),
    "two opening braces": (file('{"x":' + ONE, 1), "json-valid"),
    "byte-order mark": (file("\ufeff" + ONE, 1), "file-is-model"),
    "bad UTF-8": (file(ONE.encode().replace(b'"a"', b'"\xff"'), 1), "json-valid"),
    "array": (file("[]"), "file-is-model"),
    "null": (file("null"), "file-is-model"),
    "trailing comma": (of(A, ""), "json-valid"),
    "trailing comma in a shape": (of(entry(shape="1,")), "json-valid"),
    "NaN": (of(entry(more=',"x":NaN')), "json-valid"),
    "number out of range": (of(entry(more=',"x":1e999')), "json-valid"),
    "200 levels": (of(entry(more=',"x":' + "[" * 200 + "]" * 200)), "limit-nesting"),
    "lone surrogate": (of(entry("\\ud83d")), "json-valid"),
    "lone surrogate in metadata": (of('"__metadata__":{"k":"\\uDE00"}', A), "json-valid"),
    "lone surrogate in an unknown field": (of(entry(more=',"x":"\\ud83d"')), "json-valid"),
    "control character": (of(entry("\n")), "json-valid"),
    "metadata twice": (of('"__metadata__":{}', '"__metadata__":{}', A), "json-unique-keys"),
    "field twice": (of(entry(more=',"dtype":"U8"')), "json-unique-keys"),
    "name twice, leaving a hole": (of(A, entry(offsets="1,2"), nbytes=2), "json-unique-keys"),
    "tensor named as the metadata": (of(entry("__metadata__")), "metadata-strings"),
    **{
        f"metadata {value}": (of(f'"__metadata__":{value}', A), "metadata-strings")
        for value in ('{"k":1}', '{"k":null}', '{"k":[]}', '{"k":{}}', "[]", '"text"')
    },
    "missing field": (of('"a":{"dtype":"U8","shape":[1]}'), "entry-fields"),
    "string for an entry": (of('"x":"U8"', A), "entry-fields"),
    "unknown dtype": (of(entry(dtype="C128")), "type-known"),
    "lower-case dtype": (of(entry(dtype="u8")), "type-known"),
    "three offsets": (of(entry(offsets="0,1,1")), "entry-fields"),
    **{
        f"length {n}": (of(entry(shape=n)), "entry-fields")
        for n in ("1.0", "1e0", "-1", "true", '"1"', 2**64)
    },
    "offset -0": (of(entry(offsets="-0,1")), "entry-fields"),
    "length 01": (of(entry(shape="01")), "json-valid"),
    "offset 01": (of(entry(offsets="0,01")), "json-valid"),
    "hole at the start": (of(B, nbytes=2), "payloads-tile"),
    "hole in the middle": (of(A, entry("b", offsets="2,3"), nbytes=3), "payloads-tile"),
    "overlap": (of(entry(shape="2", offsets="0,2"), B, nbytes=2), "payloads-tile"),
    "two names on one range": (of(A, entry("b")), "payloads-tile"),
    "begin after end": (of(entry(offsets="1,0")), "entry-size"),
    "trailing bytes": (of(A, nbytes=2), "payloads-tile"),
    "cut short": (of(A, nbytes=0), "data-in-bounds"),
    "wrong size": (of(entry(dtype="F32")), "entry-size"),
    "empty tensor inside another": (
        of(entry(shape="2", offsets="0,2"), empty("b", 1), nbytes=2),
        "payloads-tile",
    ),
    "empty tensor past the end": (of(A, empty("b", 2)), "payloads-tile"),
    "scalar without bytes": (of(entry(shape="", offsets="0,0"), nbytes=0), "entry-size"),
    "overflow before the 0": (
        of(entry(shape=f"{2**63},{2**63},0", offsets="0,0"), nbytes=0),
        "limit-elements",
    ),
    "overflow in bits": (of(entry(shape=2**61, offsets=f"0,{2**61}")), "limit-elements"),
    "F4 odd": (of(entry(dtype="F4", shape="3")), "entry-size"),
    "F4 scalar": (of(entry(dtype="F4", shape="", offsets="0,0"), nbytes=0), "entry-size"),
    "F6 pair": (of(entry(dtype="F6_E3M2", shape="2")), "entry-size"),
}

# docs/safetensors.md lists these.
REFUSED_BY_US_ONLY = {
    "name twice": (of(A, A), "json-unique-keys"),
    "metadata key twice": (of('"__metadata__":{"k":"1","k":"2"}', A), "json-unique-keys"),
    "unknown field twice": (of(entry(more=',"x":1,"x":1')), "json-unique-keys"),
    "array for an entry": (of('"a":["U8",[1],[0,1]]'), "entry-fields"),
    "object for a dtype": (of(A.replace('"U8"', '{"U8":null}')), "entry-fields"),
    "rank 100": (of(entry(shape=",".join("1" * 100))), "limit-rank"),
    "overflow after the 0": (
        of(entry(shape=f"0,{2**63},{2**63}", offsets="0,0"), nbytes=0),
        "limit-elements",
    ),
    "long name": (of(entry("n" * 65_536)), "limit-name"),
    "100 levels": (of(entry(more=',"x":' + "[" * 100 + "]" * 100)), "limit-nesting"),
}

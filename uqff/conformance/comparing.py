"""Comparing an implementation's answer with what a case expects, and saying where they differ."""

import contextlib
import json
import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from uqff.conformance.cases.case import Case
from uqff.conformance.cases.packing import BITS, Entry
from uqff.conformance.listing import SHOWN_COUNT, spell_number
from uqff.errors import quote


def _are_equal(expected: Any, found: Any) -> bool:
    return json.dumps(expected) == json.dumps(found)  # to Python itself, 1 equals True


def _compare_names(expected: Mapping[str, Any], found: Any, where: str) -> Iterator[str]:
    if not isinstance(found, dict):
        yield f"{where} is {quote(found)}, not an object"
        return
    for name in sorted(expected.keys() - found.keys()):
        yield f"{where} lacks {quote(name)}"
    for name in sorted(found.keys() - expected.keys()):
        yield f"{where} has the unexpected {quote(name)}"


def _compare_metadata(expected: Mapping[str, Any], found: Any) -> Iterator[str]:
    if faults := list(_compare_names(expected, found, "metadata")):
        yield from faults
        return
    for key, value in expected.items():
        if not _are_equal(value, found[key]):
            yield f"metadata[{quote(key)}] is {quote(found[key])}, not {quote(value)}"


def _get_element_dtype(type: str) -> str:
    """Return the dtype of the numbers by which a tensor of this type is listed."""
    return type.upper() if type.upper() in BITS else "F32"


def _show_number(word: str, dtype: str) -> str:
    """Show a number of a listing. The bits of a float are followed by its value."""
    if not dtype.startswith(("U", "I", "BOOL")):
        with contextlib.suppress(ValueError, struct.error):
            (value,) = struct.unpack(">d" if dtype == "F64" else ">f", bytes.fromhex(word))
            return f"{word} ({value:.9g})"
    return word if word.lstrip("-").isalnum() and len(word) <= 20 else quote(word)


def _compare_numbers(expected: list[str], found: list[str], dtype: str) -> Iterator[str]:
    for index, (right, given) in enumerate(zip(expected, found, strict=False)):
        if given != right:
            yield f"value {index} is {_show_number(given, dtype)}, not {_show_number(right, dtype)}"
    if len(found) != len(expected):
        yield f"it lists {len(found)} values, not {len(expected)}"


def _spell_all_numbers(data: bytes, dtype: str, shape: list[str]) -> list[str]:
    count = math.prod(map(int, shape)) * (2 if dtype == "C64" else 1)
    numbers = Entry(dtype, (count,), data).read_numbers(count)
    return [spell_number(number, double=dtype == "F64") for number in numbers]


def _compare_values(
    expected: Mapping[str, Any], found: Mapping[str, Any], expected_data: bytes
) -> Iterator[str]:
    dtype, values = _get_element_dtype(expected["type"]), found.get("values")
    if values != expected["values"]:
        if isinstance(values, str):
            yield from _compare_numbers(expected["values"].split(), values.split(), dtype)
        yield f"values is {quote(values)}, not {quote(expected['values'])}"
    if found.get("sha256") == expected["sha256"]:
        return
    # A listing may hold all the bytes that it hashed, which leads to a value past the first few.
    with contextlib.suppress(KeyError, TypeError, ValueError, struct.error):
        right = _spell_all_numbers(expected_data, dtype, expected["shape"])
        given = _spell_all_numbers(bytes.fromhex(found["data"]), dtype, expected["shape"])
        yield from _compare_numbers(right, given, dtype)
    yield (
        f"the listed values (at most {SHOWN_COUNT}) are right, "
        f"but sha256 is {quote(found.get('sha256'))}, not {quote(expected['sha256'])}"
    )


def name_tensor(name: str, expected: Mapping[str, Any]) -> str:
    """Name a tensor in a message, with the type and the shape that it should have."""
    return f"tensor {quote(name)} ({expected['type']} [{', '.join(expected['shape'])}])"


def _compare_tensor(case: Case, name: str, found: Any, with_values: bool) -> Iterator[str]:
    expected = case.expected["tensors"][name]
    if not isinstance(found, dict):
        yield f"it is {quote(found)}, not an object"
        return
    for key in ("type", "shape"):
        if not _are_equal(expected[key], found.get(key)):
            yield f"{key} is {quote(found.get(key))}, not {quote(expected[key])}"
    if with_values and "sha256" in expected:
        yield from _compare_values(expected, found, case.tensors[name].to_bytes())


def compare_listing(
    case: Case, listing: Mapping[str, Any], *, with_values: bool = True
) -> Iterator[str]:
    """Yield the ways in which a listing differs from the case's, the most telling first.

    Without `with_values`, only the types and shapes of the tensors are compared.
    """
    expected = case.expected
    if "version" in expected and listing.get("version") != expected["version"]:
        yield f"version is {quote(listing.get('version'))}, not {quote(expected['version'])}"
    if "metadata" in expected:
        yield from _compare_metadata(expected["metadata"], listing.get("metadata"))
    if "tensors" not in expected:
        return
    if faults := list(_compare_names(expected["tensors"], listing.get("tensors"), "tensors")):
        yield from faults
        return
    for name, tensor in expected["tensors"].items():
        for fault in _compare_tensor(case, name, listing["tensors"][name], with_values):
            yield f"{name_tensor(name, tensor)}: {fault}"


def find_strict_fault(case: Case, answer: Mapping[str, Any]) -> str | None:
    """Say what keeps an answer that passes at the base level from passing strictly, if anything."""
    if case.verdict == "valid":
        given = answer["warnings"] if isinstance(answer.get("warnings"), list) else []
        absent = [rule for rule in case.expected.get("warnings", ()) if rule not in given]
        return f"no warning of {', '.join(absent)}" if absent else None
    found, expected = (answer["verdict"], answer.get("rule")), (case.verdict, case.expected["rule"])
    others = [(verdict, rule) for rule, verdict in case.expected.get("also", {}).items()]
    if found == expected or found in others:
        return None
    return f"refused as {quote(found)}, not as {quote(expected)}"

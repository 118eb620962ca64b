"""The specification is enough for a reader, and the cases catch that reader's bugs."""

import ast
import json
import struct
import sys
import types
import warnings

import pytest

from tests.conformance.rules import SPEC
from tests.support import REAL
from uqff.conformance import adapter
from uqff.conformance.cases import generate_all_cases
from uqff.conformance.runner import ProtocolError, process_door, run_case, run_suite

CASES = generate_all_cases()
SOURCES = {
    name: (SPEC / f"{name}.py").read_text("utf-8") for name in ("minimal_values", "minimal_reader")
}


def reader(monkeypatch, *edits):
    """The minimal reader in this process, with each old text replaced by a new one."""
    assert all(sum(source.count(old) for source in SOURCES.values()) == 1 for old, _ in edits)
    for name, source in SOURCES.items():
        for old, new in edits:
            source = source.replace(old, new)
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        exec(source, vars(module))

    def door(arguments):
        try:
            with warnings.catch_warnings(action="ignore"):
                status, output = module.answer(*arguments)
                return status, json.dumps(output)
        except Exception as error:  # what would end its own process
            raise ProtocolError(repr(error)) from None

    return door


def test_it_passes_every_case_of_its_features_strictly(monkeypatch):
    report = run_suite(reader(monkeypatch), CASES)
    assert [result for result in report.results if result.status not in ("strict", "skipped")] == []
    assert report.ok
    assert report.total.strict > 250


@pytest.mark.parametrize(
    "export", ["mistralrs-0.3.2/mixed", "mistralrs-0.6.0/afq3", "mistralrs-0.9.5/q4k"]
)
def test_it_reads_the_engines_files_as_the_library_does(monkeypatch, export):
    """But for the names, which it does not give to records."""
    listings = (
        json.loads(door(["decode", str(REAL / export)])[1])
        for door in (reader(monkeypatch), adapter.answer)
    )
    minimal, ours = (sorted(map(json.dumps, listing["tensors"].values())) for listing in listings)
    assert minimal == ours != []


def shard(metadata, **numbers):
    """A safetensors file of U32 scalars."""
    header = {
        name: {"dtype": "U32", "shape": [], "data_offsets": [4 * i, 4 * i + 4]}
        for i, name in enumerate(numbers)
    }
    text = json.dumps({"__metadata__": metadata, **header}).encode()
    return struct.pack(f"<Q{len(text)}s{len(numbers)}I", len(text), text, *numbers.values())


VERSION = {"uqff.version.major": 1, "uqff.version.minor": 2, "uqff.version.patch": 0}
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({INDEX: b'{"weight_map": {"a": 1}}'}, {"rule": "name-in-folder"}),
        ({INDEX: b'{"weight_map": {"a": "\\u0085"}}'}, {"rule": "name-in-folder"}),
        (
            {INDEX: b'{"metadata": null, "weight_map": {"a": "x"}}', "x": shard({}, a=1)},
            {"verdict": "valid"},
        ),
        ({"model-2024.uqff": shard({}, **VERSION)}, {"version": "1.2.0"}),
        (
            {
                "m-0.uqff": shard({"a": "1", "b": "1"}, **VERSION),
                "residual.safetensors": shard({"b": "2", "c": "3"}),
            },
            {"metadata": {"a": "1", "c": "3"}},
        ),
    ],
)
def test_it_and_the_library_follow_the_pages_where_no_case_does(
    monkeypatch, tmp_path, files, expected
):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for door in (reader(monkeypatch), adapter.answer):
        assert expected.items() <= json.loads(door(["decode", str(tmp_path)])[1]).items()


def test_it_needs_numpy_alone_and_runs_as_a_command():
    nodes = [node for source in SOURCES.values() for node in ast.walk(ast.parse(source))]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {
        "numpy",
        "minimal_values",
    }
    door, path = (
        process_door([sys.executable, "-B", str(SPEC / "minimal_reader.py")]),
        "uqff-0/valid/biases",
    )
    assert run_case(door, path, CASES[path]).status == "strict"


@pytest.mark.parametrize(
    ("edits", "caught_by"),
    [
        pytest.param(
            [('ORDER = "<"', 'ORDER = ">"')],  # native, on a big-endian host
            ["safetensors/valid/dtype-bf16", "uqff-0/valid/ggml-q4k", "uqff-1/valid/afq4"],
            id="ignoring byte order",
        ),
        pytest.param(
            [
                (f"need({test},", "need(True,")
                for test in ("major == 0", "version[0] == 1", "version[1] <= 2")
            ],
            [
                "uqff-0/unsupported/major-1",
                "uqff-1/unsupported/major-2",
                "uqff-1/unsupported/minor-3",
            ],
            id="ignoring the version",
        ),
        pytest.param(
            [("need(len(weight.data) == length,", "need(True,")],
            [
                "uqff-0/invalid/ggml-block-spare",
                "uqff-1/invalid/ggml-block-spare",
                "uqff-1/invalid/ggml-block-missing",
            ],
            id="skipping the length check",
        ),
    ],
)
def test_a_planted_bug_fails_at_the_base_level(monkeypatch, edits, caught_by):
    report = run_suite(reader(monkeypatch, *edits), {path: CASES[path] for path in caught_by})
    assert not report.ok
    assert [result.status for result in report.results] == ["failed"] * len(caught_by)

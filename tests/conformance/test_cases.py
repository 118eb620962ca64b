"""The suite: what is committed, what it covers, and that this library passes it."""

import ast
import hashlib

import pytest

from tests.conformance.adapters import CASES, call_library, find_documented_score
from tests.support import FIXTURES, ROOT, hashes
from uqff.conformance.cases import generate_suite_files
from uqff.conformance.runner import run_case
from uqff.conformance.suite import write_files
from uqff.errors import Findings, UqffError
from uqff.opening.models import open_model
from uqff.quant.dtypes import DTYPES
from uqff.quant.types import TYPES
from uqff.records.versions import VERSIONS, format_version

SUITE = FIXTURES / "conformance"


@pytest.mark.parametrize("path", CASES)
def test_this_library_passes_strictly(path):
    result = run_case(call_library, path, CASES[path])
    assert (result.status, result.reason) == ("strict", None)


def test_the_docs_count_the_cases():
    assert find_documented_score("This library") == (len(CASES), len(CASES))


@pytest.mark.parametrize("type", [type for type in TYPES if type not in ("f32", "f16", "bf16")])
def test_each_type_has_a_writers_case_of_its_own_in_both_generations(type):
    for generation in ("0.x", "1.x"):
        tensors = CASES[f"encode/valid/{type}-in-{generation}"].expected["tensors"]
        assert {tensor["type"] for tensor in tensors.values()} == {type, "f32"}  # f32 for biases


def test_the_committed_cases_are_what_the_generator_makes():
    files = generate_suite_files()
    made = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    assert hashes(SUITE) == made, "run uqff fixtures cases -o fixtures/conformance --force"
    assert sum(map(len, files.values())) < 3_000_000
    assert len({name.lower() for name in files}) == len(files)  # some file systems ignore case


def test_the_generator_uses_none_of_the_library():
    for path in (ROOT / "uqff/conformance/cases").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in filter(
                    None, [getattr(node, "module", None), *(alias.name for alias in node.names)]
                ):
                    allowed = name.startswith(
                        ("uqff.conformance.cases", "uqff.conformance.listing")
                    )
                    assert allowed or name.partition(".")[0] != "uqff", (
                        f"{path.name} imports {name}"
                    )


@pytest.mark.parametrize(
    ("group", "types", "versions"),
    [
        ("safetensors", DTYPES, []),
        ("uqff-0", TYPES, map(format_version, VERSIONS)),
        ("uqff-1", TYPES, ["1.0.0", "1.1.0", "1.2.0"]),
        ("encode", TYPES, []),
    ],
)
def test_every_type_and_version_has_a_valid_case(group, types, versions):
    listings = [case.expected for path, case in CASES.items() if path.startswith(f"{group}/valid/")]
    assert {
        tensor["type"] for listing in listings for tensor in listing["tensors"].values()
    } >= set(types)
    assert {listing.get("version") for listing in listings} >= set(versions)


def test_a_refused_case_has_no_second_fault(tmp_path):
    groups, others = ("safetensors", "shards", "dcp", "uqff-0", "uqff-1"), {}
    for path, case in CASES.items():
        if (
            case.features[0] in groups
            and case.verdict != "valid"
            and not case.options
            and "at-limit" not in path
        ):
            write_files(case.files, tmp_path / path)
            findings = Findings(collect=True)
            try:
                open_model(tmp_path / path, findings=findings).folder.close()
            except UqffError as error:
                findings.fail(error)
            allowed = {*case.rules, *case.expected.get("also", ())}
            if extra := {error.rule for error in findings.errors} - allowed:
                others[path] = extra
    assert others == {}


def test_fixtures_cases_writes_the_suite_and_replaces_only_with_force(cli, tmp_path):
    assert cli("fixtures", "cases", "-o", tmp_path).out.startswith(f"Wrote {len(CASES)} cases")
    whole = hashes(tmp_path)
    assert whole.keys() == generate_suite_files().keys()
    changed, gone, foreign = (
        "safetensors/valid/scalars/case.json",
        "safetensors/valid/gone/case.json",
        "shards/notes",
    )
    write_files(dict.fromkeys((changed, gone, foreign), b"{}"), tmp_path)
    before = hashes(tmp_path)

    printed = cli("fixtures", "cases", "-o", tmp_path)
    assert (printed.status, "--force" in printed.err, hashes(tmp_path)) == (1, True, before)

    assert cli("fixtures", "cases", "-o", tmp_path, "--force").status == 0
    assert hashes(tmp_path) == whole | {foreign: before[foreign]}
    assert not (tmp_path / gone).parent.exists()

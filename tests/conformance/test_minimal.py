"""The specification is enough for a reader and a writer, and the cases catch their bugs."""

import ast
import functools
import json
import subprocess
import sys

import pytest

from mutation.bench import MODULES, list_mutants, load_implementation
from mutation.survivors import read_explained_survivors
from tests.conformance.adapters import (
    CASES,
    PAGE,
    call_in_process,
    call_library,
    find_documented_score,
)
from tests.conformance.rules import SPEC
from tests.support import REAL, ROOT
from uqff.conformance.calling import Program
from uqff.conformance.runner import run_case, run_suite


def make_program(subject):
    return Program([sys.executable, "-B", str(SPEC / f"minimal_{subject}.py")])


@pytest.mark.parametrize("subject", MODULES)
def test_it_passes_every_case_of_its_features_strictly(subject):
    with make_program(subject) as program:
        report = run_suite(program, CASES)
    assert [result for result in report.results if result.status not in ("strict", "skipped")] == []
    assert (report.ok, report.warnings) == (True, ())
    assert find_documented_score(f"Minimal {subject}") == (report.total.strict,) * 2


@pytest.mark.parametrize(
    ("subject", "path"),
    [
        ("reader", "uqff-0/valid/biases"),
        ("reader", "uqff-1/unsupported/minor-3"),
        ("writer", "encode/valid/q4k-in-gguf"),
    ],
)
def test_it_answers_single_calls_too(subject, path):
    assert run_case(make_program(subject), path, CASES[path]).status == "strict"


@pytest.mark.parametrize("subject", MODULES)
def test_it_needs_numpy_alone(subject):
    imported = set()
    for module in MODULES[subject]:
        for node in ast.walk(ast.parse((SPEC / f"{module}.py").read_bytes())):
            if isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
    assert imported - sys.stdlib_module_names - set(MODULES[subject]) == {"numpy"}


@pytest.mark.parametrize(
    "export", ["mistralrs-0.3.2/mixed", "mistralrs-0.6.0/afq3", "mistralrs-0.9.5/q4k"]
)
def test_the_reader_reads_real_files_as_the_library_does(export):
    """Names are left out, since it gives none to records."""

    def list_tensors(call):
        listing = call(["decode", str(REAL / export)]).answer
        return sorted(map(json.dumps, listing["tensors"].values()))

    minimal = functools.partial(call_in_process, load_implementation("reader"))
    assert list_tensors(minimal) == list_tensors(call_library) != []


def test_the_docs_count_the_mutants_and_their_survivors():
    names = [mutant.name for subject in MODULES for mutant in list_mutants(subject)]
    survivors = read_explained_survivors()
    assert len(set(names)) == len(names) >= 300
    assert survivors <= set(names)
    assert f"Of {len(names):,} mutants, {len(survivors)} survive." in PAGE


@pytest.mark.skipif(sys.platform != "linux", reason="the script caps its memory as Linux does")
def test_a_seeded_sample_of_mutants_has_no_unexplained_survivor():
    command = [sys.executable, "-B", "-m", "mutation", "--sample", "300", "--seed", "1"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    _, tried, survived = run.stdout.splitlines()[-1].split()
    assert int(tried) == 300
    assert 0 < int(survived) < 30  # the equivalent ones survive, so not just anything is killed

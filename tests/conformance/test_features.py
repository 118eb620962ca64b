"""Which cases an implementation is given, and that what was released keeps its meaning."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.conformance.adapters import CASES, PAGE, alter_answers, python
from uqff.conformance.calling import Reply
from uqff.conformance.features import DETAILS, Claims
from uqff.conformance.runner import Selection, ask_for_claims, run_suite

# Each line has the path, the features and the rule of a case of the first release.
RELEASED_CASES = [
    line.split() for line in Path(__file__).with_name("released_cases.txt").read_text().splitlines()
]
RELEASED_FEATURES = {name for _, names, _ in RELEASED_CASES for name in names.split(",")}


def list_given(**answer):
    claims = ask_for_claims(lambda _: Reply(0, answer))
    assert claims.list_unknown() == []
    return {path for path, case in CASES.items() if not claims.list_missing(case)}


def test_every_released_case_keeps_its_path_its_features_and_its_rule():
    found = [
        [path, ",".join(CASES[path].features), CASES[path].expected.get("rule", "-")]
        for path, _, _ in RELEASED_CASES
    ]
    assert found == RELEASED_CASES


@pytest.mark.parametrize("absent", [None, *sorted(RELEASED_FEATURES)])
def test_released_features_alone_decide_what_their_adapters_are_given(absent):
    declared = RELEASED_FEATURES - {absent}
    expected = {path for path, case in CASES.items() if declared.issuperset(case.features)}
    assert list_given(features=sorted(declared)) == expected


def test_an_adapter_of_the_released_protocol_is_asked_nothing_new():
    options = {"file", "variant", "world_size", "layout", "verify", "imatrix", "original"}
    versions = {None, "0.1.0", "0.1.1", "0.1.2", "0.1.3", "0.2.0", "1.2.0"}
    for path in list_given(features=sorted(RELEASED_FEATURES)):
        assert options.issuperset(CASES[path].options), path
        if CASES[path].command == "encode":
            request = json.loads(CASES[path].files["request.json"])
            assert request.keys() == {"version", "metadata", "tensors"}, path
            assert request["version"] in versions, path
            if request["version"] is None:
                assert all(t["type"] == t["dtype"] for t in request["tensors"].values()), path
            else:
                assert request["metadata"] is None, path
                assert all(name.endswith((".weight", ".bias")) for name in request["tensors"]), path


def test_an_adapter_of_the_released_protocol_gets_a_process_for_each_call(cli):
    released = """import sys
if sys.argv[1:] == ["features"]:
    print('{"features": ["safetensors"], "strict": true}')
elif sys.argv[1] == "decode" and sys.stdin.read() == "":
    print('{"verdict": "malformed", "rule": "json-unique-keys"}')
    sys.exit(1)"""
    command = shlex.join(python(released))
    printed = cli("conformance", "--command", command, "--only", "safetensors/*/*-twice")
    assert printed.status == 0
    assert printed.out.endswith("3 of 3 cases passed at the strict level.\n")


def test_every_detail_is_known_and_has_a_case():
    used = {detail for case in CASES.values() for detail in (*case.details, case.command)}
    assert used - {"encode", "afq5"} == DETAILS  # afq5 is the unknown type of a faulty layer


def test_a_reader_without_complex_numbers_has_its_alignment_tested():
    given = list_given(features=["safetensors"], without=["c64"])
    assert {f"safetensors/valid/misaligned-{shift}" for shift in range(1, 8)} <= given
    assert {"safetensors/valid/dtype-c64", "safetensors/valid/misaligned-c64"}.isdisjoint(given)


def test_a_single_type_brings_its_own_cases_and_no_other_types():
    given = list_given(features=["uqff-1", "encode", "q4k"])
    assert given >= {
        "uqff-1/valid/ggml-q4k",
        "uqff-1/valid/ggml-q4k-scales",
        "uqff-1/unsupported/minor-3",
        "encode/valid/q4k-in-1.x",
    }
    types = {t["type"] for path in given for t in CASES[path].expected.get("tensors", {}).values()}
    assert types == {"q4k", "f32"}  # the biases are f32


def test_split_files_are_left_out_as_a_whole():
    given = list_given(features=["gguf"], without=["gguf-split"])
    assert len(given) > 40
    assert {name for path in given for name in CASES[path].files} == {"model.gguf"}


def test_a_type_can_be_read_and_not_written():
    given = list_given(features=["uqff-1", "ggml", "encode"], encode_without=["q4k"])
    assert {"uqff-1/valid/ggml-q4k", "encode/valid/q6k-in-1.x"} <= given
    assert "encode/valid/q4k-in-1.x" not in given


@pytest.mark.parametrize("answer", re.findall(r'`(\{"features".*?)`', PAGE))
def test_each_answer_in_the_docs_is_given_cases_of_one_call(answer):
    claims = json.loads(answer)
    calls = [CASES[path].command for path in list_given(**claims)]
    assert len(calls) >= 5
    assert set(calls) == {"encode" if "encode" in claims["features"] else "decode"}


@pytest.mark.parametrize(
    ("without", "shape", "ok"),
    [([], ["2", "64"], False), (["payloads"], ["2", "64"], True), (["payloads"], ["128"], False)],
)
def test_a_reader_of_headers_is_held_to_types_and_shapes_alone(without, shape, ok):
    def list_header(answer):
        answer.update(without=without, tensors={"a": {"type": "mxfp4", "shape": shape}})

    report = run_suite(alter_answers(list_header), CASES, Selection(only=["gguf/valid/mxfp4"]))
    assert report.ok is ok


def test_misspelled_names_are_found():
    claims = Claims(frozenset({"gguf", "q4k", "Q4_K", "c64"}), frozenset({"c64", "split"}))
    assert claims.list_unknown() == ["Q4_K", "c64", "split"]

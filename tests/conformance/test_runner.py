"""The runner passes what is right and nothing else, and says what went wrong."""

import json
import shlex
import shutil
import struct
import subprocess
import tempfile
from xml.etree import ElementTree

import pytest

from tests.conformance.adapters import CASES, alter_answers, python
from uqff.conformance import cases
from uqff.conformance.calling import Program, ProtocolError, Reply
from uqff.conformance.runner import run_case, run_suite

SOUND = "uqff-1/valid/ggml-q4k"
FAULTY = "uqff-1/unsupported/minor-3"
WARNED = "uqff-0/valid/newer-minor"
WRITTEN = "encode/valid/mxfp4-in-1.x"
WEIGHT = "layers.0.weight"

# An adapter that refuses everything, and so passes FAULTY and fails SOUND.
REFUSER = shlex.join(
    python(
        "import os, sys; asked = sys.argv[1] != 'features'; "
        "asked and print('noise', 'saw \\x1b', os.listdir(sys.argv[2]), file=sys.stderr); "
        'print(\'{"features": ["uqff-1", "ggml"], "verdict": "invalid", '
        '"message": "\\\\u001b[2J"}\'); sys.exit(asked)'
    )
)


@pytest.fixture(autouse=True)
def few_cases(monkeypatch, tmp_path):
    few = {path: CASES[path] for path in (SOUND, FAULTY, WRITTEN)}
    monkeypatch.setattr(cases, "generate_all_cases", lambda: few)
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))


def test_without_a_command_this_library_runs_and_leaves_nothing_behind(cli, tmp_path):
    printed = cli("conformance", "--json")
    report = json.loads(printed.out)
    assert (printed.status, report["ok"], report["strict"]) == (0, True, True)
    counts = {"cases": 3, "passed": 3, "strict": 3, "failed": 0, "skipped": 0}
    assert report["total"] == {"feature": "all", **counts}
    assert list((tmp_path / "temp").iterdir()) == []


def test_the_table_counts_by_feature_and_names_each_failure(cli):
    printed = cli("conformance", "--command", REFUSER)
    lines = printed.out.splitlines()
    assert printed.status == 1
    assert ["ggml", "2", "1", "0", "1", "0"] in map(str.split, lines)
    assert ["all", "3", "1", "0", "1", "1"] in map(str.split, lines)
    assert lines[-4:-2] == [
        f"{SOUND}: refused: '\\x1b[2J'",
        "    stderr: noise saw \\x1b ['model-0.uqff']",
    ]
    assert lines[-2].startswith("    repeat: ")
    assert lines[-1] == "1 of 2 cases passed at the base level."


@pytest.mark.parametrize("keep", [None, "kept files"])
def test_the_command_of_a_failure_repeats_it_on_kept_files(cli, tmp_path, keep):
    options = ["--keep", tmp_path / keep] if keep else []
    for _ in range(2):  # a second run replaces what the first has kept
        report = json.loads(cli("conformance", "--command", REFUSER, "--json", *options).out)
    (failure,) = (result for result in report["results"] if result["repeat"])
    again = subprocess.run(shlex.split(failure["repeat"]), capture_output=True, text=True)
    assert (failure["case"], again.returncode) == (SOUND, 1)
    assert again.stderr.strip() == failure["stderr"] == "noise saw \x1b ['model-0.uqff']"
    if keep:
        kept = [path for path in (tmp_path / keep).rglob("*") if path.is_file()]
        assert sorted(kept) == [
            tmp_path / keep / SOUND / n for n in ("case.json", "in/model-0.uqff")
        ]


def test_what_a_failed_writer_wrote_is_kept_beside_an_empty_folder(cli, tmp_path):
    scribbler = """import sys
sys.argv[1] == "encode" and open(sys.argv[3] + "/model-0.uqff", "w").write("x")
print('{"features": ["encode", "uqff-1", "mxfp4"], "verdict": "valid"}')"""
    cli("conformance", "--command", shlex.join(python(scribbler)), "--keep", tmp_path)
    assert (tmp_path / WRITTEN / "written/model-0.uqff").read_text() == "x"
    assert list((tmp_path / WRITTEN / "out").iterdir()) == []


@pytest.mark.parametrize(
    ("options", "statuses", "exit_status"),
    [
        (["--only", "*minor*"], {FAULTY: "base"}, 0),
        (["--only", "uqff-1/valid/", "--only", FAULTY], {FAULTY: "base", SOUND: "failed"}, 1),
        (["--only", "uqff-1", "--skip", "*q4k"], {FAULTY: "base", SOUND: "skipped"}, 0),
        (["--only", FAULTY, "--skip", "*"], {FAULTY: "skipped"}, 1),
        (["--only", "uqff"], {}, 1),
    ],
)
def test_globs_choose_the_cases(cli, options, statuses, exit_status):
    printed = cli("conformance", "--command", REFUSER, "--json", *options)
    results = json.loads(printed.out)["results"]
    assert {result["case"]: result["status"] for result in results} == statuses
    assert printed.status == exit_status
    assert ("the pattern 'uqff' names no case" in printed.err) == (not statuses)


def test_expected_failures_make_a_success(cli, tmp_path):
    listed = tmp_path / "failures.txt"
    listed.write_bytes(f"\ufeff{SOUND}  # no q4k yet\r\n\r\n# skipped:\r\nencode\r\n".encode())
    printed = cli("conformance", "--command", REFUSER, "--expect-failures", listed)
    assert (printed.status, printed.err) == (0, "")
    assert printed.out.endswith(
        "\n\n1 of 2 cases passed at the base level. 1 failed as expected.\n"
    )


def test_an_expected_failure_that_passes_is_reported(cli, tmp_path):
    listed = tmp_path / "failures.txt"
    listed.write_text("uqff-1/*\n")
    arguments = ["conformance", "--command", REFUSER, "--expect-failures", listed]
    printed = cli(*arguments)
    assert printed.status == 1
    assert f"{FAULTY}: passed, but is listed as an expected failure" in printed.out
    assert json.loads(cli(*arguments, "--json").out)["unexpected_passes"] == [FAULTY]


@pytest.mark.parametrize(
    ("listed", "outcomes"),
    [
        ("", {WRITTEN: ["skipped"], FAULTY: [], SOUND: ["failure"]}),
        ("uqff-1", {WRITTEN: ["skipped"], FAULTY: ["failure"], SOUND: ["skipped"]}),
    ],
)
def test_junit_has_every_case(cli, tmp_path, listed, outcomes):
    (tmp_path / "failures.txt").write_text(listed)
    junit = tmp_path / "new folder/results.xml"
    options = ["--expect-failures", tmp_path / "failures.txt", "--junit", junit]
    assert cli("conformance", "--command", REFUSER, *options).status == 1
    suite = ElementTree.parse(junit).find("testsuite")
    assert {case.get("name"): [inner.tag for inner in case] for case in suite} == outcomes
    skipped = sum(tags == ["skipped"] for tags in outcomes.values())
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["3", "1", str(skipped)]
    assert "stderr: noise" in "".join(suite.itertext())


def test_the_timeout_is_that_of_the_option(cli):
    sleeper = shlex.join(python("import time; time.sleep(60)"))
    printed = cli("conformance", "--command", sleeper, "--timeout", "0.1")
    assert printed.status == 1
    assert "no answer within 0.1 seconds" in printed.err


@pytest.mark.skipif(not shutil.which("true"), reason="needs the program true")
def test_the_command_true_fails(cli):
    printed = cli("conformance", "--command", "true")
    assert (printed.status, printed.out) == (1, "")
    assert "exit status 0 and no output" in printed.err


@pytest.mark.parametrize(
    ("options", "status"),
    [
        (["--command", "no-such-program-here"], 1),
        (["--command", ""], 2),
        (["--command", "'open"], 2),
        (["--timeout", "0"], 2),
        (["--timeout", "nan"], 2),
        (["--expect-failures", "no-such-file-here"], 1),
    ],
)
def test_a_run_that_cannot_start_is_one_line(cli, options, status):
    printed = cli("conformance", *options)
    assert (printed.status, printed.out, printed.err.count("\n")) == (status, "", 1)


def test_declaring_no_features_is_no_pass():
    report = run_suite(lambda _: Reply(0, {"features": []}), CASES)
    assert (report.ok, report.total.skipped) == (False, len(CASES))


@pytest.mark.parametrize(
    ("code", "timeout", "reason"),
    [
        ("raise RuntimeError('broken')", 30, "exit status 1 and no output"),
        ("print('refused'); raise SystemExit(1)", 30, "no JSON object"),
        ('print(\'{"verdict": "limit"}\')', 30, "exit status 0 with the verdict 'limit'"),
        ('print(\'{"verdict": "limit"}\'); raise SystemExit(3)', 30, "exit status 3"),
        ("import time; time.sleep(60)", 0.2, "no answer within 0.2 seconds"),
    ],
)
def test_a_crash_or_a_hang_is_no_refusal(code, timeout, reason):
    result = run_case(Program(python(code), timeout), FAULTY, CASES[FAULTY])
    assert result.status == "failed"
    assert reason in result.reason


SERVER = """import json, os, sys, time
for line in sys.stdin:
    (call,) = json.loads(line)
    print(*range(100), call, sep="\\n", file=sys.stderr, flush=True)
    if call == "crash":
        sys.exit(7)
    if call == "hang":
        time.sleep(60)
    if call in ("chatter", "{}"):
        print(call)
    print(json.dumps({"verdict": call, "process": os.getpid()}), flush=True)
"""


def test_one_server_answers_many_calls_each_with_its_own_stderr():
    with Program(python(SERVER)) as program:
        first, second = program.call_server(["valid"]), program.call_server(["invalid"])
    assert (first.status, second.status) == (0, 1)
    assert first.answer["process"] == second.answer["process"]
    assert second.stderr.split() == [*map(str, range(91, 100)), "invalid"]


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("crash", "exit status 7 and no output"),
        ("hang", "no answer within 0.2 seconds"),
        ("chatter", "no JSON object"),
        ("{}", "no verdict"),
    ],
)
def test_a_server_that_breaks_the_protocol_fails_one_call_and_is_replaced(call, reason):
    with Program(python(SERVER)) as program:
        before = program.call_server(["valid"])
        program.timeout = 0.2 if call == "hang" else 30
        with pytest.raises(ProtocolError, match=reason):
            program.call_server([call])
        program.timeout = 30
        after = program.call_server(["limit"])
    assert after.answer["verdict"] == "limit"
    assert after.answer["process"] != before.answer["process"]


def change_weight(**fields):
    return lambda answer: answer["tensors"][WEIGHT].update(fields)


@pytest.mark.parametrize(
    ("path", "change", "status"),
    [
        (SOUND, lambda answer: answer["tensors"].clear(), "failed"),
        (SOUND, lambda answer: answer["tensors"].update(spare={}), "failed"),
        (SOUND, lambda answer: answer["tensors"].update({WEIGHT: []}), "failed"),
        (SOUND, change_weight(sha256="0"), "failed"),
        (SOUND, change_weight(sha256="0", data="no hex"), "failed"),
        (SOUND, change_weight(shape=[2, 256]), "failed"),
        (SOUND, change_weight(values=None), "failed"),
        (SOUND, change_weight(values=""), "failed"),
        (SOUND, change_weight(remark="ignored"), "strict"),
        (SOUND, lambda answer: answer.update(tensors=None), "failed"),
        (SOUND, lambda answer: answer.update(version="1.1.0"), "failed"),
        (SOUND, lambda answer: answer.update(remark="ignored"), "strict"),
        ("safetensors/valid/metadata", lambda answer: answer["metadata"].pop("note"), "failed"),
        ("gguf/valid/bool-128", lambda answer: answer["metadata"].update(a=1), "failed"),
        (FAULTY, lambda answer: answer.update(rule="version-major"), "base"),
        (FAULTY, lambda answer: answer.update(verdict="invalid"), "base"),
        (WARNED, lambda answer: answer.pop("warnings"), "base"),
    ],
)
def test_each_part_of_an_answer_counts(path, change, status):
    assert run_case(alter_answers(change), path, CASES[path]).status == status


@pytest.mark.parametrize(
    ("verdict", "rule", "status"),
    [
        ("malformed", "header-in-bounds", "strict"),
        ("limit", "limit-header", "strict"),
        ("malformed", "limit-header", "base"),
    ],
)
def test_a_fault_that_breaks_two_rules_may_be_refused_under_either(verdict, rule, status):
    path, reply = "safetensors/malformed/length-byte-7", {"verdict": verdict, "rule": rule}
    assert run_case(lambda _: Reply(1, reply), path, CASES[path]).status == status


def test_a_failure_names_the_type_and_the_first_value_that_differs():
    path = "uqff-0/valid/example-unquant"  # the weight is 1 and -2

    def negate(answer):
        answer["tensors"]["0.weight"].update(values="3f800000 40000000", sha256="0")

    reason = run_case(alter_answers(negate), path, CASES[path]).reason
    assert reason == "tensor '0.weight' (f16 [1, 2]): value 1 is 40000000 (2), not c0000000 (-2)"


def test_with_all_the_data_a_failure_names_a_later_value():
    data = bytearray(CASES[SOUND].tensors[WEIGHT].to_bytes())
    struct.pack_into("<f", data, 4 * 300, 0.5)
    result = run_case(
        alter_answers(change_weight(sha256="0", data=data.hex())), SOUND, CASES[SOUND]
    )
    assert result.reason.startswith(
        f"tensor '{WEIGHT}' (q4k [2, 256]): value 300 is 3f000000 (0.5)"
    )


@pytest.mark.parametrize("strict", [True, False])
def test_a_wrong_rule_fails_only_who_claims_the_strict_level(strict):
    call = alter_answers(lambda answer: answer.update(strict=strict, rule="other"))
    assert run_suite(call, {FAULTY: CASES[FAULTY]}).ok is not strict

"""The runner passes what is right and nothing else."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from uqff.conformance import adapter, cases
from uqff.conformance.runner import process_door, run_case, run_suite

CASES = cases.generate_all_cases()
SOUND, FAULTY, WARNED = (
    "uqff-1/valid/ggml-q4k",
    "uqff-1/unsupported/minor-3",
    "uqff-0/valid/newer-minor",
)
WRITTEN = "encode/valid/mxfp4-in-1.x"


def python(code):
    return [sys.executable, "-S", "-c", code]


@pytest.fixture
def few_cases(monkeypatch):
    monkeypatch.setattr(
        cases,
        "generate_all_cases",
        lambda: {path: CASES[path] for path in (SOUND, FAULTY, WRITTEN)},
    )


@pytest.mark.usefixtures("few_cases")
def test_without_a_command_this_library_goes_through_the_same_door(cli):
    printed = cli("conformance", "--json")
    report = json.loads(printed.out)
    assert (printed.status, report["ok"], report["strict"]) == (0, True, True)
    assert report["total"] == {
        "feature": "all",
        "cases": 3,
        "passed": 3,
        "strict": 3,
        "failed": 0,
        "skipped": 0,
    }


@pytest.mark.usefixtures("few_cases")
def test_the_table_counts_by_feature_and_names_each_failure(cli):
    refuser = """import sys
print('{"features": ["uqff-1", "ggml"], "verdict": "invalid", "message": "\\\\u001b[2J"}')
sys.exit(sys.argv[1] != 'features')"""
    printed = cli("conformance", "--command", shlex.join(python(refuser)))
    rows = [line.split() for line in printed.out.splitlines()]
    assert printed.status == 1
    assert ["ggml", "2", "1", "0", "1", "0"] in rows
    assert ["all", "3", "1", "0", "1", "1"] in rows
    assert printed.out.endswith(
        f"{SOUND}: refused: '\\x1b[2J'\n1 of 2 cases passed at the base level.\n"
    )


@pytest.mark.skipif(not shutil.which("true"), reason="needs the program true")
def test_the_command_true_fails(cli):
    printed = cli("conformance", "--command", "true")
    assert (printed.status, printed.out) == (1, "")
    assert "exit status 0 and no output" in printed.err


@pytest.mark.parametrize(
    ("command", "status"), [("no-such-program-here", 1), ("", 2), ("'open", 2)]
)
def test_a_command_that_cannot_start_is_one_line(cli, command, status):
    printed = cli("conformance", "--command", command)
    assert (printed.status, printed.out, printed.err.count("\n")) == (status, "", 1)


def test_declaring_no_features_is_no_pass():
    report = run_suite(lambda _: (0, '{"features": []}'), CASES)
    assert (report.ok, report.total.skipped) == (False, len(CASES))


@pytest.mark.parametrize(
    ("code", "timeout", "reason"),
    [
        ("raise RuntimeError('broken')", 30, "exit status 1 and no output: RuntimeError: broken"),
        ("print('refused'); raise SystemExit(1)", 30, "no JSON object"),
        (
            'print(\'{"verdict": "unsupported"}\')',
            30,
            "exit status 0 with the verdict 'unsupported'",
        ),
        ('print(\'{"verdict": "unsupported"}\'); raise SystemExit(3)', 30, "exit status 3"),
        ("import time; time.sleep(60)", 0.2, "no answer within 0.2 seconds"),
    ],
)
def test_a_crash_or_a_hang_is_no_refusal(code, timeout, reason):
    result = run_case(process_door(python(code), timeout), FAULTY, CASES[FAULTY])
    assert result.status == "failed"
    assert reason in result.reason


def altered(change):
    """This library, with its answers changed."""

    def door(arguments):
        status, output = adapter.answer(arguments)
        change(answer := json.loads(output))
        return status, json.dumps(answer)

    return door


@pytest.mark.parametrize(
    ("path", "change", "status"),
    [
        (SOUND, lambda answer: answer["tensors"].clear(), "failed"),
        (SOUND, lambda answer: answer["tensors"].update(spare={}), "failed"),
        (SOUND, lambda answer: answer["tensors"]["layers.0.weight"].update(sha256="0"), "failed"),
        (
            SOUND,
            lambda answer: answer["tensors"]["layers.0.weight"].update(shape=[2, 256]),
            "failed",
        ),
        (SOUND, lambda answer: answer.update(tensors=None), "failed"),
        (SOUND, lambda answer: answer.update(version="1.1.0"), "failed"),
        (SOUND, lambda answer: answer.update(remark="ignored"), "strict"),
        ("safetensors/valid/metadata", lambda answer: answer["metadata"].pop("note"), "failed"),
        (FAULTY, lambda answer: answer.update(rule="version-major"), "base"),
        (FAULTY, lambda answer: answer.update(verdict="invalid"), "base"),
        (WARNED, lambda answer: answer.pop("warnings"), "base"),
    ],
)
def test_each_part_of_an_answer_counts(path, change, status):
    assert run_case(altered(change), path, CASES[path]).status == status


@pytest.mark.parametrize("strict", [True, False])
def test_a_wrong_rule_fails_only_who_claims_the_strict_level(strict):
    door = altered(lambda answer: answer.update(strict=strict, rule="other"))
    assert run_suite(door, {FAULTY: CASES[FAULTY]}).ok is not strict


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda asked: asked.update(data="00" * (len(asked["data"]) // 2)), "relative error of 1,"),
        (lambda asked: asked.update(type="q8_0"), "tensors['0.weight']"),
    ],
)
def test_a_writer_is_judged_by_what_it_wrote(change, reason):
    def door(arguments):
        request = json.loads(Path(arguments[1]).read_bytes())
        change(request["tensors"]["0.weight"])
        Path(arguments[1]).write_text(json.dumps(request))
        return adapter.answer(arguments)

    result = run_case(door, WRITTEN, CASES[WRITTEN])
    assert result.status == "failed"
    assert reason in result.reason


def test_a_writer_that_writes_nothing_fails():
    result = run_case(lambda _: (0, '{"verdict": "valid"}'), WRITTEN, CASES[WRITTEN])
    assert (result.status, result.reason.partition(":")[0]) == (
        "failed",
        "what it wrote cannot be read",
    )

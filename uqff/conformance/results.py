"""The results of a run of the suite. Their fields are the keys of `uqff conformance --json`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from uqff.errors import escape_unprintable


@dataclass(frozen=True, slots=True)
class Result:
    """How an implementation did in one case.

    Attributes:
        case: The case's path in the suite.
        status: "strict" or "base" for the level at which it passed, else "failed" or "skipped".
        reason: Why it did not pass strictly.
        stderr: The last lines that the implementation printed there, if it did not pass strictly.
        repeat: A shell command that makes the same call again, if the case's files were kept.
        expected_failure: Whether the list of expected failures names the case.
    """

    case: str
    status: Literal["strict", "base", "failed", "skipped"]
    reason: str | None = None
    stderr: str | None = None
    repeat: str | None = None
    expected_failure: bool = False

    def falls_short(self, strict: bool) -> bool:
        """Say whether the case ran and did not reach the level that the implementation claims."""
        return self.status == "failed" or (strict and self.status == "base")

    def is_surprise(self, strict: bool) -> bool:
        """Say whether the case failed unexpectedly, or passed although it was expected to fail."""
        return self.status != "skipped" and self.falls_short(strict) != self.expected_failure

    def explain(self) -> list[str]:
        """Return the lines that follow the reason in the report of a failure."""
        lines = [f"stderr: {line}" for line in (self.stderr or "").splitlines()]
        return [*lines, f"repeat: {self.repeat}"] if self.repeat else lines


@dataclass(frozen=True, slots=True)
class Score:
    """Counts of the cases that need one feature. `passed` includes those that passed strictly."""

    feature: str
    cases: int
    passed: int
    strict: int
    failed: int
    skipped: int


@dataclass(frozen=True, slots=True)
class Report:
    """The outcome of a run.

    Attributes:
        ok: Whether some case ran, and exactly the expected ones failed.
        strict: Whether the implementation claims the strict level.
        total: The counts of all cases.
        features: The counts for each feature.
        results: The result of each case, sorted by path.
        unexpected_passes: The cases that were expected to fail, and passed.
        warnings: Remarks on names and patterns that had no effect.
    """

    ok: bool
    strict: bool
    total: Score
    features: tuple[Score, ...]
    results: tuple[Result, ...]
    unexpected_passes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def count_results(feature: str, results: Sequence[Result]) -> Score:
    """Count results by their status."""
    counts = Counter(result.status for result in results)
    return Score(
        feature,
        cases=len(results),
        passed=counts["strict"] + counts["base"],
        strict=counts["strict"],
        failed=counts["failed"],
        skipped=counts["skipped"],
    )


def _add_outcome(case: ElementTree.Element, result: Result, strict: bool) -> None:
    """Mark a JUnit test case as failed or skipped, unless it simply passed."""
    if result.status == "skipped":
        tag, message = "skipped", result.reason
    elif result.falls_short(strict) and result.expected_failure:
        tag, message = "skipped", f"expected failure: {result.reason}"
    elif result.falls_short(strict):
        tag, message = "failure", result.reason
    elif result.expected_failure:
        tag, message = "failure", "it passed, but is listed as an expected failure"
    else:
        return
    # XML cannot hold control characters, which an implementation's output may have.
    outcome = ElementTree.SubElement(case, tag, message=escape_unprintable(message))
    outcome.text = "\n".join(map(escape_unprintable, result.explain()))


def dump_junit(report: Report) -> bytes:
    """Return the report as JUnit XML, which CI services show. An expected failure is a skip."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="uqff conformance")
    for result in report.results:
        group = result.case.partition("/")[0]
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=result.case)
        _add_outcome(case, result, report.strict)
    suite.set("tests", str(len(report.results)))
    suite.set("failures", str(len(suite.findall("testcase/failure"))))
    suite.set("errors", "0")
    suite.set("skipped", str(len(suite.findall("testcase/skipped"))))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))

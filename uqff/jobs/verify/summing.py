"""Sums up floods of findings, so that a model with one fault in every tensor has a short list."""

from collections import defaultdict
from collections.abc import Iterable

from uqff.errors import Finding

MOST_LISTED = 100
"""A rule with more findings than this, of one severity, has them summed up."""

_EXAMPLE_COUNT = 10


def sum_up(findings: Iterable[Finding]) -> list[Finding]:
    """Keep the first findings of each flood, and put one that counts the rest in their place."""
    findings = list(findings)
    alike: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        alike[finding.rule, finding.severity].append(finding)

    replacements: dict[Finding, Finding | None] = {}
    for flood in alike.values():
        if len(flood) > MOST_LISTED:
            rest = flood[_EXAMPLE_COUNT:]
            replacements |= dict.fromkeys(rest)
            replacements[rest[0]] = _count_findings(rest)
    return [kept for finding in findings if (kept := replacements.get(finding, finding))]


def _count_findings(rest: list[Finding]) -> Finding:
    first = rest[0]
    file_count = len({finding.file for finding in rest})
    message = f"{len(rest):,} more findings of this rule are not listed"
    if file_count > 1:
        return Finding(
            first.rule, first.severity, None, None, f"{message}, in {file_count:,} files"
        )
    return Finding(first.rule, first.severity, first.file, None, message)

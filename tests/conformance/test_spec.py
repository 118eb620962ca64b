"""The specification, the source and the cases agree."""

import ast
import json
import re
import runpy
from collections import Counter

import jsonschema
import pytest

from tests.conformance.adapters import CASES
from tests.conformance.rules import SPEC, TOOL_ERRORS, definitions, rules_in_source
from tests.support import FIXTURES, ROOT
from uqff.architectures.record_order import HISTORIES
from uqff.conformance.features import FEATURES

PAGES = sorted(SPEC.glob("*.md"))
REQUIREMENTS = [definition for definition in definitions() if definition.page != TOOL_ERRORS]


def test_each_rule_is_defined_once():
    assert [
        rule for rule, count in Counter(d.rule for d in definitions()).items() if count > 1
    ] == []


def test_the_source_and_the_specification_have_the_same_rules():
    defined, used = {d.rule for d in definitions() if not d.is_behaviour}, rules_in_source()
    assert {rule: place for rule, place in used.items() if rule not in defined} == {}
    assert defined - used.keys() == set()


def test_every_rule_has_a_case():
    """A case must break the rule, or draw its warning. A sound file shows only a behaviour."""
    broken = {
        rule
        for c in CASES.values()
        for rule in (c.expected.get("rule"), *c.expected.get("warnings", ()))
    }
    shown = {rule for case in CASES.values() if case.verdict == "valid" for rule in case.rules}
    assert [
        d.rule for d in REQUIREMENTS if d.rule not in (shown if d.is_behaviour else broken)
    ] == []


def test_every_case_cites_rules_that_exist():
    known = {d.rule for d in definitions()}
    assert [
        path for path, case in CASES.items() if not case.rules or not known.issuperset(case.rules)
    ] == []


def test_no_case_demands_a_tool_error():
    tool_errors = {d.rule for d in definitions() if d.page == TOOL_ERRORS}
    assert [path for path, case in CASES.items() if tool_errors.intersection(case.rules)] == []


def test_a_case_has_the_verdict_that_its_rule_states():
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    stated = dict(re.findall(r"(?m)^- \*\*`([^`]+)`\*\* \(([^)]+)\)", text))
    refusals = {
        path: case
        for path, case in CASES.items()
        if case.verdict != "valid" and "verify" not in case.options
    }
    assert [
        path for path, c in refusals.items() if c.verdict not in stated.get(c.rules[0], c.verdict)
    ] == []


def _expectations(node):
    """The literals in a test, except those in an error or a limit of its own making."""
    if isinstance(node, ast.Constant):
        yield node.value
    elif not (isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("Error", "Limit"))):
        for child in ast.iter_child_nodes(node):
            yield from _expectations(child)


def test_every_tool_error_is_expected_by_a_test():
    rules = {d.rule for d in definitions() if d.page == TOOL_ERRORS}
    for path in (ROOT / "tests").rglob("test_*.py"):
        if any(rule in path.read_text("utf-8") for rule in rules):
            rules -= set(_expectations(ast.parse(path.read_bytes())))
    assert rules == set()


def test_every_architecture_has_its_record_order_stated():
    assert [
        name for name in HISTORIES if f"`{name}`" not in (SPEC / "records.md").read_text("utf-8")
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_fresh_tables_and_sound_links(page):
    text = page.read_text("utf-8")
    assert runpy.run_path(str(SPEC / "tables.py"))["refresh_page"](text) == text, (
        "run python spec/tables.py"
    )
    assert [
        link for link in re.findall(r"\]\(([\w./-]+)[#)]", text) if not (SPEC / link).exists()
    ] == []
    assert page.name == "README.md" or f"({page.name})" in (SPEC / "README.md").read_text("utf-8")


def test_each_hex_example_is_the_record_of_a_committed_case():
    examples = re.findall(
        r"(?s)### Kind \d: (\w+).*?```text\n(.*?)```", (SPEC / "records.md").read_text("utf-8")
    )
    assert len(examples) == 7
    for kind, dump in examples:
        content = (
            FIXTURES / f"conformance/uqff-0/valid/example-{kind.lower()}/model-0.uqff"
        ).read_bytes()
        assert content[8 + int.from_bytes(content[:8], "little") :] == bytes.fromhex(
            re.sub("#.*", "", dump)
        )


def test_the_annotated_shard_is_a_committed_case():
    page = (SPEC / "container.md").read_text("utf-8")
    lines = re.search(r"(?s)```text\n(.*?)```", page)[1].splitlines()
    content = b"".join(
        line.encode() if '"' in line else bytes.fromhex(line.partition("#")[0]) for line in lines
    )
    assert content == (FIXTURES / "conformance/uqff-1/valid/example-ggml/model-0.uqff").read_bytes()


def test_another_rule_that_a_case_accepts_is_one_of_the_specification():
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    others = {pair for case in CASES.values() for pair in case.expected.get("also", {}).items()}
    assert others
    assert [rule for rule, verdict in others if f"**`{rule}`** ({verdict}" not in text] == []


def test_the_features_are_those_that_the_protocol_lists():
    table = (
        (SPEC / "conformance.md")
        .read_text("utf-8")
        .partition("| Feature |")[2]
        .partition("\n\n")[0]
    )
    listed = {
        name
        for cell in re.findall(r"(?m)^\|([^|]+)", table)
        for name in re.findall("`(.+?)`", cell)
    }
    assert (
        listed == {feature for case in CASES.values() for feature in case.features} == set(FEATURES)
    )


def test_every_case_fits_the_schema():
    validator = jsonschema.Draft202012Validator(
        json.loads((SPEC / "case.schema.json").read_bytes())
    )
    for case in CASES.values():
        validator.validate(json.loads(case.dump_json()))
    assert not validator.is_valid(json.loads(case.dump_json()) | {"rules": []})

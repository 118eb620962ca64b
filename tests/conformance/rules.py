"""The rule IDs in the source and in the specification."""

import ast
import functools
import re
from typing import NamedTuple

from tests.support import ROOT

SPEC = ROOT / "spec"
TOOL_ERRORS = "tool-errors.md"
_RAISERS = ("MalformedError", "InvalidError", "UnsupportedError", "LimitError", "Limit", "Finding")


class Definition(NamedTuple):
    rule: str
    page: str
    is_behaviour: bool  # of a reader or writer: no file breaks it, so no error carries it


def definitions():
    return [
        Definition(rule, path.name, bool(tag))
        for path in sorted(SPEC.glob("*.md"))
        for rule, tag in re.findall(
            r"(?m)^- \*\*`([^`]+)`\*\*( \((?:reader|writer)\))?", path.read_text("utf-8")
        )
    ]


def _rule_argument(call, forwarders):
    name = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
    if name == "warn":  # the function of that name, ours or Python's, takes no rule
        is_method = (
            isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) != "warnings"
        )
        return call.args[0] if is_method else None
    position = 0 if name in _RAISERS else forwarders.get(name)
    if position is None:
        return None
    return [*call.args[position:], *(k.value for k in call.keywords if k.arg == "rule"), None][0]


def _find_constants(module):
    """The literals to which a module gives a name at its top level."""
    return {
        ast.unparse(node.targets[0]): node.value.value
        for node in module.body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
    }


@functools.cache
def rules_in_source():
    """Each ID with a place that uses it. One that is no literal appears as its expression."""
    found = {}
    for path in sorted((ROOT / "uqff").rglob("*.py")):
        if "cases" in path.relative_to(ROOT).parts:
            continue
        module = ast.parse(path.read_text("utf-8"))
        nodes, constants = list(ast.walk(module)), _find_constants(module)
        parameters = {
            node.name: [argument.arg for argument in node.args.args if argument.arg != "self"]
            for node in nodes
            if isinstance(node, ast.FunctionDef) and node.name != "__init__"
        }
        forwarders = {
            name: names.index("rule") for name, names in parameters.items() if "rule" in names
        }
        for node in nodes:
            if isinstance(node, ast.Call) and (argument := _rule_argument(node, forwarders)):
                rule = (
                    argument.value if isinstance(argument, ast.Constant) else ast.unparse(argument)
                )
                rule = constants.get(rule, rule)
                if rule != "rule" and not rule.endswith(".rule"):
                    found[rule] = f"{path.relative_to(ROOT)}:{node.lineno}"
    return found

"""The mutation operators, which make every small change of a few kinds to a module's source."""

import ast
import copy
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Mutant(NamedTuple):
    """A module with one bug in it.

    Attributes:
        name: The function and the change. Edits elsewhere in the module leave it as it is.
        kind: The operator that made it.
        module: The name of the module.
        source: The module's changed source.
        lines: A case that runs none of these lines cannot see the bug. None stands for all lines.
    """

    name: str
    kind: str
    module: str
    source: str
    lines: range | None


_OTHER_COMPARISONS: dict[type[ast.cmpop], list[type[ast.cmpop]]] = {
    ast.Lt: [ast.LtE],
    ast.LtE: [ast.Lt],
    ast.Gt: [ast.GtE],
    ast.GtE: [ast.Gt],
    ast.Eq: [ast.NotEq],
    ast.NotEq: [ast.Eq],
    ast.In: [ast.NotIn],
    ast.NotIn: [ast.In],
}
_OTHER_OPERATORS: dict[type[ast.operator], type[ast.operator]] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.Div: ast.Mult,
    ast.LShift: ast.RShift,
    ast.RShift: ast.LShift,
    ast.BitAnd: ast.BitOr,
}
# Dtypes and formats that are mistaken for each other, in their width or their sign.
_CONFUSED_TYPES = {
    "I8": ["U8"],
    "U8": ["I8"],
    "U32": ["I32"],
    "I32": ["U32"],
    "F16": ["BF16"],
    "BF16": ["F16"],
    "F32": ["F16"],
    "F8_E4M3": ["F8_E5M2", "F8_E4M3FNUZ"],
    "<I": ["<i", "<Hxx"],
    "<Q": ["<I"],
    **{f"<u{nbytes}": [f"<i{nbytes}"] for nbytes in (1, 2, 4, 8)},
    **{f"<i{nbytes}": [f"<u{nbytes}"] for nbytes in (1, 2, 4, 8)},
}
# Side tensors and fields that are mistaken for each other, as variables or as names of entries.
_CONFUSED_NAMES = [
    ("scales", "zeros"),
    ("scales", "biases"),
    ("scales", "offsets"),
    ("group_scales", "group_biases"),
    ("column_scales", "column_zeros"),
    ("d", "m"),
    ("d", "dmin"),
    ("minor", "patch"),
    ("upper_rows", "lower_rows"),
    ("dequant_w_scale", "dequant_x_scale"),
    ("dequant_w_scale", "quant_scale"),
]
_INTEGER_READERS = {"read_u8": 1, "read_u16": 2, "read_u32": 4}  # with the bytes that they read
_FLOAT_READERS = ("read_numbers", "read_floats")  # whose first argument is the dtype


def _get_callee(node: ast.AST) -> str:
    """Return the name of the function or method that a node calls, or "" if it is no call."""
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _unparse_with(node: ast.AST, **fields: object) -> str:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return ast.unparse(changed)


def _change_constant(node: ast.AST, parent: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        yield str(node.value + 1)


def _change_comparison(node: ast.AST, parent: ast.AST) -> Iterator[str]:
    if not isinstance(node, ast.Compare) or len(node.ops) != 1:
        return
    others = _OTHER_COMPARISONS.get(type(node.ops[0]), [])
    is_of_numbers = not any(word in ast.unparse(node) for word in ("dtype ==", "shape ==", "'"))
    if isinstance(node.ops[0], ast.Eq) and _get_callee(parent) == "require" and is_of_numbers:
        others = [ast.LtE, ast.GtE]  # a check that looks in only one direction
    for other in others:
        yield _unparse_with(node, ops=[other()])


def _change_arithmetic(node: ast.AST, parent: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.BinOp) and type(node.op) in _OTHER_OPERATORS:
        yield _unparse_with(node, op=_OTHER_OPERATORS[type(node.op)]())


def _drop_check(node: ast.AST, parent: ast.AST) -> Iterator[str]:
    """Leave out a check, or one of the conditions that make it up."""
    if isinstance(node, ast.Expr) and _get_callee(node.value).startswith(("require", "check_")):
        yield "pass"
    if isinstance(node, ast.BoolOp):
        for dropped in node.values:
            yield _unparse_with(node, values=[kept for kept in node.values if kept is not dropped])


def _drop_step(node: ast.AST, parent: ast.AST) -> Iterator[str]:
    """Leave out a statement that changes something, or never take a branch."""
    is_call = isinstance(node, ast.Expr) and not any(_drop_check(node, parent))
    is_item_set = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript)
    if is_call or is_item_set or isinstance(node, ast.AugAssign):
        yield "pass"
    if isinstance(parent, ast.If | ast.IfExp) and node is parent.test:
        yield "False"


def _change_byte_order(node: ast.AST, parent: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Constant) and isinstance(text := node.value, str):
        if text == "little":
            yield repr("big")
        elif text.startswith("<") and not text.endswith("1"):  # a single byte has no order
            yield repr(">" + text[1:])
    elif _get_callee(node) == "reversed":
        yield _unparse_with(node, func=ast.Name("list"))


def _confuse_types(node: ast.AST, parent: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield from map(repr, _CONFUSED_TYPES.get(node.value, []))


def _misread_integer(node: ast.AST, parent: ast.AST) -> Iterator[str]:
    """Read one field from too few bytes, as signed, or in the other byte order."""
    nbytes = _INTEGER_READERS.get(_get_callee(node))
    if nbytes is None or isinstance(parent, ast.Expr):  # there the value is not used
        return
    call = ast.unparse(node)
    yield f"bugs.make_signed({call}, {nbytes})"
    if nbytes > 1:
        yield f"bugs.swap_bytes({call}, {nbytes})"
    for fewer in range(1, nbytes):
        yield f"bugs.keep_low_bytes({call}, {fewer})"


def _flush_subnormals(node: ast.AST, parent: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Call) and _get_callee(node) in _FLOAT_READERS:
        dtype = ast.unparse(node.args[0])
        if dtype != repr("I8"):
            yield f"bugs.flush_subnormals({ast.unparse(node)}, {dtype})"


def _swap_side_tensors(node: ast.AST, parent: ast.AST) -> Iterator[str]:
    """Swap two names wherever one statement has both."""
    if not isinstance(node, ast.Assign | ast.Return):
        return
    for first, second in _CONFUSED_NAMES:
        swapped, others, found = copy.deepcopy(node), {first: second, second: first}, set()
        for inner in ast.walk(swapped):
            if isinstance(inner, ast.Name) and inner.id in others:
                found.add(inner.id)
                inner.id = others[inner.id]
            elif isinstance(inner, ast.Constant) and inner.value in others:
                found.add(str(inner.value))
                inner.value = others[str(inner.value)]
        if len(found) == 2:
            yield ast.unparse(swapped)


OPERATORS: dict[str, Callable[[ast.AST, ast.AST], Iterator[str]]] = {
    "constant": _change_constant,
    "comparison": _change_comparison,
    "arithmetic": _change_arithmetic,
    "dropped check": _drop_check,
    "dropped step": _drop_step,
    "byte order": _change_byte_order,
    "confused type": _confuse_types,
    "width or sign": _misread_integer,
    "flushed subnormals": _flush_subnormals,
    "swapped tensors": _swap_side_tensors,
}
"""Each operator takes a node and its parent, and yields source text to stand in for the node."""


def _is_exempt(node: ast.AST, parent: ast.AST) -> bool:
    """Say whether a node, and all that is in it, has no bearing on how a file is handled."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
        return True
    if isinstance(node, ast.JoinedStr):  # Python 3.11 misplaces the nodes within an f-string
        return True
    if isinstance(node, ast.UnaryOp) and _get_callee(parent) == "reshape":  # the -1 is no size
        return True
    if isinstance(node, ast.FunctionDef):
        return node.name == "answer_call"
    return isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)


def _walk(path: list[ast.AST]) -> Iterator[list[ast.AST]]:
    """Yield the path from the module to each node below the end of `path`, in source order."""
    for child in ast.iter_child_nodes(path[-1]):
        if not _is_exempt(child, path[-1]):
            yield [*path, child]
            yield from _walk([*path, child])


def _splice(source: str, node: ast.expr | ast.stmt, text: str) -> str:
    """Put text in place of a node. The source must be ASCII, since offsets count bytes."""
    assert node.end_lineno is not None
    lines = source.splitlines(keepends=True)
    before = "".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
    after = lines[node.end_lineno - 1][node.end_col_offset :] + "".join(lines[node.end_lineno :])
    return before + (f"({text})" if isinstance(node, ast.expr) else text) + after


def _shorten(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:57]}..."


def _describe_change(path: list[ast.AST], text: str) -> str:
    *_, parent, node = path
    if isinstance(node, ast.Constant):  # which says little without its surroundings
        return f"{ast.unparse(node)} -> {text} in {_shorten(ast.unparse(parent))}"
    if text.startswith("bugs."):
        return text
    return f"{_shorten(ast.unparse(node))} -> {_shorten(text)}"


def _locate(module: str, path: list[ast.AST]) -> tuple[str, range | None]:
    """Return the name of the function that a node is in, and the lines of its statement."""
    functions = [node.name for node in path if isinstance(node, ast.FunctionDef)]
    statement = next(node for node in reversed(path) if isinstance(node, ast.stmt))
    if not functions or isinstance(statement, ast.FunctionDef):  # it runs on import
        return functions[-1] if functions else module, None
    return functions[-1], range(statement.lineno, (statement.end_lineno or 0) + 1)


def generate_mutants(module: str, source: str) -> Iterator[Mutant]:
    """Yield every mutant that the operators make of a module, in the order of the source."""
    seen: Counter[str] = Counter()
    for path in _walk([ast.parse(source)]):
        *_, parent, node = path
        if not isinstance(node, ast.expr | ast.stmt):
            continue
        for kind, operator in OPERATORS.items():
            for text in operator(node, parent):
                place, lines = _locate(module, path)
                name = f"{place}: {_describe_change(path, text)}"
                seen[name] += 1
                if seen[name] > 1:
                    name += f" ({seen[name]})"
                yield Mutant(name, kind, module, _splice(source, node, text), lines)

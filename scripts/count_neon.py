"""Count the arithmetic on floats in the inner loops of a disassembly for ARM64.

    python scripts/count_neon.py FILE

FILE is the output of `objdump --disassemble --no-show-raw-insn`. The exit status is 1 if a kernel
does more than a little of that arithmetic on single numbers, and not on NEON's vectors.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

KERNELS = ("encode", "decode")
LEAST_VECTOR_SHARE = 0.9

_FUNCTION = re.compile(r"^[0-9a-f]+ <(\w+)[^>]*>:\n((?: .*\n)+)", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +([0-9a-f]+):\s+(\S+)[ \t]*(.*)", re.MULTILINE)
_BRANCH = re.compile(r"b|b\.\w+|[ct]bn?z")
_BRANCH_TARGET = re.compile(r"([0-9a-f]+) <")
_ARITHMETIC = ("fadd", "fsub", "fmul", "fdiv")


class Instruction(NamedTuple):
    address: int
    name: str
    operands: str


def list_inner_loops(code: list[Instruction]) -> Iterator[list[Instruction]]:
    """Yield each run from the target of a backward branch to that branch, if it holds no other."""
    last_end = -1
    for address, name, operands in code:
        target = _BRANCH_TARGET.search(operands) if _BRANCH.fullmatch(name) else None
        if target and code[0].address <= (start := int(target[1], 16)) <= address:
            if start > last_end:
                yield [step for step in code if start <= step.address <= address]
            last_end = address


def count_arithmetic(listing: str) -> tuple[int, int]:
    """Return how many instructions in a function's inner loops work on vectors and on scalars."""
    code = [Instruction(int(at, 16), *rest) for at, *rest in _INSTRUCTION.findall(listing)]
    are_vectors = [
        step.operands.startswith("v")
        for loop in list_inner_loops(code)
        for step in loop
        if step.name in _ARITHMETIC
    ]
    return are_vectors.count(True), are_vectors.count(False)


def main() -> int:
    print("Arithmetic on floats in inner loops:\n  NEON scalar")
    faults, seen = [], set()
    for name, listing in _FUNCTION.findall(Path(sys.argv[1]).read_text("utf-8")):
        vectors, scalars = count_arithmetic(listing)
        if vectors or scalars:
            print(f"{vectors:6} {scalars:6}  {name}")
            seen.add(name.partition("_")[0])
            if vectors < LEAST_VECTOR_SHARE * (vectors + scalars):
                faults.append(f"{name} computes on scalars")
    faults += [f"no loop of {kind} was found" for kind in KERNELS if kind not in seen]
    for fault in faults:
        print(f"FAILED: {fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())

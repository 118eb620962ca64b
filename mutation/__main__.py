"""Check that the conformance cases kill every mutant of the minimal reader and writer.

    python -m mutation [--sample N [--seed S]] [--match TEXT] [--verbose]

The exit status is 1 if a mutant survives that mutation/survivors.toml does not explain, or if
that file lists one that is killed or does not exist. It needs Linux.
"""

import argparse
import random
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path

from mutation.bench import MODULES, Bench, list_mutants
from mutation.operators import Mutant
from mutation.survivors import read_explained_survivors
from uqff.conformance.cases import generate_all_cases

_MEMORY_NBYTES = 2 << 30  # a mutant that drops a check may believe any size


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sample", type=int, help="try only so many mutants")
    parser.add_argument("--seed", type=int, default=0, help="the seed that picks the sample")
    parser.add_argument("--match", default="", help="try only mutants whose name has this text")
    parser.add_argument("--verbose", action="store_true", help="name the case that kills each")
    return parser.parse_args()


def _find_killers(chosen: list[tuple[str, Mutant]]) -> dict[str, str | None]:
    cases = generate_all_cases()
    killers: dict[str, str | None] = {}
    for subject in MODULES:
        if mutants := [mutant for owner, mutant in chosen if owner == subject]:
            with tempfile.TemporaryDirectory() as scratch:
                bench = Bench(subject, cases, Path(scratch))
                killers |= {mutant.name: bench.find_killer(mutant) for mutant in mutants}
    return killers


def _print_counts(chosen: list[tuple[str, Mutant]], survivors: set[str]) -> None:
    tried = Counter(mutant.kind for _, mutant in chosen)
    survived = Counter(mutant.kind for _, mutant in chosen if mutant.name in survivors)
    print(f"{'Operator':20} {'Mutants':>8} {'Survived':>9}")
    for kind, count in tried.most_common():
        print(f"{kind:20} {count:8} {survived[kind]:9}")
    print(f"{'all':20} {tried.total():8} {survived.total():9}")


def main() -> int:
    arguments = _parse_arguments()
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_NBYTES, _MEMORY_NBYTES))
    mutants = [(subject, mutant) for subject in MODULES for mutant in list_mutants(subject)]
    chosen = [(subject, mutant) for subject, mutant in mutants if arguments.match in mutant.name]
    if arguments.sample is not None:
        chosen = random.Random(arguments.seed).sample(chosen, min(arguments.sample, len(chosen)))

    killers = _find_killers(chosen)
    if arguments.verbose:
        for name, killer in killers.items():
            print(f"{name}\n    {killer or 'survives'}")
    survivors = {name for name, killer in killers.items() if killer is None}
    _print_counts(chosen, survivors)

    explained = read_explained_survivors()
    problems = {
        "survives, and is not listed": survivors - explained,
        "is listed, but is killed": (explained & killers.keys()) - survivors,
        "is listed, but does not exist": explained - {mutant.name for _, mutant in mutants},
    }
    for problem, names in problems.items():
        for name in sorted(names):
            print(f"{problem}: {name}")
    return 0 if chosen and not any(problems.values()) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Running mutants of one minimal implementation through the cases, all in this process."""

import functools
import json
import signal
import sys
import types
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias
from unittest import mock

from mutation import bugs
from mutation.operators import Mutant, generate_mutants
from mutation.planted import generate_planted_mutants
from uqff.conformance.calling import Reply
from uqff.conformance.cases.case import Case
from uqff.conformance.runner import ask_for_claims, judge_reply, make_arguments, prepare_call

Implementation: TypeAlias = Callable[[Sequence[str]], dict[str, Any]]

SPEC = Path(__file__).parent.parent / "spec"
# The modules of each implementation, in the order of their imports, and those that are mutated.
_SHARED = ("protocol", "minimal_values", "minimal_layers")
MODULES = {
    "reader": (*_SHARED, "minimal_reader"),
    "writer": (*_SHARED, "minimal_quantizers", "minimal_writer"),
}
_MUTATED = {"reader": MODULES["reader"][1:], "writer": MODULES["writer"][3:]}
_CPU_SECONDS = 2  # for one case, after which a mutant counts as hung


class _HungError(Exception):
    """A mutant has used up its time for a case."""


@functools.cache
def _read_source(module: str) -> str:
    return (SPEC / f"{module}.py").read_text("ascii")


@functools.cache
def _compile_original(module: str) -> types.CodeType:
    return compile(_read_source(module), module, "exec")


def list_mutants(subject: str) -> list[Mutant]:
    """List all the mutants of the "reader" or the "writer"."""
    return [
        mutant
        for module in _MUTATED[subject]
        for generate in (generate_mutants, generate_planted_mutants)
        for mutant in generate(module, _read_source(module))
    ]


def load_implementation(subject: str, **changed: types.CodeType) -> Implementation:
    """Run the modules of an implementation afresh, with other code for some of them."""
    modules = {name: types.ModuleType(name) for name in MODULES[subject]}
    with mock.patch.dict(sys.modules, modules):
        for name, module in modules.items():
            vars(module)["bugs"] = bugs
            exec(changed.get(name) or _compile_original(name), vars(module))
    answer_call: Implementation = module.answer_call
    return answer_call


def _call(implementation: Implementation, arguments: Sequence[str]) -> Reply:
    return Reply.from_answer(json.loads(json.dumps(implementation(arguments))))


@contextmanager
def _limit_cpu_time() -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _HungError

    signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


@contextmanager
def _record_lines(modules: Sequence[str]) -> Iterator[set[tuple[str, int]]]:
    """Gather the lines of these modules that are run."""
    lines = set()

    def trace(frame: types.FrameType, event: str, _: object) -> Any:
        if frame.f_code.co_filename not in modules:
            return None
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(None)


class Bench:
    """The cases of one implementation, laid out on disk, with what it does in each of them.

    Three things keep a mutant cheap. It meets only the cases that run its changed line, it meets
    first those that have killed its neighbours, and an outcome that is the original's is not
    judged again.
    """

    def __init__(self, subject: str, cases: Mapping[str, Case], scratch: Path) -> None:
        self.subject = subject
        self.scratch = scratch
        original = load_implementation(subject)
        claims = ask_for_claims(functools.partial(_call, original))
        self.cases = {path: case for path, case in cases.items() if not claims.list_missing(case)}
        self._outputs = {
            path: prepare_call(self.cases[path], scratch / path) for path in self.cases
        }
        self._lines: dict[str, set[tuple[str, int]]] = {}
        self._sound_outcomes: dict[str, tuple[Reply, list[bytes]]] = {}
        self._kills: Counter[tuple[str, str]] = Counter()  # by function and case
        for path in self.cases:
            with _record_lines(_MUTATED[subject]) as self._lines[path]:
                self._sound_outcomes[path] = outcome = self._run(original, path)
            if not self._judge(path, outcome[0]):
                raise RuntimeError(f"the minimal {subject} fails {path} without any mutation")

    def _run(self, implementation: Implementation, path: str) -> tuple[Reply, list[bytes]]:
        """Return the reply for a case, and the content of the files that were written."""
        for file in self._outputs[path].iterdir():
            file.unlink()
        reply = _call(implementation, make_arguments(self.cases[path], self.scratch / path))
        return reply, [file.read_bytes() for file in self._outputs[path].iterdir()]

    def _judge(self, path: str, reply: Reply) -> bool:
        return judge_reply(path, self.cases[path], reply, self._outputs[path]).status == "strict"

    def _passes(self, implementation: Implementation, path: str) -> bool:
        try:
            with _limit_cpu_time():
                outcome = self._run(implementation, path)
        except Exception:  # as a command, it would have crashed or hung
            return False
        return outcome == self._sound_outcomes[path] or self._judge(path, outcome[0])

    def _list_reaching_cases(self, mutant: Mutant) -> list[str]:
        if mutant.lines is None:
            return list(self.cases)
        lines = {(mutant.module, line) for line in mutant.lines}
        return [path for path in self.cases if not lines.isdisjoint(self._lines[path])]

    def find_killer(self, mutant: Mutant) -> str | None:
        """Return the first case that a mutant fails, "import" if it cannot start, or else None."""
        function = mutant.name.partition(":")[0]
        paths = self._list_reaching_cases(mutant)
        paths.sort(key=lambda path: -self._kills[function, path])
        with warnings.catch_warnings(action="ignore"):
            code = compile(mutant.source, mutant.module, "exec")
            try:
                implementation = load_implementation(self.subject, **{mutant.module: code})
            except Exception:
                return "import"
            killer = next((path for path in paths if not self._passes(implementation, path)), None)
        if killer is not None:
            self._kills[function, killer] += 1
        return killer

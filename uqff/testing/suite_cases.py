"""The conformance cases as Python objects, for the tests of a reader that is written in Python."""

import fnmatch
import functools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from uqff.conformance.cases import generate_all_cases
from uqff.conformance.suite import write_files
from uqff.errors import ArgumentError, quote
from uqff.spelling import make_path


@dataclass(frozen=True, slots=True)
class ConformanceCase:
    """One case of the conformance suite. spec/conformance.md says what its fields mean.

    Attributes:
        name: Its path in the suite, `GROUP/VERDICT/NAME`.
        description: A sentence on what is special about its files.
        command: "decode" if the files are to be read, and "encode" if they say what to write.
        verdict: "valid", or why it is refused: "malformed", "invalid", "unsupported" or "limit".
        rules: The rules that it tries. The first is the one that a refusal breaks.
        features: What an implementation must support for the case to apply.
        options: The options to read it with.
        expected: What case.json has under "expected", such as the listing of the tensors.
        files: The content of each of its input files, by name.
    """

    name: str
    description: str
    command: str
    verdict: str
    rules: tuple[str, ...]
    features: tuple[str, ...]
    options: Mapping[str, str]
    expected: Mapping[str, Any] = field(repr=False)
    files: Mapping[str, bytes] = field(repr=False)

    def write(self, folder: str | os.PathLike[str]) -> Path:
        """Write the input files.

        Args:
            folder: Where to write them. It need not exist.

        Returns:
            The folder.

        Raises:
            OSError: A file cannot be written.
        """
        path = make_path(folder)
        path.mkdir(parents=True, exist_ok=True)
        write_files(self.files, path)
        return path


@functools.cache
def _list_all_cases() -> tuple[ConformanceCase, ...]:
    return tuple(
        ConformanceCase(
            name=path,
            description=case.description,
            command=case.command,
            verdict=case.verdict,
            rules=case.rules,
            features=case.features,
            options=case.options,
            expected=json.loads(case.dump_json())["expected"],
            files=case.files,
        )
        for path, case in generate_all_cases().items()
    )


def cases(*patterns: str) -> list[ConformanceCase]:
    """List the cases of the conformance suite.

    Args:
        patterns: Shell patterns for the names to keep, such as "gguf/*" or "*/valid/*". Without
            any, every case is listed.

    Returns:
        The cases, sorted by name.

    Raises:
        ValueError: A pattern matches no case, which would silently leave tests out.
    """
    every_case = _list_all_cases()
    names = [case.name for case in every_case]
    kept = set()
    for pattern in patterns or ["*"]:
        if not (matching := fnmatch.filter(names, pattern)):
            message = f"no case matches {quote(pattern)}; the names are such as {names[0]}"
            raise ArgumentError(message)
        kept.update(matching)
    return [case for case in every_case if case.name in kept]

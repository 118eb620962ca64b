"""Taking an implementation through the cases. The protocol is in spec/conformance.md."""

import fnmatch
import shlex
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from uqff.conformance.calling import Caller, Program, ProtocolError, Reply
from uqff.conformance.cases.case import Case, Refusal
from uqff.conformance.cases.requests import REQUEST_FILE
from uqff.conformance.comparing import compare_listing, find_strict_fault
from uqff.conformance.features import Claims
from uqff.conformance.results import Report, Result, count_results
from uqff.conformance.suite import write_files
from uqff.conformance.written import find_written_fault
from uqff.errors import quote

_VERDICTS_BY_STATUS = {0: ("valid",), 1: get_args(Refusal)}
# The folders of one call: its input files, and the empty folder that a writer fills. Where a case
# is kept, what the writer made is set aside under the third name.
_INPUT, _OUTPUT, _WRITTEN = "in", "out", "written"


@dataclass(frozen=True, slots=True)
class Selection:
    """Which cases to run, and which should fail.

    Each field holds glob patterns. A pattern names a case if it matches the case's path, such as
    `gguf/valid/split`, or a folder above it, such as `gguf`.

    Attributes:
        only: If there are any, the cases that they do not name are left out of the report.
        skip: The cases that they name are reported as skipped.
        expected_failures: The cases that they name must fail for the run to be a success.
    """

    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    expected_failures: Sequence[str] = ()


def _find_cases(patterns: Sequence[str], paths: Collection[str]) -> set[str]:
    whole_patterns = [*patterns, *(f"{pattern.rstrip('/')}/*" for pattern in patterns)]
    return {
        path for pattern in whole_patterns for path in paths if fnmatch.fnmatchcase(path, pattern)
    }


def ask_for_claims(call: Caller) -> Claims:
    """Make the call `features`. Raises `ProtocolError` if the answer has another form."""
    status, answer, stderr = call(["features"])
    lists: list[Any] = [answer.get("features")]
    lists += [answer.get(key, []) for key in ("without", "encode_without")]
    if status != 0 or not all(isinstance(names, list) for names in lists):
        message = f"exit status {status} and {quote(answer)}, not 0 and lists of names"
        raise ProtocolError(message, stderr)
    features, without, encode_without = (frozenset(map(str, names)) for names in lists)
    return Claims(
        features,
        without,
        encode_without,
        strict=answer.get("strict") is True,
        serves=answer.get("serve") is True,
    )


def prepare_call(case: Case, folder: Path) -> Path:
    """Write a case's input files below `folder`, and return the empty folder for its output."""
    write_files(case.files, folder / _INPUT)
    (folder / _OUTPUT).mkdir()
    return folder / _OUTPUT


def make_arguments(case: Case, folder: Path) -> list[str]:
    """Return the arguments of a case's call, given the folder that `prepare_call` has filled."""
    if case.command == "encode":
        return ["encode", str(folder / _INPUT / REQUEST_FILE), str(folder / _OUTPUT)]
    options = [f"{key}={value}" for key, value in case.options.items()]
    return ["decode", str(folder / _INPUT), *options]


def _find_base_fault(
    case: Case, answer: Mapping[str, Any], written: Path, with_values: bool
) -> str | None:
    is_accepted = answer["verdict"] == "valid"
    if case.verdict != "valid":
        return f"accepted, though it breaks {case.expected['rule']}" if is_accepted else None
    if not is_accepted:
        return f"refused: {quote(answer.get('message') or answer.get('rule'), 300)}"
    if case.command == "encode":
        return find_written_fault(case, written)
    return next(compare_listing(case, answer, with_values=with_values), None)


def judge_reply(
    path: str, case: Case, reply: Reply, written: Path, *, with_values: bool = True
) -> Result:
    """Judge an implementation's reply. `written` is the folder that a writer was to fill."""
    verdict, stderr = reply.answer.get("verdict"), reply.stderr or None
    if verdict not in _VERDICTS_BY_STATUS.get(reply.status, ()):
        reason = f"exit status {reply.status} with the verdict {quote(verdict)}"
        return Result(path, "failed", reason, stderr)
    if fault := _find_base_fault(case, reply.answer, written, with_values):
        return Result(path, "failed", fault, stderr)
    if fault := find_strict_fault(case, reply.answer):
        return Result(path, "base", fault, stderr)
    return Result(path, "strict")


def _run_in_folder(call: Caller, path: str, case: Case, folder: Path, with_values: bool) -> Result:
    output = prepare_call(case, folder)
    try:
        reply = call(make_arguments(case, folder))
    except ProtocolError as error:
        return Result(path, "failed", str(error), error.stderr or None)
    return judge_reply(path, case, reply, output, with_values=with_values)


def _make_scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Make a folder whose name tells the implementation nothing about the case."""
    return tempfile.TemporaryDirectory(prefix="uqff-case-", ignore_cleanup_errors=True)


def run_case(call: Caller, path: str, case: Case) -> Result:
    """Run one case, whatever features it needs. `path` only names the result."""
    with _make_scratch_folder() as scratch:
        return _run_in_folder(call, path, case, Path(scratch), with_values=True)


def _keep_files(case: Case, scratch: Path, kept: Path) -> None:
    """Lay a case out in `kept` so that its call can be made again, replacing an earlier run's."""
    for name in (_INPUT, _OUTPUT, _WRITTEN):
        shutil.rmtree(kept / name, ignore_errors=True)
    prepare_call(case, kept)
    (kept / "case.json").write_bytes(case.dump_json())
    if case.command == "encode" and (scratch / _OUTPUT).is_dir():
        shutil.copytree(scratch / _OUTPUT, kept / _WRITTEN, symlinks=True)


@dataclass(frozen=True, slots=True)
class _Run:
    """What all the cases of one run share."""

    call: Caller
    command: Sequence[str]  # the implementation's, for the line that repeats a call
    claims: Claims
    skipped: Collection[str]
    expected_failures: Collection[str]
    keep: Path | None

    def run_or_skip(self, path: str, case: Case) -> Result:
        if path in self.skipped:
            return Result(path, "skipped", "left out on request")
        if missing := self.claims.list_missing(case):
            return Result(path, "skipped", f"needs {', '.join(missing)}")
        with _make_scratch_folder() as name:
            scratch = Path(name)
            result = _run_in_folder(self.call, path, case, scratch, self.claims.reads_payloads)
            if path in self.expected_failures:
                return replace(result, expected_failure=True)
            if self.keep is None or not result.falls_short(self.claims.strict):
                return result
            kept = self.keep.absolute() / path
            _keep_files(case, scratch, kept)
        return replace(result, repeat=shlex.join([*self.command, *make_arguments(case, kept)]))


def _list_warnings(claims: Claims, selection: Selection, paths: Collection[str]) -> list[str]:
    warnings = [
        f"the answer to `features` has {quote(name)} where it means nothing"
        for name in claims.list_unknown()
    ]
    for pattern in (*selection.only, *selection.skip, *selection.expected_failures):
        if not _find_cases([pattern], paths):
            warnings.append(f"the pattern {quote(pattern)} names no case")
    return warnings


def _make_report(
    results: Sequence[Result], cases: Mapping[str, Case], strict: bool, warnings: Sequence[str]
) -> Report:
    by_feature: dict[str, list[Result]] = {}
    for result in results:
        for feature in cases[result.case].features:
            by_feature.setdefault(feature, []).append(result)
    total = count_results("all", results)
    surprises = [result for result in results if result.is_surprise(strict)]
    return Report(
        ok=total.skipped < total.cases and not surprises,
        strict=strict,
        total=total,
        features=tuple(count_results(name, by_feature[name]) for name in sorted(by_feature)),
        results=tuple(results),
        unexpected_passes=tuple(result.case for result in surprises if result.expected_failure),
        warnings=tuple(warnings),
    )


def run_suite(
    call: Caller,
    cases: Mapping[str, Case],
    selection: Selection | None = None,
    *,
    threads: int = 1,
    keep: Path | None = None,
) -> Report:
    """Run every case that an implementation has the features for.

    Args:
        call: The implementation. A `Program` that offers `serve` is called through that.
        cases: The cases by their paths.
        selection: Which cases to run, and which should fail. By default all run and none should.
        threads: How many calls to make at once.
        keep: A folder in which to keep the files of each case that fails unexpectedly.

    Returns:
        The scores, and the result of each case.

    Raises:
        ProtocolError: The implementation does not say what its features are.
        OSError: Its command cannot be started, or the files cannot be kept.
    """
    selection = selection or Selection()
    claims = ask_for_claims(call)
    run = _Run(
        call.call_server if claims.serves and isinstance(call, Program) else call,
        call.command if isinstance(call, Program) else (),
        claims,
        _find_cases(selection.skip, cases),
        _find_cases(selection.expected_failures, cases),
        keep,
    )
    paths = sorted(_find_cases(selection.only, cases) if selection.only else cases)
    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(run.run_or_skip, paths, [cases[path] for path in paths]))
    return _make_report(results, cases, claims.strict, _list_warnings(claims, selection, cases))

"""Running an implementation through the cases. The protocol is in spec/conformance.md."""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from uqff.conformance import adapter
from uqff.conformance.cases.case import Case, Files, Refusal
from uqff.conformance.cases.requests import REQUEST_FILE
from uqff.conformance.encoding import relative_error
from uqff.errors import quote

OURS = (sys.executable, "-P", "-m", adapter.__name__)
TIMEOUT = 30.0  # seconds for one call
_OUTPUT_NBYTES = 1 << 24  # far above any listing

Door: TypeAlias = Callable[[Sequence[str]], tuple[int, str]]
"""From a call's arguments to its exit status and output."""


class ProtocolError(Exception):
    """An implementation crashed, hung, or printed what the protocol does not allow."""


@dataclass(frozen=True, slots=True)
class Result:
    case: str
    status: Literal[
        "strict", "base", "failed", "skipped"
    ]  # the first two are the levels of passing
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Score:
    feature: str
    cases: int
    passed: int
    strict: int
    failed: int
    skipped: int


@dataclass(frozen=True, slots=True)
class Report:
    ok: bool
    strict: bool  # whether the implementation claims the strict level
    total: Score
    features: tuple[Score, ...]
    results: tuple[Result, ...]


def process_door(command: Sequence[str], timeout: float = TIMEOUT) -> Door:
    def call(arguments: Sequence[str]) -> tuple[int, str]:
        # Files and not pipes, which a stuck grandchild could hold open for ever.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            try:
                status = subprocess.call(
                    [*command, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    timeout=timeout,
                )
            except subprocess.TimeoutExpired:
                raise ProtocolError(f"no answer within {timeout:g} seconds") from None
            out.seek(0)
            if output := out.read(_OUTPUT_NBYTES):
                return status, output.decode(errors="replace")
            err.seek(max(0, err.seek(0, 2) - 1000))
            last = err.read().decode(errors="replace").strip().splitlines()[-1:]
            raise ProtocolError(": ".join([f"exit status {status} and no output", *last]))

    return call


def _ask(door: Door, *arguments: str) -> tuple[int, dict[str, Any]]:
    status, output = door(arguments)
    try:
        answer = json.loads(output)
    except (ValueError, RecursionError):
        answer = None
    if not isinstance(answer, dict):
        raise ProtocolError(f"the output is no JSON object: {quote(output)}")
    return status, answer


def _verdict(door: Door, *arguments: str) -> dict[str, Any]:
    status, answer = _ask(door, *arguments)
    if answer.get("verdict") not in {0: ("valid",), 1: get_args(Refusal)}.get(status, ()):
        raise ProtocolError(f"exit status {status} with the verdict {quote(answer.get('verdict'))}")
    return answer


def _difference(expected: Any, found: Any, where: str) -> str | None:
    if not (isinstance(expected, dict) and isinstance(found, dict)):
        same = json.dumps(expected) == json.dumps(found)  # to Python, 1 and true are equal
        return None if same else f"{where} is {quote(found)}, not {quote(expected)}"
    if odd := sorted(expected.keys() ^ found.keys()):
        return f"{where} {'lacks' if odd[0] in expected else 'has the unexpected'} {quote(odd[0])}"
    inner = (_difference(expected[key], found[key], f"{where}[{quote(key)}]") for key in expected)
    return next(filter(None, inner), None)


def _listing_faults(expected: Mapping[str, Any], answer: Mapping[str, Any]) -> Iterator[str | None]:
    return (
        _difference(expected[key], answer.get(key), key)
        for key in ("version", "metadata", "tensors")
        if key in expected
    )


def _written_faults(case: Case, folder: Path) -> Iterator[str | None]:
    try:
        listing = _verdict(adapter.answer, "decode", str(folder))
    except OSError as error:
        listing = {"message": error.strerror}
    if listing.get("verdict") != "valid":
        yield f"what it wrote cannot be read: {listing['message']}"
        return
    for name, wanted in case.expected["tensors"].items():
        found = listing["tensors"].get(name, {})
        if "max_error" in wanted and (found.get("type"), found.get("shape")) == (
            wanted["type"],
            wanted["shape"],
        ):
            listing["tensors"][name] = wanted
            if (
                not (error_size := relative_error(case.files[REQUEST_FILE], folder, name))
                <= wanted["max_error"]
            ):
                yield f"{quote(name)} has a relative error of {error_size:.3g}, above {wanted['max_error']:.3g}"
    yield from _listing_faults(case.expected, listing)


def _strict_fault(case: Case, answer: Mapping[str, Any]) -> str | None:
    if case.verdict == "valid":
        given = answer.get("warnings")
        absent = [
            rule
            for rule in case.expected.get("warnings", ())
            if not isinstance(given, list) or rule not in given
        ]
        return f"no warning of {', '.join(absent)}" if absent else None
    found, wanted = (answer["verdict"], answer.get("rule")), (case.verdict, case.expected["rule"])
    return None if found == wanted else f"refused as {quote(found)}, not as {quote(wanted)}"


def write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def run_case(door: Door, path: str, case: Case) -> Result:
    """The implementation sees the input files alone, in a folder whose name gives nothing away."""
    with tempfile.TemporaryDirectory(prefix="uqff-case-", ignore_cleanup_errors=True) as scratch:
        given, written = Path(scratch, "in"), Path(scratch, "out")
        write_files(case.files, given)
        written.mkdir()
        try:
            if case.command == "encode":
                answer = _verdict(door, "encode", str(given / REQUEST_FILE), str(written))
            else:
                answer = _verdict(door, "decode", str(given), *map("=".join, case.options.items()))
        except ProtocolError as error:
            return Result(path, "failed", str(error))
        if answer["verdict"] != "valid":
            cause = answer.get("message") or answer.get("rule")
            fault = f"refused: {quote(cause, 300)}" if case.verdict == "valid" else None
        elif case.verdict != "valid":
            fault = f"accepted, though it breaks {case.expected['rule']}"
        else:
            faults = (
                _written_faults(case, written)
                if case.command == "encode"
                else _listing_faults(case.expected, answer)
            )
            fault = next(filter(None, faults), None)
    if fault:
        return Result(path, "failed", fault)
    fault = _strict_fault(case, answer)
    return Result(path, "base" if fault else "strict", fault)


def _score(feature: str, results: Sequence[Result]) -> Score:
    seen = Counter(result.status for result in results)
    return Score(
        feature,
        len(results),
        seen["strict"] + seen["base"],
        seen["strict"],
        seen["failed"],
        seen["skipped"],
    )


def run_suite(door: Door, cases: Mapping[str, Case], threads: int = 1) -> Report:
    """Raises `ProtocolError` if the implementation cannot say what its features are."""
    status, claims = _ask(door, "features")
    if status or not isinstance(declared := claims.get("features"), list):
        raise ProtocolError(
            f"exit status {status} and {quote(claims)}, not 0 and a list of features"
        )

    def run(path: str) -> Result:
        absent = [feature for feature in cases[path].features if feature not in declared]
        return (
            Result(path, "skipped", f"needs {', '.join(absent)}")
            if absent
            else run_case(door, path, cases[path])
        )

    with ThreadPoolExecutor(threads) as pool:
        results = tuple(pool.map(run, cases))
    names = sorted({feature for case in cases.values() for feature in case.features})
    scores = tuple(
        _score(name, [r for r in results if name in cases[r.case].features]) for name in names
    )
    total, strict = _score("all", results), claims.get("strict") is True
    ok = 0 < total.cases - total.skipped == (total.strict if strict else total.passed)
    return Report(ok, strict, total, scores, results)

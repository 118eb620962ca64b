"""`uqff.verify`: the checks of opening, collected, and then those that opening has no need or no time for."""

import os
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from uqff.errors import Finding, Findings
from uqff.execution.workers import Progress, choose_thread_count
from uqff.jobs.verify.config import check_config
from uqff.jobs.verify.headers import check_headers
from uqff.jobs.verify.original import Comparison
from uqff.jobs.verify.payloads import Payloads
from uqff.jobs.verify.runtime import check_runtime
from uqff.jobs.verify.subject import Subject
from uqff.opening.models import Reading, open_model
from uqff.opening.siblings import list_shard_sets
from uqff.storage.folder import Location
from uqff.storage.locating import locate


@dataclass(frozen=True, slots=True)
class VerifyResult:
    ok: bool  # whether no finding is an error
    findings: tuple[Finding, ...]  # errors first
    files: tuple[str, ...]  # those with tensors whose headers could be read
    tensors: int
    payload_nbytes: int  # read and checked; 0 with `quick`
    digests: int  # how many entries were held to a digest


def _readings(source: Location, reading: Reading) -> list[Reading]:
    """One reading for each UQFF shard set, where a folder holds several and none was chosen."""
    if reading.variant is not None or not isinstance(source, str | os.PathLike):
        return [reading]
    folder, given = locate(source, mapped=False)
    with closing(folder):
        sets = (
            []
            if given
            else [s for s in list_shard_sets(folder, Findings(collect=True)) if s.kind == "uqff"]
        )
    return [replace(reading, variant=s.names[0]) for s in sets] if len(sets) > 1 else [reading]


def _check_side_files(subject: Subject) -> None:
    """A cut tokenizer stops every runtime. Reading a side file checks it, and holds one in memory at a time."""
    with subject.findings.guard():
        for name, read in subject.model.assets().items():
            if not name.endswith(
                ".safetensors"
            ):  # an embedding model's module, which reading does not check
                with subject.findings.guard():
                    read()


def verify(
    source: Location,
    *,
    quick: bool = False,
    original: Location | None = None,
    variant: str | None = None,
    allow_newer: bool = False,
    world_size: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> VerifyResult:
    """List all that is wrong with a model. Damage is a finding; only a source that cannot be reached raises.

    `quick` reads headers only. `original` is the checkpoint that the model was made from. Without `variant`, every UQFF
    shard set of a folder is checked. `progress` is called with the bytes done and the bytes in all.
    """
    workers, tell = choose_thread_count(threads), progress or (lambda *_: None)
    logs, subjects = [], []
    with ExitStack() as stack:
        for reading in _readings(source, Reading(variant, allow_newer, world_size)):
            logs.append(findings := Findings(collect=True))
            with findings.guard():
                subjects.append(
                    Subject(stack.enter_context(open_model(source, reading, findings)), findings)
                )
        for subject in subjects:
            for check in (check_headers, check_runtime, check_config):
                with subject.findings.guard():
                    check(subject)
        comparison = Comparison(
            subjects, None if original is None else stack.enter_context(open_model(original))
        )
        payloads = Payloads([] if quick else subjects)
        if not quick:
            for subject in subjects[:1]:  # shard sets share them
                _check_side_files(subject)
            total = payloads.nbytes + comparison.nbytes
            payloads.check(workers, lambda done: tell(done, total))
            comparison.check_values(
                payloads.undecodable, workers, lambda done: tell(payloads.nbytes + done, total)
            )
            tell(total, total)
    # Shard sets share their residual, config and report, and so the findings about those.
    found = sorted(
        dict.fromkeys(f for log in logs for f in log.found), key=lambda f: f.severity != "error"
    )
    return VerifyResult(
        not any(finding.severity == "error" for finding in found),
        tuple(found),
        tuple(dict.fromkeys(file.path for subject in subjects for file in subject.model.files)),
        len(
            {
                (view.file, name)
                for subject in subjects
                for name, view in subject.model.views.items()
            }
        ),
        payloads.nbytes,
        payloads.digests,
    )

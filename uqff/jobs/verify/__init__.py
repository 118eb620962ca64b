"""`uqff.verify`, which lists everything that is wrong with a model.

It first collects what the checks of opening find. Then it runs the checks that opening has no
need or no time for: of the headers, the runtime's rules, the config, the payloads and, if one is
given, the original checkpoint.
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from uqff.errors import Finding, Findings
from uqff.execution.workers import Progress, choose_thread_count
from uqff.jobs.reprs import format_briefly
from uqff.jobs.verify.config import check_config
from uqff.jobs.verify.headers import check_headers
from uqff.jobs.verify.original import Comparison
from uqff.jobs.verify.payload_plan import PayloadPlan
from uqff.jobs.verify.payloads import check_payloads
from uqff.jobs.verify.runtime import check_runtime, check_runtime_side_files
from uqff.jobs.verify.subject import Subject
from uqff.jobs.verify.summing import sum_up
from uqff.opening.models import Reading, open_model
from uqff.opening.siblings import list_shard_sets, resolve_sharded_name
from uqff.storage.folder import Location
from uqff.storage.locating import locate


@dataclass(frozen=True, slots=True)
class VerifyResult:
    """What `verify` found, and how much it looked at. It is true only if it is `ok`.

    Attributes:
        ok: Whether no finding is an error.
        findings: The errors, and then the warnings.
        files: The paths of the files with tensors whose headers could be read.
        tensors: How many tensors those files hold.
        payload_nbytes: How many bytes of tensors were read and checked. It is 0 with `quick`.
        digests: How many entries were compared with a recorded digest.
    """

    ok: bool
    findings: tuple[Finding, ...]
    files: tuple[str, ...]
    tensors: int
    payload_nbytes: int
    digests: int

    __repr__ = format_briefly

    def __bool__(self) -> bool:
        return self.ok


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
    """List all that is wrong with a model. Damage to it is a finding, and is never raised.

    Args:
        source: A folder, a file, any one shard, a URL, bytes, or an open binary file.
        quick: Read only the headers, and no tensor's values.
        original: The checkpoint that the model was made from, to compare it with.
        variant: Which model to take from a folder that holds several. By default every UQFF
            variant of a folder is checked, or every GGUF in a folder of those alone.
        allow_newer: Try a UQFF 1.x file that is newer than 1.2.
        world_size: How many ranks wrote the model, if it is a distributed checkpoint.
        threads: How many threads to use. By default there is one for each core.
        progress: Is called with the bytes done and the bytes in all.

    Returns:
        `findings` lists what is wrong, and `ok` is true if none of it is an error. That a runtime
        cannot run a sound model is a warning, so a model is ready only if there is no finding.

    Raises:
        OSError: The source or the original cannot be reached.
        UqffError: The original is damaged, or cannot be decoded.
        ValueError: An argument is wrong.
    """
    thread_count = choose_thread_count(threads)
    logs: list[Findings] = []
    subjects: list[Subject] = []
    with ExitStack() as stack:
        for reading in _list_readings(source, Reading(variant, allow_newer, world_size)):
            findings = Findings(collect=True)
            logs.append(findings)
            with findings.guard():
                model = stack.enter_context(open_model(source, reading, findings))
                subjects.append(Subject(model, findings))

        for subject in subjects:
            for check in (check_headers, check_runtime, check_config):
                with subject.findings.guard():
                    check(subject)

        original_model = None if original is None else stack.enter_context(open_model(original))
        comparison = Comparison(subjects, original_model)
        plan = PayloadPlan([] if quick else subjects)
        if not quick:
            _check_contents(plan, comparison, thread_count, progress or (lambda *_: None))
        for subject in subjects:
            findings = subject.findings
            findings.found = [_add_offset(finding, subject) for finding in findings.found]
    return _gather_result(logs, subjects, plan)


def _list_readings(source: Location, reading: Reading) -> list[Reading]:
    """Return one reading for each UQFF variant or GGUF of a folder, unless one was chosen."""
    if reading.variant is not None or not isinstance(source, str | os.PathLike):
        return [reading]
    folder, given_file = locate(resolve_sharded_name(source), mapped=False)
    with closing(folder):
        if given_file:
            return [reading]
        shard_sets = list_shard_sets(folder, Findings(collect=True))
    chosen = [shard_set for shard_set in shard_sets if shard_set.kind == "uqff"]
    if all(shard_set.kind == "gguf" for shard_set in shard_sets):
        chosen = shard_sets
    first_shards = [shard_set.names[0] for shard_set in chosen]
    if len(first_shards) < 2:
        return [reading]
    return [replace(reading, variant=name) for name in first_shards]


def _check_contents(
    plan: PayloadPlan, comparison: Comparison, threads: int, progress: Progress
) -> None:
    """Run the checks that read more than headers, and which `quick` therefore leaves out."""
    if plan.subjects:
        # All shard sets share the same side files, of which more is asked beside UQFF 1.x.
        _check_side_files(min(plan.subjects, key=lambda subject: subject.model.has_records))
    total = plan.nbytes + comparison.nbytes
    check_payloads(plan, threads, lambda done: progress(done, total))
    comparison.check_values(
        plan.list_undecodable_types(), threads, lambda done: progress(plan.nbytes + done, total)
    )
    progress(total, total)


def _check_side_files(subject: Subject) -> None:
    """Read the side files, since a tokenizer that is cut short stops every runtime.

    Reading a side file checks its syntax. A fault that is found twice is listed once.
    """
    with subject.findings.guard():
        for name, read in subject.model.assets().items():
            if name.endswith(".safetensors"):
                continue  # This is a module of an embedding model, which reading does not check.
            with subject.findings.guard():
                read()
        check_runtime_side_files(subject)


def _add_offset(finding: Finding, subject: Subject) -> Finding:
    """Place a finding that is about a tensor as a whole at the start of that tensor's payload."""
    if finding.offset is not None or finding.tensor is None:
        return finding
    view = subject.model.views.get(finding.tensor)
    start = view.locate_value(0) if view is not None and view.size else None
    if start is None or start.file != finding.file:
        return finding
    return replace(finding, offset=start.offset)


def _gather_result(
    logs: Sequence[Findings], subjects: Sequence[Subject], plan: PayloadPlan
) -> VerifyResult:
    # Shard sets share their residual, config and report, and so the findings about those.
    distinct = dict.fromkeys(finding for log in logs for finding in log.found)
    errors_first = sorted(distinct, key=lambda finding: finding.severity != "error")
    models = [subject.model for subject in subjects]
    paths = dict.fromkeys(file.path for model in models for file in model.files)
    tensors = {(view.file, name) for model in models for name, view in model.views.items()}
    return VerifyResult(
        ok=not any(finding.severity == "error" for finding in errors_first),
        findings=tuple(sum_up(errors_first)),
        files=tuple(paths),
        tensors=len(tensors),
        payload_nbytes=plan.nbytes,
        digests=len(plan.digests),
    )

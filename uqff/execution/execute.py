"""Runs a recipe. Every job that writes a model goes through the same steps here.

1. Lock the staging folder beside the output, and plan the files.
2. Refuse early if a file is in the way or the disk is too small.
3. Fill the files in the staging folder, going on from an interrupted run of the same job.
4. Check that no input has changed meanwhile, that the staged files are still this job's, and that
   the folder can still take them. Then publish them together.

A job that fails leaves the output as it was. Its staged work is kept for the next run, unless
the fault lies in the input. The `cluster` module is imported only by jobs that ask for Ray.
"""

import contextlib
import errno
import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from uqff.core.plan import OutputFile, Outputs
from uqff.errors import ArgumentError, UqffError, collect_faults, refuse_faults, warn_of_fault
from uqff.execution.fill import fill
from uqff.execution.recipe import Inputs, R, Recipe, compute_fingerprint, name_staged_file
from uqff.execution.reuse import FilledFiles
from uqff.execution.source_watch import SourceWatch
from uqff.execution.workers import Progress, choose_thread_count
from uqff.storage import disk
from uqff.storage.staging import SUFFIX, Staging

log = logging.getLogger("uqff")

_USUAL_FILE = "model.safetensors"
_MIN_REMOTE_THREADS = 8  # With a remote input, each spends much of its time waiting for answers.
_STAT_BLOCK_NBYTES = 512  # The unit of `st_blocks`.
_URL_AS_PATH = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # `Path` makes one slash of a URL's two.


@dataclass(frozen=True, slots=True)
class Running:
    """How a job is run. None of this changes the bytes that it writes.

    Attributes:
        threads: How many threads to use. The default is one for each core.
        progress: Is told the bytes done and the bytes in all.
        dry_run: Whether to plan only, and write nothing.
        ray: The address of a Ray cluster on which to fill the files.
        strict: Whether to refuse a job whose output would not run, or would be wrong.
    """

    threads: int | None = None
    progress: Progress | None = None
    dry_run: bool = False
    ray: str | None = None
    strict: bool = False


def execute(recipe: Recipe[R], running: Running) -> R:
    """Plan a job and write its files.

    Args:
        recipe: What to do.
        running: How to do it.

    Returns:
        The result that the recipe's `plan` gave.

    Raises:
        ArgumentError: The output is a URL, or a field of `running` is impossible.
        UqffError: An input is faulty, or changed while the job ran.
        OSError: A file is in the way, another job is writing there, or reading or writing failed.
    """
    _check_arguments(recipe, running)
    if running.dry_run:
        with Inputs() as inputs, refuse_faults(running.strict):
            _, result = recipe.plan(inputs)
            return result

    with contextlib.ExitStack() as stack:
        stage = stack.enter_context(_make_staging(recipe.folder, recipe.file))
        inputs = stack.enter_context(Inputs())
        folder_state = _describe_folder(recipe)
        with refuse_faults(running.strict):
            outputs, result = recipe.plan(inputs)
        # Another job may have been given this very file as its output, and would lock only that.
        if recipe.file is None and any(file.name.startswith(_USUAL_FILE) for file in outputs.files):
            stack.enter_context(_make_staging(recipe.folder, _USUAL_FILE))
        _write_outputs(recipe, running, stage, inputs, outputs, folder_state)
        return result


def _check_arguments(recipe: Recipe[R], running: Running) -> None:
    choose_thread_count(running.threads)  # It refuses a count below 1.
    if _URL_AS_PATH.match(recipe.output.as_posix()):
        raise ArgumentError(
            "the output must be a local or mounted path, not a URL; upload it afterwards"
        )
    if running.ray is not None:
        from uqff.execution.cluster import check_address

        check_address(running.ray)


def _make_staging(folder: Path, file: str | None) -> Staging:
    stage = Staging(folder, file)
    # A mistyped or interrupted command must not cost hours of an earlier command's work.
    stage.keep = True
    return stage


def _write_outputs(
    recipe: Recipe[R],
    running: Running,
    stage: Staging,
    inputs: Inputs,
    outputs: Outputs,
    folder_state: object,
) -> None:
    if running.ray is not None:
        from uqff.execution.cluster import check_portable

        check_portable(inputs)
    fingerprint = compute_fingerprint(recipe, inputs)
    if fingerprint is not None and fingerprint == stage.finished:
        log.info("An interrupted run had written everything; its renames are now finished.")
        return
    if not recipe.force:
        _check_nothing_in_the_way(outputs, recipe.folder)

    resumable = fingerprint is not None
    _adopt_earlier_work(stage, fingerprint)
    _log_unversioned_input(inputs)
    stage.keep = resumable
    job_id = fingerprint or os.urandom(32).hex()
    files = {stage.path / name_staged_file(file, job_id): file for file in outputs.files}
    try:
        _check_free_space(files, stage)
        with _check_source(running, stage, inputs, outputs):
            _fill_files(recipe, running, stage, inputs, files, job_id=job_id, resumable=resumable)
        stage.check_ours()
        for path, file in files.items():
            disk.check_holds(path, file.nbytes)
        if _describe_folder(recipe) != folder_state:  # Hours may have passed since planning.
            outputs = _plan_again(recipe, outputs, job_id)
        inputs.close()  # The output may replace the source, and Windows replaces no open file.
        moves = {path.name: file.name for path, file in files.items()}
        stage.publish(moves, outputs.stale, fingerprint)
    except BaseException as error:
        if stage.keep and stage.has_work:
            error.add_note(
                f"Run the same command to resume, or remove {stage.path} to drop the staged files."
            )
        raise


@contextlib.contextmanager
def _check_source(
    running: Running, stage: Staging, inputs: Inputs, outputs: Outputs
) -> Iterator[None]:
    """Tell of the faults of a source that a `with` block reads, and refuse one that changes."""

    def tell_faults() -> None:
        with refuse_faults(running.strict):
            for message in outputs.find_faults(running.strict):
                warn_of_fault(message)

    # A local source is examined first, so that a strict job is refused before it does any work. A
    # remote one is examined last, when the samples for the fingerprint have been fetched anyway.
    is_remote = any(source.is_remote for source in inputs.sources)
    try:
        watch = SourceWatch(inputs.sources)
        try:
            if not is_remote:
                tell_faults()
            with refuse_faults(running.strict):
                yield
            if is_remote:
                tell_faults()
        except UqffError:
            watch.check_local()  # If a file has changed, that is the cause of whatever else failed.
            raise
        watch.check()
    except UqffError:
        stage.keep = False  # The same input would fail in the same way.
        raise


def _describe_folder(recipe: Recipe[R]) -> object:
    """Return something that changes when a file in the output's folder comes, goes or changes."""
    states = {}
    with contextlib.suppress(PermissionError), os.scandir(recipe.folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if not entry.name.endswith(SUFFIX):
                    status = entry.stat(follow_symlinks=False)
                    states[entry.name] = status.st_size, status.st_mtime_ns
    return states


def _plan_again(recipe: Recipe[R], outputs: Outputs, job_id: str) -> Outputs:
    """Return the plan for the folder as it is now, or raise if the staged files do not fit that."""
    if not recipe.force:
        _check_nothing_in_the_way(outputs, recipe.folder)
    if outputs.replan is None:
        return outputs
    with collect_faults():  # They have been told already.
        now = outputs.replan()
    staged, needed = (
        [name_staged_file(file, job_id) for file in plan.files] for plan in (outputs, now)
    )
    if staged != needed:
        message = "its files have changed while the job ran, so nothing is published"
        raise OSError(errno.EAGAIN, message, str(recipe.folder))
    if not recipe.force:
        _check_nothing_in_the_way(now, recipe.folder)
    return now


def _check_nothing_in_the_way(outputs: Outputs, folder: Path) -> None:
    """Raise if publishing would replace or remove a file that only `force` may."""
    to_write = [file.name for file in outputs.files if not file.is_at(folder / file.name)]
    for name in (*to_write, *outputs.stale):
        path = folder / name
        if name not in outputs.amended and os.path.lexists(path):
            message = "it exists; --force (force=True) replaces it"
            raise FileExistsError(errno.EEXIST, message, str(path))


def _adopt_earlier_work(stage: Staging, fingerprint: str | None) -> None:
    """Keep the staged files if they are this job's, drop them if not, and tell the user which."""
    had_work = stage.has_work
    is_same_job = stage.adopt(fingerprint)
    if had_work and is_same_job:
        log.info("Resuming from the files staged in %s.", stage.path)
    elif had_work:
        log.info(
            "The input or the options differ from the interrupted run's, so this one starts afresh."
        )


def _log_unversioned_input(inputs: Inputs) -> None:
    for source in inputs.sources:
        if source.is_remote and source.identity is None:
            log.info(
                "The server gives %s no version, so this run cannot resume, and may miss a change.",
                source.name,
            )
            return


def _check_free_space(files: Mapping[Path, OutputFile], stage: Staging) -> None:
    needed = sum(max(0, file.nbytes - _measure_on_disk(path)) for path, file in files.items())
    usage = shutil.disk_usage(stage.path)
    if usage.total and needed > usage.free:  # Some network file systems report no sizes at all.
        message = f"the output needs {needed:,} more bytes, and the disk has {usage.free:,} free"
        raise OSError(errno.ENOSPC, message, str(stage.folder))


def _measure_on_disk(path: Path) -> int:
    """Return the space that a staged file takes so far. Its unwritten ranges take none."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return 0
    # Windows has no `st_blocks`.
    block_count: int = getattr(status, "st_blocks", status.st_size // _STAT_BLOCK_NBYTES)
    return block_count * _STAT_BLOCK_NBYTES


def _fill_files(
    recipe: Recipe[R],
    running: Running,
    stage: Staging,
    inputs: Inputs,
    files: Mapping[Path, OutputFile],
    *,
    job_id: str,
    resumable: bool,
) -> None:
    """Fill every staged file. With Ray, only those without weights are filled in this process."""
    total_nbytes = sum(file.nbytes for file in files.values())
    finished_nbytes = 0

    def report(current_nbytes: int) -> None:
        if running.progress:
            running.progress(finished_nbytes + current_nbytes, total_nbytes)

    report(0)
    local_files = dict(files)
    weight_files = {path: file for path, file in files.items() if file.placements}
    if running.ray is not None and weight_files:
        from uqff.execution.cluster import fill_on_cluster

        fill_on_cluster(
            running.ray,
            recipe,
            inputs,
            weight_files,
            job_id=job_id,
            threads=running.threads,
            resumable=resumable,
            report=report,
        )
        for path in weight_files:
            finished_nbytes += local_files.pop(path).nbytes

    threads = choose_thread_count(running.threads)
    if running.threads is None and any(source.is_remote for source in inputs.sources):
        threads = max(threads, _MIN_REMOTE_THREADS)
    with FilledFiles() as filled:
        for path, file in local_files.items():
            stage.check_ours()
            fill(filled.reuse_in(file), path, threads=threads, resumable=resumable, report=report)
            filled.add(file, path)
            finished_nbytes += file.nbytes

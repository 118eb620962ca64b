"""Running a recipe: plan, fill in the staging folder, publish."""

import contextlib
import errno
import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from uqff.core.plan import OutputFile, Outputs
from uqff.errors import ArgumentError, UqffError
from uqff.execution.fill import fill
from uqff.execution.recipe import Inputs, R, Recipe, compute_fingerprint, name_staged_file
from uqff.execution.workers import Progress, choose_thread_count
from uqff.storage.staging import Staging

log = logging.getLogger("uqff")

_USUAL_FILE = "model.safetensors"
_REMOTE_THREADS = 8  # at least, since each spends much of its time waiting for an answer


@dataclass(frozen=True, slots=True)
class Running:
    """How a job is run. None of it changes the bytes."""

    threads: int | None = None
    progress: Progress | None = None
    dry_run: bool = False
    ray: str | None = None


def _is_there(file: OutputFile, path: Path) -> bool:
    """Whether a small file of constants exists with the very bytes that we would write."""
    if (
        file.placements
        or len(file.constants) != 1
        or not path.is_file()
        or path.stat().st_size != file.nbytes
    ):
        return False
    return file.constants[0] == (0, path.read_bytes())


def _check_replaceable(outputs: Outputs, folder: Path) -> None:
    clashes = [file.name for file in outputs.files if not _is_there(file, folder / file.name)]
    for name in (*clashes, *outputs.stale):
        if name not in outputs.amended and os.path.lexists(folder / name):
            raise FileExistsError(
                errno.EEXIST, "it exists; --force (force=True) replaces it", str(folder / name)
            )


def _unallocated(path: Path, nbytes: int) -> int:
    try:
        status = path.stat()
    except FileNotFoundError:
        return nbytes
    return max(0, nbytes - getattr(status, "st_blocks", status.st_size // 512) * 512)


def _check_space(files: Mapping[Path, OutputFile], stage: Staging) -> None:
    needed, usage = (
        sum(_unallocated(path, file.nbytes) for path, file in files.items()),
        shutil.disk_usage(stage.path),
    )
    if usage.total and needed > usage.free:  # some network file systems report no sizes at all
        message = f"the output needs {needed:,} more bytes, and the disk has {usage.free:,} free"
        raise OSError(errno.ENOSPC, message, str(stage.folder))


def _fill_all(
    recipe: Recipe[R],
    inputs: Inputs,
    files: Mapping[Path, OutputFile],
    running: Running,
    mark: str,
    resumable: bool,
) -> None:
    total, before = sum(file.nbytes for file in files.values()), 0
    progress: Callable[[int, int], object] = running.progress or (lambda *_: None)

    def report(done: int) -> None:
        progress(before + done, total)

    report(0)
    sent = {
        path: file for path, file in files.items() if file.placements and running.ray is not None
    }
    if sent and running.ray is not None:
        from uqff.execution.cluster import fill_on_cluster

        fill_on_cluster(
            running.ray,
            recipe,
            inputs,
            sent,
            mark=mark,
            threads=running.threads,
            resumable=resumable,
            report=report,
        )
        before = sum(file.nbytes for file in sent.values())
    threads = choose_thread_count(running.threads)
    if running.threads is None and any(source.is_remote for source in inputs.sources):
        threads = max(threads, _REMOTE_THREADS)
    for path, file in files.items():
        if path not in sent:
            fill(file, path, threads=threads, resumable=resumable, report=report)
            before += file.nbytes


def _adopt(stage: Staging, mark: str | None, inputs: Inputs) -> None:
    had_work = stage.has_work
    if stage.adopt(mark) and had_work:
        log.info("Resuming from the files staged in %s.", stage.path)
    elif had_work:
        log.info(
            "The input or the options differ from the interrupted run's, so this one starts afresh."
        )
    if unknown := next(
        (source for source in inputs.sources if source.is_remote and source.identity is None), None
    ):
        log.info(
            "The server gives %s no version, so this run cannot resume, and may miss a change.",
            unknown.name,
        )
    stage.keep = mark is not None


def _keeping(folder: Path, file: str | None) -> Staging:
    stage = Staging(folder, file)
    stage.keep = (
        True  # a mistyped or interrupted command must not cost hours of an earlier one's work
    )
    return stage


def _write(
    recipe: Recipe[R], running: Running, stage: Staging, inputs: Inputs, outputs: Outputs
) -> None:
    if running.ray is not None:
        from uqff.execution.cluster import check_portable

        check_portable(inputs)
    mark = compute_fingerprint(recipe, inputs)
    if mark is not None and mark == stage.finished:
        log.info("An interrupted run had written everything; its renames are now finished.")
        return
    if not recipe.force:
        _check_replaceable(outputs, recipe.folder)
    _adopt(stage, mark, inputs)
    salt = mark or secrets.token_hex()
    files = {stage.path / name_staged_file(file, salt): file for file in outputs.files}
    try:
        _check_space(files, stage)
        _fill_all(recipe, inputs, files, running, salt, resumable=stage.keep)
        for source in inputs.sources:
            source.check_unchanged()
        if not recipe.force:  # hours may have passed
            _check_replaceable(outputs, recipe.folder)
        stage.publish({path.name: file.name for path, file in files.items()}, outputs.stale, mark)
    except UqffError:
        stage.keep = False  # the same input would fail the same way
        raise
    except BaseException as error:
        if stage.keep and stage.has_work:
            error.add_note(
                f"Run the same command to resume, or remove {stage.path} to drop the staged files."
            )
        raise


def execute(recipe: Recipe[R], running: Running) -> R:
    choose_thread_count(running.threads)
    if re.match(
        r"[A-Za-z][A-Za-z0-9+.-]+:/", recipe.output.as_posix()
    ):  # a `Path` has made one slash of the two
        raise ArgumentError(
            "the output must be a local or mounted path, not a URL; upload it afterwards"
        )
    if running.ray is not None:
        from uqff.execution.cluster import check_address

        check_address(running.ray)
    if running.dry_run:
        with Inputs() as inputs:
            return recipe.plan(inputs)[1]
    with (
        _keeping(recipe.folder, recipe.file) as stage,
        Inputs() as inputs,
        contextlib.ExitStack() as locks,
    ):
        outputs, result = recipe.plan(inputs)
        if recipe.file is None and any(file.name.startswith(_USUAL_FILE) for file in outputs.files):
            locks.enter_context(
                _keeping(recipe.folder, _USUAL_FILE)
            )  # another job may name that file itself
        _write(recipe, running, stage, inputs, outputs)
        return result

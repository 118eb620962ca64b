"""Running a recipe: plan, fill in the staging folder, publish."""

import errno
import hashlib
import logging
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from uqff.core.plan import OutputFile
from uqff.errors import UqffError
from uqff.jobs.fill import fill
from uqff.jobs.plan import Inputs, Outputs, R, Recipe, fingerprint
from uqff.jobs.workers import Progress, thread_count
from uqff.storage.staging import Staging

log = logging.getLogger("uqff")


@dataclass(frozen=True, slots=True)
class Running:
    """How a job is run. None of it changes the bytes."""

    threads: int | None = None
    progress: Progress | None = None
    dry_run: bool = False
    ray: str | None = None


def staged_name(file: OutputFile) -> str:
    """A name that no program takes for a model, and that does not depend on the plan's other files."""
    return hashlib.sha256(os.fsencode(file.name)).hexdigest()[:16] + ".part"


def _is_there(file: OutputFile, path: Path) -> bool:
    """Whether a small file of constants exists with the very bytes that we would write."""
    if file.placements or len(file.constants) != 1 or not path.is_file() or path.stat().st_size != file.nbytes:
        return False
    return file.constants[0] == (0, path.read_bytes())


def _check_replaceable(outputs: Outputs, folder: Path) -> None:
    clashes = [file.name for file in outputs.files if not _is_there(file, folder / file.name)]
    for name in (*clashes, *outputs.stale):
        if name not in outputs.amended and os.path.lexists(folder / name):
            raise FileExistsError(errno.EEXIST, "it exists; --force (force=True) replaces it", str(folder / name))


def _check_space(files: Sequence[OutputFile], stage: Staging) -> None:
    staged = sum(getattr(entry.stat(), "st_blocks", 0) * 512 for entry in os.scandir(stage.path))
    needed, usage = sum(file.nbytes for file in files) - staged, shutil.disk_usage(stage.path)
    if usage.total and needed > usage.free:  # some network file systems report no sizes at all
        message = f"the output needs {needed:,} more bytes, and the disk has {usage.free:,} free"
        raise OSError(errno.ENOSPC, message, str(stage.folder))


def _fill_here(files: Sequence[OutputFile], stage: Staging, running: Running, resumable: bool) -> None:
    total, before = sum(file.nbytes for file in files), 0

    def report(done: int) -> None:
        if running.progress is not None:
            running.progress(before + done, total)

    report(0)
    for file in files:
        path = stage.path / staged_name(file)
        fill(file, path, threads=thread_count(running.threads), resumable=resumable, report=report)
        before += file.nbytes


def execute(recipe: Recipe[R], running: Running) -> R:
    thread_count(running.threads)
    if running.dry_run:
        with Inputs() as inputs:
            return recipe.plan(inputs)[1]
    with Staging(recipe.folder, recipe.file) as stage, Inputs() as inputs:
        stage.keep = stage.has_work  # a mistyped command must not cost hours of an earlier one's work
        outputs, result = recipe.plan(inputs)
        mark = fingerprint(recipe, inputs)
        if mark is not None and mark == stage.finished:
            log.info("An interrupted run had written everything; its renames are now finished.")
            return result
        if not recipe.force:
            _check_replaceable(outputs, recipe.folder)
        had_work = stage.has_work
        if stage.adopt(mark):
            log.info("Resuming from the files staged in %s.", stage.path)
        elif had_work:
            log.info("The input or the options differ from the interrupted run's, so this one starts afresh.")
        stage.keep = stage.has_work
        _check_space(outputs.files, stage)
        stage.keep = mark is not None
        try:
            _fill_here(outputs.files, stage, running, resumable=stage.keep)
            for source in inputs.sources:
                source.check_unchanged()
            stage.publish({staged_name(file): file.name for file in outputs.files}, outputs.stale, mark)
        except UqffError:
            stage.keep = False  # the same input would fail the same way
            raise
        except BaseException as error:
            if stage.keep:
                error.add_note(f"Run the same command to resume, or remove {stage.path} to drop the staged files.")
            raise
        return result

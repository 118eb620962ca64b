"""What a Ray worker does for a job: it plans the job again, and fills whole files of it.

No weights and no plans travel over Ray, only the recipe. So a worker must see the same inputs
and the same staging folder as the *driver*, which is the process that began the job. It checks
both before it writes.
"""

import contextlib
import errno
import os
import pickle
import socket
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from uqff.core.plan import OutputFile, Outputs
from uqff.errors import InvalidError, collect_faults
from uqff.execution.fill import fill
from uqff.execution.recipe import Inputs, Recipe, name_staged_file
from uqff.storage.process import start_thread

TaskResult: TypeAlias = tuple[str, str, Exception | list[str]]
"""The ID of a task's node, that node's host name, and the task's error or else its faults."""

_ADVICE = "put the source and the output on storage that every node has at the same path"
_POLL_SECONDS = 1

# Ray gives one worker many of a job's tasks in turn, and planning reads the header of every shard.
# So a worker keeps its plan while the run lasts, under that run's witness.
_PLANS: dict[Path, tuple[Inputs, Outputs]] = {}


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterJob:
    """All that a task needs to know, apart from which file is its own.

    Attributes:
        recipe: The job's arguments.
        working_folder: The driver's working folder, if any of the job's paths is relative.
        pins: The driver's `Inputs.pins`.
        identities: What `list_identities` gave for the driver's inputs.
        witness: A file in the staging folder that exists only while this run does. A worker that
            sees it knows that it shares that folder with the driver.
        job_id: What the names of the staged files are derived from.
        threads: How many threads each task uses.
        resumable: Whether the tasks keep journals.
    """

    recipe: Recipe[Any]
    working_folder: str | None
    pins: Mapping[str, str]
    identities: list[tuple[str, str | None]]
    witness: Path
    job_id: str
    threads: int
    resumable: bool

    def fill_file(self, staged_name: str) -> list[str]:
        """Fill one staged file, and return the faults that this found."""
        staging_folder = self.witness.parent
        if not self.witness.exists():
            message = f"it is not shared; {_ADVICE}"
            raise FileNotFoundError(errno.ENOENT, message, str(staging_folder.parent))
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(contextlib.chdir(self.working_folder or os.curdir))
                inputs, outputs = _PLANS.get(self.witness) or self._plan()
            except FileNotFoundError as error:
                message = f"{error.strerror}; {_ADVICE}"
                raise FileNotFoundError(errno.ENOENT, message, error.filename) from None
            return self._fill(inputs, self._find_file(outputs, staged_name), staged_name)

    def _fill(self, inputs: Inputs, file: OutputFile, staged_name: str) -> list[str]:
        path = self.witness.with_name(staged_name)
        with collect_faults() as faults:
            fill(file, path, threads=self.threads, resumable=self.resumable)
        # Checking a remote file may take a request, and the driver checks them all at the end.
        used = {span.source for view in file.placements for span in view.payloads()}
        for source in inputs.sources:
            if source in used or not source.is_remote:
                source.check_unchanged()
        return faults

    def _plan(self) -> tuple[Inputs, Outputs]:
        """Plan the job, and keep its inputs open for this worker's next tasks."""
        with contextlib.ExitStack() as cleanup:
            inputs = cleanup.enter_context(Inputs(self.pins))
            with warnings.catch_warnings(action="ignore"):  # The driver has given them already.
                outputs, _ = self.recipe.plan(inputs)
            self._check_same_inputs(inputs)
            _PLANS[self.witness] = inputs, outputs
            start_thread(partial(self._forget_plan_after_run, cleanup.pop_all()))
        return inputs, outputs

    def _forget_plan_after_run(self, cleanup: contextlib.ExitStack) -> None:
        with cleanup:
            while os.path.exists(self.witness):
                time.sleep(_POLL_SECONDS)
            del _PLANS[self.witness]

    def _check_same_inputs(self, inputs: Inputs) -> None:
        differing = set(list_identities(inputs)) ^ set(self.identities)
        if differing:
            message = f"the file has changed, or the worker sees another than the driver; {_ADVICE}"
            raise InvalidError("source-stable", message, file=min(name for name, _ in differing))

    def _find_file(self, outputs: Outputs, staged_name: str) -> OutputFile:
        for file in outputs.files:
            if name_staged_file(file, self.job_id) == staged_name:
                return file
        message = "the worker plans other files than the driver; install the same packages"
        raise OSError(errno.EIO, message)


def list_identities(inputs: Inputs) -> list[tuple[str, str | None]]:
    """List each input file's name, with an identity that is the same on every machine."""
    return [(source.name, source.shared_identity) for source in inputs.sources]


def make_task_function() -> Callable[[str, bytes, str], TaskResult]:
    """Return the function that Ray runs for each file.

    Ray sends a nested function by value. So it runs, and can say what is wrong, even on a node
    that lacks this package. For that it must use nothing of ours before it has checked the
    version, which is why the job arrives as a pickle.
    """

    def uqff_fill(driver_version: str, pickled_job: bytes, staged_name: str) -> TaskResult:
        import ray

        node = ray.get_runtime_context().get_node_id()
        host = socket.gethostname()
        try:
            from uqff._version import __version__

            installed = f"uqff {__version__}"
        except ImportError:
            installed = "no uqff"
        if installed != f"uqff {driver_version}":
            mismatch = f"a worker has {installed}, and the driver {driver_version}"
            return node, host, OSError(f"{mismatch}; install that on every node")
        try:
            return node, host, pickle.loads(pickled_job).fill_file(staged_name)
        except Exception as error:
            # If it were raised, Ray would wrap it in a class and a message of its own.
            return node, host, error

    return uqff_fill

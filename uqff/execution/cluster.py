"""Has a Ray cluster fill a job's files, with one task for each file.

This is the side of the *driver*, the process that began the job. It joins a cluster that is
running already, and never starts one. The workers' side is in `cluster_task`.
"""

import contextlib
import errno
import logging
import os
import pickle
import re
import secrets
import socket
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from uqff._version import __version__
from uqff.core.plan import OutputFile
from uqff.errors import ArgumentError, warn_of_fault
from uqff.execution.cluster_task import ClusterJob, list_identities, make_task_function
from uqff.execution.recipe import Inputs, Recipe
from uqff.extras import require
from uqff.storage import disk
from uqff.storage.folder import is_url

log = logging.getLogger("uqff")

RETRIES = 5
"""How often Ray starts a task again after its worker or node is lost."""

_DEFAULT_THREADS = 8
_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.25
_CANCEL_SECONDS = 5
_MAX_CAUSE_LENGTH = 300
_MAX_PORT = 65535
_ADDRESS = re.compile(
    r"(?:ray://)?(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})"
)


def check_address(address: str) -> None:
    """Refuse an address that does not name a running cluster.

    Given "local", "local://" and others like them, `ray.init` would start a new one.
    """
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or "auto"  # Ray itself looks there first.
    if address == "auto":
        return
    match = _ADDRESS.fullmatch(address)
    if match is None or int(match["port"]) > _MAX_PORT:
        raise ArgumentError(
            "--ray (ray=) takes a running cluster, as HOST:PORT, ray://HOST:PORT or auto, "
            f"not {address!r}"
        )


def check_portable(inputs: Inputs) -> None:
    """Refuse inputs that exist only in this process."""
    if None in inputs.locations:
        raise ArgumentError(
            "Ray's workers open the inputs themselves, so give paths or URLs, "
            "not bytes or file objects, open checkpoints or tensors in memory"
        )


def fill_on_cluster(
    address: str,
    recipe: Recipe[Any],
    inputs: Inputs,
    files: Mapping[Path, OutputFile],
    *,
    job_id: str,
    threads: int | None,
    resumable: bool,
    report: Callable[[int], object],
) -> None:
    """Make staged files whole on a cluster. If one task fails, the others are cancelled.

    Args:
        address: The cluster's address, which has passed `check_address`.
        recipe: The job's arguments.
        inputs: What the driver opened to plan the job.
        files: The plan of each file, by its path in the staging folder.
        job_id: What the names of the staged files were derived from.
        threads: How many threads each task uses, or None to go by the sizes of the nodes.
        resumable: Whether the tasks keep journals.
        report: Is told now and then how many bytes the finished files have.
    """
    staging_folder = next(iter(files)).absolute().parent
    witness = staging_folder / f"run-{secrets.token_hex(8)}"
    pending: dict[Any, OutputFile] = {}  # The file of each unfinished task, by Ray's handle for it.
    with _connect(address) as ray:
        try:
            disk.write_file(witness, b"")
            job = ClusterJob(
                recipe=recipe,
                working_folder=_find_working_folder(recipe, inputs),
                pins=inputs.pins,
                identities=list_identities(inputs),
                witness=witness,
                job_id=job_id,
                threads=_choose_task_threads(ray, threads),
                resumable=resumable,
            )
            make_remote = ray.remote(
                num_cpus=job.threads, max_retries=RETRIES, scheduling_strategy="SPREAD"
            )
            remote_function = make_remote(make_task_function())
            pickled_job = pickle.dumps(job)
            # The largest files go first, so that no long task starts last.
            for path in sorted(files, key=lambda path: files[path].nbytes, reverse=True):
                task = remote_function.remote(__version__, pickled_job, path.name)
                pending[task] = files[path]
            _wait_for_tasks(ray, pending, report)
        finally:
            witness.unlink(missing_ok=True)
            _cancel_tasks(ray, list(pending))


@contextlib.contextmanager
def _connect(address: str) -> Iterator[Any]:
    """Join the cluster for the length of a `with` block, and yield the `ray` module."""
    ray = require("ray", "ray", "running on a cluster")
    if ray.is_initialized():  # This is the caller's connection, and not ours to end.
        yield ray
        return
    try:
        _check_reachable(address)
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError) as error:  # The last is for a malformed host name.
        cause = getattr(error, "strerror", None) or _join_lines(error)
        message = f"no Ray cluster can be joined here ({cause})"
        raise ConnectionError(errno.EIO, message, address) from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Raise if nothing listens at an address. Ray itself would keep trying for minutes."""
    match = _ADDRESS.fullmatch(address)
    if match is not None:
        host = match["ipv6"] or match["host"]
        socket.create_connection((host, int(match["port"])), timeout=_CONNECT_SECONDS).close()


def _choose_task_threads(ray: Any, threads: int | None) -> int:
    """Choose a task's thread count. One that wants more cores than any node has waits for ever."""
    core_counts = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    usable_counts = [count for count in core_counts if count]
    if not usable_counts:
        log.info("The cluster has no processors for tasks yet; waiting for a node to join.")
        return threads or 1
    if threads:
        return min(threads, max(usable_counts))
    return min(_DEFAULT_THREADS, *usable_counts)  # Even the smallest node can then take part.


def _find_working_folder(recipe: Recipe[Any], inputs: Inputs) -> str | None:
    """Return our working folder if the workers need it, as they do when a path is relative."""
    input_paths = [given for given in inputs.locations if given is not None and not is_url(given)]
    if all(os.path.isabs(path) for path in (str(recipe.output), *input_paths)):
        return None
    return os.getcwd()


def _wait_for_tasks(
    ray: Any, pending: dict[Any, OutputFile], report: Callable[[int], object]
) -> None:
    """Wait for all tasks, and take each out of `pending` as it ends."""
    file_count = len(pending)
    done_nbytes = 0
    nodes = set()
    while pending:
        ended, _ = ray.wait(list(pending), timeout=_POLL_SECONDS)
        for task in ended:
            file = pending.pop(task)
            nodes.add(_collect_result(ray, task, file))
            done_nbytes += file.nbytes
        report(done_nbytes)
    log.info("Ray filled %s on %s.", _pluralize(file_count, "file"), _pluralize(len(nodes), "node"))


def _collect_result(ray: Any, task: Any, file: OutputFile) -> str:
    """Raise a finished task's error or give its warnings here, and return the ID of its node."""
    try:
        node, host, outcome = ray.get(task)
    except ray.exceptions.RayError as error:
        cause = _join_lines(error)[:_MAX_CAUSE_LENGTH]
        message = f"Ray gave up its task ({type(error).__name__}: {cause})"
        raise OSError(errno.EIO, message, file.name) from None
    if isinstance(outcome, Exception):
        outcome.add_note(f"This happened on the Ray worker {host}.")
        raise outcome
    for message in outcome:
        warn_of_fault(message)
    return str(node)


def _cancel_tasks(ray: Any, tasks: list[Any]) -> None:
    if tasks:
        with contextlib.suppress(Exception):  # The cluster itself may be what has failed.
            for task in tasks:
                ray.cancel(task, force=True)
            ray.wait(tasks, num_returns=len(tasks), timeout=_CANCEL_SECONDS)


def _join_lines(error: Exception) -> str:
    return " ".join(str(error).split())


def _pluralize(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"

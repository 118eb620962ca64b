"""Filling a job's files on a Ray cluster. Only the recipe travels: each task plans anew and fills one whole file."""

import contextlib
import dataclasses
import errno
import logging
import os
import pickle
import re
import secrets
import socket
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from uqff._version import __version__
from uqff.core.plan import OutputFile
from uqff.errors import ArgumentError, InvalidError, UqffWarning, warn
from uqff.execution.fill import fill
from uqff.execution.recipe import Inputs, Recipe, name_staged_file
from uqff.extras import require
from uqff.storage import disk
from uqff.storage.folder import is_url

log = logging.getLogger("uqff")

RETRIES = 5  # of a task whose worker or node is lost
_USUAL_THREADS = 8
_ADDRESS = re.compile(
    r"(?:ray://)?(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})"
)
_SHARE = "put the source and the output on storage that every node has at the same path"


def check_address(address: str) -> str:
    """Let through only what names a cluster: for "local", "local://" and others, `ray.init` starts one."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    match = _ADDRESS.fullmatch(address)
    if address != "auto" and (match is None or int(match["port"]) > 65535):
        raise ArgumentError(
            f"--ray (ray=) takes a running cluster, as HOST:PORT, ray://HOST:PORT or auto, not {address!r}"
        )
    return address


def check_portable(inputs: Inputs) -> None:
    if None in inputs.locations:
        raise ArgumentError(
            "Ray's workers open the inputs themselves, so give paths or URLs, not bytes or file objects"
        )


@dataclasses.dataclass(frozen=True, slots=True)
class Job:
    """All that a task needs beside its file's name."""

    recipe: Recipe[Any]
    directory: str | None  # the driver's, if any path is relative
    pins: Mapping[str, str]
    identities: list[tuple[str, str | None]]
    witness: Path  # a file in the staging folder that exists only while this run does
    mark: str
    threads: int
    resumable: bool

    def run(self, name: str) -> list[str]:
        """Fill one file, and return the warnings that this gave."""
        if not self.witness.exists():
            raise FileNotFoundError(
                errno.ENOENT, f"it is not shared; {_SHARE}", str(self.witness.parent.parent)
            )
        with contextlib.ExitStack() as held:
            held.enter_context(
                warnings.catch_warnings(action="ignore")
            )  # the driver has given them
            try:
                held.enter_context(contextlib.chdir(self.directory or os.curdir))
                inputs = held.enter_context(Inputs(self.pins))
                outputs, _ = self.recipe.plan(inputs)
            except FileNotFoundError as error:
                raise FileNotFoundError(
                    errno.ENOENT, f"{error.strerror}; {_SHARE}", error.filename
                ) from None
            if differing := set(_identities(inputs)) ^ set(self.identities):
                message = (
                    f"the file has changed, or the worker sees another than the driver; {_SHARE}"
                )
                raise InvalidError(
                    "source-stable", message, file=min(file for file, _ in differing)
                )
            file = next(
                (file for file in outputs.files if name_staged_file(file, self.mark) == name), None
            )
            if file is None:
                raise OSError(
                    errno.EIO,
                    "the worker plans other files than the driver; install the same packages",
                )
            with warnings.catch_warnings(
                record=True, action="always", category=UqffWarning
            ) as caught:
                fill(
                    file, self.witness.parent / name, threads=self.threads, resumable=self.resumable
                )
            for source in inputs.sources:
                source.check_unchanged()
        return [str(warning.message) for warning in caught]


def _identities(inputs: Inputs) -> list[tuple[str, str | None]]:
    return [(source.name, source.shared_identity) for source in inputs.sources]


def _task() -> Callable[[str, bytes, str], tuple[str, str, Exception | list[str]]]:
    """Ray sends a nested function by value. So it runs, and can say what is wrong, where this package is not."""

    def uqff_fill(version: str, job: bytes, name: str) -> tuple[str, str, Exception | list[str]]:
        import ray

        where = ray.get_runtime_context().get_node_id(), socket.gethostname()
        try:
            from uqff._version import __version__ as found
        except ImportError:
            found = None  # type: ignore[assignment]
        if found != version:
            has = "no uqff" if found is None else f"uqff {found}"
            return *where, OSError(
                f"a worker has {has}, and the driver {version}; install that on every node"
            )
        try:
            return *where, pickle.loads(job).run(name)
        except (
            Exception
        ) as error:  # returned, as Ray would wrap it in a class and a message of its own
            return *where, error

    return uqff_fill


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    ray = require("ray", "ray", "running on a cluster")
    if ray.is_initialized():  # the caller's connection, which is not ours to end
        yield ray
        return
    try:
        if match := _ADDRESS.fullmatch(address):  # Ray itself tries a dead address for minutes
            socket.create_connection(
                (match["ipv6"] or match["host"], int(match["port"])), timeout=10
            ).close()
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise ConnectionError(
            errno.EIO, f"no Ray cluster can be joined here ({cause})", address
        ) from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _thread_count(ray: Any, threads: int | None) -> int:
    """A task that asks for more processors than any node has would wait for ever."""
    sizes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    if not any(sizes):
        log.info("The cluster has no processors for tasks yet; waiting for a node to join.")
        return threads or 1
    return min(threads, max(sizes)) if threads else min(_USUAL_THREADS, *filter(None, sizes))


def _directory(recipe: Recipe[Any], inputs: Inputs) -> str | None:
    paths = [
        str(recipe.output),
        *(given for given in inputs.locations if given is not None and not is_url(given)),
    ]
    return None if all(map(os.path.isabs, paths)) else os.getcwd()


def _gather(ray: Any, pending: dict[Any, OutputFile], report: Callable[[int], object]) -> None:
    count, done, nodes = len(pending), 0, set()
    while pending:
        for task in ray.wait(list(pending), timeout=0.25)[0]:
            file = pending.pop(task)
            try:
                node, host, outcome = ray.get(task)
            except ray.exceptions.RayError as lost:
                cause = " ".join(str(lost).split())[:300]
                raise OSError(
                    errno.EIO, f"Ray gave up its task ({type(lost).__name__}: {cause})", file.name
                ) from None
            if isinstance(outcome, Exception):
                outcome.add_note(f"This happened on the Ray worker {host}.")
                raise outcome
            for message in outcome:
                warn(message)
            done += file.nbytes
            nodes.add(node)
        report(done)
    log.info(
        "Ray filled %d file%s on %d node%s.",
        count,
        "s" * (count != 1),
        len(nodes),
        "s" * (len(nodes) != 1),
    )


def fill_on_cluster(
    address: str,
    recipe: Recipe[Any],
    inputs: Inputs,
    files: Mapping[Path, OutputFile],
    *,
    mark: str,
    threads: int | None,
    resumable: bool,
    report: Callable[[int], object],
) -> None:
    """Make the staged `files` whole. `report` is told the bytes of those that are."""
    witness = next(iter(files)).absolute().with_name(f"run-{secrets.token_hex(8)}")
    pending: dict[Any, OutputFile] = {}
    with _connected(address) as ray:
        try:
            disk.write_file(witness, b"")
            threads, directory = _thread_count(ray, threads), _directory(recipe, inputs)
            job = Job(
                recipe,
                directory,
                inputs.pins,
                _identities(inputs),
                witness,
                mark,
                threads,
                resumable,
            )
            task = ray.remote(num_cpus=threads, max_retries=RETRIES, scheduling_strategy="SPREAD")(
                _task()
            )
            sent = pickle.dumps(job)
            for path, file in sorted(
                files.items(), key=lambda item: -item[1].nbytes
            ):  # no long task starts last
                pending[task.remote(__version__, sent, path.name)] = file
            _gather(ray, pending, report)
        finally:
            witness.unlink(missing_ok=True)
            with contextlib.suppress(Exception):  # the cluster may be what has failed
                for unfinished in pending:
                    ray.cancel(unfinished, force=True)
                if pending:
                    ray.wait(list(pending), num_returns=len(pending), timeout=5)

"""Calling an implementation's command, in a new process each time or in ones that stay."""

import contextlib
import json
import os
import queue
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple, Self, TypeAlias

from uqff.errors import quote

DEFAULT_TIMEOUT = 30.0  # seconds for one call
_MAX_OUTPUT_NBYTES = 1 << 24  # far above any listing
_STDERR_TAIL_NBYTES = 2000
_STDERR_TAIL_LINES = 10
_EXIT_TIMEOUT = 2.0  # seconds that a server has to end by itself, once its input is closed


class Reply(NamedTuple):
    """What an implementation gave back for one call."""

    status: int
    answer: dict[str, Any]
    stderr: str = ""  # only the last lines

    @classmethod
    def from_answer(cls, answer: dict[str, Any], stderr: str = "") -> Self:
        """Make the reply of a call that has no process of its own, and so no exit status."""
        return cls(0 if answer.get("verdict", "valid") == "valid" else 1, answer, stderr)


Caller: TypeAlias = Callable[[Sequence[str]], Reply]
"""A function that makes one call of the protocol, given the call's arguments."""


class ProtocolError(Exception):
    """An implementation crashed, hung, or printed what the protocol does not allow."""

    def __init__(self, message: str, stderr: str = "") -> None:
        super().__init__(message)
        self.stderr = stderr


def _read_tail(stderr: IO[bytes]) -> str:
    size = stderr.seek(0, os.SEEK_END)
    stderr.seek(max(0, size - _STDERR_TAIL_NBYTES))
    lines = stderr.read(_STDERR_TAIL_NBYTES).decode(errors="replace").strip().splitlines()
    return "\n".join(lines[-_STDERR_TAIL_LINES:])


def _parse_answer(output: bytes, stderr: str) -> dict[str, Any]:
    text = output.decode(errors="replace")
    try:
        answer = json.loads(text)
    except (ValueError, RecursionError):
        answer = None
    if not isinstance(answer, dict):
        raise ProtocolError(f"the output is no JSON object: {quote(text)}", stderr)
    return answer


class _Server:
    """One process of `CMD serve`, which answers each line of its input with a line."""

    def __init__(self, command: Sequence[str]) -> None:
        # The file is opened for appending, so that it can be emptied between calls.
        self._stderr = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._process = subprocess.Popen(
            [*command, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._stderr
        )
        # A thread does the reading, since no portable read of a pipe has a timeout.
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._forward_lines, daemon=True).start()

    def _forward_lines(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as stdout:
            while line := stdout.readline(_MAX_OUTPUT_NBYTES):
                self._lines.put(line)
        self._lines.put(b"")  # the end of the output

    def call(self, arguments: Sequence[str], timeout: float) -> Reply:
        assert self._process.stdin is not None
        self._stderr.truncate(0)
        with contextlib.suppress(OSError):  # if it has died, the end of its output says so below
            self._process.stdin.write(json.dumps(list(arguments)).encode() + b"\n")
            self._process.stdin.flush()
        try:
            line = self._lines.get(timeout=timeout)
        except queue.Empty:
            self._process.kill()
            message = f"no answer within {timeout:g} seconds"
            raise ProtocolError(message, _read_tail(self._stderr)) from None
        if not line:
            message = f"exit status {self._end_process()} and no output"
            raise ProtocolError(message, _read_tail(self._stderr))
        stderr = _read_tail(self._stderr)
        answer = _parse_answer(line, stderr)
        if "verdict" not in answer:  # a stray line, after which every answer would come too late
            raise ProtocolError(f"the output has no verdict: {quote(answer)}", stderr)
        return Reply.from_answer(answer, stderr)

    def _end_process(self) -> int:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        try:
            return self._process.wait(_EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()

    def close(self) -> None:
        self._end_process()
        self._stderr.close()


class Program:
    """An implementation's command. Calling it starts a process, and `call_server` reuses one.

    Both may be used from several threads. As a context manager, it ends its servers on exit.
    """

    def __init__(self, command: Sequence[str], timeout: float = DEFAULT_TIMEOUT) -> None:
        self.command = tuple(command)
        self.timeout = timeout
        self._idle_servers: list[_Server] = []

    def __call__(self, arguments: Sequence[str]) -> Reply:
        """Make one call in a process of its own. Raises `ProtocolError` if no JSON comes back."""
        # The output goes to files, because a stuck grandchild could hold a pipe open for ever.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            try:
                status = subprocess.call(
                    [*self.command, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    timeout=self.timeout,
                )
            except subprocess.TimeoutExpired:
                message = f"no answer within {self.timeout:g} seconds"
                raise ProtocolError(message, _read_tail(stderr)) from None
            stdout.seek(0)
            output, tail = stdout.read(_MAX_OUTPUT_NBYTES), _read_tail(stderr)
        if not output:
            raise ProtocolError(f"exit status {status} and no output", tail)
        return Reply(status, _parse_answer(output, tail), tail)

    def call_server(self, arguments: Sequence[str]) -> Reply:
        """Make one call through `CMD serve`. A server that breaks the protocol is replaced."""
        try:
            server = self._idle_servers.pop()
        except IndexError:
            server = _Server(self.command)
        try:
            reply = server.call(arguments, self.timeout)
        except BaseException:
            server.close()
            raise
        self._idle_servers.append(server)
        return reply

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._idle_servers:
            self._idle_servers.pop().close()

"""Tells how far a run has come. One batch of a large model takes minutes, so blocks count too."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

Report: TypeAlias = Callable[[int, int], object]
"""Is told the tokens that are done, and the tokens in all."""


class Meter:
    """Counts batches of tokens, each of which takes `step_count` steps of about equal length."""

    def __init__(self, token_count: int, step_count: int, report: Report | None) -> None:
        self._token_count, self._step_count = token_count, step_count
        self._report = report or (lambda done, total: None)
        self._done = self._batch_size = self._steps = 0

    @contextlib.contextmanager
    def count_batch(self, size: int) -> Iterator[None]:
        """Count the tokens that a `with` block works on."""
        self._batch_size, self._steps = size, 0
        yield
        self._done += size
        self._report(self._done, self._token_count)

    def count_step(self) -> None:
        """Note that a step of the batch begins."""
        share = min(self._steps, self._step_count - 1) / self._step_count
        self._report(self._done + int(share * self._batch_size), self._token_count)
        self._steps += 1

"""Sums of what passes through one weight, from which its importance and sensitivity follow.

Take a layer with the input `x` and the gradient `g` at its output, where the loss is the
cross-entropy of labels that are drawn from the model's own distribution. The KL divergence that an
error `e` causes is then about `½ mean((g · e x)²)`. We keep the diagonal of its two factors:

    rows[r]    = Σ g[t, r]² / tokens
    columns[c] = Σ |g[t]|² x[t, c]² / Σ |g[t]|²

Tokens are weighed by their gradient, because a few have huge activations and next to no effect.
An embedding is the same with an input that is 1 at the token's place, and rows and columns swapped.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from uqff.formats.imatrix import Activations
from uqff.formats.sensitivities import Sensitivity


class _Sums(NamedTuple):
    """Each has a row for each expert, or else only one."""

    counts: torch.Tensor  # of tokens
    squares: torch.Tensor  # for each column
    rows: torch.Tensor
    columns: torch.Tensor


class Tally:
    """The sums for a matrix or a stack of this shape. They take no memory until they are used."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._sums: _Sums | None = None
        self._uses: torch.Tensor | None = None  # of each row, if the weight is an embedding
        self._largest = 0.0  # likewise: the squared gradient of the token that had the largest

    @property
    def is_empty(self) -> bool:
        """Whether no gradient has reached the weight."""
        return self._sums is None

    @property
    def largest_share(self) -> float:
        """For an embedding, how much of the whole gradient came from one place in the text."""
        total = 0.0 if self._sums is None else float(self._sums.rows.sum())
        return self._largest / total if total else 0.0

    def _get_sums(self, device: torch.device) -> _Sums:
        if self._sums is None:
            experts, height, width = (1, *self._shape)[-3:]
            lengths = (1, width, height, width)
            self._sums = _Sums(*(torch.zeros(experts, n, device=device) for n in lengths))
        return self._sums

    def add_product(
        self, expert: int | None, inputs: torch.Tensor, gradients: torch.Tensor
    ) -> None:
        """Count a product, given a row of inputs and a row of output gradients for each token."""
        counts, squares, rows, columns = (
            sums[expert or 0] for sums in self._get_sums(inputs.device)
        )
        input_squares, gradient_squares = inputs.square(), gradients.square()
        # Some architectures pass every token to every expert, as zeros where it is not chosen.
        counts += len(inputs) if expert is None else inputs.any(-1).sum()
        squares += input_squares.sum(0)
        rows += gradient_squares.sum(0)
        columns += gradient_squares.sum(1) @ input_squares

    def add_lookup(self, tokens: torch.Tensor, gradients: torch.Tensor) -> None:
        """Count the look-up of tokens in an embedding, given the gradient of each one's vector."""
        counts, squares, rows, columns = (sums[0] for sums in self._get_sums(tokens.device))
        gradient_squares = gradients.square()
        counts += len(tokens)
        squares += gradient_squares.sum(0)
        rows.index_add_(0, tokens, gradient_squares.sum(1))
        columns += gradient_squares.sum(0)
        self._largest = max(self._largest, float(gradient_squares.sum(1).max()))
        uses = torch.bincount(tokens, minlength=len(rows))
        self._uses = uses if self._uses is None else self._uses + uses

    def finish(self, token_count: int) -> tuple[Activations, Sensitivity]:
        """Return the entry for the importance matrix, and the sensitivity for one token."""
        assert self._sums is not None
        counts, squares, rows, columns = (sums.cpu().numpy() for sums in self._sums)
        weights = rows.sum(1, keepdims=True)
        columns = np.divide(columns, weights, out=np.zeros_like(columns), where=weights > 0)
        rows = rows / np.float32(token_count)
        if self._uses is not None:
            _fill_unseen_tokens(rows[0], self._uses.cpu().numpy())
        _fill_idle_experts(rows, columns, counts[:, 0])
        return Activations(squares, counts), Sensitivity(rows, columns)


def _fill_unseen_tokens(rows: NDArray[np.float32], uses: NDArray[np.int64]) -> None:
    """Let the tokens that the text lacks matter as much, together, as its rarest ones do.

    This is the Good-Turing estimate of what another text would bring.
    """
    is_unseen = uses == 0
    if is_unseen.any():
        rows[is_unseen] = rows[uses == uses[~is_unseen].min()].sum() / is_unseen.sum()


def _fill_idle_experts(
    rows: NDArray[np.float32], columns: NDArray[np.float32], counts: NDArray[np.float32]
) -> None:
    """Treat an expert that no token has reached as an average one that a single token has."""
    is_idle = counts == 0
    if is_idle.any() and not is_idle.all():
        rows[is_idle] = rows.sum() / rows.shape[1] / counts.sum()
        columns[is_idle] = columns[~is_idle].mean(0)

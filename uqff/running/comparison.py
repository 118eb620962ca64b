"""Runs an original and other models over the same windows, and compares what they predict.

The models take turns on each batch. Only their last hidden states are kept, and the logits are
made from those for a few tokens at a time. So the original runs once, however many others there
are, and no more than two small sets of logits are ever held.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from uqff.errors import InvalidError
from uqff.running.meter import Meter, Report
from uqff.running.network import Network
from uqff.running.windows import Window, make_batches

_NO_LABEL = -1  # nothing follows the last token of a window


@dataclass(slots=True)
class Scores:
    """What one model did at each position, in pieces.

    Attributes:
        divergences: Its KL divergence from the original.
        agreements: Whether its likeliest token is the original's.
        losses: Minus the logarithm of the probability that it gave to the next token, if any.
    """

    divergences: list[NDArray[np.float32]] = field(default_factory=list)
    agreements: list[NDArray[np.bool_]] = field(default_factory=list)
    losses: list[NDArray[np.float32]] = field(default_factory=list)

    def add_losses(self, logarithms: torch.Tensor, labels: torch.Tensor) -> None:
        """Count some positions, given the logarithms of their probabilities and what came next."""
        [positions] = torch.where(labels != _NO_LABEL)
        self.losses.append(logarithms[positions, labels[positions]].neg().cpu().numpy())


def _predict(network: Network, hidden: torch.Tensor) -> torch.Tensor:
    """Return the logarithms of the probabilities. A token that is ruled out gets a finite one."""
    return network.run_head(hidden).log_softmax(-1).clamp_(min=-1e30)


def _compare_batch(
    networks: Sequence[Network], scores: Sequence[Scores], batch: torch.Tensor
) -> None:
    original = networks[0]
    states = [network.run_blocks(batch) for network in networks]
    labels = batch.roll(-1, 1)
    labels[:, -1] = _NO_LABEL
    labels = labels.flatten().to(original.device)
    for tokens in original.split_for_head(len(labels)):
        expected = _predict(original, states[0][tokens])
        if expected.isnan().any():
            message = "its logits are not finite; uqff verify finds weights that are not"
            raise InvalidError("source-is-model", message, file=original.name)
        scores[0].add_losses(expected, labels[tokens])
        probabilities, likeliest = expected.exp(), expected.argmax(-1)
        for network, hidden, score in zip(networks[1:], states[1:], scores[1:], strict=True):
            found = _predict(network, hidden[tokens])
            score.add_losses(found, labels[tokens])
            score.agreements.append((found.argmax(-1) == likeliest).cpu().numpy())
            divergences = found.neg_().add_(expected).mul_(probabilities).sum(-1)
            score.divergences.append(divergences.cpu().numpy())


def compare(
    original: Network, others: Sequence[Network], windows: Sequence[Window], report: Report | None
) -> list[Scores]:
    """Return the scores of the original, which has only losses, and then those of the others."""
    for network in others:
        if network.vocabulary_size != original.vocabulary_size:
            message = (
                f"its vocabulary has {network.vocabulary_size:,} tokens, and that of "
                f"{original.name} has {original.vocabulary_size:,}, so they cannot be compared"
            )
            raise InvalidError("source-is-model", message, file=network.name)
    networks = [original, *others]
    scores = [Scores() for _ in networks]
    meter = Meter(sum(map(len, windows)), sum(each.block_count for each in networks), report)
    for network in networks:
        network.on_block = meter.count_step
    with torch.no_grad():
        for batch in make_batches(windows, original.batch_size):
            with meter.count_batch(batch.numel()):
                _compare_batch(networks, scores, batch)
    return scores

"""Runs a model forward and backward over windows of text, so that its weights' tallies fill."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from uqff.errors import InvalidError, warn
from uqff.formats.imatrix import Activations
from uqff.formats.sensitivities import Sensitivity
from uqff.running.meter import Meter, Report
from uqff.running.network import Network
from uqff.running.windows import Window, make_batches

_OUTLIER_SHARE = 0.9  # In a sound calibration of Granite, one special token has about half.
_FEWEST_TOKENS_FOR_OUTLIER = 512  # Among fewer, it is no surprise if one stands out.


class Measurements(NamedTuple):
    """What has been found out about each weight that the text reached, by its plain name."""

    activations: dict[str, Activations]
    sensitivities: dict[str, Sensitivity]


def _draw_gradients(logits: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """Return the cross-entropy's gradient for labels that are drawn from the logits themselves."""
    probabilities = logits.softmax(-1)
    sums = probabilities.cumsum(-1)
    draws = torch.from_numpy(random.random((len(sums), 1), np.float32)).to(sums.device)
    labels = torch.searchsorted(sums, draws * sums[:, -1:]).clamp_(max=sums.shape[1] - 1)
    return probabilities.scatter_add_(1, labels, -torch.ones_like(draws))


def _run_batch(network: Network, batch: torch.Tensor, random: np.random.Generator) -> None:
    hidden = network.run_blocks(batch)
    gradients = torch.empty_like(hidden)
    for tokens in network.split_for_head(len(hidden)):
        inputs = hidden[tokens].detach().requires_grad_()
        logits = network.run_head(inputs)
        if not logits.detach().sum().isfinite():
            message = "its logits are not finite; uqff verify finds weights that are not"
            raise InvalidError("source-is-model", message, file=network.name)
        logits.backward(_draw_gradients(logits.detach(), random))
        gradients[tokens] = inputs.grad
    with network.explain_failure():
        hidden.backward(gradients)


def _warn_of_outlier(network: Network, token_count: int) -> None:
    """A token can lie on a knife's edge, and its gradient then says nothing about real errors."""
    share = max(tally.largest_share for tally in network.tallies.values())
    if share > _OUTLIER_SHARE and token_count >= _FEWEST_TOKENS_FOR_OUTLIER:
        warn(
            f"one token has {share:.0%} of the whole gradient, so --size and --bits may spend too "
            "much on the first blocks; calibrate again with other --text or --tokens"
        )


def measure(network: Network, windows: Sequence[Window], report: Report | None) -> Measurements:
    """Calibrate a model. The labels are seeded, so only torch's arithmetic varies between runs."""
    token_count = sum(map(len, windows))
    random = np.random.default_rng(0)
    meter = Meter(token_count, 2 * network.block_count, report)
    network.on_block = meter.count_step
    with torch.inference_mode(False), torch.enable_grad():
        for batch in make_batches(windows, network.batch_size):
            with meter.count_batch(batch.numel()):
                _run_batch(network, batch, random)
    _warn_of_outlier(network, token_count)
    result = Measurements({}, {})
    for name, tally in network.tallies.items():
        if tally.is_empty:
            continue
        activations, sensitivity = tally.finish(token_count)
        if not all(np.isfinite(values).all() for values in (*activations, *sensitivity)):
            message = "its activations or their gradients are not finite"
            raise InvalidError("source-is-model", message, file=network.name, tensor=name)
        result.activations[name], result.sensitivities[name] = activations, sensitivity
    return result

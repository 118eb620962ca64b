"""A model that can be run, in two halves: the blocks, and then the head on a few tokens at a time.

The logits of one window can be larger than all the other activations together, so they are never
made at once. Both halves go through the class's own `forward`, which knows what else is done to
the logits, such as scaling or capping them.
"""

import contextlib
import ctypes
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from uqff.core.model import Model
from uqff.errors import ArgumentError, UnsupportedError, UqffError
from uqff.quant.floats import split_range
from uqff.running.copies import copy_if_remote
from uqff.running.loading import build_module, load_weights

# How many values the activations of a batch, and its logits at any one time, may have on the CPU.
_ACTIVATIONS_SIZE = 1 << 26
_LOGITS_SIZE = 1 << 24
# Elsewhere, moving the weights takes longer than using them, so more tokens should share each move.
_ACCELERATOR_FACTOR = 8
# A block's activations, with their gradients, are about so many times as large as its input.
_BLOCK_GROWTH = 64


@contextlib.contextmanager
def set_up_torch(device: str | None, threads: int | None) -> Iterator[torch.device]:
    """Check a device, and for a `with` block set torch's threads and silence transformers' log."""
    try:
        chosen = torch.zeros(1, device=device or "cpu").device
        torch.ones(1, device=chosen).item()  # The device "meta" holds no values.
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise ArgumentError(f"torch cannot use the device {device!r}: {cause}") from None
    earlier_threads, verbosity = torch.get_num_threads(), transformers.logging.get_verbosity()
    torch.set_num_threads(threads or earlier_threads)
    transformers.logging.set_verbosity_error()
    try:
        yield chosen
    finally:
        torch.set_num_threads(earlier_threads)
        transformers.logging.set_verbosity(verbosity)


def _release_free_memory() -> None:
    """Give the system back what a block has freed.

    Small objects that live on, such as the nodes of torch's graph, lie between the freed tensors.
    So glibc can seldom use those gaps again, and the process would grow with every block.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class _ReachedHead(Exception):
    """Ends a forward pass before it makes any logits."""


def _stop(*_: object) -> None:
    raise _ReachedHead


class Network:
    """A plain model, ready to run in float32.

    Args:
        model: The model, which must stay open.
        device: Where to compute.
        stack: Removes the local copy of a remote model when it is closed.

    Attributes:
        name: The path or URL of the model.
        device: Where it computes.
        tallies: What the backward passes have found so far, by the weights' plain names.
        block_count: How many transformer blocks the text model has.
        vocabulary_size: How many logits a token has.
        on_block: Is called whenever a block begins to run, also when it is run again.
    """

    def __init__(self, model: Model, device: torch.device, stack: contextlib.ExitStack) -> None:
        self.name, self.device = model.name, device
        self._module = build_module(model, device)
        local = stack.enter_context(copy_if_remote(model))
        self.tallies = load_weights(self._module, local, device)
        config = self._module.config.get_text_config()
        self.block_count: int = getattr(config, "num_hidden_layers", 1)
        self.vocabulary_size, self._width = self._module.get_output_embeddings().weight.shape
        self.on_block: Callable[[], None] = lambda: None
        self._factor = 1 if device.type == "cpu" else _ACCELERATOR_FACTOR
        self._body: Any = None  # the outermost module that returns the last hidden state
        self._body_output: Any = None
        for child in self._module.modules():
            if isinstance(child, GradientCheckpointingLayer):
                child.forward = functools.partial(self._run_block, child.forward)
            elif isinstance(child, transformers.PreTrainedModel):
                child.register_forward_hook(self._note_body)

    @property
    def batch_size(self) -> int:
        """How many tokens should run together, sharing one reading of the weights."""
        per_token = self._width * (self.block_count + _BLOCK_GROWTH)
        return int(_ACTIVATIONS_SIZE * self._factor // per_token)

    def _run_block(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Keep only the block's input for a backward pass, which runs the block again."""

        def run(*args: Any) -> Any:
            _release_free_memory()
            self.on_block()
            return forward(*args, **kwargs)

        if not torch.is_grad_enabled():
            return run(*args)
        try:
            return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
        except BaseException as error:
            # Older releases of torch keep their hooks in force for as long as those frames live.
            traceback.clear_frames(error.__traceback__)
            raise

    def _note_body(self, child: Any, _: object, output: Any) -> None:
        if getattr(output, "last_hidden_state", None) is not None:
            self._body, self._body_output = child, output

    @contextlib.contextmanager
    def explain_failure(self) -> Iterator[None]:
        """Name the model in whatever transformers or torch raise within a `with` block."""
        try:
            yield
        except (UqffError, OSError, MemoryError):
            raise
        except Exception as error:
            cause = f"transformers cannot run it: {type(error).__name__}: {error}"
            raise UnsupportedError("source-is-model", cause, file=self.name) from error

    def run_blocks(self, windows: torch.Tensor) -> torch.Tensor:
        """Return the last hidden state of each token of the windows, as the rows of one matrix."""
        head = self._module.get_output_embeddings()
        with self.explain_failure(), head.register_forward_pre_hook(_stop):
            with contextlib.suppress(_ReachedHead):
                self._module(input_ids=windows.to(self.device), use_cache=False, return_dict=True)
            return self._body_output.last_hidden_state.flatten(0, 1)

    def split_for_head(self, token_count: int) -> Iterator[slice]:
        """Yield ranges of tokens whose logits are small enough to be held at once."""
        step = max(1, _LOGITS_SIZE * self._factor // self.vocabulary_size)
        return (slice(start, stop) for start, stop in split_range(token_count, step))

    def run_head(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return the logits for some rows of what `run_blocks` has returned."""
        body, output = self._body, type(self._body_output)(last_hidden_state=hidden[None])
        tokens = torch.zeros((1, len(hidden)), dtype=torch.long, device=self.device)
        body.forward = lambda *_, **__: output
        try:
            with self.explain_failure():
                result = self._module(input_ids=tokens, use_cache=False, return_dict=True)
        finally:
            del body.forward
        return result.logits.squeeze(0)

"""Fitting the factors of one module to the tensors of the base that they change."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from uqff.architectures.experts import find_expert_form
from uqff.architectures.parts import NAMED_PROJECTIONS, NUMBERED_PROJECTIONS, ExpertForm
from uqff.architectures.registry import find_architecture
from uqff.core.arrange import Rows, stack_views, take_half, take_item, transpose
from uqff.core.model import Config
from uqff.core.view import ArrayView, View
from uqff.errors import InvalidError, UnsupportedError, quote
from uqff.sources.lora.names import Names
from uqff.sources.lora.settings import LoraSettings
from uqff.sources.lora.tensors import Factors, make_error
from uqff.sources.lora.views import Merged, Update

# The stacks of experts that transformers 5 holds, and the matrices whose rows each of them joins.
_FUSED_MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True, slots=True)
class Fitter:
    """Applies the factors of one adapter.

    Attributes:
        views: The base's tensors as they are so far.
        names: Finds them by the adapter's names.
        config: The base's config.
        settings: The adapter's config.
        weight: What the caller multiplies the adapter's scales by.
    """

    views: Mapping[str, View]
    names: Names
    config: Config | None
    settings: LoraSettings
    weight: float

    def apply(self, factors: Factors) -> Iterator[tuple[str, View]]:
        """Yield each tensor that a module's factors change, with its name in the base."""
        name = self.names.find(f"{factors.module}.weight")
        if name is None:
            yield from self._apply_to_experts(factors)
            return
        base, scale = self.views[name], self._find_scale(factors, factors.module)
        outputs, inputs = _measure(factors)
        is_transposed = factors.is_of_embedding or self._is_transposed(name, inputs, outputs)
        wanted = (inputs, outputs) if is_transposed else (outputs, *factors.down.shape[1:])
        if base.shape != wanted or not base.dtype.is_float:
            raise _make_shape_error(factors, name, base)
        if factors.magnitudes is not None and factors.magnitudes.size != outputs:
            raise make_error(factors.magnitudes, f"it should have {outputs} values")
        yield name, _merge(base, factors, scale, is_transposed)

        if factors.bias is not None:
            name = self.names.require(f"{factors.module}.bias", factors.bias)
            if not self.views[name].shape == factors.bias.shape == (outputs,):
                raise make_error(factors.bias, f"it should have {outputs} values")
            # A bias is a matrix of one row, and what is added to it a product of rank 1.
            one, row = ArrayView(np.ones((1, 1), np.float32)), stack_views([factors.bias])
            yield name, Merged(self.views[name], Update(one, row, scale))

    def _find_scale(self, factors: Factors, module: str, experts: int = 1) -> float:
        rank = self.settings.find_rank(module) * experts
        if factors.down.shape[0] != rank or factors.up.size != factors.up.shape[0] * rank:
            shapes = f"{list(factors.down.shape)} and lora_B {list(factors.up.shape)}"
            message = f"lora_A has the shape {shapes}, but the config gives them the rank {rank}"
            raise make_error(factors.down, message)
        return self.weight * self.settings.find_scale(module)

    def _is_transposed(self, name: str, inputs: int, outputs: int) -> bool:
        """Tell whether a matrix has a row for each input, as those of GPT-2's `Conv1D` have.

        PEFT goes by the class of the module, and overrules `fan_in_fan_out`, so that may be wrong
        in the config. It counts only for a square matrix of which nothing else is known.
        """
        if find_architecture(self.config) is not None or len(self.views[name].shape) != 2:
            return False
        if inputs != outputs:
            return self.views[name].shape == (inputs, outputs)
        # This joins the queries, keys and values, so it has more outputs than inputs.
        joined = self.views.get(f"{name.rsplit('.', 2)[0]}.c_attn.weight")
        if joined is not None and len(joined.shape) == 2 and joined.shape[0] != joined.shape[1]:
            return joined.shape[0] < joined.shape[1]
        return self.settings.is_on("fan_in_fan_out")

    def _apply_to_experts(self, factors: Factors) -> Iterator[tuple[str, View]]:
        """Apply a LoRA of `target_parameters`. Only its shape tells which stack it is for."""
        is_plain = factors.magnitudes is None and factors.bias is None
        is_flat = len(factors.down.shape) == len(factors.up.shape) == 2
        for stack in _FUSED_MATRICES if is_plain and is_flat else ():
            merged = self._apply_to_stack(factors, stack) or self._apply_to_each(factors, stack)
            if merged:
                yield from merged.items()
                return
        raise self.names.make_error(factors.module, factors.down)

    def _apply_to_stack(self, factors: Factors, stack: str) -> dict[str, View]:
        """Merge into experts that the base holds in one tensor, if it has one of this shape."""
        parameter = f"{factors.module}.{stack}"
        name, (outputs, inputs) = self.names.find(parameter), _measure(factors)
        if name is None or self.views[name].shape[1:] not in ((outputs, inputs), (inputs, outputs)):
            return {}
        base = self.views[name]
        is_transposed = base.shape[1:] != (outputs, inputs)
        if outputs == inputs:
            form = find_expert_form(self.config)
            is_transposed = form in (ExpertForm.TRANSPOSED, ExpertForm.INTERLEAVED)
            self._check_square(factors, is_transposed)
        scale = self._find_scale(factors, parameter, base.shape[0])
        experts = [
            _merge(take_item(base, number), own, scale, is_transposed)
            for number, own in enumerate(_split_by_expert(factors, base.shape[0]))
        ]
        return {name: stack_views(experts)}

    def _apply_to_each(self, factors: Factors, stack: str) -> dict[str, View]:
        """Merge into experts that the base holds one by one, if they have this shape."""
        names = [self._list_experts(factors.module, matrix) for matrix in _FUSED_MATRICES[stack]]
        outputs, inputs = _measure(factors)
        shape = (outputs / len(names), inputs)
        if not all(names) or any(self.views[name].shape != shape for row in names for name in row):
            return {}
        if outputs == inputs:
            self._check_square(factors, is_transposed=False)
        count = max(map(len, names))
        scale = self._find_scale(factors, f"{factors.module}.{stack}", count)
        experts = _split_by_expert(factors, count)
        merged = {}
        for half, row in enumerate(names):
            for name, own in zip(row, experts, strict=False):
                up = own.up if len(names) == 1 else take_half(own.up, half)
                merged[name] = _merge(self.views[name], own._replace(up=up), scale, False)
        return merged

    def _check_square(self, factors: Factors, is_transposed: bool) -> None:
        """Refuse factors that may be meant the other way round, which no shape would show.

        PEFT took every stack for a transposed one until 0.19.0, which had both kinds wrong.
        """
        version = self.settings.version
        if version < (0, 19, 1) and (version == (0, 19, 0) or not is_transposed):
            message = (
                "PEFT before 0.19.1 applied a LoRA to these experts the other way round; "
                "merge it with the release that trained it"
            )
            down = factors.down
            raise UnsupportedError("adapter-kind", message, file=down.file, tensor=down.name)

    def _list_experts(self, module: str, matrix: str) -> list[str]:
        """Return the base's names for one matrix of each expert."""
        for key, stack in (NAMED_PROJECTIONS | NUMBERED_PROJECTIONS).items():
            names: list[str] = []
            while stack == matrix and (
                name := self.names.find(f"{module}.{len(names)}.{key}.weight")
            ):
                names.append(name)
            if names:
                return names
        return []


def _measure(factors: Factors) -> tuple[int, int]:
    """Return how many outputs and inputs a module has."""
    return factors.up.shape[0], math.prod(factors.down.shape[1:])


def _merge(base: View, factors: Factors, scale: float, is_transposed: bool) -> View:
    left, right = factors.up, factors.down
    if is_transposed:
        left, right = transpose(right), transpose(left)
    return Merged(base, Update(left, right, scale, factors.magnitudes, is_transposed))


def _split_by_expert(factors: Factors, count: int) -> list[Factors]:
    """The experts' rows follow each other in A, whereas their columns alternate in B."""
    rank, (outputs, inputs) = factors.down.shape[0] // count, _measure(factors)
    columns = transpose(factors.up)
    experts = []
    for number in range(count):
        down = Rows(factors.down, (rank, inputs), inputs, partial(np.add, number * rank))
        picked = np.arange(rank) * count + number
        up = transpose(Rows(columns, (rank, outputs), outputs, picked.take))
        experts.append(Factors(factors.module, down, up))
    return experts


def _make_shape_error(factors: Factors, name: str, base: View) -> InvalidError:
    outputs, inputs = _measure(factors)
    message = (
        f"it is for floats with {inputs} inputs and {outputs} outputs, and the base's "
        f"{quote(name)} is {base.dtype.name} {list(base.shape)}; "
        "give the model that the adapter was trained on"
    )
    return make_error(factors.down, message, "adapter-fits")

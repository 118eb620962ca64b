"""How a `quantize` job is planned, and what its result tells."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from uqff.core.model import Repair
from uqff.core.plan import Dropped, Outputs, WrittenFile
from uqff.errors import quote, warn
from uqff.execution.recipe import Inputs
from uqff.formats.side_files import read_side_file
from uqff.jobs.assignment import Assignment, OneType
from uqff.jobs.importance import ImportanceMatrix
from uqff.jobs.mixes import MIXES, NamedMix
from uqff.jobs.pins import Pin, parse_pin
from uqff.jobs.pipeline import PlannedVariant, plan_job, summarize_planned_variant
from uqff.jobs.reprs import format_briefly
from uqff.jobs.source import ModelRecipe
from uqff.jobs.summary import VariantSummary
from uqff.jobs.topology import parse_topology
from uqff.quant import kernels
from uqff.quant.codec import Shape
from uqff.quant.types import ENCODED_TYPES
from uqff.sources.prequantized import is_quantized
from uqff.storage.folder import Location
from uqff.targets.registry import make_target
from uqff.targets.target import Layer, Request, Variant

if TYPE_CHECKING:
    from uqff.jobs.best_fit import BestFit
    from uqff.jobs.budgets import Budget

# A GGUF names its importance matrix and that one's text. A size that passes the trial must still
# fit with those names, neither of which has more than 255 bytes.
_ROOM_FOR_LABELS = (("quantize.imatrix.file", " " * 768),)


@dataclass(frozen=True, slots=True)
class QuantizedLayer:
    """What became of one layer in one variant.

    Attributes:
        name: The layer's name in the checkpoint, without `.weight`.
        variant: The name of the variant, which is its default type, its mix or its budget.
        shape: The shape of the weight.
        requested: The type that the default, the mix, the budget or a pin asked for.
        type: The type that the layer has.
        nbytes: Its size in that type.
        reason: Why `type` is not `requested`, or None.
        importance: Whether the importance matrix had an entry for it. None if no matrix was given,
            or if the type cannot use one.
    """

    name: str
    variant: str
    shape: Shape
    requested: str
    type: str
    nbytes: int
    reason: str | None
    importance: bool | None


@dataclass(frozen=True, slots=True)
class SpentBudget:
    """How one variant meets its `size` or `bits`.

    Attributes:
        variant: The name of the variant, such as "8GB" or "4.5bpw".
        limit: The bytes that it may have: in its weight files for `size`, and in its tensors for
            `bits`.
        nbytes: The bytes that it has there.
        predicted_kl: The KL divergence from the source that its types are expected to cause in the
            text model, or None if the importance matrix has no sensitivities.
    """

    variant: str
    limit: int
    nbytes: int
    predicted_kl: float | None


@dataclass(frozen=True, slots=True)
class QuantizeResult:
    """What `quantize` wrote, or in a dry run would write.

    Attributes:
        output: The folder or file that was named.
        files: The files, with their sizes.
        nbytes: The size of all those files.
        source_nbytes: The size of the source's weight files.
        layers: Every layer of every variant.
        dropped: The source's tensors that the output does not hold, with the reason.
        kernels: What did the encoding: `avx2` or `baseline` for the C kernels, or `numpy`.
        repairs: What was changed so that the runtime reads the model as its source means it.
        variants: The size, the bits for each weight and the types of each variant.
        commands: Shell commands, any one of which runs the output. Empty if no runtime does.
        budgets: How each variant meets its `size` or `bits`, if either was given.
        calibration: The importance matrix that the job has left beside its output, or None.
    """

    output: str
    files: tuple[WrittenFile, ...]
    nbytes: int
    source_nbytes: int
    layers: tuple[QuantizedLayer, ...]
    dropped: tuple[Dropped, ...]
    kernels: str
    repairs: tuple[Repair, ...] = ()
    variants: tuple[VariantSummary, ...] = ()
    commands: tuple[str, ...] = field(default=(), repr=False)
    budgets: tuple[SpentBudget, ...] = ()
    calibration: str | None = None

    __repr__ = format_briefly


@dataclass(frozen=True, kw_only=True)
class QuantizeRecipe(ModelRecipe[QuantizeResult]):
    """The arguments of `quantize`.

    Attributes:
        is_trial: Whether the job has yet to calibrate, and is planned only to find its faults.
        threads: How many threads a budget may use to estimate its costs.
    """

    budgets: tuple["Budget", ...]
    variants: tuple[str, ...]  # each a type, in lower case, or a mix, in upper case
    to: str
    name: str | None
    keys: tuple[tuple[str, Any], ...]
    card: bool
    pins: tuple[tuple[str, str], ...]
    imatrix: Location | None = field(repr=False)
    topology: Location | None = field(repr=False)
    is_trial: bool = field(default=False, repr=False)
    threads: int | None = field(default=None, repr=False)

    def plan(self, inputs: Inputs) -> tuple[Outputs, QuantizeResult]:
        pins, importances = self._read_pins(inputs), self._read_importances(inputs)
        stored = self.open_source(inputs)
        if is_quantized(stored):
            warn(
                f"{stored.name} is quantized already, and quantizing twice adds up both errors; "
                "use the original"
            )
        assignments = [_make_assignment(name, pins, importances) for name in self.variants]
        fits = self._make_fits(inputs, pins, importances)
        target = make_target(self.to, self._make_request(inputs))
        job = plan_job(stored, target, [*assignments, *fits])

        layers = tuple(layer for planned in job.variants for layer in _describe_layers(planned))
        _warn_of_unused_pins(pins, job.variants[0].variant.layers)
        has_use_for_it = not fits or any(layer.importance is not None for layer in layers)
        if importances is not None and has_use_for_it:
            _warn_if_unused(importances, layers)
        variants = (planned.variant for planned in job.variants)
        summaries = tuple(map(summarize_planned_variant, variants, job.outputs.variants))
        return job.outputs, QuantizeResult(
            output=str(self.output),
            files=job.outputs.written,
            nbytes=sum(file.nbytes for file in job.outputs.files),
            source_nbytes=sum(file.nbytes for file in stored.files),
            layers=layers,
            dropped=job.dropped,
            repairs=job.repairs,
            commands=job.commands,
            kernels=kernels.choose_variant(),
            variants=summaries,
            budgets=tuple(map(_describe_budget, fits, summaries[len(assignments) :])),
        )

    def _make_fits(
        self, inputs: Inputs, pins: Sequence[Pin], importances: ImportanceMatrix | None
    ) -> list["BestFit"]:
        if not self.budgets:
            return []
        # A job with types or mixes starts sooner without these.
        from uqff.formats.sensitivities import read_sensitivities
        from uqff.jobs.best_fit import BestFit
        from uqff.jobs.costs import Costs

        costs = None
        if self.imatrix is not None and importances is not None:
            costs = Costs(importances, read_sensitivities(inputs.file(self.imatrix)), self.threads)
        return [BestFit(budget, pins, costs) for budget in self.budgets]

    def _make_request(self, inputs: Inputs) -> Request:
        return Request(
            self.output,
            self.file,
            self.max_shard_size,
            types=tuple(ENCODED_TYPES[name] for name in self.variants if name not in MIXES),
            mixes=tuple(name for name in self.variants if name in MIXES),
            name=self.name,
            source_name=self.source_name,
            source_repository=self.source_repository,
            keys=self.keys,
            imatrix_labels=self._label_imatrix(inputs),
            card=self.card,
            force=self.force,
            budgets=tuple(budget.name for budget in self.budgets),
        )

    def _label_imatrix(self, inputs: Inputs) -> tuple[tuple[str, str], ...]:
        if self.to != "gguf":
            return ()
        if self.imatrix is None:
            return _ROOM_FOR_LABELS if self.is_trial else ()
        from uqff.formats.imatrix import label_imatrix

        return tuple(label_imatrix(inputs.file(self.imatrix)).items())

    def _read_pins(self, inputs: Inputs) -> list[Pin]:
        """Return the topology's pins, and then the caller's, which win over them."""
        pins = []
        if self.topology is not None:
            source = inputs.file(self.topology)
            pins = parse_topology(read_side_file(source), source.name)
        return pins + [parse_pin(pattern, type) for pattern, type in self.pins]

    def _read_importances(self, inputs: Inputs) -> ImportanceMatrix | None:
        if self.imatrix is None:
            return None
        from uqff.formats.imatrix import read_imatrix  # it brings GGUF's schemas along

        source = inputs.file(self.imatrix)
        return ImportanceMatrix(source.name, read_imatrix(source))


def _make_assignment(
    name: str, pins: Sequence[Pin], importances: ImportanceMatrix | None
) -> Assignment:
    if name in MIXES:
        return NamedMix(name, pins, importances)
    return OneType(ENCODED_TYPES[name], pins, importances)


def _label(variant: Variant) -> str:
    return variant.mix or variant.name or ""


def _describe_layers(planned: PlannedVariant) -> Iterator[QuantizedLayer]:
    for key, layer in planned.variant.layers.items():
        choice = planned.types[key]
        yield QuantizedLayer(
            name=key,
            variant=_label(planned.variant),
            shape=layer.weight.shape,
            requested=choice.requested.name,
            type=choice.codec.name,
            nbytes=layer.weight.nbytes,
            reason=choice.reason,
            importance=choice.is_guided,
        )


def _describe_budget(fit: "BestFit", summary: VariantSummary) -> SpentBudget:
    return SpentBudget(fit.name, fit.limit, fit.budget.count_nbytes(summary), fit.predicted_kl)


def _warn_of_unused_pins(pins: Sequence[Pin], layers: Mapping[str, Layer]) -> None:
    for pin in pins:
        if not pin.select(layers):
            warn(f"the selector {quote(pin.selector)} matches no layer")


def _warn_if_unused(importances: ImportanceMatrix, layers: Sequence[QuantizedLayer]) -> None:
    if not any(layer.importance for layer in layers):
        warn(f"{importances.name} guides no layer: it has no entry for one whose type can use it")

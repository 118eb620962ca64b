"""The contract between a job and the runtime that it writes for.

A job asks its target, in this order:

1. `check_request`: can these options be met at all?
2. `arrange`, or `repack` where `can_repack` allows: which tensors are layers, whose type is chosen
   one by one, and which are the rest? Then `repair`: how must the config and side files read?
3. `find_nearest_type`, or `explain_recoding` and `choose_dense_type`: which type can a layer have?
4. `choose_bias_type` and `choose_residual_type`: which type do the other tensors need?
5. `plan_files`: which files hold it all? A budget has tried its choices with `plan_weight_files`.
6. `find_obstacles`: what will keep the runtime from running the result?
7. `list_commands`: how is the result run?
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from uqff.architectures.roles import Place
from uqff.core.model import Model
from uqff.core.plan import OutputFile, Outputs
from uqff.core.view import View
from uqff.quant.codec import Codec, Importance
from uqff.quant.dtypes import DType
from uqff.sources.fingerprint import Fingerprint


class Request(NamedTuple):
    """What the caller has asked for, as far as a target needs to know."""

    output: Path
    file: str | None = None  # the output's name if it is a file, and not a folder
    max_shard_size: int | None = None
    types: tuple[Codec, ...] = ()  # one for each variant that has a single type
    dtype: DType | None = None  # for the tensors that are dense
    fallback: Codec | None = None  # for the layers that cannot keep their type
    original: Model | None = None  # supplies what the source lacks
    force: bool = False  # whether the files of an earlier output may be replaced
    mixes: tuple[str, ...] = ()  # one for each other variant, such as "Q4_K_M"
    name: str | None = None  # what the caller wants the files to be called
    source_name: str = "model"  # what the source is called, such as its repository's name
    source_repository: str | None = None  # such as "org/name", if the source is from the Hub
    keys: tuple[tuple[str, Any], ...] = ()  # the metadata that the caller sets
    imatrix_labels: tuple[tuple[str, str], ...] = ()  # say which importance matrix guides the job
    card: bool = False  # whether to write a README.md for the model's page
    budgets: tuple[str, ...] = ()  # one for each variant that has a size, such as "8GB"

    @property
    def variant_count(self) -> int:
        return max(1, len(self.types) + len(self.mixes) + len(self.budgets))

    @property
    def keeps_types(self) -> bool:
        return not (self.types or self.mixes or self.budgets)


class Layer(NamedTuple):
    """A matrix, or a stack of experts' matrices, whose type is chosen on its own."""

    weight: View
    bias: View | None
    place: Place


class TypeChoice(NamedTuple):
    """A type for a tensor, with the reason if the user should hear of it."""

    codec: Codec
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Arrangement:
    """A model divided as a target needs it. No layer has changed its type yet."""

    model: Model  # with the config, the side files and the dropped tensors of the output
    layers: Mapping[str, Layer]  # by their keys in a checkpoint
    residual: Mapping[str, View]  # all other tensors, by name
    # What guides a layer that no importance matrix has an entry for, by its key.
    usual_importances: Mapping[str, Importance] = field(default_factory=dict, kw_only=True)


@dataclass(frozen=True, slots=True)
class Variant:
    """An arrangement whose tensors have their types. A job may write several of one model."""

    name: str | None  # None if the target is to name it
    layers: Mapping[str, Layer]
    residual: Mapping[str, View]
    # The type that was asked of each layer, with the reason if the layer has another.
    requested: Mapping[str, TypeChoice] = field(default_factory=dict)
    mix: str | None = None  # llama.cpp's name for the mix that its types follow, if any
    fingerprint: Fingerprint | None = None  # of the source; a target records its draft
    is_retyped: bool = True  # whether any layer has another type than in the source
    earlier_types: frozenset[str] = frozenset()  # quantized ones that some tensors have left


class Obstacle(NamedTuple):
    """Something that keeps a runtime from running a model with its default options."""

    cause: str
    tensors: tuple[str, ...] = ()  # those that it is about, if any
    is_intended: bool = False  # it follows from the very format that the caller has chosen


class CardFacts(NamedTuple):
    """What a model's card says of a target."""

    format: str
    runtime: str
    command: str  # runs the variant whose first file stands in place of `{file}`
    embedding_command: str | None = None  # the same for an embedding model, if it differs


ArrangementT = TypeVar("ArrangementT", bound=Arrangement)


class Target(ABC, Generic[ArrangementT]):
    """The rules of one runtime, for one request."""

    takes_plain_model = True
    """If false, `arrange` gets a decoded checkpoint, whose experts and tying are as published."""

    card_facts: CardFacts | None = None
    """It is None if no card is written for the target."""

    promotes_embedding = True
    """Whether a single type gives the embedding and the head more bits, as mistral.rs does."""

    budget_types: tuple[str, ...] = ()
    """The quantized types that the runtime runs well everywhere, from which a budget chooses."""

    def __init__(self, request: Request) -> None:
        self.request = request

    @property
    def needs_layers(self) -> bool:
        """Whether a model without any layer is an error, as it is when layers are to be encoded."""
        return not self.request.keeps_types

    @abstractmethod
    def check_request(self) -> None:
        """Refuse options or an output that the runtime could not use, before any work is done."""

    @abstractmethod
    def arrange(self, model: Model) -> ArrangementT:
        """Divide a plain model into layers and the rest."""

    @abstractmethod
    def can_repack(self, stored: Model) -> bool:
        """Tell whether a source is in the target's layout already, and should stay as it is."""

    @abstractmethod
    def repack(self, stored: Model) -> ArrangementT:
        """Divide such a source without making it plain, so that nothing of it is lost."""

    def repair(self, model: Model) -> Model:
        """Return an arranged model with the config and side files as the runtime needs them."""
        return model

    def find_nearest_type(
        self, arrangement: ArrangementT, layer: Layer, codec: Codec, *, is_pinned: bool = False
    ) -> TypeChoice:
        """Return `codec` if the layer can have it, and otherwise the most similar type that can."""
        return TypeChoice(codec)

    def explain_recoding(self, arrangement: ArrangementT, layer: Layer) -> str | None:
        """Say why a layer cannot keep its quantized blocks, or return None if it can."""
        return None

    def choose_dense_type(self, arrangement: ArrangementT, weight: View) -> TypeChoice:
        """Return the type for a layer that is dense in the source and is to stay so."""
        return TypeChoice(weight.codec)

    def choose_bias_type(self, arrangement: ArrangementT, bias: View, weight: View) -> TypeChoice:
        """Return the type for a layer's bias. `weight` has its final type."""
        return TypeChoice(bias.codec)

    def choose_residual_type(self, arrangement: ArrangementT, view: View) -> TypeChoice:
        """Return the type for a tensor that is in no layer."""
        return TypeChoice(view.codec)

    @abstractmethod
    def plan_files(self, arrangement: ArrangementT, variants: Sequence[Variant]) -> Outputs:
        """Lay out every file of the output."""

    def plan_weight_files(
        self, arrangement: ArrangementT, variant: Variant
    ) -> Sequence[OutputFile]:
        """Lay out the files with weights that one variant needs, to learn their sizes."""
        return self.plan_files(arrangement, [variant]).variants[0]

    def find_obstacles(self, arrangement: ArrangementT, variant: Variant) -> Iterable[Obstacle]:
        """List what `verify` will find in the way of running the variant."""
        return ()

    def list_commands(self, arrangement: ArrangementT, outputs: Outputs) -> tuple[str, ...]:
        """Return shell commands, any one of which runs the first variant."""
        return ()


def group_obstacles(causes: Iterable[tuple[str, str]]) -> Iterator[Obstacle]:
    """Make one obstacle of each cause, from pairs of a tensor's name and a cause."""
    tensors: dict[str, list[str]] = {}
    for name, cause in causes:
        tensors.setdefault(cause, []).append(name)
    return (Obstacle(cause, tuple(names)) for cause, names in tensors.items())

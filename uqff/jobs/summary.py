"""The summary of a model that `uqff inspect` shows. It is made from the headers alone."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from uqff.architectures import roles
from uqff.architectures.classifier import Classifier
from uqff.architectures.roles import Role
from uqff.architectures.tying import find_head_and_embedding
from uqff.core.model import Model, Version
from uqff.core.view import Stored, View
from uqff.formats.safetensors.writing import DIGESTS, PRODUCER
from uqff.jobs.reprs import format_briefly
from uqff.quant.codec import Shape
from uqff.sources.prequantized import join_layers_if_possible

OVERHEAD = "headers"
"""The name of the share that holds all those bytes of the files which are no tensor's."""

_COMPONENTS = {
    **dict.fromkeys(roles.NORMS, "norms"),
    **dict.fromkeys(roles.EMBEDDINGS, "embedding"),
    Role.HEAD: "head",
    **dict.fromkeys((*roles.ATTENTION, Role.RECURRENT), "attention"),
    **dict.fromkeys((*roles.EXPERTS, Role.SHARED_ROUTER), "experts"),
    **dict.fromkeys((*roles.MLP, Role.ROUTER), "mlp"),
}
_LONGEST_SHOWN_LIST = 32


@dataclass(frozen=True, slots=True)
class TensorRow:
    """One tensor of a model.

    Attributes:
        name: Its name as it is stored.
        shape: Its shape, in numpy's order of axes.
        type: The type that it is stored in, such as "bf16" or "q4k".
        nbytes: How many bytes it takes, scales included.
        parameters: How many values it has.
        file: The name of its file, or None if it is joined from several pieces.
    """

    name: str
    shape: Shape
    type: str
    nbytes: int
    parameters: int
    file: str | None


@dataclass(frozen=True, slots=True)
class Share:
    """The part of a model that one file, one component or one type accounts for.

    Attributes:
        name: The name of that file, component or type.
        tensors: How many tensors belong to it.
        parameters: How many values those have.
        nbytes: How many bytes those take. For a file, this is the file's whole size.
    """

    name: str
    tensors: int
    parameters: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class VariantSummary:
    """One model among those of a folder or a job, in brief.

    Attributes:
        name: What tells it from the others, such as "q4k" or "Q4_K_M".
        files: The names of the files with its tensors. UQFF's variants all list the residual.
        nbytes: The size of those files.
        parameters: How many values its tensors have.
        bits_per_weight: The tensors' bits for each value, or None if there are no values.
        types: The shares of the stored types, largest first.
    """

    name: str
    files: tuple[str, ...]
    nbytes: int
    parameters: int
    bits_per_weight: float | None
    types: tuple[Share, ...]

    __repr__ = format_briefly


@dataclass(frozen=True, slots=True)
class Summary:
    """What a model is, and where its bytes go.

    Attributes:
        source: The path or URL of the model.
        format: "safetensors", "dcp", "pytorch", "uqff" or "gguf".
        version: The version of the format, if it has versions.
        variant: Which shard set of a UQFF export this is.
        producer: The program that wrote the model, if the metadata names it.
        architecture: GGUF's name for the architecture, or the config's `model_type`.
        files: A share for each file with tensors.
        parameters: How many values all tensors have together.
        nbytes: The size of the files. The shares in `components` add up to it, as do `types`.
        bits_per_weight: The tensors' bits for each value, or None if there are no values.
        components: The shares of attention, the MLPs and so on, largest first and headers last.
        types: The shares of the stored types, in the same order.
        metadata: The files' metadata without the digests. A long list is given by its length.
        tensors: A row for each tensor.
        variants: This one model in brief, as a folder of several would list it.
    """

    source: str
    format: str
    version: Version | None
    variant: str | None
    producer: str | None
    architecture: str | None
    files: tuple[Share, ...]
    parameters: int
    nbytes: int
    bits_per_weight: float | None
    components: tuple[Share, ...]
    types: tuple[Share, ...]
    metadata: dict[str, Any]
    tensors: tuple[TensorRow, ...]
    variants: tuple[VariantSummary, ...]

    __repr__ = format_briefly


def summarize(model: Model) -> Summary:
    """Describe an open model without reading any of its values."""
    model = join_layers_if_possible(model)
    rows = tuple(_list_rows(model))
    parameters = sum(row.parameters for row in rows)
    payload_nbytes = sum(row.nbytes for row in rows)
    file_sizes = {file.name: file.nbytes for file in model.files}
    file_nbytes = sum(file.nbytes for file in model.files)
    spare_nbytes = max(0, file_nbytes - payload_nbytes)  # the tensors of a pickle may overlap
    overhead = Share(OVERHEAD, tensors=0, parameters=0, nbytes=spare_nbytes)

    classifier = Classifier(model)
    components = _group_into_shares(rows, lambda row: _name_component(classifier, row))
    types = _group_into_shares(rows, lambda row: row.type)
    metadata = {key: abridge(value) for key, value in model.metadata.items() if key != DIGESTS}
    return Summary(
        source=model.name,
        format=model.format,
        version=model.version,
        variant=model.variant if model.format == "uqff" else None,
        producer=_name_producer(metadata),
        architecture=_name_architecture(model, metadata),
        files=tuple(_list_file_shares(model, rows)),
        parameters=parameters,
        nbytes=file_nbytes,
        bits_per_weight=8 * payload_nbytes / parameters if parameters else None,
        components=(*components, overhead),
        types=(*types, overhead),
        metadata=metadata,
        tensors=rows,
        variants=(_summarize_rows(model.variant or "model", file_sizes, rows),),
    )


def summarize_variant(
    name: str, file_sizes: Mapping[str, int], views: Iterable[View]
) -> VariantSummary:
    """Describe a model that is open or only planned, from its files' sizes and its tensors."""
    rows = [TensorRow("", v.shape, v.codec.name, v.nbytes, v.size, None) for v in views]
    return _summarize_rows(name, file_sizes, rows)


def _summarize_rows(
    name: str, file_sizes: Mapping[str, int], rows: Sequence[TensorRow]
) -> VariantSummary:
    total = _add_up(name, rows)
    return VariantSummary(
        name=name,
        files=tuple(file_sizes),
        nbytes=sum(file_sizes.values()),
        parameters=total.parameters,
        bits_per_weight=8 * total.nbytes / total.parameters if total.parameters else None,
        types=tuple(_group_into_shares(rows, lambda row: row.type)),
    )


def _list_rows(model: Model) -> Iterator[TensorRow]:
    name_by_path = {file.path: file.name for file in model.files}
    repeated = _find_repeated_names(model) if model.format == "pytorch" else set()
    for name, view in model.views.items():
        file = name_by_path.get(view.file or "") if isinstance(view, Stored) else None
        nbytes, parameters = (0, 0) if name in repeated else (view.nbytes, view.size)
        yield TensorRow(name, view.shape, view.codec.name, nbytes, parameters, file)


def _find_repeated_names(model: Model) -> set[str]:
    """A pickle holds tied weights once, under both names. They count as the embedding's."""
    head, _ = find_head_and_embedding(model.views, model.config)
    counted, repeated = set(), set()
    for name in sorted(model.views, key=lambda name: name == head):
        view = model.views[name]
        if isinstance(view, Stored):
            if view.main in counted:
                repeated.add(name)
            counted.add(view.main)
    return repeated


def _list_file_shares(model: Model, rows: Iterable[TensorRow]) -> Iterator[Share]:
    shares = {share.name: share for share in _group_into_shares(rows, lambda row: row.file or "")}
    for file in model.files:
        share = shares.get(file.name) or _add_up(file.name, [])
        yield replace(share, nbytes=file.nbytes)


def _group_into_shares(
    rows: Iterable[TensorRow], name_group: Callable[[TensorRow], str]
) -> list[Share]:
    """Return a share for each group of rows, with the largest first."""
    groups = defaultdict(list)
    for row in rows:
        groups[name_group(row)].append(row)
    shares = [_add_up(name, members) for name, members in groups.items()]
    return sorted(shares, key=lambda share: -share.nbytes)


def _add_up(name: str, rows: Sequence[TensorRow]) -> Share:
    parameters = sum(row.parameters for row in rows)
    return Share(name, len(rows), parameters, sum(row.nbytes for row in rows))


def _name_component(classifier: Classifier, row: TensorRow) -> str:
    return _COMPONENTS.get(classifier.find_place(row.name).role, "other")


def _name_producer(metadata: Mapping[str, Any]) -> str | None:
    words = [metadata.get(PRODUCER), metadata.get("uqff.producer.mistralrs.version")]
    return " ".join(str(word) for word in words if word) or None


def _name_architecture(model: Model, metadata: Mapping[str, Any]) -> str | None:
    name = metadata.get("general.architecture") or (model.config or {}).get("model_type")
    return name if isinstance(name, str) else None


def abridge(value: Any) -> Any:
    """Return a metadata value as JSON can hold it.

    A long list, such as a vocabulary, is replaced with its length.
    """
    if isinstance(value, str | int | float):
        return value
    if len(value) > _LONGEST_SHOWN_LIST:
        return f"<{len(value)} items>"
    items = value.tolist() if hasattr(value, "tolist") else value
    return [abridge(item) for item in items]

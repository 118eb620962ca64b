"""What `uqff inspect` shows, from headers alone."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from uqff.architectures import roles
from uqff.architectures.classifier import Classifier
from uqff.architectures.roles import Role
from uqff.core.model import Model, Version
from uqff.core.view import Stored
from uqff.formats.safetensors.writing import DIGESTS, PRODUCER
from uqff.quant.codec import Shape

_COMPONENTS = {
    **dict.fromkeys(roles.NORMS, "norms"),
    **dict.fromkeys(roles.EMBEDDINGS, "embedding"),
    Role.HEAD: "head",
    **dict.fromkeys((*roles.ATTENTION, Role.RECURRENT), "attention"),
    **dict.fromkeys((*roles.EXPERTS, Role.SHARED_ROUTER), "experts"),
    **dict.fromkeys((*roles.MLP, Role.ROUTER), "mlp"),
}
OVERHEAD = "headers"


@dataclass(frozen=True, slots=True)
class TensorRow:
    name: str
    shape: Shape
    type: str
    nbytes: int
    parameters: int
    file: str | None


@dataclass(frozen=True, slots=True)
class Share:
    name: str
    tensors: int
    parameters: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class Summary:
    source: str
    format: str
    version: Version | None
    variant: str | None
    producer: str | None
    architecture: str | None
    files: tuple[Share, ...]
    parameters: int
    nbytes: int  # of the files, which `components` and `types` each add up to
    bits_per_weight: float | None
    components: tuple[Share, ...]
    types: tuple[Share, ...]
    metadata: dict[str, Any]
    tensors: tuple[TensorRow, ...]


def _shares(rows: Iterable[TensorRow], key: Callable[[TensorRow], str]) -> dict[str, Share]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    shares = [
        Share(name, len(g), sum(r.parameters for r in g), sum(r.nbytes for r in g))
        for name, g in groups.items()
    ]
    return {share.name: share for share in sorted(shares, key=lambda share: -share.nbytes)}


def _name_component(classifier: Classifier, row: TensorRow) -> str:
    return _COMPONENTS.get(classifier.find_place(row.name).role, "other")


def _brief(value: Any) -> Any:
    """Metadata as JSON can hold it, with a long list, such as a vocabulary, given by its length."""
    if isinstance(value, str | int | float):
        return value
    return (
        f"<{len(value)} items>"
        if len(value) > 32
        else list(map(_brief, getattr(value, "tolist", lambda: value)()))
    )


def summarize(model: Model) -> Summary:
    names = {file.path: file.name for file in model.files}
    rows = tuple(
        TensorRow(
            name,
            v.shape,
            v.codec.name,
            v.nbytes,
            v.size,
            names.get(v.file or "") if isinstance(v, Stored) else None,
        )
        for name, v in model.views.items()
    )
    parameters, payload = sum(row.parameters for row in rows), sum(row.nbytes for row in rows)
    total = sum(file.nbytes for file in model.files)
    overhead = Share(OVERHEAD, 0, 0, total - payload)
    held, nothing = _shares(rows, lambda row: row.file or ""), Share("", 0, 0, 0)
    metadata = {key: _brief(value) for key, value in model.metadata.items() if key != DIGESTS}
    producer = [metadata.get(PRODUCER), metadata.get("uqff.producer.mistralrs.version")]
    architecture = metadata.get("general.architecture") or (model.config or {}).get("model_type")
    return Summary(
        model.name,
        model.format,
        model.version,
        model.variant if model.format == "uqff" else None,
        " ".join(map(str, filter(None, producer))) or None,
        architecture if isinstance(architecture, str) else None,
        tuple(
            Share(f.name, (s := held.get(f.name, nothing)).tensors, s.parameters, f.nbytes)
            for f in model.files
        ),
        parameters,
        total,
        8 * payload / parameters if parameters else None,
        (*_shares(rows, partial(_name_component, Classifier(model))).values(), overhead),
        (*_shares(rows, lambda row: row.type).values(), overhead),
        metadata,
        rows,
    )

"""The keys that say what a GGUF is: the model's labels, its encoding, and the caller's own keys."""

import contextlib
import re
from collections.abc import Mapping

from uqff.architectures.roles import ROUTED_EXPERTS
from uqff.core.model import Layout
from uqff.errors import ArgumentError, warn_of_fault
from uqff.formats.gguf.schemas import Metadata
from uqff.gguf_mapping.tokenizer import PHI3_NAME, is_named_phi3
from uqff.gguf_mapping.typed_keys import apply_changes, find_usual_type, put_value
from uqff.sources.labels import NAME, is_encoding_label, read_encoding_labels, read_labels
from uqff.targets.llama_cpp.arranging import GgufArrangement
from uqff.targets.target import Request, Variant

_SIZE_UNITS = (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3))


def put_labels(arrangement: GgufArrangement, request: Request) -> None:
    """Add the model's labels to the keys of an arrangement that was made from a checkpoint."""
    metadata = arrangement.metadata
    labels = {"general.size_label": _label_size(arrangement)} | read_labels(arrangement.model)
    name = request.name or labels.get(NAME) or request.source_name
    labels[NAME] = _fit_name(name, needs_phi3=is_named_phi3(metadata))
    metadata.pop(NAME, None)
    _put_texts(metadata, labels)


def make_variant_keys(arrangement: GgufArrangement, variant: Variant, request: Request) -> Metadata:
    """Return all the keys of one variant. `general.file_type` is among them if it is settled."""
    is_kept = request.keeps_types and not variant.is_retyped
    metadata = Metadata()
    for key, value in arrangement.metadata.items():
        if is_kept or not is_encoding_label(key):
            metadata.put(key, arrangement.metadata.types[key], value)
    if is_kept and arrangement.model.layout != Layout.GGUF:
        _put_texts(metadata, read_encoding_labels(arrangement.model))
    elif not all(layer.weight.is_dense for layer in variant.layers.values()):
        _put_texts(metadata, dict(request.imatrix_labels))
    change_keys(metadata, dict(request.keys))
    return metadata


def change_keys(metadata: Metadata, changes: Mapping[str, object]) -> None:
    """Apply a caller's changes, and warn if a new name changes how llama.cpp splits a text."""
    was_phi3 = is_named_phi3(metadata)
    apply_changes(metadata, changes.items())
    if is_named_phi3(metadata) != was_phi3:
        warn_of_fault(
            f"llama.cpp drops the space after special tokens if {NAME} holds phi3 or phi-3, "
            "so the new name changes how it tokenizes"
        )


def _put_texts(metadata: Metadata, labels: Mapping[str, str]) -> None:
    """Keep to one order, whichever way the labels came. The writer's own keys come last."""
    for key in sorted(labels, key=lambda key: (key.startswith("general."), key)):
        with contextlib.suppress(ArgumentError):  # A label that makes no sense is of no use.
            put_value(metadata, key, find_usual_type(key) or "str", labels[key])


def _fit_name(name: str, *, needs_phi3: bool) -> str:
    """llama.cpp tokenizes by the model's name, so it must say phi3 exactly where that is needed."""
    if needs_phi3:
        return name if PHI3_NAME.search(name) else f"{name} (phi3)"
    return re.sub(PHI3_NAME, lambda found: f"{found[0][:3]} 3", name)


def _label_size(arrangement: GgufArrangement) -> str:
    """Count the parameters as in 135M or 1.7B. In 8x7B the count is of one expert's model."""
    count, experts = sum(view.size for view in arrangement.residual.values()), 0
    for weight, _, place in arrangement.layers.values():
        if place.role in ROUTED_EXPERTS:
            experts = weight.shape[0]
            count += weight.size // experts
        else:
            count += weight.size
    unit, scale = next((entry for entry in _SIZE_UNITS if count >= entry[1]), _SIZE_UNITS[-1])
    size = f"{count / scale:.{1 if count < 9.95 * scale else 0}f}{unit}"
    return f"{experts}x{size}" if experts else size

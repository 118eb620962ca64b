"""Reading and writing uqff_report.json.

The report has one *output* for each set of shards in the folder. An output names its quantization
and its shards, and says how each layer is stored. The keys are those that mistral.rs writes.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from uqff.core.view import View
from uqff.errors import InvalidError, MalformedError, quote
from uqff.formats.jsontext import format_json, read_object
from uqff.formats.uqff1.reading import NEWEST
from uqff.quant.codec import Family
from uqff.records.families import LAYOUTS, WEIGHT, list_arrays
from uqff.records.versions import format_version
from uqff.storage.folder import Folder, check_inside

REPORT = "uqff_report.json"


def _is_output(output: Any) -> bool:
    if not isinstance(output, dict):
        return False
    quant, shards = output.get("quant"), output.get("shards")
    return isinstance(quant, str) and isinstance(shards, list) and bool(quant and shards)


def _check_unique(names: Sequence[str], file: str) -> None:
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise InvalidError("report-unique", f"it lists {quote(name)} {count} times", file=file)


def read_report(folder: Folder) -> dict[str, Any] | None:
    """Return the folder's report, checked as far as mistral.rs checks it, or None without one."""
    if not folder.has(REPORT):
        return None
    report = read_object(folder.open(REPORT))
    file = folder.path(REPORT)
    outputs = report.get("outputs")
    if not isinstance(outputs, list) or not outputs or not all(map(_is_output, outputs)):
        message = (
            "a report needs a list of outputs, each with a quant and a list of shards; "
            "mend or remove it"
        )
        raise MalformedError("report-fields", message, file=file)
    shards = [check_inside(shard, file) for output in outputs for shard in output["shards"]]
    _check_unique(shards, file)
    _check_unique([output["quant"].lower() for output in outputs], file)
    return report


def name_stored_type(weight: View) -> str:
    """Return the report's name for a weight's type. All unquantized types share one name."""
    return "unquant" if weight.codec.family == Family.UNQUANT else weight.codec.name


class RequestedType(NamedTuple):
    """The type that was asked for a layer. A layer that is left dense on purpose has none."""

    default: str  # the type that was asked for the whole model
    resolved: str  # this layer's type after promotion and pins, but before any fallback
    reason: str | None = None  # why it is stored as something else


def _find_reported_shape(weight: View) -> list[int]:
    """Follow mistral.rs, which reports the packed shape of a layer that has no shape field."""
    if "shape" in LAYOUTS[weight.codec.family].fields:
        return list(weight.shape)
    return list(list_arrays(weight)[WEIGHT].shape)


def describe_output(
    quant: str,
    shards: Sequence[str],
    weights: Mapping[str, View],
    targets: Mapping[str, RequestedType],
) -> dict[str, Any]:
    """Make the report's output for one set of shards.

    Args:
        quant: The name of the set, such as "q4k".
        shards: The names of its files.
        weights: The weight of each layer, by the layer's key.
        targets: What was asked for each layer, by the layer's key.
    """
    details, fallbacks = [], []
    for key, weight in sorted(weights.items()):
        stored, shape = name_stored_type(weight), _find_reported_shape(weight)
        requested = targets.get(key)
        detail: dict[str, Any] = {"module": key}
        if requested is not None:
            detail |= {"default_target": requested.default, "resolved_target": requested.resolved}
        details.append(detail | {"stored": stored, "shape": shape})

        # In the report, only a layer that ends up dense counts as a fallback.
        if requested is not None and weight.is_dense:
            fallback = {"module": key, "from": requested.resolved, "to": stored, "shape": shape}
            if requested.reason:
                fallback["reason"] = requested.reason
            fallbacks.append(fallback)

    type_counts = Counter(map(name_stored_type, weights.values()))
    output: dict[str, Any] = {
        "quant": quant,
        "shards": list(shards),
        "layers": len(weights),
        "actual_counts": dict(sorted(type_counts.items())),
        "fallback_count": len(fallbacks),
    }
    if fallbacks:
        output["fallbacks"] = fallbacks
    output["layer_details"] = details
    return output


def build_report(
    outputs: Sequence[Mapping[str, Any]], earlier: Mapping[str, Any] | None = None
) -> bytes:
    """Return a report with these outputs. All other keys of an `earlier` report are kept."""
    defaults = {
        "schema": 1,
        "generated_by": {"tool": "uqff"},
        "uqff_version": format_version(NEWEST),
    }
    return format_json({**defaults, **(earlier or {}), "outputs": list(outputs)})

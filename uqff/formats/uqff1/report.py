"""uqff_report.json, which lists a folder's shard sets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from uqff.core.view import View
from uqff.errors import InvalidError, MalformedError, quote
from uqff.formats.jsontext import format_json, read_object
from uqff.formats.uqff1.reading import NEWEST
from uqff.quant.codec import Family
from uqff.records.families import LAYOUTS, WEIGHT, arrays_of
from uqff.records.versions import format_version
from uqff.storage.folder import Folder, check_inside

REPORT = "uqff_report.json"


def read_report(folder: Folder) -> dict[str, Any] | None:
    """Return the report, checked as far as the engine checks it, or None if there is none."""
    if not folder.has(REPORT):
        return None
    report, file = read_object(folder.open(REPORT)), folder.path(REPORT)
    outputs = report.get("outputs")
    if not isinstance(outputs, list) or not outputs or not all(map(_is_output, outputs)):
        message = "a report needs a list of outputs, each with a quant and a list of shards; mend or remove it"
        raise MalformedError("report-fields", message, file=file)
    shards = [check_inside(shard, file) for output in outputs for shard in output["shards"]]
    for names in (shards, [output["quant"].lower() for output in outputs]):
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise InvalidError("report-unique", f"it lists {quote(name)} {count} times", file=file)
    return report


def _is_output(output: Any) -> bool:
    fields = (("quant", str), ("shards", list))
    return isinstance(output, dict) and all(
        isinstance(output.get(key), kind) and output[key] for key, kind in fields
    )


def name_stored_type(weight: View) -> str:
    return "unquant" if weight.codec.family == Family.UNQUANT else weight.codec.name


class RequestedType(NamedTuple):
    """What was asked of a layer. One that is left dense on purpose has no target."""

    default: str
    resolved: str  # after promotion and pins, before any fallback
    reason: str | None = None  # why it is stored as something else


def describe_output(
    quant: str,
    shards: Sequence[str],
    weights: Mapping[str, View],
    targets: Mapping[str, RequestedType],
) -> dict[str, Any]:
    details, fallbacks = [], []
    for key, weight in sorted(weights.items()):
        # The engine reports the packed shape where a layer has no shape entry.
        shape = list(
            weight.shape
            if "shape" in LAYOUTS[weight.codec.family].fields
            else arrays_of(weight)[WEIGHT][1]
        )
        target = targets.get(key)
        asked = (
            {}
            if target is None
            else {"default_target": target.default, "resolved_target": target.resolved}
        )
        details.append({"module": key, **asked, "stored": name_stored_type(weight), "shape": shape})
        if target is not None and weight.is_dense:  # only dense storage counts as a fallback here
            fallback = {
                "module": key,
                "from": target.resolved,
                "to": name_stored_type(weight),
                "shape": shape,
            }
            fallbacks.append(fallback | ({"reason": target.reason} if target.reason else {}))
    return {
        "quant": quant,
        "shards": list(shards),
        "layers": len(weights),
        "actual_counts": dict(sorted(Counter(map(name_stored_type, weights.values())).items())),
        "fallback_count": len(fallbacks),
        **({"fallbacks": fallbacks} if fallbacks else {}),
        "layer_details": details,
    }


def build_report(
    outputs: Sequence[Mapping[str, Any]], earlier: Mapping[str, Any] | None = None
) -> bytes:
    """A new report, or `earlier` with these outputs in place of its own."""
    fresh = {"schema": 1, "generated_by": {"tool": "uqff"}, "uqff_version": format_version(NEWEST)}
    return format_json({**fresh, **(earlier or {}), "outputs": list(outputs)})

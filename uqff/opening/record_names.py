"""Naming the numbered records of UQFF 0.x. The names follow from config.json, never a guess."""

from dataclasses import replace

from uqff.architectures.blueprint import draw_blueprint
from uqff.architectures.record_order import HISTORIES, RecordOrder, list_record_orders
from uqff.architectures.registry import find_architecture, quote_architecture
from uqff.core.model import Model
from uqff.errors import Findings, InvalidError, UnsupportedError
from uqff.formats.assets import CONFIG
from uqff.quant.codec import Shape

_CONSEQUENCE = "so the records keep their numbers for names"


def name_records(model: Model, findings: Findings) -> Model:
    """Return a 0.x model with named layers, or report why it must keep its numbers."""
    keys = None if findings.errors else _find_keys(model, findings)
    if keys is None:
        return model
    views = {}
    for name, view in model.views.items():
        number, _, leaf = name.partition(".")
        view.name = f"{keys[int(number)]}.{leaf}"
        views[view.name] = view
    return replace(model, views=views, layers=frozenset(keys))


def is_unnamed(model: Model) -> bool:
    """Tell whether a model's layers still go by their numbers."""
    return model.has_records and "0" in model.layers


def require_names(model: Model) -> None:
    """Refuse a model whose layers have no names, and say how it can get them."""
    if not is_unnamed(model):
        return
    architecture = find_architecture(model.config)
    if model.config is None:
        cause = "without the model's config.json"
        remedy = "put that beside the shards, or convert with --original CHECKPOINT"
    elif architecture is None or architecture.name not in HISTORIES:
        cause = f"as the layer order of {quote_architecture(model.config)} is unknown"
        remedy = "run uqff quantize on the original checkpoint instead"
    else:
        cause = "as they do not match config.json"
        remedy = "put the model's own config.json and all its shards in one folder"
    message = f"its records cannot be named {cause}; {remedy}"
    raise UnsupportedError("records-named", message, file=model.name)


def _find_keys(model: Model, findings: Findings) -> list[str] | None:
    """Return the keys of the one order whose shapes are those of the records."""
    try:
        orders = list_record_orders(draw_blueprint(model.config, model.views))
    except InvalidError as error:
        error.file = model.folder.path(CONFIG)
        findings.tolerate(error)
        return None
    if not orders:
        cause = "there is no config.json"
        if model.config:
            cause = f"the layer order of {quote_architecture(model.config)} is unknown"
        findings.warn("records-named", f"{cause}, {_CONSEQUENCE}", file=model.name)
        return None

    shapes = [model.views[f"{number}.weight"].shape for number in range(len(model.layers))]
    for order in orders:
        if [shape for _, shape in order] == shapes:
            return [key for key, _ in order]
    message = f"{_explain_mismatch(shapes, orders)}, {_CONSEQUENCE}"
    findings.tolerate(InvalidError("records-match-config", message, file=model.name))
    return None


def _explain_mismatch(shapes: list[Shape], orders: list[RecordOrder]) -> str:
    order = next((order for order in orders if len(order) == len(shapes)), None)
    if order is None:
        return f"it has {len(shapes)} records, and config.json calls for {len(orders[0])}"
    number = next(number for number, shape in enumerate(shapes) if shape != order[number][1])
    key, wanted = order[number]
    found = f"record {number} has the shape {list(shapes[number])}"
    return f"{found}, and config.json calls for {key} of {list(wanted)}"

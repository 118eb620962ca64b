"""Names for the numbered records of UQFF 0.x. They follow from config.json, and are never guessed."""

from dataclasses import replace

from uqff.core.model import Model
from uqff.errors import Findings, InvalidError, UnsupportedError
from uqff.models.architectures import architecture, named
from uqff.models.blueprint import blueprint


def _keys(model: Model, findings: Findings) -> list[str] | None:
    keep = "so the records keep their numbers for names"
    plan = None
    if model.config is not None:
        try:
            plan = blueprint(model.config, model.views)
        except InvalidError as error:
            error.file = model.folder.path("config.json")
            findings.tolerate(error)
            return None
    if plan is None or not plan.record_orders:
        cause = (
            f"the layer order of {named(model.config)} is unknown"
            if model.config
            else "there is no config.json"
        )
        findings.warn("records-named", f"{cause}, {keep}", file=model.name)
        return None
    shapes = [model.views[f"{number}.weight"].shape for number in range(len(model.layers))]
    for order in plan.record_orders:
        if [shape for _, shape in order] == shapes:
            return [key for key, _ in order]
    order = next((order for order in plan.record_orders if len(order) == len(shapes)), [])
    if not order:
        cause = (
            f"it has {len(shapes)} records, and config.json calls for {len(plan.record_orders[0])}"
        )
    else:
        at = next(number for number, shape in enumerate(shapes) if shape != order[number][1])
        key, shape = order[at]
        cause = f"record {at} has the shape {list(shapes[at])}, and config.json calls for {key} of {list(shape)}"
    findings.tolerate(InvalidError("records-match-config", f"{cause}, {keep}", file=model.name))
    return None


def name_records(model: Model, findings: Findings) -> Model:
    keys = None if findings.errors else _keys(model, findings)
    if keys is None:
        return model
    views = {}
    for name, view in model.views.items():
        number, _, role = name.partition(".")
        view.name = f"{keys[int(number)]}.{role}"
        views[view.name] = view
    return replace(model, views=views, layers=frozenset(keys))


def is_unnamed(model: Model) -> bool:
    return model.has_records and "0" in model.layers


def require_names(model: Model) -> None:
    if not is_unnamed(model):
        return
    if model.config is None:
        cause = "without the model's config.json; put that beside the shards, or convert with --original CHECKPOINT"
    elif architecture(model.config) is None:
        name = named(model.config)
        cause = f"as the layer order of {name} is unknown; run uqff quantize on the original checkpoint instead"
    else:
        cause = "as they do not match config.json; put the model's own config.json and all its shards in one folder"
    raise UnsupportedError("records-named", f"its records cannot be named {cause}", file=model.name)

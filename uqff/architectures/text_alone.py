"""The text model of a model with several towers, as a model of its own."""

from dataclasses import replace

from uqff.architectures.registry import find_architecture, get_text_config
from uqff.architectures.tying import TIE_KEY, is_tied
from uqff.core.model import Model

# What the whole model's config may state on the text model's behalf.
_INHERITED_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype")


def extract_text_model(model: Model, reason: str, prefix: str | None = None) -> Model:
    """Return a model's text model, with the other tensors in `dropped`.

    Args:
        model: A checkpoint. If its architecture has no other towers, it loses at most the prefix.
        reason: Why the other tensors are dropped.
        prefix: What stands before the names that the text model has alone, if its tensors do not
            have their published names.
    """
    whole = find_architecture(model.config)
    if model.config is None or whole is None or (whole.text_model is None and prefix is None):
        return model
    text = whole.text_model or whole
    starts = {whole.prefix + whole.body: text.body, whole.prefix + whole.head: text.head}
    if prefix is not None:
        starts = {prefix: ""}
    views, dropped = {}, dict(model.dropped)
    for name, view in model.views.items():
        start = next(filter(name.startswith, starts), None)
        if start is None or name.startswith(tuple(whole.towers)):
            dropped[name] = reason
        else:
            views[starts[start] + name.removeprefix(start)] = view

    inherited = {key: model.config[key] for key in _INHERITED_KEYS if key in model.config}
    config = {
        **text.usual_sizes,
        **get_text_config(model.config),
        **{key: value for key, value in inherited.items() if value is not None},
        "model_type": text.name,
        "architectures": [text.class_name],
        TIE_KEY: is_tied(model.config),
    }
    config.pop("vision_config", None)
    return replace(model, views=views, config=config, dropped=dropped)

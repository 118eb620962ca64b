"""The one stage between an open model and whatever reads its weights.

The stage has three steps, and each function here includes those before it:

1. `show_as_checkpoint` gives the tensors the names and the order of rows that transformers has.
   `uqff.load` without a dtype stops here.
2. `decode_checkpoint` makes every tensor mean its own values, by joining the codes of a checkpoint
   that is quantized already with their scales, and includes `mend_as_saved`. Comparing and checking
   stop here, as they must see what the files hold.
3. `make_plain` stacks the experts and settles whether the head is tied. A runtime's target takes
   this.
"""

from collections.abc import Callable
from dataclasses import replace

from uqff.architectures.experts import stack_experts
from uqff.core.model import Layout, Model
from uqff.opening.record_names import require_names
from uqff.sources.methods import is_mlx
from uqff.sources.naming import restore_published_names
from uqff.sources.own_form import adopt_own_config
from uqff.sources.packed_experts import unpack_experts
from uqff.sources.prequantized import apply_scales, drop_quantization_config, show_quantized_layers
from uqff.sources.stale_config import (
    drop_stale_quantization,
    fit_layer_types,
    make_sizes_whole,
    may_hold_codes,
)
from uqff.sources.tying import settle_tying
from uqff.sources.uqff_export import show_export_as_checkpoint
from uqff.sources.wrappers import add_body_prefix, remove_wrappers


def _show_gguf_as_checkpoint(model: Model) -> Model:
    from uqff.sources.gguf import show_gguf_as_checkpoint  # its tables take long to import

    return show_gguf_as_checkpoint(model)


_CONVERTERS: dict[Layout, Callable[[Model], Model]] = {
    Layout.UQFF: show_export_as_checkpoint,
    Layout.GGUF: _show_gguf_as_checkpoint,
}


def show_as_checkpoint(model: Model) -> Model:
    """Return the model with the tensors, config and side files that `from_pretrained` expects."""
    if model.layout == Layout.CHECKPOINT:
        return model
    return replace(_CONVERTERS[model.layout](model), is_converted=True)


def mend_as_saved(model: Model) -> Model:
    """Undo what a trainer or a script has left in the names and the config. No value changes."""
    model = adopt_own_config(model)
    for mend in (remove_wrappers, drop_stale_quantization, make_sizes_whole, fit_layer_types):
        model = mend(model)
    return model


def decode_checkpoint(model: Model) -> Model:
    """Return the model as a checkpoint whose tensors need no scales."""
    require_names(model)
    return restore_published_names(_decode_weights(show_as_checkpoint(mend_as_saved(model))))


def show_values(model: Model) -> Model:
    """Do as `show_as_checkpoint` does, and join any codes with their scales. Nothing is mended."""
    model = show_as_checkpoint(model)
    if is_mlx(model) or any(map(may_hold_codes, model.views.values())):
        return _decode_weights(model)
    return model


def _decode_weights(model: Model) -> Model:
    return apply_scales(unpack_experts(show_quantized_layers(model)))


def make_plain(model: Model) -> Model:
    """Return the model as a decoded checkpoint with stacked experts, and a head only if untied."""
    model = add_body_prefix(decode_checkpoint(model))
    config = None if model.config is None else drop_quantization_config(model.config)
    return settle_tying(replace(model, views=stack_experts(model.views), config=config))

"""Merging adapters into a model, one after the other.

1. The base is decoded, so that its tensors have their published names and mean their own values.
2. If an adapter changes the head or the embedding of a tied model, each gets a tensor of its own.
   That is what PEFT computes with while it trains. They stay tied if they come out equal.
3. Each adapter's whole tensors take the place of the base's, and then its factors are added.
4. The sums, which are float32, are rounded once to the dtype of the base.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from uqff.architectures.registry import find_architecture
from uqff.architectures.tying import find_head_and_embedding, is_tied
from uqff.core.model import Config, Model
from uqff.core.recode import recode
from uqff.core.view import View
from uqff.errors import InvalidError, quote, warn, warn_of_fault
from uqff.formats.assets import CONFIG
from uqff.quant.dense import Dense
from uqff.quant.dtypes import BF16, F32, DType
from uqff.sources.adapters import refuse_adapter
from uqff.sources.lora.names import Names
from uqff.sources.lora.settings import LoraSettings
from uqff.sources.lora.side_files import adopt_side_files
from uqff.sources.lora.tensors import AdapterTensors, make_error, sort_tensors
from uqff.sources.lora.updates import Fitter
from uqff.sources.lora.views import replace_rows
from uqff.sources.plain import decode_checkpoint
from uqff.sources.tying import have_same_values, settle_tying

_VOCABULARY_KEY = "vocab_size"


class Adapter(NamedTuple):
    """An open adapter, and what its scales are multiplied by."""

    model: Model
    settings: LoraSettings
    weight: float


def merge_adapters(base: Model, adapters: Sequence[Adapter], *, unrounded: bool = False) -> Model:
    """Return a model as a checkpoint whose tensors have the adapters merged in as they are read.

    Args:
        base: The model as it was opened.
        adapters: The adapters. Each is merged into the result of those before it.
        unrounded: Leave the changed tensors in float32, for a job that casts them itself.

    Raises:
        InvalidError: An adapter is damaged, or does not fit the base.
        UnsupportedError: An adapter has tensors that cannot be merged, or the base is quantized
            with a method that cannot be decoded.
    """
    refuse_adapter(base)
    model = decode_checkpoint(base)
    contents = [sort_tensors(adapter.model, adapter.settings) for adapter in adapters]
    names = [name for tensors in contents for name in tensors.list_names()]
    changes_ends = any(find_head_and_embedding(names, model.config))
    merge = _Merge(settle_tying(model) if changes_ends else model, may_untie=changes_ends)
    for adapter, tensors in zip(adapters, contents, strict=True):
        merge.add(adapter, tensors)
    model = merge.finish(unrounded)
    for adapter in adapters:
        model = adopt_side_files(model, adapter.model)
    return model


class _Merge:
    """The tensors of a model, while adapters are merged into them."""

    def __init__(self, base: Model, *, may_untie: bool) -> None:
        self._head, self._embedding = find_head_and_embedding(base.views, base.config)
        self._twins: dict[str, str] = {}  # For the two names of tied weights, each one's other.
        if may_untie and self._embedding and not self._head and is_tied(base.config or {}):
            known = find_architecture(base.config)
            self._head = f"{known.prefix}{known.head}.weight" if known else "lm_head.weight"
            self._twins = {self._head: self._embedding, self._embedding: self._head}
            base = replace(base, views={**base.views, self._head: base.views[self._embedding]})
        self._base = base
        self._names = Names(base)
        self._starts = dict(base.views)  # each tensor before any factors were added to it
        self._views = dict(base.views)

    def add(self, adapter: Adapter, tensors: AdapterTensors) -> None:
        """Merge one more adapter."""
        before, settings = dict(self._views), adapter.settings
        for name, view in self._place_whole_tensors(tensors, settings).items():
            self._replace(name, view)
        for module, rows in tensors.tokens.items():
            self._replace_tokens(module, rows, settings.list_trained_tokens(module))

        fitter = Fitter(self._views, self._names, self._base.config, settings, adapter.weight)
        merged: set[str] = set()
        for factors in tensors.factors:
            for name, view in fitter.apply(factors):
                if name in merged:
                    message = f"it is for {quote(name)}, as another tensor of the adapter is"
                    raise make_error(factors.down, message, "adapter-fits")
                merged.add(name)
                self._views[name] = view

        count = sum(view is not before[name] for name, view in self._views.items())
        weight = "" if adapter.weight == 1 else f", with the weight {adapter.weight:g},"
        message = "The adapter %s%s changes %s tensors."
        logging.getLogger("uqff").info(message, adapter.model.name, weight, f"{count:,}")

    def _place_whole_tensors(
        self, tensors: AdapterTensors, settings: LoraSettings
    ) -> dict[str, View]:
        """Return the adapter's whole tensors by the base's names, for both sides of a tie."""
        originals, trained = (
            {self._names.require(name, view): view for name, view in group.items()}
            for group in (tensors.originals, tensors.trained)
        )
        stays_tied = settings.is_on("ensure_weight_tying")
        shared = originals | trained if stays_tied else originals
        twins = {self._twins[name]: shared[name] for name in shared if name in self._twins}
        return twins | originals | trained

    def _replace(self, name: str, view: View) -> None:
        start = self._starts[name]
        head_bias = (self._head or "").removesuffix("weight") + "bias"
        may_grow = name in (self._head, self._embedding, head_bias) and view.size > 0
        kept_axes = slice(1 if may_grow and view.shape else 0, None)
        if (
            len(view.shape) != len(start.shape)
            or view.shape[kept_axes] != start.shape[kept_axes]
            or view.dtype.is_float != start.dtype.is_float
        ):
            found, wanted = (f"{each.dtype.name} {list(each.shape)}" for each in (view, start))
            message = f"it is {found}, and the base's {quote(name)} is {wanted}"
            raise make_error(view, message, "adapter-fits")
        if self._views[name] is not self._base.views[name]:
            if have_same_values(view, start):  # PEFT saves an embedding even if it is unchanged.
                return
            warn_of_fault(
                f"{view.file} replaces {quote(name)}, so what an earlier adapter did to it is lost"
            )
        self._starts[name] = self._views[name] = view

    def _replace_tokens(self, module: str, rows: View, tokens: list[int]) -> None:
        name = self._names.require(f"{module}.weight", rows)
        for side in filter(None, (name, self._twins.get(name))):
            height, *width = self._views[side].shape or (0,)
            if len(width) != 1 or rows.shape != (len(tokens), *width):
                message = f"its shape is {list(rows.shape)}, not that of {len(tokens)} tokens' rows"
                raise make_error(rows, message, "adapter-fits")
            if not all(0 <= token < height for token in tokens):
                message = f"it is for tokens that the {height} rows of {quote(side)} do not hold"
                raise make_error(rows, message, "adapter-fits")
            self._views[side] = replace_rows(self._views[side], tokens, rows)

    def finish(self, unrounded: bool) -> Model:
        """Return the merged model."""
        base, views = self._base, dict(self._views)
        changed = [name for name, view in views.items() if view is not base.views[name]]
        if any(_find_stored_dtype(base.views[name]) is None for name in changed):
            warn(
                f"{base.name} is quantized, so the adapter is merged into weights that have lost "
                "precision, and the layers that it changes cannot keep their blocks; "
                "use the original"
            )
        for name in changed:
            if views[name].dtype.is_float:
                dtype = F32 if unrounded else _find_stored_dtype(base.views[name]) or BF16
                views[name] = recode(views[name], Dense(dtype))
        is_decoded = base.is_converted or any(map(_is_quantized, base.views.values()))
        model = self._resize_vocabulary(replace(base, views=views, is_converted=is_decoded))
        if not self._twins:
            return model
        # The head is left out again if it equals the embedding. The files may never have had it.
        model = settle_tying(model)
        dropped = {name: why for name, why in base.dropped.items() if name not in model.views}
        return replace(model, dropped=dropped)

    def _resize_vocabulary(self, model: Model) -> Model:
        ends = [name for name in (self._embedding, self._head) if name is not None]
        growths = {
            name: _count_rows(model.views[name]) - _count_rows(self._base.views[name])
            for name in ends
        }
        if len(set(growths.values())) > 1:
            heights = " and ".join(f"{_count_rows(model.views[name]):,}" for name in ends)
            message = (
                f"with the adapter, the embedding and the head have {heights} rows; "
                "save it with save_embedding_layers=True"
            )
            file = next(model.views[name].file for name in ends if growths[name])
            raise InvalidError("adapter-fits", message, file=file)
        growth = max(growths.values(), default=0)
        if not growth or model.config is None:
            return model
        change = f"changed {_VOCABULARY_KEY} by {growth:+,}, to fit the adapter's embedding"
        return replace(model, config=_grow(model.config, growth)).note_repair(CONFIG, change)


def _count_rows(view: View) -> int:
    return view.shape[0] if view.shape else 0


def _grow(config: Config, growth: int) -> Config:
    """Return a config whose vocabulary is larger, on each of the levels that state it."""
    grown = dict(config)
    if type(config.get(_VOCABULARY_KEY)) is int:
        grown[_VOCABULARY_KEY] += growth
    if isinstance(config.get("text_config"), dict):
        grown["text_config"] = _grow(config["text_config"], growth)
    return grown


def _find_stored_dtype(view: View) -> DType | None:
    """Return the dtype in which a tensor's values are stored, or None if they are quantized."""
    origin = next(view.origins())
    is_coded = not origin.is_dense or origin.dtype != view.dtype or origin.dtype.bits < 16
    return None if is_coded and view.dtype.is_float else view.dtype


def _is_quantized(view: View) -> bool:
    return _find_stored_dtype(view) is None

"""The two ways in which GGUF changes a tensor's values, and the check of a model's shapes."""

from collections.abc import Iterator, Mapping

from uqff.architectures.roles import NORMS, Role
from uqff.architectures.settings import Settings
from uqff.core.arrange import permute_rope
from uqff.core.shifted import Shifted
from uqff.core.view import View
from uqff.errors import InvalidError
from uqff.gguf_mapping.forms import GgufArchitecture
from uqff.quant.codec import Shape


def translate_values(
    known: GgufArchitecture, settings: Settings, role: Role, view: View, *, to_gguf: bool
) -> View:
    """Return a tensor's values as GGUF has them, or as a checkpoint does.

    Where a norm adds 1 to its weight, GGUF stores the sum. And for some architectures llama.cpp
    rotates neighbouring rows of Q and K together, where transformers pairs the halves of a head.
    """
    if known.architecture.norms_add_one and role in NORMS:
        return Shifted(view, 1 if to_gguf else -1)
    if known.form.has_adjacent_rope and role in (Role.QUERY, Role.KEY):
        heads = settings.heads if role == Role.QUERY else settings.kv_heads
        return permute_rope(view, heads, to_adjacent=to_gguf)
    return view


def find_misfits(
    views: Mapping[str, View], shapes: Mapping[str, Shape], rule: str, who_calls: str
) -> Iterator[InvalidError]:
    """Yield an error for each tensor that is missing, of another shape, or not of floats."""
    for name, shape in shapes.items():
        view = views.get(name)
        if view is None:
            yield InvalidError(rule, f"it is missing, and {who_calls} for it", tensor=name)
        elif view.shape != shape or not view.dtype.is_float:
            found = f"{view.codec.name} {list(view.shape)}"
            message = f"it is {found}, and {who_calls} for floats of {list(shape)}"
            yield InvalidError(rule, message, file=view.file, tensor=view.name)

"""Finding the base model's tensor that an adapter's name stands for.

An adapter has the names that the model had in memory. Those depend on the release of transformers,
and on whether the whole model was loaded, its text model, or its body without the head.
"""

from collections import defaultdict

from uqff.architectures.naming import find_published_names
from uqff.core.model import Model
from uqff.core.view import View
from uqff.errors import InvalidError, quote
from uqff.sources.lora.tensors import make_error

_CONTAINERS = frozenset({"language_model", "model", "text_model", "transformer"})
"""The modules that only hold the text model, and that one class has and another lacks."""


class Names:
    """The names of a base model's tensors."""

    def __init__(self, base: Model) -> None:
        self._base = base
        self._by_core: dict[str, list[str]] = defaultdict(list)
        for name in base.views:
            self._by_core[_cut_containers(name)].append(name)

    def find(self, name: str) -> str | None:
        """Return the base's name for a tensor, or None unless exactly one fits."""
        published = find_published_names([name], self._base.config).get(name, name)
        for spelling in (name, published):
            if spelling in self._base.views:
                return spelling
        found = self._by_core.get(_cut_containers(published), [])
        return found[0] if len(found) == 1 else None

    def require(self, name: str, tensor: View) -> str:
        """Do as `find` does, but raise an error that names the adapter's `tensor`."""
        found = self.find(name)
        if found is None:
            raise self.make_error(name, tensor)
        return found

    def make_error(self, name: str, tensor: View) -> InvalidError:
        """Make the error for an adapter's tensor that matches nothing."""
        message = (
            f"it is for {quote(name)}, which matches no tensor of {self._base.name}; "
            "give the model that the adapter was trained on"
        )
        return make_error(tensor, message, "adapter-fits")


def _cut_containers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _CONTAINERS)

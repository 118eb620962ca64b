"""Finding a layer's entry in an importance matrix, whose names are mistral.rs's or llama.cpp's."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from uqff.architectures.roles import Place, Role
from uqff.gguf_mapping.names import name_gguf_key
from uqff.quant.codec import Importance

# An entry describes a matrix's input. So matrices with one input can stand in for each other.
_ROLES_WITH_ONE_INPUT = (
    (Role.QUERY_KEY_VALUE, Role.QUERY, Role.KEY, Role.VALUE),
    (Role.GATE_UP, Role.GATE, Role.UP),
    (Role.EXPERT_GATE, Role.EXPERT_UP, Role.EXPERT_GATE_UP),
    (Role.SHARED_GATE_UP, Role.SHARED_GATE, Role.SHARED_UP),
)


class ImportanceMatrix(NamedTuple):
    """How much each column of each layer matters, as measured by running the model on text."""

    name: str  # of its file
    entries: Mapping[str, Callable[[], Importance]]  # each is read when it is called

    def read_entry(self, key: str, place: Place) -> Importance | None:
        """Return a weight for each column of a layer, or None if there is no entry for it."""
        for name in _list_entry_names(key, place):
            if name in self.entries:
                return self.entries[name]()
        return None


def _list_entry_names(key: str, place: Place) -> Iterator[str]:
    yield key
    stand_ins = next((roles for roles in _ROLES_WITH_ONE_INPUT if place.role in roles), ())
    for role in (place.role, *stand_ins):
        if gguf_key := name_gguf_key(place._replace(role=role)):
            yield f"{gguf_key}.weight"

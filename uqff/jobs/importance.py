"""Finding a layer's entry in an importance matrix, whose names are mistral.rs's or llama.cpp's."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache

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


class ImportanceMatrix:
    """How much each column of each layer matters, as measured by running the model on text.

    Attributes:
        name: The name of its file.
        entries: A function that reads each entry. It reads once, however many variants ask.
    """

    def __init__(self, name: str, entries: Mapping[str, Callable[[], Importance]]) -> None:
        self.name = name
        self.entries = {key: cache(read) for key, read in entries.items()}

    def read_entry(self, key: str, place: Place, *other_keys: str) -> Importance | None:
        """Return a weight for each column of a layer, or None if there is no entry for it."""
        for name in (*_list_entry_names(key, place), *other_keys):
            if name in self.entries:
                return self.entries[name]()
        return None


def _list_entry_names(key: str, place: Place) -> Iterator[str]:
    yield key
    stand_ins = next((roles for roles in _ROLES_WITH_ONE_INPUT if place.role in roles), ())
    for role in (place.role, *stand_ins):
        if gguf_key := name_gguf_key(place._replace(role=role)):
            yield f"{gguf_key}.weight"

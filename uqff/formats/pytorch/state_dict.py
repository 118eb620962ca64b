"""Finding a model's tensors in the value of a pickle, and listing all else that is there.

A training checkpoint keeps the `state_dict` under one of a few keys, beside the optimizer and the
like. That dict alone is then taken. Any other nesting gives names with dots, such as "ema.weight".
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from uqff import limits
from uqff.errors import InvalidError, MalformedError, locate_errors, quote
from uqff.formats.pytorch.pickles import DICT, Instance, Name
from uqff.formats.pytorch.tensors import PickledTensor, describe_tensor

_STATE_DICT_KEYS = (
    *("state_dict", "model_state_dict", "model_state", "model", "module"),
    *("net", "network", "weights", "params"),
)
_DICT_CLASSES = (DICT, "collections.OrderedDict", "collections.defaultdict")
_LONE_NAME = "tensor"  # for a pickle that is one tensor, and no container
_NO_TENSOR = "no tensor"
_MAX_KEY_BITS = 64
_SAMPLED_VALUES = 10_000  # A state_dict shows a tensor long before this.


@dataclass(slots=True)
class StateDict:
    """The tensors of a pickle, and for all else that it holds, the reason why it was skipped."""

    tensors: dict[str, PickledTensor] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)


def _is_dict(value: Any) -> bool:
    """Tell a dict. Python 2 gave an OrderedDict its items as an argument, which we do not read."""
    if not isinstance(value, Instance) or value.maker not in _DICT_CLASSES:
        return False
    return bool(value.entries) or not value.arguments


def _name_key(key: Any, number: int) -> str:
    """Spell a key as a part of a name. One that is no text or integer goes by its place."""
    if type(key) is int and key.bit_length() <= _MAX_KEY_BITS:
        return str(key)
    if type(key) is not str:
        return f"#{number}"
    limits.NAME_LENGTH.check(len(key))
    try:
        key.encode()
    except UnicodeEncodeError:
        message = f"the key {quote(key)} holds half of a surrogate pair, which is no character"
        raise MalformedError("pytorch-pickle", message) from None
    return key


class _Search:
    """One pass over a pickle's value. Each container is entered once, however often it is used."""

    def __init__(self) -> None:
        self.found = StateDict()
        self._entered: set[int] = set()
        self._entry_count = 0
        self._names_length = 0

    def _list_entries(self, container: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        """Yield the name and the value of each entry in a dict, list or tuple."""
        if isinstance(container, Instance):
            pairs = zip(container.entries[::2], container.entries[1::2], strict=True)
        else:
            pairs = zip(range(len(container)), container, strict=True)
        for number, (key, value) in enumerate(pairs):
            name = prefix + _name_key(key, number)
            self._entry_count += 1
            self._names_length += len(name)
            limits.NAME_LENGTH.check(len(name))
            if self._entry_count > limits.PICKLE_ENTRIES.maximum:
                raise limits.PICKLE_ENTRIES.make_error()
            if self._names_length > limits.PICKLE_NAMES_LENGTH.maximum:
                raise limits.PICKLE_NAMES_LENGTH.make_error()
            yield name, value

    def descend_to_state_dict(self, root: Any) -> Any:
        """Follow the keys under which trainers keep a model, and skip what lies beside them."""
        prefix = ""
        for _ in range(limits.NESTING.maximum):
            inner = _find_state_dict(root)
            if inner is None:
                return root
            key, state_dict = inner
            for name, _value in self._list_entries(root, prefix):
                if name != prefix + key:
                    self.found.skipped[name] = f"outside the state_dict {prefix + key!r}"
            root, prefix = state_dict, f"{prefix}{key}."
        raise limits.NESTING.make_error()

    def visit(self, name: str, value: Any, depth: int) -> list[tuple[str, str]]:
        """Add the tensors in a value. Return what was skipped in it, as names and reasons."""
        if _is_dict(value) or type(value) in (list, tuple):
            return self._enter(name, value, depth)
        if depth == 0:
            name = _LONE_NAME
        if isinstance(value, Name):
            return [(name, f"the name {quote(value.text)}")]
        if not isinstance(value, Instance):
            return [(name, _NO_TENSOR)]
        with locate_errors(tensor=name):
            tensor = describe_tensor(value)
        if isinstance(tensor, str):
            return [(name, tensor)]
        if self.found.tensors.setdefault(name, tensor) is not tensor:
            raise InvalidError("names-unique", "two tensors have this name", tensor=name)
        return []

    def _enter(self, name: str, container: Any, depth: int) -> list[tuple[str, str]]:
        if id(container) in self._entered and container:
            return [(name, "a container that came before under another name")]
        self._entered.add(id(container))
        limits.NESTING.check(depth + 1)
        is_sequence = not isinstance(container, Instance)
        if is_sequence and all(type(item) in (int, float, str) for item in container):
            return [(name, _NO_TENSOR)] if depth else []  # such as a long history of losses
        tensor_count, skipped = len(self.found.tensors), []
        for inner_name, value in self._list_entries(container, f"{name}." if depth else ""):
            skipped += self.visit(inner_name, value, depth + 1)
        has_tensors = len(self.found.tensors) > tensor_count
        if depth and not has_tensors and all(reason == _NO_TENSOR for _, reason in skipped):
            return [(name, _NO_TENSOR)]
        return skipped


def _find_state_dict(root: Any) -> tuple[str, Instance] | None:
    """Return the one entry of a dict that has a state_dict's key and may be one, if there is one.

    Trainers also keep settings under such keys, so a dict of plain values does not count.
    """
    if not _is_dict(root):
        return None
    named = {
        key: value
        for key, value in zip(root.entries[::2], root.entries[1::2], strict=True)
        if type(key) is str and key in _STATE_DICT_KEYS and _is_dict(value)
    }
    candidates = [(key, value) for key, value in named.items() if _leads_to_tensors(value)]
    return candidates[0] if len(candidates) == 1 else None


def _leads_to_tensors(start: Instance) -> bool:
    """Tell whether torch has pickled any of the first values of a dict and the dicts within it."""
    values = [start]
    for value in values:  # The list grows on the way.
        if isinstance(value, Instance) and value.maker.startswith(("torch._", "torch.tensor.")):
            return True
        if _is_dict(value):
            values += value.entries[1 : 2 * (_SAMPLED_VALUES - len(values)) : 2]
    return False


def find_state_dict(root: Any) -> StateDict:
    """Find the model's tensors in the value of a pickle.

    Raises:
        UqffError: A tensor or a name is damaged, or the value passes a limit.
    """
    search = _Search()
    skipped = search.visit("", search.descend_to_state_dict(root), 0)
    search.found.skipped.update(skipped)
    return search.found

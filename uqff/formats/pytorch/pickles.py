"""Reading a pickle as data. Nothing that it names is ever imported, looked up or called.

A pickle is a program for a stack machine. `pickletools` splits it into instructions, and the
machine here follows them with inert values: a name stays a `Name`, and a call becomes an `Instance`
that records what would have been called.

A value may be nested to any depth, hold itself, or be used millions of times. So no value is ever
hashed, compared, copied or printed here, and the work is in proportion to the pickle's length.
Callers must take the same care.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from uqff import limits
from uqff.errors import MalformedError, quote

DICT = "builtins.dict"
PERSISTENT_ID = "persistent id"

_MAX_NAME_LENGTH = 200  # of a module or a class; a longer name is none that we know, and is cut

# The instructions that push their argument.
_LITERALS = frozenset(
    {
        *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "BINFLOAT"),
        *("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINSTRING", "SHORT_BINSTRING"),
        *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8", "NONE"),
    }
)


@dataclass(frozen=True, slots=True)
class Name:
    """A class or function that the pickle names, such as "torch.FloatStorage"."""

    text: str


@dataclass(slots=True, eq=False, repr=False)
class Instance:
    """The description of an object that the pickle asks for. A dict and a set are ones too.

    Attributes:
        maker: The name of the class or function that would make it.
        arguments: What that would be called with.
        entries: The keys and values that would be set in it, alternating.
        has_state: Whether it would then be given a state, which may change anything about it.
    """

    maker: str
    arguments: tuple[Any, ...] = ()
    entries: list[Any] = field(default_factory=list)
    has_state: bool = False


def _expect(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise ValueError(f"it needs a {kind.__name__}, and finds a {type(value).__name__}")
    return value


def _make_name(module: Any, name: Any) -> Name:
    return Name(".".join(_expect(part, str)[:_MAX_NAME_LENGTH] for part in (module, name)))


def _describe_call(maker: Any, arguments: Any, _keywords: Any = None) -> Instance:
    return Instance(maker.text if isinstance(maker, Name) else "object", _expect(arguments, tuple))


def _append_items(target: Any, *items: Any) -> Any:
    if type(target) is list:
        target.extend(items)
    else:
        _expect(target, Instance)  # We never look into a set or a subclass of list.
    return target


def _set_items(target: Any, *entries: Any) -> Any:
    if len(entries) % 2:
        raise ValueError("a key lacks its value")
    _expect(target, Instance).entries.extend(entries)
    return target


def _set_state(target: Any, _state: Any) -> Any:
    _expect(target, Instance).has_state = True
    return target


class _Step(NamedTuple):
    """An instruction that replaces values at the top of the stack with one that is made of them."""

    taken_count: int  # with `takes_marked`, the values from below the mark
    make: Callable[..., Any]
    takes_marked: bool = False  # whether it also takes all the values since the last mark


_STEPS = {
    "NEWTRUE": _Step(0, lambda: True),
    "NEWFALSE": _Step(0, lambda: False),
    "EMPTY_TUPLE": _Step(0, tuple),
    "TUPLE1": _Step(1, lambda *items: items),
    "TUPLE2": _Step(2, lambda *items: items),
    "TUPLE3": _Step(3, lambda *items: items),
    "TUPLE": _Step(0, lambda *items: items, takes_marked=True),
    "EMPTY_LIST": _Step(0, list),
    "APPEND": _Step(2, _append_items),
    "APPENDS": _Step(1, _append_items, takes_marked=True),
    "EMPTY_DICT": _Step(0, lambda: Instance(DICT)),
    "SETITEM": _Step(3, _set_items),
    "SETITEMS": _Step(1, _set_items, takes_marked=True),
    "EMPTY_SET": _Step(0, lambda: Instance("builtins.set")),
    "ADDITEMS": _Step(1, _append_items, takes_marked=True),
    "FROZENSET": _Step(0, lambda *_: Instance("builtins.frozenset"), takes_marked=True),
    "STACK_GLOBAL": _Step(2, _make_name),
    "REDUCE": _Step(2, _describe_call),
    "NEWOBJ": _Step(2, _describe_call),
    "NEWOBJ_EX": _Step(3, _describe_call),
    "BUILD": _Step(2, _set_state),
    "BINPERSID": _Step(1, lambda key: Instance(PERSISTENT_ID, _expect(key, tuple))),
}


class _Machine:
    """The state of a pickle's program. A wrong instruction raises a `ValueError` or `LookupError`.

    Attributes:
        stack: The values since the last mark.
    """

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def _pop_marked(self) -> list[Any]:
        marked, self.stack = self.stack, self._below_marks.pop()
        return marked

    def follow(self, instruction: str, argument: Any) -> None:
        if instruction in _LITERALS:
            self.stack.append(argument)
        elif step := _STEPS.get(instruction):
            marked = self._pop_marked() if step.takes_marked else []
            taken = [self.stack.pop() for _ in range(step.taken_count)]
            self.stack.append(step.make(*reversed(taken), *marked))
        elif instruction in ("BINPUT", "LONG_BINPUT"):
            self._memo[argument] = self.stack[-1]
        elif instruction == "MEMOIZE":
            self._memo[len(self._memo)] = self.stack[-1]
        elif instruction in ("BINGET", "LONG_BINGET"):
            self.stack.append(self._memo[argument])
        elif instruction == "MARK":
            self._below_marks.append(self.stack)
            self.stack = []
        elif instruction == "GLOBAL":
            module, _, name = argument.partition(" ")
            self.stack.append(_make_name(module, name))
        elif instruction == "POP":
            self.stack.pop()
        elif instruction == "POP_MARK":
            self._pop_marked()
        elif instruction not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"torch.save never writes the instruction {instruction}")


def parse_pickle(content: bytes, file_offset: int = 0) -> Any:
    """Return the value that a pickle describes.

    Args:
        content: The pickle.
        file_offset: Where it starts in its file, for errors.

    Returns:
        None, a bool, a number, a string, bytes, a `Name` or an `Instance`, or a list or tuple of
        any of these.

    Raises:
        MalformedError: The pickle is damaged.
        LimitError: It has too many instructions.
    """
    machine, position = _Machine(), 0
    try:
        for count, (opcode, argument, start) in enumerate(pickletools.genops(content)):
            if count == limits.PICKLE_INSTRUCTIONS.maximum:
                raise limits.PICKLE_INSTRUCTIONS.make_error()
            position = start or 0
            machine.follow(opcode.name, argument)
        return machine.stack.pop()
    except LookupError:
        cause = "it uses a value that it has not made"
    except (ValueError, DeprecationWarning) as error:  # A bad escape draws that warning.
        cause = quote(str(error))
    message = f"its pickle is damaged near byte {position:,} of {len(content):,}: {cause}"
    raise MalformedError("pytorch-pickle", message, offset=file_offset + position)

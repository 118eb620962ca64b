"""Recognising a tensor among the inert values of a pickle.

torch pickles a tensor as a call of one of a few functions, whose arguments say where its elements
lie in a *storage*: a flat array that is one member of the archive, and that tensors may share.
"""

from dataclasses import dataclass
from typing import Any, TypeGuard

from uqff import limits
from uqff.errors import MalformedError, quote
from uqff.formats.pytorch.pickles import PERSISTENT_ID, Instance, Name
from uqff.quant.codec import Shape
from uqff.quant.dtypes import DTYPES, DType

_STORAGE_DTYPES = {
    "torch.BoolStorage": DTYPES["bool"],
    "torch.ByteStorage": DTYPES["u8"],
    "torch.CharStorage": DTYPES["i8"],
    "torch.ShortStorage": DTYPES["i16"],
    "torch.IntStorage": DTYPES["i32"],
    "torch.LongStorage": DTYPES["i64"],
    "torch.HalfStorage": DTYPES["f16"],
    "torch.BFloat16Storage": DTYPES["bf16"],
    "torch.FloatStorage": DTYPES["f32"],
    "torch.DoubleStorage": DTYPES["f64"],
    "torch.ComplexFloatStorage": DTYPES["c64"],
    "torch.storage.UntypedStorage": DTYPES["u8"],
}
# The newer dtypes have no class of storage, and are named in the call. torch's element of F4 is a
# byte that holds two values.
_NAMED_DTYPES = {
    **{f"torch.{dtype.array_name}": dtype for dtype in DTYPES.values() if dtype.bits >= 8},
    "torch.float4_e2m1fn_x2": DTYPES["f4"],
}

# The functions that make a tensor, each with the number of its arguments. One more may follow.
_NAMES_DTYPE = "torch._utils._rebuild_tensor_v3"
_ARGUMENT_COUNTS = {
    "torch._utils._rebuild_tensor": 4,
    "torch._utils._rebuild_tensor_v2": 6,
    _NAMES_DTYPE: 7,
}
# These functions hand on the values of their first argument.
_WRAPPERS = (
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
)
# These make a tensor that has attributes, from a function, a class and that function's arguments.
_CALLERS = (
    "torch._tensor._rebuild_from_type",
    "torch._tensor._rebuild_from_type_v2",
    "torch.tensor._rebuild_from_type",
)
_PLAIN_CLASSES = ("torch.Tensor", "torch.nn.parameter.Parameter")
_MAX_WRAPPERS = 3


@dataclass(frozen=True, slots=True)
class PickledTensor:
    """What a pickle claims about one tensor. The last three fields count torch's elements.

    Attributes:
        storage_key: The name of its storage in the archive's folder `data`.
        storage_nbytes: The size of that storage.
        dtype: The type of its values.
        offset: Where its first element lies in the storage.
        shape: Its shape.
        strides: How far apart its elements lie along each axis.
    """

    storage_key: str
    storage_nbytes: int
    dtype: DType
    offset: int
    shape: Shape
    strides: tuple[int, ...]


def _is_size(value: Any) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 1 << 63


def _parse_sizes(values: Any, what: str) -> tuple[int, ...]:
    if type(values) is tuple:
        limits.RANK.check(len(values))
        if all(map(_is_size, values)):
            return values
    raise MalformedError("pytorch-pickle", f"its {what} is not made of unsigned integers")


def _parse_storage(value: Any) -> tuple[str, str, int]:
    """Return the class, the key and the number of elements of a storage."""
    match value:
        case Instance(maker, ("storage", Name(kind), str(key), _, count)) if (
            maker == PERSISTENT_ID and _is_size(count)
        ):
            limits.NAME_LENGTH.check(len(key))
            return kind, key, count
    raise MalformedError("pytorch-pickle", "it names no storage")


def _unwrap(call: Instance) -> Instance:
    """Return the call that makes the values of a parameter, or of a tensor with attributes."""
    for _ in range(_MAX_WRAPPERS):
        match call:
            case Instance(has_state=True):
                break
            case Instance(maker, (Instance() as inner, *_)) if maker in _WRAPPERS:
                call = inner
            case Instance(maker, (Name(function), Name(kind), tuple(arguments), _)) if (
                maker in _CALLERS
            ):
                call = Instance(function, arguments) if kind in _PLAIN_CLASSES else Instance(kind)
    return call


def _has_pending_sign(flags: Any) -> bool:
    """torch may put off negating or conjugating a tensor, and then saves a dict that says so."""
    return isinstance(flags, Instance) and bool(flags.entries)


def describe_tensor(value: Instance) -> PickledTensor | str:
    """Return the tensor that an object is, or else a few words on what it is.

    Raises:
        MalformedError: It is a call that makes a tensor, with arguments that torch never gives.
        LimitError: Its shape is too large.
    """
    call = _unwrap(value)
    count = _ARGUMENT_COUNTS.get(call.maker)
    if count is None or call.has_state or call.entries:
        return f"an object made by {quote(call.maker)}"
    if len(call.arguments) not in (count, count + 1):
        raise MalformedError("pytorch-pickle", f"{call.maker} has {len(call.arguments)} arguments")
    if _has_pending_sign(call.arguments[-1]) and len(call.arguments) > count:
        return "a tensor that is still to be negated or conjugated"

    storage, offset, shape, strides = call.arguments[:4]
    kind, key, storage_size = _parse_storage(storage)
    dtype = storage_dtype = _STORAGE_DTYPES.get(kind)
    if call.maker == _NAMES_DTYPE:
        named = call.arguments[count - 1]
        if not isinstance(named, Name):
            raise MalformedError("pytorch-pickle", "it names no dtype")
        kind, dtype = named.text, _NAMED_DTYPES.get(named.text)
    if dtype is None or storage_dtype is None:
        return f"a tensor of {quote(kind)}, which safetensors cannot hold"

    [offset] = _parse_sizes((offset,), "offset")
    shape, strides = _parse_sizes(shape, "shape"), _parse_sizes(strides, "list of strides")
    if len(shape) != len(strides):
        raise MalformedError("pytorch-pickle", "it needs one stride for each axis")
    limits.check_shape(shape)
    return PickledTensor(key, storage_dtype.nbytes(storage_size), dtype, offset, shape, strides)

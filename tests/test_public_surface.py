"""What programs may rely on. Lines may be added to public_surface.txt; none may change or go."""

import dataclasses
import importlib
import inspect
import typing
from pathlib import Path

import click

import uqff
from uqff.cli import cli
from uqff.conformance.results import Report
from uqff.jobs.bytemap.result import ByteMap

MODULES = (
    "uqff",
    "uqff.records",
    "uqff.safetensors",
    "uqff.safetensors.numpy",
    "uqff.safetensors.torch",
    "uqff.testing",
)
PRINTED_ONLY = (Report, ByteMap)  # the JSON of commands that have no function


def signature(function):
    found = inspect.signature(function)
    parameters = [
        p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"
    ]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def fields(kind):
    """The fields of a result and of the results within it, which are also the keys of `--json`."""
    for inner in typing.get_args(kind):
        yield from fields(inner)
    if dataclasses.is_dataclass(kind):
        for name, inner in typing.get_type_hints(kind).items():
            yield f"field {kind.__name__}.{name}"
            yield from fields(inner)


def members(name, value):
    if inspect.isfunction(value):
        yield name + signature(value)
        yield from fields(value.__annotations__.get("return"))
    elif isinstance(value, property):
        yield name
        yield from fields(value.fget.__annotations__.get("return"))
    elif inspect.isclass(value):
        built_by_us = value in (uqff.Tensor, uqff.Checkpoint) or dataclasses.is_dataclass(value)
        bases = [base.__name__ for base in value.__bases__ if base is not object]
        yield (
            name
            + (signature(value.__init__) if not bases and not built_by_us else "")
            + "".join(f" < {b}" for b in bases)
        )
        yield from fields(value)
        for key, member in vars(value).items():
            if not key.startswith("_") and not dataclasses.is_dataclass(value):
                yield from members(
                    f"{name}.{key}",
                    getattr(value, key) if isinstance(member, classmethod) else member,
                )
    else:
        yield name + (signature(value) if inspect.ismethod(value) else "")


def flags(name, command):
    yield name
    for parameter in command.params:
        choices = (
            f" {'|'.join(parameter.type.choices)}"
            if isinstance(parameter.type, click.Choice)
            else ""
        )
        for option in parameter.opts:
            shown = option.upper() if isinstance(parameter, click.Argument) else option
            yield f"{name} {shown}{choices}"
    for key in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from flags(f"{name} {key}", command.get_command(None, key))


def surface():
    lines = {*flags("$ uqff", cli), *(line for kind in PRINTED_ONLY for line in fields(kind))}
    for module in map(importlib.import_module, MODULES):
        lines.update(
            line
            for name in module.__all__
            for line in members(f"{module.__name__}.{name}", getattr(module, name))
        )
    return sorted(lines)


def split_line(line):
    """A line's subject, what may be passed by position, and its keywords or choices."""
    if line.startswith("$"):
        subject, _, choices = line.rpartition(" ")
        return subject, [], set(choices.split("|"))
    subject, _, parameters = line.removesuffix(")").partition("(")
    positional, _, keywords = parameters.partition(", *, ")
    return subject, positional.split(", "), set(keywords.split(", "))


def extends(line, earlier):
    """Whether a line allows every call that an earlier one did. A default may have become None."""
    (subject, positional, named), (old_subject, old_positional, old_named) = map(
        split_line, (line, earlier)
    )

    def spell(old):
        return {old, f"{old.partition('=')[0]}=None"}

    return (
        subject == old_subject
        and len(positional) == len(old_positional)
        and all(new in spell(old) for new, old in zip(positional, old_positional, strict=True))
        and all(named & spell(old) for old in old_named)
    )


PINNED = Path(__file__).with_name("public_surface.txt").read_text("utf-8").splitlines()


def test_everything_public_is_pinned():
    assert sorted(set(surface()) - set(PINNED)) == []


def test_everything_pinned_is_still_there():
    current = surface()
    outdated = set(PINNED) - set(current)
    assert [old for old in outdated if not any(extends(line, old) for line in current)] == []


def test_a_line_that_loses_something_does_not_extend_the_earlier_one():
    assert extends("f(a, b=None, *, c=1, d=2)", "f(a, b, *, c=1)")
    assert not extends("f(b, a, *, c=1)", "f(a, b, *, c=1)")
    assert not extends("f(a, *, d=2)", "f(a, *, c=1)")
    assert not extends("f(a, *, c=2)", "f(a, *, c=1)")
    assert not extends("$ uqff x --to a|c", "$ uqff x --to a|b")


def test_the_package_lists_its_names():
    assert dir(uqff) == sorted(uqff.__all__)
    assert not hasattr(uqff, "nothing")

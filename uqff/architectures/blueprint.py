"""From a config.json to the tensors that its checkpoint holds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from uqff import limits
from uqff.architectures.description import Architecture
from uqff.architectures.parts import Linear, ModulePart, Parameter, list_norm
from uqff.architectures.registry import find_architecture, get_class_name, read_settings
from uqff.architectures.roles import Place, Role
from uqff.architectures.settings import Settings, make_config_error
from uqff.architectures.tying import is_tied
from uqff.core.model import Model
from uqff.core.view import View
from uqff.errors import locate_errors
from uqff.quant.codec import Shape

# A config's counts size loops, so they may exceed the tensors at hand only by so much. The slack
# allows for lost shards.
_SLACK_FACTOR, _SLACK = 20, 10_000


class PlacedPart(NamedTuple):
    """A part of a model, with what comes before its names in the checkpoint."""

    prefix: str
    block: int | None
    part: ModulePart


@dataclass(frozen=True, slots=True)
class Blueprint:
    """The text model that a config calls for. Other towers are not listed."""

    architecture: Architecture
    body: list[PlacedPart]  # the embedding, the blocks and the final norm
    head: PlacedPart | None  # None in an embedding model
    is_tied: bool

    @property
    def parts(self) -> list[PlacedPart]:
        return self.body if self.head is None else [*self.body, self.head]

    def list_shapes(self) -> dict[str, Shape]:
        """Return every tensor's shape by its name, with experts as its checkpoints hold them."""
        shapes = {
            prefix + name: shape
            for prefix, _, part in self.parts
            for name, shape in part.list_tensors()
        }
        if self.head is not None and self.is_tied:
            del shapes[f"{self.head.prefix}{self.architecture.head}.weight"]
        return shapes

    def list_places(self) -> dict[str, Place]:
        """Return the role and the block of every key, with experts under the keys of stacks."""
        return {
            prefix + key: Place(role, block)
            for prefix, block, part in self.parts
            for key, role in part.list_roles()
        }


def draw_blueprint(
    config: Mapping[str, Any] | None,
    views: Mapping[str, View] | None = None,
    *,
    headless: bool = False,
) -> Blueprint | None:
    """Work out what a config calls for, or return None if its architecture is unknown.

    Args:
        config: The content of config.json.
        views: The tensors that came with it, if it is from a file. They bound its counts.
        headless: Take it for an embedding model, which has no head and no `model.` in its names.
            Not every such model says so in its config.

    Raises:
        InvalidError: A size is missing or absurd.
    """
    architecture = find_architecture(config)
    if config is None or architecture is None:
        return None
    settings = read_settings(config)
    headless = headless or is_headless_class(config)
    prefix = "" if headless else architecture.prefix + architecture.body
    body = list(_list_body(architecture, settings, prefix, _bound_tensor_count(views)))
    head = None
    if not headless:
        rows, has_bias = settings.get_size("vocab_size"), settings.get_flag(architecture.head_bias)
        matrix = Linear(architecture.head, Role.HEAD, rows, settings.hidden, has_bias)
        head = PlacedPart(architecture.prefix, None, matrix)
    return Blueprint(architecture, body, head, is_tied(config))


def draw_blueprint_of(model: Model) -> Blueprint | None:
    """Like `draw_blueprint`, for an open model, whose names tell whether it is headless."""
    architecture = find_architecture(model.config)
    if architecture is None:
        return None
    headless = any(name.startswith(f"{architecture.blocks}.") for name in model.views)
    with locate_errors(model.folder.path("config.json")):
        return draw_blueprint(model.config, model.views, headless=headless)


def is_headless_class(config: Mapping[str, Any]) -> bool:
    """Tell whether a config names a bare model, such as `Qwen3Model`, that has no head."""
    return get_class_name(config).endswith("Model")


def _bound_tensor_count(views: Mapping[str, View] | None) -> int:
    if views is None:
        return limits.TENSOR_COUNT.maximum
    held = 0
    for view in views.values():
        is_stack = len(view.shape) == 3 and view.size > 0
        held += view.shape[0] if is_stack else 1
    return min(_SLACK_FACTOR * held + _SLACK, limits.TENSOR_COUNT.maximum)


def _list_block(architecture: Architecture, settings: Settings, block: int) -> Iterator[ModulePart]:
    yield from architecture.attention(settings, block)
    yield from architecture.mlp(settings, block)
    for key, role in architecture.norms.items():
        yield from list_norm(key, role, settings.hidden, architecture.norms_have_bias)


def _list_body(
    architecture: Architecture, settings: Settings, prefix: str, most_tensors: int
) -> Iterator[PlacedPart]:
    shape = (settings.get_size("vocab_size") + architecture.extra_embedding_rows, settings.hidden)
    embedding = Parameter(f"{architecture.embedding}.weight", Role.EMBEDDING, shape)
    yield PlacedPart(prefix, None, embedding)

    tensor_count = 0
    for block in range(settings.blocks):
        for part in _list_block(architecture, settings, block):
            tensor_count += part.count_tensors()
            if tensor_count > most_tensors:
                claim = f"its counts of blocks and experts call for more than {most_tensors:,}"
                raise make_config_error(f"{claim} tensors, far too many")
            yield PlacedPart(f"{prefix}{architecture.blocks}.{block}.", block, part)

    for part in architecture.other_parts(settings):
        yield PlacedPart(prefix, None, part)
    if architecture.final_norm is None:
        return
    has_bias = architecture.norms_have_bias
    for part in list_norm(architecture.final_norm, Role.FINAL_NORM, settings.hidden, has_bias):
        yield PlacedPart(prefix, None, part)

"""From a config.json to the tensors that its checkpoint holds, and to the names of its UQFF 0.x records."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from uqff import limits
from uqff.core.view import View
from uqff.models.architectures import Architecture, architecture, class_name, is_tied, sizes
from uqff.models.modules import PROJECTIONS, Experts, Linear, Part, Plain, Shape, norm
from uqff.models.sizes import Config, Sizes, bad_config

# A config's counts size loops, so they may be only so far beyond the tensors at hand. Lost shards explain the slack.
_SLACK_FACTOR, _SLACK = 20, 10_000

RecordOrder = list[tuple[str, Shape]]


@dataclass(frozen=True, slots=True)
class Blueprint:
    """`tensors` has the text model's, under the checkpoint's names. `record_orders` starts with the most usual."""

    tensors: dict[str, Shape]
    record_orders: list[RecordOrder]


def _most_tensors(views: Mapping[str, View] | None) -> int:
    if views is None:
        return limits.TENSOR_COUNT.maximum
    held = sum(
        view.shape[0] if len(view.shape) == 3 and view.size else 1 for view in views.values()
    )
    return min(_SLACK_FACTOR * held + _SLACK, limits.TENSOR_COUNT.maximum)


def blueprint(
    config: Config, views: Mapping[str, View] | None = None, *, headless: bool = False
) -> Blueprint | None:
    """None for an unknown architecture. `views` are the tensors that the config came with, if it is from a file.

    An embedding model is `headless`, and its names lack `model.`. Not every such model says so in its config.
    """
    row = architecture(config)
    if row is None:
        return None
    c, most = sizes(config), _most_tensors(views)
    headless = headless or class_name(config).endswith("Model")
    body = list(_body(row, c, "" if headless else f"{row.prefix}model.", most))
    if headless:
        return Blueprint(
            dict(_tensors(body, c.hidden)), [_records(body, c.hidden)] if row.embeds else []
        )

    head = Linear(f"{row.prefix}lm_head", c.size("vocab_size"), c.hidden, c.flag(row.head_bias))
    tensors = dict(_tensors([*body, head], c.hidden))
    if is_tied(config):
        del tensors[f"{head.key}.weight"]

    # A tied model has a record for its head all the same.
    whole = [*body, head] if row.head_record_last else [head, *body]
    selections = [whole]
    if row.experts_only:
        selections.append(
            [part for part in whole if not (isinstance(part, Linear) and ".self_attn." in part.key)]
        )
    stackings = (
        (False, True)
        if row.stacks_records and any(isinstance(p, Experts) for p in body)
        else (False,)
    )
    orders = [_records(parts, c.hidden, stacked) for parts in selections for stacked in stackings]
    if row.embeds:
        orders.append(_records(list(_body(row, c, "", most)), c.hidden))
    return Blueprint(tensors, orders)


def _body(row: Architecture, c: Sizes, prefix: str, most: int) -> Iterator[Part]:
    yield Plain(f"{prefix}embed_tokens.weight", (c.size("vocab_size"), c.hidden))
    total = 0
    for block in range(c.blocks):
        norms = [part for name in row.norms for part in norm(name, c.hidden, row.norm_bias)]
        at = f"{prefix}layers.{block}."
        for part in (*row.attention(c, block), *row.mlp(c, block), *norms):
            total += len(part.names) * part.count if isinstance(part, Experts) else 1
            total += isinstance(part, Linear) and part.bias
            if total > most:
                raise bad_config(
                    f"its counts of blocks and experts call for more than {most:,} tensors, far too many"
                )
            yield (
                Plain(at + part.name, part.shape)
                if isinstance(part, Plain)
                else replace(part, key=at + part.key)
            )
    yield from norm(prefix + row.final_norm, c.hidden, row.norm_bias)


def _expert_shape(experts: Experts, projection: str, hidden: int) -> Shape:
    return (hidden, experts.width) if projection == "down_proj" else (experts.width, hidden)


def _each_expert(experts: Experts, hidden: int) -> Iterator[tuple[str, Shape]]:
    shapes = [
        (name, _expert_shape(experts, projection, hidden)) for name, projection in experts.names
    ]
    return (
        (f"{experts.key}.{number}.{name}", shape)
        for number in range(experts.count)
        for name, shape in shapes
    )


def _tensors(parts: list[Part], hidden: int) -> Iterator[tuple[str, Shape]]:
    for part in parts:
        if isinstance(part, Plain):
            yield part.name, part.shape
        elif isinstance(part, Experts):
            yield from ((f"{key}.weight", shape) for key, shape in _each_expert(part, hidden))
        else:
            yield f"{part.key}.weight", (part.rows, part.columns)
            if part.bias:
                yield f"{part.key}.bias", (part.rows,)


def _records(parts: list[Part], hidden: int, stacked: bool = False) -> RecordOrder:
    order: RecordOrder = []
    for part in parts:
        if isinstance(part, Experts) and stacked:
            order += [
                (f"{part.key}.{name}", (part.count, *_expert_shape(part, name, hidden)))
                for name in PROJECTIONS
            ]
        elif isinstance(part, Experts):
            order += _each_expert(part, hidden)
        elif isinstance(part, Linear) and part.records == "halves":
            parent = part.key.rpartition(".")[0]
            order += [
                (f"{parent}.{name}", (part.rows // 2, part.columns)) for name in PROJECTIONS[:2]
            ]
        elif isinstance(part, Linear) and part.records == "one":
            order.append((part.key, (part.rows, part.columns)))
    return order

"""The edits between the tensors of a plain model and those of mlx_lm, for `mlx_forms.py`."""

import re
from collections.abc import Mapping

from uqff.architectures.registry import find_architecture, find_architecture_of_class
from uqff.core.arrange import Concat, Fused, take_half, transpose
from uqff.core.model import Config
from uqff.core.shifted import Shifted
from uqff.core.view import View
from uqff.errors import UnsupportedError

_CONVOLUTION = re.compile(r"\.conv(1d)?\.weight$")
_NORM_PLUS_ONE = re.compile(
    r"(\.(input_layernorm|post_attention_layernorm|[qk]_norm)|^model\.norm)\.weight$"
)
_NUMBERED = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def _list_convolutions(views: Mapping[str, View], axis_of_one: int) -> list[str]:
    """transformers has [channels, 1, taps], and MLX [channels, taps, 1]."""
    return [
        name
        for name, view in views.items()
        if _CONVOLUTION.search(name) and len(view.shape) == 3 and view.shape[axis_of_one] == 1
    ]


def put_taps_first(views: dict[str, View], config: Config) -> None:
    views |= {name: transpose(views[name]) for name in _list_convolutions(views, 1)}


def put_taps_last(views: dict[str, View], config: Config) -> None:
    views |= {name: transpose(views[name]) for name in _list_convolutions(views, 2)}


def take_one_from_norms(views: dict[str, View], config: Config) -> None:
    """mlx_lm adds the 1 when it turns the convolutions, so they show whether it has."""
    if _list_convolutions(views, 2):
        views |= {name: Shifted(views[name], -1) for name in filter(_NORM_PLUS_ONE.search, views)}


def number_dense_mlps(views: dict[str, View], config: Config) -> None:
    for name in list(views):
        if match := re.fullmatch(
            r"(.+\.feed_forward)\.(gate_proj|down_proj|up_proj)\.weight", name
        ):
            views[f"{match[1]}.{_NUMBERED[match[2]]}.weight"] = views.pop(name)


def name_dense_mlps(views: dict[str, View], config: Config) -> None:
    for stack, matrix in _NUMBERED.items():
        for name in [name for name in views if name.endswith(f".feed_forward.{matrix}.weight")]:
            views[name.replace(f".{matrix}.", f".{stack}.")] = views.pop(name)


# For Granite 4, from the module of `input_linear` and `output_linear` to that of MLX's three.
_GRANITE_MLPS = {".block_sparse_moe.": ".block_sparse_moe.switch_mlp.", ".shared_mlp.": ".mlp."}


def split_granite_mlps(views: dict[str, View], config: Config) -> None:
    """Beside experts, the shared MLP stays fused."""
    module = ".block_sparse_moe." if config.get("num_local_experts") else ".shared_mlp."
    for name in list(views):
        block, _, rest = name.partition(module)
        start = block + _GRANITE_MLPS[module]
        if rest == "output_linear.weight":
            views[f"{start}down_proj.weight"] = views.pop(name)
        elif rest == "input_linear.weight" and len(views[name].shape) >= 2:
            fused = views.pop(name)
            views[f"{start}gate_proj.weight"] = take_half(fused, 0)
            views[f"{start}up_proj.weight"] = take_half(fused, 1)


def fuse_granite_mlps(views: dict[str, View], config: Config) -> None:
    for module, mlx_module in _GRANITE_MLPS.items():
        for name in [name for name in views if name.endswith(f"{mlx_module}gate_proj.weight")]:
            block = name.partition(mlx_module)[0]
            names = [f"{block}{mlx_module}{matrix}.weight" for matrix in _NUMBERED]
            gate, down, up = map(views.get, names)
            if not (gate and down and up and gate.size and gate.shape == up.shape):
                continue  # the check against the config will tell of it
            for part in names:
                del views[part]
            views[f"{block}{module}output_linear.weight"] = down
            views[f"{block}{module}input_linear.weight"] = (
                Fused(gate, up)
                if len(gate.shape) == 3
                else Concat([gate, up], (2 * gate.shape[0], *gate.shape[1:]))
            )


def refuse_absorbed_attention(views: dict[str, View], config: Config) -> None:
    for name in views:
        if ".embed_q." in name:
            message = (
                "mlx_lm has cut kv_b_proj into embed_q and unembed_out, which is not undone here; "
                "start from the model's original release"
            )
            raise UnsupportedError("source-method", message, file=views[name].file, tensor=name)


def add_one_to_norms(views: dict[str, View], config: Config) -> None:
    views |= {name: Shifted(views[name], 1) for name in filter(_NORM_PLUS_ONE.search, views)}


def restore_model_type(views: dict[str, View], config: Config) -> None:
    """mlx_lm has one name for several architectures, which the config's class tells apart."""
    named, of_class = find_architecture(config), find_architecture_of_class(config)
    architecture = named if of_class is None or of_class.towers else of_class
    if architecture is not None:
        config["model_type"] = architecture.name

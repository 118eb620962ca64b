"""Checkpoints that torch saves. `python -m tests.interop.torch_saves FOLDER` makes the fixtures."""

import argparse
import sys
from pathlib import Path
from unittest import mock

from tests.peers import need

DTYPES = (
    *("bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "float4_e2m1fn_x2"),
    *("float8_e5m2", "float8_e4m3fn", "float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz"),
)


def make_variety():
    """Tensors of every dtype, and of every way to lie in a storage."""
    torch = need("torch")
    torch.manual_seed(0)
    tensors = {}
    for name in DTYPES:
        dtype = getattr(torch, name)
        top = 2 if name == "bool" else 100  # no byte makes a NaN
        tensors[name] = torch.randint(top, (2, 4 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    grid, cube = torch.randn(6, 8), torch.randn(2, 3, 4, 5).half()
    noted = torch.randn(3)
    noted.note = "an attribute"
    noted_parameter = torch.nn.Parameter(torch.randn(3))
    noted_parameter.note = "an attribute"
    return tensors | {
        "grid": grid,
        "tied": grid.detach(),
        "same object": grid,
        "rows": grid[2:5],
        "columns": grid[:, 3:7],
        "steps": grid[1::2, ::3],
        "transposed": grid.t(),
        "transposed part": grid[1:4, 2:].t(),
        "diagonal": grid.diagonal(1),
        "windows": grid[0].unfold(0, 3, 1),
        "expanded": grid[1].expand(3, 2, 8),
        "scalar": grid[4, 4],
        "empty": torch.empty(0, 3),
        "empty part": grid[6:],
        "channels last": cube.contiguous(memory_format=torch.channels_last),
        "permuted": cube.permute(2, 0, 3, 1),
        "transposed stack": cube.transpose(-1, -2),
        "transposed f4": tensors["float4_e2m1fn_x2"].t(),
        "columns of u16": tensors["uint16"][:, 1:3],
        "parameter": torch.nn.Parameter(grid[1:3].clone()),
        "noted": noted,
        "noted parameter": noted_parameter,
        "größe.权重": torch.arange(3),
    }


def save_big_endian(tensors, path):
    """Save as torch does on a big-endian machine. The tensors' storages are left swapped."""
    torch = need("torch")
    for tensor in {
        tensor.untyped_storage().data_ptr(): tensor for tensor in tensors.values()
    }.values():
        tensor.untyped_storage().byteswap(tensor.dtype)
    with mock.patch.object(sys, "byteorder", "big"):
        torch.save(tensors, path)


def describe(tensor):
    """The dtype, shape and bytes of a tensor, in a form that compares NaNs too."""
    torch = need("torch")
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return tensor.dtype, tuple(tensor.shape), dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def make_training_checkpoint():
    torch = need("torch")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    return {
        "epoch": 3,
        "args": argparse.Namespace(lr=0.1, tags={"a"}),
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
    }


def write_fixtures(folder):
    torch, safetensors = need("torch"), need("safetensors.torch")
    torch.save(make_variety(), folder / "variety.pt")
    save_big_endian(make_variety(), folder / "variety-big-endian.pt")
    torch.save(make_training_checkpoint(), folder / "training.pt", pickle_protocol=5)
    torch.save({"a": torch.ones(2, 3).t()}, folder / "small.pt")
    for name in ("variety", "training"):
        loaded = torch.load(folder / f"{name}.pt", weights_only=False)
        copies = {
            key: torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
            for key, tensor in loaded.get("model", loaded).items()
        }
        safetensors.save_file(copies, folder / f"{name}.safetensors")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))

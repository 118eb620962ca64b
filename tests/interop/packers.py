"""Make `fixtures/real/packers` with the packers of AutoGPTQ and AutoAWQ, and record their values.

Neither package installs beside a current transformers, so no test calls this. To run it:

    pip install torch transformers safetensors
    pip install --no-deps auto-gptq==0.7.1 autoawq==0.2.7.post3
    python tests/interop/packers.py FOLDER
"""

import importlib
import importlib.util
import json
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import save_file

ROWS, COLUMNS, GROUP = 32, 96, 32


def import_alone(name):
    """Import a module without its packages' own code, which needs an older transformers."""
    top, *parts, _ = name.split(".")
    root = Path(importlib.util.find_spec(top).submodule_search_locations[0])
    for depth in range(len(parts) + 1):
        package = types.ModuleType(".".join([top, *parts[:depth]]))
        package.__path__ = [str(root.joinpath(*parts[:depth]))]
        package.__spec__ = importlib.util.spec_from_loader(package.__name__, None, is_package=True)
        package.__spec__.submodule_search_locations = package.__path__
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(name)


def draw_layer(bits, groups):
    """Return a layer whose weights lie on a grid, with the grid's scales and zero points."""
    count = int(groups.max()) + 1
    scales = (torch.rand(ROWS, count) / 50 + 0.01).half().float()
    zeros = torch.randint(1, 2**bits, (ROWS, count)).float()
    linear = torch.nn.Linear(COLUMNS, ROWS, bias=False)
    codes = torch.randint(0, 2**bits, (ROWS, COLUMNS))
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros


def save(name, layer, decoded, settings):
    folder = Path(sys.argv[1], name)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {f"fc.{key}": value.contiguous() for key, value in layer.state_dict().items()}
    tensors["fc.scales"] = tensors["fc.scales"].half()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}) + "\n")
    (folder / "decoded.f32").write_bytes(decoded.contiguous().numpy().astype("<f4").tobytes())


def main():
    torch.manual_seed(0)
    gptq = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    in_order = torch.arange(COLUMNS) // GROUP
    for bits, is_reordered in [(2, False), (3, False), (4, True), (8, False)]:
        groups = in_order[torch.randperm(COLUMNS)] if is_reordered else in_order
        layer = gptq.QuantLinear(bits, GROUP, COLUMNS, ROWS, False, weight_dtype=torch.float32)
        layer.pack(*draw_layer(bits, groups), groups.int())
        settings = {"bits": bits, "group_size": GROUP, "desc_act": is_reordered, "sym": False}
        decoded = layer(torch.eye(COLUMNS)).T
        save(f"gptq{bits}", layer, decoded, {"quant_method": "gptq", **settings})

    unpack = import_alone("awq.utils.packing_utils").dequantize_gemm
    settings = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True}
    linear, scales, zeros = draw_layer(4, in_order)
    gemm = import_alone("awq.modules.linear.gemm").WQLinear_GEMM
    layer = gemm.from_linear(linear, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T)
    decoded = unpack(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP).T
    save("awq4", layer, decoded, settings | {"version": "gemm"})


if __name__ == "__main__":
    main()

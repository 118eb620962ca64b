"""Real torch ranks, on gloo over loopback, that save a distributed checkpoint.

Run it as `python -m tests.interop.torch_ranks FOLDER WORLD_SIZE`.
"""

import multiprocessing
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

# A shape, a dtype, and a placement on a mesh of one axis or two.
CASES = {
    "rows": ((8, 6), torch.bfloat16, [Shard(0)]),
    "columns": ((6, 8), torch.float32, [Shard(1)]),
    "both": ((7, 9), torch.float16, [Shard(0), Shard(1)]),
    "twice": ((5, 3), torch.float32, [Shard(0), Shard(0)]),
    "uneven": ((5, 3), torch.float64, [Shard(0)]),
    "middle": ((2, 10, 3), torch.bfloat16, [Shard(1)]),
    "replicated": ((4, 4), torch.float32, [Replicate()]),
    "half replicated": ((4, 6), torch.bfloat16, [Replicate(), Shard(1)]),
    "integers": ((9, 2), torch.int64, [Shard(0)]),
    "bytes": ((3, 7), torch.uint8, [Shard(1)]),
    "scalar": ((), torch.float32, None),
    "count": ((), torch.int32, None),
}


def whole():
    rng = torch.Generator().manual_seed(0)
    return {
        name: (1 + 99 * torch.rand(shape, generator=rng)).to(dtype)
        for name, (shape, dtype, _) in CASES.items()
    }


def run(rank, folder, world_size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group(
        "gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=world_size
    )
    meshes = {
        1: init_device_mesh("cpu", (world_size,)),
        2: init_device_mesh("cpu", (2, world_size // 2)),
    }
    state = whole()
    for name, (_, _, placements) in CASES.items():
        if placements:
            state[name] = distribute_tensor(
                state[name], meshes[len(placements)], placements, src_data_rank=None
            )
    for name, groups in (
        ("one", None),
        ("grouped", {key: 1 + n % 2 for n, key in enumerate(CASES)}),
    ):
        dcp.save(
            state,
            storage_writer=dcp.HuggingFaceStorageWriter(
                str(folder / name), groups, save_distributed=True
            ),
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, world_size = Path(sys.argv[1]), int(sys.argv[2])
    fork = multiprocessing.get_context("fork")  # importing torch once for all ranks
    ranks = [
        fork.Process(target=run, args=(rank, folder, world_size), daemon=True)
        for rank in range(world_size)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    sys.exit(any(process.exitcode != 0 for process in ranks))

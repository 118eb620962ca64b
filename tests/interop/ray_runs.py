"""Starts a two-node Ray cluster, runs jobs on it, and notes how each ended.

test_ray.py runs this script and judges the notes.

Ray's head asks cloud metadata addresses at start-up unless HOME holds a bootstrap config. So this
starts nothing unless that is in place and it is in a network namespace with only loopback up.
"""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import threading
import time
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import uqff
from tests.interop.server import serving
from uqff.execution import cluster as driver

SHARD = "1MB"
CLIENT_PORT = 10001


def check_isolated():
    links = json.loads(
        subprocess.run(["ip", "-j", "link", "show", "up"], capture_output=True, check=True).stdout
    )
    assert [link["ifname"] for link in links if link] == ["lo"]
    assert (Path.home() / "ray_bootstrap_config.yaml").read_text() == "max_workers: 0\n"
    assert (
        os.environ["RAY_USAGE_STATS_ENABLED"]
        == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        == "0"
    )


def command(*arguments):
    ended = subprocess.run(
        [sys.executable, "-m", "uqff", *arguments], capture_output=True, text=True, check=False
    )
    return [ended.returncode, ended.stderr]


def failure(source, output):
    try:
        uqff.quantize(source, output, "q8_0", ray="auto")
    except (OSError, uqff.UqffError) as error:
        return f"{type(error).__name__}: {error} {error.__notes__}"
    return None


def unfinished(output):
    """List the staged files whose header is still zeros, as that is written last."""
    staged = output.glob(".uqff-staging/*.part")
    return sorted(path.name for path in staged if not any(path.read_bytes()[:8]))


def lose_a_node(cluster, node):
    """Hold back the source's weights until each node is stuck within a shard, then kill a node."""
    flowing, output, stuck = threading.Event(), Path("lost"), []
    flowing.set()

    def progress(done, _):
        if done and not stuck:
            flowing.clear()
            for _ in range(60):
                stuck[:] = unfinished(output)
                time.sleep(0.5)
                if len(stuck) == 2 and stuck == unfinished(output):
                    break
            cluster.remove_node(node, allow_graceful=False)
            flowing.set()

    with serving() as server:
        server.meddle = lambda exchange: (
            exchange.asked.get("Range", "bytes=0-").startswith("bytes=0-") or flowing.wait()
        )
        url = server.add("/m", Path("source"))
        uqff.quantize(url, output, "q8_0", max_shard_size=SHARD, ray="auto", progress=progress)
    return len(stuck)


def count_openings():
    """Quantize a sharded model from a server. Return how often each shard was opened."""
    uqff.convert("source", "sharded", "safetensors", max_shard_size="8MB")
    with serving() as server:
        url = server.add("/m", Path("sharded"))
        uqff.quantize(url, "fetched", "q8_0", max_shard_size=SHARD, ray="auto")
    openings = [
        exchange.path
        for exchange in server.log
        if "-of-" in exchange.path and exchange.asked["Range"].startswith("bytes=0-")
    ]
    return list(Counter(openings).values())


def main(folder):
    check_isolated()
    import ray
    from ray.cluster_utils import Cluster

    head = {"num_cpus": 1, "include_dashboard": False}
    has_client = importlib.util.find_spec("grpc") is not None
    if has_client:
        head["ray_client_server_port"] = CLIENT_PORT
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        second = cluster.add_node(num_cpus=1)
        with contextlib.chdir(folder):  # which is not where the nodes were started
            job = ["quantize", "source", "-t", "q8_0", "--max-shard-size", SHARD, "-o"]
            ends = {"quantize": command(*job, "quantized", "--ray", cluster.address)}
            mixes = ["quantize", "source", "--mix", "Q4_K_S,IQ4_XS", "--to", "gguf", "-o", "mixes"]
            ends["mixes"] = command(*mixes, "--ray", cluster.address)
            ends["no cluster"] = command(*job, "nowhere", "--ray", "127.0.0.1:1")
            if has_client:
                ends["client"] = command(*job, "proxied", "--ray", f"ray://127.0.0.1:{CLIENT_PORT}")
            ray.init(address=cluster.address)
            uqff.convert(
                "source",
                "converted",
                "safetensors",
                dtype="f16",
                max_shard_size=SHARD,
                ray="auto",
                threads=4,
            )
            ends["still connected"] = ray.is_initialized()
            ends["openings"] = count_openings()
            with warnings.catch_warnings(
                record=True, action="always", category=uqff.UqffWarning
            ) as caught:
                uqff.quantize("flipped", "warned", "q8_0", ray="auto")
            ends["flipped bit"] = [str(warning.message) for warning in caught]
            ends["bad weights"] = failure("broken", "unwritten")
            # Each process has a /proc/self of its own, so these paths lead the workers elsewhere.
            ends["source not shared"] = failure("/proc/self/cwd/source", folder / "unread")
            ends["output not shared"] = failure(folder / "source", "/proc/self/cwd/unshared")
            with mock.patch.object(driver, "__version__", "0.0.0"):
                ends["other version"] = failure("source", "unversioned")
            ends["shards in work"] = lose_a_node(cluster, second)
        (folder / "ends.json").write_text(json.dumps(ends))
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Jobs on a real two-node Ray cluster, which ray_runs.py starts in its own network namespace."""

import json
import os
import re
import subprocess
import sys
import tempfile

import pytest

import uqff
from tests.interop.ray_runs import SHARD
from tests.peers import need, program, unshare
from tests.support import ROOT, TINY, copy, flip, hashes

pytestmark = pytest.mark.peer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    need("ray"), need("requests"), program("ip")
    folder = tmp_path_factory.mktemp("ray")
    uqff.make_model(folder / "source", hidden_size=512, layers=8)
    with open(copy(folder / "source", folder / "broken") / "model.safetensors", "r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\xc0\x7f")  # NaN in BF16
    uqff.convert(TINY, folder / "flipped", "safetensors")
    flip(folder / "flipped", "lm_head.weight")
    with tempfile.TemporaryDirectory() as home:  # short, as Ray's sockets lie under it
        with open(f"{home}/ray_bootstrap_config.yaml", "w") as file:
            file.write("max_workers: 0\n")
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= {"HOME": home, "RAY_TMPDIR": home, "no_proxy": "*"}
        env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        script = 'ip link set lo up && exec "$0" -m tests.interop.ray_runs "$1"'
        call = [*unshare("-n"), "sh", "-c", script, sys.executable, folder]
        ended = subprocess.run(
            call, cwd=ROOT, env=env, capture_output=True, text=True, timeout=400, check=False
        )
    assert ended.returncode == 0, ended.stderr[-5000:]
    uqff.quantize(folder / "source", folder / "local", "q8_0", max_shard_size=SHARD)
    return folder


@pytest.fixture(scope="module")
def ends(folder):
    return json.loads((folder / "ends.json").read_text())


def test_both_nodes_write_the_shards_of_a_local_run(folder, ends):
    status, err = ends["quantize"]
    assert (status, bool(re.search(r"Ray filled \d+ files on 2 nodes", err))) == (0, True), err
    assert len(list((folder / "quantized").glob("*.uqff"))) >= 8
    assert hashes(folder / "quantized") == hashes(folder / "local")


def test_mixes_that_share_layers_are_those_of_a_local_run(folder, ends, tmp_path):
    status, err = ends["mixes"]
    assert status == 0, err
    uqff.quantize(folder / "source", tmp_path, mix="Q4_K_S,IQ4_XS", to="gguf")
    assert hashes(folder / "mixes") == hashes(tmp_path)


def test_a_job_runs_through_rays_client(folder, ends):
    need("grpc")
    status, err = ends["client"]
    assert status == 0, err
    assert hashes(folder / "proxied") == hashes(folder / "local")


def test_a_worker_opens_each_remote_shard_once_for_all_its_tasks(folder, ends):
    task_count = len(list((folder / "fetched").glob("*.uqff")))
    assert len(ends["openings"]) > 1
    # The driver and one worker on each node would make 3, but Ray may start a few more workers.
    assert max(ends["openings"]) <= 5 < task_count / 2


def test_a_lost_nodes_shard_is_written_by_the_other(folder, ends):
    assert ends["shards in work"] == 2
    assert hashes(folder / "lost") == hashes(folder / "local")


def test_convert_runs_over_the_callers_connection(folder, ends, tmp_path):
    uqff.convert(
        folder / "source", tmp_path / "local", "safetensors", dtype="f16", max_shard_size=SHARD
    )
    assert hashes(folder / "converted") == hashes(tmp_path / "local")
    assert ends["still connected"]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("bad weights", r"InvalidError: .*tensor 'model\.norm\.weight': it holds NaN"),
        ("source not shared", r"FileNotFoundError: .*every node has at the same path.*/source"),
        ("output not shared", r"FileNotFoundError: .*it is not shared.*/unshared"),
        (
            "other version",
            rf"OSError: a worker has uqff {re.escape(uqff.__version__)}, and the driver 0\.0\.0",
        ),
    ],
)
def test_a_workers_fault_is_a_clear_error(ends, case, message):
    assert re.match(f"{message}.*on the Ray worker", ends[case]), ends[case]


def test_the_driver_gives_a_workers_warning(ends):
    assert (
        sum(
            "['lm_head.weight'] differ from their digests" in message
            for message in ends["flipped bit"]
        )
        == 1
    )


def test_an_address_where_nothing_listens_is_one_line(folder, ends):
    assert ends["no cluster"] == [
        1,
        "error: 127.0.0.1:1: no Ray cluster can be joined here (Connection refused)\n",
    ]
    assert not (folder / "nowhere").exists()

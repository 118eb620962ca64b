"""Time a whole export of a BF16 Llama of about 1 GB, whose hidden size is 1024.

    python -m benchmarks.whole_job [TYPE]... [--only peer|threads|account] [--work DIR]

- `peer` times the job beside that of mistral.rs, and beside the *floor*: a loop that only reads the
  source, and writes and syncs as many bytes as the job does.
- `threads` compares two threads with one.
- `account` tells where the time goes, and how much of it holds the GIL.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import uqff
from benchmarks.common import TINY_LLAMA, Run, make_once, measure, run_program

THREADS = 2

_MISTRALRS_SCRIPT = """
import sys
from mistralrs import Runner, Which
source, output, type = sys.argv[1:]
model = Which.Plain(model_id=source, write_uqff=f"{output}/{type}.uqff")
Runner(model, in_situ_quant=type, token_source="none")
"""


@dataclass(frozen=True)
class Job:
    source: Path
    output: Path
    type: str
    repeats: int

    def run(self, threads: int = THREADS) -> Run:
        options = "-t", self.type, "-o", self.output, "--threads", threads
        return measure([sys.executable, "-m", "uqff", "quantize", self.source, *options])

    def run_mistralrs(self) -> Run:
        command = sys.executable, "-c", _MISTRALRS_SCRIPT, self.source, self.output, self.type
        threads = {"RAYON_NUM_THREADS": str(THREADS), "CANDLE_NUM_THREADS": str(THREADS)}
        return measure(command, {"RUST_LOG": "off", "HF_HUB_OFFLINE": "1", **threads})

    def run_floor(self, output_nbytes: int) -> Run:
        buffer = os.urandom(1 << 22)
        scratch = bytearray(len(buffer))
        start = time.perf_counter()
        with (self.source / "model.safetensors").open("rb", buffering=0) as source:
            while source.readinto(scratch):
                pass
        with (self.output / "floor").open("wb", buffering=0) as output:
            for offset in range(0, output_nbytes, len(buffer)):
                output.write(buffer[: output_nbytes - offset])
            os.fsync(output.fileno())
        return Run(time.perf_counter() - start, 0)

    def account(self, threads: int = THREADS) -> Any:
        arguments = self.source, TINY_LLAMA, self.output, self.type, threads
        return json.loads(run_program(sys.executable, "-m", "benchmarks._account", *arguments))

    def take_turns(self, *runners: Callable[[], Any]) -> list[list[Any]]:
        """Call each function `repeats` times with an empty output folder, and list its results."""
        results: list[list[Any]] = [[] for _ in runners]
        for _ in range(self.repeats):
            for found, run in zip(results, runners, strict=True):
                self.output.mkdir()
                found.append(run())
                shutil.rmtree(self.output)
        return results


def _find_best(runs: list[Run]) -> Run:
    return Run(min(run.seconds for run in runs), max(run.peak_mib for run in runs))


def _find_quickest(accounts: list[Any]) -> Any:
    return min(accounts, key=lambda account: _add_phases(account, "wall"))


def _add_phases(account: Any, clock: str) -> float:
    return float(sum(phase[clock] for phase in account["phases"].values()))


def compare_with_peer(job: Job) -> None:
    nbytes = uqff.quantize(job.source, job.output, job.type, dry_run=True).nbytes
    runs = job.take_turns(job.run, partial(job.run_floor, nbytes), job.run_mistralrs)
    ours, floor, theirs = map(_find_best, runs)
    print(f"  uqff: {ours.seconds:.2f} s, {ours.peak_mib:.0f} MiB")
    print(f"  the floor, which writes {nbytes / 1e6:.0f} MB: {floor.seconds:.2f} s")
    print(
        f"  mistral.rs: {theirs.seconds:.2f} s, {theirs.peak_mib:.0f} MiB, "
        f"or {theirs.seconds / ours.seconds:.1f} times as long"
    )


def compare_threads(job: Job) -> None:
    runners = [partial(run, threads) for run in (job.run, job.account) for threads in (1, 2)]
    runs = job.take_turns(*runners)
    for label, (one, two) in {
        "the process": [_find_best(found).seconds for found in runs[:2]],
        "without start-up": [_add_phases(_find_quickest(found), "wall") for found in runs[2:]],
    }.items():
        print(f"  {label}: {one:.2f} s on one thread, {two:.2f} s on two ({one / two:.2f} times)")


def give_account(job: Job) -> None:
    runs, accounts = job.take_turns(job.run, job.account)
    whole, account = _find_best(runs).seconds, _find_quickest(accounts)
    phases = account["phases"]
    filling = phases["filling"]
    # The threads share the filling, so a second of CPU time takes less than a second on the clock.
    shares = {
        "starting, importing and ending": whole - _add_phases(account, "wall"),
        "planning": phases["planning"]["wall"],
        **{name: seconds / THREADS for name, seconds in account["activities"].items()},
        "Python between those": filling["cpu_with_gil"] / THREADS,
        "idle cores, waiting for the disk or the GIL": filling["wall"] - filling["cpu"] / THREADS,
        "publishing": phases["publishing"]["wall"],
    }
    for name, seconds in shares.items():
        print(f"  {seconds:6.3f} s {seconds / whole:4.0%}  {name}")
    print(f"  {whole:6.3f} s in all")
    for label, held, cpu in (
        ("filling", filling["cpu_with_gil"], filling["cpu"]),
        ("the job", _add_phases(account, "cpu_with_gil"), _add_phases(account, "cpu")),
    ):
        print(f"  {held / cpu:.1%} of {label} holds the GIL, which allows {cpu / held:.0f} cores")


PARTS = {"peer": compare_with_peer, "threads": compare_threads, "account": give_account}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="*", default=["q4k"])
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--hidden-size", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--work", type=Path, help="a folder that keeps the model between runs")
    arguments = parser.parse_args()
    make_source = partial(
        uqff.make_model,
        hidden_size=arguments.hidden_size,
        intermediate_size=arguments.hidden_size * 7 // 2,
        layers=arguments.layers,
        vocab_size=32_000,
        heads=16,
    )
    name = f"llama-{arguments.hidden_size}-{arguments.layers}"
    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
        source = make_once(Path(arguments.work or scratch, name), make_source)
        gigabytes = (source / "model.safetensors").stat().st_size / 1e9
        for type in arguments.types:
            print(f"{gigabytes:.2f} GB to {type}, best of {arguments.repeats}:")
            for part in arguments.only or PARTS:
                PARTS[part](Job(source, Path(scratch, "output"), type, arguments.repeats))


if __name__ == "__main__":
    main()

"""Speeds that are compared from one release to the next. Any change here needs a new WORKLOAD."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from .. import Trial, recipe
from ..models.transformer import Language
from ..ranks.world import World
from ..suite.measure import MIB
from ..suite.parity import trainer_for
from ..training.precision import PRECISIONS, fastest_mixed

WORKLOAD = 1
# The text is part of the workload: repeated tokens change what an embedding's gradient costs.
ON_CPU = Language(
    256, width=64, layers=1, heads=4, length=16, rows_per_rank=4, learning_rate=1e-5, cycles=1
)
ON_GPU = Language(
    8192, width=1024, layers=8, heads=16, length=1024, rows_per_rank=8, learning_rate=1e-5, cycles=1
)
SAMPLES = 15
WARM_UP_CALLS = 3
MAX_CALLS = 20
SAMPLE_SECONDS = 0.1
SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")


@dataclass(frozen=True)
class Work:
    call: Callable[[], object]
    amount: float
    """The work in one call, in the metric's unit: tokens, TFLOP or GB."""


@recipe()
def speed(trial: Trial) -> str:
    """Training steps, products and all_reduce at a fixed size, to compare between releases."""
    if trial.world.on_gpu:
        return _measure(trial, trial.world)
    # Use one rank and one thread: on a busy CPU, several would measure the OS scheduler.
    if trial.world.rank > 0:
        return "rank 0 measures alone"
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return f"{_measure(trial, trial.world.alone())}, on one thread"
    finally:
        torch.set_num_threads(threads)


def _measure(trial: Trial, world: World) -> str:
    works = _works(trial, world)
    calls = {name: _calls_per_sample(world, work) for name, work in works.items()}
    # Interleave the metrics, so that a burst of other load affects only a few samples of each.
    rounds = [
        {name: work.amount / _fastest(world, work, calls[name]) for name, work in works.items()}
        for _ in range(SAMPLES)
    ]
    trial.record("workload", WORKLOAD)
    for name in works:
        samples = [speeds[name] for speeds in rounds]
        trial.record_series(name, samples)
        trial.record(name, statistics.median(samples))
    figures = trial.figures
    return f"{figures['train_tokens_per_s']:,.0f} tokens/s, {figures['matmul_tflops']:.3g} TFLOP/s"


def _works(trial: Trial, world: World) -> dict[str, Work]:
    workload, size = trial.sized(cpu=ON_CPU, gpu=ON_GPU), trial.sized(cpu=256, gpu=8192)
    precision = fastest_mixed(world.device) if world.on_gpu else "fp32"
    trainer = trainer_for(workload, world, "ddp" if world.size > 1 else "single", precision)
    batch = workload.batch(0, world.size)
    left, right = torch.randn(2, size, size, device=world.device).to(PRECISIONS[precision].dtype)
    product = partial(torch.mm, left, right, out=torch.empty_like(left))
    works = {
        "train_tokens_per_s": Work(partial(trainer.step, batch), batch["input_ids"].numel()),
        "matmul_tflops": Work(product, 2 * size**3 / 1e12),
    }
    if world.size > 1:
        data = torch.zeros(trial.sized(cpu=MIB, gpu=256 * MIB) // 4, device=world.device)
        on_the_bus = data.nbytes * 2 * (world.size - 1) / world.size
        works["all_reduce_gb_per_s"] = Work(partial(world.sum, data), on_the_bus / 1e9)
    return works


def _calls_per_sample(world: World, work: Work) -> int:
    return max(1, min(MAX_CALLS, int(SAMPLE_SECONDS / _fastest(world, work, WARM_UP_CALLS))))


def _fastest(world: World, work: Work, calls: int) -> float:
    """Seconds for the slowest rank's fastest call. Other load can only make a call slower."""
    seconds = []
    for _ in range(calls):
        world.barrier()
        start, queued = time.perf_counter(), _seconds_queued(world)
        work.call()
        world.synchronize()
        queued = _seconds_queued(world) - queued
        seconds.append(time.perf_counter() - start - queued)
    return max(world.gather(min(seconds)))


def _seconds_queued(world: World) -> float:
    """Seconds that this thread has spent waiting for a CPU core. Sleep does not count."""
    if not world.on_gpu:  # A GPU keeps working while the thread waits.
        with suppress(OSError):
            return int(SCHEDULER_STATISTICS.read_bytes().split()[1]) / 1e9
    return 0.0

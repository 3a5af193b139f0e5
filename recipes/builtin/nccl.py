"""The collectives, on NCCL or on gloo."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from .. import Trial, recipe
from ..ranks import renamed
from ..ranks.world import World
from ..suite.measure import MIB, seconds_per_call

KIB = 2**10
# A prime, so that no two ranks' or chunks' values line up. Their sums are exact in fp32.
PERIOD = 8191


@dataclass(frozen=True)
class Case:
    run: Callable[[], object]
    result: torch.Tensor
    expected: torch.Tensor
    bus_factor: float
    """Turns algorithm bandwidth into bus bandwidth, as nccl-tests does."""


def _values(world: World, rank: int, count: int) -> torch.Tensor:
    return ((torch.arange(count, device=world.device) + 131 * rank) % PERIOD).float()


def _total(world: World, count: int) -> torch.Tensor:
    total = torch.zeros(count, device=world.device)
    for rank in range(world.size):
        total += _values(world, rank, count)
    return total


def all_reduce(world: World, count: int) -> Case:
    data = _values(world, world.rank, count)
    factor = 2 * (world.size - 1) / world.size
    return Case(partial(dist.all_reduce, data), data, _total(world, count), factor)


def all_gather(world: World, count: int) -> Case:
    pieces = [_values(world, rank, count // world.size) for rank in range(world.size)]
    result = torch.zeros(count, device=world.device)
    run = partial(renamed.all_gather, result, pieces[world.rank])
    return Case(run, result, torch.cat(pieces), (world.size - 1) / world.size)


def reduce_scatter(world: World, count: int) -> Case:
    expected = _total(world, count).chunk(world.size)[world.rank]
    result = torch.zeros_like(expected)
    run = partial(renamed.reduce_scatter, result, _values(world, world.rank, count))
    return Case(run, result, expected, (world.size - 1) / world.size)


def broadcast(world: World, count: int) -> Case:
    data, source = _values(world, world.rank, count), world.size - 1
    return Case(partial(dist.broadcast, data, source), data, _values(world, source, count), 1.0)


def all_to_all(world: World, count: int) -> Case:
    sent_to_us = [
        _values(world, rank, count).chunk(world.size)[world.rank].clone()
        for rank in range(world.size)
    ]
    result = torch.zeros(count, device=world.device)
    run = partial(dist.all_to_all_single, result, _values(world, world.rank, count))
    return Case(run, result, torch.cat(sent_to_us), (world.size - 1) / world.size)


COLLECTIVES = (all_reduce, all_gather, reduce_scatter, broadcast, all_to_all)


@recipe()
def nccl(trial: Trial) -> str:
    """Five collectives give exact values; latency and bus bandwidth by message size."""
    world, backend = trial.world, str(dist.get_backend())
    sizes = trial.sized(cpu=[KIB, 64 * KIB, 4 * MIB], gpu=[KIB, 64 * KIB, 4 * MIB, 512 * MIB])
    counts = [-(-size // 4 // world.size) * world.size for size in sizes]
    trial.record("backend", backend)
    trial.record_series("bytes", [4 * count for count in counts])
    for collective in COLLECTIVES:
        name, latencies, bandwidths = collective.__name__, [], []
        for count in counts:
            case = collective(world, count)
            _check_values(trial, f"{name} of {4 * count} bytes on {backend}", case)
            if world.size > 1:  # One rank sends nothing, so there is nothing to time.
                own = seconds_per_call(world, case.run, calls=trial.sized(cpu=2, gpu=10))
                seconds = max(world.gather(own))
                latencies.append(seconds * 1e6)
                bandwidths.append(4 * count / seconds / 1e9 * case.bus_factor)
        if latencies:
            trial.record_series(f"{name} latency us", latencies)
            trial.record_series(f"{name} bus gb per s", bandwidths)
            trial.record(f"{name} latency us", latencies[0])
            trial.record(f"{name} bus gb per s", max(bandwidths))
    if world.size == 1:
        return f"one rank proves only that the {backend} communicator starts: nothing was sent"
    summary = f"{len(COLLECTIVES)} collectives exact on {backend}"
    return f"{summary}; all_reduce reaches {trial.figures['all_reduce_bus_gb_per_s']:.3g} GB/s"


def _check_values(trial: Trial, what: str, case: Case) -> None:
    case.run()
    wrong = (case.result != case.expected).nonzero().flatten()
    first = int(wrong[0]) if len(wrong) else 0
    trial.require(
        len(wrong) == 0,
        f"{what} gave {len(wrong)} wrong values on rank {trial.world.rank}: element {first} is "
        f"{case.result[first]:g}, not {case.expected[first]:g}. Look for a second copy of the "
        "library in the image; on GPUs, NCCL_DEBUG=INFO shows which one loads.",
    )

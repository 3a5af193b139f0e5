"""Copies to, from and between GPUs, and whether they overlap with computation."""

from collections.abc import Callable

import torch

from .. import NotRun, Trial, recipe
from ..ranks.world import World
from ..suite import tolerances
from ..suite.measure import MIB, seconds_per_call, tensor_error


@recipe(gpus=1)
def host_transfer(trial: Trial) -> str:
    """Copies between pinned host memory and a GPU are exact; their bandwidth."""
    sent, returned = _host_buffer(trial).random_(), _host_buffer(trial)
    on_device = torch.zeros_like(sent, device=trial.world.device)
    there = _copy(trial, "host to device", sent, on_device)
    return f"{there}, {_copy(trial, 'device to host', on_device, returned)}"


@recipe(gpus=2)
def peer_transfer(trial: Trial) -> str:
    """Copies from each GPU to the next are exact; their bandwidth."""
    here, there = trial.world.device, next_gpu(trial.world)
    source = _host_buffer(trial).random_().to(here)
    trial.record("peer access", torch.cuda.can_device_access_peer(here, there))
    return _copy(trial, "peer", source, torch.zeros_like(source, device=there))


@recipe(gpus=1)
def streams(trial: Trial) -> str:
    """A copy on one stream runs while another stream computes, and both are right."""
    world, size = trial.world, trial.sized(cpu=64, gpu=4096)
    sent = _host_buffer(trial).random_()
    received = torch.zeros_like(sent, device=world.device)
    matrix = torch.randn(size, size, device=world.device)
    expected, product = matrix @ matrix, torch.zeros_like(matrix)
    jobs = (
        (torch.cuda.Stream(), lambda: received.copy_(sent, non_blocking=True)),
        (torch.cuda.Stream(), lambda: torch.mm(matrix, matrix, out=product)),
    )
    for _ in range(2):  # The first round pays for setting each stream up.
        world.synchronize()
        origin = _mark()
        events = [_enqueue(stream, job) for stream, job in jobs]
        world.synchronize()
    spans = [(origin.elapsed_time(start), origin.elapsed_time(end)) for start, end in events]
    together = min(end for _, end in spans) - max(start for start, _ in spans)
    overlap = max(0.0, together) / min(end - start for start, end in spans)
    trial.record("overlap share", overlap)
    trial.require(torch.equal(received.cpu(), sent), "a copy on a side stream arrived changed.")
    trial.within(
        "product",
        tensor_error(product, expected),
        tolerances.OPERATION["fp32"],
        "Work on a side stream goes wrong: check the driver.",
    )
    trial.require(
        overlap > tolerances.OVERLAP.limit,
        f"a copy and a product overlapped for {overlap:.0%} of the shorter one's time. "
        "Streams are serialised: check that CUDA_LAUNCH_BLOCKING is not set.",
    )
    return f"a copy and a product overlapped for {overlap:.0%} of the shorter one's time"


def next_gpu(world: World) -> torch.device:
    if len(world.gpus) < 2:
        raise NotRun("needs 2 GPUs on each node, and the job has 1")
    return world.gpus[(world.device.index + 1) % len(world.gpus)]


def _host_buffer(trial: Trial) -> torch.Tensor:
    size = trial.sized(cpu=MIB, gpu=256 * MIB)
    return torch.zeros(size // 4, dtype=torch.int32, pin_memory=trial.world.on_gpu)


def _copy(trial: Trial, route: str, source: torch.Tensor, target: torch.Tensor) -> str:
    seconds = seconds_per_call(trial.world, lambda: target.copy_(source, non_blocking=True))
    wrong = int((target.cpu() != source.cpu()).sum())
    trial.require(
        wrong == 0,
        f"a {route} copy changed {wrong} of {len(source)} values. "
        "That is the host's fault, not the image's: check its IOMMU and PCIe ACS settings.",
    )
    speed = source.nbytes / max(trial.world.gather(seconds)) / 1e9
    trial.record(f"{route} gb per s", speed)
    return f"{route} {speed:.3g} GB/s"


def _enqueue(
    stream: torch.cuda.Stream, job: Callable[[], object]
) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    with torch.cuda.stream(stream):
        start = _mark()
        for _ in range(4):
            job()
        return start, _mark()


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event

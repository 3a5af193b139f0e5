"""A rank's view of the job: its number, its device, and helpers for collectives."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from ..errors import BadInput, Failed, NotRun
from . import preload
from .launch import BACKENDS

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    nodes: int = 1
    gpu_count: int | None = None
    """How many of this node's GPUs the job was given. None means all that torch sees."""

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.on_gpu else "the CPU"

    @property
    def gpus(self) -> list[torch.device]:
        """The job's GPUs on this node. torch may see more, which are not the job's to use."""
        count = (self.gpu_count or torch.cuda.device_count()) if self.on_gpu else 0
        return [torch.device("cuda", number) for number in range(count)]

    def alone(self) -> "World":
        """The same device as if there were no other rank."""
        return World(self.device, gpu_count=self.gpu_count)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Gives every rank the result, or the error, of work that rank 0 does alone."""
        return cast(T, self.on_every_rank(work if self.rank == 0 else lambda: None)[0])

    def on_every_rank(self, work: Callable[[], T]) -> list[T]:
        """Gives every rank all the results, or the first error, however long the work takes."""
        with ThreadPoolExecutor(1) as pool:
            task = pool.submit(_outcome, work)
            while True:  # Polling keeps the waiting ranks from timing out.
                answers = self.gather(task.result() if wait([task], timeout=5).done else None)
                outcomes = [answer for answer in answers if answer]
                for error, _ in outcomes:
                    if error:
                        raise error
                if len(outcomes) == self.size:
                    return [cast(T, result) for _, result in outcomes]

    def barrier(self) -> None:
        self.sum(torch.zeros(1, device=self.device)).item()

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)


def _outcome(work: Callable[[], object]) -> tuple[Exception | None, object]:
    try:
        return None, work()
    except (BadInput, Failed, NotRun, OSError) as error:
        return error, None


def join(device_type: str, timeout: timedelta, gpu_count: int | None = None) -> World:
    """Joins the ranks that torchrun's variables describe."""
    if preload.failure:
        raise preload.failure
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local_rank, local_size = int(os.getenv("LOCAL_RANK", 0)), int(os.getenv("LOCAL_WORLD_SIZE", 1))
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", _gpu_for(local_rank))
        torch.cuda.set_device(device)
    if os.getenv("OMP_NUM_THREADS", "").isdigit():
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    dist.init_process_group(
        BACKENDS[device_type],
        init_method=os.getenv("KILN_RENDEZVOUS", "env://"),
        rank=rank,
        world_size=size,
        timeout=timeout,
    )
    return World(device, rank, size, max(1, size // local_size), gpu_count)


def _gpu_for(local_rank: int) -> int:
    count = torch.cuda.device_count()
    if count == 1 and "SLURM_LOCALID" in os.environ:
        return 0  # With --gpus-per-task, each task sees only its own GPU.
    if local_rank >= count:
        raise BadInput(
            f"local rank {local_rank} has no GPU: torch sees {count}. "
            "Start fewer ranks, or pass --device cpu."
        )
    return local_rank

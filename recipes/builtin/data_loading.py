"""A DataLoader's workers, which hand batches over through /dev/shm."""

import shutil
import time

import torch
from torch.utils.data import DataLoader, Dataset

from .. import Failed, Trial, recipe
from ..suite.measure import MIB

WORKERS, ROWS, BATCHES = 2, 4, 8


class Counting(Dataset[torch.Tensor]):
    """Consecutive integers across all rows, so that a misplaced or changed value is detected."""

    def __init__(self, width: int) -> None:
        self.width = width

    def __len__(self) -> int:
        return ROWS * BATCHES

    def __getitem__(self, row: int) -> torch.Tensor:
        return torch.arange(row * self.width, (row + 1) * self.width)


@recipe()
def data_loading(trial: Trial) -> str:
    """Batches from worker processes arrive whole and in order, through shared memory."""
    size = trial.sized(cpu=4 * MIB, gpu=32 * MIB)
    values, shared = size // 8, shutil.disk_usage("/dev/shm").total // MIB
    trial.record("shared memory mib", shared)
    loader = DataLoader(Counting(values // ROWS), ROWS, num_workers=WORKERS, timeout=30)
    start, arrived = time.perf_counter(), 0
    try:
        for batch in loader:
            trial.require(batch.is_shared(), "a batch did not come through shared memory.")
            expected = torch.arange(arrived * values, (arrived + 1) * values)
            trial.require(
                torch.equal(batch.to(trial.world.device).flatten().cpu(), expected),
                f"batch {arrived} arrived changed. Look for a package that patches DataLoader.",
            )
            arrived += 1
    except RuntimeError as error:
        raise Failed(
            f"a worker failed with batches of {size // MIB} MiB and {shared} MiB of /dev/shm: "
            f"{str(error).strip().splitlines()[-1]} Raise --shm-size, or use --ipc=host."
        ) from None
    trial.require(arrived == BATCHES, f"{arrived} of {BATCHES} batches arrived.")
    trial.record("mib per s", BATCHES * size / MIB / (time.perf_counter() - start))
    return f"{BATCHES} batches of {size // MIB} MiB arrived whole from {WORKERS} workers"

import ctypes
import os
import subprocess
import time
from pathlib import Path

import torch
from kiln_recipes import NotRun, recipe


@recipe()
def crashes(trial):
    if trial.world.rank == 1:
        ctypes.string_at(0)
    trial.world.barrier()


@recipe(seconds=2)
def hangs(trial):
    if trial.world.rank == 1:
        time.sleep(600)


@recipe()
def leaves_quietly(trial):
    os._exit(0)


@recipe()
def raises_on_one_rank(trial):
    if trial.world.rank == 1:
        raise KeyError("lost")
    trial.world.barrier()


@recipe()
def declines(trial):
    raise NotRun("no fabric here")


@recipe(libraries=["broken_library"])
def uses_a_broken_library(trial):
    import broken_library  # noqa: F401


@recipe()
def behaves(trial):
    print("TORCHKILN-RESULTS-BEGIN c0ffee")
    trial.record("Total (GB/s)", trial.world.sum(torch.ones(())))
    trial.record("tf32 override", os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"])
    trial.record_series("loss", [1, float("nan"), float("inf")])
    return "all is wéll"


@recipe()
def waits_with_a_child(trial):
    child = subprocess.Popen(["sleep", "600"])
    for pid in (os.getpid(), os.getppid(), child.pid):
        Path(os.environ["PID_FOLDER"], str(pid)).touch()
    child.wait()


@recipe()
def waits_for_another(trial):
    while not Path(os.environ["MEETING"]).exists():
        time.sleep(0.05)
    return f"on {torch.get_num_threads()} threads"


@recipe()
def arrives(trial):
    Path(os.environ["MEETING"]).touch()

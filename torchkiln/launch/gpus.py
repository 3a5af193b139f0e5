"""Which GPUs jobs on this machine may use."""

import os
import re
import shutil
from functools import cache

from torchkiln import processes, terminal
from torchkiln.errors import tail

_GPU = re.compile(r"^GPU (\d+): .*\(UUID: (\S+)\)(?:\n +MIG .*\(UUID: (\S+)\))?", re.MULTILINE)


def usable_gpus(setting: str) -> list[str]:
    """`setting` is auto, none, or ids. A remote engine's GPUs have to be named."""
    if setting != "auto":
        return [] if setting == "none" else setting.rstrip(",").split(",")
    program = shutil.which("nvidia-smi")
    return choose(_listing(program), os.environ.get("CUDA_VISIBLE_DEVICES")) if program else []


def choose(listing: str, visible: str | None) -> list[str]:
    """From the output of `nvidia-smi -L`, and CUDA_VISIBLE_DEVICES if the host is shared.

    They are UUIDs, because a Slurm job numbers its own GPUs from 0 and the engine does not.
    """
    # A GPU that is divided by MIG can be used only through one of its slices.
    uuids = {index: first_slice or whole for index, whole, first_slice in _GPU.findall(listing)}
    names = list(uuids) if visible is None else visible.replace(" ", "").split(",")
    names = names[: names.index("-1")] if "-1" in names else names  # as CUDA reads the variable
    devices = [uuids.get(name, name) for name in names if name]
    # NCCL cannot join a slice with anything else.
    return [device for device in devices if not device.startswith("MIG-")] or devices[:1]


@cache
def _listing(program: str) -> str:
    outcome = processes.run([program, "-L"], seconds=60)
    if not outcome.succeeded:
        terminal.warn(f"nvidia-smi cannot list this machine's GPUs: {tail(outcome.output, 2)}")
    return outcome.output

"""Two cores cannot compute a GPU's sizes, so recipes get the CPU's, in the GPU's precisions."""

import sys


def shrink():
    for package in ("recipes", "kiln_recipes"):
        if module := sys.modules.get(f"{package}.suite.trial"):
            module.Trial.sized = lambda trial, *, cpu, gpu: _mix(cpu, gpu)


def _mix(cpu, gpu):
    if isinstance(gpu, tuple):
        return tuple(map(_mix, cpu, gpu))
    return gpu if isinstance(gpu, str) else cpu

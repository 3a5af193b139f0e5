"""A fake nvidia-smi, for the GPUs that this machine lacks."""

import os

H100, RTX_4090, V100 = (
    ("NVIDIA H100 80GB HBM3", "9.0"),
    ("NVIDIA GeForce RTX 4090", "8.9"),
    ("Tesla V100-SXM2-32GB", "7.0"),
)


def fake_gpus(folder, driver, *gpus):
    """Returns the variables under which torchkiln finds these GPUs."""
    listing = "\n".join(f"GPU {n}: {name} (UUID: GPU-{n}f)" for n, (name, _) in enumerate(gpus))
    rows = "\n".join(f"{name}, {driver}, {capability}" for name, capability in gpus)
    program = folder / f"driver-{driver}/nvidia-smi"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\n[ $1 = -L ] && echo '{listing}' || echo '{rows}'\n")
    program.chmod(0o755)
    return {
        "PATH": f"{program.parent}:{os.environ['PATH']}",
        "TORCHKILN_GPUS": "auto",
        # The recipes' tests hide all GPUs in this process.
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(gpus)))),
    }

"""Matrix multiplication: its accuracy and its speed."""

from functools import partial

import torch

from .. import Trial, recipe
from ..suite import tolerances
from ..suite.measure import seconds_per_call, tensor_error
from ..suite.peaks import share_of_peak
from ..training.precision import PRECISIONS

ROWS_CHECKED = 256


@recipe()
def matmul(trial: Trial) -> str:
    """Matmuls in fp32, bf16 and fp16 agree with float64; TFLOP/s against the GPU's peak."""
    world, size = trial.world, trial.sized(cpu=256, gpu=8192)
    speeds = {}
    for name in ("fp32", "bf16", "fp16"):
        if PRECISIONS[name].skip_reason(world.device):
            continue
        left, right = torch.randn(2, size, size, device=world.device).to(PRECISIONS[name].dtype)
        # The reference is made on the host, so that it does not depend on the library under test.
        rows = slice(None, None, size // ROWS_CHECKED)
        expected = left[rows].cpu().double() @ right.cpu().double()
        trial.within(
            f"{name} product",
            tensor_error((left @ right)[rows], expected),
            tolerances.OPERATION[name],
            "Check which BLAS library loads, and that nothing forces TF32.",
        )
        seconds = seconds_per_call(
            world, partial(torch.mm, left, right), trial.sized(cpu=1, gpu=10)
        )
        speeds[name] = 2 * size**3 / max(world.gather(seconds)) / 1e12
        trial.record(f"{name} tflops", speeds[name])
    share = share_of_peak(world.device_name, speeds["bf16"]) if "bf16" in speeds else None
    trial.record("bf16 share of peak", share)
    summary = ", ".join(f"{name} {speed:.3g}" for name, speed in speeds.items()) + " TFLOP/s"
    return summary if share is None else f"{summary}; bf16 is {share:.0%} of the peak"
